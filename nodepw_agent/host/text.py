"""Text as people save it, and files that they name on the command line."""

import codecs
import os
import sys

from nodepw_agent.findings import Problem
from nodepw_agent.host import files


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 with a byte order mark as PowerShell writes it. Line ends become LF."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8")
    except UnicodeDecodeError as failure:
        line = data.count(b"\n", 0, failure.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Make text from a file or a server safe to show on a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """Like `printable`, for text that must not be able to start a line that looks like ours."""
    return printable(text).replace("\n", "\\n")


def read_argument(path: str, limit: int) -> bytes:
    """A file named on the command line: never under --root, and a pipe or `-` will do."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with open(path, "rb") as stream:
                data = stream.read(limit + 1)
        if len(data) > limit:
            raise files.too_large(path, limit)
    except OSError as failure:
        raise Problem(
            "file-unreadable",
            f"Cannot read {path}: {files.reason(failure)}.",
            "Check that this is the file you meant, and that you may read it.",
        ) from None
    return data


def write_argument(path: str, data: bytes) -> None:
    """Write a 0600 file named on the command line; `-` is standard output."""
    try:
        if path == "-":
            sys.stdout.buffer.write(data)
        elif os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:  # A rename would replace the pipe or device itself.
                stream.write(data)
        else:
            files.write_file(os.path.realpath(path), data)
    except OSError as failure:
        raise Problem(
            "file-unwritable",
            f"Cannot write {path}: {files.reason(failure)}.",
            "Name a file in a directory that exists and that you may write to.",
        ) from None
