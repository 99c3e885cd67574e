"""The agent's flags: those on its command line, and those that its config.yaml is turned into."""

import os
import re
from collections.abc import Sequence

from nodepw_agent.agent.unit_syntax import UNKNOWN
from nodepw_agent.findings import Finding, warning
from nodepw_agent.host import yamltree
from nodepw_agent.host.root import Root
from nodepw_agent.host.yamltree import Mapping, Node, Scalar
from nodepw_agent.identity import trim

# The command line, by the rules of Go's flag package

_SHORT = {"t": "token", "s": "server", "d": "data-dir", "c": "config"}
# A word after one of these is no value: it ends the flags.
_SWITCHES = (
    "with-node-id node-name-from-cloud-provider-metadata debug selinux docker rootless "
    "protect-kernel-defaults cluster-init cluster-reset secrets-encryption disable-agent "
    "disable-apiserver disable-apiserver-lb disable-cloud-controller disable-controller-manager "
    "disable-default-registry-endpoint disable-etcd disable-helm-controller disable-kube-proxy "
    "disable-network-policy disable-scheduler embedded-registry enable-pprof enable-servicelb "
    "etcd-disable-snapshots etcd-expose-metrics etcd-s3 etcd-s3-insecure etcd-s3-skip-ssl-verify "
    "etcd-snapshot-compress flannel-external-ip flannel-ipv6-masq nonroot-devices "
    "prefer-bundled-bin supervisor-metrics alsologtostderr"
)
TRUE = ("1", "t", "T", "true", "True", "TRUE")
_FALSE = ("0", "f", "F", "false", "False", "FALSE")


class Refused(ValueError):
    """The agent would not start. The text holds no value, which could be a token."""


def parse_flags(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Each flag as it was spelt, with its value, up to the first word that is no flag."""
    flags = []
    switches = _SWITCHES.split()
    pending = list(reversed(arguments))
    while pending and pending[-1].startswith("-") and pending[-1] not in ("-", "--"):
        name, equals, value = pending.pop().removeprefix("-").removeprefix("-").partition("=")
        if not name or name.startswith("-"):
            raise Refused("a setting's name starts with too many dashes")
        if not equals and name in switches:
            value = "true"
        elif not equals and pending and not pending[-1].startswith("--"):
            value = pending.pop()
        elif not equals and name in ("node-name", *_SHORT, *_SHORT.values()):
            if not pending:
                raise Refused(f"--{name} has no value")
            value = pending.pop()
        flags.append((name, value))
    return flags


def final_values(flags: Sequence[tuple[str, str]]) -> dict[str, str]:
    """By long name; the last one wins."""
    spelt = {name for name, _ in flags}
    for short, long in _SHORT.items():
        if short in spelt and long in spelt:
            raise Refused(f"both `{short}` and `{long}` are set, and they are one setting")
    for name, value in flags:
        if name in ("with-node-id", "node-name-from-cloud-provider-metadata"):
            parse_switch(name, value)
    return {_SHORT.get(name, name): value for name, value in flags}


def parse_switch(name: str, value: str) -> bool:
    if value not in TRUE + _FALSE:
        raise Refused(f"`{name}` must be true or false")
    return value in TRUE


def first_value(arguments: Sequence[str], *spellings: str) -> str:
    """The agent looks for its configuration flag this way, before it parses any other."""
    for index, argument in enumerate(arguments):
        name, equals, value = argument.partition("=")
        if name in spellings:
            return value if equals else "".join(arguments[index + 1 : index + 2])
    return ""


# config.yaml and its drop-ins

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
            items = value.items if isinstance(value, yamltree.Sequence) else [value]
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
    if isinstance(document, yamltree.Sequence) and all(map(_is_skipped_item, document.items)):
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


# A YAML value, which the agent parses with go-yaml v2 and prints with %v

_SPELLINGS = {
    "true": "y Y yes Yes YES true True TRUE on On ON",
    "false": "n N no No NO false False FALSE off Off OFF",
    "NaN": ".nan .NaN .NAN",
    "+Inf": ".inf .Inf .INF +.inf +.Inf +.INF",
    "-Inf": "-.inf -.Inf -.INF",
}
_WORDS = {word: value for value, words in _SPELLINGS.items() for word in words.split()}
_INTEGER = r"([-+]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO]?[0-7]+|0|[1-9][0-9]{0,19})"
_FLOAT = r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"


def as_argument(node: Node) -> str:
    return "" if isinstance(node, Scalar) and node.is_null else trim(_printed(node))


def _printed(node: Node) -> str:
    if isinstance(node, yamltree.Sequence):
        return "[" + " ".join(map(_printed, node.items)) + "]"
    if isinstance(node, Mapping):
        return "[" + " ".join(f"{{{_printed(k)} {_printed(v)}}}" for k, v in node.pairs) + "]"
    if node.tag == "tag:yaml.org,2002:str" or (node.style and not node.tag):
        return node.text
    if node.tag:
        return UNKNOWN
    return "<nil>" if node.is_null else _WORDS.get(node.text) or _number(node.text) or node.text


def _number(text: str) -> str | None:
    if text[0] not in "0123456789+-.":
        return None
    if text[0] == "." and "_" in text:
        return UNKNOWN  # Go releases differ on this.
    digits = text.replace("_", "")
    if match := re.fullmatch(_INTEGER, digits):
        sign, body = match.groups()
        value = int(sign + body, 8 if body[0] == "0" and body.isdigit() else 0)
        if -(1 << 63) <= value < 1 << (63 if sign else 64):
            return str(value)
    if re.fullmatch(_FLOAT, digits) and abs(number := float(digits)) != float("inf"):
        return _shortest(number)
    return None


def _shortest(number: float) -> str:
    from decimal import Decimal

    exact = Decimal(repr(number)).normalize()
    if number == 0 or -4 <= exact.adjusted() < 6:
        return f"{exact:f}"
    mantissa, _, exponent = f"{exact:e}".partition("e")
    return f"{mantissa}e{int(exponent):+03d}"
