"""Building and printing YAML and JSON. A scalar that a user typed is printed as it was typed."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from nodepw_agent.host.yamltree import DEEPEST, Mapping, Node, Scalar, Sequence
from nodepw_agent.provision.templates import kind_of

_TEXT = "text"  # The tag of a string that we made, which is not printed.
_NOT_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class _Emitter(yaml.emitter.Emitter):
    """The Python one, so that the bytes do not depend on which libyaml is installed."""

    def choose_scalar_style(self) -> str:
        # For a tab or a trailing blank it would quote a block, and the backslashes break Jinja.
        event: Any = self.event
        is_block = event.style in ("|", ">") and not self.simple_key_context
        first, flat = event.value.lstrip("\n")[:1], re.sub("[\t\n]", "", event.value)
        if is_block and first.strip() and flat.isprintable():
            return "|"
        return str(super().choose_scalar_style())

    def determine_block_hints(self, text: str) -> str:
        # It would state its own indentation for a leading empty line, and we may use another.
        return str(super().determine_block_hints(text.lstrip("\n") or text))

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        outer = self.indent or 0
        super().increase_indent(flow, indentless)
        if not flow and (column := getattr(self.event, "column", 0)) > outer:
            self.indent = column

    def write_literal(self, text: str) -> None:
        self.indent = max(self.indent or 0, getattr(self.event, "column", 0))
        super().write_literal(text)

    def write_plain(self, text: str, split: bool = True) -> None:
        if (column := getattr(self.event, "column", 0)) >= (self.indent or 1):
            self.indent = column
            self.write_indent()
        super().write_plain(text, split)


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
    is_word = (
        re.fullmatch(r"[a-zA-Z/][\w./@-]*", value, re.ASCII) and value.lower() not in _NOT_WORDS
    )
    return Scalar(value, style="" if is_word else "|" if "\n" in value else "'", tag=_TEXT)


def to_yaml(documents: list[Node], source: str = "") -> str:
    """`source` is what they were parsed from. If that is a template, its indentation is kept,
    since any tag may expand to several lines that are indented to fit it.
    """
    lines = source.split("\n") if kind_of(source) else []
    events: list[yaml.Event] = [yaml.StreamStartEvent()]
    for document in documents:
        events += [yaml.DocumentStartEvent(), *_events(document, lines), yaml.DocumentEndEvent()]
    stream = io.StringIO()
    emitter = _Emitter(stream, allow_unicode=True, width=1 << 30)
    for event in [*events, yaml.StreamEndEvent()]:
        emitter.emit(event)
    return stream.getvalue()


def to_json(node: Node) -> str:
    return json.dumps(_python(node), indent=2) + "\n"


def mapping(value: dict[str, object]) -> Mapping:
    return Mapping([(build(key), build(item)) for key, item in value.items()])


def _events(node: Node, source: list[str]) -> Iterator[yaml.Event]:
    if isinstance(node, Scalar):
        tag = None if node.tag == _TEXT else node.tag
        implicit = (tag is None and not node.style, tag is None)
        # An empty plain scalar is a null, which the emitter might otherwise put in quotes.
        text = node.text or ("null" if node.is_null else "")
        event = yaml.ScalarEvent(None, tag, implicit, text, style=node.style or None)
        yield _at(_text_column(node, source), event)
    elif isinstance(node, Sequence):
        column = _width(" *(?=- )", node.items, source)
        yield _at(column, yaml.SequenceStartEvent(None, node.tag, node.tag is None))
        for item in node.items:
            yield from _events(item, source)
        yield yaml.SequenceEndEvent()
    else:
        column = _width(" *(- +)*", [key for key, _ in node.pairs], source)
        yield _at(column, yaml.MappingStartEvent(None, node.tag, node.tag is None))
        for key, value in node.pairs:
            yield from _events(key, source)
            yield from _events(value, source)
        yield yaml.MappingEndEvent()


def _at(column: int, event: yaml.Event) -> yaml.Event:
    """The emitter takes this column if it fits there. 0 leaves it the choice."""
    vars(event)["column"] = column
    return event


def _width(pattern: str, entries: list[Node], source: list[str]) -> int:
    """Of what the pattern matches on the line of the first entry that is from the source."""
    line = next((source[each.line - 1] for each in entries if 0 < each.line <= len(source)), "")
    found = re.match(pattern, line)
    return found.end() if found else 0


def _text_column(scalar: Scalar, source: list[str]) -> int:
    """For a block, or a value on a line of its own, that a template may expand to several lines."""
    is_block, lines = scalar.style == "|", scalar.text.split("\n")
    empty = len(scalar.text) - len(scalar.text.lstrip("\n"))
    index, lines = scalar.line + empty if is_block else scalar.line - 1, lines[empty:]
    if not (scalar.line and index < len(source) and kind_of(scalar.text)):
        return 0
    column = len(source[index]) - len(source[index].lstrip(" "))
    return column if lines[0] and source[index][column:].rstrip() == lines[0].rstrip() else 0


def _python(node: Node) -> object:
    if isinstance(node, Scalar):
        return node.text if node.tag == _TEXT else json.loads(node.text)
    if isinstance(node, Sequence):
        return [_python(item) for item in node.items]
    return {_python(key): _python(value) for key, value in node.pairs}
