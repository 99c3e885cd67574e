"""Lending the name of an agent that is down, and taking it back.

The API shows nothing when a server refuses an agent, so we can only guess that a down Node was
replaced. A wrong guess is made harmless: a copy of the Secret is set aside before it is deleted,
and is put back if the Node returns. `next_move` is the whole rule.
"""

import base64
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta, timezone
from enum import Enum, auto
from typing import NamedTuple

from nodepw_agent.agent.names import is_valid
from nodepw_agent.cluster import advice, model
from nodepw_agent.cluster.api import ApiClient, Document, KubectlFailed, in_parallel
from nodepw_agent.cluster.model import ClusterNode, PasswordSecret, SecretName
from nodepw_agent.findings import Fix, Problem, kubectl_command

LEDGER = "nodepw-agent-lent"  # The chart's role and policy have this name too.
_PATH = f"{model.SECRETS_PATH}/{LEDGER}"
_KEY = "lent.json"
_FORMAT = 1
_MOST_BYTES = 1 << 20  # Of any Secret.
_TRIES = 10
# Twice as long as the API server works on one request.
_DELETE_MAY_BE_UNDER_WAY = timedelta(minutes=2)


class Copy(NamedTuple):
    name: SecretName
    uid: str  # Of the Secret that it is a copy of.
    encoded_hash: str
    node_uid: str
    boot_id: str  # The Node's, when the name was lent.
    lent: datetime


class NameState(NamedTuple):
    """What the cluster shows for one Secret's name."""

    name: SecretName
    node: ClusterNode | None
    secret: PasswordSecret | None
    copies: Sequence[Copy] = ()  # Oldest first.
    may_be_freed: bool = True  # False for a server's name, and outside the selector.
    node_deleted: datetime | None = None


class Move(Enum):
    WAIT = auto()
    LEND = auto()  # Set a copy aside, then delete the Secret.
    PUT_BACK = auto()  # Then drop the copies.
    DROP_COPIES = auto()
    DELETE = auto()


def next_move(state: NameState, now: datetime, down_for: timedelta) -> Move:
    node, secret, copies = state.node, state.secret, state.copies
    if (free := free_at(state, down_for)) is not None:
        if now < free:
            return Move.WAIT
        return Move.LEND if node else Move.DELETE
    if not copies or (node and not node.kubelet_in_touch):
        return Move.WAIT
    if not secret:
        return Move.PUT_BACK if copy_to_put_back(state) else Move.DROP_COPIES
    # Another watcher, or a request of ours that got no answer, may be about to delete it.
    if any(
        copy.uid == secret.uid and now - copy.lent < _DELETE_MAY_BE_UNDER_WAY for copy in copies
    ):
        return Move.WAIT
    return Move.DROP_COPIES


def free_at(state: NameState, down_for: timedelta) -> datetime | None:
    """When its Secret is to go, if nothing changes.

    A new Secret may be a newcomer's, so that machine's kubelet gets the whole time to report.
    """
    gone = state.node.down_since if state.node else state.node_deleted
    if not (gone and state.secret and state.may_be_freed):
        return None
    return max(gone, state.secret.created_at) + down_for


def copy_to_put_back(state: NameState) -> Copy | None:
    """The copy for the machine that now reports as this Node. None if the Node was deleted.

    A newcomer whose kubelet never reported has not changed the Node's bootID. So the first copy
    with that bootID is the old machine's. With no such copy, the newest is the likeliest to fit.
    """
    node = state.node
    if not node or not (copies := [copy for copy in state.copies if copy.node_uid == node.uid]):
        return None
    return next((copy for copy in copies if copy.boot_id == node.boot_id), copies[-1])


def old_machine_reports(state: NameState) -> bool:
    """The Node reports, and has not booted since its name was lent. So it is no new machine."""
    node, copy = state.node, copy_to_put_back(state)
    return bool(node and copy and node.kubelet_in_touch and copy.boot_id == node.boot_id)


def copy_of(secret: PasswordSecret, node: ClusterNode) -> Copy:
    now = datetime.now(timezone.utc).replace(microsecond=0)
    return Copy(secret.name, secret.uid, secret.encoded_hash, node.uid, node.boot_id, now)


def put_back(kubectl: ApiClient, state: NameState) -> bool:
    """False if there is no copy for it, or if an agent has claimed the name just now."""
    if not (copy := copy_to_put_back(state)):
        return False
    manifest = model.new_manifest(copy.name, copy.encoded_hash, copy.node_uid)
    return model.create_secret(kubectl, manifest)


def lent_names(kubectl: ApiClient) -> dict[str, datetime]:
    """Each node whose Secret is set aside and has no successor, and when it was lent."""
    return {state.name.node: state.copies[-1].lent for state in open_loans(kubectl)}


def open_loans(kubectl: ApiClient) -> list[NameState]:
    """In name order."""
    copies = Ledger(kubectl).read().by_name()

    def look(name: SecretName) -> NameState:
        secret = model.fetch_secret(kubectl, name)
        return NameState(name, model.read_node(kubectl, name.node), secret, copies[name])

    states = in_parallel(look, sorted(copies))
    return [state for state in states if not state.secret and copy_to_put_back(state)]


class Entries(NamedTuple):
    copies: tuple[Copy, ...] = ()  # Oldest first.
    # A server's new Node has no role at first, and a deleted one has none. So we remember them.
    servers: frozenset[str] = frozenset()

    def by_name(self) -> dict[SecretName, list[Copy]]:
        found: dict[SecretName, list[Copy]] = {}
        for copy in self.copies:
            found.setdefault(copy.name, []).append(copy)
        return found


