"""Telling which failures are over, from a later success of the same node."""

from collections.abc import Iterable, Mapping, Sequence

from nodepw_agent.diagnose import causes
from nodepw_agent.diagnose.clues import Clue, Tally
from nodepw_agent.diagnose.host_names import ByMachine, same_machine
from nodepw_agent.diagnose.moments import is_later, is_surely_before, seconds_between
from nodepw_agent.node.last_verdict import LastVerdict

# A retried error has stopped if its log goes on for this long without it.
_QUIET_SECONDS = 600
# What is over once the server has accepted the node's password.
_PASSWORD_CODES = (
    "password-mismatch",
    "rejected-cause-unknown",
    "corrupt-hash",
    "empty-password",
    "validation-failed",
)
_AGENT_PROGRESS = (causes.KUBELET_STARTED, causes.RUNNING, causes.CONNECTED)


def mark_recovered(
    failures: Sequence[Tally], successes: Iterable[Tally], log_ends: Mapping[int, Sequence[bytes]]
) -> None:
    """Set `resolution` on each failure that the logs show to be over."""
    by_node: ByMachine[Tally] = ByMachine()
    by_witness: dict[tuple[str, int], list[Tally]] = {}
    stopped = {each for each in failures if _has_stopped(each, log_ends)}
    for failure in failures:
        by_node.add(failure.clue.node, failure)
        by_witness.setdefault(_witness(failure), []).append(failure)
        if failure.clue.cause in causes.RETRIED and failure in stopped:
            failure.resolution = "That is over: the log goes on without it."
    for success in successes:
        same_witness = by_witness.get(_witness(success), [])
        for failure in _concerned(success.clue, same_witness, by_node.find(success.clue.node)):
            may_be_looping = failure not in stopped and _is_crash_loop(success, failure)
            if not may_be_looping and is_later(success.latest, failure.latest):
                failure.resolution = success.clue.cause.message


def mark_accepted(failures: Iterable[Tally], verdict: LastVerdict) -> None:
    """End what this node's password caused before the server last accepted it.

    A server that heals itself logs no success, so its log alone would stay an error for ever.
    """
    for failure in failures:
        clue = failure.clue
        if (
            _is_about_password(clue)
            and _same_node(clue, Clue(causes.HEALED, "", verdict.node_name))
            and is_surely_before(failure.latest.stamp, verdict.time)
        ):
            failure.resolution = f"That is over: the server accepted it at {verdict.time_text}."


def _witness(tally: Tally) -> tuple[str, int]:
    """Lines without a host name belong together only if they are in the same log."""
    return tally.clue.witness, -1 if tally.clue.witness else tally.latest.source


def _concerned(success: Clue, same_witness: list[Tally], same_name: list[Tally]) -> list[Tally]:
    """The failures that this success ends if it came after them."""
    own = [
        each
        for each in same_witness
        if _ends(success, each.clue)
        and (
            each.clue.kind == success.kind
            or each.clue.cause == causes.WEBHOOK
            or (each.clue.kind == "event" and success.cause is causes.HEALED)
        )
    ]
    named = [e for e in same_name if _ends(success, e.clue) and _same_node(success, e.clue)]
    # Where several nodes could be meant, the success proves nothing about any of them.
    if _other_nodes(own, success) > 1:
        own = []
    if _other_nodes(named, success) > 1:
        named = [each for each in named if each.clue.node == success.node]
    # Two machines may share a name. If the one that started had never failed, then the one that
    # the server refuses is the other.
    if success.cause in _AGENT_PROGRESS and not own:
        named = [each for each in named if each.clue.kind == "node"]
    return own + named


def _other_nodes(failures: list[Tally], success: Clue) -> int:
    return len({each.clue.node for each in failures} - {"", success.node})


def _same_node(one: Clue, other: Clue) -> bool:
    if one.is_host_name or other.is_host_name:
        return same_machine(one.node, other.node)
    return bool(one.node) and one.node == other.node


def _ends(success: Clue, failure: Clue) -> bool:
    """Whether a success of this sort can end a failure of that sort."""
    code = failure.cause.code
    if success.cause is causes.VALIDATED:
        return code not in ("name-mismatch", "damaged-agent-files")
    if success.cause is causes.HEALED:
        return _is_about_password(failure)
    if success.cause is causes.CONNECTED:
        return failure.cause in (causes.UNREACHABLE, causes.NO_TUNNEL, causes.REPEATED_ERROR)
    # A server starts its kubelet before it joins etcd.
    if success.cause is causes.KUBELET_STARTED and code == "etcd-member":
        return False
    # A server also comes up whatever the later check of its password will say.
    is_checked_later = failure.kind == "event" or failure.cause == causes.WEBHOOK
    return success.cause in _AGENT_PROGRESS and not is_checked_later


def _is_about_password(failure: Clue) -> bool:
    # LOCAL_MISMATCH is about another machine that uses the server's name.
    return failure.cause.code in _PASSWORD_CODES and failure.cause != causes.LOCAL_MISMATCH


def _is_crash_loop(success: Tally, failure: Tally) -> bool:
    """An agent that dies soon after each start also starts its kubelet each time."""
    return (
        failure.clue.cause in causes.UNEXPLAINED
        and success.clue.cause is causes.KUBELET_STARTED
        and min(success.count, failure.count) > 1
    )


def _has_stopped(failure: Tally, log_ends: Mapping[int, Sequence[bytes]]) -> bool:
    if failure.clue.cause not in (causes.FATAL_ERROR, *causes.RETRIED):
        return False
    ends = log_ends.get(failure.latest.source, ())
    return any((seconds_between(failure.latest.stamp, end) or 0) > _QUIET_SECONDS for end in ends)
