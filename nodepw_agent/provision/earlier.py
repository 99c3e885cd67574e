"""A base that is an earlier output of `render`, of this release or an older one."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise

from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.host.yamltree import Mapping, Node, Scalar, Sequence
from nodepw_agent.provision import base, multipart, shell
from nodepw_agent.provision.base_units import file_text
from nodepw_agent.provision.document import walk
from nodepw_agent.provision.payload import Payload
from nodepw_agent.provision.units import REPORT_TIMER

_DOWNLOAD = re.compile(rf"^mkdir -p .*{re.escape(shell.NOT_FETCHED)}|^sh {shell.FETCH_SCRIPT}")
# The download, the opening of the gate, and its closing.
_COMMANDS = (
    _DOWNLOAD,
    re.compile(rf"^for d in .*/{re.escape(shell.GATE_FILE)}\"; done$"),
    re.compile(rf"^cloud-init-per instance {shell.GATE_NAME} "),
)
_INSTALL = re.compile(r"^(?!mkdir ).*\S install( --.*| \|\| true)?$")
_REPORTING = re.compile(rf"nodepw-agent install --report\b|{re.escape(REPORT_TIMER)}".encode())
_PROGRAM = re.compile(r"timeout -k 5 300 (.*) ensure --unit|exec (.*) check --heal")
_CAPI_SETTING = re.compile(r"seed:\n  type: auto\n(  generation: \d+\n)?")
_FLEET_SETTING = re.compile(r"#.*\n(seed:\n  type: file\n)  path: .*\n(  scope: fleet\n.*\n)")
# The files that a boothook writes: as now, as release 0.2.0 did, and the bundle.
_BOOTHOOK_PATHS = re.compile(
    r"\bput \d+ (/\S+)|^install -D -m \d+ .* (/\S+)$|&& mv -f .* (\S+) \|\| \(rm ", re.M
)


def merge(theirs: Mapping, ours: Mapping, payload: Payload) -> None:
    renew(theirs, ours, payload)
    base.merge(theirs, ours)


def renew(theirs: Node, ours: Node, payload: Payload) -> None:
    """Bring our earlier entries up to date, in their places, so that merging finds them there.

    Unit files that an earlier release carried, and this output does not, are removed.
    """
    current = [item for each in _lists(ours) for item in each.items]
    places = set(map(_place, current))
    dropped = {path: text for path, text in _all_wiring(payload).items() if path not in places}
    for entries in _lists(theirs):
        entries.items[:] = [each for each in entries.items if not _is_among(_value(each), dropped)]
        install = _place_of_install(entries.items)
        for index, entry in enumerate(entries.items):
            marks = (*_COMMANDS, _INSTALL) if index == install else _COMMANDS
            renewed = _renewed(_value(entry), current, marks)
            if _value(entry) is entry:
                entries.items[index] = renewed
            else:
                _set(entry, "value", renewed)


def has_reporting(theirs: bytes) -> bool:
    """Like the earlier output's other settings, --report stays without being given again."""
    return any(map(_REPORTING.search, multipart.part_contents(theirs)))


def check_boothook_is_superseded(theirs: bytes, boothook: str, payload: Payload) -> None:
    """Only the first boothook of ours acts, so it must write all that an earlier one did."""
    ours = _paths_in(boothook)
    ours += [f"{LOCAL_UNITS}/{path}" for path in payload.unit_files]  # By `install`.
    for part in multipart.part_contents(theirs):
        text = part.decode(errors="replace").replace("\r\n", "\n")
        for path in _paths_in(text) if text.startswith(shell.BOOTHOOK_HEAD) else []:
            if path not in ours:
                raise base.base_invalid(
                    f"it is an earlier output of render, whose {path} would be lost",
                    "Give the options that it was made with too, or use the file that it was "
                    "made from.",
                )


def _paths_in(boothook: str) -> list[str]:
    return ["".join(groups) for groups in _BOOTHOOK_PATHS.findall(boothook)]


def _lists(node: Node) -> Iterator[Sequence]:
    return (each for each in walk(node) if isinstance(each, Sequence))


def _value(entry: Node) -> Node:
    """What a JSON patch adds; any other entry stands for itself."""
    return (base.get(entry, "op") and base.get(entry, "value")) or entry


