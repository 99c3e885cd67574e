"""Reading the file given to --base: its format, its template tags, its parts and its units."""

import base64
import codecs
import email
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from nodepw_agent.agent.unit import DROP_IN
from nodepw_agent.findings import Fix, Problem
from nodepw_agent.host import yamltree
from nodepw_agent.host.text import decode
from nodepw_agent.host.yamltree import YAML_LIMIT, Mapping, Node, Scalar, Sequence

SAME_OPTIONS = "Give the options that it was made with, or use the file that it was made from."

# The first lines by which cloud-init tells what its user data is.
JINJA = re.compile(r"\A(?i:\s*##\s*template:\s*jinja.*\n?)")
CLOUD_CONFIG = re.compile(rf"(?:{JINJA.pattern}|\A)\s*(?i:#cloud-config)")
OTHER_USER_DATA = re.compile(
    rf"(?:{JINJA.pattern}|\A)\s*"
    r"(?i:#(!|include|cloud-boothook|part-handler|cloud-config-(archive|jsonp)))"
)
# Python 2 put a mailbox's `From ` line before the headers.
MIME = re.compile(r"\A\s*(?=[\w-]+:|From )([^\r\n]+\r?\n)*?(?i:content-type:)")

_TERRAFORM_DIRECTIVE = r"%\{~?\s*(?:if|else|endif|for|endfor)\b"
DIRECTIVE = re.compile(rf"{_TERRAFORM_DIRECTIVE}|\{{%")
# A tag of Terraform, clusterctl, Jinja or Go. One that is not closed runs to the end of its line.
TAG = re.compile(
    rf"(?:\$\{{|{_TERRAFORM_DIRECTIVE}).*?(?:\}}|$)|\{{\{{.*?(?:\}}\}}|$)|\{{[%#].*?(?:[%#]\}}|$)",
    re.MULTILINE,
)
# What one of those, or envsubst, would act on, were it in our own text.
EXPANDABLE = re.compile(r"\{[{%#]|\$[{$a-zA-Z_]|%\{")

_GZIP = b"\x1f\x8b"
_UNPACKED_LIMIT = 8 * YAML_LIMIT
_UNIT_PATH = re.compile(r"/systemd/system/([^/\s]+\.(?:service|mount))(?:\.d/([^/\s]+\.conf))?")
# A line of a script or of a template after which a file's text follows.
_FILE_START = re.compile(r"^(.*(?:<<|- path:).*)$", re.MULTILINE)


class _FileKind(NamedTuple):
    sign: str  # A pattern that such a file has.
    name: str
    format: str = ""  # The one of `render` that takes it, if any does.
    way: str = ""


