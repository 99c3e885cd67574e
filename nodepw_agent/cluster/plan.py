"""What `cluster repair` would do to each node's Secret. Planning changes nothing."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from nodepw_agent import causes
from nodepw_agent.agent.names import split_id
from nodepw_agent.agent.profiles import DISTROS
from nodepw_agent.cluster import advice, lending, model
from nodepw_agent.cluster.advice import KnownNames
from nodepw_agent.cluster.api import ApiClient
from nodepw_agent.cluster.fleet import Fleet, Progress, base_names, on_all_cores
from nodepw_agent.cluster.hashes import SecretHash, make_hash, parse_hash
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.model import ClusterNode, PasswordSecret, SecretName, read_named_nodes
from nodepw_agent.findings import (
    Finding,
    Fix,
    Problem,
    error,
    info,
    kubectl_command,
    on_cluster,
    warning,
)
from nodepw_agent.wording import age, duration, some_of

USUAL_SECONDS = 600  # Newer servers give a Secret this long to get its Node.
Action = Literal["delete", "replace", "create", "skip", "refuse"]


class Choice(NamedTuple):
    """Selects Secrets by what has become of their Nodes: --down-for, --orphans and --selector."""

    down_for: int | None  # In seconds. With None, no Node is selected.
    orphans: bool = False
    selector: str = ""

    @property
    def seconds(self) -> int:
        return USUAL_SECONDS if self.down_for is None else self.down_for

    def __str__(self) -> str:
        length = duration(self.seconds)
        labels = f" with the labels {self.selector}" if self.selector else ""
        kinds = [] if self.down_for is None else [f"those of agents{labels} down for {length}"]
        orphans = (
            f"those with no Node and {length} old{', whatever their labels were' * bool(labels)}"
        )
        return ", and ".join(kinds + [orphans] * self.orphans)


class RepairOrder(NamedTuple):
    """With no hashes, no fleet and no `from_node`, the Secrets are to be deleted."""

    names: Sequence[str]
    hashes: Mapping[str, SecretHash]
    fleet: Fleet | None
    force: bool
    distro: str | None
    with_node_id: bool | None
    from_node: bool = False
    choice: Choice | None = None  # It picks among the names, or among all if there are none.
    from_logs: Collection[str] = ()  # The names that a log gave, and no person.
    lend_for: int = 0  # Seconds after which a choice's names are taken back. With 0, never.
    put_back: bool = False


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


class FromNode:
    """Stands for the node's own hash until a pod has fetched it."""


class Step(NamedTuple):
    name: SecretName
    action: Action
    old: PasswordSecret | None = None
    wanted: Given | Derived | FromNode | None = None
    finding: Finding | None = None
    node: ClusterNode | None = None
    is_loan: bool = False  # To delete is then to lend, and to create is to put back.

    @property
    def is_change(self) -> bool:
        return self.action not in ("skip", "refuse")

    def __str__(self) -> str:
        remark = ""
        if self.action == "skip":
            remark = " (already matches)" if self.old else " (there is no such Secret)"
        elif self.is_change and self.is_loan:
            remark = (
                " (lent: put back unless claimed)"
                if self.old
                else " (from the copy that was set aside)"
            )
        elif self.is_change and isinstance(self.wanted, Derived):
            remark = f" (with the password derived for {self.wanted.bases[0]})"
        elif self.is_change and isinstance(self.wanted, FromNode):
            remark = " (with the hash from a pod on the node)"
        return f"{self.action:8}{self.name}{remark}"


def make_plan(
    kubectl: Kubectl, request: RepairOrder, progress: Progress
) -> tuple[list[Step], list[Finding]]:
    """The steps, and why a choice has left out what the operator may expect."""
    if request.choice:
        return _plan_choice(kubectl, request, request.choice)
    if request.put_back:
        return _open_loans(kubectl, request), []
    return _plan_names(kubectl, request, progress), []


def list_orphans(kubectl: ApiClient) -> list[SecretName]:
    secrets = model.list_secret_names(kubectl)
    # All of them: a Node that a selector leaves out still has its Secret.
    nodes = set(model.list_node_names(kubectl))
    return [name for name in secrets if name.node not in nodes]


def _is_meant(request: RepairOrder, name: SecretName) -> bool:
    is_named = not request.names or name.node in request.names
    return is_named and request.distro in (None, name.distro)


def _open_loans(kubectl: ApiClient, request: RepairOrder) -> list[Step]:
    loans = [loan for loan in lending.open_loans(kubectl) if _is_meant(request, loan.name)]
    return [Step(loan.name, "create", node=loan.node, is_loan=True) for loan in loans]


