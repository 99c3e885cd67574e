"""The one shell script that adds the hook, for a cloud-config, a boothook and Cluster API."""

import base64
import os
import re
import shlex
from collections.abc import Iterable, Iterator

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.unit import DROP_IN, LOCAL_UNITS
from nodepw_agent.config import CONFIG_DIRECTORY, CONFIG_FILE
from nodepw_agent.findings import Finding, warning
from nodepw_agent.host.durability import BOOTHOOK_MARK
from nodepw_agent.host.yamltree import Mapping, Node, Scalar, Sequence
from nodepw_agent.node.units import HEAL_UNIT, REPORT_TIMER, unit_files
from nodepw_agent.render import base, edit
from nodepw_agent.render.payload import Bundle, Payload

# A later `render` knows the script by these lines, so they never change.
HEAD = """\
#!/bin/sh
# Hooks nodepw-agent into the agent's unit, once for each instance.
"""
_INSTANCE = '"id $(grep -s . /var/lib/cloud/data/instance-id)"'
_FETCH_SCRIPT = f"{CONFIG_DIRECTORY}/fetch-bundle.sh"
# Before the hook, a node with no password fetches the bundle if that is missing. With the mark,
# the script ran early in the boot, and a start that waited would hold back the user's scripts that
# may set up the proxy or CA. Without it, a failed start would end Cluster API's script for good.
_FETCH_DROP_IN = f"""\
[Service]
ExecStartPre=-/bin/sh -c 'PATH=/usr/local/bin:/usr/bin:/bin; \
while test -e {LOCAL_UNITS}/%n.d/{DROP_IN} -a -e {_FETCH_SCRIPT} && \
! grep -qsa "[[:graph:]]" {PASSWORD_FILE} /var/lib/rancher/*/agent/node-password.txt && \
! timeout 600 sh {_FETCH_SCRIPT} --if-missing && test ! -e {BOOTHOOK_MARK}; do sleep 10; done'
"""
_END = "END"
_PART = "nodepw.part"  # The bundle, beside the program, until its hash is checked.
# The path of a file that a script writes: with `put`, or directly with the command behind that.
_WRITTEN_PATH = re.compile(r"(?:\bput|install -D -m) \d+ (?:/dev/null )?(\.?/\S+)")


def for_payload(payload: Payload) -> str:
    """cloud-init runs it at every boot, before the agent. It acts again only if /etc was lost."""
    lines = [
        # cloud-init joins all of `bootcmd` into one script, which our `exit` must not end.
        "(",
        f"grep -qsxF {_INSTANCE} {BOOTHOOK_MARK} && exit",
        "set -e",
        "umask 022",
        f"cd {LOCAL_UNITS}",
        # The file has its mode before it has its text.
        'put() { install -D -m "$1" /dev/null "$2"; cat >"$2"; }',
        *_write_commands(_files(payload)),
        "systemctl daemon-reload",  # Before the download, so that no agent starts during it.
        # This boot was planned without that unit, and the variable may be there from the last.
        *(["systemctl start nodepw-agent-firmware || true"] if payload.agents else []),
        *_bundle_commands(payload),
        f"{_install_command(payload)} || true",
        "sync",
        f"echo {_INSTANCE} >{BOOTHOOK_MARK}",
        ")",
    ]
    return HEAD + "\n".join(lines) + "\n"


def is_ours(text: str) -> bool:
    return text.replace("\r\n", "\n").removeprefix("#cloud-boothook\n").startswith(HEAD)


def without_list_entry(theirs: bytes) -> bytes:
    """For a cloud-config that now gets a boothook. `true` is left, so that `bootcmd` is a list."""
    first_lines = rb"\r?\n\2".join(map(re.escape, HEAD.encode().splitlines()))
    entry = rb"(?m)^( *)- \|\r?\n( +)" + first_lines + rb"\r?\n(?:(?:\2.*|\r?)\n)*?\2\)\r?\n(?!\2)"
    return re.sub(entry, rb'\1- "true"\n', theirs)


