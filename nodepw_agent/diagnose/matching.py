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
# The fields of a signature that may appear in the evidence.
_SHOWN_FIELDS = {
    "node": _NAME,
    "name": _NAME,
    # The same two, where no quote or colon shows where the name ends.
    "bare_node": _NAME,
    "bare_name": _NAME,
    "unit": rb"(?:k3s|rke2)[\w-]{0,40}\.service",
    "webhook": _NAME,
    "secrets_webhook": rb"(?:[\w.-]{1,99}\.)?secrets?(?![\w-])[\w.-]{0,99}",
    "file": rb"[a-z0-9-]{1,40}\.(?:key|crt)",
}
_HIDDEN_FIELDS = {
    "...": rb".{0,300}?",
    "{address}": rb"[][0-9a-f.:]{3,60}",
    "{ellipsis}": rb"\.\.\.",
    "{more}": rb'(?!\.\.\.)(?:[^"]|"\w)',  # A quote at the very end only closes the message.
    "{start}": rb'(?:\A|(?<=msg=")|(?<=\Aerror:))',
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
    other_name: str = ""  # The {name} field.


def squeeze(text: bytes) -> bytes:
    """Lower-case it, and drop the blanks and backslashes that wrapping and quoting change."""
    squeezed = text.translate(_FOLD, b" \t\r\n\0\\").replace("\u2026".encode(), b"...")
    return squeezed.rstrip(b">$")  # How pagers and editors mark a line that goes on.


def match_message(squeezed: bytes, message: bytes = b"") -> Match | None:
    """`message` is the text before squeezing. Without it, names outside quotes are left out."""
    for words, signature in _REQUIRED:
        if words[0] not in squeezed or not all(each in squeezed for each in words[1:]):
            continue
        if found := _pattern(signature.text).search(squeezed):
            names = _whole_names(found, message)
            text, whole = signature.text, found["whole"] is not None
            final = whole and not text.endswith(("{more}", "{end}"))
            node = names.get("node") or names.get("bare_node", "")
            other = names.get("name") or names.get("bare_name", "")
            return Match(signature, node, _evidence(text, names, whole), final, other)
    return None


@cache
def _pattern(text: str) -> re.Pattern[bytes]:
    """After the |, the message may end before any letter. `whole` matches if it did not."""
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


def _whole_names(found: re.Match[bytes], message: bytes) -> dict[str, str]:
    """Leave out a name that is cut short: it could be another node's, and go into a command."""
    return {
        field: name.decode()
        for field, name in found.groupdict().items()
        if name and b"..." not in name and _is_whole(found, field, message)
    }


def _is_whole(found: re.Match[bytes], field: str, message: bytes) -> bool:
    if field.startswith("bare_"):
        # Squeezing may have glued the next word to it, so it must be one word of the message.
        word = rb"""\s%s(?:[\\"',`)]|\s+[a-z]|\s*\Z)""" % re.escape(found[field])
        return bool(re.search(word, message.lower()))
    following = found.string[found.end(field) :]
    return field == "file" or following.startswith((b'"', b":", b"]", b".node-p"))


def _evidence(text: str, names: dict[str, str], whole: bool) -> str:
    shown = text.replace("|", "") if whole else text.partition("|")[0] + "..."
    shown = re.sub(r"\{(\w+)\}", lambda field: names.get(field[1], "..."), shown)
    return shown.replace("... ...", "...")


def _required_words(signature: Signature) -> list[bytes]:
    """The fixed parts of the text, longest first. Looking for them is cheaper than the regex."""
    pieces = _PIECE.split(signature.text.partition("|")[0])[::2]
    return sorted((squeeze(piece.encode()) for piece in pieces), key=len, reverse=True)


_REQUIRED = [(_required_words(signature), signature) for signature in SIGNATURES]
