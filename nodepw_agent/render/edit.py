"""Adding our entries to the user's YAML or JSON, so that all else stays as they typed it.

Printing their YAML anew would lose its comments, which tools such as Flux act on, and would move
a template's tags. So only the entries that changed are printed, each into its place.
"""

import bisect
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import count, pairwise
from typing import Any, NamedTuple

import yaml

from nodepw_agent.findings import Problem
from nodepw_agent.host.text import decode
from nodepw_agent.host.yamltree import DEEPEST, Mapping, Node, Scalar, Sequence
from nodepw_agent.render import base
from nodepw_agent.render.base import Unmergeable, get, text_at

_STRING = "tag:yaml.org,2002:str"
_REPEATED = "repeated"  # In place of that tag, for a string that is to be printed once.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LINE_END = re.compile("[\n\x85\u2028\u2029]")
_MAKES_LINES = re.compile(r"\bn?indent\b|\\n ")


def build(value: object, depth: int = 0) -> Node:
    """From Python's own types. A string stays a string for every YAML reader."""
    if depth > DEEPEST:
        raise ValueError(f"it is nested deeper than {DEEPEST} levels")
    if isinstance(value, Scalar | Sequence | Mapping):
        return value
    if isinstance(value, dict):
        return Mapping([(build(key), build(item, depth + 1)) for key, item in value.items()])
    if isinstance(value, list):
        return Sequence([build(item, depth + 1) for item in value])
    if not isinstance(value, str):
        return Scalar(json.dumps(value))
    # A block that ends in empty lines would also take in those that follow it in the base.
    is_unfit_for_block = value.endswith("\n\n") or not value.replace("\n", "").isprintable()
    style = '"' if is_unfit_for_block else "|" if "\n" in value else ""
    return Scalar(value, style=style, tag=_STRING)


def mapping(value: dict[str, object]) -> Mapping:
    return Mapping([(build(key), build(item)) for key, item in value.items()])


def repeated(text: str) -> Scalar:
    """A text that a document prints once, and refers to by an alias wherever else it has it."""
    return Scalar(text, style="|", tag=_REPEATED)


def plain(node: Node) -> object:
    """What it says, for comparing, without how it is written."""
    if isinstance(node, Mapping):
        return {plain(key): plain(value) for key, value in node.pairs}
    if isinstance(node, Sequence):
        return [plain(item) for item in node.items]
    return None if node.is_null else node.text


def merge(theirs: Mapping, ours: Mapping) -> None:
    """Add ours to theirs. In a list ours go first, and entries for one path or name are joined."""
    for key, value in ours.pairs:
        assert isinstance(key, Scalar)
        existing = get(theirs, key.text)
        if existing is None and get(theirs, "<<") is not None:
            raise Unmergeable(f"`{key.text}` may be behind a `<<`, so write those keys out")
        if existing is None or base.is_empty(existing):
            theirs.pairs[:] = [pair for pair in theirs.pairs if pair[1] is not existing]
            theirs.pairs.append((key, value))
        elif isinstance(existing, Mapping) and isinstance(value, Mapping):
            merge(existing, value)
        elif isinstance(existing, Sequence) and isinstance(value, Sequence):
            prepend(existing, value)
        elif not (isinstance(existing, Scalar) and isinstance(value, Scalar)):
            raise Unmergeable(f"line {existing.line}: `{key.text}` is of the wrong kind")
        elif existing.text != value.text:
            what = f"`{key.text}` of {name}" if (name := text_at(ours, "name")) else f"`{key.text}`"
            raise base.base_invalid(f"its {what} differs from ours", "Remove it, or rename it.")


def prepend(theirs: Sequence, ours: Sequence) -> None:
    theirs.items[:0] = [item for item in ours.items if not _joined(theirs, item)]


def _joined(theirs: Sequence, item: Node) -> bool:
    """Whether their list has this entry already, now with our part in it."""
    for existing in theirs.items:
        if plain(existing) == plain(item):
            return True
        if get(item, "op"):
            continue  # A JSON patch, whose `path` is no file.
        if path := text_at(item, "path"):
            if path == text_at(existing, "path"):
                if get(item, "contents") or get(item, "content"):
                    raise written_twice(path)
                return True  # A directory: theirs will do.
        elif text_at(item, "name") and text_at(item, "name") == text_at(existing, "name"):
            assert isinstance(existing, Mapping) and isinstance(item, Mapping)
            merge(existing, item)
            return True
    return False