# The first that matches counts: a script may quote any other kind of file, and other programs'
# files start with `#cloud-config` too.
_FILE_KINDS = (
    _FileKind(
        r"\A(?=\s*#(!|[ \t]*combustion:))[^\0]*?(^#[ \t]*combustion:|/dev/shm/combustion\b)",
        "a Combustion script, which cloud-init does not run",
        way="Leave it as it is, as those hosts run Ignition too. Use `render ignition` without "
        "--base, and save the output on the script's medium as ignition/config.ign.\n"
        "With a bundle, add `--program /var/lib/nodepw-agent.run`: Ignition may not see "
        "/usr/local there.",
    ),
    _FileKind(f"{OTHER_USER_DATA.pattern}|{MIME.pattern}", "user data", "cloud-init"),
    _FileKind(r"^variant:", "a Butane config", "butane"),
    _FileKind(r'\A\s*\{[^\0]*"ignition"\s*:', "an Ignition config", "ignition"),
    _FileKind(
        r"^(apiVersion|kind):",
        "a Kubernetes manifest",
        "capi",
        "If it is not for Cluster API, give --base the user data that is inside it.",
    ),
    _FileKind(
        r"^autoinstall:",
        "an Ubuntu autoinstall file, whose cloud-config runs in the installer and not on the node",
        way="Render without --base, and put the result under `autoinstall.user-data`.",
    ),
    _FileKind(
        r"^(stages|install|k3s|k3s-agent|p2p|elemental|k3os|scheme_version):",
        "a Kairos, Elemental, Harvester or k3OS configuration, which cloud-init does not run",
        way="Add the package to the image (docs/guides.md), or use the Helm chart (docs/fleet.md).",
    ),
    _FileKind(
        r"\A#jinja2:",
        "an Ansible template, whose `#jinja2:` line must stay the first",
        way="Render it without that line, then put the line back at the top of the output.",
    ),
    _FileKind(
        r"\A[A-Za-z0-9+/]{40}[A-Za-z0-9+/=\s]*\Z",
        "user data in base64",
        way="Decode it with `base64 -d`, and encode the output again.",
    ),
    _FileKind(CLOUD_CONFIG.pattern, "a cloud-config", "cloud-init"),
)
_EXPECTED = {
    "butane": "Butane config, which has a `variant`",
    "ignition": "Ignition config, which is JSON with the key `ignition`",
    "cloud-init": "cloud-init file, whose first line is such as `#cloud-config` or `#!`",
    "capi": "Cluster API manifest, which has a `kind`",
}


class UnitText(NamedTuple):
    unit: str
    drop_in: str  # Empty for the unit's own file.
    text: str | None  # None when the base only says where to get it.


class Unmergeable(Exception):
    """The base lacks the shape that we merge into. `reading_as` works out why, for the user."""


def base_invalid(cause: str, fix: Fix = "Correct the file given to --base.") -> Problem:
    return Problem("base-invalid", f"The --base file cannot be merged into: {cause}.", fix)


@contextmanager
def reading_as(format_: str, data: bytes, way_for_templates: str) -> Iterator[None]:
    """Refuses a file of another kind, and explains a failure to merge into this one.

    A file that has the format's sign, and yet cannot be merged into, is taken for a template,
    whatever program fills it in. Without that sign, it is not of this format.
    """
    text = unpacked(data).decode(errors="replace")
    kind = next((each for each in _FILE_KINDS if re.search(each.sign, text, re.MULTILINE)), None)
    if kind and not kind.format:
        raise base_invalid(f"it is {kind.name}", kind.way)
    if kind and kind.format != format_:
        again = f"Run this again as `render {kind.format}`, with the same options."
        raise base_invalid(f"it is {kind.name}", f"{again}\n{kind.way}".strip())
    try:
        yield
    except Unmergeable as failure:
        if kind:
            cause = f"it is a template, or has a mistake ({failure})"
            raise base_invalid(cause, f"If it is a template: {way_for_templates}") from None
        raise base_invalid(
            f"it is no {_EXPECTED[format_]} ({failure})",
            "If another program reads it, have that install the package: see "
            "docs/reference/packaging.md.",
        ) from None


def unpacked(data: bytes) -> bytes:
    """Without gzip or a byte order mark."""
    try:
        if data.startswith(_GZIP):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_UNPACKED_LIMIT + 1)
        if len(data) > _UNPACKED_LIMIT:
            raise base_invalid(f"it unpacks to more than {_UNPACKED_LIMIT >> 20} MiB")
        has_mark = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return decode(data).encode() if has_mark else data
    except (OSError, EOFError, zlib.error):
        raise base_invalid("its gzip data is damaged or cut short") from None
    except ValueError as failure:
        raise base_invalid(str(failure)) from None


def part_contents(data: bytes) -> list[bytes]:
    """What cloud-init would find in it, part by part."""
    data = unpacked(data)
    if not MIME.match(data.decode(errors="replace")):
        return [data]
    try:
        parts = list(email.message_from_bytes(data.lstrip()).walk())
    except RecursionError:
        raise base_invalid("its MIME parts are nested too deeply") from None
    contents = (part.get_payload(decode=True) for part in parts)
    return [unpacked(content) for content in contents if isinstance(content, bytes)]


