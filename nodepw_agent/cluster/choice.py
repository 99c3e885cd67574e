"""Selecting Secrets by what has become of their Nodes: --down-for, --orphans and --selector."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from nodepw_agent.cluster import password_secrets
from nodepw_agent.cluster.api import ApiClient
from nodepw_agent.cluster.nodes import ClusterNode, list_node_names, read_nodes
from nodepw_agent.cluster.password_secrets import PasswordSecret, SecretName
from nodepw_agent.cluster.wording import age, duration, parse_time, some_of
from nodepw_agent.findings import Finding, info, warning

USUAL_SECONDS = 600  # Newer servers give a Secret this long to get its Node.


class Choice(NamedTuple):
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


def is_down_agent(node: ClusterNode) -> bool:
    return node.is_down and not node.is_server


def is_down_for(node: ClusterNode, seconds: int) -> bool:
    return is_down_agent(node) and node.since is not None and age(node.since) >= seconds


def choose(
    kubectl: ApiClient, choice: Choice, among: Collection[str] = ()
) -> list[tuple[PasswordSecret, ClusterNode | None]]:
    """In name order, each with its Node. With `among`, only the Secrets of those nodes."""
    nodes = {} if choice.down_for is None else read_nodes(kubectl, choice.selector)
    down = {name: node for name, node in nodes.items() if is_down_for(node, choice.seconds)}
    names = [SecretName(name, distro) for name in down for distro in password_secrets.DISTROS]
    names += list_orphans(kubectl) if choice.orphans else []
    wanted = set(among)
    found = password_secrets.fetch(kubectl, {n for n in names if not wanted or n.node in wanted})
    return [
        (secret, down.get(name.node))
        for name, secret in sorted(found.items())
        if name.node in down or age(parse_time(secret.created)) >= choice.seconds
    ]


def why_none(kubectl: ApiClient, choice: Choice, among: Collection[str]) -> Iterator[Finding]:
    """A choice that selects nothing may be a typo, or may only have come too early."""
    if choice.down_for is None:
        return
    nodes = read_nodes(kubectl, choice.selector)
    nodes = {name: node for name, node in nodes.items() if not among or name in among}
    if not nodes and (among or choice.selector):
        see = kubectl.command("kubectl", "get", "nodes", "--show-labels")
        yield warning("name-unknown", "No Node has those names or labels.", f"See the Nodes: {see}")
    down = [node for node in nodes.values() if is_down_agent(node)]
    if early := [node.name for node in down if not is_down_for(node, choice.seconds)]:
        message = (
            f"These agents are down, but not yet for {duration(choice.seconds)}: {some_of(early)}."
        )
        yield info("secret-may-be-stale", message, "Run this again later, or shorten --down-for.")


def list_orphans(kubectl: ApiClient) -> list[SecretName]:
    secrets = password_secrets.list_names(kubectl)
    # All of them: a Node that a selector leaves out still has its Secret.
    nodes = set(list_node_names(kubectl))
    return [name for name in secrets if name.node not in nodes]
