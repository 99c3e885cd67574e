"""What the cluster knows of a name: its Node, and the Secret that has its password's hash."""

import base64
import json
import re
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple, TypeVar

from nodepw_agent.agent.profiles import DISTROS
from nodepw_agent.cluster.api import (
    ApiClient,
    Document,
    KubectlFailed,
    in_parallel,
    list_names,
    list_objects,
)
from nodepw_agent.cluster.hashes import KEY_SIZE, SecretHash, parse_hash
from nodepw_agent.host.machine import is_real_uuid, other_byte_order
from nodepw_agent.server.report_format import NodeReport, report_on
from nodepw_agent.wording import age, parse_time

T = TypeVar("T")

NAMESPACE = "kube-system"
SECRETS_PATH = f"/api/v1/namespaces/{NAMESPACE}/secrets"
_INFIX = ".node-password."
_DELETE_OPTIONS = {"apiVersion": "v1", "kind": "DeleteOptions"}
_ANY_HASH = SecretHash(bytes(8), bytes(KEY_SIZE)).encoded()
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
    runs_agent: bool = False  # Its own arguments say so. A new Node has neither those nor a role.
    # Whether its configuration has `server`. A server with none founds a new cluster if re-imaged.
    names_a_server: bool | None = None
    is_cordoned: bool = False
    provider_id: str = ""
    boot_id: str = ""  # Its kubelet's word. It tells which machine is, or last was, the Node.
    # From the etcd.P.cattle.io annotations: node-name and removed-node-name.
    etcd_member: str = ""
    etcd_removed_member: str = ""  # While it is set, deleting the Node leaves the member.

    @property
    def down_since(self) -> datetime | None:
        return self.since if self.is_down else None

    def may_be_server(self, name_was_a_servers: bool) -> bool:
        return self.is_server or (name_was_a_servers and not self.runs_agent)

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


def is_down_agent(node: ClusterNode) -> bool:
    return node.is_down and not node.is_server


def is_down_for(node: ClusterNode, seconds: int) -> bool:
    return is_down_agent(node) and node.since is not None and age(node.since) >= seconds


def read_nodes(kubectl: ApiClient, selector: str = "") -> dict[str, ClusterNode]:
    found = list_objects(kubectl, NODES_PATH, label_selector=selector)
    return {node.name: node for node in map(describe, found)}


def read_named_nodes(kubectl: ApiClient, names: Iterable[str]) -> dict[str, ClusterNode]:
    """Those that exist. The cost does not depend on the cluster's size."""
    found = in_parallel(lambda name: read_node(kubectl, name), names)
    return {node.name: node for node in found if node}


def read_node(kubectl: ApiClient, name: str, selector: str = "") -> ClusterNode | None:
    # A list of one, so that the right to list Nodes is the only one needed.
    found = list_objects(kubectl, NODES_PATH, f"metadata.name={name}", selector)
    return next(map(describe, found), None)


def list_node_names(kubectl: ApiClient) -> list[str]:
    return list_names(kubectl, NODES_PATH)


def describe(document: Document) -> ClusterNode:
    metadata, status = document["metadata"], document.get("status") or {}
    about, annotations = status.get("nodeInfo") or {}, metadata.get("annotations") or {}
    conditions = {each.get("type"): each for each in status.get("conditions") or ()}
    readiness = conditions.get("Ready", {})
    since = readiness.get("lastTransitionTime")
    version, labels = about.get("kubeletVersion", ""), metadata.get("labels") or {}
    arguments = _published(annotations, "node-args", list)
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
        runs_agent=(arguments or [])[:1] == ["agent"],
        names_a_server=None if arguments is None else _names_a_server(arguments, annotations),
        is_cordoned=bool(spec.get("unschedulable")),
        provider_id=_one_word(spec.get("providerID", ""), 200),
        boot_id=_identifier(about.get("bootID", "")),
        etcd_member=etcd_member,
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


