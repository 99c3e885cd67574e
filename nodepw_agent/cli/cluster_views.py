"""What `cluster audit` prints, as text and as JSON."""

from collections.abc import Iterator

from nodepw_agent.cli.cluster_status import SURVIVES, YES_NO, optional_time, report_fields
from nodepw_agent.cli.output import Report
from nodepw_agent.cluster.audit import Audit, NameFacts
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.findings import exit_status, on_cluster
from nodepw_agent.server.report_format import NodeReport
from nodepw_agent.wording import ago, count, some_of, when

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
        f"{ago(report.reported)}: hooked {YES_NO[report.hooked]}, "
        f"accepted {YES_NO[report.accepted]}, reboot {SURVIVES[report.survives_reboot]}, "
        f"re-image {SURVIVES[report.survives_reimage]}"
    )


def _name_fields(facts: NameFacts, read_events: bool) -> dict[str, object]:
    node = facts.node
    return {
        "name": facts.name,
        "node": node and {"ready": node.ready, "since": optional_time(node.since)},
        "secrets": [{"name": str(each.name), "created": each.created} for each in facts.secrets],
        "events": sum(failure.events for failure in facts.failures) if read_events else None,
        "report": report_fields(node.report) if node and node.report else None,
    }
