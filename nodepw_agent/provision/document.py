"""Building and printing YAML and JSON. A scalar that a user typed is printed as it was typed."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from nodepw_agent.host.yaml_nodes import Mapping, Node, Scalar, Sequence
from nodepw_agent.host.yamltree import DEEPEST

_TEXT = "text"  # The tag of a string that we made, which is not printed.
_NOT_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class _Emitter(yaml.emitter.Emitter):
    """The Python one, so that the bytes do not depend on which libyaml is installed."""

    def choose_scalar_style(self) -> str:
        # For a tab or a trailing blank it would quote a block, and the backslashes break Jinja.
        event: Any = self.event
        is_block = event.style in ("|", ">") and not self.simple_key_context
        if is_block and event.value[:1].strip() and re.sub("[\t\n]", "", event.value).isprintable():
            return "|"
        return str(super().choose_scalar_style())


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


def to_yaml(documents: list[Node]) -> str:
    events: list[yaml.Event] = [yaml.StreamStartEvent()]
    for document in documents:
        events += [yaml.DocumentStartEvent(), *_events(document), yaml.DocumentEndEvent()]
    stream = io.StringIO()
    emitter = _Emitter(stream, allow_unicode=True, width=1 << 30)
    for event in [*events, yaml.StreamEndEvent()]:
        emitter.emit(event)
    return stream.getvalue()


def to_json(node: Node) -> str:
    return json.dumps(_python(node), indent=2) + "\n"


def mapping(value: dict[str, object]) -> Mapping:
    return Mapping([(build(key), build(item)) for key, item in value.items()])


def _events(node: Node) -> Iterator[yaml.Event]:
    if isinstance(node, Scalar):
        tag = None if node.tag == _TEXT else node.tag
        implicit = (tag is None and not node.style, tag is None)
        # An empty plain scalar is a null, which the emitter might otherwise put in quotes.
        text = node.text or ("null" if node.is_null else "")
        yield yaml.ScalarEvent(None, tag, implicit, text, style=node.style or None)
    elif isinstance(node, Sequence):
        yield yaml.SequenceStartEvent(None, node.tag, node.tag is None)
        for item in node.items:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    else:
        yield yaml.MappingStartEvent(None, node.tag, node.tag is None)
        for key, value in node.pairs:
            yield from _events(key)
            yield from _events(value)
        yield yaml.MappingEndEvent()


def _python(node: Node) -> object:
    if isinstance(node, Scalar):
        return node.text if node.tag == _TEXT else json.loads(node.text)
    if isinstance(node, Sequence):
        return [_python(item) for item in node.items]
    return {_python(key): _python(value) for key, value in node.pairs}
