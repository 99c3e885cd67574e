"""What `cluster status` and `cluster audit` print, as text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

from nodepw_agent.cli.output import Report
from nodepw_agent.cluster.audit import Audit, NameFacts
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.status import NodeRow, shortfall
from nodepw_agent.findings import Finding, exit_status, on_cluster
from nodepw_agent.server.report_format import Disruption, NodeReport
from nodepw_agent.wording import ago, count, some_of, time_text, when

# `cluster status`

_HEADINGS = (
    *("NODE", "STATE", "READY", "HOOKED", "ACCEPTED"),
    *("REBOOT", "RE-IMAGE", "REPORTED", "VERSION"),
)
_YES_NO = {True: "yes", False: "no", None: "?"}
_SURVIVES = {True: "survives", False: "lost", None: "?"}


def status_report(
    kubectl: Kubectl,
    rows: Sequence[NodeRow],
    findings: Sequence[Finding],
    required: Disruption | None = None,
) -> Report:
    tally = Counter(row.state.value for row in rows)
    states = "".join(f", {number} {state}" for state, number in tally.items())
    lines = _columns([_HEADINGS, *map(_cells, rows)]) if rows else []
    lines.append(f"{kubectl}: {count(len(rows), 'Node')}{states}.")
    nodes = [
        {
            "name": node.name,
            "state": state.value,
            "ready": node.ready,
            **_report_fields(node.report),
        }
        for node, state in rows
    ]
    if required:
        for entry, row in zip(nodes, rows, strict=True):
            entry["meets_requirement"] = not shortfall(row, required)
    fields = {"context": kubectl.context, "nodes": nodes}
    return Report(
        "\n".join(lines), fields, findings, exit_status(findings), findings_on_stdout=True
    )


def _report_fields(report: NodeReport | None) -> dict[str, object]:
    return {
        "reported": report and time_text(report.reported),
        "hooked": report and report.hooked,
        "accepted": report and report.accepted,
        "checked": report and _optional_time(report.checked),
        "survives": {
            "reboot": report and report.survives_reboot,
            "reimage": report and report.survives_reimage,
        },
        "version": (report and report.version) or None,
        "codes": report.findings if report else [],
    }


def _optional_time(moment: datetime | None) -> str | None:
    return time_text(moment) if moment else None


def _cells(row: NodeRow) -> Sequence[str]:
    known = (row.node.name, row.state.value, _YES_NO[row.node.ready])
    if not (report := row.node.report):
        return (*known, "?", "?", "?", "?", "never", "?")
    return (
        *known,
        _YES_NO[report.hooked],
        _YES_NO[report.accepted],
        _SURVIVES[report.survives_reboot],
        _SURVIVES[report.survives_reimage],
        ago(report.reported),
        report.version or "?",
    )


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


# `cluster audit`

_CREATION = {
    True: "A dry run shows that no webhook or policy blocks a new Secret.",
    False: "A dry run shows that a new Secret cannot be created.",
    None: "Webhooks were not tested.",
}


def audit_report(kubectl: Kubectl, audit: Audit) -> Report:
    lines = _about_names(kubectl, audit) if audit.named else _about_cluster(kubectl, audit)
    fields = {
        "context": kubectl.context,
        "nodes": audit.nodes,
        "secrets": audit.secrets,
        "not_derived": audit.not_derived,
        "not_ready": audit.not_ready,
        "lent": list(audit.lent),
        "can_create": audit.can_create,
        "names": [_name_fields(facts, audit.read_events) for facts in audit.named],
    }
    status = exit_status(audit.findings)
    return Report("\n".join(lines), fields, audit.findings, status, findings_on_stdout=True)


def _about_cluster(kubectl: Kubectl, audit: Audit) -> Iterator[str]:
    counts = f"{count(audit.nodes, 'Node')}, {count(audit.secrets, 'node password Secret')}"
    yield f"{kubectl}: {counts}."
    if not audit.findings:
        yield "No Secret is missing, left over, corrupt or blocked."
    if audit.not_ready:
        yield f"Not Ready: {some_of(audit.not_ready)}."
    if any(finding.code == "secret-may-be-stale" for finding in audit.findings):
        return  # That finding has the next step.
    name = audit.not_ready[0] if len(audit.not_ready) == 1 else "NODE"
    yield (
        "This cannot show whether each node still has its password. For one that is refused, "
        f"run: {kubectl.aim.spell(on_cluster('audit', name))}"
    )


def _about_names(kubectl: Kubectl, audit: Audit) -> Iterator[str]:
    yield f"{kubectl}."
    for facts in audit.named:
        secrets = [f"{s.name}, created {when(s.created_at)}" for s in facts.secrets]
        events = count(sum(failure.events for failure in facts.failures), "failed validation")
        yield f"\n{facts.name}"
        yield f"  Node    {_readiness(facts)}"
        lent = audit.lent.get(facts.name)
        absence = f"set aside: the name was lent at {when(lent)}" if lent else "none"
        yield from (f"  Secret  {secret}" for secret in secrets or [absence])
        yield f"  Events  {events if audit.read_events else 'not read'}"
        yield f"  Report  {_in_words(facts.node.report if facts.node else None)}"
    yield f"\n{_CREATION[audit.can_create]}"


def _readiness(facts: NameFacts) -> str:
    if not facts.node:
        return "none"
    since = f" since {when(facts.node.since)}" if facts.node.since else ""
    return f"{'Ready' if facts.node.ready else 'not Ready'}{since}"


def _in_words(report: NodeReport | None) -> str:
    if not report:
        return "none"
    return (
        f"{ago(report.reported)}: hooked {_YES_NO[report.hooked]}, "
        f"accepted {_YES_NO[report.accepted]}, reboot {_SURVIVES[report.survives_reboot]}, "
        f"re-image {_SURVIVES[report.survives_reimage]}"
    )


def _name_fields(facts: NameFacts, read_events: bool) -> dict[str, object]:
    node = facts.node
    return {
        "name": facts.name,
        "node": node and {"ready": node.ready, "since": _optional_time(node.since)},
        "secrets": [{"name": str(each.name), "created": each.created} for each in facts.secrets],
        "events": sum(failure.events for failure in facts.failures) if read_events else None,
        "report": _report_fields(node.report) if node and node.report else None,
    }