def _all_wiring(payload: Payload) -> dict[str, str]:
    texts = {f"{LOCAL_UNITS}/{path}": text for path, text in payload.unit_files.items()}
    if payload.bundle:
        texts |= shell.fetch_retry_files(payload, payload.agents, waits=True)
    return texts


def _is_among(entry: Node, files: dict[str, str]) -> bool:
    # Only in `write_files` or `files`: Ignition's entries have `contents`, and it carries them all.
    ours = files.get(_place(entry)) if base.get(entry, "content") else None
    return bool(ours and _outline(ours) == _outline(_text(entry) or ""))


def _place_of_install(entries: list[Node]) -> int | None:
    """Our `install` comes right after our reload, and after our download if there is one."""
    commands = [_command(_value(each)) for each in entries]
    is_patch = any(base.get(each, "op") for each in entries)
    # A patch puts each command first, so it has them in reverse.
    order = range(len(commands))[::-1] if is_patch else range(min(len(commands), 4))
    has_download = any(_DOWNLOAD.search(commands[index]) for index in order)
    for before, index in pairwise(order):
        if commands[before] == shell.RELOAD and (has_download or "--save-only" in commands[index]):
            return index
    return None


def _renewed(entry: Node, current: list[Node], marks: tuple[re.Pattern[str], ...]) -> Node:
    if not isinstance(entry, Mapping):
        mark = next((each for each in marks if each.search(_command(entry))), None)
        ours = next((each for each in current if mark and mark.search(_command(each))), entry)
        return ours._replace(line=entry.line)
    matches = [each for each in current if _is_earlier_file(entry, each)]
    if not matches:
        return entry
    ours = min(matches, key=lambda each: _place(each) != _place(entry))
    # Its owner and mode stay, as does `enabled` on a unit.
    for key in ("path", "contents", "content", "encoding"):
        _set(entry, key, base.get(ours, key))
    return entry


def _is_earlier_file(entry: Node, ours: Node) -> bool:
    place, our_place = _place(entry), _place(ours)
    name, our_name = os.path.basename(place), os.path.basename(our_place)
    if not our_place or (place != our_place and name not in ("seed", "config.yaml")):
        return False
    text, our_text = _text(entry), _text(ours)
    if _is_bundle(ours):
        return place == our_place and _is_bundle(entry)
    if not (text and our_text):
        return False
    # Release 0.1.0 had a shared fleet key in `seed`, with no `path` in its setting.
    if our_name == "fleet-key":
        return text == our_text
    if (fleet := _FLEET_SETTING.fullmatch(our_text)) and text == fleet[1] + fleet[2]:
        return True
    if place != our_place:
        return False
    if _CAPI_SETTING.fullmatch(our_text) and text == our_text.replace("auto", "tpm"):
        return True  # Release 0.1.0 demanded a TPM there.
    is_wiring = "nodepw-agent" in name or place == shell.FETCH_SCRIPT
    return _outline(text) == _outline(our_text) if is_wiring else text == our_text


def _outline(text: str) -> object:
    """The first sentence, which every release shares, and the program, which must not change:
    one at another path may not be on the node.
    """
    return re.split(r"\. |\n", text)[0], _PROGRAM.findall(text)


def _is_bundle(entry: Node) -> bool:
    pinned = base.get(base.get(entry, "contents"), "verification")
    return bool(base.text_at(pinned, "hash") and base.text_at(entry, "overwrite") == "true")


def _place(entry: Node) -> str:
    return base.text_at(entry, "path") or base.text_at(entry, "name")


def _text(entry: Node) -> str | None:
    return base.text_at(entry, "contents") or file_text(entry)


def _command(entry: Node) -> str:
    return "" if isinstance(entry, Mapping) else " ".join(base.texts(entry))


def _set(entry: Node, key: str, value: Node | None) -> None:
    assert isinstance(entry, Mapping)
    pairs = {name.text: (name, old) for name, old in entry.pairs if isinstance(name, Scalar)}
    if value is None:
        pairs.pop(key, None)
    else:
        pairs[key] = (pairs[key][0] if key in pairs else Scalar(key), value)
    entry.pairs[:] = pairs.values()
