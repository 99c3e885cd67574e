"""`cluster audit`: what is wrong on the cluster's side. It changes nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nodepw_agent.cluster import advice, password_secrets
from nodepw_agent.cluster.events import validation_findings
from nodepw_agent.cluster.fleet import Fleet, Progress, base_names, on_all_cores
from nodepw_agent.cluster.kubectl import Kubectl, KubectlFailed
from nodepw_agent.cluster.nodes import ClusterNode, read_nodes
from nodepw_agent.cluster.password_secrets import DISTROS, PasswordSecret, SecretName
from nodepw_agent.findings import Finding, Problem, error, info, warning


class Audit(NamedTuple):
    nodes: int
    secrets: int
    not_derived: list[str] | None
    findings: list[Finding]


def audit(kubectl: Kubectl, fleet: Fleet | None, progress: Progress) -> Audit:
    # Nodes first: a Secret precedes its Node, so one that joins now is not thought to lack it.
    nodes = read_nodes(kubectl)
    secrets = list(password_secrets.fetch(kubectl, password_secrets.list_names(kubectl)).values())
    findings = [
        *_creation(kubectl, secrets[0].name.distro if secrets else DISTROS[0]),
        *_corrupt(kubectl, secrets),
        *_unpaired(kubectl, nodes, secrets),
        *_duplicates(kubectl, nodes.values()),
        *_events(kubectl, secrets),
    ]
    not_derived = _not_derived(fleet, nodes, secrets, progress) if fleet else None
    if not_derived:
        findings.append(
            warning(
                "seed-not-in-use",
                "A re-image would lock out these nodes, whose Secret is not for their derived "
                f"password: {', '.join(not_derived)}.",
                "Check the key and --generation. Give each node its seed, list the nodes in a "
                "file, then run: nodepw-agent cluster repair --inventory FILE --fleet-key KEY",
            )
        )
    return Audit(len(nodes), len(secrets), not_derived, findings)


def _creation(kubectl: Kubectl, distro: str) -> Iterator[Finding]:
    failure = password_secrets.rehearse_create(kubectl, SecretName("nodepw-agent-audit", distro))
    if failure and failure.reason == "Forbidden" and "cannot create resource" in failure.said:
        yield info(
            "audit-incomplete",
            "Webhooks were not tested: even a dry run needs the right to create Secrets.",
            "Run it again in a context that may create Secrets in kube-system.",
        )
    elif failure:
        yield advice.cannot_create(failure)


def _corrupt(kubectl: Kubectl, secrets: Iterable[PasswordSecret]) -> Iterator[Finding]:
    for secret in secrets:
        try:
            secret.hash()
        except Problem as problem:
            node = secret.name.node
            yield error(
                "corrupt-hash",
                f"The Secret {secret.name} holds no usable hash. {problem}",
                f"Run `nodepw-agent hash` on {node}, and give what it prints as HASH: "
                + _repair(kubectl, node, "--hash", "HASH"),
            )


def _unpaired(
    kubectl: Kubectl, nodes: Mapping[str, ClusterNode], secrets: Sequence[PasswordSecret]
) -> Iterator[Finding]:
    for secret in secrets:
        if secret.name.node not in nodes:
            yield warning(
                "orphan-secret",
                f"The Secret {secret.name}, created {secret.created}, has no Node. A machine "
                "that takes this name with another password is refused.",
                "Unless that node is joining now, stop any agent that uses the name, then run: "
                + _repair(kubectl, secret.name.node),
            )
    for node in sorted(nodes.keys() - {secret.name.node for secret in secrets}):
        yield warning(
            "missing-secret",
            f"The Node {node} has no password Secret: whoever has the token can take its name.",
            f"Restart the agent on {node}. Or run `nodepw-agent hash` there, and give what it "
            "prints as HASH: " + _repair(kubectl, node, "--hash", "HASH"),
        )


def _duplicates(kubectl: Kubectl, nodes: Iterable[ClusterNode]) -> Iterator[Finding]:
    machines: dict[str, list[ClusterNode]] = {}
    for node in nodes:
        machines.setdefault(node.machine, []).append(node)
    for machine, twins in machines.items():
        if not machine or len(twins) == 1:
            continue
        listed = ", ".join(f"{n.name} ({'Ready' if n.ready else 'not Ready'})" for n in twins)
        message = f"One machine, with {machine}, is behind several Nodes: {listed}."
        silent = [node.name for node in twins if not node.ready]
        if not silent:
            yield info(
                "duplicate-node",
                f"These Nodes are all Ready and share {machine}, so they are clones or "
                f"containers, or one was renamed just now: {', '.join(n.name for n in twins)}.",
                "Give each clone an id of its own. After a rename, audit again in a minute.",
            )
            continue
        stale = silent if len(silent) == len(twins) - 1 else ["OLD-NAME"]
        yield warning(
            "duplicate-node",
            message,
            "Check on the machine which name it uses now (nodepw-agent status), and that no "
            "clone that is switched off uses another. Then run: "
            + kubectl.command("kubectl", "delete", "node", *stale),
        )


def _events(kubectl: Kubectl, secrets: Iterable[PasswordSecret]) -> Iterator[Finding]:
    try:
        yield from validation_findings(kubectl, {each.name.node: each.created for each in secrets})
    except KubectlFailed as failure:
        yield warning(
            "audit-incomplete",
            f"Validation events were not read: {failure.said}.",
            "Run it again in a context that may list events.",
        )


def _not_derived(
    fleet: Fleet,
    nodes: Mapping[str, ClusterNode],
    secrets: Sequence[PasswordSecret],
    progress: Progress,
) -> list[str]:
    def locked_out(secret: PasswordSecret) -> str:
        node = nodes[secret.name.node]
        in_use = node.distro in (None, secret.name.distro)
        derived = not in_use or fleet.made(secret, base_names(node.name, node.with_node_id))
        return "" if derived else node.name

    paired = [secret for secret in secrets if secret.name.node in nodes]
    return sorted(set(on_all_cores(locked_out, paired, progress)) - {""})


def _repair(kubectl: Kubectl, node: str, *options: str) -> str:
    return kubectl.command("nodepw-agent", "cluster", "repair", node, *options, "--yes")
