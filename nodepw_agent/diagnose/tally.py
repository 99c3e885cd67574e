"""Counting clues, and telling which failures are over."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nodepw_agent.agent.names import split_id
from nodepw_agent.diagnose import causes
from nodepw_agent.diagnose.clues import Clue
from nodepw_agent.diagnose.moments import Place, is_age, is_later

# Bounds memory. Beyond it, new nodes are counted together, without their names.
_MOST_TALLIES = 10_000


@dataclass(eq=False)
class Tally:
    clue: Clue
    latest: Place
    count: int = 0
    # Why it is over; empty while it is not.
    resolution: str = ""


class Tallies:
    def __init__(self) -> None:
        self._by_clue: dict[Clue, Tally] = {}

    def add(self, source: int, sightings: Iterable[tuple[Clue, int, bytes, int]]) -> None:
        # A log runs forwards or backwards, so only its ends compete to be the latest.
        last_seen: dict[Tally, tuple[int, bytes]] = {}
        for clue, line, stamp, repeats in sightings:
            tally = self._by_clue.get(clue) or self._start(clue, Place(source, line, stamp))
            tally.count += repeats
            if tally not in last_seen or is_age(stamp):  # Tables of events are in no order.
                _advance(tally, Place(source, line, stamp))
            last_seen[tally] = line, stamp
        for tally, (line, stamp) in last_seen.items():
            _advance(tally, Place(source, line, stamp))

    def failures(self) -> list[Tally]:
        failures = [tally for tally in self._by_clue.values() if tally.clue.cause.code]
        by_host: dict[str, list[Tally]] = {}
        for tally in failures:
            for name in {host_part(tally.clue.node), host_part(tally.clue.witness)}:
                by_host.setdefault(name, []).append(tally)
        for success in self._by_clue.values():
            if success.clue.cause in (causes.VALIDATED, causes.KUBELET_STARTED):
                for tally in _concerned(success, by_host.get(host_part(success.clue.node), [])):
                    if is_later(success.latest, tally.latest):
                        tally.resolution = success.clue.cause.message
        return failures

    def _start(self, clue: Clue, place: Place) -> Tally:
        if len(self._by_clue) >= _MOST_TALLIES:
            clue = Clue(clue.cause, "one of too many different messages to list", kind="server")
        return self._by_clue.setdefault(clue, Tally(clue, place))


def host_part(name: str) -> str:
    """What a node's name and its host name have in common."""
    base = split_id(name)[0]
    return base if base.replace(".", "").isdigit() else base.partition(".")[0]


def same_machine(one: str, other: str) -> bool:
    """One may be the host name in a log's header, without the other's domain or id."""
    short, long = sorted((one, other), key=len)
    return bool(short) and short in (long, split_id(long)[0], host_part(long))


def _advance(tally: Tally, place: Place) -> None:
    if is_later(place, tally.latest):
        tally.latest = place


def _concerned(success: Tally, failures: Sequence[Tally]) -> list[Tally]:
    """The failures that this success would end, if it came after them."""
    proof = success.clue
    answered = [tally for tally in failures if _answers(proof, tally.clue)]
    same_log = [
        tally
        for tally in answered
        if tally.clue.witness == proof.witness
        and (proof.witness or tally.latest.source == success.latest.source)
        and (tally.clue.kind == proof.kind or (tally.clue.cause is causes.WEBHOOK))
    ]
    # A success that names no node says nothing where several have failed.
    if len({tally.clue.node for tally in same_log} - {"", proof.node}) > 1:
        same_log = []
    elsewhere = [tally for tally in answered if _same_node(proof, tally.clue)]
    # The kubelet that started may be that of the name's owner, with a twin still refused.
    if proof.cause is causes.KUBELET_STARTED and not same_log:
        elsewhere = [tally for tally in elsewhere if tally.clue.kind == "node"]
    return same_log + elsewhere


def _same_node(one: Clue, other: Clue) -> bool:
    if one.is_host_name or other.is_host_name:
        return same_machine(one.node, other.node)
    return bool(one.node) and one.node == other.node


def _answers(proof: Clue, failure: Clue) -> bool:
    if proof.cause is causes.VALIDATED:
        return failure.cause.code not in ("name-mismatch", "damaged-agent-files")
    # A server starts its kubelet whatever its own validation will say.
    return failure.kind != "event" and failure.cause is not causes.WEBHOOK
