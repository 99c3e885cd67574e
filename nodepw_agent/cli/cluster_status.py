"""`cluster status`, and what it prints as text and as JSON."""

import os
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from nodepw_agent.cli.options import (
    ContextOption,
    JsonOption,
    KubeconfigOption,
    NodesArgument,
    SelectorOption,
    examples,
    finish,
)
from nodepw_agent.cli.output import Report
from nodepw_agent.findings import Aim, Finding, exit_status, usage
from nodepw_agent.server.report_format import Disruption, NodeReport
from nodepw_agent.wording import ago, count, time_text

if TYPE_CHECKING:
    from nodepw_agent.cluster.kubectl import Kubectl
    from nodepw_agent.cluster.status import NodeRow

EXAMPLES = examples(
    "nodepw-agent cluster status",
    "nodepw-agent cluster status worker-1 --json",
    "nodepw-agent cluster status --require reboot -l pool=edge",
)
_HEADINGS = (
    *("NODE", "STATE", "READY", "HOOKED", "ACCEPTED"),
    *("REBOOT", "RE-IMAGE", "REPORTED", "VERSION"),
)
YES_NO = {True: "yes", False: "no", None: "?"}
SURVIVES = {True: "survives", False: "lost", None: "?"}


def status(
    nodes: NodesArgument = None,
    require: Annotated[
        Disruption | None,
        typer.Option(
            help="Exit 1 unless every node but a Windows one is hooked, is accepted, and would "
            "survive this."
        ),
    ] = None,
    selector: SelectorOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what each node last reported about itself, worst first.

    Exits 1 when a node is rejected, is silent, or would be lost by a reboot. Nodes report once the
    chart is installed, or after `install --report`.
    """

    def command() -> Report:
        from nodepw_agent.cli.cluster_arguments import label_selector, node_names, open_cluster
        from nodepw_agent.cluster.status import fleet_status

        names = node_names(nodes or (), or_secrets=True)
        labels = label_selector(selector)
        if names and labels:
            raise usage("NODE and --selector do not go together.", "Give one of them.")
        with open_cluster(context, kubeconfig) as kubectl:
            return status_report(kubectl, *fleet_status(kubectl, names, labels, require), require)

    finish(command, as_json, {"nodes": []}, aim_at_cluster(kubeconfig, context))


def aim_at_cluster(kubeconfig: str | None, context: str | None) -> Aim:
    return Aim(kubeconfig=kubeconfig and os.path.expanduser(kubeconfig), context=context)


def status_report(
    kubectl: "Kubectl",
    rows: Sequence["NodeRow"],
    findings: Sequence[Finding],
    required: Disruption | None = None,
) -> Report:
    from nodepw_agent.cluster.status import shortfall

    tally = Counter(row.state.value for row in rows)
    states = "".join(f", {number} {state}" for state, number in tally.items())
    lines = _columns([_HEADINGS, *map(_cells, rows)]) if rows else []
    lines.append(f"{kubectl}: {count(len(rows), 'Node')}{states}.")
    nodes = [
        {"name": node.name, "state": state.value, "ready": node.ready, **report_fields(node.report)}
        for node, state in rows
    ]
    if required:
        for entry, row in zip(nodes, rows, strict=True):
            entry["meets_requirement"] = not shortfall(row, required)
    fields = {"context": kubectl.context, "nodes": nodes}
    return Report(
        "\n".join(lines), fields, findings, exit_status(findings), findings_on_stdout=True
    )


def report_fields(report: NodeReport | None) -> dict[str, object]:
    return {
        "reported": report and time_text(report.reported),
        "hooked": report and report.hooked,
        "accepted": report and report.accepted,
        "checked": report and optional_time(report.checked),
        "survives": {
            "reboot": report and report.survives_reboot,
            "reimage": report and report.survives_reimage,
        },
        "version": (report and report.version) or None,
        "codes": report.findings if report else [],
    }


def optional_time(moment: datetime | None) -> str | None:
    return time_text(moment) if moment else None


def _cells(row: "NodeRow") -> Sequence[str]:
    known = (row.node.name, row.state.value, YES_NO[row.node.ready])
    if not (report := row.node.report):
        return (*known, "?", "?", "?", "?", "never", "?")
    return (
        *known,
        YES_NO[report.hooked],
        YES_NO[report.accepted],
        SURVIVES[report.survives_reboot],
        SURVIVES[report.survives_reimage],
        ago(report.reported),
        report.version or "?",
    )


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
