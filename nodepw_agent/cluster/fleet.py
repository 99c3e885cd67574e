"""Which password a fleet key gives a node that the cluster knows by its full name."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from nodepw_agent.agent.names import split_id
from nodepw_agent.cluster.api import in_parallel
from nodepw_agent.cluster.model import PasswordSecret
from nodepw_agent.findings import Problem
from nodepw_agent.identity import derive_identity, derive_node_seed

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str], None]

_MOST_THREADS = 8
_PROGRESS_EVERY = 50


class Fleet(NamedTuple):
    key: bytes
    generation: int = 0

    def __repr__(self) -> str:
        return f"Fleet(generation={self.generation})"

    def password(self, base_name: str) -> str:
        return derive_identity(derive_node_seed(self.key, base_name, self.generation), "").password

    def made(self, secret: PasswordSecret, bases: Sequence[str]) -> bool:
        """Whether the Secret is for the password of one of these base names."""
        try:
            secret_hash = secret.hash()
        except Problem:
            return False
        return any(secret_hash.matches(self.password(base)) for base in bases)


def base_names(name: str, with_node_id: bool | None) -> list[str]:
    """The names that the node's seed may be derived from: its name without the id.

    `web-0123abcd` may be `web` with an id, or a host of that name. Unless `with_node_id` says
    which, both are returned.
    """
    base, node_id = split_id(name)
    if not with_node_id:
        return [base, name] if node_id and with_node_id is None else [name]
    if node_id:
        return [base]
    # An id that a person chose may hold dashes of its own.
    return [name[:place] for place, letter in enumerate(name) if letter == "-"] or [name]


def on_all_cores(check: Callable[[T], R], items: Sequence[T], progress: Progress) -> Iterator[R]:
    """`map` for checks that run scrypt, which releases the interpreter's lock."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    for done, result in enumerate(in_parallel(check, items, threads), 1):
        if done % _PROGRESS_EVERY == 0:
            progress(f"Compared {done} of {len(items)} Secrets.")
        yield result
