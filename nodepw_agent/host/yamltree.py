"""Reading YAML within bounds. Scalars stay as typed, since each reader has its own rules."""

from collections.abc import Iterator
from functools import cache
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

    expansion = _Expansion()
    try:
        for document in yaml.compose_all(text, _loader()):
            yield expansion.of(document, depth=1)
    except yaml.MarkedYAMLError as failure:
        line = failure.problem_mark.line + 1 if failure.problem_mark else 1
        # Newer releases of libyaml have a limit of their own, which their look-ahead meets first.
        too_deep = "nesting depth" in str(failure.problem)
        raise YamlError(f"line {line}: {_TOO_DEEP if too_deep else failure.problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise YamlError("it holds a control character") from None


@cache
def _loader() -> Any:
    """PyYAML's own composer, on libyaml's parser. The composer in C crashes on deep nesting."""
    import yaml

    parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

    class Bounded(yaml.composer.Composer):
        depth = count = 0

        def compose_node(self: Any, parent: Any, index: Any) -> Any:
            event = self.peek_event()
            line = event.start_mark.line + 1
            if isinstance(event, yaml.AliasEvent):
                if event.anchor not in self.anchors:  # PyYAML's own error would quote the value.
                    raise YamlError(f"line {line}: a value that starts with * needs quotes")
                return super().compose_node(parent, index)
            self.anchors.pop(event.anchor, None)  # The agent lets an anchor be defined again.
            self.depth += 1
            self.count += 1
            if self.depth > DEEPEST and isinstance(event, yaml.CollectionStartEvent):
                raise YamlError(f"line {line}: {_TOO_DEEP}")
            if self.count > _MOST_NODES:
                raise YamlError(f"line {line}: it is too large")
            node: Any = super().compose_node(parent, index)
            self.depth -= 1
            node.tag = event.tag  # Only one that was typed.
            return node

    class Loader(Bounded, parser):  # type: ignore[misc]
        def __init__(self, text: str) -> None:
            parser.__init__(self, text)
            Bounded.__init__(self)

    return Loader


class _Expansion:
    """Turns PyYAML's nodes into ours, with a copy for each alias."""

    def __init__(self) -> None:
        self._nodes = self._text = 0

    def of(self, node: Any, depth: int) -> Node:
        line = node.start_mark.line + 1
        self._nodes += 1
        if self._nodes > _MOST_NODES or self._text > _MOST_TEXT:
            raise YamlError(f"line {line}: it is too large once its aliases are expanded")
        if node.id == "scalar":
            self._text += len(node.value)
            return Scalar(node.value, line, node.style or "", node.tag)
        if depth > DEEPEST:
            raise YamlError(f"line {line}: {_TOO_DEEP}")
        if node.id == "sequence":
            return Sequence([self.of(item, depth + 1) for item in node.value], line, node.tag)
        pairs = [(self.of(key, depth + 1), self.of(value, depth + 1)) for key, value in node.value]
        return Mapping(pairs, line, node.tag)