class Ledger:
    """Our own Secret, which has the copies. It exists only while it has something in it."""

    def __init__(self, kubectl: ApiClient) -> None:
        self._kubectl = kubectl
        self._version, self._encoded, self._entries = "", "", Entries()

    def read(self) -> Entries:
        document = self._kubectl.find(_PATH) or {}
        encoded = (document.get("data") or {}).get(_KEY, "")
        if encoded != self._encoded:
            self._entries, self._encoded = _decode(encoded), encoded
        self._version = document.get("metadata", {}).get("resourceVersion", "")
        return self._entries

    def set_aside(self, copies: Sequence[Copy]) -> None:
        """Call it before deleting, and again after: another watcher may have dropped a copy."""
        self._change(lambda entries: entries._replace(copies=_with_copies(entries.copies, copies)))

    def drop(self, copies: Iterable[Copy]) -> None:
        dropped = set(copies)

        def without(entries: Entries) -> Entries:
            return entries._replace(copies=tuple(c for c in entries.copies if c not in dropped))

        self._change(without)

    def note_roles(self, servers: Collection[str], agents: Collection[str]) -> None:
        def with_roles(entries: Entries) -> Entries:
            return entries._replace(servers=entries.servers.union(servers).difference(agents))

        if with_roles(self._entries) != self._entries:
            self._change(with_roles)

    def rehearse(self) -> None:
        """Raises if it could not be written. Changes nothing."""
        self._write(self.read(), "?dryRun=All")

    def _change(self, change: Callable[[Entries], Entries]) -> None:
        for _ in range(_TRIES):
            entries = self.read()
            if (changed := change(entries)) == entries or self._write(changed):
                return
        raise _unusable("something else keeps changing it", "Try again.")

    def _write(self, entries: Entries, query: str = "") -> bool:
        """False if it has changed since it was read."""
        secret: Document = {
            "metadata": {"name": LEDGER, "resourceVersion": self._version},
            "type": "Opaque",
            "data": {_KEY: _encode(entries)},
        }
        try:
            if not self._version:
                self._kubectl.request("POST", model.SECRETS_PATH + query, secret)
            elif entries != Entries() or query:
                self._kubectl.request("PUT", _PATH + query, secret)
            else:
                unchanged = {"preconditions": {"resourceVersion": self._version}}
                self._kubectl.request("DELETE", _PATH, unchanged)
        except KubectlFailed as failure:
            if failure.reason in ("Conflict", "AlreadyExists", "NotFound"):
                return False
            if model.blocking_webhook(failure.said):
                raise Problem.of(advice.cannot_create(failure, self._kubectl)) from None
            if not failure.reason:
                raise
            raise _unusable(failure.said, failure.finding.fix) from None
        return True


def _with_copies(earlier: Sequence[Copy], new: Sequence[Copy]) -> tuple[Copy, ...]:
    """Of a name's copies from one boot, only the first and the last could ever be put back."""
    copies = {copy.uid: copy for copy in (*earlier, *new)}.values()
    boots: dict[tuple[SecretName, str, str], list[Copy]] = {}
    for copy in copies:
        boots.setdefault((copy.name, copy.node_uid, copy.boot_id), []).append(copy)
    between = {copy for of_boot in boots.values() for copy in of_boot[1:-1]}
    return tuple(copy for copy in copies if copy not in between)


def _encode(entries: Entries) -> str:
    copies = [
        {
            "secret": str(copy.name),
            "uid": copy.uid,
            "hash": copy.encoded_hash,
            "node_uid": copy.node_uid,
            "boot_id": copy.boot_id,
            "lent": copy.lent.isoformat(),
        }
        for copy in entries.copies
    ]
    document = {"format": _FORMAT, "copies": copies, "servers": sorted(entries.servers)}
    content = json.dumps(document, separators=(",", ":")).encode()
    if len(content) > _MOST_BYTES:
        fix = "Delete the Nodes that are gone for good. Or select fewer Nodes at a time."
        raise _unusable("it is full", fix)
    return base64.b64encode(content).decode()


def _decode(encoded: str) -> Entries:
    if not encoded:
        return Entries()
    try:
        document = json.loads(base64.b64decode(encoded))
        if document["format"] != _FORMAT:
            raise _unusable("a later release wrote it", "Use that release.")
        return Entries(tuple(map(_copy, document["copies"])), frozenset(document["servers"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        delete = kubectl_command("-n", model.NAMESPACE, "delete", "secret", LEDGER)
        raise _unusable("it is damaged", ("Delete it, which loses the copies: ", delete)) from None


def _copy(fields: Document) -> Copy:
    # autoRepair's account may write these, and an administrator's command then acts on them.
    name = model.parse_name(fields["secret"])
    if not (name and is_valid(name.node)):
        raise ValueError
    texts = (str(fields[key]) for key in ("uid", "hash", "node_uid", "boot_id"))
    uid, encoded_hash, node_uid, boot_id = texts
    lent = datetime.fromisoformat(fields["lent"]).astimezone(timezone.utc)
    return Copy(name, uid, encoded_hash, node_uid, boot_id, lent)


def _unusable(why: str, fix: Fix) -> Problem:
    return Problem(
        "copies-unusable",
        f"No name can be lent. The copies go in the Secret {model.NAMESPACE}/{LEDGER}, but {why}.",
        fix,
    )
