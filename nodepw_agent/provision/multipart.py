"""User data that is not ours to parse: it goes into a MIME message, after our boothook."""

import base64
import codecs
import email
import gzip
import io
import re
import zlib

from nodepw_agent.host.text import decode
from nodepw_agent.host.yamltree import YAML_LIMIT
from nodepw_agent.provision import templates
from nodepw_agent.provision.base import base_invalid

_GZIP = b"\x1f\x8b"
_UNPACKED_LIMIT = 8 * YAML_LIMIT
# cloud-init takes user data for MIME only if its first 4 KiB have a MIME-Version.
_OUR_HEADERS = """\
Content-Type: text/cloud-boothook; charset="us-ascii"
MIME-Version: 1.0
Content-Disposition: attachment; filename="nodepw-agent.sh"

"""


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


def is_mime(data: bytes) -> bool:
    """Python 2 put a mailbox's `From ` line before the headers."""
    head = re.split(rb"\n\r?\n", data.lstrip(), maxsplit=1)[0]
    return bool(re.match(rb"[\w-]+:|From ", head) and re.search(rb"(?im)^content-type:", head))


def part_contents(data: bytes) -> list[bytes]:
    """What cloud-init would find in it, part by part."""
    if not is_mime(data := unpacked(data)):
        return [data]
    try:
        parts = list(email.message_from_bytes(data.lstrip()).walk())
    except RecursionError:
        raise base_invalid("its MIME parts are nested too deeply") from None
    contents = (part.get_payload(decode=True) for part in parts)
    return [unpacked(content) for content in contents if isinstance(content, bytes)]


def with_boothook(boothook: str, theirs: bytes) -> str:
    ours = _OUR_HEADERS + boothook
    if not is_mime(theirs):
        return _message(ours, _part(theirs))
    try:
        text = theirs.lstrip().decode()
    except UnicodeDecodeError:
        cause = "it is MIME that is not UTF-8, which cloud-init cannot read"
        raise base_invalid(cause, "Encode its binary parts in base64.") from None
    headers = email.message_from_string(re.split(r"\n\r?\n", text, maxsplit=1)[0])
    if headers.get_content_maintype() != "multipart":
        return _message(ours, text)
    boundary = headers.get_boundary() or ""
    delimiter = rf"^--{re.escape(boundary)}[ \t]*\r?\n"
    if not boundary or not (first := re.search(delimiter, text, re.MULTILINE)):
        cause = "it is multipart MIME, but no part starts with its boundary"
        raise base_invalid(cause, "Start each part with a line of `--` and the boundary.")
    head, parts = text[: first.start()], text[first.start() :]
    if templates.kind_of(head):
        return _message(ours, text)  # Their first part may be inside an `if`, and ours must not be.
    earlier, *later = re.split(f"(?={delimiter})", parts, flags=re.MULTILINE)[1:]
    if later and earlier.startswith(first[0] + _OUR_HEADERS):
        parts = "".join(later)
    return f"{head}{first[0]}{ours}\n{parts}"


def _message(*parts: str) -> str:
    boundary = "nodepw-agent-part"
    while any(f"--{boundary}" in part for part in parts):
        boundary += "-x"
    head = f'Content-Type: multipart/mixed; boundary="{boundary}"\nMIME-Version: 1.0\n\n'
    return head + "".join(f"--{boundary}\n{part}\n" for part in parts) + f"--{boundary}--\n"


def _part(data: bytes) -> str:
    """As text/plain, which cloud-init tells by its first line, as it would have told the base."""
    headers = 'Content-Type: text/plain; charset="utf-8"\n'
    # Terraform's `~}` removes the next line end, which must not be the one before our boundary.
    data += b"\n" if data.rstrip(b" \t").endswith(b"~}") else b""
    if data.isascii() and b"\r" not in data:
        return f"{headers}\n{data.decode()}"
    # cloud-init turns each character of a part into one byte, as Latin-1 does, which garbles UTF-8.
    # base64 avoids that, but would hide a template's tags; a template gets a character per byte.
    if templates.kind_of(text := data.decode("latin-1")) and _is_utf8(data):
        return f"{headers}Content-Transfer-Encoding: 8bit\n\n{text}"
    return f"{headers}Content-Transfer-Encoding: base64\n\n{base64.encodebytes(data).decode()}"


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data
