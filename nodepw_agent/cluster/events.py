"""The events in which servers report on a password that they checked after admitting the node."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from nodepw_agent.agent.names import is_valid
from nodepw_agent.cluster import advice, listing
from nodepw_agent.cluster.api import Document, one_line
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.nodes import ClusterNode
from nodepw_agent.cluster.wording import parse_time, when
from nodepw_agent.findings import Finding
from nodepw_agent.supervisor.server_errors import TRANSIENT, ServerError, error_in

_FAILED = "NodePasswordValidationFailed"
_COMPLETE = "NodePasswordValidationComplete"
_COULD_NOT_CREATE = ("webhook-blocks-secret", "secret-create-refused")


class FailedValidation(NamedTuple):
    """All of one node's events that have the same cause."""

    node: str
    error: ServerError
    said: str
    last_seen: datetime
    events: int
    succeeded_since: bool


def read_failures(kubectl: Kubectl) -> list[FailedValidation]:
    """Oldest first."""
    succeeded = {node: moment for moment, node, _ in _events(kubectl, _COMPLETE)}
    failures: dict[tuple[str, str], FailedValidation] = {}
    for moment, node, event in _events(kubectl, _FAILED):
        message = event.get("message", "")
        error = error_in(message) or TRANSIENT
        earlier = failures.get((node, error.code))
        repeats = (event.get("series") or {}).get("count") or event.get("count") or 1
        failures[node, error.code] = FailedValidation(
            node,
            error,
            one_line(message.partition("failed: ")[2]) or "no cause is given",
            moment,
            repeats + (earlier.events if earlier else 0),
            # Within the same second, the success is the later one: it ends the retries.
            node in succeeded and succeeded[node] >= moment,
        )
    return list(failures.values())


def judge(
    kubectl: Kubectl,
    failure: FailedValidation,
    secret_created: datetime | None,
    node: ClusterNode | None,
) -> Finding:
    """An event is history, so the finding also says what shows that the failure may be over."""
    finding = failure.error.finding(failure.node)
    message = (
        f"The validation of {failure.node}'s password failed: {failure.said}. "
        f"Events: {failure.events}. The last was at {when(failure.last_seen)}."
    )
    report = node.report if node else None
    accepted_at = report.checked if report and report.accepted else None
    if finding.severity == "info":
        return finding._replace(message=f"{message} {finding.message}", fix="")
    if failure.succeeded_since:
        return Finding(finding.code, "info", f"{message} A later validation succeeded.", "")
    if accepted_at and accepted_at > failure.last_seen:
        over = f"The event is stale: the node reports that it was accepted at {when(accepted_at)}."
        return Finding(finding.code, "info", f"{message} {over}", "")
    is_newer = secret_created and secret_created > failure.last_seen
    if is_newer and finding.code in _COULD_NOT_CREATE:
        over = "The event is stale: the Secret has been made since."
        return Finding(finding.code, "info", f"{message} {over}", "")
    # For the rest it proves no repair: a starting server re-creates Secrets with the same hash.
    doubt = (
        "its Secret is newer than that" if is_newer else "no event follows when a node heals itself"
    )
    fix = kubectl.aimed(str(finding.fix))
    if node and node.ready and finding.code in advice.STALE_SECRET_CODES:
        from_node = advice.repair_command(kubectl, node.name, "--from-node")
        fix += f"\nWith no shell on the node: {from_node}"
    return finding._replace(
        message=f"{message} The event may be stale: {doubt}. "
        "On the node, `nodepw-agent check` says whether this is over.",
        fix=fix,
    )


def _events(kubectl: Kubectl, reason: str) -> Iterator[tuple[datetime, str, Document]]:
    """In time order, each with its node. Anyone who may create events chooses that name."""
    selector = f"involvedObject.kind=Node,reason={reason}"
    for event in sorted(listing.list_objects(kubectl, "/api/v1/events", selector), key=_last_seen):
        if is_valid(node := event["involvedObject"].get("name", "")):
            yield _last_seen(event), node, event


def _last_seen(event: Document) -> datetime:
    return parse_time(
        (event.get("series") or {}).get("lastObservedTime")
        or event.get("lastTimestamp")
        or event.get("eventTime")
        or event["metadata"]["creationTimestamp"]
    )
