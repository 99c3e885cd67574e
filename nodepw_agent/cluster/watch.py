"""`cluster repair --watch`: apply the rule of lending.py, again and again.

It works in rounds. A short watch of the Nodes tells which names to look at, and each of those is
then read anew. So what it remembers can delay a move, but never causes a wrong one.
"""

import random
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple, NoReturn

from nodepw_agent.agent.profiles import DISTROS
from nodepw_agent.cluster import advice, lending, model, repair
from nodepw_agent.cluster.api import (
    ApiClient,
    KubectlFailed,
    in_parallel,
)
from nodepw_agent.cluster.fleet import Progress
from nodepw_agent.cluster.lending import Copy, Entries, Ledger, Move, NameState
from nodepw_agent.cluster.model import ClusterNode, SecretName
from nodepw_agent.cluster.node_watch import NodeWatch
from nodepw_agent.cluster.plan import Choice, Step, decide, list_orphans
from nodepw_agent.findings import Finding, Problem, warning
from nodepw_agent.wording import count, now, time_text

_LONGEST_ROUND = 4
_NAMES_PER_ROUND = 64  # So that a Node which returns does not wait while thousands are lent.
_ANSWER_SECONDS = 65  # The API server itself gives up on a request after a minute.
_LONGEST_PAUSE = 30
_SERVERS_TURN = timedelta(seconds=12)  # Time for a server to try twice to create a Secret.
_NOBODY = SecretName("nodepw-agent-self-test", DISTROS[0])


