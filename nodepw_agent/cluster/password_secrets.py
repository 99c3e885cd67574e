"""The Secrets in which the servers keep each node's password hash."""

import base64
import re
from collections.abc import Iterable
from typing import NamedTuple

from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.cluster import listing
from nodepw_agent.cluster.kubectl import Document, Kubectl, KubectlFailed
from nodepw_agent.cluster.secret_hash import KEY_SIZE, SecretHash, parse_hash

DISTROS = tuple(distro for distro, profile in PROFILES.items() if profile.has_password)
_NAMESPACE = "kube-system"
_SECRETS_PATH = f"/api/v1/namespaces/{_NAMESPACE}/secrets"
_INFIX = ".node-password."
# Few enough to arrive within kubectl's deadline over a slow link.
_BATCH = 200
_CREATE = ("create", "--filename=-", "--validate=false")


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
        """What re-creates it. With an owner that has gone, it would be garbage collected."""
        kept = ("name", "namespace", "labels", "annotations")
        metadata = {key: value for key, value in self.document["metadata"].items() if key in kept}
        return {**self.document, "metadata": metadata}


def list_names(kubectl: Kubectl) -> list[SecretName]:
    rows = listing.list_names(kubectl, _SECRETS_PATH)
    return [name for name in map(_parse_name, rows) if name.node and name.distro in DISTROS]


def fetch(kubectl: Kubectl, names: Iterable[SecretName]) -> dict[SecretName, PasswordSecret]:
    """Those that exist. Named as arguments, kubectl would fetch only five a second."""
    wanted = [_reference(name) for name in names]
    found = {}
    for start in range(0, len(wanted), _BATCH):
        batch = {"apiVersion": "v1", "kind": "List", "items": wanted[start : start + _BATCH]}
        for document in kubectl.get("--filename=-", "--ignore-not-found", body=batch):
            name = _parse_name(document["metadata"]["name"])
            found[name] = PasswordSecret(name, document)
    return found


def fetch_one(kubectl: Kubectl, name: SecretName) -> PasswordSecret | None:
    return fetch(kubectl, [name]).get(name)


def new_manifest(name: SecretName, secret_hash: SecretHash) -> Document:
    # Newer servers watch only this type, and older ones ignore the type.
    return {
        **_reference(name),
        "type": f"{name.distro}.cattle.io/node-password",
        "immutable": True,
        "data": {"hash": base64.b64encode(str(secret_hash).encode()).decode()},
    }


def create(kubectl: Kubectl, manifest: Document) -> None:
    kubectl.run(*_CREATE, body=manifest)


def rehearse_create(
    kubectl: Kubectl, name: SecretName, secret_hash: SecretHash | None = None
) -> KubectlFailed | None:
    """Why the API server would not create it, if it would not. Changes nothing."""
    manifest = new_manifest(name, secret_hash or SecretHash(bytes(8), bytes(KEY_SIZE)))
    try:
        kubectl.run(*_CREATE, "--dry-run=server", body=manifest)
    except KubectlFailed as failure:
        # A taken name is noticed last, once permissions and admission have passed.
        if failure.reason != "AlreadyExists" or blocking_webhook(failure.said):
            return failure
    return None


def blocking_webhook(said: str) -> str | None:
    match = re.search(r'(?:failed calling|admission) webhook "([^"]+)"', said)
    return match[1] if match else None


def delete(kubectl: Kubectl, secret: PasswordSecret) -> bool:
    """Delete this very Secret. False if a later one has its name, which is left alone."""
    path = f"{_SECRETS_PATH}/{secret.name}"
    options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": secret.uid}}
    # Only --raw takes a precondition. Some releases of kubectl then drop the path of the server's
    # URL, which behind Rancher is what picks the cluster; others keep it.
    for attempt in dict.fromkeys([kubectl.server_path + path, path]):
        try:
            kubectl.run("delete", f"--raw={attempt}", "--filename=-", body=options)
            break
        except KubectlFailed as failure:
            present = fetch_one(kubectl, secret.name)
            if not present or present.uid != secret.uid:
                return not present
            if attempt == path or failure.reason not in ("NotFound", "Forbidden"):
                raise
    return True


def _parse_name(text: str) -> SecretName:
    node, _, distro = text.rpartition(_INFIX)
    return SecretName(node, distro)


def _reference(name: SecretName) -> Document:
    metadata = {"name": str(name), "namespace": _NAMESPACE}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
