"""`cluster status`: what the nodes last reported about themselves. It reads only Nodes."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from enum import Enum
from typing import NamedTuple

from nodepw_agent.cluster import advice
from nodepw_agent.cluster.causes import secret_is_at_fault
from nodepw_agent.cluster.hash_pod import CHART_LABEL
from nodepw_agent.cluster.known_names import KnownNames
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.nodes import ClusterNode, read_named_nodes, read_nodes
from nodepw_agent.cluster.wording import MOST_NAMED, some_of
from nodepw_agent.findings import Finding, error, info, warning
from nodepw_agent.supervisor.report_format import SILENT_AFTER

_ASK_THE_NODE = "On such a node, see why and what to do: nodepw-agent status"


class State(Enum):
    """Worst first."""

    REJECTED = "rejected"
    LOST_ON_REBOOT = "lost-on-reboot"
    SILENT = "silent"
    NOT_HOOKED = "not-hooked"
    LOST_ON_REIMAGE = "lost-on-reimage"
    UNKNOWN = "unknown"
    FINE = "fine"
    WINDOWS = "windows"  # It can never report, so its silence is no fault.


class Row(NamedTuple):
    node: ClusterNode
    state: State


def fleet_status(kubectl: Kubectl, names: Sequence[str]) -> tuple[list[Row], list[Finding]]:
    nodes = read_named_nodes(kubectl, names) if names else read_nodes(kubectl)
    now, rank = datetime.now(timezone.utc), {state: place for place, state in enumerate(State)}
    rows = [Row(node, _state(node, now)) for node in nodes.values()]
    rows.sort(key=lambda row: (rank[row.state], row.node.name))
    known = KnownNames(kubectl, with_secrets=False)
    unknown = [known.unknown(name) for name in names if name not in nodes]
    return rows, [*unknown, *_findings(kubectl, rows)]


def _state(node: ClusterNode, now: datetime) -> State:
    """A reported fault counts however old the report is. Anything else needs a fresh report."""
    if not (report := node.report):
        return State.WINDOWS if node.is_windows else State.SILENT
    if report.accepted is False:
        return State.REJECTED
    if report.survives_reboot is False:
        return State.LOST_ON_REBOOT
    if report.is_silent(now):
        return State.SILENT
    if report.hooked is False:
        return State.NOT_HOOKED
    if report.survives_reimage is False:
        return State.LOST_ON_REIMAGE
    answers = (report.hooked, report.accepted, report.survives_reboot, report.survives_reimage)
    return State.UNKNOWN if None in answers else State.FINE


def _findings(kubectl: Kubectl, rows: Sequence[Row]) -> Iterator[Finding]:
    def names_in(state: State) -> list[str]:
        return [row.node.name for row in rows if row.state is state]

    if rejected := [row.node for row in rows if row.state is State.REJECTED]:
        yield error(
            "node-rejected",
            "These nodes report that the server refuses them, so their agents could not start "
            f"again: {some_of([node.name for node in rejected])}.",
            _mend_rejected(kubectl, rejected[:MOST_NAMED]),
        )
    if names := names_in(State.LOST_ON_REBOOT):
        message = f"A reboot would lose the identity, or the hook, of: {some_of(names)}."
        yield warning("node-lost-on-reboot", message, f"Do not reboot them yet. {_ASK_THE_NODE}")
    if names := names_in(State.SILENT):
        hours = SILENT_AFTER.total_seconds() / 3600
        yield warning(
            "node-silent",
            f"These nodes have made no readable report in the last {hours:g} hours: "
            f"{some_of(names)}.",
            "After the chart is installed, wait five minutes, and see that its pods are running: "
            f"{kubectl.command('kubectl', 'get', 'pods', '-A', '-l', CHART_LABEL)}\n"
            "Without the chart, turn reports on, on each node: nodepw-agent install --report\n"
            "If they are on, see on the node why they fail: nodepw-agent report\n"
            f"For a Node that is not Ready: {advice.audit_command(kubectl, 'NODE')}",
        )
    if names := names_in(State.NOT_HOOKED):
        message = f"Nothing restores a lost password on these nodes: {some_of(names)}."
        yield info("node-not-hooked", message, "On each, run: nodepw-agent install")
    if names := names_in(State.LOST_ON_REIMAGE):
        message = f"A re-image would lose the identity of: {some_of(names)}."
        fix = "If you re-image nodes, set keep-in-firmware (keepInFirmware in the chart)."
        yield info("node-lost-on-reimage", message, fix)


def _mend_rejected(kubectl: Kubectl, nodes: Sequence[ClusterNode]) -> str:
    mendable = [node.name for node in nodes if node.ready and secret_is_at_fault(node)]
    others = [node.name for node in nodes if node.name not in mendable]
    steps = []
    if mendable:
        command = advice.repair_command(kubectl, *mendable, "--from-node")
        steps.append(f"Put each node's own hash in its Secret: {command}")
    if others:
        steps.append(f"See what to do: {advice.audit_command(kubectl, *others)}")
    return "\n".join(steps)