def _plan_choice(
    kubectl: ApiClient, request: RepairOrder, choice: Choice
) -> tuple[list[Step], list[Finding]]:
    nodes: dict[str, ClusterNode] = {}
    servers: Collection[str] = ()
    if choice.down_for is not None:
        nodes = model.read_nodes(kubectl, choice.selector)
        nodes = {name: nodes[name] for name in request.names or nodes if name in nodes}
        servers = lending.Ledger(kubectl).read().servers
    down = [n for n in nodes.values() if n.is_down and not n.may_be_server(n.name in servers)]
    due = {node.name for node in down if model.is_down_for(node, choice.seconds)}
    names = [SecretName(name, distro) for name in due for distro in DISTROS]
    names += list_orphans(kubectl) if choice.orphans else []
    secrets = model.fetch_secrets(kubectl, [name for name in names if _is_meant(request, name)])
    # Even a clock that is behind the cluster's must not make `--down-for 0s` leave one out.
    young = {n for n, secret in secrets.items() if max(age(secret.created_at), 0) < choice.seconds}
    steps = []
    for name in sorted(secrets.keys() - young):
        is_loan = bool(request.lend_for) and name.node in due
        step = Step(name, "skip", secrets[name], node=nodes.get(name.node), is_loan=is_loan)
        steps.append(decide(step))
    if request.lend_for:  # What a run that was killed has left.
        steps += [step for step in _open_loans(kubectl, request) if step.name.node in nodes]

    findings = []
    length, again = duration(choice.seconds), "Run this again later, or shorten --down-for."
    if newcomers := sorted(due.intersection(name.node for name in young)):
        message = (
            f"These agents' Secrets are younger than {length}, so they were just put back, or are "
            f"those of machines that are joining now: {some_of(newcomers)}."
        )
        findings.append(info("secret-may-be-stale", message, again))
    if not steps and (early := [node.name for node in down if node.name not in due]):
        message = f"These agents are down, but not yet for {length}: {some_of(early)}."
        findings.append(info("secret-may-be-stale", message, again))
    if not (steps or nodes) and choice.down_for is not None and (request.names or choice.selector):
        see = ("See the Nodes: ", kubectl_command("get", "nodes", "--show-labels"))
        findings.append(warning("name-unknown", "No Node has those names or labels.", see))
    return steps, findings


def _plan_names(kubectl: Kubectl, request: RepairOrder, progress: Progress) -> list[Step]:
    """It reads only those nodes, unless one of the names matches no Node."""
    known = KnownNames(kubectl)
    nodes = read_named_nodes(kubectl, request.names)
    with_ids = _names_with_ids(known, set(request.names) - set(nodes)) if request.fleet else []
    nodes |= read_named_nodes(kubectl, with_ids)
    targets = _targets(request, nodes, with_ids, known)
    secrets = model.fetch_secrets_of(kubectl, targets)

    def step_for(name: SecretName) -> Step:
        wanted: Given | Derived | FromNode | None = None
        if request.fleet:
            wanted = Derived(request.fleet, targets[name.node])
        elif request.hashes:
            wanted = Given(request.hashes[name.node])
        elif request.from_node:
            wanted = FromNode()
        step = Step(name, "skip", secrets.get(name), wanted, node=nodes.get(name.node))
        step = decide(step, request.force)
        return step if request.force else _doubt_running(step, request.from_logs)

    names = [
        SecretName(name, request.distro or _distro(name, nodes.get(name), secrets, known))
        for name in targets
    ]
    steps = [_doubt_name(step, known) for step in on_all_cores(step_for, names, progress)]
    return [_doubt_distro(step, secrets, request.force) for step in steps]


def _names_with_ids(known: KnownNames, bases: Collection[str]) -> list[str]:
    """The cluster's names that are one of these and then what looks like an id."""
    candidates = sorted(known.names) if bases else []
    return [name for name in candidates if split_id(name)[1] and split_id(name)[0] in bases]


def _targets(
    request: RepairOrder, nodes: dict[str, ClusterNode], with_ids: Sequence[str], known: KnownNames
) -> dict[str, list[str]]:
    """Each full name, with the base names that its seed may be derived from."""

    def with_id(name: str) -> bool | None:
        told = nodes[name].with_node_id if name in nodes else None
        return request.with_node_id if told is None and split_id(name)[1] else told

    by_base: dict[str, list[str]] = {}
    for name in with_ids:
        if with_id(name) is not False:
            by_base.setdefault(split_id(name)[0], []).append(name)
    targets: dict[str, list[str]] = {}
    for name in request.names:
        full_names = by_base.get(name, [])
        # An inventory has base names, since an id is not known until the node has joined. A
        # Secret under the base name itself is meant only if no Node has that name with an id.
        if full_names and (any(each in nodes for each in full_names) or name not in known.names):
            for full_name in full_names:
                targets.setdefault(full_name, [name])
        else:
            targets[name] = base_names(name, with_id(name))
    return targets


def _distro(
    name: str, node: ClusterNode | None, secrets: Collection[SecretName], known: KnownNames
) -> str:
    if shown := _shown_distro(name, node, secrets):
        return shown
    own = _distros_with_secret(name, secrets)
    if not own and len(known.distros_of_secrets) == 1:
        return known.distros_of_secrets[0]
    if not node and len(known.distros_of_nodes) == 1:
        return known.distros_of_nodes[0]
    near = "" if own or node else known.suggestion(name)
    raise Problem(
        "distro-unknown",
        f"Neither the Secrets nor the Nodes say whether {name} runs RKE2 or K3s.{near}",
        "Check the name and the cluster, then add --distro rke2 or --distro k3s.",
    )


