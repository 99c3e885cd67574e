"""Our own settings. Stores and seeds validate theirs through `Section`."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from nodepw_agent.findings import Problem
from nodepw_agent.host import files, yamltree
from nodepw_agent.host.root import Root
from nodepw_agent.host.yamltree import Mapping, Node, Scalar, Sequence

CONFIG_DIRECTORY = "/etc/rancher/nodepw-agent"
CONFIG_FILE = f"{CONFIG_DIRECTORY}/config.yaml"
FIRMWARE_FILE = f"{CONFIG_FILE}.d/50-keep-in-firmware.yaml"
CHART_FILE = f"{CONFIG_FILE}.d/00-chart.yaml"
KEYS = ("stores", "seed", "name", "bind-to-machine", "heal", "timeout", "keep-in-firmware")
_LONGEST_TIMEOUT = 280
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Entry(NamedTuple):
    node: Node
    file: str
    line: int


class Section:
    """A mapping that knows where it was written. Messages never quote a value: it may be secret."""

    def __init__(self, entries: dict[str, Entry], place: str) -> None:
        self._entries, self._place = entries, place

    def __contains__(self, key: str) -> bool:
        return self._node(key) is not None

    def invalid(self, key: str, cause: str, fix: str) -> Problem:
        entry = self._entries.get(key)
        return _invalid(f"{entry.file}, line {entry.line}" if entry else self._place, cause, fix)

    def allow(self, *keys: str) -> None:
        for key in self._entries:
            if key not in keys:
                shown = f"`{key}`" if len(key) < 32 else "here"
                raise self.invalid(key, f"unknown key {shown}", _suggest(key, keys))

    def text(self, key: str) -> str:
        node = self._node(key)
        if node is None:
            raise self.invalid(key, f"`{key}` is missing", f"Add `{key}: ...`.")
        if not isinstance(node, Scalar) or not node.text or not node.text.isprintable():
            raise self.invalid(key, f"`{key}` must be one line of text", "Put it in quotes.")
        return node.text

    def path(self, key: str) -> str:
        if not (path := self.text(key)).startswith("/"):
            raise self.invalid(key, f"`{key}` must be an absolute path", "Start it with /.")
        return os.path.normpath("/" + path.lstrip("/"))

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        if default is not None and key not in self:
            return default
        if (value := self.text(key)) not in options:
            raise self.invalid(key, f"`{key}` has an unknown value", _suggest(value, options))
        return value

    def switch(self, key: str, default: bool) -> bool:
        value = _SWITCHES.get(self.text(key).lower()) if key in self else default
        if value is None:
            raise self.invalid(key, f"`{key}` is neither true nor false", "Write true or false.")
        return value

    def switch_or_auto(self, key: str) -> bool | None:
        """None for `auto`, which is the default."""
        word = self.text(key).lower() if key in self else "auto"
        if word != "auto" and word not in _SWITCHES:
            raise self.invalid(key, f"`{key}` has an unknown value", "Write auto, true or false.")
        return _SWITCHES.get(word)

    def integer(self, key: str, default: int, lowest: int, highest: int, base: int = 10) -> int:
        try:
            # Base 0 refuses 010, which some YAML readers take for eight and others for ten.
            value = int(self.text(key), 0) if key in self else default
        except ValueError:
            value = lowest - 1
        if not lowest <= value <= highest:
            low, high = (hex(n) if base == 16 else str(n) for n in (lowest, highest))
            fix = f"Write a whole number from {low} to {high}, with no unit or leading zero."
            raise self.invalid(key, f"`{key}` is not a number in range", fix)
        return value

    def texts(self, key: str) -> list[str]:
        node = self._node(key)
        items = node.items if isinstance(node, Sequence) else []
        words = [item.text for item in items if isinstance(item, Scalar) and "\0" not in item.text]
        if not words or not words[0] or len(words) != len(items):
            fix = f'Write it as `{key}: [program, "{{node}}", ...]`, with braces inside quotes.'
            raise self.invalid(key, f"`{key}` must be a list of words", fix)
        return words

    def section(self, key: str) -> "Section | None":
        node = self._node(key)
        return None if node is None else _section(node, self._entries[key].file, f"`{key}`")

    def sections(self, key: str) -> "list[Section] | None":
        if (node := self._node(key)) is None:
            return None
        if not isinstance(node, Sequence):
            raise self.invalid(key, f"`{key}` must be a list", "Start each entry with `- `.")
        return [_section(item, self._entries[key].file, f"each of `{key}`") for item in node.items]

    def data(self, key: str) -> dict[str, object]:
        """A mapping that another program will read as JSON."""
        section = self.section(key)
        return {k: _plain(e.node, e.file) for k, e in section._entries.items()} if section else {}

    def _node(self, key: str) -> Node | None:
        node = self._entries[key].node if key in self._entries else None
        return None if isinstance(node, Scalar) and node.is_null else node


class Settings(NamedTuple):
    stores: list[Section] | None = None
    seed: Section | None = None
    name: str = "auto"
    bind_to_machine: bool = True
    heal: bool = True
    timeout: int = 60
    keep_in_firmware: bool | None = None  # None is `auto`.


def config_files(root: Root) -> list[str]:
    """In the order that they are read. Either ending will do, as for the agent's drop-ins."""
    if root.has_entry(CONFIG_DIRECTORY) and not root.exists(CONFIG_DIRECTORY):
        return [CONFIG_DIRECTORY]  # A dangling link, which reading it will report.
    paths = []
    for main in (f"{CONFIG_DIRECTORY}/config.yml", CONFIG_FILE):
        names = (name for name in root.names_in(f"{main}.d") if not name.startswith("."))
        paths += [main] if root.has_entry(main) else []
        paths += [f"{main}.d/{name}" for name in names if name.lower().endswith((".yaml", ".yml"))]
    # The chart's settings are the fleet's defaults, so every file of the host's own overrides them.
    return sorted(paths, key=lambda path: path != CHART_FILE)


