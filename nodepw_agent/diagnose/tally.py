"""Counting equal clues, and noting where each was last seen. Memory stays bounded."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from nodepw_agent.diagnose import causes, recovery
from nodepw_agent.diagnose.clues import Clue, Tally
from nodepw_agent.diagnose.moments import Place, is_age, is_later, seconds_between

_MOST_TALLIES = 10_000  # In each of the three tables.
# The agent retries every few seconds, so a lasting error gets here within a minute.
_LEAST_REPEATS = 5
# A server that has put one client off this often has been starting for about ten minutes.
_LEAST_FOR_STUCK_START = 100
# A lone kubelet meets a conflict on its lease now and then. One of two does at every renewal.
_BURST_LENGTH, _BURST_SECONDS = 6, 120

_Sighting = tuple[Clue, int, bytes, int]


class Tallies:
    def __init__(self) -> None:
        # Kept apart, so that a flood of one sort cannot crowd out another.
        self._failures: dict[Clue, Tally] = {}
        self._successes: dict[Clue, Tally] = {}
        self._unexplained: dict[Clue, Tally] = {}
        self._log_ends: dict[int, Sequence[bytes]] = {}

    def add(self, source: int, sightings: Iterable[_Sighting]) -> None:
        """Count what read_clues found in log number `source`."""
        # A log runs forwards or backwards, so the latest sighting is the first or the last one.
        # Comparing only those saves parsing every time stamp.
        last_seen: dict[Tally, tuple[int, bytes]] = {}
        for clue, line, stamp, repeats in _without_stray_conflicts(sightings):
            table = self._table(clue)
            tally = table.get(clue)
            if not tally:
                if table is self._unexplained and len(table) >= _MOST_TALLIES:
                    for dropped in self._drop_rare_errors():
                        last_seen.pop(dropped, None)
                tally = _start(table, clue, Place(source, line, stamp))
            tally.count += repeats
            if tally not in last_seen or is_age(stamp):  # Tables of events are in no order.
                _advance(tally, Place(source, line, stamp))
            last_seen[tally] = line, stamp
        for tally, (line, stamp) in last_seen.items():
            _advance(tally, Place(source, line, stamp))

    def note_ends(self, source: int, stamps: Sequence[bytes]) -> None:
        """Take the time stamps of a log's first and last lines, to tell if an error has stopped."""
        self._log_ends[source] = stamps

    def failures(self) -> list[Tally]:
        """Those that a later line shows to be over have their `resolution` set."""
        failures = [*self._failures.values(), *filter(_is_serious, self._unexplained.values())]
        failures += map(_stuck_start, filter(_is_endless_start, self._failures.values()))
        recovery.mark_recovered(failures, self._successes.values(), self._log_ends)
        return failures

    def _table(self, clue: Clue) -> dict[Clue, Tally]:
        if clue.cause is causes.FATAL_ERROR or clue.cause in causes.RETRIED:
            return self._unexplained
        return self._failures if clue.cause.code else self._successes

    def _drop_rare_errors(self) -> list[Tally]:
        """Make room by forgetting the half that is least likely to matter."""
        ranked = sorted(self._unexplained.values(), key=lambda t: (_is_serious(t), t.count))
        return [self._unexplained.pop(tally.clue) for tally in ranked[: _MOST_TALLIES // 2]]


def _without_stray_conflicts(sightings: Iterable[_Sighting]) -> Iterator[_Sighting]:
    """Let conflicts on a lease through only where they come in a burst."""
    recent: dict[Clue, tuple[deque[bytes], deque[_Sighting]]] = {}
    for sighting in sightings:
        if (clue := sighting[0]).cause is not causes.SECOND_KUBELET:
            yield sighting
        elif clue in recent or len(recent) < _MOST_TALLIES:
            stamps, uncounted = recent.setdefault(
                clue, (deque(maxlen=_BURST_LENGTH), deque(maxlen=_BURST_LENGTH))
            )
            stamps.append(sighting[2])
            uncounted.append(sighting)
            span = abs(seconds_between(stamps[0], stamps[-1]) or 0)
            if len(stamps) == _BURST_LENGTH and span <= _BURST_SECONDS:
                yield from uncounted
                uncounted.clear()


def _start(table: dict[Clue, Tally], clue: Clue, place: Place) -> Tally:
    if len(table) >= _MOST_TALLIES:  # Further nodes are counted together, without their names.
        evidence = "one of too many different messages to list"
        # A success without a name could be taken for that of a node which is still failing.
        clue = Clue(clue.cause if clue.cause.code else causes.ROUTINE, evidence, kind="server")
    return table.setdefault(clue, Tally(clue, place))


def _is_serious(error: Tally) -> bool:
    return error.clue.cause is causes.FATAL_ERROR or error.count >= _LEAST_REPEATS


def _is_endless_start(tally: Tally) -> bool:
    return tally.clue.cause == causes.STARTING and tally.count >= _LEAST_FOR_STUCK_START


def _stuck_start(tally: Tally) -> Tally:
    """The same lines as an error of the server itself."""
    server = tally.clue.witness
    clue = Clue(causes.REPEATED_ERROR, tally.clue.evidence, server, "", server, "node", True)
    return Tally(clue, tally.latest, tally.count)


def _advance(tally: Tally, place: Place) -> None:
    if is_later(place, tally.latest):
        tally.latest = place
