"""A shortcut for the flat files that most agents have: keys with words, or with lists of words.

Importing PyYAML is a quarter of a boot's time. Anything in doubt is left to it, and a property
test holds the two to one result.
"""

import json

from nodepw_agent.host.yaml_nodes import Mapping, Node, Scalar, Sequence

_LONGEST = 16 << 10
_LONGEST_KEY = 64
_KEY_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789-+"


def flat_mapping(text: str) -> Mapping | None:
    if len(text) > _LONGEST or not text.isascii() or not text.replace("\n", "").isprintable():
        return None
    return _from_json(text) if text.startswith("{") else _from_lines(text)


def _from_json(text: str) -> Mapping | None:
    """As Rancher writes its drop-in."""
    position = 0

    def scalar(value: object, then: str = "") -> Scalar:
        nonlocal position
        if not isinstance(value, str | bool):
            raise ValueError
        written = json.dumps(value)
        start = text.index(written, position)
        position = start + len(written)
        if not text.startswith(then, position) or (then and len(written) > _LONGEST_KEY):
            raise ValueError
        line = text.count("\n", 0, start) + 1
        return Scalar(value, line, '"') if isinstance(value, str) else Scalar(written, line)

    def node(value: object) -> Node:
        if not isinstance(value, list):
            return scalar(value)
        line = text.count("\n", 0, text.index("[", position)) + 1
        return Sequence([scalar(item) for item in value], line)

    try:
        pairs = json.loads(text, object_pairs_hook=tuple) if "\\" not in text else None
        return (
            Mapping([(scalar(key, ":"), node(value)) for key, value in pairs], 1) if pairs else None
        )
    except (ValueError, RecursionError):
        return None


def _from_lines(text: str) -> Mapping | None:
    pairs: list[tuple[Node, Node]] = []
    dash = None  # How the open list's items start: "" before its first, None with no list open.
    for line, content in enumerate(text.split("\n"), 1):
        if content.lstrip()[:1] in ("", "#"):
            continue
        indent, is_item, item = content.partition("- ")
        key, _, value = f"{content} ".partition(": ")
        if is_item and not indent.strip() and (word := _word(item, line)):
            if dash == "":
                dash, pairs[-1] = f"{indent}-", (pairs[-1][0], Sequence([], line))
            if dash != f"{indent}-" or not isinstance(items := pairs[-1][1], Sequence):
                return None
            items.items.append(word)
        elif key[:1].isalpha() and len(key) < _LONGEST_KEY and not key.strip(_KEY_CHARACTERS):
            if not (word := _word(value, line) if value.strip() else Scalar("", line)):
                return None
            pairs.append((Scalar(key, line), word))
            dash = None if value.strip() else ""
        else:
            return None
    return Mapping(pairs, pairs[0][0].line) if pairs else None


def _word(text: str, line: int) -> Scalar | None:
    text = text.strip()
    quote, inside = text[:1], text[1:-1]
    if len(text) > 1 and quote in "'\"" and text[-1] == quote:
        return None if quote in inside or "\\" in inside else Scalar(inside, line, quote)
    starts_well = quote.isalnum() or quote == "/"
    is_plain = starts_well and " " not in text and not text.endswith(":")
    return Scalar(text, line) if is_plain else None