def _published(annotations: Document, key: str, kind: type[T]) -> T | None:
    """The agent publishes its environment and its arguments, those from its files included."""
    texts = (annotations.get(f"{distro}.io/{key}") for distro in DISTROS)
    try:
        published = json.loads(next(filter(None, texts), ""))
    except (ValueError, RecursionError):
        return None
    return published if isinstance(published, kind) else None


def _with_following(arguments: list[object]) -> Iterable[tuple[str, str]]:
    words = [word for argument in arguments for word in str(argument).lower().split("=", 1)]
    return zip(words, [*words[1:], ""], strict=False)


def _names_a_server(arguments: list[object], annotations: Document) -> bool:
    environment = _published(annotations, "node-env", dict) or {}
    return any(environment.get(f"{distro.upper()}_URL") for distro in DISTROS) or any(
        word in ("--server", "-server", "-s") and following
        for word, following in _with_following(arguments)
    )


def _with_node_id(arguments: list[object]) -> bool:
    enabled = False
    for word, following in _with_following(arguments):
        if word in ("--with-node-id", "-with-node-id"):
            enabled = following not in ("false", "f", "0")
    return enabled


class SecretName(NamedTuple):
    node: str
    distro: str

    def __str__(self) -> str:
        return f"{self.node}{_INFIX}{self.distro}"


class PasswordSecret(NamedTuple):
    name: SecretName
    document: Document

    @property
    def uid(self) -> str:
        return str(self.document["metadata"]["uid"])

    @property
    def created(self) -> str:
        return str(self.document["metadata"]["creationTimestamp"])

    @property
    def created_at(self) -> datetime:
        return parse_time(self.created)

    @property
    def encoded_hash(self) -> str:
        return str((self.document.get("data") or {}).get("hash") or "")

    def hash(self) -> SecretHash:
        """Raises `corrupt-hash`."""
        return parse_hash(base64.b64decode(self.encoded_hash).decode(errors="replace"))

    def manifest(self) -> Document:
        """What re-creates it. The owner is left out: if that Node has gone, so would the copy."""
        kept = ("name", "namespace", "labels", "annotations")
        metadata = {key: value for key, value in self.document["metadata"].items() if key in kept}
        return {**self.document, "metadata": metadata}


def parse_name(text: str) -> SecretName | None:
    """None for a name that no node password Secret has."""
    node, _, distro = text.rpartition(_INFIX)
    return SecretName(node, distro) if node and distro in DISTROS else None


def list_secret_names(kubectl: ApiClient) -> list[SecretName]:
    return [name for name in map(parse_name, list_names(kubectl, SECRETS_PATH)) if name]


def fetch_all_secrets(kubectl: ApiClient) -> dict[SecretName, PasswordSecret]:
    """Every node password Secret, in name order, and no other Secret's data."""
    names = list_secret_names(kubectl)
    found = {}
    for distro in {name.distro for name in names}:
        for document in list_objects(kubectl, SECRETS_PATH, f"type={_type(distro)}"):
            if name := parse_name(document["metadata"]["name"]):
                found[name] = _secret(name, document)
    # Older servers make Opaque Secrets, which only their names tell from unrelated ones.
    found |= fetch_secrets(kubectl, [name for name in names if name not in found])
    return dict(sorted(found.items()))


def fetch_secrets_of(kubectl: ApiClient, nodes: Iterable[str]) -> dict[SecretName, PasswordSecret]:
    """The Secrets of these nodes, whether they run RKE2 or K3s."""
    return fetch_secrets(
        kubectl, [SecretName(node, distro) for node in nodes for distro in DISTROS]
    )


def fetch_secrets(
    kubectl: ApiClient, names: Iterable[SecretName]
) -> dict[SecretName, PasswordSecret]:
    """Those that exist."""
    found = in_parallel(lambda name: fetch_secret(kubectl, name), names)
    return {secret.name: secret for secret in found if secret}


