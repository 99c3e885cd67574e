"""Reporting this node's status, and the server's last verdict, on its own Node object."""

import random
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from nodepw_agent import __version__
from nodepw_agent.agent.settings import read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.findings import Finding, Problem, info, on_node
from nodepw_agent.host.root import Root
from nodepw_agent.node.status import Status, assess
from nodepw_agent.node.verdict import LastVerdict
from nodepw_agent.server.check import check
from nodepw_agent.server.own_node import OwnNode
from nodepw_agent.server.report_format import (
    CONDITIONS,
    NodeReport,
    annotation_text,
    conditions,
    parse_report,
)
from nodepw_agent.server.unattended import agent_is_started
from nodepw_agent.stores.registry import firmware_stores
from nodepw_agent.wording import time_text

# The timer runs about every ten minutes, so this comes to once an hour.
_RENEW_AFTER = timedelta(minutes=55)
_HOURS_BETWEEN_CHECKS = (4, 8)
# A node that has had no answer for this long no longer claims to be accepted.
_ACCEPTANCE_LASTS = timedelta(hours=24)


class Reported(NamedTuple):
    node_name: str
    report: NodeReport
    written: bool
    findings: list[Finding]


def send_report(root: Root, unit: str | None, check_now: bool = False) -> Reported:
    """Writes only if something is new, or the report on the Node is an hour old."""
    # The Node is read first: asking the supervisor would give a deleted Node a Secret again.
    node = OwnNode(root, read_agent(root, unit_name(root, unit)))
    now = datetime.now(timezone.utc).replace(microsecond=0)
    findings: list[Finding] = []
    try:
        status = assess(root, unit)
    except Problem as problem:
        findings.append(problem.finding)
        report = NodeReport(now, findings=(problem.finding.code,), version=__version__)
    else:
        _refuse_if_clone(status, node.name)
        has_password = status.node.agent.profile.has_password
        if has_password and (check_now or _is_due(status.verdict, now)):
            findings += _ask_supervisor(root, unit, node.name)
            status = assess(root, unit)
        report = _describe(root, status, now)
    if is_new := _is_new(node, report):
        node.write(annotation_text(report), _timed_conditions(node, report))
    return Reported(node.name, report, is_new, findings)


def withdraw_report(root: Root, unit: str | None) -> bool:
    """Take the report off the Node, which would else count as silent. False if there was none."""
    node = OwnNode(root, read_agent(root, unit_name(root, unit)))
    if node.annotation is None and not node.conditions:
        return False
    node.write(None, [{"type": kind, "$patch": "delete"} for kind in CONDITIONS])
    return True


def _ask_supervisor(root: Root, unit: str | None, node_name: str) -> tuple[Finding, ...]:
    """An agent is stopped so that its Secret can be deleted. Asking would make that again."""
    if agent_is_started(root, unit):
        return check(root, unit, heal=False, only_as=node_name).findings
    message = f"The server was not asked, as {unit_name(root, unit)} is not running."
    return (info("agent-stopped", message, ""),)


def _refuse_if_clone(status: Status, node_name: str) -> None:
    if status.node.plan.record and node_name in status.node.plan.record.disowned:
        raise Problem(
            "foreign-identity",
            f"The kubelet's certificate for {node_name} came with another machine's disk, so "
            "nothing is reported under that name.",
            ("See what to do: ", on_node("status")),
        )


def _is_due(verdict: LastVerdict | None, now: datetime) -> bool:
    """A refused node asks at every run, so that a repair shows soon."""
    if verdict is None or not verdict.accepted:
        return True
    # Seeded, so that every run draws the same pause for this node and verdict.
    draw = random.Random(f"{verdict.node_name} {verdict.time_text}")
    return abs(now - verdict.time) >= timedelta(hours=draw.uniform(*_HOURS_BETWEEN_CHECKS))


def _describe(root: Root, status: Status, now: datetime) -> NodeReport:
    verdict = status.verdict
    if verdict and verdict.accepted and abs(now - verdict.time) > _ACCEPTANCE_LASTS:
        verdict = None
    worst_first = sorted(status.findings, key=lambda each: each.severity == "info")
    codes = tuple(dict.fromkeys(each.code for each in worst_first))
    return NodeReport(
        now,
        hooked=status.installed,
        accepted=verdict.accepted if verdict else None,
        survives_reboot=status.outlook.survives.reboot,
        survives_reimage=status.outlook.survives.reimage,
        checked=verdict.time if verdict else None,
        refusal=verdict.refusal.code if verdict and verdict.refusal else "",
        findings=codes,
        version=__version__,
        reimage_requested=_asks_to_survive_reimage(root, status),
        has_firmware=any(not store.why_volatile() for store in firmware_stores(root)),
        has_password=status.node.agent.profile.has_password,
    )


def _asks_to_survive_reimage(root: Root, status: Status) -> bool:
    """A TPM that the machine merely has is no request."""
    setup = status.node.setup
    return (
        setup.settings.keep_in_firmware
        or any(store.in_firmware for store in setup.stores)
        or setup.seed.kind(root) in ("provisioned", "tpm")
    )


def _is_new(node: OwnNode, report: NodeReport) -> bool:
    old = parse_report(node.annotation)
    if old is None or abs(report.reported - old.reported) >= _RENEW_AFTER:
        return True
    # The same verdict at a later time is no news: it goes out with the hourly renewal.
    at_old_times = report._replace(reported=old.reported, checked=old.checked)
    return annotation_text(at_old_times) != node.annotation or not all(
        each._asdict().items() <= node.conditions.get(each.type, {}).items()
        for each in conditions(report)
    )


def _timed_conditions(node: OwnNode, report: NodeReport) -> list[dict[str, str]]:
    now, timed = time_text(report.reported), []
    for condition in conditions(report):
        old = node.conditions.get(condition.type, {})
        since = old.get("lastTransitionTime") if old.get("status") == condition.status else None
        times = {"lastHeartbeatTime": now, "lastTransitionTime": since or now}
        timed.append({**condition._asdict(), **times})
    return timed
