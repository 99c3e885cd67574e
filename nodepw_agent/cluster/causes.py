"""What one name's Node, Secrets, events and report say is wrong with it."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from nodepw_agent.cluster import advice, events
from nodepw_agent.cluster.events import FailedValidation
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.nodes import ClusterNode
from nodepw_agent.cluster.password_secrets import NAMESPACE, PasswordSecret
from nodepw_agent.cluster.wording import parse_time, when
from nodepw_agent.findings import Finding, Problem, error, info, warning
from nodepw_agent.supervisor.server_errors import ERRORS

_IF_REFUSED = 'If an agent logs "Node password rejected" under this name,'


class NameFacts(NamedTuple):
    name: str
    node: ClusterNode | None
    secrets: Sequence[PasswordSecret]  # Two, if the name has been used with both RKE2 and K3s.
    failures: Sequence[FailedValidation]

    @property
    def is_ready(self) -> bool:
        return bool(self.node and self.node.ready)

    @property
    def secret_created(self) -> datetime | None:
        return max((parse_time(secret.created) for secret in self.secrets), default=None)


def faults(kubectl: Kubectl, facts: NameFacts, can_create: bool | None) -> Iterator[Finding]:
    """What the cluster has evidence for."""
    name = facts.name
    for secret in facts.secrets:
        try:
            secret.hash()
        except Problem as problem:
            yield error(
                "corrupt-hash",
                f"The Secret {secret.name} holds no usable hash, so no password is accepted. "
                f"{problem}",
                advice.use_own_hash(kubectl, facts.node)
                if facts.node and facts.node.ready
                else _delete_secret(kubectl, facts, can_create),
            )
        if not facts.node:
            yield warning(
                "orphan-secret",
                f"The Secret {secret.name}, created {when(parse_time(secret.created))}, has no "
                "Node. A machine that takes this name with another password is refused.",
                "Leave it if that node is joining now. Otherwise:\n"
                + _delete_secret(kubectl, facts, can_create),
            )
    if facts.node and not facts.secrets:
        yield warning(
            "missing-secret",
            f"The Node {name} has no password Secret: whoever has the token can take its name.",
            f"The agent on {name} creates it at its next start or retry. Or do it now:\n"
            + advice.use_own_hash(kubectl, facts.node),
        )
    yield from _reported_refusal(kubectl, facts, can_create)
    for failure in facts.failures:
        yield events.judge(kubectl, failure, facts.secret_created, facts.node)


def likely_cause(kubectl: Kubectl, facts: NameFacts, can_create: bool | None) -> Iterator[Finding]:
    """For a name that the operator asks about. A refused agent leaves no trace in the cluster."""
    name, node = facts.name, facts.node
    if not node or not facts.secrets:
        return
    if node.ready:
        yield info(
            "name-in-use",
            f"The Node {name} is Ready, so a machine is using that name. {_IF_REFUSED} that is "
            "likely a second machine, or this one within a minute of going down.",
            "Rename a second machine. If this one has just gone down, audit again in a minute. "
            "If it is running but has lost its password:\n" + advice.use_own_hash(kubectl, node),
        )
        return
    message = (
        f"The Node {name} is not Ready, and has a Secret. {_IF_REFUSED} the likely cause is that "
        "the machine has lost its password, as a reboot or a re-image can do. The cluster cannot "
        "confirm this: only the agent's and the servers' logs show a refusal."
    )
    if node.kubelet_in_touch:
        message += " Its kubelet still seems to be in touch, which points to another cause."
    if node.report and node.report.survives_reboot is False:
        message += " Its last report said that a reboot would lose its identity."
    elif node.report and node.report.survives_reboot:
        message += " Its last report said that it would survive a reboot."
    fix = _delete_secret(kubectl, facts, can_create)
    if can_create is not False and (node.is_server or node.kubelet_in_touch):
        replace = advice.use_own_hash(kubectl, node)
        fix = f"If it is running and is refused, replace the Secret. {replace}\nOtherwise: {fix}"
    if node.runs_etcd:
        fix += (
            "\nThis is an etcd server. If its disk was wiped, etcd will still refuse its name. "
            "On it, `nodepw-agent doctor` then says what to do."
        )
    yield warning("secret-may-be-stale", message, fix)


def secret_is_at_fault(node: ClusterNode) -> bool:
    """Whether the refusal that the node reports is one that a new Secret ends."""
    return bool(node.report and node.report.refusal in ("", *advice.STALE_SECRET_CODES))


def _reported_refusal(
    kubectl: Kubectl, facts: NameFacts, can_create: bool | None
) -> Iterator[Finding]:
    node = facts.node
    if not node or not node.report or node.report.accepted is not False:
        return
    refusal, asked = node.report.refusal, node.report.checked or node.report.reported
    message = (
        f"{node.name} reports that the server refused it at {when(asked)}"
        f"{f', for {refusal}' if refusal else ''}. Its agent could not start again."
    )
    if not secret_is_at_fault(node):
        known = next((each for each in ERRORS if each.code == refusal), None)
        see_node = "On the node, see why: nodepw-agent check"
        fix = kubectl.aimed(str(known.finding(node.name).fix)) if known else see_node
    elif node.ready or not facts.secrets:
        fix = advice.use_own_hash(kubectl, node)
    else:
        fix = _delete_secret(kubectl, facts, can_create)
    if secret_is_at_fault(node) and facts.secret_created and facts.secret_created > asked:
        yield warning(
            "node-rejected",
            f"{message} The report may be stale: its Secret is newer than that.",
            f"If you have repaired it since, wait for its next report. Otherwise:\n{fix}",
        )
    else:
        yield error("node-rejected", message, fix)


def _delete_secret(kubectl: Kubectl, facts: NameFacts, can_create: bool | None) -> str:
    if can_create is False:
        return (
            "Keep the Secret for now: it could not be created again. Mend that first, then run: "
            + advice.audit_command(kubectl, facts.name)
        )
    plain = ("kubectl", "-n", NAMESPACE, "delete", "secret", *(str(s.name) for s in facts.secrets))
    return (
        "Delete the Secret. The next agent to use the name then registers its password:\n"
        f"  {advice.repair_command(kubectl, facts.name)}\n"
        "With kubectl alone, which checks nothing and keeps no copy:\n"
        f"  {kubectl.command(*plain)}"
    )
