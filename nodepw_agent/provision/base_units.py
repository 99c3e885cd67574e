"""The systemd units that a base brings, and which of them run the agent."""

import base64
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from nodepw_agent.agent.profiles import AGENT_UNITS, distro_by_name
from nodepw_agent.agent.unit_syntax import service_settings
from nodepw_agent.findings import Finding, Problem, warning
from nodepw_agent.host.yamltree import Mapping, Node, Sequence
from nodepw_agent.provision import base, multipart
from nodepw_agent.provision.units import DROP_IN

_UNIT_PATH = re.compile(r"/systemd/system/([^/\s]+\.(?:service|mount))(?:\.d/([^/\s]+\.conf))?")
# A line of a script or of a template after which a file's text follows.
_FILE_START = re.compile(r"^(.*(?:<<|- path:).*)$", re.MULTILINE)
_PROGRAM = r"""(k3s|rke2)(-v?\d[\w.+]*)?(-arm64|-armhf)?["']?\s+([-/]\S+\s+)*["']?"""
_COMMAND_START = r"""(^[-@:+!]*|(-\w*c|exec|env( +\w+=\S*)*|[;&]) +)["']?"""
# `k3s-install.sh agent` and `k3s kubectl` are not the agent. The role may be a variable, but only
# after a command: in `curl -o /opt/bin/k3s $URL`, the program is an argument.
_RUNS_AGENT = re.compile(
    rf"({_COMMAND_START}|/){_PROGRAM}(agent|server)\b|{_COMMAND_START}(\S*/)?{_PROGRAM}(\$|\{{\{{)"
)
_INSTALLER_NAME = re.compile(r"""\bINSTALL_K3S_NAME=\\?["']?([^\s"'\\;]+)""")
_PLAIN_NAME = re.compile(r"\w[\w.@:-]*", re.ASCII)


class UnitText(NamedTuple):
    unit: str
    drop_in: str  # Empty for the unit's own file.
    text: str | None  # None when the base only says where to get it.


def units_to_hook(theirs: bytes, chosen: tuple[str, ...]) -> tuple[tuple[str, ...], list[Finding]]:
    """The units that --unit chose; or else the usual ones, and the base's own.

    Those that the base hooks already are among them, so that their drop-ins are renewed.
    """
    parts = multipart.part_contents(theirs)
    texts = [each for part in parts for each in _in_part(part)]
    found = [each.unit for each in texts if _runs_agent(each.text or "")]
    for part in parts:
        code = without_comments(part.decode(errors="replace"))
        found += [f"k3s-{name}.service" for name in _INSTALLER_NAME.findall(code)]
    wanted = chosen or (*AGENT_UNITS, *filter(_PLAIN_NAME.fullmatch, found))
    hooked_before = [each.unit for each in texts if each.drop_in == DROP_IN]
    hooked = tuple(dict.fromkeys([*wanted, *filter(_PLAIN_NAME.fullmatch, hooked_before)]))
    for each in texts:
        clears = ("ExecStartPre", "") in service_settings(each.text or "")
        if clears and each.unit in hooked and each.drop_in > DROP_IN:
            raise base.base_invalid(
                f"its drop-in {each.drop_in} for {each.unit} would remove the hook, with an empty "
                "`ExecStartPre=`",
                f"Name it so that it sorts before {DROP_IN}, such as 10-{each.drop_in}.",
            )
    suspects = [each.unit for each in texts if not each.drop_in and _may_run_agent(each)]
    # With --unit, a name that we cannot work out is taken to be among those given.
    doubtful = filter(_PLAIN_NAME.fullmatch, found) if chosen else [*found, *suspects]
    return hooked, [
        warning(
            "unit-not-hooked",
            f"The base has {unit}, which may run the agent, and the output does not hook it.",
            # Naming one unit leaves the usual ones out, so those are named too.
            "If it does, render again with these, its name as it is on the node: "
            + shlex.join(word for each in (unit, *hooked) for word in ("--unit", each)),
        )
        for unit in dict.fromkeys(doubtful)
        if unit not in hooked
    ]


def without_comments(text: str) -> str:
    return re.sub(r"(?m)(^|[ \t])#.*", "", text)


def in_document(node: Node) -> Iterator[UnitText]:
    """Ignition's and Butane's `units`, and the files that any format writes to a unit's path."""
    if isinstance(node, Sequence):
        for item in node.items:
            yield from in_document(item)
    if not isinstance(node, Mapping):
        return
    name, path = base.text_at(node, "name"), _UNIT_PATH.search(base.text_at(node, "path"))
    if name.endswith((".service", ".mount")):
        named = [(base.text_at(each, "name"), each) for each in base.items_at(node, "dropins")]
        for drop_in, entry in [("", node), *named]:
            if base.get(entry, "contents") or base.get(entry, "contents_local"):
                yield UnitText(name, drop_in, base.text_at(entry, "contents") or None)
    elif path and not base.get(node, "target"):
        yield UnitText(path[1], path[2] or "", file_text(node))
    else:
        for _, value in node.pairs:
            yield from in_document(value)


def _in_part(data: bytes) -> Iterator[UnitText]:
    with suppress(Problem):
        for each in base.parse_yaml(data):
            yield from in_document(each)
    pieces = _FILE_START.split(data.decode(errors="replace"))
    for start, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if path := _UNIT_PATH.search(start):
            # What follows the file in a YAML list may be an entry with a unit of its own.
            yield UnitText(path[1], path[2] or "", re.split(r"\n\s*(?:- \w+|units):", text)[0])


def file_text(entry: Node) -> str | None:
    contents = base.get(entry, "contents")
    text = base.text_at(entry, "content") or base.text_at(contents, "inline")
    kind, _, data = base.text_at(contents, "source").partition(",")
    encoded = unquote_to_bytes(data) if kind.startswith("data:") else text.encode()
    try:
        if re.search("base64|b64", kind + base.text_at(entry, "encoding")):
            encoded = base64.b64decode(encoded, validate=not text.count("\n"))
        return multipart.unpacked(encoded).decode() or None
    except (ValueError, Problem):
        return None


def _runs_agent(text: str) -> bool:
    settings = service_settings(text)
    return any(key == "ExecStart" and _RUNS_AGENT.search(value) for key, value in settings)


def _may_run_agent(unit: UnitText) -> bool:
    """Such as through a wrapper script. Installers and backups run once, and end."""
    settings = list(service_settings(unit.text or ""))
    commands = " ".join(value for key, value in settings if key == "ExecStart")
    is_named_so = distro_by_name(unit.unit) or re.search("k3s|rke2", commands)
    is_service = unit.unit.endswith(".service")
    ends = {("Type", "oneshot"), ("RemainAfterExit", "yes"), ("RemainAfterExit", "true")}
    return is_service and bool(is_named_so) and ends.isdisjoint(settings)
