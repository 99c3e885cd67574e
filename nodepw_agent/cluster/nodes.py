"""What the cluster's Node objects say about the machines behind them."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from nodepw_agent.cluster import listing
from nodepw_agent.cluster.api import ApiClient, Document
from nodepw_agent.cluster.parallel import REQUESTS_AT_ONCE, in_parallel
from nodepw_agent.cluster.password_secrets import DISTROS
from nodepw_agent.cluster.wording import parse_time
from nodepw_agent.host.machine import is_real_uuid, other_byte_order
from nodepw_agent.supervisor.report_format import NodeReport, report_on

NODES_PATH = "/api/v1/nodes"
_UUID = "system UUID "
_ROLE = "node-role.kubernetes.io/"


class ClusterNode(NamedTuple):
    name: str
    ready: bool
    machine: str
    distro: str | None
    with_node_id: bool | None
    uid: str = ""  # Empty once the Node is being deleted.
    since: datetime | None = None  # When it last became Ready, or not Ready.
    # A kubelet that is in touch sets Ready to True or False. For a silent one it becomes Unknown.
    kubelet_in_touch: bool = False
    is_etcd: bool = False
    report: NodeReport | None = None
    is_windows: bool = False  # It has a password like any node, but nodepw-agent cannot run there.
    is_down: bool = False  # Ready is Unknown: its kubelet has stopped reporting.
    is_server: bool = False
    is_cordoned: bool = False
    provider_id: str = ""
    boot_id: str = ""  # Its kubelet's word. It tells which machine is, or last was, the Node.
    # From the etcd.P.cattle.io annotations: node-name, remove and removed-node-name.
    etcd_member: str = ""
    etcd_removal_asked: bool = False
    etcd_removed_member: str = ""  # While it is set, deleting the Node leaves the member.

    @property
    def runs_etcd(self) -> bool:
        return self.is_etcd

    @property
    def has_cloud_id(self) -> bool:
        """RKE2's and K3s's own providerID comes from the name, so it fits a new machine too."""
        return self.provider_id.partition("://")[0] not in ("", *DISTROS)

    @property
    def state(self) -> tuple[object, ...]:
        """Differs once the Node has been made anew, or has come up or gone down, even briefly."""
        return self.uid, self.ready, self.is_down, self.since

    @property
    def machine_key(self) -> str:
        """The same for two Nodes of one machine, even if firmware changed the UUID's byte order."""
        if not self.machine.startswith(_UUID):
            return self.machine
        return min(self.machine, _UUID + other_byte_order(self.machine.removeprefix(_UUID)))


def read_nodes(kubectl: ApiClient, selector: str = "") -> dict[str, ClusterNode]:
    found = listing.list_objects(kubectl, NODES_PATH, label_selector=selector)
    return {node.name: node for node in map(describe, found)}


def read_named_nodes(kubectl: ApiClient, names: Iterable[str]) -> dict[str, ClusterNode]:
    """Those that exist. The cost does not depend on the cluster's size."""
    found = in_parallel(lambda name: read_node(kubectl, name), names, REQUESTS_AT_ONCE)
    return {node.name: node for node in found if node}


def read_node(kubectl: ApiClient, name: str) -> ClusterNode | None:
    # A list of one, so that the right to list Nodes is the only one needed.
    found = listing.list_objects(kubectl, NODES_PATH, f"metadata.name={name}")
    return next(map(describe, found), None)


def list_node_names(kubectl: ApiClient) -> list[str]:
    return listing.list_names(kubectl, NODES_PATH)


def describe(document: Document) -> ClusterNode:
    metadata, status = document["metadata"], document.get("status") or {}
    about, annotations = status.get("nodeInfo") or {}, metadata.get("annotations") or {}
    conditions = {each.get("type"): each for each in status.get("conditions") or ()}
    readiness = conditions.get("Ready", {})
    since = readiness.get("lastTransitionTime")
    version, labels = about.get("kubeletVersion", ""), metadata.get("labels") or {}
    arguments = _arguments(annotations)
    spec, etcd_member = document.get("spec") or {}, _etcd_note(annotations, "node-name")
    is_etcd = f"{_ROLE}etcd" in labels or bool(etcd_member)
    return ClusterNode(
        name=metadata["name"],
        ready=readiness.get("status") == "True",
        machine=_machine(about),
        distro=next((distro for distro in DISTROS if f"+{distro}" in version), None),
        with_node_id=None if arguments is None else _with_node_id(arguments),
        uid="" if metadata.get("deletionTimestamp") else metadata["uid"],
        since=parse_time(since) if since else None,
        kubelet_in_touch=readiness.get("status") in ("True", "False"),
        is_etcd=is_etcd,
        report=report_on(document),
        is_windows=about.get("operatingSystem") == "windows",
        is_down=readiness.get("status") == "Unknown",
        is_server=is_etcd
        or any(f"{_ROLE}{role}" in labels for role in ("control-plane", "master"))
        or (arguments or [])[:1] == ["server"],
        is_cordoned=bool(spec.get("unschedulable")),
        provider_id=_one_word(spec.get("providerID", ""), 200),
        boot_id=_identifier(about.get("bootID", "")),
        etcd_member=etcd_member,
        etcd_removal_asked=_etcd_note(annotations, "remove").lower() == "true",
        etcd_removed_member=_etcd_note(annotations, "removed-node-name"),
    )


def _etcd_note(annotations: Document, key: str) -> str:
    notes = (annotations.get(f"etcd.{distro}.cattle.io/{key}") for distro in DISTROS)
    return _one_word(next(filter(None, notes), ""), 300)


def _machine(about: Document) -> str:
    # The firmware's id comes first: clones share a machine-id, and a re-image changes it.
    uuid = _identifier(about.get("systemUUID", ""))
    if is_real_uuid(uuid):
        return f"{_UUID}{uuid}"
    machine_id = _identifier(about.get("machineID", ""))
    return f"machine-id {machine_id}" if machine_id else ""


def _identifier(text: str) -> str:
    return _one_word(text.lower(), 64)


def _one_word(text: str, longest: int) -> str:
    """A node writes these itself. Without blanks, one cannot read as a sentence of ours."""
    return "_".join(text.split())[:longest]


def _arguments(annotations: Document) -> list[object] | None:
    """The agent publishes its arguments, those from its configuration files included."""
    published = (annotations.get(f"{distro}.io/node-args") for distro in DISTROS)
    try:
        arguments = json.loads(next(filter(None, published), ""))
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, list) else None


def _with_node_id(arguments: list[object]) -> bool:
    words = [word for argument in arguments for word in str(argument).lower().split("=", 1)]
    enabled = False
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in ("--with-node-id", "-with-node-id"):
            enabled = following not in ("false", "f", "0")
    return enabled
