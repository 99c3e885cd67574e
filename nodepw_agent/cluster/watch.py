"""`cluster repair --watch`: follow the Nodes, and do what the rules in outages.py say.

It works in rounds. Each is one short watch that the API server itself ends, which shows that the
Nodes are known as they are now. Only such a round moves the clock, and only after one does it act.
"""

import random
import time
from typing import NoReturn

from nodepw_agent.cluster import node_events, password_secrets
from nodepw_agent.cluster.api import ApiClient, KubectlFailed
from nodepw_agent.cluster.choice import Choice, list_orphans
from nodepw_agent.cluster.fleet import Progress
from nodepw_agent.cluster.listing import Listing
from nodepw_agent.cluster.nodes import NODES_PATH, ClusterNode, describe, read_node
from nodepw_agent.cluster.outages import (
    MaxDown,
    Move,
    Outage,
    after_change,
    after_look,
    count_down,
    next_move,
)
from nodepw_agent.cluster.password_secrets import DISTROS, PasswordSecret, SecretName
from nodepw_agent.cluster.plan import Step, decide
from nodepw_agent.cluster.repair import rehearse, repair, signals_held
from nodepw_agent.cluster.wording import count, duration
from nodepw_agent.findings import Finding
from nodepw_agent.host.deadline import Deadline

_LONGEST_ROUND = 10
_WORK_SECONDS = 5  # After this long, what a round has shown counts as stale.
_ANSWER_SECONDS = 30
_LONGEST_PAUSE = 30
# The API server's reasons that no second try will mend.
_MISTAKES = ("BadRequest", "Forbidden")