def replace_earlier(theirs: Node, text: str, payload: Payload) -> None:
    """Put `text` wherever the YAML has an earlier script. Refuses entries that would clash."""
    refuse_other_hooks(base.units_in_document(theirs))

    def renewed(node: Node) -> Node:
        is_earlier = isinstance(node, Scalar) and is_ours(node.text)
        return edit.build(text)._replace(line=node.line) if is_earlier else node

    for node in base.walk(theirs):
        if isinstance(node, Sequence):
            node.items[:] = map(renewed, node.items)
        elif isinstance(node, Mapping):
            if (path := base.text_at(node, "path")) in payload.files:
                raise edit.written_twice(path)
            node.pairs[:] = [(key, renewed(value)) for key, value in node.pairs]


def refuse_other_hooks(units: Iterable[base.UnitText]) -> None:
    """Beside our script, a hook in another form would undo it, or hold the agent back."""
    if base.hooked_in(units):
        raise base.base_invalid(
            "it has the hook already, in a form that cannot be replaced whole, as in an output of "
            "0.3.0 or earlier",
            "Give --base the file that it was made from, with the same options. Or first remove "
            "each file and each command that has `nodepw-agent` in it.",
        )


def what_is_dropped(theirs: bytes, payload: Payload) -> Iterator[Finding]:
    """What the base's earlier script did and the new one does not. A seed is never dropped."""
    scripts = list(_scripts_in(theirs))
    if any(each.rpartition(f">{BOOTHOOK_MARK}")[2].strip() not in ("", ")") for each in scripts):
        cause = "lines were added to the end of our script, which is replaced whole"
        raise base.base_invalid(cause, "Move them to a script or a command of their own.")
    earlier = "".join(scripts)
    kept = {*payload.files, *(f"{LOCAL_UNITS}/{path}" for path in payload.unit_files)}
    dropped = []
    for written in dict.fromkeys(_WRITTEN_PATH.findall(earlier)):
        path = os.path.normpath(os.path.join(LOCAL_UNITS, written))
        if path in kept or path == _FETCH_SCRIPT:
            continue
        if path.startswith(CONFIG_FILE) or path.endswith(f".service.d/{DROP_IN}"):
            dropped.append(path)
        elif not path.startswith(LOCAL_UNITS):
            cause = f"it is an earlier output of render, whose {path} would be lost"
            raise base.base_invalid(cause, base.SAME_OPTIONS)
    if not payload.report and (" --report" in earlier or REPORT_TIMER in earlier):
        dropped.append("--report")
    if dropped:
        message = f"The base's earlier script had {', '.join(dropped)}, and the new one has not."
        fix = "Unless you meant that, give the options that it was made with."
        yield warning("earlier-options-dropped", message, fix)


def _scripts_in(theirs: bytes) -> Iterator[str]:
    for part in base.part_contents(theirs):
        values = (each.text for each in base.nodes_if_yaml(part) if isinstance(each, Scalar))
        yield from filter(is_ours, (part.decode(errors="replace"), *values))


def _files(payload: Payload) -> dict[str, str]:
    """By path, what the script writes.

    `install` writes the units that need the program. The hook, and the unit that hides the UEFI
    variable, do their part even without it.
    """
    units = unit_files(payload.program, payload.units)
    if payload.bundle:  # Else the program may come later, when nothing runs `install` again.
        units.pop(HEAL_UNIT, None)
    files = dict(payload.files)  # These come first, so the hook never lacks its seed.
    if payload.bundle and payload.bundle.url:
        files[_FETCH_SCRIPT] = _fetch_script(payload, payload.bundle)
        units |= {f"{each}.d/10-nodepw-agent-fetch.conf": _FETCH_DROP_IN for each in payload.agents}
    for path, text in units.items():
        # User data is short of room, so comments and empty lines go.
        files[f"{LOCAL_UNITS}/{path}"] = re.sub(r"(?m)^(#.*)?\n", "", text)
    return files


