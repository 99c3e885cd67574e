"""The rules of `cluster repair --watch`, as tables."""

from datetime import datetime, timezone

import pytest

from nodepw_agent.cluster.nodes import ClusterNode
from nodepw_agent.cluster.outages import (
    MaxDown,
    Move,
    Outage,
    after_change,
    after_look,
    count_down,
    next_move,
)

LONG_AGO = datetime(2020, 1, 1, tzinfo=timezone.utc)
DOWN = ClusterNode("worker", False, "", None, None, "uid", LONG_AGO, is_down=True)
DOWN_AGAIN = DOWN._replace(since=LONG_AGO.replace(year=2021))
REPORTING = DOWN._replace(is_down=False)
SERVER = DOWN._replace(is_server=True)
OLD, NEW = frozenset({"old"}), frozenset({"new"})
SEEN = Outage(DOWN, began=0, uids=OLD)
SETTLED = SEEN._replace(is_settled=True)

CHANGES = {
    "its time starts now, whatever the Node says": (None, DOWN, False, Outage(DOWN, 50)),
    "news of the same outage changes nothing": (SETTLED, DOWN, False, SETTLED),
    "it was up in between": (SETTLED, DOWN_AGAIN, False, Outage(DOWN_AGAIN, 50)),
    "it is Ready": (SEEN, REPORTING._replace(ready=True), False, None),
    "its kubelet reports, though not Ready": (SEEN, REPORTING, False, None),
    "a server is down": (None, SERVER, False, None),
    "a server is deleted": (None, SERVER, True, None),
    "a running agent is deleted": (None, REPORTING, True, Outage(None, 50)),
    "an agent that was down is deleted": (SETTLED, DOWN, True, Outage(None, 50)),
}


@pytest.mark.parametrize(("before", "node", "is_deleted", "after"), CHANGES.values(), ids=CHANGES)
def test_what_news_of_a_node_means(before, node, is_deleted, after):
    assert after_change(before, node, is_deleted, 50) == after


MOVES = {
    "its Secrets are not known": (Outage(DOWN, 0), 0, False, Move.LOOK),
    "it was looked at just now": (SEEN, 59, False, Move.WAIT),
    "it is time for another look": (SEEN, 60, False, Move.LOOK),
    "a second early": (after_look(SEEN, OLD, 599), 599, False, Move.WAIT),
    "due, but the last look is old": (after_look(SEEN, OLD, 599), 600, False, Move.LOOK),
    "due": (after_look(SEEN, OLD, 600), 600, False, Move.DELETE),
    "due, but the Secret is a newcomer's": (after_look(SEEN, NEW, 600), 600, False, Move.WAIT),
    "it was done once": (SETTLED._replace(looked=9000), 9000, False, Move.WAIT),
    "too many are down": (after_look(SEEN, OLD, 600), 600, True, Move.HOLD),
    "too many, but it is not due anyway": (SEEN, 599, True, Move.WAIT),
}


@pytest.mark.parametrize(("outage", "now", "too_many", "move"), MOVES.values(), ids=MOVES)
def test_what_is_done_with_a_down_for_of_ten_minutes(outage, now, too_many, move):
    assert next_move(outage, now, 600, too_many)[0] is move


def test_the_wait_starts_anew_after_a_partition():
    _, held = next_move(SEEN, 900, 600, True)
    assert next_move(after_look(held, OLD, 910), 910, 600, False)[0] is Move.WAIT


@pytest.mark.parametrize(
    ("most", "selected", "allowed"),
    [
        (MaxDown(), 1, 1),
        (MaxDown(), 4, 1),
        (MaxDown(), 5, 2),
        (MaxDown(), 5000, 2000),
        (MaxDown(100), 7, 7),
        (MaxDown(3, False), 100, 3),
        (MaxDown(0, False), 100, 1),
    ],
)
def test_how_many_may_be_down(most, selected, allowed):
    assert most.of(selected) == allowed


def test_a_deleted_node_is_no_sign_of_a_partition():
    assert count_down({"a": SEEN, "b": SETTLED, "c": Outage(None, 0)}) == 2
