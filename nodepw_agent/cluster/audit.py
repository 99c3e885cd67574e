"""`cluster audit`: what is wrong on the cluster's side. It changes nothing.

It gathers what the cluster has under each name, and judges that. The remedies are in causes.py.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from nodepw_agent import causes
from nodepw_agent.agent.names import is_placeholder, is_valid
from nodepw_agent.agent.profiles import DISTROS
from nodepw_agent.causes import Cause, EtcdPlace, KnownNode, lines, numbered, remedy
from nodepw_agent.cluster import advice, lending, model
from nodepw_agent.cluster.advice import KnownNames
from nodepw_agent.cluster.api import Document, KubectlFailed, as_clause, list_objects
from nodepw_agent.cluster.fleet import Fleet, Progress, base_names, on_all_cores
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.model import (
    ClusterNode,
    PasswordSecret,
    SecretName,
    is_down_agent,
    is_down_for,
    read_nodes,
)
from nodepw_agent.findings import Finding, Fix, Problem, error, info, on_cluster, warning
from nodepw_agent.wording import MOST_NAMED, age, duration, parse_time, some_of, when

# Findings come in this order, and the rest after them.
_ORDER = ("corrupt-hash", "orphan-secret", "missing-secret")
_SETTLING_SECONDS = 60  # Sooner than this, a node may simply be rebooting, or joining.
_IF_REFUSED = 'If an agent logs "Node password rejected" under this name,'


class FailedValidation(NamedTuple):
    """All of one node's events that have the same cause."""

    node: str
    cause: Cause
    said: str
    last_seen: datetime
    events: int
    succeeded_since: bool


class NameFacts(NamedTuple):
    name: str
    node: ClusterNode | None
    secrets: Sequence[PasswordSecret]  # Two, if the name has been used with both RKE2 and K3s.
    failures: Sequence[FailedValidation]
    can_create_secrets: bool

    @property
    def secret_created(self) -> datetime | None:
        return max((secret.created_at for secret in self.secrets), default=None)

    @property
    def known(self) -> KnownNode:
        absent = KnownNode(self.name, ready=False, may_heal=False)
        known = advice.known_node(self.node) if self.node else absent
        distros = tuple(secret.name.distro for secret in self.secrets) or known.distros
        return known._replace(distros=distros, can_create_secrets=self.can_create_secrets)


class Audit(NamedTuple):
    """With names, the counts and lists cover those names alone."""

    nodes: int
    secrets: int
    not_derived: list[str] | None
    findings: list[Finding]
    not_ready: Sequence[str]
    can_create: bool | None  # None if the dry run was not permitted.
    read_events: bool
    named: Sequence[NameFacts]
    lent: Mapping[str, datetime]  # Each name whose Secret is set aside, and since when.


def audit(
    kubectl: Kubectl, fleet: Fleet | None, progress: Progress, names: Sequence[str] = ()
) -> Audit:
    # Nodes first: a Secret precedes its Node, so one that joins now is not thought to lack it.
    # All of them even for one name, since its machine may be here under another.
    all_nodes, by_name = read_nodes(kubectl), bool(names)
    if by_name:
        names, secrets, name_findings = _look_up(kubectl, names, all_nodes)
        nodes = {name: all_nodes[name] for name in names if name in all_nodes}
    else:
        secrets, name_findings = list(model.fetch_all_secrets(kubectl).values()), []
        nodes = all_nodes
    can_create, creation_findings = _try_creating(kubectl, secrets, by_name)
    failures, event_findings = _read_events(kubectl)
    all_facts = _facts(names, nodes, secrets, failures, can_create is not False)
    many = _many_refused(all_facts, by_name)
    bare = [facts.node for facts in all_facts if facts.node and not facts.secrets]
    loans = lending.lent_names(kubectl) if bare else {}
    lent = {node.name: loans[node.name] for node in bare if node.name in loans}
    faults = [
        *_lent_findings([node for node in bare if node.name in lent]),
        *_missing_secrets([node for node in bare if node.name not in lent]),
    ]
    for facts in all_facts:
        faults += _judge(facts, by_name, is_among_many=facts.name in many)
    faults.sort(key=lambda each: _ORDER.index(each.code) if each.code in _ORDER else len(_ORDER))
    not_derived = _not_derived(fleet, nodes, secrets, progress) if fleet else None
    findings = [
        *name_findings,
        *creation_findings,
        *faults,
        *_etcd_findings(nodes.values() if by_name else (), all_nodes.values()),
        *_duplicate_findings(all_nodes.values(), nodes),
        *event_findings,
        *_seed_findings([nodes[name] for name in not_derived or ()]),
        *_one_command_for_many(list(many.values()), by_name),
    ]
    return Audit(
        len(nodes),
        len(secrets),
        not_derived,
        findings,
        not_ready=[node.name for node in nodes.values() if not node.ready],
        can_create=can_create,
        read_events=not event_findings,
        named=all_facts if by_name else [],
        lent=lent,
    )


