"""The scrypt hash that a node's Secret holds: `$1:<salt>:<log2 N>:<r>:<p>:<key>`."""

import base64
import hashlib
import hmac
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.findings import Problem
from nodepw_agent.identity import to_bytes
from nodepw_agent.tables import NodeFile, NodeTable

KEY_SIZE = 64
_SALT_SIZE = 8
_LONGEST_TEXT = 1024
_START_IN_BASE64 = "JDE6"  # `$1:`
# Limits on what a hash may ask of scrypt. A server's own hashes take 32 MiB and 2^18 steps.
_MOST_MEMORY = 256 << 20
_MOST_STEPS = 1 << 22
_MOST_BLOCKS = 1 << 10


class SecretHash(NamedTuple):
    salt: bytes
    key: bytes
    log_cost: int = 15
    block_size: int = 8
    parallelism: int = 1

    def __str__(self) -> str:
        key = base64.b64encode(self.key).decode().rstrip("=")
        return f"$1:{self.salt.hex()}:{self.log_cost}:{self.block_size}:{self.parallelism}:{key}"

    def encoded(self) -> str:
        """As a Secret's data has it."""
        return base64.b64encode(str(self).encode()).decode()

    def matches(self, password: str) -> bool:
        return hmac.compare_digest(self._key_for(password, len(self.key)), self.key)

    def _key_for(self, password: str, size: int) -> bytes:
        return hashlib.scrypt(
            to_bytes(password),
            salt=self.salt,
            n=1 << self.log_cost,
            r=self.block_size,
            p=self.parallelism,
            maxmem=_MOST_MEMORY + (1 << 20),  # OpenSSL counts its working blocks too.
            dklen=size,
        )


def make_hash(password: str) -> str:
    blank = SecretHash(os.urandom(_SALT_SIZE), b"")
    return str(blank._replace(key=blank._key_for(password, KEY_SIZE)))


def parse_hash(text: str) -> SecretHash:
    """Read it as the server does. No message quotes it: it could be a password, given in error."""
    text = text.rstrip(" \t\r\n")
    if not text:
        raise _corrupt("it is empty")
    if len(text) > _LONGEST_TEXT:
        raise _corrupt(f"it is longer than {_LONGEST_TEXT} characters")
    if text.startswith(":"):
        raise _corrupt("its leading $1 is missing, as when a shell expands it")
    if not text.startswith("$1:"):
        raise _corrupt("it does not start with $1:")
    fields = text.split(":")
    if len(fields) != 6:
        raise _corrupt(f"it has {len(fields)} fields between colons, and a hash has 6")
    _, salt, *numbers, key = fields
    if not re.fullmatch(r"(?:[0-9a-fA-F]{2})+", salt):
        raise _corrupt("its salt is not pairs of hex digits")
    if not all(re.fullmatch(r"0*[1-9][0-9]*", number) for number in numbers):
        raise _corrupt("its scrypt parameters are not positive numbers")
    log_cost, block_size, parallelism = map(int, numbers)
    _check_cost(log_cost, block_size, parallelism)
    return SecretHash(bytes.fromhex(salt), _decode_key(key), log_cost, block_size, parallelism)


def parse_given_hash(text: str) -> SecretHash:
    """A hash from an operator: as `hash` prints it, or in base64 as a Secret's data has it."""
    text = text.strip()
    if text.startswith(_START_IN_BASE64):
        encoded = "".join(text.split()).rstrip("=")  # `base64` wraps its output.
        try:
            decoded = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            raise _corrupt("it starts like a Secret's base64, but is not valid base64") from None
        text = decoded.decode(errors="replace")
    return parse_hash(text)


def _check_cost(log_cost: int, block_size: int, parallelism: int) -> None:
    if log_cost > 32 or (128 * block_size) << log_cost > _MOST_MEMORY:
        raise _corrupt(f"its scrypt parameters need more than {_MOST_MEMORY >> 20} MiB of memory")
    blocks = block_size * parallelism
    if blocks > _MOST_BLOCKS or blocks << log_cost > _MOST_STEPS:
        raise _corrupt("its scrypt parameters would take too long to check")
    if log_cost >= 16 * block_size:
        raise _corrupt("its scrypt cost is too high for its block size (RFC 7914)")


def _decode_key(key: str) -> bytes:
    if key.endswith("="):
        raise _corrupt("its key ends in = padding, which the server rejects")
    if not re.fullmatch(r"[A-Za-z0-9+/]+", key) or len(key) % 4 == 1:
        raise _corrupt("its key is missing, cut short or not base64")
    return base64.b64decode(key + "=" * (-len(key) % 4))


def _corrupt(why: str) -> Problem:
    return Problem(
        "corrupt-hash",
        f"The hash is not valid: {why}.",
        "Copy the whole line that `nodepw-agent hash` prints, and put it in single quotes.",
    )


# From an operator: one with --hash, or a file of `NAME HASH` lines or a table

_LINE_FORMAT = "On each line put a node's name, a space, and what `nodepw-agent hash` prints there."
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
        name = name.removeprefix("node/")
        if not (text and names.is_valid_in_any_case(name)):
            raise file.refusal(number, "expected a name and a hash", _LINE_FORMAT)
        try:
            secret_hash = parse_whole_hash(text)
        except Problem as problem:
            raise Problem(
                "corrupt-hash", f"{where}, line {number}: {problem}", _LINE_FORMAT
            ) from None
        if hashes.setdefault(name := name.lower(), secret_hash) != secret_hash:
            raise file.refusal(number, f"{name} has another hash above", "Remove one of them.")
    if not hashes:
        raise file.refusal(None, "lists no node", _LINE_FORMAT)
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
