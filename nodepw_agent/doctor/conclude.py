"""From clues to findings: count them, tell which failures are over, and word one for each cause."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from nodepw_agent import causes
from nodepw_agent.agent.names import is_valid, split_id
from nodepw_agent.causes import Cause, KnownNode, lines, remedy
from nodepw_agent.doctor import signatures
from nodepw_agent.doctor.node import NodeState, examine_node
from nodepw_agent.doctor.read import (
    Clue,
    Log,
    Sighting,
    file_chunks,
    is_age,
    journal_chunks,
    time_of,
)
from nodepw_agent.findings import NO_AIM, Finding, Fix, Problem, Severity, on_cluster, on_node
from nodepw_agent.host.root import Root
from nodepw_agent.wording import MOST_NAMED, count, some_of, time_text

_SEVERITY_ORDER = ("error", "warning", "info")


class Place(NamedTuple):
    """Where a message is: in which log, by its number, and on which line."""

    source: int
    line: int
    stamp: str


@dataclass(eq=False)
class Tally:
    """How often one clue was seen, and where last."""

    clue: Clue
    latest: Place
    count: int = 0
    resolution: str = ""  # Why the failure is over; empty while it is not.

    @property
    def severity(self) -> Severity:
        return "info" if self.resolution else self.clue.cause.severity


class Conclusion(NamedTuple):
    """What is wrong with one node, for one finding code."""

    clue: Clue
    severity: Severity
    resolution: str
    times: int
    evidence: list[str]


class Explained(NamedTuple):
    finding: Finding
    evidence: Sequence[str] = ()
    lets_many_in: bool = False  # Whether the fix is the one command for several refused agents.


class Diagnosis(NamedTuple):
    node: NodeState | None
    lines_read: dict[str, int]
    conclusions: list[Conclusion]
    explained: list[Explained]  # The worst first.


def diagnose(root: Root, unit: str | None, paths: Sequence[str]) -> Diagnosis:
    node = examine_node(root, unit)
    if not node and not paths:
        raise Problem(
            "no-node",
            f"There is no RKE2 or K3s node in {root.shown('/')}, and no log was named.",
            "Run it on the node, give its --unit, or name a log: nodepw-agent doctor FILE",
        )
    troubles: list[Finding] = []
    logs = {"standard input" if p == "-" else p: Log(file_chunks(p, troubles)) for p in paths}
    if node and node.known.unit and root.is_host and not paths:
        journal = journal_chunks(node.known.unit, troubles)
        logs[f"the journal of {node.known.unit}"] = Log(journal, node.name)

    tallies = _Tallies()
    for number, log in enumerate(logs.values()):
        tallies.add(number, log.sightings())
    # The node's files go last, so that no success in a log counts as later than what they show.
    tallies.add(len(logs), map(Sighting, node.clues if node else ()))
    failures = tallies.failures()
    _mark_over(failures, tallies.successes.values(), dict(enumerate(logs.values())))
    if node and node.accepted_at:
        _mark_accepted(failures, node.name, node.accepted_at)

    conclusions = _conclusions(failures, list(logs))
    explained = list(_explained(conclusions, node, paths))
    explained += map(Explained, dict.fromkeys([*troubles, *(node.findings if node else ())]))
    explained.sort(key=lambda each: _SEVERITY_ORDER.index(each.finding.severity))
    return Diagnosis(node, {name: log.lines for name, log in logs.items()}, conclusions, explained)


def stale_secrets(conclusions: Iterable[Conclusion]) -> list[str]:
    """The agents that a server still refuses for their password, which `cluster repair` mends."""
    clues = (each.clue for each in conclusions if not each.resolution)
    return sorted({c.node for c in clues if c.cause == causes.MISMATCH and is_valid(c.node)})


# Counting

_MOST_TALLIES = 10_000  # In each of the three tables.
# The agent retries every few seconds, so a lasting error gets here within a minute.
_LEAST_REPEATS = 5
# A server that has put one client off this often has been starting for about ten minutes.
_LEAST_FOR_STUCK_START = 100
# A lone kubelet meets a conflict on its lease now and then. One of two does at every renewal.
_BURST_LENGTH, _BURST_SECONDS = 6, 120


class _Tallies:
    def __init__(self) -> None:
        # Kept apart and bounded, so that a flood of one sort cannot crowd out another.
        self.successes: dict[Clue, Tally] = {}
        self._known: dict[Clue, Tally] = {}
        self._unexplained: dict[Clue, Tally] = {}

    def add(self, source: int, sightings: Iterable[Sighting]) -> None:
        # A log runs forwards or backwards, so the latest sighting is the first or the last one.
        # Comparing only those saves parsing every time stamp.
        last_seen: dict[Tally, Place] = {}
        for clue, line, stamp, repeats in _without_stray_conflicts(sightings):
            table, place = self._table(clue), Place(source, line, stamp)
            if not (tally := table.get(clue)):
                if table is self._unexplained and len(table) >= _MOST_TALLIES:
                    for rare in sorted(table.values(), key=_weight)[: _MOST_TALLIES // 2]:
                        del table[rare.clue]
                        last_seen.pop(rare, None)
                clue = clue if len(table) < _MOST_TALLIES else _nameless(clue)
                tally = table.setdefault(clue, Tally(clue, place))
            tally.count += repeats
            if tally not in last_seen or is_age(stamp):  # Tables of events are in no order.
                _advance(tally, place)
            last_seen[tally] = place
        for tally, place in last_seen.items():
            _advance(tally, place)

    def failures(self) -> list[Tally]:
        failures = [*self._known.values(), *filter(_is_serious, self._unexplained.values())]
        for tally in self._known.values():
            if tally.clue.cause is causes.STARTING and tally.count >= _LEAST_FOR_STUCK_START:
                server, evidence = tally.clue.witness, tally.clue.evidence
                stuck = Clue(signatures.REPEATED_ERROR, evidence, server, witness=server)
                failures.append(Tally(stuck, tally.latest, tally.count))
        return failures

    def _table(self, clue: Clue) -> dict[Clue, Tally]:
        if clue.cause is signatures.FATAL_ERROR or clue.cause in signatures.RETRIED:
            return self._unexplained
        return self._known if clue.cause.code else self.successes


def _without_stray_conflicts(sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """Let conflicts on a lease through only where they come in a burst."""
    recent: dict[Clue, tuple[deque[str], deque[Sighting]]] = {}
    for sighting in sightings:
        if (clue := sighting.clue).cause is not signatures.SECOND_KUBELET:
            yield sighting
        elif clue in recent or len(recent) < _MOST_TALLIES:
            stamps, uncounted = recent.setdefault(
                clue, (deque(maxlen=_BURST_LENGTH), deque(maxlen=_BURST_LENGTH))
            )
            stamps.append(sighting.stamp)
            uncounted.append(sighting)
            span = abs(_seconds_between(stamps[0], stamps[-1]) or 0)
            if len(stamps) == _BURST_LENGTH and span <= _BURST_SECONDS:
                yield from uncounted
                uncounted.clear()


def _nameless(clue: Clue) -> Clue:
    # A success without a name could be taken for that of a node which is still failing.
    cause = clue.cause if clue.cause.code else signatures.ROUTINE
    return Clue(cause, "one of too many different messages to list", kind="server")


def _is_serious(error: Tally) -> bool:
    return error.clue.cause is signatures.FATAL_ERROR or error.count >= _LEAST_REPEATS


def _weight(error: Tally) -> tuple[bool, int]:
    return _is_serious(error), error.count


def _advance(tally: Tally, place: Place) -> None:
    if place != tally.latest and _is_later(place, tally.latest):
        tally.latest = place


def _is_later(one: Place, other: Place) -> bool:
    """By their stamps where those compare, since logs come reversed, or in any order."""
    gap = _seconds_between(other.stamp, one.stamp)
    if gap is None and one.stamp and other.stamp and one.source != other.source:
        return False  # The order in which the logs were named shows nothing.
    return gap > 0 if gap else one > other


def _seconds_between(earlier: str, later: str) -> float | None:
    """None if either time is unknown, or only one has a zone."""
    first, second = time_of(earlier), time_of(later)
    if first and second and bool(first.tzinfo) == bool(second.tzinfo):
        return (second - first).total_seconds()
    return None


# Which Node a host name belongs to: `worker` may be `worker.example.com` or `worker-0123abcd`


def _shorter_forms(name: str) -> set[str]:
    base = split_id(name)[0]
    is_address = base.replace(".", "").isdigit()
    return {base, base if is_address else base.partition(".")[0]} - {name}


def _same_machine(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return bool(short) and (short == long or short in _shorter_forms(long))


class _ByMachine:
    """Finds the tallies of every name that `_same_machine` accepts, without trying them all."""

    def __init__(self, tallies: Iterable[Tally]) -> None:
        self._by_name: dict[str, list[Tally]] = defaultdict(list)
        self._by_shorter_form: dict[str, list[Tally]] = defaultdict(list)
        for tally in tallies:
            if tally.clue.node:
                self._by_name[tally.clue.node].append(tally)
            for form in _shorter_forms(tally.clue.node):
                self._by_shorter_form[form].append(tally)

    def find(self, name: str) -> list[Tally]:
        """Those of this very name come first."""
        forms = (name, *sorted(_shorter_forms(name)))
        return [*(t for form in forms for t in self._by_name[form]), *self._by_shorter_form[name]]


# Which failures are over

# A retried error has stopped if its log goes on for this long without it.
_QUIET_SECONDS = 600
# What is over once a server has accepted the node's password.
_PASSWORD_CODES = (
    *causes.STALE_SECRET_CODES,
    *("rejected-cause-unknown", "empty-password", "validation-failed"),
)
_AGENT_PROGRESS = (signatures.KUBELET_STARTED, signatures.RUNNING, signatures.CONNECTED)


def _mark_over(failures: list[Tally], successes: Iterable[Tally], logs: Mapping[int, Log]) -> None:
    by_machine, by_witness, stopped = _ByMachine(failures), defaultdict(list), set()
    for failure in failures:
        by_witness[_witness(failure)].append(failure)
        cause, log = failure.clue.cause, logs.get(failure.latest.source)
        if log and cause in (signatures.FATAL_ERROR, *signatures.RETRIED):
            gaps = (_seconds_between(failure.latest.stamp, end) for end in log.first_and_last_stamp)
            if any(gap and gap > _QUIET_SECONDS for gap in gaps):
                stopped.add(failure)
        if failure in stopped and cause in signatures.RETRIED:
            failure.resolution = "That is over: the log goes on without it."
    for success in successes:
        # A server's acceptance is of the node that it names, and of no other in its log.
        same_witness = by_witness[_witness(success)] if success.clue.kind != "server" else []
        for failure in _concerned(success.clue, same_witness, by_machine.find(success.clue.node)):
            may_be_looping = failure not in stopped and _is_crash_loop(success, failure)
            if not may_be_looping and _is_later(success.latest, failure.latest):
                failure.resolution = success.clue.cause.meaning


def _mark_accepted(failures: Iterable[Tally], name: str, accepted_at: datetime) -> None:
    """End what this node's password caused before `check` was last accepted.

    A server that heals itself logs no success, so its log alone would stay an error for ever.
    """
    this_node = Clue(signatures.ACCEPTED, "", name)
    for failure in failures:
        if _is_about_password(failure.clue) and _same_node(failure.clue, this_node):
            seen = time_of(failure.latest.stamp)
            if seen and seen.year > 1970 and seen.timestamp() <= accepted_at.timestamp():
                time = time_text(accepted_at)
                failure.resolution = f"That is over: the server accepted it at {time}."


def _witness(tally: Tally) -> tuple[str, int]:
    """Lines without a host name belong together only if they are in the same log."""
    return tally.clue.witness, -1 if tally.clue.witness else tally.latest.source


def _concerned(success: Clue, same_witness: list[Tally], same_name: list[Tally]) -> list[Tally]:
    """The failures that this success ends if it came after them."""

    def other_nodes(failures: list[Tally]) -> int:
        return len({each.clue.node for each in failures} - {"", success.node})

    own = [
        each
        for each in same_witness
        if _ends(success.cause, each.clue)
        and (
            each.clue.kind == success.kind
            or each.clue.cause is causes.WEBHOOK
            or (each.clue.kind == "event" and success.cause is signatures.HEALED)
        )
    ]
    named = [e for e in same_name if _ends(success.cause, e.clue) and _same_node(success, e.clue)]
    # Where several nodes could be meant, the success proves nothing about any of them.
    if other_nodes(own) > 1:
        own = []
    if other_nodes(named) > 1:
        named = [each for each in named if each.clue.node == success.node]
    # Two machines may share a name. If the one that started had never failed, then the one that
    # the server refuses is the other.
    if success.cause in _AGENT_PROGRESS and not own:
        named = [each for each in named if each.clue.kind == "node"]
    return own + named


def _ends(success: Cause, failure: Clue) -> bool:
    """Whether a success of this sort can end a failure of that sort."""
    code = failure.cause.code
    # A server is let in, and comes up, whatever the later check of its password will say.
    is_checked_later = failure.kind == "event" or failure.cause is causes.WEBHOOK
    if success is signatures.ACCEPTED:
        return not is_checked_later and (_is_about_password(failure) or code == "node-deleted")
    if success is signatures.VALIDATED:
        return code not in ("name-mismatch", "damaged-agent-files")
    if success is signatures.HEALED:
        return _is_about_password(failure)
    if success is signatures.CONNECTED:
        cut_off = (signatures.UNREACHABLE, signatures.NO_TUNNEL, signatures.REPEATED_ERROR)
        return failure.cause in cut_off
    # A server starts its kubelet before it joins etcd.
    if success is signatures.KUBELET_STARTED and code == "etcd-member":
        return False
    return success in _AGENT_PROGRESS and not is_checked_later


def _same_node(one: Clue, other: Clue) -> bool:
    if one.is_host_name or other.is_host_name:
        return _same_machine(one.node, other.node)
    return bool(one.node) and one.node == other.node


def _is_about_password(failure: Clue) -> bool:
    # LOCAL_MISMATCH is about another machine that uses the server's name.
    return failure.cause.code in _PASSWORD_CODES and failure.cause is not causes.LOCAL_MISMATCH


def _is_crash_loop(success: Tally, failure: Tally) -> bool:
    """An agent that dies soon after each start also starts its kubelet each time."""
    return (
        failure.clue.cause in signatures.UNEXPLAINED
        and success.clue.cause is signatures.KUBELET_STARTED
        and min(success.count, failure.count) > 1
    )


# One conclusion for each code and node

_REASONS_FOR_403 = (*causes.STALE_SECRET_CODES, causes.WEBHOOK.code)
_MOST_EVIDENCE = 5


def _conclusions(failures: Sequence[Tally], log_names: Sequence[str]) -> list[Conclusion]:
    groups: dict[tuple[str, str], list[Tally]] = defaultdict(list)
    for tally in sorted(_worth_reporting(failures), key=_rank):
        groups[_group_key(tally)].append(tally)
    _explain_rejections(groups)
    return [_conclusion(group, log_names) for group in groups.values()]


def _group_key(tally: Tally) -> tuple[str, str]:
    return tally.clue.cause.code, tally.clue.node or tally.clue.address


def _rank(tally: Tally) -> int:
    return _SEVERITY_ORDER.index(tally.severity)


def _worth_reporting(tallies: Sequence[Tally]) -> list[Tally]:
    """Leave out unknown errors that are over, or that a known cause on the same host explains."""
    standing = [each.clue for each in tallies if each.severity != "info"]
    known = [clue for clue in standing if clue.cause not in signatures.UNEXPLAINED]
    fatal = [clue for clue in standing if clue.cause is signatures.FATAL_ERROR]
    # A mild cause, or another node's, does not explain why this agent died.
    grave = [clue for clue in known if clue.kind == "node" and clue.cause.severity == "error"]
    explained = {
        signatures.FATAL_ERROR: {clue.witness or clue.node for clue in grave},
        signatures.REPEATED_ERROR: {clue.witness or clue.node for clue in (*known, *fatal)},
    }
    return [
        each
        for each in tallies
        if each.clue.cause not in explained
        or not (each.resolution or each.clue.witness in explained[each.clue.cause])
    ]


def _explain_rejections(groups: dict[tuple[str, str], list[Tally]]) -> None:
    """Move each agent's "rejected" into the group that has the server's reason for it, if any."""
    reasons = [group[0] for (code, _), group in groups.items() if code in _REASONS_FOR_403]
    by_machine = _ByMachine(reasons)
    for key, (rejection, *_) in list(groups.items()):
        if rejection.clue.cause is not signatures.REJECTED:
            continue
        fitting = by_machine.find(rejection.clue.node)
        if not fitting and len(reasons) == 1:
            # A webhook refuses every node. A mismatch whose name was cut off may be another's.
            only = reasons[0].clue
            if not rejection.clue.node or (only.cause is causes.WEBHOOK and not only.node):
                fitting = reasons
        # A reason that is over does not explain a rejection that goes on.
        if reason := next((r for r in fitting if rejection.resolution or not r.resolution), None):
            groups[_group_key(reason)] += groups.pop(key)


def _conclusion(group: Sequence[Tally], log_names: Sequence[str]) -> Conclusion:
    own = [tally for tally in group if tally.clue.cause.code == group[0].clue.cause.code]
    # The one with the most exact advice leads.
    lead = min(
        own,
        key=lambda each: (
            _rank(each),
            each.clue.cause is not signatures.CLOUD_NAME,
            not each.clue.new_name,
            each.clue.cause is signatures.PROBABLE_MISMATCH,
        ),
    )
    clue = lead.clue._replace(distro=next((t.clue.distro for t in group if t.clue.distro), ""))
    is_a_server = any(
        each.cause is causes.SERVER_MISMATCH
        or each.kind == "event"
        or (each.kind == "server" and _same_machine(each.node, each.witness))
        for each in (tally.clue for tally in own)
    )
    if is_a_server and clue.cause in (causes.MISMATCH, signatures.PROBABLE_MISMATCH):
        clue = clue._replace(cause=causes.SERVER_MISMATCH)
    evidence = [_evidence(tally, log_names) for tally in group[:_MOST_EVIDENCE]]
    return Conclusion(clue, lead.severity, lead.resolution, sum(t.count for t in own), evidence)


def _evidence(tally: Tally, log_names: Sequence[str]) -> str:
    source, line, stamp = tally.latest
    if not line:
        return tally.clue.evidence
    when = f", {stamp}" if time_of(stamp) else ""
    when += " before the listing" if is_age(stamp) else ""
    return f"{log_names[source]}, line {line}{when}: {tally.clue.evidence}"


# Findings

_MOST_SEPARATE_NODES = 3
_MOST_NAMES_IN_COMMAND = 50
_RENAMES = (signatures.KUBELET_NAME, signatures.CLOUD_NAME, signatures.RENAMED)


def _explained(
    conclusions: Sequence[Conclusion], node: NodeState | None, paths: Sequence[str]
) -> Iterator[Explained]:
    """With a single finding in place of many that differ only in the node."""
    alike = defaultdict(list)
    for each in conclusions:
        is_named = bool(each.clue.node or each.clue.address)
        alike[each.clue.cause, each.resolution, is_named].append(each)
    for group in alike.values():
        if len(group) > _MOST_SEPARATE_NODES or len(stale_secrets(group)) > 1:
            yield _for_many(group, paths)
        else:
            yield from (_for_one(each, node) for each in group)


def _for_one(conclusion: Conclusion, node: NodeState | None) -> Explained:
    clue = conclusion.clue
    subject = clue.node or (clue.address and f"The client at {clue.address}")
    message = (f"{subject}: " if subject else "") + _meaning(conclusion, conclusion.times)
    fix = "" if conclusion.resolution else _fix(clue, node)
    finding = Finding(clue.cause.code, conclusion.severity, message, fix, clue.node)
    return Explained(finding, conclusion.evidence)


def _meaning(conclusion: Conclusion, times: int) -> str:
    seen = f"Seen {count(times, 'time')}."
    return " ".join(filter(None, [conclusion.clue.cause.meaning, conclusion.resolution, seen]))


def _fix(clue: Clue, node: NodeState | None) -> Fix:
    is_elsewhere = bool(
        node and node.name and clue.node and not _same_machine(clue.node, node.name)
    )
    is_here = node and clue.node and _same_machine(clue.node, node.name)
    known = node.known if node and is_here else KnownNode(distros=_distros([clue]))
    name, placeholder = (clue.old_name, "OLD") if clue.cause in _RENAMES else (clue.node, "NODE")
    # Only a valid name may enter a command line.
    known = known._replace(new_name=clue.new_name if is_valid(clue.new_name) else "NEW")
    unnamed = remedy(clue.cause, known._replace(name=placeholder))
    fix = remedy(clue.cause, known._replace(name=name)) if is_valid(name) else unnamed
    if clue.is_host_name and fix != unnamed:
        fix = lines(
            fix, f"{name} is the host name in the log. If the Node's name differs, use that."
        )
    # This run's --root and --unit are not those of another node.
    return NO_AIM.spell(fix) if is_elsewhere else fix


def _distros(clues: Iterable[Clue]) -> tuple[str, ...]:
    """Empty unless all the clues show the same one."""
    found = {clue.distro for clue in clues}
    return tuple(found) if len(found) == 1 and "" not in found else ()


def _for_many(group: Sequence[Conclusion], paths: Sequence[str]) -> Explained:
    clues, first = [each.clue for each in group], group[0]
    names = sorted(
        f"{clue.node} (now {clue.new_name})" if clue.new_name else clue.node or clue.address
        for clue in clues
    )
    listed = some_of(names) + (" (--json lists them all)" if len(names) > MOST_NAMED else "")
    meaning = _meaning(first, sum(each.times for each in group))
    message = f"{len(group)} nodes, for one cause: {listed}. {meaning}"
    fix: Fix = ""
    if stale := stale_secrets(group):
        fix = lines(
            "This is usual after an etcd restore, or after nodes were re-imaged. Leave out any "
            "server: `nodepw-agent cluster audit` with its name says how to replace its Secret.",
            causes.let_many_in(_repair_all(stale, paths)),
        )
    elif not first.resolution:
        fix = NO_AIM.spell(_fix_for_each(clues))
    finding = Finding(first.clue.cause.code, first.severity, message, fix)
    return Explained(
        finding, [each.evidence[0] for each in group[:_MOST_SEPARATE_NODES]], bool(stale)
    )


def _repair_all(nodes: Sequence[str], paths: Sequence[str]) -> Fix:
    if len(nodes) <= _MOST_NAMES_IN_COMMAND:
        return on_cluster("repair", *nodes, "--yes")
    # A pipe cannot be read twice, so FILE stands for it.
    files = [os.path.abspath(path) if os.path.isfile(path) else "FILE" for path in paths]
    return (
        on_node("doctor", *files, "--json"),
        " | ",
        on_cluster("repair", "--inventory", "-", "--yes"),
    )


def _fix_for_each(clues: Sequence[Clue]) -> Fix:
    cause, known = clues[0].cause, KnownNode(distros=_distros(clues))
    if cause in _RENAMES:
        which = "For each node, OLD is its name in the list, and NEW is the one it uses now:"
        return lines(which, remedy(cause, known._replace(name="OLD")))
    if not callable(cause.steps):  # They are the same for every node.
        return remedy(cause, known)
    # Without names, audit cannot see that a node is refused.
    nodes = sorted(clue.node for clue in clues if is_valid(clue.node))
    named = nodes[:_MOST_NAMES_IN_COMMAND]
    which = "them all" if named == nodes else f"the first {len(named)}"
    return lines(
        (f"To see {which} at once: ", on_cluster("audit", *named)) if named else "",
        "For each node, with its name as NODE:",
        remedy(cause, known),
    )
