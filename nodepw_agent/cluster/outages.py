"""The rules of `cluster repair --watch`. They are pure: no clock is read, and nothing is asked.

Times are seconds on the watcher's own clock, which runs only while it is watching.
"""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from nodepw_agent.cluster.choice import is_down_agent
from nodepw_agent.cluster.nodes import ClusterNode

_LOOKS = 10  # At an outage's Secrets, before they are due.
_LONGEST_BETWEEN_LOOKS = 60


class MaxDown(NamedTuple):
    number: int = 40
    is_percent: bool = True

    def of(self, selected: int) -> int:
        """One is always allowed, or a pool of two could never replace a node."""
        return max(1, selected * self.number // 100 if self.is_percent else self.number)

    def __str__(self) -> str:
        return f"{self.number}{'%' * self.is_percent}"


class Outage(NamedTuple):
    """One agent's name, from when its Node went down or was deleted until it is in use again."""

    node: ClusterNode | None  # None once it is deleted.
    began: float
    uids: frozenset[str] | None = None  # Of its Secrets, at the last look.
    unused_since: float = 0  # When those very Secrets were first seen.
    looked: float = 0
    is_settled: bool = False  # Nothing more is deleted in this outage.


class Move(Enum):
    WAIT = "wait"
    LOOK = "look"  # At which Secrets the name has now.
    HOLD = "hold back"
    DELETE = "delete"


def after_change(
    outage: Outage | None, node: ClusterNode, is_deleted: bool, now: float
) -> Outage | None:
    """The name's outage, given news of its Node."""
    if is_deleted:
        return None if node.is_server else Outage(None, now)
    if not is_down_agent(node):
        return None
    if outage and outage.node and outage.node.state == node.state:
        return outage
    return Outage(node, now)


def after_look(outage: Outage, uids: frozenset[str], now: float) -> Outage:
    """A Secret that is new may be a newcomer's, so its kubelet gets the whole time to report."""
    since = outage.unused_since if uids == outage.uids else now
    return outage._replace(uids=uids, unused_since=since, looked=now)


def count_down(outages: Mapping[str, Outage]) -> int:
    """A deleted Node does not count: somebody meant that, so it is no sign of a partition."""
    return sum(1 for outage in outages.values() if outage.node)


def next_move(
    outage: Outage, now: float, down_for: int, too_many_down: bool
) -> tuple[Move, Outage]:
    if outage.is_settled:
        return Move.WAIT, outage
    if too_many_down:
        # The wait starts anew afterwards, since nodes come back from a partition one by one.
        return Move.HOLD if now - outage.began >= down_for else Move.WAIT, outage._replace(
            uids=None
        )
    if outage.uids is None:
        return Move.LOOK, outage
    if now - outage.unused_since >= down_for:
        return Move.DELETE if outage.looked == now else Move.LOOK, outage
    is_time = now - outage.looked >= min(down_for / _LOOKS, _LONGEST_BETWEEN_LOOKS)
    return Move.LOOK if is_time else Move.WAIT, outage
