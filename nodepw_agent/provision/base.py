"""Merging our part into the user's own configuration."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from nodepw_agent.findings import Problem
from nodepw_agent.host import yamltree
from nodepw_agent.host.text import decode
from nodepw_agent.host.yamltree import DEEPEST, Mapping, Node, Scalar, Sequence
from nodepw_agent.provision import splice, templates
from nodepw_agent.provision.document import build, plain, to_yaml, walk

_CORRECT_IT = "Correct the file given to --base."
_EARLIER_OUTPUT = (
    "If the base is an earlier output of render, give the options that it was made with, or use "
    "the file that it was made from."
)


def base_invalid(cause: str, fix: str = _CORRECT_IT) -> Problem:
    return Problem("base-invalid", f"The --base file cannot be merged into: {cause}.", fix)


class Unmergeable(Problem):
    """The base lacks the shape that we merge into, perhaps only because it is a template."""

    def __init__(self, cause: str, fix: str = _CORRECT_IT) -> None:
        finding = base_invalid(cause, fix).finding
        super().__init__(finding.code, finding.message, finding.fix)
        self.cause = cause


@contextmanager
def refusing_templates(theirs: bytes | None, fix: str) -> Iterator[None]:
    """Where the base may be a template, a failure to merge says so, and gives this fix."""
    try:
        yield
    except Unmergeable as refusal:
        if kind := templates.kind_of((theirs or b"").decode(errors="replace")):
            raise base_invalid(f"it looks like a {kind} template ({refusal.cause})", fix) from None
        raise


def parse_yaml(data: bytes) -> list[Node]:
    return [each for each in _all_documents(data) if not _is_empty(each)]


def _all_documents(data: bytes) -> list[Node]:
    try:
        return [_unshared(each) for each in yamltree.documents(data)]
    except yamltree.YamlError as failure:
        raise Unmergeable(str(failure)) from None


def _is_empty(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_null


def parse_json(data: bytes) -> list[Node]:
    try:
        return [build(json.loads(decode(data)))]
    except json.JSONDecodeError as failure:
        raise Unmergeable(f"line {failure.lineno} is not JSON") from None
    except RecursionError:
        raise base_invalid(f"it is nested deeper than {DEEPEST} levels") from None
    except ValueError as failure:
        raise base_invalid(str(failure)) from None


def print_yaml(
    documents: list[Node], theirs: bytes | None, openers: tuple[str, ...] = ("",)
) -> str:
    """Their text, with the changes that `documents` have had since they were parsed from it.

    Refuses if a template's tag, of those that start with an opener, would expand differently.
    """
    before, original = _all_documents(theirs or b""), decode(theirs or b"")
    source = splice.YamlText(original)
    if all(map(_is_empty, before)):
        text = "".join(f"{each}\n" for each in source.comments.values()) + to_yaml(documents)
    else:
        changed = iter(documents)
        text = source.changed(before, [None if _is_empty(old) else next(changed) for old in before])
    if any(templates.has_directive(each, openers) for each in source.comments.values()):
        raise Unmergeable("a comment has a directive, which might leave our part out")
    if line := templates.first_changed_line(original, text, openers):
        raise Unmergeable(f"merging would change what line {line} expands to")
    if plain(Sequence(parse_yaml(text.encode()))) != plain(Sequence(documents)):
        cause = "our part cannot be added without changing one of its values"
        raise Unmergeable(cause, "End the file with a line break.")
    return text


def only_mapping(documents: list[Node]) -> Mapping:
    if len(documents) > 1 or not all(isinstance(each, Mapping) for each in documents):
        raise Unmergeable("it must be one document of `key: value` pairs")
    return next((each for each in documents if isinstance(each, Mapping)), Mapping([]))


def get(node: Node | None, key: str) -> Node | None:
    pairs = node.pairs if isinstance(node, Mapping) else []
    found = [value for name, value in pairs if isinstance(name, Scalar) and name.text == key]
    return found[-1] if found else None


def text_at(node: Node | None, key: str) -> str:
    value = get(node, key)
    return value.text if isinstance(value, Scalar) and not value.is_null else ""


def items_at(node: Node | None, key: str) -> list[Node]:
    value = get(node, key)
    return value.items if isinstance(value, Sequence) else []


def texts(node: Node) -> Iterator[str]:
    return (each.text for each in walk(node) if isinstance(each, Scalar))


def merge(theirs: Mapping, ours: Mapping) -> None:
    """Add ours to theirs. In a list ours go first, and entries for one path or name are joined."""
    for key, value in ours.pairs:
        assert isinstance(key, Scalar)
        existing = get(theirs, key.text)
        if existing is None and get(theirs, "<<") is not None:
            raise Unmergeable(f"`{key.text}` may be behind a `<<`", "Write those keys out.")
        if existing is None or _is_empty(existing):
            theirs.pairs[:] = [pair for pair in theirs.pairs if pair[1] is not existing]
            theirs.pairs.append((key, value))
        elif isinstance(existing, Mapping) and isinstance(value, Mapping):
            merge(existing, value)
        elif isinstance(existing, Sequence) and isinstance(value, Sequence):
            prepend(existing, value)
        elif not (isinstance(existing, Scalar) and isinstance(value, Scalar)):
            raise Unmergeable(f"line {existing.line}: `{key.text}` is of the wrong kind")
        elif existing.text != value.text:
            what = f"`{key.text}` of {name}" if (name := text_at(ours, "name")) else f"`{key.text}`"
            raise base_invalid(f"its {what} differs from ours", f"Remove it. {_EARLIER_OUTPUT}")


def prepend(theirs: Sequence, ours: Sequence) -> None:
    # Rendering into an earlier result adds nothing.
    if plain(Sequence(theirs.items[: len(ours.items)])) != plain(ours):
        theirs.items[:0] = [item for item in ours.items if not _joined(theirs, item)]


def _joined(theirs: Sequence, item: Node) -> bool:
    """Whether their list has this entry already, now with our part in it."""
    for existing in theirs.items if isinstance(item, Mapping) else []:
        if plain(existing) == plain(item):
            return True
        if get(item, "op"):
            continue  # A JSON patch, whose `path` is no file.
        if path := text_at(item, "path"):
            if path == text_at(existing, "path"):
                if get(item, "contents") or get(item, "content"):
                    fix = f"Remove that entry. {_EARLIER_OUTPUT}"
                    raise base_invalid(f"it writes {path} too", fix)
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
        raise Unmergeable(f"line {node.line}: a value starts with {{{{", "Put it in quotes.")
    return node._replace(pairs=[(key, _unshared(value)) for key, value in node.pairs])