def written_twice(path: str) -> Problem:
    fix = f"Remove that entry. If the base is an earlier output of render: {base.SAME_OPTIONS}"
    return base.base_invalid(f"it writes {path} too", fix)


def set_value(entry: Mapping, key: str, value: Node) -> None:
    """Replace the value of a key that the entry has."""
    entry.pairs[:] = [(name, value if plain(name) == key else old) for name, old in entry.pairs]


def parse_json(data: bytes) -> list[Node]:
    try:
        return [build(json.loads(decode(data)))]
    except json.JSONDecodeError as failure:
        raise Unmergeable(f"line {failure.lineno} is not JSON") from None
    except RecursionError:
        raise base.base_invalid(f"it is nested deeper than {DEEPEST} levels") from None
    except ValueError as failure:
        raise base.base_invalid(str(failure)) from None


def to_json(node: Node) -> str:
    return json.dumps(_python(node), indent=2) + "\n"


def _python(node: Node) -> object:
    if isinstance(node, Scalar):
        return node.text if node.tag == _STRING else json.loads(node.text)
    if isinstance(node, Sequence):
        return [_python(item) for item in node.items]
    return {_python(key): _python(value) for key, value in node.pairs}


def to_yaml(documents: list[Node]) -> str:
    return "---\n".join(_Printer().text(each) for each in documents)


def print_yaml(documents: list[Node], theirs: bytes, openers: tuple[str, ...] = ("",)) -> str:
    """Their text, with the changes that `documents` have had since they were parsed from it.

    Refuses if a template's tag, of those that start with an opener, would expand differently.
    """
    before, original = base.all_documents(theirs), decode(theirs)
    source = _YamlText(original)
    if all(map(base.is_empty, before)):
        text = "".join(f"{each}\n" for each in source.comments.values()) + to_yaml(documents)
    else:
        changed = iter(documents)
        after = [None if base.is_empty(old) else next(changed) for old in before]
        text = source.changed(before, after)
    commented = (tag for each in source.comments.values() for tag in _tags(each, openers))
    if any(map(base.DIRECTIVE.match, commented)):
        raise Unmergeable("a comment has a directive, which might leave our part out")
    if line := _first_changed_line(original, text, openers):
        raise Unmergeable(f"merging would change what line {line} expands to")
    if plain(Sequence(base.parse_yaml(text.encode()))) != plain(Sequence(documents)):
        raise Unmergeable("our part would change one of its values, so end it with a line break")
    return text


def _tags(text: str, openers: tuple[str, ...]) -> list[str]:
    return [tag for tag in base.TAG.findall(text) if tag.startswith(openers)]


def _first_changed_line(before: str, after: str, openers: tuple[str, ...]) -> int | None:
    """The first line of `before` with a tag that `after` has lost, reworded or moved."""
    kept = {line.rstrip() for line in after.split("\n")}
    for number, line in enumerate(before.split("\n"), 1):
        tags = _tags(line, openers)
        if tags and line.rstrip() not in kept:
            # One that expands to several lines fits only at the indentation that it has.
            is_alone = not base.TAG.sub("", line).strip()
            makes_lines = is_alone or any(map(_MAKES_LINES.search, tags))
            if makes_lines or any(tag not in after for tag in tags):
                return number
    return None


class _Printer:
    """Prints the pieces of one document, in their order."""

    def __init__(self, taken_anchors: Collection[str | None] = ()) -> None:
        names = (f"nodepw-agent-{number}" for number in count(1))
        self._free_anchors = (name for name in names if name not in taken_anchors)
        self._repeated: dict[str, yaml.Node] = {}
        # PyYAML's own tables. Each piece gets the same, so it can refer to an earlier one's anchor.
        self._anchors: dict[yaml.Node, str] = {}
        self._printed: dict[yaml.Node, bool] = {}

    def text(self, node: Node) -> str:
        stream = io.StringIO()
        # The Python one, so that the bytes do not depend on which libyaml is installed.
        dumper: Any = yaml.SafeDumper(stream, allow_unicode=True, width=1 << 30)
        dumper.anchors, dumper.serialized_nodes = self._anchors, self._printed
        dumper.open()
        dumper.serialize(self._for_pyyaml(node, dumper))
        return stream.getvalue()

    def _for_pyyaml(self, node: Node, dumper: Any) -> yaml.Node:
        if isinstance(node, Sequence):
            items = [self._for_pyyaml(item, dumper) for item in node.items]
            return yaml.SequenceNode(node.tag or dumper.DEFAULT_SEQUENCE_TAG, items)
        if isinstance(node, Mapping):
            pairs = [[self._for_pyyaml(each, dumper) for each in pair] for pair in node.pairs]
            return yaml.MappingNode(node.tag or dumper.DEFAULT_MAPPING_TAG, pairs)
        if node.tag == _REPEATED:
            if node.text not in self._repeated:
                self._repeated[node.text] = yaml.ScalarNode(_STRING, node.text, style="|")
                self._anchors[self._repeated[node.text]] = next(self._free_anchors)
            return self._repeated[node.text]
        # A plain scalar of theirs keeps its type, and a quoted one stays a string.
        text = node.text or ("null" if node.is_null else "")
        tag = node.tag or dumper.resolve(yaml.ScalarNode, text, (not node.style, False))
        return yaml.ScalarNode(tag, text, style=node.style or None)


