"""A shortcut for the plain files that most nodes have: lists and mappings of single words.

Importing PyYAML is a quarter of a boot's time. Anything in doubt is left to it, and a property
test holds the two to one result.
"""

import json

from nodepw_agent.host.yaml_nodes import Mapping, Node, Scalar, Sequence

_LONGEST = 16 << 10
_LONGEST_KEY = 64
_DEEPEST = 4
_KEY_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789-+"


def flat_mapping(text: str) -> Mapping | None:
    if len(text) > _LONGEST or not text.isascii() or not text.replace("\n", "").isprintable():
        return None
    try:
        document = _from_json(text) if text.startswith("{") else _from_lines(text)
    except (ValueError, RecursionError):  # Raised for whatever is in doubt.
        return None
    return document if isinstance(document, Mapping) and document.pairs else None


def _from_json(text: str) -> Node:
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

    def node(value: object, depth: int) -> Node:
        nonlocal position
        if not isinstance(value, list | tuple) or depth > _DEEPEST:
            return scalar(value)
        position = text.index("[" if isinstance(value, list) else "{", position) + 1
        line = text.count("\n", 0, position) + 1
        if isinstance(value, list):
            return Sequence([node(item, depth + 1) for item in value], line)
        return Mapping([(scalar(key, ":"), node(item, depth + 1)) for key, item in value], line)

    if "\\" in text:
        raise ValueError
    return node(json.loads(text, object_pairs_hook=tuple), 0)


def _from_lines(text: str) -> Node:
    numbered = enumerate(text.split("\n"), 1)
    rows = [(line, row) for line, row in numbered if row.lstrip()[:1] not in ("", "#")][::-1]
    if not rows or _indent(rows):
        raise ValueError
    document = _block(rows, 0)
    if rows:
        raise ValueError
    return document


def _block(rows: list[tuple[int, str]], depth: int) -> Node:
    """Takes a list or a mapping off the rows, which are in reverse order."""
    indent, first = _indent(rows), rows[-1][0]
    if depth > _DEEPEST:
        raise ValueError
    items: list[Node] = []
    while _indent(rows) == indent and rows[-1][1].startswith("- ", indent):
        line, row = rows.pop()
        item = row[indent + 2 :]
        if ": " in item and item.lstrip()[0] not in "{[":  # A mapping starts on the dash's line.
            rows.append((line, " " * (indent + 2) + item))
            items.append(_block(rows, depth + 1))
        else:
            items.append(_value(item, line))
    if items:
        return Sequence(items, first)
    pairs: list[tuple[Node, Node]] = []
    while _indent(rows) == indent:
        line, row = rows.pop()
        key, _, value = f"{row[indent:]} ".partition(": ")
        below = _indent(rows)
        is_list = below == indent and rows[-1][1].startswith("- ", indent)
        if value.strip():
            pairs.append((_key(key, line), _value(value, line)))
        else:
            nested = _block(rows, depth + 1) if below > indent or is_list else Scalar("", line)
            pairs.append((_key(key, line), nested))
    return Mapping(pairs, first)


def _indent(rows: list[tuple[int, str]]) -> int:
    return len(rows[-1][1]) - len(rows[-1][1].lstrip()) if rows else -1


def _key(text: str, line: int) -> Scalar:
    if not text[:1].isalpha() or len(text) >= _LONGEST_KEY or text.strip(_KEY_CHARACTERS):
        raise ValueError
    return Scalar(text, line)


def _value(text: str, line: int) -> Node:
    """A word, a `{key: word, ...}`, or a `[...]` of those mappings."""
    text = text.strip()
    if text.startswith("[{") and text.endswith("}]"):
        return Sequence([_value(f"{{{each}}}", line) for each in text[2:-2].split("}, {")], line)
    if not (text.startswith("{") and text.endswith("}")):
        return _word(text, line)
    pairs = [pair.split(": ") for pair in text[1:-1].split(", ")]
    if any(mark in word for _, word in pairs for mark in ",:?[]{}"):
        raise ValueError
    return Mapping([(_key(key, line), _word(word, line)) for key, word in pairs], line)


def _word(text: str, line: int) -> Scalar:
    text = text.strip()
    quote, inside = text[:1], text[1:-1]
    if len(text) > 1 and quote in "'\"" and text[-1] == quote:
        if quote not in inside and "\\" not in inside:
            return Scalar(inside, line, quote)
    elif (quote.isalnum() or quote == "/") and " " not in text and not text.endswith(":"):
        return Scalar(text, line)
    raise ValueError
