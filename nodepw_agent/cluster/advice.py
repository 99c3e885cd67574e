"""Findings and next steps that `audit`, `status` and `repair` share."""

from typing import TYPE_CHECKING

from nodepw_agent import moved_names
from nodepw_agent.cluster.kubectl import Kubectl, KubectlFailed
from nodepw_agent.cluster.nodes import ClusterNode
from nodepw_agent.cluster.password_secrets import blocking_webhook
from nodepw_agent.findings import Finding, error
from nodepw_agent.supervisor.advice import MEND_POLICY, MEND_WEBHOOK
from nodepw_agent.supervisor.server_errors import CORRUPT_HASH, MISMATCH

# The server's errors that a new Secret ends.
STALE_SECRET_CODES = (MISMATCH.code, CORRUPT_HASH.code)


def repair_command(kubectl: Kubectl, *arguments: str) -> str:
    return kubectl.command("nodepw-agent", "cluster", "repair", *arguments, "--yes")


def audit_command(kubectl: Kubectl, *nodes: str) -> str:
    return kubectl.command("nodepw-agent", "cluster", "audit", *nodes)


def use_own_hash(kubectl: Kubectl, node: ClusterNode) -> str:
    """How to make the Secret fit the password that the node has."""
    name = node.name
    if node.is_windows:
        return (
            "nodepw-agent cannot get a hash on Windows. Delete the Secret, then restart the "
            f"agent there at once: {repair_command(kubectl, name, '--force')}"
        )
    by_hand = "`nodepw-agent hash` on the node, and give what it prints as HASH: " + (
        repair_command(kubectl, name, "--hash", "HASH").replace(" HASH ", " 'HASH' ")
    )
    if not node.ready:
        return f"Run {by_hand}"
    from_node = repair_command(kubectl, name, "--from-node")
    return f"Put the node's own hash in its Secret: {from_node}\nWithout the chart, run {by_hand}"


def cannot_create(failure: KubectlFailed, kubectl: Kubectl | None = None) -> Finding:
    if webhook := blocking_webhook(failure.said):
        return error(
            "webhook-blocks-secret",
            f"The webhook {webhook} keeps node password Secrets from being created: "
            f"{failure.said}.",
            kubectl.aimed(MEND_WEBHOOK) if kubectl else MEND_WEBHOOK,
        )
    return error(
        "secret-create-refused",
        f"A node password Secret cannot be created: {failure.said}.",
        MEND_POLICY,
    )


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