def fetch_secret(kubectl: ApiClient, name: SecretName) -> PasswordSecret | None:
    document = kubectl.find(f"{SECRETS_PATH}/{name}")
    return _secret(name, document) if document else None


def peek_secret(kubectl: ApiClient, name: SecretName) -> PasswordSecret | None:
    """Read it by a dry run of deleting it, which autoRepair's admission policy can limit by name.

    A delete answers with the whole Secret if a finalizer would keep it, and `Orphan` adds one.
    """
    options = {**_DELETE_OPTIONS, "dryRun": ["All"], "propagationPolicy": "Orphan"}
    try:
        # In the query too: if a gateway drops either one, the API server goes by the other.
        path = f"{SECRETS_PATH}/{name}?dryRun=All&propagationPolicy=Orphan"
        document = kubectl.request("DELETE", path, options)
    except KubectlFailed as failure:
        if failure.reason != "NotFound":
            raise
        return None
    if document["kind"] != "Secret":
        raise KubectlFailed(f"a dry run of deleting {name} did not return it")
    metadata = document["metadata"]
    metadata["finalizers"] = [each for each in metadata.get("finalizers", ()) if each != "orphan"]
    return _secret(name, document)


def new_manifest(name: SecretName, encoded_hash: str, node_uid: str = "") -> Document:
    """With the Node's UID, the Secret is deleted along with that Node, as a server's own is."""
    metadata: Document = {"name": str(name), "namespace": NAMESPACE}
    if node_uid:
        owner = {"apiVersion": "v1", "kind": "Node", "name": name.node, "uid": node_uid}
        metadata["ownerReferences"] = [owner]
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "type": _type(name.distro),
        "immutable": True,
        "data": {"hash": encoded_hash},
    }


def create_secret(kubectl: ApiClient, manifest: Document) -> bool:
    """False if there is one of that name already."""
    try:
        kubectl.request("POST", SECRETS_PATH, manifest)
    except KubectlFailed as failure:
        if failure.reason != "AlreadyExists":
            raise
        return False
    return True


def rehearse_create(
    kubectl: ApiClient, name: SecretName, encoded_hash: str = "", node_uid: str = ""
) -> KubectlFailed | None:
    """Why the API server would not create it, if it would not. Changes nothing."""
    manifest = new_manifest(name, encoded_hash or _ANY_HASH, node_uid)
    try:
        kubectl.request("POST", f"{SECRETS_PATH}?dryRun=All", manifest)
    except KubectlFailed as failure:
        # The server checks for a taken name last, so permissions and admission have passed.
        if failure.reason != "AlreadyExists" or blocking_webhook(failure.said):
            return failure
    return None


def blocking_webhook(said: str) -> str | None:
    match = re.search(r'(?:failed calling|admission) webhook "([^"]+)"', said)
    return match[1] if match else None


def delete_secret(kubectl: ApiClient, secret: PasswordSecret) -> bool:
    """Delete this very Secret. False if a later one has its name, which is left alone."""
    options = {**_DELETE_OPTIONS, "preconditions": {"uid": secret.uid}}
    try:
        kubectl.request("DELETE", f"{SECRETS_PATH}/{secret.name}", options)
    except KubectlFailed as failure:
        if failure.reason in ("NotFound", "Conflict"):
            return failure.reason == "NotFound"
        try:  # It may be only the answer that was lost.
            present = peek_secret(kubectl, secret.name)
        except KubectlFailed:
            raise failure from None
        if present and present.uid == secret.uid:
            raise
        return not present
    return True


def _type(distro: str) -> str:
    """Newer servers watch only Secrets of this type, and older ones ignore the type."""
    return f"{distro}.cattle.io/node-password"


def _secret(name: SecretName, document: Document) -> PasswordSecret:
    document["metadata"].pop("managedFields", None)  # Most of its memory, and of no use here.
    return PasswordSecret(name, {"apiVersion": "v1", "kind": "Secret", **document})
