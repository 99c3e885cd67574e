"""The agent's config.yaml and its drop-ins, turned into flags as the agent does it."""

import os

from nodepw_agent.agent.flags import Refused
from nodepw_agent.agent.go_values import as_argument
from nodepw_agent.findings import Finding, warning
from nodepw_agent.host import yamltree
from nodepw_agent.host.root import Root
from nodepw_agent.host.yamltree import Mapping, Node, Scalar, Sequence

_NAME_KEYS = {"nodename": "node-name", "withnodeid": "with-node-id"}


def config_arguments(root: Root, main: str) -> tuple[list[str], list[Finding]]:
    """May raise OSError, or Refused with a text that names the file."""
    values: dict[str, list[str]] = {}
    notes: dict[str, Finding] = {}
    for path in [main, *_drop_ins(root, main)]:
        data, shown = root.read(path, yamltree.YAML_LIMIT), root.shown(path)
        if data is None and path != main:
            message = f"{shown} is a dangling symlink, so the agent ignores all its configuration."
            return [], [warning("agent-config", message, "Remove the link, or restore its target.")]
        for key_node, value in _pairs(data or b"", shown):
            written = as_argument(key_node)
            key = written.removesuffix("+")
            if key.startswith("-"):
                raise Refused(f"{shown}, line {key_node.line}: a key must not start with a dash")
            items = value.items if isinstance(value, Sequence) else [value]
            arguments = [as_argument(item) for item in items]
            if written != key and key in values:
                is_null = isinstance(value, Scalar) and value.is_null
                values[key] += [] if is_null else arguments
            else:
                values[key] = arguments
            notes.pop(key, None)
            if note := _surprise(key, value, f"{shown}, line {key_node.line}"):
                notes[key] = note
    flags = [f"--{key}={value}" for key, items in values.items() if key for value in items]
    return flags, list(notes.values())


def _drop_ins(root: Root, main: str) -> list[str]:
    directory = root.path(f"{main}.d") if root.exists(f"{main}.d") else ""
    if directory and not os.path.isdir(directory):
        raise Refused(f"{root.shown(main)}.d is not a directory")
    return [
        f"{main}.d/{name}"
        for name in root.names_in(f"{main}.d")
        if name.lower().endswith((".yaml", ".yml"))
        and (os.path.islink(f"{directory}/{name}") or not os.path.isdir(f"{directory}/{name}"))
    ]


def _pairs(data: bytes, shown: str) -> list[tuple[Node, Node]]:
    try:
        document = next(yamltree.documents(data), None) if data else None
    except yamltree.YamlError as failure:
        raise Refused(f"{shown}, {failure}") from None
    if isinstance(document, Mapping):
        return document.pairs
    if document is None or (isinstance(document, Scalar) and document.is_null):
        return []
    if isinstance(document, Sequence) and all(map(_is_skipped_item, document.items)):
        return []
    raise Refused(f"{shown}, line {document.line}: expected `key: value`, with a space")


def _is_skipped_item(item: Node) -> bool:
    """The agent reads a top-level list of mappings as nothing, unless one has the key `key`."""
    return isinstance(item, Mapping) and all(as_argument(key) != "key" for key, _ in item.pairs)


def _surprise(key: str, value: Node, place: str) -> Finding | None:
    meant = _NAME_KEYS.get(key.lower().replace("-", "").replace("_", ""), key)
    if meant != key:
        return warning("agent-config", f"{place}: the agent ignores `{key}`.", f"Write `{meant}`.")
    if key != "node-name" or not isinstance(value, Scalar) or value.is_null or value.tag:
        return None
    if (read := as_argument(value)) == value.text.strip():
        return None
    return warning(
        "agent-config",
        f"{place}: the agent reads `node-name: {value.text}` as {read}.",
        f'Put the name in quotes: "{read}" if the node has joined under that name.',
    )