class MaxDown(NamedTuple):
    number: int
    is_percent: bool

    def of(self, selected: int) -> int:
        """One is always allowed, or a pool of two could never replace a node."""
        return max(1, selected * self.number // 100 if self.is_percent else self.number)

    def __str__(self) -> str:
        return f"{self.number}{'%' * self.is_percent}"


class Watcher:
    def __init__(
        self,
        kubectl: ApiClient,
        choice: Choice,
        max_down: MaxDown | None,
        may_act: bool,
        log: Progress,
        set_ready: Callable[[bool], None],
    ) -> None:
        kubectl.timeout = _ANSWER_SECONDS
        self._kubectl, self._choice, self._max_down = kubectl, choice, max_down
        self._may_act, self._log, self._set_ready = may_act, log, set_ready
        self._down_for = timedelta(seconds=choice.seconds)
        self._retry = min(self._down_for, timedelta(seconds=_LONGEST_PAUSE))
        self._nodes = NodeWatch(kubectl, choice.selector, log)
        self._ledger = Ledger(kubectl)
        self._next_look: dict[str, datetime] = {}
        self._without_secret: set[str] = set()
        self._failing: set[str] = set()
        self._creatable_since: dict[str, datetime] = {}  # Dry runs for its Secret have passed.
        self._told: dict[str, str] = {}  # What was last said of each name.
        self._trouble: str | None = None  # Empty while it is Ready.
        self._self_test_due = self._orphans_due = now()

    def run(self) -> NoReturn:
        self._set_ready(False)
        round_seconds = min(max(self._choice.seconds // 10, 1), _LONGEST_ROUND)
        has_started, pause = False, 1
        while True:
            try:
                self._nodes.follow(round_seconds)
                has_started = True
                self._note_trouble(self._work())
                pause = 1
            except KubectlFailed as failure:
                # No second try mends a bad selector, or the wrong kubeconfig.
                if failure.reason in ("BadRequest", "Forbidden") and not has_started:
                    raise
                self._note_trouble(f"{failure.said}.")
                self._nodes.list_again()
                self._kubectl.close()
                time.sleep(pause * random.uniform(1, 1.2))
                pause = min(2 * pause, _LONGEST_PAUSE)
            except Problem as problem:
                self._note_trouble(str(problem))

    def _note_trouble(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._set_ready(not trouble)
            self._log(f"Not ready: {trouble}" if trouble else "Ready.")
        self._trouble = trouble

    def _work(self) -> str:
        """One round. Returns what keeps it from doing all of its work, if anything does."""
        entries = self._ledger.read()
        look = partial(self._look, entries, entries.by_name())
        states = [state for found in in_parallel(look, self._due(entries)) for state in found]
        by_move: dict[Move, list[NameState]] = {move: [] for move in Move}
        for state in states:
            by_move[self._next_move(state)].append(state)
        ended = by_move[Move.DROP_COPIES] + self._each(self._put_back, by_move[Move.PUT_BACK])
        if ended and self._may_act:
            self._ledger.drop(copy for state in ended for copy in state.copies)
        self._lend(by_move[Move.LEND])
        self._each(self._delete, by_move[Move.DELETE])
        if self._may_act:
            self._ledger.note_roles(self._nodes.servers, self._nodes.agents)
        self._test_rights()
        return (
            f"its last try failed for {count(len(self._failing), 'name')}." if self._failing else ""
        )

    def _due(self, entries: Entries) -> list[str]:
        present, nodes = now(), self._nodes
        if self._choice.orphans and present >= self._orphans_due:
            for name, _ in list_orphans(self._kubectl):
                nodes.deleted.setdefault(name, present)
                self._next_look.setdefault(name, present)
            self._orphans_due = present + self._down_for
        self._next_look.update(dict.fromkeys(nodes.changed, present))
        nodes.changed.clear()
        returned = {copy.name.node for copy in entries.copies}.difference(nodes.down)
        for name in returned:
            self._next_look.setdefault(name, present)
        due = [name for name, moment in self._next_look.items() if moment <= present]
        due.sort(key=lambda name: (name not in returned, self._next_look[name]))
        return due[:_NAMES_PER_ROUND]

    def _look(
        self, entries: Entries, copies: dict[SecretName, list[Copy]], name: str
    ) -> list[NameState]:
        """The name's RKE2 and K3s Secrets, as far as there is or was one."""
        nodes, names = self._nodes, [SecretName(name, distro) for distro in DISTROS]
        node = model.read_node(self._kubectl, name)
        has_copies = any(each in copies for each in names)
        if has_copies and not node:  # Perhaps while no watcher was running.
            nodes.deleted.setdefault(name, now())
        was_server = name in nodes.servers or name in entries.servers
        is_server = node.may_be_server(was_server) if node else was_server
        may_be_freed = not is_server and name in (nodes.selected if node else nodes.deleted)
        is_gone = not node or node.is_down
        if not (has_copies or (is_gone and may_be_freed)):
            self._forget(name)
            return []
        self._failing.discard(name)
        try:
            secrets = [model.peek_secret(self._kubectl, each) for each in names]
        except KubectlFailed as failure:
            self._fail(name, node, failure)
            return []
        (self._without_secret.discard if any(secrets) else self._without_secret.add)(name)
        # A Secret that is created from now on must wait `down_for` too, so no look is due before.
        self._next_look[name] = now() + (self._down_for if is_gone else timedelta())
        deleted = nodes.deleted.get(name)
        if not any(secrets) and deleted and now() > deleted + self._down_for:
            self._forget(name)
        return [
            NameState(each, node, secret, copies.get(each, ()), may_be_freed, deleted)
            for each, secret in zip(names, secrets, strict=True)
            if secret or each in copies
        ]

    def _forget(self, name: str) -> None:
        self._next_look.pop(name, None)
        self._told.pop(name, None)
        self._without_secret.discard(name)
        self._failing.discard(name)
        self._creatable_since.pop(name, None)
        self._nodes.deleted.pop(name, None)

    def _next_move(self, state: NameState) -> Move:
        name, move = state.name.node, lending.next_move(state, now(), self._down_for)
        if move is not Move.WAIT:
            self._look_again(name, now() + self._retry)  # In case this round does not get to it.
        elif free := lending.free_at(state, self._down_for):
            self._look_again(name, free)
            self._say_once(name, f"{_absence(state)}. Its name will be free at {time_text(free)}.")
        if move is Move.DROP_COPIES and self._may_act:
            why = "it has a Secret" if state.secret else "its Node was deleted"
            self._log(f"Dropping the copy of {state.name}: {why}.")
        return move

    def _put_back(self, state: NameState) -> bool:
        name = state.name.node
        if not self._may_act:
            self._say_once(name, f"Would put back {state.name}: {name} reports again.")
        elif not (lending.old_machine_reports(state) or self._server_had_its_turn(state)):
            return False
        elif lending.put_back(self._kubectl, state):
            message = f"Put back {state.name}: {name} reports again, and nobody claimed its name."
            self._tell(name, state.node, repair.PUT_BACK, message)
        return True

    def _server_had_its_turn(self, state: NameState) -> bool:
        """A server that cannot create a Secret lets the agent in, and tries again every 5 s.

        If that agent is a new machine's, our copy would lock it out by getting there first.
        """
        name = state.name.node
        repair.prepare(self._kubectl, _step(state))  # Raises while none can be created.
        self._look_again(name, now())
        return now() - self._creatable_since.setdefault(name, now()) > _SERVERS_TURN

    def _lend(self, states: Sequence[NameState]) -> None:
        if states and (crowd := self._too_many_down()):
            for state in states:
                self._hold_back(state.name.node, state.node, warning("max-down", crowd, ""))
            return
        states = self._each(self._may_delete, states)
        copies = {s.name: lending.copy_of(s.secret, s.node) for s in states if s.secret and s.node}
        if not copies:
            return
        try:
            self._ledger.set_aside(list(copies.values()))
        except Problem as problem:
            for state in states:
                self._fail(state.name.node, state.node, problem)
            return
        if lent := self._each(self._delete_secret, states):
            self._ledger.set_aside([copies[state.name] for state in lent])

    def _delete(self, state: NameState) -> bool:
        return self._may_delete(state) and self._delete_secret(state)

    def _may_delete(self, state: NameState) -> bool:
        name, step = state.name.node, _step(state)
        if step.finding:
            self._hold_back(name, state.node, step.finding)
            return False
        repair.prepare(self._kubectl, step)
        if not self._may_act:
            self._say_once(name, f"Would delete {state.name}: {_absence(state)}.")
        return self._may_act

    def _delete_secret(self, state: NameState) -> bool:
        name, node = state.name.node, state.node
        assert state.secret
        has_changed = repair.node_changed(self._kubectl, _step(state))
        if has_changed or not model.delete_secret(self._kubectl, state.secret):
            self._look_again(name, now())
            return False
        self._without_secret.add(name)
        message = f"Deleted {state.name}: {_absence(state)}. {repair.what_follows(node)}"
        self._tell(name, node, repair.DELETED, message)
        return True

    def _too_many_down(self) -> str:
        agents = self._nodes.selected - self._nodes.servers
        down = len(agents.intersection(self._nodes.down) - self._without_secret)
        if not self._max_down or down <= self._max_down.of(len(agents)):
            return ""
        return (
            f"{down} of {count(len(agents), 'agent')} are down and have their Secret, which is "
            f"more than --max-down {self._max_down} allows."
        )

    def _test_rights(self) -> None:
        """Dry runs, so that a missing right or a dead webhook shows before a node needs us."""
        if now() < self._self_test_due:
            return
        if failure := model.rehearse_create(self._kubectl, _NOBODY):
            raise Problem.of(advice.cannot_create(failure))
        model.peek_secret(self._kubectl, _NOBODY)
        self._ledger.rehearse()
        self._self_test_due = now() + self._retry

    def _each(
        self, action: Callable[[NameState], bool], states: Sequence[NameState]
    ) -> list[NameState]:
        """Those for which it returned True. A refusal for one name does not stop the others."""

        def attempt(state: NameState) -> bool:
            try:
                return action(state)
            except Problem as problem:
                self._fail(state.name.node, state.node, problem)
                return False

        results = list(in_parallel(attempt, states))
        return [state for state, is_done in zip(states, results, strict=True) if is_done]

    def _fail(self, name: str, node: ClusterNode | None, problem: Problem) -> None:
        self._failing.add(name)
        self._creatable_since.pop(name, None)
        self._hold_back(name, node, problem.finding)
        if node and node.kubelet_in_touch:  # It may be running with no Secret, so do not pause.
            self._look_again(name, now())
        if isinstance(problem, KubectlFailed) and not problem.reason:  # No answer came.
            self._nodes.list_again()

    def _hold_back(self, name: str, node: ClusterNode | None, why: Finding) -> None:
        self._next_look[name] = now() + self._retry
        if self._told.get(name) != why.code:
            message = f"Holding back for {name}. {why.message} [{why.code}]"
            self._tell(name, node, repair.HELD_BACK, message)
            self._told[name] = why.code

    def _look_again(self, name: str, moment: datetime) -> None:
        self._next_look[name] = min(moment, self._next_look.get(name, moment))

    def _say_once(self, name: str, message: str) -> None:
        if self._told.get(name) != message:
            self._told[name] = message
            self._log(message)

    def _tell(self, name: str, node: ClusterNode | None, reason: str, message: str) -> None:
        self._log(message)
        self._told.pop(name, None)
        if self._may_act and (
            failure := repair.post_event(self._kubectl, name, node, reason, message)
        ):
            self._log(f"The Event for {name} was not recorded: {failure.said}.")


def _step(state: NameState) -> Step:
    return decide(Step(state.name, "skip", state.secret, node=state.node))


def _absence(state: NameState) -> str:
    name, node = state.name.node, state.node
    since = node.down_since if node else state.node_deleted
    assert since
    return f"{name} has {'been down' if node else 'had no Node'} since {time_text(since)}"
