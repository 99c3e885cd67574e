"""Hashes that an operator supplies: one with --hash, or a file of `NAME HASH` lines."""

import re

from nodepw_agent.agent import names
from nodepw_agent.agent.inventory import TOTAL, name_column, numbered_lines
from nodepw_agent.cluster.secret_hash import KEY_SIZE, SecretHash, parse_given_hash
from nodepw_agent.findings import Problem
from nodepw_agent.host.text import decode

_FORMAT = "On each line put a node's name, a space, and what `nodepw-agent hash` prints there."
# The separators of CSV, YAML and `pdsh` output do as well as a blank.
_SEPARATORS = re.compile(r"""[\s,;:=|"']+""")
_NO_ROW = re.compile(r"""[\s,;:=|"'+-]*""")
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
    for number, name, text in _rows(data, where):
        place = f"{where}, line {number}"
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


def _rows(data: bytes, where: str) -> list[tuple[int, str, str]]:
    """The number, name and hash of each line that stands for a node."""
    # A spreadsheet's empty row has only separators, and a table's rule has dashes too.
    lines = [(n, line) for n, line in numbered_lines(data, where) if not _NO_ROW.fullmatch(line)]
    if not lines or not _is_heading(header := lines[0][1]):
        return [(number, *_name_and_hash(line)) for number, line in lines]
    rows = [(number, line) for number, line in lines if line != header and not _is_total(line)]
    # Two columns are a name and a hash, however they are kept apart. More need the header.
    is_table = (
        len(re.findall(r"[^,;|\t]+", header)) > 2
        or any(_is_heading(line) for _, line in rows[:1])  # The first line was a title.
        or any(_HASH.search(line) and not _name_and_hash(line)[0] for _, line in rows)
    )
    if is_table and (column := dict(name_column(decode(data), where) or ())):
        # A line with a hash is never passed over: with no name, it is refused.
        rows = [(n, line) for n, line in rows if n in column or _HASH.search(line)]
        return [(n, column.get(n, "").lower(), _name_and_hash(line)[1]) for n, line in rows]
    return [(number, *_name_and_hash(line)) for number, line in rows]


def _is_heading(line: str) -> bool:
    return "hash" in line.lower() and not _HASH.search(line)


def _is_total(line: str) -> bool:
    return not _HASH.search(line) and bool(TOTAL.fullmatch(_SEPARATORS.sub(" ", line).strip()))


def _name_and_hash(line: str) -> tuple[str, str]:
    """In either order. With more beside the hash, only a header can tell the name."""
    others = _SEPARATORS.sub(" ", _HASH.sub(" ", line, count=1)).lower().split()
    if not (found := _HASH.search(line)):  # What follows the name is then said to be no hash.
        return (others[0], others[1]) if len(others) > 1 else ("", "")
    return others[0] if len(others) == 1 else "", found[0]