# Gathering


def _look_up(
    kubectl: Kubectl, asked: Sequence[str], nodes: Mapping[str, ClusterNode]
) -> tuple[list[str], list[PasswordSecret], list[Finding]]:
    """A log shows the host name, which need not be the node's. So look for what it stands for."""
    known = KnownNames(kubectl)
    secrets = model.fetch_secrets_of(kubectl, asked)
    present = {*nodes, *(name.node for name in secrets)}
    # A refused machine has a Secret, and a Node that is down or none.
    suspects: list[str] = []
    if len(asked) == 1 and asked[0] not in present:
        suspects = sorted(name for name in known.names if not (name in nodes and nodes[name].ready))
    names: list[str] = []
    findings: list[Finding] = []
    for name in asked:
        if name in present:
            names.append(name)
            continue
        others, why = known.same_host(name), "may be the same host with another domain or id."
        if not others and len(suspects) == 1:
            others, why = suspects, f"is the only name with no Ready Node.{known.suggestion(name)}"
        if 0 < len(others) <= MOST_NAMED:
            names += others
            secrets |= model.fetch_secrets_of(kubectl, others)
            message = f"The cluster has nothing called {name}, so this looks at {some_of(others)}"
            findings.append(info("name-unknown", f"{message}, which {why}", ""))
            continue
        names.append(name)
        unknown = known.unknown(name)
        if 0 < len(suspects) <= MOST_NAMED:
            look = (
                "It may be one of the names with no Ready Node: ",
                on_cluster("audit", *suspects),
            )
            unknown = unknown._replace(fix=lines(unknown.fix, look))
        findings.append(unknown)
    return list(dict.fromkeys(names)), list(secrets.values()), findings


def _facts(
    names: Sequence[str],
    nodes: Mapping[str, ClusterNode],
    secrets: Iterable[PasswordSecret],
    failures: Iterable[FailedValidation],
    can_create: bool,
) -> list[NameFacts]:
    secrets_of, failures_of = defaultdict(list), defaultdict(list)
    for secret in secrets:
        secrets_of[secret.name.node].append(secret)
    for failure in failures:
        failures_of[failure.node].append(failure)
    return [
        NameFacts(name, nodes.get(name), secrets_of[name], failures_of[name], can_create)
        for name in names or sorted({*nodes, *secrets_of, *failures_of})
    ]


def _try_creating(
    kubectl: Kubectl, secrets: Sequence[PasswordSecret], by_name: bool
) -> tuple[bool | None, list[Finding]]:
    """A dry run, which webhooks and policies see as they would a server's create."""
    name = secrets[0].name if secrets else SecretName("", DISTROS[0])
    if not (by_name and secrets):
        name = name._replace(node="nodepw-agent-audit")
    if not (failure := model.rehearse_create(kubectl, name)):
        return True, []
    if failure.reason != "Forbidden" or "cannot create resource" not in failure.said:
        return False, [advice.cannot_create(failure, kubectl)]
    untested = info(
        "audit-incomplete",
        "Webhooks were not tested: even a dry run needs the right to create Secrets.",
        "Run it again in a context that may create Secrets in kube-system.",
    )
    return None, [untested]


