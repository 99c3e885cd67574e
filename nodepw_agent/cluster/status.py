"""`cluster status`: what the nodes last reported about themselves. It reads only Nodes."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from enum import Enum
from typing import NamedTuple, TypeVar

from nodepw_agent.causes import STALE_SECRET_CODES, lines, remedy
from nodepw_agent.cluster import advice
from nodepw_agent.cluster.advice import KnownNames
from nodepw_agent.cluster.from_node import CHART_LABEL
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.model import ClusterNode, read_named_nodes, read_nodes
from nodepw_agent.findings import (
    Finding,
    Fix,
    error,
    info,
    kubectl_command,
    on_cluster,
    on_node,
    warning,
)
from nodepw_agent.server.report_format import SILENT_AFTER, Disruption, NodeReport
from nodepw_agent.wording import MOST_NAMED, some_of

_ASK_THE_NODE = ("On such a node, see why and what to do: ", on_node("status"))
_TURN_FIRMWARE_ON = (
    "If you re-image them, set keepInFirmware in the chart, or run on each: ",
    on_node("install", "--keep-in-firmware"),
)
_WITHOUT_FIRMWARE = (
    "They have no firmware that would keep it. If you re-image them, turn on the chart's "
    "autoRepair, or provision a seed for each node: nodepw-agent seed --help"
)

Label = TypeVar("Label")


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


class NodeRow(NamedTuple):
    node: ClusterNode
    state: State


def fleet_status(
    kubectl: Kubectl, names: Sequence[str], selector: str = "", required: Disruption | None = None
) -> tuple[list[NodeRow], list[Finding]]:
    nodes = read_named_nodes(kubectl, names) if names else read_nodes(kubectl, selector)
    now, rank = datetime.now(timezone.utc), {state: place for place, state in enumerate(State)}
    rows = [NodeRow(node, _state(node, now)) for node in nodes.values()]
    rows.sort(key=lambda row: (rank[row.state], row.node.name))
    known = KnownNames(kubectl, with_secrets=False)
    findings = [known.unknown(name) for name in names if name not in nodes]
    if not rows and not names and (selector or required):  # Or a typo would pass the gate.
        message = f"No Node has the labels {selector}." if selector else "There are no Nodes."
        labels = kubectl_command("get", "nodes", "--show-labels")
        findings.append(warning("name-unknown", message, ("See the Nodes: ", labels)))
    findings += _findings(rows)
    if required:
        findings += _gate(rows, required)
    return rows, findings


def shortfall(row: NodeRow, required: Disruption) -> str:
    """Why the node does not pass the gate; empty if it does. What is not known does not pass."""
    if row.state is State.WINDOWS:
        return ""
    if not (report := row.node.report) or row.state is State.SILENT:
        return "no recent report"
    if row.node.is_down:  # Its last reboot may have locked it out since that report.
        return "down"
    answers = {
        "accepted": _is_accepted(report),
        "hooked": report.hooked,
        "safe to reboot": report.survives_reboot,
        "safe to re-image": required is Disruption.REBOOT or report.survives_reimage,
    }
    lacking = [f"not {what}" for what, answer in answers.items() if answer is False]
    lacking += [f"not known to be {what}" for what, answer in answers.items() if answer is None]
    return lacking[0] if lacking else ""


def _gate(rows: Sequence[NodeRow], required: Disruption) -> Iterator[Finding]:
    etcd = [row.node.name for row in rows if row.node.is_etcd]
    if etcd and required is Disruption.REIMAGE:
        yield info(
            "etcd-member",
            f"A re-image wipes etcd's data, whatever becomes of the password, on: {some_of(etcd)}.",
            (
                "Re-image them one at a time. Once one is down, this prints how it rejoins: ",
                on_cluster("audit", etcd[0] if len(etcd) == 1 else "NODE"),
            ),
        )
    if failing := _grouped((shortfall(row, required), row) for row in rows):
        reasons = "; ".join(f"{some_of(names)} ({why})" for why, names in failing.items())
        message = f"These nodes do not meet --require {required.value}: {reasons}."
        report = ("Once it is mended, report at once: ", on_node("report", "--check"))
        yield error("requirement-not-met", message, lines(_ASK_THE_NODE, report))


def _grouped(labelled: Iterable[tuple[Label, NodeRow]]) -> dict[Label, list[str]]:
    """The nodes' names by label. Those with an empty label are left out."""
    groups: dict[Label, list[str]] = {}
    for label, row in labelled:
        if label:
            groups.setdefault(label, []).append(row.node.name)
    return groups


