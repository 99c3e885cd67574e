"""Merging our part into the user's own configuration."""

import json

from nodepw_agent.findings import Problem
from nodepw_agent.host import yamltree
from nodepw_agent.host.text import decode
from nodepw_agent.host.yaml_nodes import Mapping, Node, Scalar, Sequence
from nodepw_agent.host.yamltree import DEEPEST
from nodepw_agent.provision.document import build


def base_invalid(cause: str, fix: str = "Correct the file given to --base.") -> Problem:
    return Problem("base-invalid", f"The --base file cannot be merged into: {cause}.", fix)


def parse_yaml(data: bytes) -> list[Node]:
    try:
        found = list(yamltree.documents(data))
    except yamltree.YamlError as failure:
        raise base_invalid(str(failure)) from None
    return [_unshared(each) for each in found if not (isinstance(each, Scalar) and each.is_null)]


def parse_json(data: bytes) -> list[Node]:
    try:
        return [build(json.loads(decode(data)))]
    except json.JSONDecodeError as failure:
        raise base_invalid(f"line {failure.lineno} is not JSON") from None
    except RecursionError:
        raise base_invalid(f"it is nested deeper than {DEEPEST} levels") from None
    except ValueError as failure:
        raise base_invalid(str(failure)) from None


def only_mapping(documents: list[Node]) -> Mapping:
    if len(documents) > 1 or not all(isinstance(each, Mapping) for each in documents):
        raise base_invalid("it must be one document of `key: value` pairs")
    return next((each for each in documents if isinstance(each, Mapping)), Mapping([]))


def get(node: Node | None, key: str) -> Node | None:
    pairs = node.pairs if isinstance(node, Mapping) else []
    found = [value for name, value in pairs if isinstance(name, Scalar) and name.text == key]
    return found[-1] if found else None


def text_at(node: Node | None, key: str) -> str:
    value = get(node, key)
    return value.text if isinstance(value, Scalar) else ""


def merge(theirs: Mapping, ours: Mapping) -> None:
    """Add ours to theirs. In a list ours go first, and entries for one path or name are joined."""
    for key, value in ours.pairs:
        assert isinstance(key, Scalar)
        existing = get(theirs, key.text)
        if existing is None and get(theirs, "<<") is not None:
            raise base_invalid(f"`{key.text}` may be behind a `<<`", "Write those keys out.")
        if existing is None or (isinstance(existing, Scalar) and existing.is_null):
            theirs.pairs[:] = [pair for pair in theirs.pairs if pair[1] is not existing]
            theirs.pairs.append((key, value))
        elif isinstance(existing, Mapping) and isinstance(value, Mapping):
            merge(existing, value)
        elif isinstance(existing, Sequence) and isinstance(value, Sequence):
            # Rendering into an earlier result adds nothing.
            if _plain(Sequence(existing.items[: len(value.items)])) != _plain(value):
                existing.items[:0] = [item for item in value.items if not _joined(existing, item)]
        elif not (isinstance(existing, Scalar) and isinstance(value, Scalar)):
            raise base_invalid(f"line {existing.line}: `{key.text}` is of the wrong kind")
        elif existing.text != value.text:
            raise base_invalid(f"its `{key.text}` differs from ours", "Remove it from the base.")


def _joined(theirs: Sequence, item: Node) -> bool:
    """Whether their list has this entry already, now with our part in it."""
    for existing in theirs.items if isinstance(item, Mapping) else []:
        if _plain(existing) == _plain(item):
            return True
        if path := text_at(item, "path"):
            if path == text_at(existing, "path"):
                if get(item, "contents") or get(item, "content"):
                    raise base_invalid(f"it writes {path} too", "Remove that entry from the base.")
                return True  # A directory: theirs will do.
        elif text_at(item, "name") and text_at(item, "name") == text_at(existing, "name"):
            assert isinstance(existing, Mapping) and isinstance(item, Mapping)
            merge(existing, item)
            return True
    return False


def _unshared(node: Node) -> Node:
    """A copy for each alias, so that adding to one place adds to no other."""
    if isinstance(node, Sequence):
        return node._replace(items=[_unshared(item) for item in node.items])
    if isinstance(node, Scalar):
        return node
    if not all(isinstance(key, Scalar) for key, _ in node.pairs):
        raise base_invalid(f"line {node.line}: a value starts with {{{{", "Put it in quotes.")
    return node._replace(pairs=[(key, _unshared(value)) for key, value in node.pairs])


def _plain(node: Node) -> object:
    if isinstance(node, Mapping):
        return [(_plain(key), _plain(value)) for key, value in node.pairs]
    return node.text if isinstance(node, Scalar) else [_plain(item) for item in node.items]
