"""`cluster audit`: what is wrong on the cluster's side. It changes nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nodepw_agent.cluster import advice, causes, many_refused, password_secrets
from nodepw_agent.cluster.api import KubectlFailed
from nodepw_agent.cluster.causes import NameFacts
from nodepw_agent.cluster.duplicates import duplicate_findings
from nodepw_agent.cluster.events import FailedValidation, read_failures
from nodepw_agent.cluster.fleet import Fleet, Progress, base_names, on_all_cores
from nodepw_agent.cluster.known_names import KnownNames
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.nodes import ClusterNode, read_nodes
from nodepw_agent.cluster.password_secrets import DISTROS, PasswordSecret, SecretName
from nodepw_agent.cluster.wording import MOST_NAMED, some_of
from nodepw_agent.findings import Finding, info, warning

# Findings come in this order, and the rest after them.
_ORDER = ("corrupt-hash", "orphan-secret", "missing-secret")


class Audit(NamedTuple):
    """With names, the counts and lists cover those names alone."""

    nodes: int
    secrets: int
    not_derived: list[str] | None
    findings: list[Finding]
    not_ready: Sequence[str] = ()
    can_create: bool | None = None  # None if the dry run was not permitted.
    read_events: bool = True
    named: Sequence[NameFacts] = ()


def audit(
    kubectl: Kubectl, fleet: Fleet | None, progress: Progress, names: Sequence[str] = ()
) -> Audit:
    # Nodes first: a Secret precedes its Node, so one that joins now is not thought to lack it.
    # All of them even for one name, since its machine may be here under another.
    all_nodes = read_nodes(kubectl)
    if names:
        names, secrets, name_findings = _look_up(kubectl, names, all_nodes)
        nodes = {name: all_nodes[name] for name in names if name in all_nodes}
    else:
        secrets, name_findings = list(password_secrets.fetch_all(kubectl).values()), []
        nodes = all_nodes
    can_create, creation_findings = _try_creating(kubectl, secrets, bool(names))
    failures, event_findings = _read_events(kubectl)
    all_facts = _by_name(names, nodes, secrets, failures)
    many = many_refused.select(all_facts, by_name=bool(names))
    awaited, faults = many_refused.awaited(all_facts)
    for facts in all_facts:
        found = list(causes.faults(kubectl, facts, can_create))
        if facts.name in awaited:
            found = [each for each in found if each.code != "missing-secret"]
        # An event may be stale, so it does not settle why a Node is down now.
        settled = any(each.code in ("corrupt-hash", "node-rejected") for each in found)
        if facts.name in many:
            found = [many_refused.without_own_command(facts, each) for each in found]
        elif names and not settled and (not facts.is_ready or _are_harmless(found)):
            found += causes.likely_cause(kubectl, facts, can_create)
        faults += found
    faults.sort(key=lambda each: _ORDER.index(each.code) if each.code in _ORDER else len(_ORDER))
    not_derived = _not_derived(fleet, nodes, secrets, progress) if fleet else None
    findings = [
        *name_findings,
        *creation_findings,
        *faults,
        *duplicate_findings(kubectl, all_nodes.values(), nodes),
        *event_findings,
        *_seed_findings(kubectl, [nodes[name] for name in not_derived or ()]),
        *many_refused.closing(kubectl, list(many.values()), bool(names), can_create),
    ]
    not_ready = [node.name for node in nodes.values() if not node.ready]
    named = all_facts if names else []
    return Audit(
        len(nodes),
        len(secrets),
        not_derived,
        findings,
        not_ready,
        can_create,
        not event_findings,
        named,
    )


def _look_up(
    kubectl: Kubectl, asked: Sequence[str], nodes: Mapping[str, ClusterNode]
) -> tuple[list[str], list[PasswordSecret], list[Finding]]:
    """A log shows the host name, so one that matches nothing stands for that host's other names."""
    known = KnownNames(kubectl)
    secrets = password_secrets.fetch_for(kubectl, asked)
    present = {*nodes, *(name.node for name in secrets)}
    names: list[str] = []
    findings: list[Finding] = []
    for name in asked:
        if name in present:
            names.append(name)
        elif 0 < len(others := known.same_host(name)) <= MOST_NAMED:
            names += others
            secrets |= password_secrets.fetch_for(kubectl, others)
            message = (
                f"The cluster has nothing called {name}, so this looks at {some_of(others)}, "
                "which may be the same host with another domain or id."
            )
            findings.append(info("name-unknown", message, ""))
        else:
            names.append(name)
            findings.append(known.unknown(name))
    return list(dict.fromkeys(names)), list(secrets.values()), findings


def _by_name(
    names: Sequence[str],
    nodes: Mapping[str, ClusterNode],
    secrets: Iterable[PasswordSecret],
    failures: Iterable[FailedValidation],
) -> list[NameFacts]:
    secrets_of: dict[str, list[PasswordSecret]] = {}
    failures_of: dict[str, list[FailedValidation]] = {}
    for secret in secrets:
        secrets_of.setdefault(secret.name.node, []).append(secret)
    for failure in failures:
        failures_of.setdefault(failure.node, []).append(failure)
    return [
        NameFacts(name, nodes.get(name), secrets_of.get(name, []), failures_of.get(name, []))
        for name in names or sorted({*nodes, *secrets_of, *failures_of})
    ]


def _are_harmless(findings: Iterable[Finding]) -> bool:
    return all(finding.severity == "info" for finding in findings)


def _try_creating(
    kubectl: Kubectl, secrets: Sequence[PasswordSecret], by_name: bool
) -> tuple[bool | None, list[Finding]]:
    """A dry run, which webhooks and policies see as they would a server's create."""
    name = secrets[0].name if secrets else SecretName("", DISTROS[0])
    if not (by_name and secrets):
        name = name._replace(node="nodepw-agent-audit")
    if not (failure := password_secrets.rehearse_create(kubectl, name)):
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
    try:
        return read_failures(kubectl), []
    except KubectlFailed as failure:
        unread = warning(
            "audit-incomplete",
            f"Validation events were not read: {failure.said}.",
            "Run it again in a context that may list events.",
        )
        return [], [unread]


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


def _seed_findings(kubectl: Kubectl, not_derived: Sequence[ClusterNode]) -> list[Finding]:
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
    move = ("nodepw-agent", "cluster", "repair", "--inventory", "FILE", "--fleet-key", "KEY")
    fix = (
        "Check the key and --generation. To move nodes to the key, give each its seed, list them "
        f"in a file, then run: {kubectl.command(*move)}"
    )
    return [warning("seed-not-in-use", message, fix)]