class Watcher:
    def __init__(
        self, kubectl: ApiClient, choice: Choice, max_down: MaxDown, may_act: bool, log: Progress
    ) -> None:
        # A request that was held up is not sent again: the next round decides anew.
        kubectl.timeout, kubectl.patience = _ANSWER_SECONDS, 0
        self._kubectl, self._choice, self._max_down = kubectl, choice, max_down
        self._may_act, self._log = may_act, log
        self._listing = Listing(kubectl, NODES_PATH, label_selector=choice.selector)
        self._agents: dict[str, ClusterNode] = {}
        self._servers: set[str] = set()  # By name. One stays here when its Node is deleted.
        self._outages: dict[str, Outage] = {}
        self._told: dict[str, str] = {}  # The cause that each name was last held back for.
        self._unsent: list[tuple[str, ClusterNode | None, str, str]] = []
        self._now = self._orphans_due = 0.0

    def run(self) -> NoReturn:
        has_started = is_listed = False
        failures = 0
        while True:
            try:
                if not is_listed:
                    self._list()
                    has_started = is_listed = True
                if self._follow():
                    self._work()
                if failures:
                    self._log("The API server answers again.")
                failures = 0
            except KubectlFailed as failure:
                if failure.reason in _MISTAKES and not has_started:
                    raise
                failures += 1
                pause = max(failure.retry_after, min(2 ** min(failures - 1, 5), _LONGEST_PAUSE))
                self._log(f"Not watching, and trying again in {pause} s: {failure.said}.")
                # Unless the server was merely busy, it may be back with a restored etcd.
                is_listed = is_listed and bool(failure.retry_after)
                self._kubectl.close()
                time.sleep(pause * random.uniform(1, 1.2))

    def _list(self) -> None:
        # Each page is asked for again if need be, or a busy server would never get to the last.
        self._kubectl.patience = _ANSWER_SECONDS
        try:
            nodes = {node.name: node for node in map(describe, self._listing.objects())}
        finally:
            self._kubectl.patience = 0
        for name in self._agents.keys() - nodes.keys():
            self._note(self._agents[name], has_left=True)
        for node in nodes.values():
            self._note(node, has_left=False)
        self._log(
            f"Watching {count(len(self._agents), 'Node')} of agents, "
            f"{count_down(self._outages)} down."
        )

    def _follow(self) -> bool:
        """One round's watch. False if it was cut short, and so shows nothing."""
        seconds = min(max(self._choice.seconds // 10, 1), _LONGEST_ROUND)
        started = time.monotonic()
        for document, has_left in self._listing.changes(seconds):
            self._note(describe(document), has_left)
        lasted = time.monotonic() - started
        time.sleep(max(0.0, 0.5 - lasted))  # Or a server that ends each at once is flooded.
        self._now += min(lasted, seconds)
        # One that took too long was not read as it came, as when this process was suspended.
        return 0.9 <= lasted <= seconds + _WORK_SECONDS

    def _note(self, node: ClusterNode, has_left: bool) -> None:
        name, before = node.name, self._outages.get(node.name)
        outage = after_change(before, node, has_left, self._now)
        if outage and has_left and self._choice.selector and read_node(self._kubectl, name):
            outage = None  # It was not deleted: it only lost its labels.
        (self._servers.add if node.is_server else self._servers.discard)(name)
        if has_left or node.is_server:
            self._agents.pop(name, None)
        else:
            self._agents[name] = node._replace(report=None)
        if outage is not before:
            self._forget(name)
            if outage:
                self._outages[name] = outage

    def _forget(self, name: str) -> None:
        self._outages.pop(name, None)
        self._told.pop(name, None)

    def _work(self) -> None:
        fresh = Deadline(_WORK_SECONDS)
        self._send_events(fresh)
        down, selected = count_down(self._outages), len(self._agents)
        too_many = down > self._max_down.of(selected)
        crowd = (
            f"{down} of {count(selected, 'agent')} are down, which is more than --max-down "
            f"{self._max_down} allows. That may be a partition, and not a replacement."
        )
        # Those that have waited longest come first, in case there is not time for all.
        for name in sorted(self._outages, key=lambda each: self._outages[each].looked):
            move = self._next_move(name, too_many)
            if move is Move.HOLD:
                self._hold_back(name, "max-down", crowd)
            elif move is Move.LOOK and fresh.remaining:
                secrets = self._look(name)
                is_due = secrets is not None and self._next_move(name, too_many) is Move.DELETE
                if is_due and fresh.remaining:
                    self._free(name, secrets or [], fresh)
        self._send_events(fresh)
        if self._choice.orphans and self._now >= self._orphans_due:
            self._orphans_due = self._now + self._choice.seconds
            for orphan in list_orphans(self._kubectl):
                if orphan.node not in self._servers:
                    self._outages.setdefault(orphan.node, Outage(None, self._now))

    def _next_move(self, name: str, too_many: bool) -> Move:
        outage = self._outages[name]
        move, self._outages[name] = next_move(outage, self._now, self._choice.seconds, too_many)
        return move

    def _look(self, name: str) -> list[PasswordSecret] | None:
        """The name's Secrets, or None if the API server refuses even a dry run."""
        outage = self._outages[name]
        try:
            found = [password_secrets.peek(self._kubectl, SecretName(name, d)) for d in DISTROS]
        except KubectlFailed as failure:
            if failure.retry_after or not failure.reason:
                raise
            self._outages[name] = outage._replace(looked=self._now)
            self._hold_back(name, "look", f"Its Secret could not be deleted: {failure.said}.")
            return None
        secrets = [secret for secret in found if secret]
        self._outages[name] = after_look(outage, frozenset(s.uid for s in secrets), self._now)
        return secrets

    def _free(self, name: str, secrets: list[PasswordSecret], fresh: Deadline) -> None:
        node, length = self._outages[name].node, duration(self._choice.seconds)
        why = (
            f"{name} has been down for {length}" if node else f"{name} has had no Node for {length}"
        )
        if secrets and node and node_events.has_deletion_event(self._kubectl, node):
            self._log(f"Keeping the Secret of {name}: one was deleted in this outage already.")
            secrets = []
        steps = [decide(self._kubectl, Step(s.name, "skip", s, node=node)) for s in secrets]
        refusal = next((step.finding for step in steps if not step.is_change), None)
        if refusal := refusal or rehearse(self._kubectl, steps).failure:
            return self._hold_back(name, refusal.code, refusal.message)
        if steps and not self._may_act:
            self._log(f"Would delete {_names(steps)}, with --yes: {why}.")
        elif steps:
            if not fresh.remaining:
                return None
            if failure := self._delete(name, steps, why):
                return self._hold_back(name, failure.code, failure.message)
        self._outages[name] = self._outages[name]._replace(is_settled=True)
        return None if node else self._forget(name)

    def _delete(self, name: str, steps: list[Step], why: str) -> Finding | None:
        with signals_held():  # So that no deletion goes untold.
            result = repair(self._kubectl, steps, lambda _line: None)
            if result.done:
                message = (
                    f"Deleted {_names(result.done)}: {why}. The next agent to use the name "
                    "registers its password."
                )
                self._tell(name, node_events.DELETED, message)
        return result.failure or next(iter(result.passed_over), None)

    def _hold_back(self, name: str, cause: str, why: str) -> None:
        if self._told.get(name) != cause:
            self._told[name] = cause
            self._tell(name, node_events.HELD_BACK, f"Holding back for {name}. {why}")

    def _tell(self, name: str, reason: str, message: str) -> None:
        self._log(message)
        if self._may_act:
            self._unsent.append((name, self._outages[name].node, reason, message))

    def _send_events(self, fresh: Deadline) -> None:
        """One that cannot be sent now is kept for the next round, unless it was refused."""
        while self._unsent and fresh.remaining:
            try:
                node_events.post_event(self._kubectl, *self._unsent[0])
            except KubectlFailed as failure:
                if failure.retry_after or not failure.reason:
                    raise
                self._log(f"The Event for {self._unsent[0][0]} was refused: {failure.said}.")
            del self._unsent[0]


def _names(steps: list[Step]) -> str:
    return " and ".join(str(step.name) for step in steps)
