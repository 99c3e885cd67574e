"""Hashes that an operator supplies: one with --hash, or a file of `NAME HASH` lines."""

import re
from typing import TYPE_CHECKING

from nodepw_agent import moved_names
from nodepw_agent.agent import names
from nodepw_agent.agent.inventory import numbered_lines
from nodepw_agent.cluster.secret_hash import KEY_SIZE, SecretHash, parse_given_hash
from nodepw_agent.findings import Problem

_FORMAT = "On each line put a node's name, a space, and what `nodepw-agent hash` prints there."
# The separators of CSV, YAML and `pdsh` output do as well as a blank. The rest of the line always
# matches, so the pattern never goes back over a long run of separators.
_NAME_AND_REST = re.compile(r"""(["']?)([\w.-]+)\1[\s,;:=]+(.*)""", re.ASCII)


def parse_whole_hash(text: str) -> SecretHash:
    """Refuses a hash that was cut short: the server would take it, and let other passwords in."""
    secret_hash = parse_given_hash(text)
    if len(secret_hash.key) != KEY_SIZE:
        raise Problem(
            "corrupt-hash",
            f"The hash is not whole: its key has {len(secret_hash.key)} bytes, not {KEY_SIZE}.",
            "Copy the whole line that `nodepw-agent hash` prints.",
        )
    return secret_hash


def parse_hashes(data: bytes, where: str) -> dict[str, SecretHash]:
    """No message quotes a line, in case a file of passwords was named by mistake."""
    hashes: dict[str, SecretHash] = {}
    for number, line in numbered_lines(data, where):
        place = f"{where}, line {number}"
        row = line.rstrip(",; \t")  # A spreadsheet pads its rows with empty cells.
        match = _NAME_AND_REST.match(row)
        is_header = not hashes and match and match[3].strip("\"'").lower() == "hash"
        if not row or is_header:
            continue
        if not match or not match[3] or not names.is_valid(name := match[2].lower()):
            raise Problem("hashes-invalid", f"{place}: expected a name and a hash.", _FORMAT)
        try:
            secret_hash = parse_whole_hash(_unquoted(match[3]))
        except Problem as problem:
            raise Problem("corrupt-hash", f"{place}: {problem}", _FORMAT) from None
        if hashes.setdefault(name, secret_hash) != secret_hash:
            raise Problem(
                "hashes-invalid", f"{place}: {name} has another hash above.", "Remove one of them."
            )
    if not hashes:
        raise Problem("hashes-invalid", f"{where} lists no node.", _FORMAT)
    return hashes


def _unquoted(text: str) -> str:
    return text[1:-1] if text[0] == text[-1] and text[0] in "\"'" else text


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
