"""A YAML document. Scalars stay as typed, since each reader has its own rules for them."""

from typing import NamedTuple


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
