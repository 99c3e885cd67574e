"""What `cluster repair` would do to each node's Secret. Planning changes nothing."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from nodepw_agent.agent.names import split_id
from nodepw_agent.cluster import password_secrets
from nodepw_agent.cluster.fleet import Fleet, Progress, base_names, on_all_cores
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.nodes import ClusterNode, read_nodes
from nodepw_agent.cluster.password_secrets import PasswordSecret, SecretName
from nodepw_agent.cluster.request import RepairOrder
from nodepw_agent.cluster.secret_hash import SecretHash, make_hash, parse_hash
from nodepw_agent.findings import Finding, Problem, error, warning

Action = Literal["delete", "replace", "create", "skip", "refuse"]


class Given(NamedTuple):
    secret_hash: SecretHash

    def hash(self) -> SecretHash:
        return self.secret_hash

    def is_in(self, secret: PasswordSecret) -> bool:
        try:
            return secret.hash() == self.secret_hash
        except Problem:
            return False


class Derived(NamedTuple):
    fleet: Fleet
    bases: Sequence[str]

    def hash(self) -> SecretHash:
        return parse_hash(make_hash(self.fleet.password(self.bases[0])))

    def is_in(self, secret: PasswordSecret) -> bool:
        return self.fleet.made(secret, self.bases)


class Step(NamedTuple):
    name: SecretName
    action: Action
    old: PasswordSecret | None = None
    wanted: Given | Derived | None = None
    finding: Finding | None = None

    @property
    def is_change(self) -> bool:
        return self.action not in ("skip", "refuse")

    def __str__(self) -> str:
        remark = ""
        if self.action == "skip":
            remark = " (already matches)" if self.old else " (there is no such Secret)"
        elif self.is_change and isinstance(self.wanted, Derived):
            remark = f" (with the password derived for {self.wanted.bases[0]})"
        return f"{self.action:8}{self.name}{remark}"


def make_plan(kubectl: Kubectl, request: RepairOrder, progress: Progress) -> list[Step]:
    nodes = read_nodes(kubectl)
    existing = set(password_secrets.list_names(kubectl))
    targets = _targets(request, nodes, existing)
    names = [_secret_name(node, request.distro, nodes, existing) for node in targets]
    secrets = password_secrets.fetch(kubectl, [name for name in names if name in existing])

    def decide(name: SecretName) -> Step:
        wanted: Given | Derived | None = None
        if request.fleet:
            wanted = Derived(request.fleet, targets[name.node])
        elif request.hashes:
            wanted = Given(request.hashes[name.node])
        step = Step(name, "skip", secrets.get(name), wanted)
        return _decide(step, nodes.get(name.node), request.force)

    return list(on_all_cores(decide, names, progress))


def _targets(
    request: RepairOrder, nodes: Mapping[str, ClusterNode], existing: Collection[SecretName]
) -> dict[str, list[str]]:
    """Each full name, with the base names that its seed may be derived from."""

    def with_id(name: str) -> bool | None:
        told = nodes[name].with_node_id if name in nodes else None
        return request.with_node_id if told is None and split_id(name)[1] else told

    known = {*nodes, *(name.node for name in existing)}
    suffixed: dict[str, list[str]] = {}
    for name in sorted(known):
        if request.fleet and split_id(name)[1] and with_id(name) is not False:
            suffixed.setdefault(split_id(name)[0], []).append(name)
    targets: dict[str, list[str]] = {}
    for name in request.names:
        has_node_with_id = any(each in nodes for each in suffixed.get(name, ()))
        if name in nodes or name not in suffixed or (name in known and not has_node_with_id):
            targets[name] = base_names(name, with_id(name))
        else:  # An inventory has base names: an id is not known until the node has joined.
            for full_name in suffixed[name]:
                targets.setdefault(full_name, [name])
    return targets


def _secret_name(
    node: str, asked: str | None, nodes: Mapping[str, ClusterNode], existing: Collection[SecretName]
) -> SecretName:
    if asked:
        return SecretName(node, asked)
    own = {distro for distro in password_secrets.DISTROS if SecretName(node, distro) in existing}
    distros = own or {name.distro for name in existing}
    if len(distros) != 1:
        witnesses = [nodes[node]] if node in nodes else nodes.values()
        distros = {witness.distro for witness in witnesses if witness.distro}
    if len(distros) != 1:
        raise Problem(
            "distro-unknown",
            f"Neither the Secrets nor the Nodes say whether {node} runs RKE2 or K3s.",
            "Check that this is the right cluster, then add --distro rke2 or --distro k3s.",
        )
    return SecretName(node, distros.pop())


def _decide(step: Step, node: ClusterNode | None, force: bool) -> Step:
    old, wanted, name = step.old, step.wanted, step.name.node
    if (old and wanted and wanted.is_in(old)) or not (old or wanted):
        return step
    if refusal := _refusal(step, node, force):
        return step._replace(action="refuse", finding=refusal)
    if not wanted:
        return step._replace(action="delete")
    step = step._replace(action="replace" if old else "create")
    if node:
        return step
    absent = warning(
        "node-absent",
        f"There is no Node {name}. Newer servers delete a Secret that has none after 10 minutes.",
        "Check the name. If it is right, start that node's agent soon.",
    )
    return step._replace(finding=absent)


def _refusal(step: Step, node: ClusterNode | None, force: bool) -> Finding | None:
    name = step.name.node
    if step.old and step.old.document["metadata"].get("finalizers"):
        return error(
            "secret-has-finalizer",
            f"The Secret {step.name} has a finalizer, so deleting it would not free its name.",
            "Find out what added the finalizer, remove it, then run this again.",
        )
    if not step.wanted and node and node.ready and not force:
        return error(
            "node-ready",
            f"The Node {name} is Ready, so a machine is using that name. Without its Secret, "
            "another machine could take it over.",
            "If a second machine is being refused, rename that one. Otherwise stop the agent and "
            "wait until the Node is not Ready, or replace the Secret with --hash, or add --force.",
        )
    if isinstance(step.wanted, Derived) and len(step.wanted.bases) > 1:
        return error(
            "base-name-unknown",
            f"The seed of {name} could be derived from {' or '.join(step.wanted.bases)}, and the "
            "cluster does not say which.",
            "Add --with-node-id if the last 8 hex digits are the node's id, --no-with-node-id if "
            "they are part of its name. For an id of another form, use `nodepw-agent rotate` on "
            "the node and --hash here.",
        )
    return None
