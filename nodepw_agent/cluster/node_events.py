"""The Events in which `cluster repair --watch` says what it did for a Node, or why it did not."""

import hashlib
import uuid
from datetime import datetime, timezone

from nodepw_agent.cluster.api import ApiClient, Document, KubectlFailed
from nodepw_agent.cluster.nodes import ClusterNode
from nodepw_agent.supervisor.report_format import time_text

DELETED = "NodePasswordSecretDeleted"
HELD_BACK = "NodePasswordRepairHeldBack"
_PATH = "/api/v1/namespaces/default/events"


def post_event(
    kubectl: ApiClient, name: str, node: ClusterNode | None, reason: str, message: str
) -> None:
    kubectl.request("POST", _PATH, _event(name, node, reason, message))


def has_deletion_event(kubectl: ApiClient, node: ClusterNode) -> bool:
    """Whether a watcher has acted in this outage, such as this one before it was restarted.

    The Event is named after the outage, so a dry run finds it without the right to read Events.
    """
    try:
        kubectl.request("POST", f"{_PATH}?dryRun=All", _event(node.name, node, DELETED, ""))
    except KubectlFailed as failure:
        if failure.retry_after:
            raise
        return failure.reason == "AlreadyExists"
    return False


def _event(name: str, node: ClusterNode | None, reason: str, message: str) -> Document:
    occasion = f"{node.uid} {node.since}" if node and reason == DELETED else str(uuid.uuid4())
    suffix = hashlib.sha256(occasion.encode()).hexdigest()[:16]
    now = time_text(datetime.now(timezone.utc))
    return {
        "metadata": {"name": f"{name[:200].rstrip('.-')}.{suffix}"},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Node",
            "name": name,
            "uid": node.uid if node else "",
        },
        "type": "Normal" if reason == DELETED else "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "nodepw-agent"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
