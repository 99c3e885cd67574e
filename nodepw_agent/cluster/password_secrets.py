"""The Secrets in which the servers keep each node's password hash."""

import base64
import re
from collections.abc import Iterable
from typing import NamedTuple

from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.cluster import listing
from nodepw_agent.cluster.kubectl import Document, Kubectl, KubectlFailed
from nodepw_agent.cluster.parallel import REQUESTS_AT_ONCE, in_parallel
from nodepw_agent.cluster.secret_hash import KEY_SIZE, SecretHash, parse_hash

DISTROS = tuple(distro for distro, profile in PROFILES.items() if profile.has_password)
NAMESPACE = "kube-system"
_SECRETS_PATH = f"/api/v1/namespaces/{NAMESPACE}/secrets"
_INFIX = ".node-password."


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

    def hash(self) -> SecretHash:
        """Raises `corrupt-hash`."""
        encoded = (self.document.get("data") or {}).get("hash") or ""
        return parse_hash(base64.b64decode(encoded).decode(errors="replace"))

    def manifest(self) -> Document:
        """What re-creates it. The owner is left out: if that Node has gone, so would the copy."""
        kept = ("name", "namespace", "labels", "annotations")
        metadata = {key: value for key, value in self.document["metadata"].items() if key in kept}
        return {**self.document, "metadata": metadata}


def parse_name(text: str) -> SecretName | None:
    """None for a name that no node password Secret has."""
    node, _, distro = text.rpartition(_INFIX)
    return SecretName(node, distro) if node and distro in DISTROS else None


def list_names(kubectl: Kubectl) -> list[SecretName]:
    return [name for name in map(parse_name, listing.list_names(kubectl, _SECRETS_PATH)) if name]


def fetch_all(kubectl: Kubectl) -> dict[SecretName, PasswordSecret]:
    """Every node password Secret, in name order, and no other Secret's data."""
    names = list_names(kubectl)
    found = {}
    for distro in {name.distro for name in names}:
        for document in listing.list_objects(kubectl, _SECRETS_PATH, f"type={_type(distro)}"):
            if name := parse_name(document["metadata"]["name"]):
                found[name] = _secret(name, document)
    # Older servers make Opaque Secrets, which only their names tell from unrelated ones.
    found |= fetch(kubectl, [name for name in names if name not in found])
    return dict(sorted(found.items()))


def fetch_for(kubectl: Kubectl, nodes: Iterable[str]) -> dict[SecretName, PasswordSecret]:
    """The Secrets of these nodes, whether they run RKE2 or K3s."""
    return fetch(kubectl, [SecretName(node, distro) for node in nodes for distro in DISTROS])


def fetch(kubectl: Kubectl, names: Iterable[SecretName]) -> dict[SecretName, PasswordSecret]:
    """Those that exist."""
    found = in_parallel(lambda name: fetch_one(kubectl, name), names, REQUESTS_AT_ONCE)
    return {secret.name: secret for secret in found if secret}


def fetch_one(kubectl: Kubectl, name: SecretName) -> PasswordSecret | None:
    document = kubectl.find(f"{_SECRETS_PATH}/{name}")
    return _secret(name, document) if document else None


def new_manifest(name: SecretName, secret_hash: SecretHash, node_uid: str = "") -> Document:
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
        "data": {"hash": base64.b64encode(str(secret_hash).encode()).decode()},
    }


def create(kubectl: Kubectl, manifest: Document) -> None:
    kubectl.request("POST", _SECRETS_PATH, manifest)


def rehearse_create(
    kubectl: Kubectl, name: SecretName, secret_hash: SecretHash | None = None, node_uid: str = ""
) -> KubectlFailed | None:
    """Why the API server would not create it, if it would not. Changes nothing."""
    manifest = new_manifest(name, secret_hash or SecretHash(bytes(8), bytes(KEY_SIZE)), node_uid)
    try:
        kubectl.request("POST", f"{_SECRETS_PATH}?dryRun=All", manifest)
    except KubectlFailed as failure:
        # The server checks for a taken name last, so permissions and admission have passed.
        if failure.reason != "AlreadyExists" or blocking_webhook(failure.said):
            return failure
    return None


def blocking_webhook(said: str) -> str | None:
    match = re.search(r'(?:failed calling|admission) webhook "([^"]+)"', said)
    return match[1] if match else None


def delete(kubectl: Kubectl, secret: PasswordSecret) -> bool:
    """Delete this very Secret. False if a later one has its name, which is left alone."""
    options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": secret.uid}}
    try:
        kubectl.request("DELETE", f"{_SECRETS_PATH}/{secret.name}", options)
    except KubectlFailed:
        present = fetch_one(kubectl, secret.name)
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