def _read_events(kubectl: Kubectl) -> tuple[list[FailedValidation], list[Finding]]:
    """A server that checks a password after admitting the node puts the result in an event."""
    try:
        completed = list(_events(kubectl, "NodePasswordValidationComplete"))
        failed = list(_events(kubectl, "NodePasswordValidationFailed"))
    except KubectlFailed as failure:
        message = f"Validation events were not read: {failure.said}."
        fix = "Run it again in a context that may list events."
        return [], [warning("audit-incomplete", message, fix)]
    succeeded = {node: moment for moment, node, _ in completed}
    failures: dict[tuple[str, str], FailedValidation] = {}
    for moment, node, event in failed:
        said = event.get("message", "")
        cause = causes.cause_in(said) or causes.TRANSIENT
        earlier = failures.get((node, cause.code))
        repeats = (event.get("series") or {}).get("count") or event.get("count") or 1
        failures[node, cause.code] = FailedValidation(
            node,
            cause,
            as_clause(said.partition("failed: ")[2]) or "no cause is given",
            moment,
            repeats + (earlier.events if earlier else 0),
            # Within the same second, the success is the later one: it ends the retries.
            node in succeeded and succeeded[node] >= moment,
        )
    return list(failures.values()), []


def _events(kubectl: Kubectl, reason: str) -> Iterator[tuple[datetime, str, Document]]:
    """In time order, each with its node. Anyone who may create events chooses that name."""
    selector = f"involvedObject.kind=Node,reason={reason}"
    for event in sorted(list_objects(kubectl, "/api/v1/events", selector), key=_last_seen):
        if is_valid(node := event["involvedObject"].get("name", "")):
            yield _last_seen(event), node, event


def _last_seen(event: Document) -> datetime:
    return parse_time(
        (event.get("series") or {}).get("lastObservedTime")
        or event.get("lastTimestamp")
        or event.get("eventTime")
        or event["metadata"]["creationTimestamp"]
    )


# One name


def _judge(facts: NameFacts, was_asked_for: bool, is_among_many: bool) -> list[Finding]:
    def mend(cause: Cause) -> Fix:
        if is_among_many and cause.code in causes.STALE_SECRET_CODES:
            return "See secret-may-be-stale below, which covers this name."
        return remedy(cause, facts.known)

    found = []
    for secret in facts.secrets:
        try:
            secret.hash()
        except Problem as problem:
            message = f"The Secret {secret.name} holds no usable hash, so no password is accepted."
            found.append(error("corrupt-hash", f"{message} {problem}", mend(causes.CORRUPT_HASH)))
        if not facts.node:
            message = (
                f"The Secret {secret.name}, created {when(secret.created_at)}, has no "
                "Node. A machine that takes this name with another password is refused."
            )
            fix = lines("Leave it if that node is joining now. Otherwise:", mend(causes.MISMATCH))
            found.append(warning("orphan-secret", message, fix))
    if facts.node and (cause := advice.reported_refusal(facts.node)):
        found.append(_reported(facts, cause, mend(cause)))
    # An event may be stale, so it does not settle why a Node is down now.
    is_settled = bool(found)
    found += [_from_events(facts, each, mend(each.cause)) for each in facts.failures]
    if not was_asked_for or is_among_many or is_settled or not (facts.node and facts.secrets):
        return found
    if not facts.node.ready:
        found.append(_may_be_stale(facts.node, mend(causes.MISMATCH)))
    elif all(each.severity == "info" for each in found):
        message = (
            f"The Node {facts.name} is Ready, so a machine is using that name. {_IF_REFUSED} that "
            "is likely a second machine, or this one within a minute of going down."
        )
        wait = "If this one has just gone down, audit again in a minute. If it is running:"
        found.append(info("name-in-use", message, lines(wait, mend(causes.MISMATCH))))
    return found


