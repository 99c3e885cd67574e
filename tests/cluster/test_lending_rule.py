"""The rule of lending, as tables."""

from datetime import datetime, timedelta, timezone

import pytest

from nodepw_agent.cluster.lending import Copy, Move, NameState, copy_to_put_back, next_move
from nodepw_agent.cluster.model import ClusterNode, PasswordSecret, SecretName
from nodepw_agent.cluster.watch import MaxDown

NOW = datetime(2030, 1, 1, tzinfo=timezone.utc)
NAME = SecretName("worker", "rke2")


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def secret(age, uid="old"):
    metadata = {"uid": uid, "creationTimestamp": f"{ago(age):%FT%TZ}"}
    return PasswordSecret(NAME, {"metadata": metadata})


def copy(uid="old", boot="a", age=900, node="node"):
    return Copy(NAME, uid, f"hash-{uid}", node, boot, ago(age))


DOWN = ClusterNode("worker", False, "", None, None, "node", ago(600), is_down=True, boot_id="a")
BACK = DOWN._replace(is_down=False, kubelet_in_touch=True)
MOVES = {
    "down, with the same Secret, for that long": (Move.LEND, DOWN, secret(600)),
    "down a second less": (Move.WAIT, DOWN._replace(since=ago(599)), secret(9000)),
    "the Secret may be a newcomer's": (Move.WAIT, DOWN, secret(599, "new"), [copy()]),
    "the newcomer never reported": (Move.LEND, DOWN, secret(600, "new"), [copy()]),
    "killed between the copy and the delete": (Move.LEND, DOWN, secret(9000), [copy()]),
    "lent and still down": (Move.WAIT, DOWN, None, [copy()]),
    "a server, or outside the selector": (Move.WAIT, DOWN, secret(9000), [], False),
    "its kubelet reports, though not Ready": (Move.WAIT, BACK, secret(9000)),
    "it reports, and never had a Secret": (Move.WAIT, BACK, None),
    "it returns": (Move.PUT_BACK, BACK, None, [copy()]),
    "it returns outside the selector": (Move.PUT_BACK, BACK, None, [copy()], False),
    "it was claimed": (Move.DROP_COPIES, BACK, secret(5, "new"), [copy(age=5)]),
    "it returns before the delete": (Move.DROP_COPIES, BACK, secret(9000), [copy(age=120)]),
    "and that may be under way": (Move.WAIT, BACK, secret(9000), [copy(age=119)]),
    "its Node was made anew": (Move.DROP_COPIES, BACK, None, [copy(node="earlier")]),
    "deleted for that long": (Move.DELETE, None, secret(600), [], True, ago(600)),
    "deleted a second less": (Move.WAIT, None, secret(9000), [], True, ago(599)),
    "deleted, and a newcomer is joining": (Move.WAIT, None, secret(599), [], True, ago(9000)),
    "deleted while it was lent": (Move.DROP_COPIES, None, None, [copy()], True, ago(1)),
    "a deleted server": (Move.WAIT, None, secret(9000), [], False, ago(9000)),
}


@pytest.mark.parametrize("case", MOVES)
def test_the_move_with_a_down_for_of_ten_minutes(case):
    move, *state = MOVES[case]
    assert next_move(NameState(NAME, *state), NOW, timedelta(minutes=10)) is move


@pytest.mark.parametrize(("boot", "uid"), [("a", "first"), ("b", "third"), ("c", "last")])
def test_the_copy_is_that_of_the_machine_which_returned(boot, uid):
    copies = [copy("first"), copy("second"), copy("third", "b"), copy("last", "b")]
    state = NameState(NAME, BACK._replace(boot_id=boot), None, copies)
    assert copy_to_put_back(state).uid == uid


@pytest.mark.parametrize(
    ("most", "selected", "allowed"),
    [
        ((40, True), 1, 1),
        ((40, True), 5, 2),
        ((100, True), 7, 7),
        ((3, False), 9, 3),
        ((0, False), 9, 1),
    ],
)
def test_how_many_may_be_down(most, selected, allowed):
    assert MaxDown(*most).of(selected) == allowed