def _shown_distro(name: str, node: ClusterNode | None, secrets: Collection[SecretName]) -> str:
    """By the node's own Secret, or else its Node. Empty if neither says."""
    own = _distros_with_secret(name, secrets)
    return own[0] if len(own) == 1 else (node and node.distro) or ""


def _distros_with_secret(name: str, secrets: Collection[SecretName]) -> list[str]:
    return [distro for distro in DISTROS if SecretName(name, distro) in secrets]


def _doubt_distro(step: Step, secrets: Collection[SecretName], force: bool) -> Step:
    """--distro may name a Secret that the node's server does not look at. That may be deleted."""
    name, given = step.name.node, step.name.distro
    shown = _shown_distro(name, step.node, secrets)
    if force or step.action in ("refuse", "delete") or shown in ("", given):
        return step
    message = f"The cluster shows that {name} runs {shown}, so {step.name} is not its Secret."
    fix = "Run this again without --distro. If you do mean that Secret, add --force."
    if step.is_change:
        return step._replace(action="refuse", finding=error("distro-differs", message, fix))
    return step._replace(finding=warning("distro-differs", message, fix))


def decide(step: Step, force: bool = False) -> Step:
    """Gives a step its action. Every change passes these guards, however its node was picked."""
    old, wanted = step.old, step.wanted
    is_right = old and isinstance(wanted, Given | Derived) and wanted.is_in(old)
    if is_right or not (old or wanted):
        return step
    if refusal := _refusal(step, force):
        return step._replace(action="refuse", finding=refusal)
    return step._replace(action="delete" if not wanted else "replace" if old else "create")


def _doubt_running(step: Step, from_logs: Collection[str]) -> Step:
    """A Node that is not Ready may still be running. Only a person's word frees such a name."""
    node = step.node
    if not (step.action == "delete" and node and (node.is_server or node.kubelet_in_touch)):
        return step
    why = "is a server" if node.is_server else "has a kubelet that still reports"
    message = (
        f"{node.name} {why}, so its machine may be running. Without its Secret, another machine "
        "could take its name."
    )
    fix: Fix = ("If it is running, replace the Secret instead. ", _replace_secret(node))
    if node.name not in from_logs:
        return step._replace(finding=warning("node-ready", message, fix))
    fix = (fix, "\nIf it is a new machine: ", on_cluster("repair", node.name, "--yes"))
    return step._replace(action="refuse", finding=error("node-ready", message, fix))


def _doubt_name(step: Step, known: KnownNames) -> Step:
    """Adds a warning where the name may be a mistake."""
    name = step.name.node
    if step.node:
        return step
    if not isinstance(step.wanted, Given | Derived) and not step.old and name not in known.names:
        unknown = known.unknown(name)
        if len(others := known.same_host(name)) == 1:
            flags = ["--from-node"] if step.wanted else []
            command = on_cluster("repair", *others, *flags, "--yes")
            unknown = unknown._replace(fix=("If that is the node, use its full name: ", command))
        is_refused = step.action == "refuse"
        return step._replace(finding=unknown._replace(severity="error") if is_refused else unknown)
    if step.is_change and step.wanted:
        absent = warning(
            "node-absent",
            f"There is no Node {name}. Newer servers delete a Secret that has none after 10 "
            f"minutes.{'' if step.old else known.suggestion(name)}",
            "Check the name. If it is right, start that node's agent soon.",
        )
        return step._replace(finding=absent)
    return step


def _refusal(step: Step, force: bool) -> Finding | None:
    name, node = step.name.node, step.node
    if step.old and step.old.document["metadata"].get("finalizers"):
        return error(
            "secret-has-finalizer",
            f"The Secret {step.name} has a finalizer, so deleting it would not free its name.",
            "Find out what added the finalizer, remove it, then run this again.",
        )
    if not step.wanted and node and node.ready and not force:
        is_refused = node.report and node.report.accepted is False
        return error(
            "node-ready",
            f"The Node {name} is Ready, so a machine is using that name. Without its Secret, "
            "another machine could take it over."
            + (" It reports that the server refuses its password." if is_refused else ""),
            (
                "If a second machine is being refused, rename that one. If this one has just gone "
                "down, wait a minute until its Node is not Ready, or add --force. "
                "If it is running:\n",
                _replace_secret(node),
            ),
        )
    if isinstance(step.wanted, FromNode) and node and node.is_windows:
        message = f"{name} runs Windows, where the pod cannot run."
        return error("hash-pod-refused", message, _replace_secret(node))
    if isinstance(step.wanted, FromNode) and not (node and node.ready):
        return error(
            "node-not-ready",
            f"There is no Ready Node {name}, so no pod can fetch its hash.",
            (
                "If its agent is being refused, delete its Secret instead: ",
                on_cluster("repair", name, "--yes"),
            ),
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


def _replace_secret(node: ClusterNode) -> Fix:
    return causes.replace_secret(advice.known_node(node))
