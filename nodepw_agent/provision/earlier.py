"""A base that is an earlier output of `render`, of this release or an older one."""

import os
import re
from collections.abc import Iterator

from nodepw_agent.host.yamltree import Mapping, Node, Scalar, Sequence
from nodepw_agent.provision import base, multipart, shell
from nodepw_agent.provision.base_units import file_text

# The download, the opening of the gate, and its closing.
_COMMANDS = (
    re.compile(rf"^mkdir -p .*{re.escape(shell.NOT_FETCHED)}"),
    re.compile(rf"^for d in .*/{re.escape(shell.GATE_FILE)}\"; done$"),
    re.compile(rf"^cloud-init-per instance {shell.GATE_NAME} "),
)
_SAVE = re.compile(r"^\S+ install --save-only( --unit \S+)?( \|\| true)?$")
_PROGRAM = re.compile(r"timeout -k 5 300 (.*) ensure --unit|exec (.*) check --heal")
_CAPI_SETTING = re.compile(r"seed:\n  type: auto\n(  generation: \d+\n)?")
_FLEET_SETTING = re.compile(r"#.*\n(seed:\n  type: file\n)  path: .*\n(  scope: fleet\n.*\n)")
_BOOTHOOK_PATHS = re.compile(r"^install -D -m \d+ .* (/\S+)$|&& mv -f .* (\S+) \|\| \(rm ", re.M)


def merge(theirs: Mapping, ours: Mapping) -> None:
    renew(theirs, ours)
    base.merge(theirs, ours)


def renew(theirs: Node, ours: Node) -> None:
    """Bring our earlier entries up to date, in their places, so that merging finds them there."""
    current = [item for each in _lists(ours) for item in each.items]
    for entries in _lists(theirs):
        for index, entry in enumerate(entries.items):
            if base.get(entry, "op") and (value := base.get(entry, "value")):  # A JSON patch.
                _set(entry, "value", _renewed(value, current, _COMMANDS))
                continue
            # Ours is the fourth command at the latest, after our reload. Any other is the user's.
            may_be_save = 0 < index < 4 and _command(entries.items[index - 1]) == shell.RELOAD
            marks = (*_COMMANDS, _SAVE) if may_be_save else _COMMANDS
            entries.items[index] = _renewed(entry, current, marks)


def check_boothook_is_superseded(theirs: bytes, boothook: str) -> None:
    """Only the first boothook of ours acts, so it must write all that an earlier one did."""
    ours = _BOOTHOOK_PATHS.findall(boothook)
    for part in multipart.part_contents(theirs):
        text = part.decode(errors="replace").replace("\r\n", "\n")
        for path in _BOOTHOOK_PATHS.findall(text) if text.startswith(shell.BOOTHOOK_HEAD) else []:
            if path not in ours:
                raise base.base_invalid(
                    f"it is an earlier output of render, whose {''.join(path)} would be lost",
                    "Give the options that it was made with too, or use the file that it was "
                    "made from.",
                )


def _lists(node: Node) -> Iterator[Sequence]:
    return (each for each in base.walk(node) if isinstance(each, Sequence))


def _renewed(entry: Node, current: list[Node], marks: tuple[re.Pattern[str], ...]) -> Node:
    if not isinstance(entry, Mapping):
        mark = next((each for each in marks if each.search(_command(entry))), None)
        return next((each for each in current if mark and mark.search(_command(each))), entry)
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