def _may_be_stale(node: ClusterNode, fix: Fix) -> Finding:
    """For a name that the operator asks about. A refused agent leaves no trace in the cluster."""
    message = (
        f"The Node {node.name} is not Ready, and has a Secret. {_IF_REFUSED} the likely cause is "
        "that the machine has lost its password, as a reboot or a re-image can do. The cluster "
        "cannot confirm this: only the agent's and the servers' logs show a refusal."
    )
    if node.kubelet_in_touch:
        message += " Its kubelet still seems to be in touch, which points to another cause."
    if node.report and node.report.survives_reboot is False:
        message += " Its last report said that a reboot would lose its identity."
    elif node.report and node.report.survives_reboot:
        message += " Its last report said that it would survive a reboot."
    return warning("secret-may-be-stale", message, fix)


def _reported(facts: NameFacts, cause: Cause, fix: Fix) -> Finding:
    assert facts.node and facts.node.report
    report = facts.node.report
    asked = report.checked or report.reported
    message = (
        f"{facts.name} reports that the server refused it at {when(asked)}"
        f"{f', for {report.refusal}' if report.refusal else ''}. Its agent could not start again."
    )
    is_secret_newer = facts.secret_created and facts.secret_created > asked
    if is_secret_newer and cause.code in causes.STALE_SECRET_CODES:
        return warning(
            "node-rejected",
            f"{message} The report may be stale: its Secret is newer than that.",
            lines("If you have repaired it since, wait for its next report. Otherwise:", fix),
        )
    return error("node-rejected", message, fix)


def _from_events(facts: NameFacts, failure: FailedValidation, fix: Fix) -> Finding:
    """An event is history, so the finding also says what shows that the failure may be over."""
    cause, report = failure.cause, facts.node.report if facts.node else None
    message = (
        f"The validation of {facts.name}'s password failed: {failure.said}. "
        f"Events: {failure.events}. The last was at {when(failure.last_seen)}."
    )
    accepted_at = report.checked if report and report.accepted else None
    is_newer = facts.secret_created and facts.secret_created > failure.last_seen
    if cause.severity == "info":
        over = cause.meaning
    elif failure.succeeded_since:
        over = "A later validation succeeded."
    elif accepted_at and accepted_at > failure.last_seen:
        over = f"The event is stale: the node reports that it was accepted at {when(accepted_at)}."
    elif is_newer and cause in (causes.WEBHOOK, causes.CREATE_REFUSED):
        over = "The event is stale: the Secret has been made since."
    else:
        # A newer Secret proves no repair: a starting server re-creates Secrets with the same hash.
        doubt = "its Secret is newer" if is_newer else "no event follows when a node heals itself"
        message += (
            f" The event may be stale: {doubt}. "
            "On the node, `nodepw-agent check` says whether this is over."
        )
        return Finding(cause.code, cause.severity, message, fix)
    return info(cause.code, f"{message} {over}", "")


# Several names


def _lent_findings(nodes: Sequence[ClusterNode]) -> Iterator[Finding]:
    def put_back(names: Sequence[str]) -> Fix:
        return on_cluster("repair", "--put-back", *names, "--yes")

    if down := [node.name for node in nodes if not node.kubelet_in_touch]:
        yield info(
            "missing-secret",
            f"These names are lent while their Nodes are down: {some_of(down)}. Their Secrets are "
            "set aside, so whoever has the token can take the names.",
            ("To end that now: ", put_back(down)),
        )
    if returned := [node.name for node in nodes if node.kubelet_in_touch]:
        yield warning(
            "missing-secret",
            f"These names are still lent, although their Nodes report again: {some_of(returned)}. "
            "A running autoRepair puts their Secrets back within seconds.",
            ("Put them back: ", put_back(returned)),
        )


