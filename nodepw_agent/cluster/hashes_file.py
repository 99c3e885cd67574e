"""Hashes that an operator supplies: one with --hash, or a file of `NAME HASH` lines or a table."""

import re
from collections.abc import Iterator

from nodepw_agent.agent import names
from nodepw_agent.agent.table import NodeFile, NodeTable
from nodepw_agent.cluster.secret_hash import KEY_SIZE, SecretHash, parse_given_hash
from nodepw_agent.findings import Problem

_FORMAT = "On each line put a node's name, a space, and what `nodepw-agent hash` prints there."
_HEAD_THEM = "Head the names `node` and the hashes `hash`, above the first row."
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
    file = NodeFile(data, where, "hashes-invalid")
    table = file.table()
    hashes: dict[str, SecretHash] = {}
    for number, name, text in _table_rows(file, table) if table else _plain_rows(file):
        if not (text and names.is_valid_in_any_case(name)):
            raise file.refusal(number, "expected a name and a hash", _FORMAT)
        try:
            secret_hash = parse_whole_hash(text)
        except Problem as problem:
            raise Problem("corrupt-hash", f"{where}, line {number}: {problem}", _FORMAT) from None
        if hashes.setdefault(name := name.lower(), secret_hash) != secret_hash:
            raise file.refusal(number, f"{name} has another hash above", "Remove one of them.")
    if not hashes:
        raise file.refusal(None, "lists no node", _FORMAT)
    return hashes


def _plain_rows(file: NodeFile) -> Iterator[tuple[int, str, str]]:
    for number, text in file.entries():
        if "hash" in text.lower() and not _HASH.search(text):
            cause = "it has no hash, and is no header with a column `node`"
            raise file.refusal(number, cause, _HEAD_THEM)
        yield number, *_name_and_hash(text)


def _table_rows(file: NodeFile, table: NodeTable) -> Iterator[tuple[int, str, str]]:
    """A line with a hash is never passed over as a title or a total."""
    for line in (*table.titles, table.header):
        if _HASH.search(line.text):
            raise file.refusal(line.number, "a hash comes before the header", _HEAD_THEM)
    columns = [index for index, heading in enumerate(table.headings) if "hash" in heading]
    if not columns:
        raise file.refusal(table.header.number, "no column is headed `hash`", _HEAD_THEM)
    is_pair = sum(map(bool, table.headings)) == 2
    for row in table.rows():
        text = " ".join(row.cells)
        if table.is_total(row) and not _HASH.search(text):
            continue
        if is_pair:  # Such as the output of pdsh, below a header that was typed by hand.
            yield row.number, *_name_and_hash(text)
        else:
            yield row.number, table.name_in(row), table.cell_in(row, columns, "hash").strip("'")


def _name_and_hash(line: str) -> tuple[str, str]:
    """In either order. With more beside the hash, only a header can tell the name."""
    others = _SEPARATORS.sub(" ", _HASH.sub(" ", line, count=1)).split(maxsplit=2)
    if not (found := _HASH.search(line)):  # What follows the name is then said to be no hash.
        return (others[0], others[1]) if len(others) > 1 else ("", "")
    return others[0] if len(others) == 1 else "", found[0]
