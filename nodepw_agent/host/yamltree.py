"""Reading YAML within bounds. Scalars stay as typed, since each reader has its own rules."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nodepw_agent.host.text import decode

YAML_LIMIT = 1 << 20
DEEPEST = 64
_TOO_DEEP = f"it is nested deeper than {DEEPEST} levels"
# Counted with aliases expanded, which is what stops an alias bomb.
_MOST_NODES = 200_000
_MOST_TEXT = 8 * YAML_LIMIT


class Scalar(NamedTuple):
    text: str
    line: int = 0
    style: str = ""  # Empty for a plain scalar; else its quote, or | or >.
    tag: str | None = None

    @property
    def is_null(self) -> bool:
        return not self.style and not self.tag and self.text in ("", "~", "null", "Null", "NULL")


class Sequence(NamedTuple):
    items: list["Node"]
    line: int = 0
    tag: str | None = None


class Mapping(NamedTuple):
    pairs: list[tuple["Node", "Node"]]
    line: int = 0
    tag: str | None = None


Node = Scalar | Sequence | Mapping


class YamlError(ValueError):
    """Says where and what, and never quotes a value: the file may hold a token."""


def documents(data: bytes) -> Iterator[Node]:
    """One at a time, so that a reader of the first alone is not troubled by the rest."""
    try:
        text = decode(data)
    except ValueError as failure:
        raise YamlError(str(failure)) from None
    return parsed_documents(text)


def parsed_documents(text: str) -> Iterator[Node]:
    import yaml  # A node with no configuration file should not pay for it.

    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield _Composer(events).compose(next(events), 1)
    except yaml.MarkedYAMLError as failure:
        line = failure.problem_mark.line + 1 if failure.problem_mark else 1
        # Newer releases of libyaml have a limit of their own, which their look-ahead meets first.
        too_deep = "nesting depth" in str(failure.problem)
        raise YamlError(f"line {line}: {_TOO_DEEP if too_deep else failure.problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise YamlError("it holds a control character") from None


class _Composer:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._nodes = self._text = self._deepest = 0

    def compose(self, event: Any, depth: int) -> Node:
        kind, line = type(event).__name__, event.start_mark.line + 1
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise YamlError(f"line {line}: a value that starts with * needs quotes")
            node, nodes, text, height = self._anchors[event.anchor]
            self._count(nodes, text, depth + height, line)
            return node
        nodes, text, outer_deepest, self._deepest = self._nodes, self._text, self._deepest, 0
        if kind == "ScalarEvent":
            self._count(1, len(event.value), depth - 1, line)
            node = Scalar(event.value, line, event.style or "", event.tag)
        else:
            self._count(1, 0, depth, line)
            items = []
            while not type(child := next(self._events)).__name__.endswith("EndEvent"):
                items.append(self.compose(child, depth + 1))
            if kind == "SequenceStartEvent":
                node = Sequence(items, line, event.tag)
            else:
                node = Mapping(list(zip(items[::2], items[1::2], strict=True)), line, event.tag)
        if event.anchor:
            size = (self._nodes - nodes, self._text - text, self._deepest - depth)
            self._anchors[event.anchor] = (node, *size)
        self._deepest = max(self._deepest, outer_deepest)
        return node

    def _count(self, nodes: int, text: int, depth: int, line: int) -> None:
        self._nodes += nodes
        self._text += text
        self._deepest = max(self._deepest, depth)
        if depth > DEEPEST:
            raise YamlError(f"line {line}: {_TOO_DEEP}")
        if self._nodes > _MOST_NODES or self._text > _MOST_TEXT:
            how = " once its aliases are expanded" if self._anchors else ""
            raise YamlError(f"line {line}: it is too large{how}")
