"""Writing changes into the user's YAML text, so that all else stays as they typed it.

A YAML printer would lose comments, which tools such as Flux act on, and would move a template's
tags. So only the entries that changed are printed, each into its place.
"""

import bisect
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import yaml

from nodepw_agent.host.yamltree import Mapping, Node, Sequence
from nodepw_agent.provision import document
from nodepw_agent.provision.document import plain

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LINE_END = re.compile("[\n\x85\u2028\u2029]")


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


class YamlText:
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
        self._printer = document.Printer(Sequence([]))

    def changed(self, before: list[Node], after: list[Node | None]) -> str:
        """`before` is what the text says, and `after` what it is to say, document by document.

        In `after`, an entry of a list has the line of the entry that it stands for; a new one, 0.
        """
        events = yaml.parse(self._text, _LOADER)
        roots = [self._span(next(events), events) for each in events if _starts_document(each)]
        for root, old, new in zip(roots, before, after, strict=True):
            if new is None:
                continue
            self._printer = document.Printer(new, {each.anchor for each in root.walk()})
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