def _missing_secrets(bare: Sequence[ClusterNode]) -> Iterator[Finding]:
    # A repair of many leaves their agents so, until each has tried again.
    if len(awaited := [node.name for node in bare if is_down_agent(node)]) > 1:
        yield warning(
            "missing-secret",
            f"{len(awaited)} agents are down and have no Secret, so whoever has the token can "
            f"take their names: {some_of(awaited)}.",
            "Each agent creates its own at its next start or retry. Start those that are stopped.",
        )
        bare = [node for node in bare if not is_down_agent(node)]
    for node in bare:
        yield warning(
            "missing-secret",
            f"The Node {node.name} has no Secret: whoever has the token can take its name.",
            lines(
                f"The agent on {node.name} creates it at its next start or retry. Or do it now:",
                causes.replace_secret(advice.known_node(node)),
            ),
        )


def _many_refused(all_facts: Iterable[NameFacts], by_name: bool) -> dict[str, NameFacts]:
    """The names that may all be refused, as after an etcd restore. One alone is not many."""

    def may_be_refused(facts: NameFacts) -> bool:
        if not facts.secret_created:
            return False
        if by_name:
            return not facts.node or is_down_agent(facts.node)
        if facts.node:
            return is_down_for(facts.node, _SETTLING_SECONDS)
        return age(facts.secret_created) >= _SETTLING_SECONDS

    many = {facts.name: facts for facts in all_facts if may_be_refused(facts)}
    return many if len(many) > 1 else {}


def _one_command_for_many(many: Sequence[NameFacts], by_name: bool) -> Iterator[Finding]:
    if not many:
        return
    names = [facts.name for facts in many]
    message = (
        f"{len(many)} names have a Secret, and an agent's Node that is down or no Node: "
        f"{some_of(names)}. After an etcd restore or a re-image, such machines are refused for "
        "their passwords. The cluster cannot tell that from being switched off: only the agents' "
        "and the servers' logs show a refusal."
    )
    orphans = [] if all(facts.node for facts in many) else ["--orphans"]
    selection = names if by_name else ["--down-for", duration(_SETTLING_SECONDS), *orphans]
    fix = lines(
        "If they are refused:", causes.let_many_in(on_cluster("repair", *selection, "--yes"))
    )
    if not many[0].can_create_secrets:
        fix = "Keep the Secrets for now: they could not be created again. Mend that first."
    yield warning("secret-may-be-stale", message, fix)


def _etcd_findings(
    asked: Iterable[ClusterNode], nodes: Collection[ClusterNode]
) -> Iterator[Finding]:
    members = [node for node in nodes if _is_etcd_member(node)]
    for node in asked:
        if not node.is_etcd or node.kubelet_in_touch:
            continue
        if any(other.ready and _may_share_member(node, other) for other in nodes):
            continue  # It was renamed, and deleting this Node would remove the running member.
        # A renamed server has two Nodes for one member.
        place = EtcdPlace(
            members=len({each.etcd_member or each.name for each in members}),
            others_ready=len({each.etcd_member or each.name for each in members if each.ready}),
            was_removed_before=bool(node.etcd_removed_member),
            is_first=None if node.names_a_server is None else not node.names_a_server,
        )
        yield warning(
            "etcd-member",
            f"{node.name} is an etcd server, and is down. If its disk was wiped, etcd will still "
            'refuse its name, whatever its password: it logs "duplicate node name found".',
            remedy(causes.ETCD_NAME_TAKEN, advice.known_node(node)._replace(etcd=place)),
        )


def _is_etcd_member(node: ClusterNode) -> bool:
    """A server that rejoins keeps the annotation of its removal, but gets a new member name."""
    was_removed = node.etcd_removed_member and node.etcd_member in ("", node.etcd_removed_member)
    return node.is_etcd and not was_removed


def _may_share_member(node: ClusterNode, other: ClusterNode) -> bool:
    if node.etcd_member and other.etcd_member:
        return node.etcd_member == other.etcd_member
    return bool(node.machine_key) and node.machine_key == other.machine_key


