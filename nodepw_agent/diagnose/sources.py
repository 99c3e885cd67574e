"""Logs as streams of bytes: files, standard input, gzip, and the unit's journal."""

import codecs
import re
import zlib
from collections.abc import Iterator
from itertools import chain

from nodepw_agent.findings import Finding, error, warning
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.process import Child, ProgramError, Result

_CHUNK = 256 << 10
_JOURNAL_SECONDS = 300
_GZIP = b"\x1f\x8b"
_UNPACKERS = {
    b"\xfd7zXZ\0": "xzcat FILE",
    b"\x28\xb5\x2f\xfd": "zstdcat FILE",
    b"BZh9": "bzcat FILE",
    b"PK\x03\x04": "unzip -p FILE",
    b"LPKSHHRH": "journalctl --file FILE",
}


def file_chunks(path: str, troubles: list[Finding]) -> Iterator[bytes]:
    """Yield as much of the log as can be read, as UTF-8. Any failure is added to `troubles`."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as stream:
            start, chunks = _peek(iter(lambda: stream.read(_CHUNK), b""))
            if start.startswith(_GZIP):
                start, chunks = _peek(_gunzipped(chunks))
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                chunks = (text.encode() for text in codecs.iterdecode(chunks, "utf-16", "replace"))
            elif start.startswith(codecs.BOM_UTF8):
                chunks = chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)
            for magic, unpacker in _UNPACKERS.items():
                if start.startswith(magic):
                    fix = f"Run: {unpacker} | nodepw-agent doctor -"
                    troubles.append(error("log-unreadable", f"{path} is not text or gzip.", fix))
                    return
            yield from chunks
    except OSError as failure:
        message = f"Cannot read {path}: {files.reason(failure)}."
        troubles.append(error("log-unreadable", message, "Name a log file that you may read."))
    except zlib.error:
        message = f"{path} is a damaged or cut-off gzip file. Only its start was judged."
        troubles.append(warning("log-incomplete", message, "Copy the file again."))


def journal_chunks(unit: str, troubles: list[Finding]) -> Iterator[bytes]:
    """The unit's journal since boot. Failures in earlier boots do not keep the node out now."""
    argv = ["journalctl", f"--unit={unit}", "--boot", "--output=short-iso", "--all", "--no-pager"]
    try:
        child = Child(argv, Deadline(_JOURNAL_SECONDS), env={"LC_ALL": "C", "SYSTEMD_COLORS": "0"})
        yield from child.output()
        # Without the right to read the journal, journalctl exits 0 and only hints at it on stderr.
        if not child.status and not re.search(b"not seeing|No journal files", child.stderr):
            return
        why = Result(child.status, b"", child.stderr).complaint()
    except ProgramError as failure:
        why = str(failure)
    troubles.append(
        warning(
            "log-incomplete",
            f"The journal of {unit} could not be read: {why}.",
            "Run it as root, or name a log: nodepw-agent doctor FILE",
        )
    )


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    first = next(chunks, b"")
    return first, chain([first], chunks)


def _gunzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Not the gzip module, which needs a file, and loses the last part of a file that is cut."""
    member = zlib.decompressobj(wbits=31)
    for data in chunks:
        while data := data.lstrip(b"\0") if member.eof else data:
            if member.eof:
                member = zlib.decompressobj(wbits=31)
            yield member.decompress(data, _CHUNK)
            data = member.unused_data if member.eof else member.unconsumed_tail
    yield member.flush()
    if not member.eof:
        raise zlib.error("cut off")
