"""What the cluster's Node objects say about the machines behind them."""

import json
from typing import NamedTuple

from nodepw_agent.cluster.kubectl import Document, Kubectl
from nodepw_agent.cluster.password_secrets import DISTROS
from nodepw_agent.host.machine import is_real_uuid


class ClusterNode(NamedTuple):
    name: str
    ready: bool
    machine: str
    distro: str | None
    with_node_id: bool | None


def read_nodes(kubectl: Kubectl) -> dict[str, ClusterNode]:
    return {node.name: node for node in map(_describe, kubectl.get("nodes"))}


def _describe(document: Document) -> ClusterNode:
    status = document.get("status") or {}
    about = status.get("nodeInfo") or {}
    conditions = {each.get("type"): each.get("status") for each in status.get("conditions") or ()}
    version = about.get("kubeletVersion", "")
    return ClusterNode(
        name=document["metadata"]["name"],
        ready=conditions.get("Ready") == "True",
        machine=_machine(about),
        distro=next((distro for distro in DISTROS if f"+{distro}" in version), None),
        with_node_id=_with_node_id(document["metadata"].get("annotations") or {}),
    )


def _machine(about: Document) -> str:
    # The firmware's id comes first: clones share a machine-id, and a re-image changes it.
    uuid = about.get("systemUUID", "").strip().lower()
    if is_real_uuid(uuid):
        return f"system UUID {uuid}"
    machine_id = about.get("machineID", "").strip().lower()
    return f"machine-id {machine_id}" if machine_id else ""


def _with_node_id(annotations: Document) -> bool | None:
    """The agent publishes its arguments, those from its configuration files included."""
    published = (annotations.get(f"{distro}.io/node-args") for distro in DISTROS)
    try:
        arguments = json.loads(next(filter(None, published), ""))
    except (ValueError, RecursionError):
        return None
    if not isinstance(arguments, list):
        return None
    words = [word for argument in arguments for word in str(argument).lower().split("=", 1)]
    enabled = False
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in ("--with-node-id", "-with-node-id"):
            enabled = following not in ("false", "f", "0")
    return enabled
