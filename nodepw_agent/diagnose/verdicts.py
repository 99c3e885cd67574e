"""Wording the tallies as findings: one for each cause and node, then one for many nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nodepw_agent.agent.names import is_valid
from nodepw_agent.diagnose import causes
from nodepw_agent.diagnose.clues import Clue, Tally
from nodepw_agent.diagnose.host_names import ByMachine, same_machine
from nodepw_agent.diagnose.moments import when
from nodepw_agent.findings import Finding, Severity
from nodepw_agent.host.root import Root
from nodepw_agent.supervisor import advice

SEVERITY_ORDER = ("error", "warning", "info")

_REASONS_FOR_403 = ("password-mismatch", "corrupt-hash", "webhook-blocks-secret")
_MOST_EVIDENCE = 5
_MOST_SEPARATE_NODES = 3
_MOST_NAMES_LISTED = 10
_MOST_NAMES_IN_COMMAND = 50


class Conclusion(NamedTuple):
    """What is wrong with one node, for one finding code."""

    finding: Finding
    node: str | None
    times: int
    evidence: list[str]
    # The tally whose cause the finding words.
    lead: Tally | None = None
    # Whether the fix is the one command for several refused agents.
    lets_many_in: bool = False


def verdicts(
    tallies: Sequence[Tally],
    source_names: Sequence[str],
    root_of: Callable[[str], Root | None] = lambda node: None,
) -> list[Conclusion]:
    """One for each finding code and node, the worst first.

    `root_of` gives the root for the commands that are to be run on a node.
    """
    groups: dict[tuple[str, str], list[Tally]] = {}
    for tally in sorted(_worth_reporting(tallies), key=_rank):
        clue = tally.clue
        groups.setdefault((clue.cause.code, clue.node or clue.address), []).append(tally)
    _explain_rejections(groups)
    return [_conclusion(group, source_names, root_of) for group in groups.values()]


def stale_secrets(conclusions: Sequence[Conclusion]) -> list[str]:
    """The agents that a server still refuses for their password, which `cluster repair` mends."""
    leads = (each.lead for each in conclusions if each.lead and not each.lead.resolution)
    names = {lead.clue.node for lead in leads if lead.clue.cause is causes.MISMATCH}
    return sorted(filter(is_valid, names))


def summed_up(conclusions: Sequence[Conclusion], as_json_command: str) -> list[Conclusion]:
    """With a single one in place of many that differ only in the node.

    `as_json_command` is how to run this diagnosis again, with --json.
    """
    alike: dict[tuple[object, ...], list[Conclusion]] = {}
    for each in conclusions:
        lead = each.lead
        is_named = lead and (lead.clue.node or lead.clue.address)
        key = (lead.clue.cause, lead.resolution) if lead and is_named else (each.finding,)
        alike.setdefault(key, []).append(each)
    summed: list[Conclusion] = []
    for group in alike.values():
        is_many = len(group) > _MOST_SEPARATE_NODES or len(stale_secrets(group)) > 1
        summed += [_summary(group, as_json_command)] if is_many else group
    return summed


def _worth_reporting(tallies: Sequence[Tally]) -> list[Tally]:
    """Leave out unknown errors that are over, or that a known cause on the same host explains."""
    standing = [each.clue for each in tallies if _severity(each) != "info"]
    known = [clue for clue in standing if clue.cause not in causes.UNEXPLAINED]
    fatal = [clue for clue in standing if clue.cause is causes.FATAL_ERROR]
    # A mild cause, or another node's, does not explain why this agent died.
    grave = [clue for clue in known if clue.kind == "node" and clue.cause.severity == "error"]
    explained = {
        causes.FATAL_ERROR: {clue.witness or clue.node for clue in grave},
        causes.REPEATED_ERROR: {clue.witness or clue.node for clue in (*known, *fatal)},
    }
    return [
        each
        for each in tallies
        if each.clue.cause not in explained
        or not (each.resolution or each.clue.witness in explained[each.clue.cause])
    ]


def _rank(tally: Tally) -> int:
    return SEVERITY_ORDER.index(_severity(tally))


def _severity(tally: Tally) -> Severity:
    return "info" if tally.resolution else tally.clue.cause.severity


def _explain_rejections(groups: dict[tuple[str, str], list[Tally]]) -> None:
    """Move each agent's "rejected" into the group that has the server's reason for it, if any."""
    reasons = [group for (code, _), group in groups.items() if code in _REASONS_FOR_403]
    by_node: ByMachine[list[Tally]] = ByMachine()
    for group in reasons:
        by_node.add(group[0].clue.node, group)
    for key, (rejection, *_) in list(groups.items()):
        if rejection.clue.cause is not causes.REJECTED:
            continue
        fitting = by_node.find(rejection.clue.node)
        if not fitting and len(reasons) == 1:
            # A webhook refuses every node. A mismatch whose name was cut off may be another's.
            only = reasons[0][0].clue
            if not rejection.clue.node or (only.cause == causes.WEBHOOK and not only.node):
                fitting = reasons
        # A reason that is over does not explain a rejection that goes on.
        if reason := next((g for g in fitting if rejection.resolution or not g[0].resolution), []):
            reason += groups.pop(key)


def _conclusion(
    group: Sequence[Tally], source_names: Sequence[str], root_of: Callable[[str], Root | None]
) -> Conclusion:
    own = [tally for tally in group if tally.clue.cause.code == group[0].clue.cause.code]
    lead = _lead(own)
    clue = lead.clue._replace(distro=next((t.clue.distro for t in group if t.clue.distro), ""))
    count = sum(tally.count for tally in own)
    evidence = [_evidence(tally, source_names) for tally in group[:_MOST_EVIDENCE]]
    subject = clue.node or (clue.address and f"The client at {clue.address}")
    message = f"{subject}: " * bool(subject) + _describe(lead, count)
    fix = "" if lead.resolution else _fix(clue, root_of(clue.node))
    finding = Finding(clue.cause.code, _severity(lead), message, fix)
    return Conclusion(finding, clue.node or None, count, evidence, lead)


def _lead(group: Sequence[Tally]) -> Tally:
    """Of the tallies for one code and node, the one with the safest and most exact advice."""
    lead = min(
        group,
        key=lambda each: (
            _rank(each),
            each.clue.cause is not causes.CLOUD_NAME,
            not each.clue.new_name,
            each.clue.cause is causes.PROBABLE_MISMATCH,
        ),
    )
    # Stopping a server to delete its Secret can take away the API that the repair needs.
    if lead.clue.cause not in (causes.MISMATCH, causes.PROBABLE_MISMATCH):
        return lead
    clues = [tally.clue for tally in group]
    if any(clue.cause is causes.SERVER_MISMATCH for clue in clues):
        return replace(lead, clue=lead.clue._replace(cause=causes.SERVER_MISMATCH))
    if any(clue.kind == "server" and same_machine(clue.node, clue.witness) for clue in clues):
        return replace(lead, clue=lead.clue._replace(cause=causes.MISMATCH_OF_ITSELF))
    return lead


def _describe(lead: Tally, count: int) -> str:
    seen = f"Seen {count} time{'s' * (count != 1)}."
    return " ".join(filter(None, [lead.clue.cause.message, lead.resolution, seen]))


def _fix(clue: Clue, root: Root | None) -> str:
    """The cause's fix, with the names filled in. Only a valid name may enter a command line."""
    names = {"node": clue.node, "old": clue.old_name, "new": clue.new_name}
    words = {field: name if is_valid(name) else field.upper() for field, name in names.items()}
    stem = f"{words['node']}.node-password"
    secret = (
        f"{stem}.{clue.distro}" if clue.distro else f"{stem}.rke2 {stem}.k3s --ignore-not-found"
    )
    fix = advice.fill(str(clue.cause.fix), root, secret=secret, **words)
    if clue.is_host_name and "node" in advice.fields_in(str(clue.cause.fix)):
        fix += f"\n{clue.node} is the host name in the log. If the Node's name differs, use that."
    return fix


