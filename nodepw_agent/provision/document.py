"""Building and printing YAML and JSON. A scalar that a user typed keeps its quotes."""

import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

import yaml

from nodepw_agent.host.yamltree import DEEPEST, Mapping, Node, Scalar, Sequence

# The tags of strings that we made, which are not printed.
_TEXT, _SHARED = "text", "shared"
_NOT_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class _Emitter(yaml.emitter.Emitter):
    """The Python one, so that the bytes do not depend on which libyaml is installed."""

    def choose_scalar_style(self) -> str:
        event: Any = self.event
        # A block that keeps its empty lines would also take those that follow it in the base.
        if event.value.endswith("\n\n") or not re.sub("[\t\n]", "", event.value).isprintable():
            return '"'
        # For a tab or a trailing blank it would quote a block, and the backslashes break Jinja.
        if event.style in ("|", ">") and not self.simple_key_context:
            return "|" if event.value.strip() else '"'
        return str(super().choose_scalar_style())


class Printer:
    """Prints the pieces of one document, in their order."""

    def __init__(self, whole: Node, taken_anchors: Collection[str | None] = ()) -> None:
        scalars = (each for each in walk(whole) if isinstance(each, Scalar))
        self._uses = Counter(each.text for each in scalars if each.tag == _SHARED)
        names = (f"nodepw-agent-{number}" for number in count(1))
        self._free_anchors = (name for name in names if name not in taken_anchors)
        self._anchors: dict[str, str] = {}

    def text(self, node: Node) -> str:
        stream = io.StringIO()
        emitter = _Emitter(stream, allow_unicode=True, width=1 << 30)
        start, end = yaml.StreamStartEvent(), yaml.DocumentEndEvent()
        for event in [start, yaml.DocumentStartEvent(), *self._events(node), end]:
            emitter.emit(event)
        return stream.getvalue()

    def _events(self, node: Node) -> Iterator[yaml.Event]:
        if isinstance(node, Scalar):
            yield self._scalar(node)
        elif isinstance(node, Sequence):
            yield yaml.SequenceStartEvent(None, node.tag, node.tag is None)
            for item in node.items:
                yield from self._events(item)
            yield yaml.SequenceEndEvent()
        else:
            yield yaml.MappingStartEvent(None, node.tag, node.tag is None)
            for key, value in node.pairs:
                yield from self._events(key)
                yield from self._events(value)
            yield yaml.MappingEndEvent()

    def _scalar(self, node: Scalar) -> yaml.Event:
        anchor = None
        if node.tag == _SHARED and self._uses[node.text] > 1:
            if node.text in self._anchors:
                return yaml.AliasEvent(self._anchors[node.text])
            anchor = self._anchors[node.text] = next(self._free_anchors)
        tag = None if node.tag in (_TEXT, _SHARED) else node.tag
        implicit = (tag is None and not node.style, tag is None)
        # An empty plain scalar is a null, which the emitter might otherwise put in quotes.
        text = node.text or ("null" if node.is_null else "")
        return yaml.ScalarEvent(anchor, tag, implicit, text, style=node.style or None)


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


def shared(text: str) -> Scalar:
    """A text that a document prints once, and refers to by an alias wherever else it has it."""
    return Scalar(text, style="|", tag=_SHARED)


def walk(node: Node) -> Iterator[Node]:
    """The node, and every value below it."""
    yield node
    if not isinstance(node, Scalar):
        for child in node.items if isinstance(node, Sequence) else (v for _, v in node.pairs):
            yield from walk(child)


def plain(node: Node) -> object:
    """What it says, for comparing, without how it is written."""
    if isinstance(node, Mapping):
        return {plain(key): plain(value) for key, value in node.pairs}
    if isinstance(node, Sequence):
        return [plain(item) for item in node.items]
    return None if node.is_null else node.text


def to_yaml(documents: list[Node]) -> str:
    return "---\n".join(Printer(each).text(each) for each in documents)


def to_json(node: Node) -> str:
    return json.dumps(_python(node), indent=2) + "\n"


def mapping(value: dict[str, object]) -> Mapping:
    return Mapping([(build(key), build(item)) for key, item in value.items()])


def _python(node: Node) -> object:
    if isinstance(node, Scalar):
        return node.text if node.tag == _TEXT else json.loads(node.text)
    if isinstance(node, Sequence):
        return [_python(item) for item in node.items]
    return {_python(key): _python(value) for key, value in node.pairs}
