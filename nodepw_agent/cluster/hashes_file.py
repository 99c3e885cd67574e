"""Hashes that an operator supplies: one with --hash, or a file of `NAME HASH` lines."""

import re
from typing import TYPE_CHECKING

from nodepw_agent import moved_names
from nodepw_agent.agent import names
from nodepw_agent.agent.inventory import TOTAL, name_column, numbered_lines
from nodepw_agent.cluster.secret_hash import KEY_SIZE, SecretHash, parse_given_hash
from nodepw_agent.findings import Problem
from nodepw_agent.host.text import decode

_FORMAT = "On each line put a node's name, a space, and what `nodepw-agent hash` prints there."
# The separators of CSV, YAML and `pdsh` output do as well as a blank.
_SEPARATORS = re.compile(r"""[\s,;:=|"']+""")
_HASH = re.compile(r"""\$[^\s,;|"']*|[A-Za-z0-9+/]{80,}=*""")  # Or in base64, as a Secret has it.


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
    lines, column = list(numbered_lines(data, where)), None
    if lines and "hash" in lines[0][1].lower() and not _HASH.search(lines[0][1]):
        header, *lines = lines
        # Two columns are a name and a hash, however they are kept apart. More need the header.
        is_wide = len(re.findall(r"[^,;|\t]+", header[1])) > 2
        if is_wide or any(_HASH.search(line) and not _name_and_hash(line)[0] for _, line in lines):
            column = name_column(decode(data), where)
    in_table = dict(column or ())
    for number, line in lines:
        place = f"{where}, line {number}"
        name, text = _name_and_hash(line)
        is_total = not _HASH.search(line) and TOTAL.fullmatch(_SEPARATORS.sub(" ", line).strip())
        if is_total or not _SEPARATORS.sub("", line):  # Or a spreadsheet's empty row.
            continue
        name = in_table.get(number, name).lower()
        if not (text and names.is_valid(name)):
            raise Problem("hashes-invalid", f"{place}: expected a name and a hash.", _FORMAT)
        try:
            secret_hash = parse_whole_hash(text)
        except Problem as problem:
            raise Problem("corrupt-hash", f"{place}: {problem}", _FORMAT) from None
        if hashes.setdefault(name, secret_hash) != secret_hash:
            raise Problem(
                "hashes-invalid", f"{place}: {name} has another hash above.", "Remove one of them."
            )
    if not hashes:
        raise Problem("hashes-invalid", f"{where} lists no node.", _FORMAT)
    return hashes


def _name_and_hash(line: str) -> tuple[str, str]:
    """In either order. With more beside the hash, only a header can tell the name."""
    others = _SEPARATORS.sub(" ", _HASH.sub(" ", line, count=1)).lower().split()
    if not (found := _HASH.search(line)):  # What follows the name is then said to be no hash.
        return (others[0], others[1]) if len(others) > 1 else ("", "")
    return others[0] if len(others) == 1 else "", found[0]


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