def _summary(group: Sequence[Conclusion], as_json_command: str) -> Conclusion:
    leads = [each.lead for each in group if each.lead]
    clues = [lead.clue for lead in leads]
    names = sorted(
        (clue.node or clue.address) + f" (now {clue.new_name})" * bool(clue.new_name)
        for clue in clues
    )
    listed = ", ".join(names[:_MOST_NAMES_LISTED])
    if unlisted := len(names[_MOST_NAMES_LISTED:]):
        listed += f" and {unlisted} more (--json lists them all)"
    count = sum(each.times for each in group)
    message = f"{len(group)} nodes, for one cause: {listed}. {_describe(leads[0], count)}"
    evidence = [each.evidence[0] for each in group[:_MOST_SEPARATE_NODES]]
    fix = ""
    if stale := stale_secrets(group):
        fix = advice.fill(causes.DROP_MANY_SECRETS, repair=_repair_all(stale, as_json_command))
    elif group[0].finding.fix:
        fix = _fix_for_each(clues)
    finding = Finding(group[0].finding.code, group[0].finding.severity, message, fix)
    return Conclusion(finding, None, count, evidence, lets_many_in=bool(stale))


def _repair_all(nodes: Sequence[str], as_json_command: str) -> str:
    if len(nodes) <= _MOST_NAMES_IN_COMMAND:
        return f"nodepw-agent cluster repair {' '.join(nodes)} --yes"
    return f"{as_json_command} | nodepw-agent cluster repair --inventory - --yes"


def _fix_for_each(clues: Sequence[Clue]) -> str:
    cause, distros = clues[0].cause, {clue.distro for clue in clues}
    fix = _fix(Clue(cause, "", distro=distros.pop() if len(distros) == 1 else ""), None)
    fields = advice.fields_in(str(cause.fix))
    if fields & {"old", "new"}:
        return f"For each node, OLD is its name in the list, and NEW is the one it uses now:\n{fix}"
    if "node" not in fields:
        return fix
    # Without names, audit cannot see that a node is refused.
    nodes = sorted(clue.node for clue in clues if is_valid(clue.node))
    named = nodes[:_MOST_NAMES_IN_COMMAND]
    which = "them all" if named == nodes else f"the first {len(named)}"
    audit = f"To see {which} at once: nodepw-agent cluster audit {' '.join(named)}\n"
    return f"{audit if named else ''}For each node, with its name as NODE:\n{fix}"


def _evidence(tally: Tally, source_names: Sequence[str]) -> str:
    source, line, stamp = tally.latest
    if not line:  # From the node's files.
        return tally.clue.evidence
    place = ", ".join(filter(None, [source_names[source], f"line {line}", when(stamp)]))
    return f"{place}: {tally.clue.evidence}"
