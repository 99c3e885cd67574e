"""From tallies to one finding for each cause and node."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names
from nodepw_agent.agent.names import is_valid
from nodepw_agent.diagnose import causes
from nodepw_agent.diagnose.moments import when
from nodepw_agent.diagnose.tally import Tally, host_part, same_machine
from nodepw_agent.findings import Finding, Severity
from nodepw_agent.supervisor.advice import NOTHING_TO_DO

SEVERITY_ORDER = ("error", "warning", "info")
_REASONS_FOR_403 = ("password-mismatch", "corrupt-hash", "webhook-blocks-secret")
_MOST_EVIDENCE = 5


class Conclusion(NamedTuple):
    finding: Finding
    node: str | None
    times: int
    evidence: list[str]


def verdicts(tallies: Sequence[Tally], source_names: Sequence[str]) -> list[Conclusion]:
    groups: dict[tuple[str, str], list[Tally]] = {}
    for tally in sorted(tallies, key=lambda tally: SEVERITY_ORDER.index(_severity(tally))):
        clue = tally.clue
        groups.setdefault((clue.cause.code, clue.node or clue.address), []).append(tally)
    reasons: dict[str, list[list[Tally]]] = {}
    for (code, _), group in groups.items():
        if code in _REASONS_FOR_403:
            reasons.setdefault(host_part(group[0].clue.node), []).append(group)
    for key, group in list(groups.items()):
        if group[0].clue.cause is causes.REJECTED and (reason := _reason_for(group[0], reasons)):
            reason += groups.pop(key)
    return [_verdict(group, source_names) for group in groups.values()]


def _reason_for(rejection: Tally, reasons: dict[str, list[list[Tally]]]) -> list[Tally] | None:
    """The server's side of an agent's "rejected", if the logs hold it."""
    node = rejection.clue.node
    fitting = [g for g in reasons.get(host_part(node), []) if same_machine(node, g[0].clue.node)]
    if not fitting and len(reasons) == 1:
        [(name, only)] = reasons.items()
        # A mismatch whose name was cut off may be another node's. A webhook refuses them all.
        is_for_all = not name and only[0][0].clue.cause is causes.WEBHOOK
        fitting = only if len(only) == 1 and (is_for_all or not node) else []
    return next((g for g in fitting if rejection.resolution or not g[0].resolution), None)


def _verdict(group: Sequence[Tally], source_names: Sequence[str]) -> Conclusion:
    worst = group[0]
    cause, node, address = worst.clue.cause, worst.clue.node, worst.clue.address
    count = sum(tally.count for tally in group if tally.clue.cause.code == cause.code)
    who = f"{node}: " if node else f"The client at {address}: " if address else ""
    evidence = [_evidence(tally, source_names) for tally in group[:_MOST_EVIDENCE]]
    summary = [cause.message, worst.resolution, f"Seen {count} time{'s' * (count != 1)}."]
    message = "\nevidence: ".join([who + " ".join(filter(None, summary)), *evidence])
    fix = cause.fix.replace(" NODE ", f" {node} ") if is_valid(node) else cause.fix
    finding = Finding(
        cause.code, _severity(worst), message, NOTHING_TO_DO if worst.resolution else fix
    )
    return Conclusion(finding, node or None, count, evidence)


def _severity(tally: Tally) -> Severity:
    return "info" if tally.resolution else tally.clue.cause.severity


def _evidence(tally: Tally, source_names: Sequence[str]) -> str:
    source, line, stamp = tally.latest
    if not line:  # From the node's files.
        return tally.clue.evidence
    place = ", ".join(filter(None, [source_names[source], f"line {line}", when(stamp)]))
    return f"{place}: {tally.clue.evidence}"


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
