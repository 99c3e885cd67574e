"""Hashes that an operator supplies: one with --hash, or a file of `NAME HASH` lines."""

import re

from nodepw_agent.agent import names
from nodepw_agent.agent.inventory import INVENTORY_LIMIT, numbered_lines
from nodepw_agent.cluster.secret_hash import KEY_SIZE, SecretHash, parse_hash
from nodepw_agent.findings import Problem
from nodepw_agent.host.text import read_argument

_FORMAT = "On each line put a node's name, a space, and what `nodepw-agent hash` prints there."


def parse_whole_hash(text: str) -> SecretHash:
    """The server accepts a key of any length, and a short one lets other passwords in."""
    secret_hash = parse_hash(text.strip())
    if len(secret_hash.key) != KEY_SIZE:
        raise Problem(
            "corrupt-hash",
            f"The hash is not whole: its key has {len(secret_hash.key)} bytes, not {KEY_SIZE}.",
            "Copy the whole line that `nodepw-agent hash` prints.",
        )
    return secret_hash


def read_hashes(path: str) -> dict[str, SecretHash]:
    return parse_hashes(read_argument(path, INVENTORY_LIMIT), path)


def parse_hashes(data: bytes, where: str) -> dict[str, SecretHash]:
    """No message quotes a line: the file may be one of passwords, named by mistake."""
    hashes: dict[str, SecretHash] = {}
    for number, line in numbered_lines(data, where):
        place = f"{where}, line {number}"
        # The separators of CSV, YAML and `pdsh` output do as well as a blank.
        match = re.fullmatch(r"""([\w.-]+)[\s,:=]+(["']?)(\S+)\2""", line, re.ASCII)
        if not match or not names.is_valid(name := match[1].lower()):
            raise Problem("hashes-invalid", f"{place}: expected a name and a hash.", _FORMAT)
        try:
            secret_hash = parse_whole_hash(match[3])
        except Problem as problem:
            raise Problem("corrupt-hash", f"{place}: {problem}", _FORMAT) from None
        if hashes.setdefault(name, secret_hash) != secret_hash:
            raise Problem(
                "hashes-invalid", f"{place}: {name} has another hash above.", "Remove one of them."
            )
    if not hashes:
        raise Problem("hashes-invalid", f"{where} lists no node.", _FORMAT)
    return hashes
