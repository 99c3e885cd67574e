"""Following the Nodes for `cluster repair --watch`: which are down, and which were deleted.

It follows all of them, so that one which leaves the selector is not taken for deleted, and still
gets a lent Secret back. Of a Node that is not down it keeps little more than the name.
"""

import time
from datetime import datetime, timezone

from nodepw_agent.cluster import model
from nodepw_agent.cluster.api import ApiClient, Document, list_names, list_pages
from nodepw_agent.cluster.fleet import Progress
from nodepw_agent.cluster.model import NODES_PATH, ClusterNode
from nodepw_agent.wording import count

_LIST_SECONDS = 3600  # Between lists, in case an etcd restore went unnoticed.


class NodeWatch:
    def __init__(self, kubectl: ApiClient, selector: str, log: Progress) -> None:
        self._kubectl, self._selector, self._log = kubectl, selector, log
        self.selected: set[str] = set()
        self.down: dict[str, ClusterNode] = {}
        self.deleted: dict[str, datetime] = {}  # Of those that were selected.
        self.servers: set[str] = set()  # One stays here until a Node of its name is an agent's.
        self.agents: set[str] = set()  # By their own word.
        self.changed: set[str] = set()  # The caller empties it.
        self._labels: dict[str, int] = {}  # A hash for each Node.
        self._version = ""
        self._list_due = self._list_allowed = 0.0

    def follow(self, seconds: int) -> None:
        """Take in that many seconds of changes, or list the Nodes if some may have been missed.

        A watch shows nothing of an etcd restore, and a gateway may answer anything meanwhile.
        """
        if time.monotonic() >= self._list_due or self._was_restored():
            self._list()
            return
        started = time.monotonic()
        for kind, document in self._kubectl.watch(NODES_PATH, self._version, seconds):
            name = document["metadata"].get("name", "")
            if kind == "DELETED":
                self._note_deleted(name)
            elif kind != "BOOKMARK" and self._note(document):
                self._select(name, self._has_the_labels(name))
            self._version = document["metadata"]["resourceVersion"]
        lasted = time.monotonic() - started
        time.sleep(max(0.0, seconds - lasted))  # Or a server that ends each at once is flooded.
        if self._kubectl.was_busy or not seconds - 0.5 < lasted < seconds + 2:
            self.list_again()

    def list_again(self) -> None:
        """For after anything unusual. A busy server is spared: lists take a tenth of the time."""
        self._list_due = min(self._list_due, self._list_allowed)

    def _has_the_labels(self, name: str) -> bool:
        return not self._selector or bool(model.read_node(self._kubectl, name, self._selector))

    def _was_restored(self) -> bool:
        nothing = next(
            list_pages(self._kubectl, NODES_PATH, "metadata.name=nodepw-agent-no-such-node")
        )
        return int(nothing["metadata"]["resourceVersion"]) < int(self._version)

    def _list(self) -> None:
        started, gone = time.monotonic(), set(self._labels)
        for page in list_pages(self._kubectl, NODES_PATH):
            self._version = page["metadata"]["resourceVersion"]
            for document in page.pop("items", None) or []:
                self._note(document)
                gone.discard(document["metadata"]["name"])
        for name in gone:
            self._note_deleted(name)
        selected = set(self._labels)
        if self._selector:
            selected &= set(list_names(self._kubectl, NODES_PATH, self._selector))
        for name in self._labels:
            self._select(name, name in selected)
        self._kubectl.was_busy, now = False, time.monotonic()
        self._list_due = now + _LIST_SECONDS
        self._list_allowed = now + 10 * (now - started)
        agents = self.selected - self.servers
        down = len(agents.intersection(self.down))
        self._log(f"Watching {count(len(agents), 'Node')} of agents, {down} down.")

    def _note(self, document: Document) -> bool:
        """True if it is new, or its labels have changed."""
        node = model.describe(document)._replace(report=None)
        name, before = node.name, self.down.pop(node.name, None)
        if node.is_server:
            self.servers.add(name)
            self.agents.discard(name)
        elif node.runs_agent:
            self.servers.discard(name)
            self.agents.add(name)
        if node.is_down:
            self.down[name] = node
        elif before and name in self.selected and name not in self.servers:
            self._log(f"{name} reports again.")
        if (before and before.state) != (node.state if node.is_down else None):
            self.changed.add(name)
        self.deleted.pop(name, None)
        labels = hash(frozenset((document["metadata"].get("labels") or {}).items()))
        if is_relabelled := self._labels.get(name) != labels:
            self._labels[name] = labels
            self.selected.discard(name)
        return is_relabelled

    def _select(self, name: str, is_selected: bool) -> None:
        (self.selected.add if is_selected else self.selected.discard)(name)
        if name in self.down:  # Also after each list, since its Secret may have been restored.
            self.changed.add(name)

    def _note_deleted(self, name: str) -> None:
        if name in self.selected:
            self.deleted[name] = datetime.now(timezone.utc)
        self.changed.add(name)
        self.selected.discard(name)
        self.agents.discard(name)
        self.down.pop(name, None)
        self._labels.pop(name, None)
