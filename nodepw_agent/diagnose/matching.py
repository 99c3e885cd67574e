"""Matching one message against the signatures.

Evidence is the signature's own words with the names that it found. No other part of a log line
is ever shown, so neither is a token or a password in it, whatever form that has.
"""

import re
from functools import cache
from typing import NamedTuple

from nodepw_agent.diagnose.signatures import SIGNATURES, Signature

_NAME = rb"[\w.-]{1,253}"
_CUT = rb"(?=\.\.\.|\Z)"
_SHOWN_FIELDS = {
    "node": _NAME,
    "name": _NAME,
    "webhook": _NAME,
    "secrets_webhook": rb"(?:[\w.-]{1,99}\.)?secrets?(?![\w-])[\w.-]{0,99}",
    "file": rb"[a-z0-9-]{1,40}\.key",
}
_HIDDEN_FIELDS = {
    "...": rb".{0,300}?",
    "{address}": rb"[][0-9a-f.:]{3,60}",
    "{ellipsis}": rb"\.\.\.",
    "{more}": rb'(?!\.\.\.)[^"]',
    "{end}": _CUT,
}
_PIECE = re.compile(r"(\.\.\.|\{\w+\}|\|)")
_FOLD = bytes(range(256)).lower().replace(b"'", b'"')


class Match(NamedTuple):
    signature: Signature
    node: str
    evidence: str
    # False if more of the message could still change the verdict.
    is_final: bool


def squeeze(text: bytes) -> bytes:
    """Remove what wrapping, quoting and escaping change."""
    squeezed = text.translate(_FOLD, b" \t\r\n\0\\").replace("\u2026".encode(), b"...")
    return squeezed.rstrip(b">$")  # How pagers and editors mark a line that goes on.


def match_message(squeezed: bytes) -> Match | None:
    for words, signature in _REQUIRED:
        if words[0] not in squeezed or not all(each in squeezed for each in words[1:]):
            continue
        if found := _pattern(signature.text).search(squeezed):
            names = _whole_names(found)
            text, whole = signature.text, found["whole"] is not None
            final = whole and not text.endswith(("{more}", "{end}"))
            return Match(signature, names.get("node", ""), _evidence(text, names, whole), final)
    return None


@cache
def _pattern(text: str) -> re.Pattern[bytes]:
    required, _, optional = text.partition("|")
    head, tail = _atoms(required), _atoms(optional)
    (tail or head)[-1] += b"(?P<whole>)"
    return re.compile(b"".join([*head, *(b"(?:%s|%s)" % (atom, _CUT) for atom in tail)]))


def _atoms(text: str) -> list[bytes]:
    atoms = []
    for piece in _PIECE.split(text):
        if piece in _HIDDEN_FIELDS:
            atoms.append(_HIDDEN_FIELDS[piece])
        elif piece.startswith("{"):
            atoms.append(b"(?P<%s>%s)" % (piece[1:-1].encode(), _SHOWN_FIELDS[piece[1:-1]]))
        else:
            atoms += [re.escape(bytes([letter])) for letter in squeeze(piece.encode())]
    return atoms


def _whole_names(found: re.Match[bytes]) -> dict[str, str]:
    """A name that is cut short could be another node's, and must not reach a command."""
    return {
        field: name.decode()
        for field, name in found.groupdict().items()
        if name and _ends_properly(field, name, found.string[found.end(field) :][:8])
    }


def _ends_properly(field: str, name: bytes, following: bytes) -> bool:
    delimited = field == "file" or following.startswith((b'"', b":", b"]", b".node-p"))
    return delimited and b"..." not in name


def _evidence(text: str, names: dict[str, str], whole: bool) -> str:
    shown = text.replace("|", "") if whole else text.partition("|")[0] + "..."
    shown = re.sub(r"\{(\w+)\}", lambda field: names.get(field[1], "..."), shown)
    return shown.replace("... ...", "...")


def _required_words(signature: Signature) -> list[bytes]:
    """The stretches that a match must hold, longest first: far cheaper to look for than it is."""
    pieces = _PIECE.split(signature.text.partition("|")[0])[::2]
    return sorted((squeeze(piece.encode()) for piece in pieces), key=len, reverse=True)


_REQUIRED = [(_required_words(signature), signature) for signature in SIGNATURES]