def _duplicate_findings(nodes: Iterable[ClusterNode], about: Collection[str]) -> Iterator[Finding]:
    """One for each machine that has several Nodes, of which at least one is named in `about`."""
    machines = defaultdict(list)
    for node in nodes:
        machines[node.machine_key].append(node)
    for key, twins in machines.items():
        if not key or len(twins) == 1 or not any(node.name in about for node in twins):
            continue
        if all(node.ready for node in twins):
            yield info(
                "duplicate-node",
                f"These Nodes are all Ready and share {twins[0].machine}, so they are clones or "
                f"containers, or one was renamed just now: {', '.join(n.name for n in twins)}.",
                "Give each clone an id of its own. After a rename, audit again in a minute.",
            )
        else:
            listed = ", ".join(f"{n.name} ({'Ready' if n.ready else 'not Ready'})" for n in twins)
            message = f"One machine, with {twins[0].machine}, is behind several Nodes: {listed}."
            yield warning("duplicate-node", message, _after_rename(twins))


def _after_rename(twins: Sequence[ClusterNode]) -> Fix:
    def delete(*names: str) -> Fix:
        if any(node.is_etcd for node in twins):
            return (
                "Delete none of them yet: this is an etcd server. Deleting either Node removes the "
                "etcd member named in its annotations, which after a rename is the one that is "
                "running. Take an etcd snapshot, and first compare annotations and members."
            )
        return causes.delete_nodes(*names)

    silent = [node.name for node in twins if not node.ready]
    live = [node.name for node in twins if node.ready]
    real = [name for name in silent if not is_placeholder(name)]
    way_back = causes.take_name_back(KnownNode(real[0] if len(real) == 1 else "OLD-NAME"))
    # Nobody means a node to be called localhost.
    if real and len(live) == 1 and is_placeholder(live[0]):
        left_over = (f"Once it is back, {live[0]} is left over. ", delete(live[0]))
        return lines("It has lost its name. To go back:", numbered(*way_back, left_over))
    return lines(
        lines("If it was renamed by accident, go back:", numbered(*way_back)) if real else "",
        (
            "To keep the name that it uses now, check which that is (`nodepw-agent status` on it), "
            "and that no clone that is switched off uses another. ",
            delete(*silent) if len(live) == 1 else delete("OLD-NAME"),
        ),
    )


# With a fleet key


def _not_derived(
    fleet: Fleet,
    nodes: Mapping[str, ClusterNode],
    secrets: Sequence[PasswordSecret],
    progress: Progress,
) -> list[str]:
    def name_unless_derived(secret: PasswordSecret) -> str:
        node = nodes[secret.name.node]
        in_use = node.distro in (None, secret.name.distro)
        derived = not in_use or fleet.made(secret, base_names(node.name, node.with_node_id))
        return "" if derived else node.name

    paired = [secret for secret in secrets if secret.name.node in nodes]
    return sorted(set(on_all_cores(name_unless_derived, paired, progress)) - {""})


def _seed_findings(not_derived: Sequence[ClusterNode]) -> list[Finding]:
    if not not_derived:
        return []
    message = (
        "These nodes' Secrets are not for their derived password: "
        f"{', '.join(node.name for node in not_derived)}. So the fleet key would not bring them "
        "back after a re-image. Something else may, such as a TPM or a disk that is kept."
    )
    for survives, claim in ((True, "they would survive one"), (False, "one would lock them out")):
        names = [n.name for n in not_derived if n.report and n.report.survives_reimage is survives]
        if names:
            message += f" These report that {claim}: {some_of(names)}."
    fix = (
        "Check the key and --generation. To move nodes to the key, give each its seed, list them "
        "in a file, then run: ",
        on_cluster("repair", "--inventory", "FILE", "--fleet-key", "KEY"),
    )
    return [warning("seed-not-in-use", message, fix)]