class _Span(NamedTuple):
    """Where a node is in the text. A mapping's children are its keys and values in turn."""

    start: int
    end: int
    children: list["_Span"]
    is_block: bool = False  # A collection with each entry on lines of its own.
    anchor: str | None = None
    alias: str | None = None

    def walk(self) -> Iterator["_Span"]:
        yield self
        for child in self.children:
            yield from child.walk()


class _Entry(NamedTuple):
    """A list's item from its dash on, or a mapping's pair from its key on."""

    start: int
    value: _Span


class _YamlText:
    """A text that is known to be YAML."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._lines = [0, *(end.end() for end in _LINE_END.finditer(text))]
        tokens = [
            (self._offset(token.start_mark), self._offset(token.end_mark), type(token))
            for token in yaml.scan(text, _LOADER)
        ]
        self._dashes = [start for start, _, kind in tokens if kind is yaml.BlockEntryToken]
        self.comments = {
            comment.start(): comment[0]
            for (_, gap, _), (end, _, _) in pairwise(tokens)
            for comment in re.compile("#.*").finditer(text, gap, end)
        }
        self._edits: list[tuple[int, int, str]] = []
        self._changed_anchors: set[str | None] = set()
        self._printer = _Printer()

    def changed(self, before: list[Node], after: list[Node | None]) -> str:
        """`before` is what the text says, and `after` what it is to say, document by document.

        In `after`, an entry of a list has the line of the entry that it stands for; a new one, 0.
        """
        events = yaml.parse(self._text, _LOADER)
        roots = [self._span(next(events), events) for each in events if _starts_document(each)]
        for root, old, new in zip(roots, before, after, strict=True):
            if new is None:
                continue
            self._printer = _Printer({each.anchor for each in root.walk()})
            if not self._edit_within(root, old, new, is_root=True):
                self._replace(root.start, root, new, is_root=True)
        text, position = "", 0
        for start, end, added in sorted(self._edits, key=lambda edit: edit[:2]):
            text += self._text[position:start]
            text += "\n" * (start == len(self._text) and not text.endswith("\n")) + added
            position = max(position, end)
        return text + self._text[position:]

    def _edit_within(self, span: _Span, old: Node, new: Node, is_root: bool = False) -> bool:
        """Returns False if the node has to be printed anew as a whole."""
        if plain(old) != plain(new):
            self._changed_anchors.add(span.anchor)
        elif not any(each.alias and each.alias in self._changed_anchors for each in span.walk()):
            return True
        if span.is_block and isinstance(old, Sequence) and isinstance(new, Sequence):
            self._edit_list(span, old, new)
            return True
        if span.is_block and isinstance(old, Mapping) and isinstance(new, Mapping):
            return self._edit_mapping(span, old, new, is_root)
        return False

    def _edit_list(self, span: _Span, old: Sequence, new: Sequence) -> None:
        entries = [
            _Entry(self._dashes[bisect.bisect_left(self._dashes, item.start) - 1], item)
            for item in span.children
        ]
        waiting = new.items[::-1]
        for index, (entry, item) in enumerate(zip(entries, old.items, strict=True)):
            while waiting and not waiting[-1].line:
                self._insert(entries, index, Sequence([waiting.pop()]))
            if not waiting or waiting[-1].line != item.line:
                self._replace(*entry, None)
            elif not self._edit_within(entry.value, item, wanted := waiting.pop()):
                self._replace(*entry, Sequence([wanted]))
        if waiting:
            self._insert(entries, len(entries), Sequence(waiting[::-1]))

    def _edit_mapping(self, span: _Span, old: Mapping, new: Mapping, is_root: bool) -> bool:
        keys, values = span.children[::2], span.children[1::2]
        if any("?" in self._before(key.start) for key in keys):
            return False
        entries = [_Entry(key.start, value) for key, value in zip(keys, values, strict=True)]
        places = {plain(key): index for index, (key, _) in enumerate(old.pairs)}
        wanted = {plain(pair[0]): pair for pair in new.pairs}
        added = Mapping([pair for name, pair in wanted.items() if name not in places])
        # A last value may run on into whatever follows it: a template's tag can strip the line's
        # end, and a block that ends the file without one would gain it.
        last = self._text[entries[-1].start : self._line_end(span.end)]
        is_open = re.search(r"(~\}|-[%}#]\})\s*\Z", last) or ("\n" in last and last[-1] != "\n")
        for index, (entry, (key, value)) in enumerate(zip(entries, old.pairs, strict=True)):
            if added.pairs and is_open and entry is entries[-1]:
                self._insert(entries, index, added, is_root)
            if (pair := wanted.get(plain(key))) is None:
                self._replace(*entry, None)
            elif places[plain(key)] == index and not self._edit_within(entry.value, value, pair[1]):
                self._replace(*entry, Mapping([pair]))
        if added.pairs and not is_open:
            self._insert(entries, len(entries), added)
        return True

    def _insert(self, entries: list[_Entry], index: int, node: Node, is_root: bool = False) -> None:
        """Before the entry with this index, and before the comments that introduce it."""
        first = entries[0].start
        indent = " " * len(self._before(first))
        text = _indented(self._printer.text(node), indent)
        if not index and (is_root or self._before(first).strip()):
            self._edits.append((first, first, text[len(indent) :] + indent))
            return
        position = self._line_end(entries[index - 1].value.end) if index else first - len(indent)
        while not index and position and self._before(position - 1).lstrip().startswith("#"):
            position -= len(self._before(position - 1)) + 1
        # A line that is indented further would become part of a block of text that we end with.
        deeper = re.compile(rf"(([ \t]*(#.*)?\n)*{indent}[ \t]+(#.*)?(\n|\Z))?")
        position += len(found[0]) if (found := deeper.match(self._text, position)) else 0
        self._edits.append((position, position, text))

    def _replace(self, start: int, span: _Span, node: Node | None, is_root: bool = False) -> None:
        """The comments in what is replaced go above it."""
        self._changed_anchors |= {each.anchor for each in span.walk()}
        end, before = self._line_end(span.end), self._before(start)
        text = "".join(f"{each}\n" for place, each in self.comments.items() if start <= place < end)
        text += self._printer.text(node) if node else ""
        text = _indented(text, "" if is_root else " " * len(before))
        if not before.strip():
            start -= len(before)
        else:  # It follows a dash, or a document's three.
            text = text[len(before) :] if text and not is_root else f"\n{text}"
        self._edits.append((start, end, text))

    def _span(self, event: Any, events: Iterator[Any]) -> _Span:
        start, end = self._offset(event.start_mark), self._offset(event.end_mark)
        if isinstance(event, yaml.AliasEvent):
            return _Span(start, end, [], alias=event.anchor)
        if isinstance(event, yaml.ScalarEvent):
            return _Span(start, end, [], anchor=event.anchor)
        children = []
        while not isinstance(child := next(events), yaml.CollectionEndEvent):
            children.append(self._span(child, events))
        end = self._offset(child.end_mark) if event.flow_style else children[-1].end
        return _Span(start, end, children, not event.flow_style, event.anchor)

    def _offset(self, mark: Any) -> int:
        # At the end of a text that lacks its last line end, the parser counts one more line.
        is_inside = mark.line < len(self._lines)
        return int(self._lines[mark.line] + mark.column) if is_inside else len(self._text)

    def _before(self, offset: int) -> str:
        """What precedes it on its line."""
        return self._text[self._lines[bisect.bisect(self._lines, offset) - 1] : offset]

    def _line_end(self, offset: int) -> int:
        """The first start of a line from here on."""
        index = bisect.bisect_left(self._lines, offset)
        return self._lines[index] if index < len(self._lines) else len(self._text)


def _starts_document(event: object) -> bool:
    return isinstance(event, yaml.DocumentStartEvent)


def _indented(text: str, indent: str) -> str:
    return re.sub(r"(?m)^(?=.)", indent, text)