def all_documents(data: bytes) -> list[Node]:
    """Also the empty ones."""
    try:
        return [_unshared(each) for each in yamltree.documents(data)]
    except yamltree.YamlError as failure:
        raise Unmergeable(str(failure)) from None


def parse_yaml(data: bytes) -> list[Node]:
    return [each for each in all_documents(data) if not is_empty(each)]


def nodes_if_yaml(data: bytes) -> Iterator[Node]:
    """Every value in it; none for a script, or for a template that is not YAML yet."""
    with suppress(Unmergeable):
        yield from walk(Sequence(parse_yaml(data)))


def _unshared(node: Node) -> Node:
    """A copy for each alias, so that adding to one place adds to no other."""
    if isinstance(node, Sequence):
        return node._replace(items=[_unshared(item) for item in node.items])
    if isinstance(node, Scalar):
        return node
    if not all(isinstance(key, Scalar) for key, _ in node.pairs):
        raise Unmergeable(f"line {node.line}: a value that starts with {{{{ must be in quotes")
    return node._replace(pairs=[(key, _unshared(value)) for key, value in node.pairs])


def is_empty(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_null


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


def walk(node: Node) -> Iterator[Node]:
    """The node, and every value below it."""
    yield node
    if not isinstance(node, Scalar):
        for child in node.items if isinstance(node, Sequence) else (v for _, v in node.pairs):
            yield from walk(child)


def without_comments(text: str) -> str:
    return re.sub(r"(?m)(^|[ \t])#.*", "", text)


def file_text(entry: Node) -> str | None:
    contents = get(entry, "contents")
    text = text_at(entry, "content") or text_at(contents, "inline")
    kind, _, data = text_at(contents, "source").partition(",")
    encoded = unquote_to_bytes(data) if kind.startswith("data:") else text.encode()
    try:
        if re.search("base64|b64", kind + text_at(entry, "encoding")):
            encoded = base64.b64decode(encoded, validate=not text.count("\n"))
        return unpacked(encoded).decode() or None
    except (ValueError, Problem):
        return None


def units_in_document(node: Node) -> Iterator[UnitText]:
    """Ignition's and Butane's `units`, and the files that any format writes to a unit's path."""
    if isinstance(node, Sequence):
        for item in node.items:
            yield from units_in_document(item)
    if not isinstance(node, Mapping):
        return
    name, path = text_at(node, "name"), _UNIT_PATH.search(text_at(node, "path"))
    if name.endswith((".service", ".mount")):
        named = [(text_at(each, "name"), each) for each in items_at(node, "dropins")]
        for drop_in, entry in [("", node), *named]:
            if get(entry, "contents") or get(entry, "contents_local"):
                yield UnitText(name, drop_in, text_at(entry, "contents") or None)
    elif path and not get(node, "target"):
        yield UnitText(path[1], path[2] or "", file_text(node))
    else:
        for _, value in node.pairs:
            yield from units_in_document(value)


def units_in(data: bytes) -> Iterator[UnitText]:
    """The units that any part of the base writes, by YAML or by a script's here-document."""
    for part in part_contents(data):
        with suppress(Unmergeable):
            yield from units_in_document(Sequence(parse_yaml(part)))
        pieces = _FILE_START.split(part.decode(errors="replace"))
        for start, text in zip(pieces[1::2], pieces[2::2], strict=True):
            if path := _UNIT_PATH.search(start):
                # What follows the file in a YAML list may be an entry with a unit of its own.
                text = re.split(r"\n\s*(?:- \w+|units):", text)[0]
                yield UnitText(path[1], path[2] or "", text)


def hooked_in(units: Iterable[UnitText]) -> list[str]:
    """The names of those that have our drop-in."""
    return [each.unit for each in units if each.drop_in == DROP_IN]
