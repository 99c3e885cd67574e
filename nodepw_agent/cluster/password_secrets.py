"""The Secrets in which the servers keep each node's password hash."""

import base64
import re
from collections.abc import Iterable
from typing import NamedTuple

from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.cluster import listing
from nodepw_agent.cluster.api import ApiClient, Document, KubectlFailed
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

    @property
    def is_whole(self) -> bool:
        """False for what `peek` returns, from which it could not be made again."""
        return "kind" in self.document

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


def list_names(kubectl: ApiClient) -> list[SecretName]:
    return [name for name in map(parse_name, listing.list_names(kubectl, _SECRETS_PATH)) if name]


def fetch_all(kubectl: ApiClient) -> dict[SecretName, PasswordSecret]:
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


def fetch_for(kubectl: ApiClient, nodes: Iterable[str]) -> dict[SecretName, PasswordSecret]:
    """The Secrets of these nodes, whether they run RKE2 or K3s."""
    return fetch(kubectl, [SecretName(node, distro) for node in nodes for distro in DISTROS])


def fetch(kubectl: ApiClient, names: Iterable[SecretName]) -> dict[SecretName, PasswordSecret]:
    """Those that exist."""
    found = in_parallel(lambda name: fetch_one(kubectl, name), names, REQUESTS_AT_ONCE)
    return {secret.name: secret for secret in found if secret}


def fetch_one(kubectl: ApiClient, name: SecretName) -> PasswordSecret | None:
    document = kubectl.find(f"{_SECRETS_PATH}/{name}")
    return _secret(name, document) if document else None


def peek(kubectl: ApiClient, name: SecretName) -> PasswordSecret | None:
    """Its UID and finalizers alone, by a dry run of deleting it. That needs no right to read it."""
    try:
        # In the body too: if a gateway drops either one, the API server goes by the other.
        options = {"apiVersion": "v1", "kind": "DeleteOptions", "dryRun": ["All"]}
        answer = kubectl.request("DELETE", f"{_SECRETS_PATH}/{name}?dryRun=All", options)
    except KubectlFailed as failure:
        if failure.reason != "NotFound":
            raise
        return None
    # The answer is a Status, or the Secret itself if a finalizer would keep it.
    about = answer["details"] if answer["kind"] == "Status" else answer["metadata"]
    return PasswordSecret(
        name, {"metadata": {key: about.get(key) for key in ("uid", "finalizers")}}
    )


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


def create(kubectl: ApiClient, manifest: Document) -> None:
    kubectl.request("POST", _SECRETS_PATH, manifest)


def rehearse_create(
    kubectl: ApiClient, name: SecretName, secret_hash: SecretHash | None = None, node_uid: str = ""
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


def delete(kubectl: ApiClient, secret: PasswordSecret) -> bool:
    """Delete this very Secret. False if a later one has its name, which is left alone."""
    options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": secret.uid}}
    try:
        kubectl.request("DELETE", f"{_SECRETS_PATH}/{secret.name}", options)
    except KubectlFailed as failure:
        if failure.reason in ("NotFound", "Conflict"):
            return failure.reason == "NotFound"
        try:  # It may be only the answer that was lost.
            present = fetch_one(kubectl, secret.name)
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
