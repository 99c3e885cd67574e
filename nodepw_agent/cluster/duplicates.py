"""Several Nodes that one machine is behind, as a rename leaves them."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.nodes import ClusterNode
from nodepw_agent.findings import Finding, info, warning


def duplicate_findings(
    kubectl: Kubectl, nodes: Iterable[ClusterNode], about: Collection[str]
) -> Iterator[Finding]:
    """One for each machine that has several Nodes, of which at least one is named in `about`."""
    machines: dict[str, list[ClusterNode]] = {}
    for node in nodes:
        machines.setdefault(node.machine_key, []).append(node)
    for key, twins in machines.items():
        if key and len(twins) > 1 and any(node.name in about for node in twins):
            yield _finding(kubectl, twins)


def _finding(kubectl: Kubectl, twins: Sequence[ClusterNode]) -> Finding:
    machine = twins[0].machine
    silent = [node.name for node in twins if not node.ready]
    if not silent:
        return info(
            "duplicate-node",
            f"These Nodes are all Ready and share {machine}, so they are clones or "
            f"containers, or one was renamed just now: {', '.join(n.name for n in twins)}.",
            "Give each clone an id of its own. After a rename, audit again in a minute.",
        )
    listed = ", ".join(f"{n.name} ({'Ready' if n.ready else 'not Ready'})" for n in twins)
    if any(node.runs_etcd for node in twins):
        fix = (
            "Delete none of them yet: this is an etcd server. Deleting its old Node removes the "
            "etcd member named in that Node's annotations, which after a rename is the one that "
            "is running. Take an etcd snapshot, and compare the annotations with the members first."
        )
    else:
        stale = silent if len(silent) == len(twins) - 1 else ["OLD-NAME"]
        fix = (
            "Check on the machine which name it uses now (nodepw-agent status), and that no "
            "clone that is switched off uses another. None is marked as an etcd server, so then "
            "run: " + kubectl.command("kubectl", "delete", "node", *stale)
        )
    return warning(
        "duplicate-node", f"One machine, with {machine}, is behind several Nodes: {listed}.", fix
    )