def keys_in(root: Root, path: str) -> list[str]:
    """The top-level keys of one file. A file that is missing or invalid has none."""
    try:
        return list(_merged([(path, root.read(path, yamltree.YAML_LIMIT))])._entries)
    except (OSError, Problem):
        return []


def load_settings(root: Root) -> Settings:
    try:
        sources = [(root.shown(p), root.read(p, yamltree.YAML_LIMIT)) for p in config_files(root)]
    except OSError as failure:
        fix = "Run it as root." if isinstance(failure, PermissionError) else "Mend or remove it."
        raise _invalid(failure.filename or CONFIG_FILE, files.reason(failure), fix) from None
    return parse_settings(sources)


def parse_settings(sources: Iterable[tuple[str, bytes | None]]) -> Settings:
    top = _merged(sources)
    top.allow(*KEYS)
    return Settings(**{field: read(top) for field, read in _READERS.items()})


def salvage_settings(root: Root) -> Settings:
    """What still makes sense in an invalid configuration, so that a typo changes nothing else."""
    values: dict[str, Any] = {}
    try:
        paths = config_files(root)
    except OSError:
        return Settings(name="always")
    for path in paths:
        data, top = None, Section({}, path)
        with suppress(OSError, Problem):
            data = root.read(path, yamltree.YAML_LIMIT)
            top = _merged([(path, data)])
        if _may_hold_name(data, top):
            values["name"] = "always"  # Unless the file has a `name` that can be read.
        for field, read in _READERS.items():
            if field.replace("_", "-") in top:
                with suppress(Problem):
                    values[field] = read(top)
    return Settings(**values)


def _may_hold_name(data: bytes | None, top: Section) -> bool:
    """Whether a file may be meant to say `name: always`. `data` is None if it cannot be read.

    Missing that would rename a node. Assuming it without cause would give clones one name.
    """
    return data is None or "name" in top._entries or b"always" in data.replace(b"\0", b"").lower()


_READERS: dict[str, Callable[[Section], Any]] = {
    "stores": lambda top: top.sections("stores"),
    "seed": lambda top: top.section("seed"),
    "name": lambda top: top.choice("name", ("auto", "always", "never"), "auto"),
    "bind_to_machine": lambda top: top.switch("bind-to-machine", True),
    "heal": lambda top: top.switch("heal", True),
    "timeout": lambda top: top.integer("timeout", 60, 1, _LONGEST_TIMEOUT),
    "keep_in_firmware": lambda top: top.switch_or_auto("keep-in-firmware"),
}


def _merged(sources: Iterable[tuple[str, bytes | None]]) -> Section:
    entries: dict[str, Entry] = {}
    for file, data in sources:
        # Skipping it could start a node without the store or seed that it names.
        if data is None:
            raise _invalid(file, "it is a dangling symlink", "Restore its target, or remove it.")
        if (document := _document(data, file)) is not None:
            entries.update(_section(document, file, "the file")._entries)
    return Section(entries, CONFIG_FILE)


def _document(data: bytes, file: str) -> Node | None:
    try:
        found = (d for d in yamltree.documents(data) if not (isinstance(d, Scalar) and d.is_null))
        first, second = next(found, None), next(found, None)
    except yamltree.YamlError as failure:
        fix = "Correct the YAML: UTF-8, indented with spaces, and with quotes around odd values."
        raise Problem("config-invalid", f"{file}, {failure}.", fix) from None
    if second is not None:
        raise _invalid(f"{file}, line {second.line}", "a second document", "Remove the `---`.")
    return first


def _section(node: Node, file: str, what: str) -> Section:
    place = f"{file}, line {node.line}"
    if not isinstance(node, Mapping):
        fix = "Write `key: value` pairs, with a space after each colon."
        fix += " For example: `seed: {type: tpm}`." if what == "`seed`" else ""
        raise _invalid(place, f"{what} must be a mapping", fix)
    entries: dict[str, Entry] = {}
    for key, value in node.pairs:
        if not isinstance(key, Scalar):
            raise _invalid(f"{file}, line {key.line}", "a key must be text", "Add quotes.")
        if key.text in entries:
            fix = f"Keep either this one or that on line {entries[key.text].line}."
            raise _invalid(f"{file}, line {key.line}", f"`{key.text[:31]}` is repeated", fix)
        entries[key.text] = Entry(value, file, key.line)
    return Section(entries, place)


def _plain(node: Node, file: str) -> object:
    if isinstance(node, Sequence):
        return [_plain(item, file) for item in node.items]
    if isinstance(node, Mapping):
        return {k: _plain(e.node, file) for k, e in _section(node, file, "it")._entries.items()}
    is_number = not node.style and node.text.isascii() and node.text.isdigit()
    return int(node.text) if is_number and len(node.text) < 10 else node.text


def _suggest(word: str, options: Collection[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word[:64].lower(), list(options), n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(options)}."


def _invalid(place: str, cause: str, fix: str) -> Problem:
    return Problem("config-invalid", f"{place}: {cause}.", fix)