def _write_commands(files: dict[str, str]) -> Iterator[str]:
    """To save room, a text that repeats is copied from its first file."""
    first_paths: dict[str, str] = {}
    for path, text in files.items():
        put = f"put {_mode(path)} {_word(path)}"
        if (first := first_paths.setdefault(text, path)) != path:
            yield f"put {_mode(path)} {_near(path)} <{_near(first)}"
        elif _is_plain(text):
            yield f"{put} <<'{_END}'\n{text}{_END}"
        else:
            yield _decoded(text.encode(), f"| {put}")


def _mode(path: str) -> str:
    return "644" if path.startswith(f"{LOCAL_UNITS}/") else "600"


def _near(path: str) -> str:
    """As a word for the script, whose working directory is that of the units."""
    return _word(re.sub(f"^{LOCAL_UNITS}/", "./", path))


def _bundle_commands(payload: Payload) -> list[str]:
    if not (bundle := payload.bundle):
        return []
    if bundle.url:
        # This early, the network, its proxy or its CA may not be set up yet.
        return [f"timeout 60 sh {_FETCH_SCRIPT} || true"]
    unpack = _decoded(bundle.data, f">{_PART}")
    return ["(", *_checked_install(bundle, payload.program, unpack), ")"]


def _fetch_script(payload: Payload, bundle: Bundle) -> str:
    url = _word(bundle.url.replace(" ", "%20"))
    download = f'curl -fsSLg --retry 2 --retry-connrefused -o {_PART} "$2"'
    download += f' || wget -q -O {_PART} "$2" || true'  # A failure shows as a wrong hash.
    lines = [
        f'test "$1" = --if-missing && test -x {_word(payload.program)} && exit',
        f'set -e -- "$1" {url}',  # Once, to save room. A named variable would be envsubst's.
        *_checked_install(bundle, payload.program, download),
        f'test -z "$1" || {{ {_install_command(payload)}; }} || true',
    ]
    return "\n".join(lines) + "\n"


def _checked_install(bundle: Bundle, program: str, obtain: str) -> list[str]:
    """For a shell with `set -e`. Nothing is at the program's path until it is checked and whole."""
    directory = _word(os.path.dirname(program))
    complaint = "nodepw-agent: the bundle was not fetched, or has the wrong hash"
    return [
        f"mkdir -p {directory}",
        f"cd {directory}",
        f"rm -f {_PART}",
        obtain,
        f"{bundle.algorithm}sum <{_PART} | grep -q ^{bundle.digest} || "
        f"{{ rm -f {_PART}; echo '{complaint}' >&2; exit 1; }}",
        f"chmod 755 {_PART}",
        "sync",
        f"mv -f {_PART} {_word(program)}",
    ]


def _install_command(payload: Payload) -> str:
    """Saves a password that is there already, and writes the units that `_files` leaves out."""
    install, units = f"{_word(payload.program)} install", payload.chosen_units
    if not payload.program.startswith("/"):  # The hook looks there too.
        install = f'PATH="$(printenv PATH):/usr/local/bin:/opt/bin" {install}'
    install += " --report" if payload.report else ""
    # Of several units, only the node can tell which one to report on.
    if not units or (payload.report and len(units) > 1):
        return install
    return " && ".join(f"{install} --unit {_word(unit)}" for unit in units)


def _decoded(data: bytes, destination: str) -> str:
    return f"base64 -d <<'{_END}' {destination}\n{base64.encodebytes(data).decode()}{_END}"


def _is_plain(text: str) -> bool:
    """Whether a here-document, a YAML block, a MIME part and a template all leave it as it is."""
    is_risky = re.search(rf"^--|^{_END}$| $|[^\n -~]", text, re.MULTILINE)
    return text.endswith("\n") and not is_risky and not base.EXPANDABLE.search(text)


def _word(text: str) -> str:
    """One word for the shell, in ASCII, and with nothing that a template would act on."""
    if text.isascii() and not base.EXPANDABLE.search(text):
        return shlex.quote(text)
    escaped = re.sub(rb"[^\w/.:]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(text))
    return f"\"$(printf '{escaped.decode()}')\""