def _is_accepted(report: NodeReport) -> bool | None:
    # A plain kubelet has only its certificate, which the API server took for this very report.
    return report.has_password is False or report.accepted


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
    answers = (report.hooked, _is_accepted(report), report.survives_reboot, report.survives_reimage)
    return State.UNKNOWN if None in answers else State.FINE


def _findings(rows: Sequence[NodeRow]) -> Iterator[Finding]:
    def names_in(state: State) -> list[str]:
        return [row.node.name for row in rows if row.state is state]

    if rejected := [row.node for row in rows if row.state is State.REJECTED]:
        yield error(
            "node-rejected",
            "These nodes report that the server refuses them, so their agents could not start "
            f"again: {some_of([node.name for node in rejected])}.",
            _mend_rejected(rejected[:MOST_NAMED]),
        )
    if names := names_in(State.LOST_ON_REBOOT):
        message = f"A reboot would lose the identity, or the hook, of: {some_of(names)}."
        yield warning("node-lost-on-reboot", message, ("Do not reboot them yet. ", _ASK_THE_NODE))
    if silent := [row.node for row in rows if row.state is State.SILENT]:
        hours = SILENT_AFTER.total_seconds() / 3600
        yield warning(
            "node-silent",
            f"These nodes have made no readable report in the last {hours:g} hours: "
            f"{some_of([node.name for node in silent])}.",
            lines(*_mend_silent(silent)),
        )
    unhooked = (row for row in rows if row.state is State.NOT_HOOKED)
    for fix, names in _grouped((_mend_unhooked(row.node.report), row) for row in unhooked).items():
        message = f"Nothing restores a lost password on these nodes: {some_of(names)}."
        yield info("node-not-hooked", message, fix)
    exposed = (row for row in rows if row.state is State.LOST_ON_REIMAGE)
    for fix, names in _grouped((_protect(row.node.report), row) for row in exposed).items():
        message = f"A re-image would lose the identity of: {some_of(names)}."
        yield info("node-lost-on-reimage", message, fix)


def _mend_silent(nodes: Sequence[ClusterNode]) -> Iterator[Fix]:
    if any(node.ready and not node.report for node in nodes):
        pods = kubectl_command("get", "pods", "-A", "-l", CHART_LABEL)
        yield "After the chart is installed, wait five minutes, and see that its pods run: ", pods
        yield (
            "Without the chart, turn reports on with `render --report`, or on each node: ",
            on_node("install", "--report"),
        )
    if any(node.ready for node in nodes):
        yield "If reports are on, see on the node why they fail: ", on_node("report")
    if down := [node.name for node in nodes if not node.ready][:MOST_NAMED]:
        yield "A Node that is not Ready may be locked out: ", on_cluster("audit", *down)


def _mend_unhooked(report: NodeReport | None) -> Fix:
    if report and "cannot-hook" in report.findings:
        return "The hook cannot be installed there as usual. ", _ASK_THE_NODE
    return "On each, run: ", on_node("install")


def _protect(report: NodeReport | None) -> Fix:
    """What would keep this node through a re-image. Where the report cannot tell, the node can."""
    if not report or report.has_firmware is None or "seed-not-in-use" in report.findings:
        return _ASK_THE_NODE
    if not report.has_firmware:
        return _WITHOUT_FIRMWARE
    return _ASK_THE_NODE if report.reimage_requested else _TURN_FIRMWARE_ON


def _mend_rejected(nodes: Sequence[ClusterNode]) -> Fix:
    """One node's remedy. For several, `audit` has each one's."""
    refusals = [(node, cause) for node in nodes if (cause := advice.reported_refusal(node))]
    if len(refusals) == 1:
        node, cause = refusals[0]
        return remedy(cause, advice.known_node(node))
    ready = [
        node.name for node, cause in refusals if node.ready and cause.code in STALE_SECRET_CODES
    ]
    others = [node.name for node in nodes if node.name not in ready]
    from_node = on_cluster("repair", *ready, "--from-node", "--yes")
    return lines(
        ("Put each node's own hash in its Secret: ", from_node) if ready else "",
        ("See what to do: ", on_cluster("audit", *others)) if others else "",
    )
