"""Carrying out a repair's plan, so that nothing is deleted that could not be created again."""

import json
import os
import secrets
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from nodepw_agent import causes
from nodepw_agent.cluster import advice, lending, model
from nodepw_agent.cluster.api import ApiClient, Document, KubectlFailed, in_parallel
from nodepw_agent.cluster.fleet import Progress
from nodepw_agent.cluster.lending import Ledger, NameState
from nodepw_agent.cluster.model import ClusterNode, PasswordSecret, SecretName
from nodepw_agent.cluster.plan import Derived, FromNode, Given, Step
from nodepw_agent.findings import Finding, Problem, error, kubectl_command, on_cluster
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.wording import count, now, time_text

# The reasons of our Events.
DELETED = "NodePasswordSecretDeleted"
PUT_BACK = "NodePasswordSecretPutBack"
HELD_BACK = "NodePasswordRepairHeldBack"

_ROUNDS = 5
_RETRY_SECONDS = 5
_LOANS_LOOKED_AT_PER_SECOND = 20


class Interruption:
    """The first signal only asks the run to stop, in good order. A second Ctrl-C ends it."""

    def __init__(self) -> None:
        self.status = 0  # The exit status that the signal calls for.

    @contextmanager
    def watching(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._note) for number in heeded}
        try:
            with suppress(KeyboardInterrupt):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def pause(self, seconds: float) -> bool:
        """Sleep. False as soon as a signal has come."""
        deadline = Deadline(seconds)
        while deadline.remaining and not self.status:
            time.sleep(min(deadline.remaining, 0.1))
        return not self.status

    def _note(self, number: int, _frame: object) -> None:
        if not self.status:
            self.status = 128 + number
            with suppress(OSError):  # Not `print`, which the signal may have interrupted.
                os.write(2, b"Stopping in good order. Ctrl-C again ends it at once.\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


class Repair:
    """One run by hand. However it ends, its attributes say what was done."""

    def __init__(self, kubectl: ApiClient, progress: Progress) -> None:
        self._kubectl, self._progress = kubectl, progress
        self._ledger = Ledger(kubectl)
        self._old_secrets: list[PasswordSecret] = []
        self.interruption = Interruption()
        self.done: list[Step] = []
        self.findings: list[Finding] = []
        self.saved = ""  # The file that has the old Secrets.
        self.still_lent: list[SecretName] = []
        self.got_in: list[str] = []
        self.put_back: list[str] = []

    def carry_out(self, changes: Sequence[Step], lend_for: int) -> None:
        """Stops at the first failure, whose cause would meet the remaining nodes too."""
        self._old_secrets = [step.old for step in changes if step.old]
        loans = [step for step in changes if step.is_loan]
        self.still_lent = [step.name for step in loans if not step.old]
        copies = {s.name: lending.copy_of(s.old, s.node) for s in loans if s.old and s.node}
        try:
            if copies:
                self._ledger.set_aside(list(copies.values()))
            self._change([step for step in changes if step.old or not step.is_loan])
        except Problem as problem:
            self.findings.append(problem.finding)
        if not loans:
            return
        lent = set(self.still_lent)
        with suppress(Problem):  # Keeping the ledger tidy must not hold up putting Secrets back.
            self._ledger.set_aside([copy for name, copy in copies.items() if name in lent])
            # A watcher may have deleted a Secret that this run did not reach, and needs that copy.
            untouched = model.fetch_secrets(self._kubectl, copies.keys() - lent)
            self._ledger.drop(
                copies[name] for name, secret in untouched.items() if secret.uid == copies[name].uid
            )
        try:
            self._end_loans(0 if self.findings and not self.done else lend_for)
        except Problem as problem:
            self.findings.append(problem.finding)
        self.done += [s for s in loans if not s.old and s.name.node in self.put_back]

    def _change(self, changes: Sequence[Step]) -> None:
        for number, step in enumerate(changes, 1):
            if self.interruption.status:
                return
            manifest = prepare(self._kubectl, step)
            if not manifest and (change := node_changed(self._kubectl, step)):
                self.findings.append(change)
                continue
            if step.old and not self.saved:
                self._save(step.name)
            if manifest:
                self._replace(step, manifest)
            else:
                self._delete(step)
            self.done.append(step)
            self._progress(f"[{number}/{len(changes)}] {step.action}d {step.name}")

    def _delete(self, step: Step) -> None:
        assert step.old
        if step.is_loan:  # From now, since a request that gets no answer may still take effect.
            self.still_lent.append(step.name)
        if not model.delete_secret(self._kubectl, step.old):
            raise Problem(
                "secret-contested",
                f"{step.name} was created anew since the plan was made, and was left as it is.",
                "See whether the node has joined. If not, stop its agent and run this again.",
            )
        follows = what_follows(step.node, step.is_loan)
        message = f"Deleted {step.name}, by `cluster repair`. {follows}"
        post_event(self._kubectl, step.name.node, step.node, DELETED, message)

    def _end_loans(self, seconds: int) -> None:
        """Wait for agents to claim the lent names, and put back each Secret that nobody claims."""
        copies, deadline = self._ledger.read().by_name(), Deadline(seconds)
        if seconds and self.still_lent and not self.interruption.status:
            self._progress(f"Waiting up to {seconds} s for {count(len(self.still_lent), 'agent')}.")
        while self.still_lent:
            pause = max(1, len(self.still_lent) / _LOANS_LOOKED_AT_PER_SECOND)
            self.interruption.pause(min(pause, deadline.remaining))
            is_last = not deadline.remaining or bool(self.interruption.status)
            loans = [NameState(name, None, None, copies.get(name, ())) for name in self.still_lent]
            ended = self._end_some(loans, is_last)
            with suppress(Problem):
                self._ledger.drop(copy for loan in ended for copy in loan.copies)
            if is_last:
                return

    def _end_some(self, loans: Sequence[NameState], is_last: bool) -> list[NameState]:
        def end(loan: NameState) -> NameState | None:
            try:
                return loan if self._end_loan(loan, is_last) else None
            except KubectlFailed as failure:
                if is_last:
                    self.findings.append(failure.finding)
                return None

        return [loan for loan in in_parallel(end, loans) if loan]

    def _end_loan(self, loan: NameState, is_last: bool) -> bool:
        """False while the name is to stay lent, or its copy is to be kept."""
        name, kubectl = loan.name, self._kubectl
        node, secret = model.read_node(kubectl, name.node), model.fetch_secret(kubectl, name)
        loan = loan._replace(node=node)
        if not secret and node and not (is_last or lending.old_machine_reports(loan)):
            return False
        if not secret and lending.put_back(kubectl, loan):
            self.put_back.append(name.node)
            self._progress(f"Put back {name}.")
            post_event(kubectl, name.node, node, PUT_BACK, f"Put back {name}: nobody claimed it.")
        else:
            secret = secret or model.fetch_secret(kubectl, name)
        # Each hash has its own salt, so one that we have a copy of is not a newcomer's.
        if secret and all(copy.encoded_hash != secret.encoded_hash for copy in loan.copies):
            self.got_in.append(name.node)
            self._progress(f"{name.node} got in.")
        self.still_lent.remove(name)
        # If our delete got no answer and the Secret is still there, it may yet go.
        return not (secret and any(copy.uid == secret.uid for copy in loan.copies))

    def _replace(self, step: Step, manifest: Document) -> None:
        present = step.old
        for _ in range(_ROUNDS):
            if self._swap(present, manifest):
                return
            # The name is taken: an agent got in first, or a create with a lost answer succeeded.
            present = model.fetch_secret(self._kubectl, step.name)
            if present and isinstance(step.wanted, Given | Derived) and step.wanted.is_in(present):
                return
            if present:
                self._old_secrets.append(present)
                self._save(step.name)
        raise Problem(
            "secret-contested",
            f"Something re-created {step.name} with another hash {_ROUNDS} times in a row.",
            f"Stop the agent on every machine that calls itself {step.name.node}, then run this "
            "again.",
        )

    def _swap(self, old: PasswordSecret | None, new: Document) -> bool:
        """A Secret is immutable, so this deletes and creates. False if another took the name."""
        if not old:
            return _create(self._kubectl, new)
        try:
            model.delete_secret(self._kubectl, old)
        except KubectlFailed as failure:
            raise Problem(
                "kubectl-failed",
                f"Deleting {old.name} failed: {failure.said}.",
                "Mend that, then run this again. If the Secret was deleted after all, that "
                "creates it.",
            ) from None
        try:
            return _create(self._kubectl, new)
        except KubectlFailed as failure:
            raise self._undo(old, failure) from None

    def _undo(self, old: PasswordSecret, failure: KubectlFailed) -> Problem:
        cause = f"{old.name} was deleted, but creating the new one failed: {failure.said}."
        again = "Mend that, then run this again."
        with suppress(KubectlFailed):
            if model.create_secret(self._kubectl, old.manifest()):
                return Problem("secret-not-replaced", f"{cause} The old one is back.", again)
        by_hand = kubectl_command("create", "--filename", self.saved)
        return Problem(
            "secret-not-replaced",
            f"{cause} The old one could not be put back.",
            (again, " Or put back each saved Secret that is missing: ", by_hand),
        )

    def _save(self, next_to_change: SecretName) -> None:
        """All of the run's old Secrets, in one file that `kubectl create` takes."""
        run = f"{now():%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}"
        path = self.saved or os.path.abspath(f"saved.node-password.{run}.json")
        items = [secret.manifest() for secret in self._old_secrets]
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2)
        try:
            files.write_file(path, text.encode() + b"\n")
        except OSError as failure:
            raise Problem(
                "file-unwritable",
                f"{next_to_change} was left as it is: cannot save it in {path}: "
                f"{files.reason(failure)}.",
                "Run this in a directory that you may write to.",
            ) from None
        self.saved = path


def prepare(kubectl: ApiClient, step: Step) -> Document | None:
    """The new Secret, if there is to be one. Raises if the API server would not create any."""
    assert not isinstance(step.wanted, FromNode), "from_node.fetch_hashes comes first"
    encoded_hash = step.wanted.hash().encoded() if step.wanted else ""
    # Read again: a Secret whose owner was deleted since the plan would be garbage collected.
    node = model.read_node(kubectl, step.name.node) if encoded_hash else step.node
    node_uid = node.uid if node else ""
    if failure := model.rehearse_create(kubectl, step.name, encoded_hash, node_uid):
        finding = advice.cannot_create(failure, kubectl)
        message = f"{step.name} was left as it is. {finding.message}"
        raise Problem(finding.code, message, finding.fix)
    return model.new_manifest(step.name, encoded_hash, node_uid) if encoded_hash else None


def node_changed(kubectl: ApiClient, step: Step) -> Finding | None:
    """Asked just before each deletion, since a node may come back while others are dealt with."""
    node = model.read_node(kubectl, step.name.node)
    if not node or (step.node and step.node.state == node.state):
        return None
    return error(
        "node-changed",
        f"{step.name} was left as it is: its Node has changed since the plan was made, and is "
        f"now {'Ready' if node.ready else 'not Ready'}.",
        ("If its agent is still refused, see why: ", on_cluster("audit", node.name)),
    )


def what_follows(node: ClusterNode | None, is_loan: bool = True) -> str:
    """From deleting a Secret, for the log and the Event."""
    sentences = ["The next agent to use the name registers its password."]
    if node and is_loan:
        sentences.append("A copy is set aside, to be put back if no agent claims the name.")
    if node and (inheritance := causes.inheritance(advice.known_node(node))):
        sentences.append(inheritance)
    return " ".join(sentences)


def post_event(
    kubectl: ApiClient, name: str, node: ClusterNode | None, reason: str, message: str
) -> KubectlFailed | None:
    """Returns why it was not recorded, if it was not. That stops no repair."""
    moment = time_text(now())
    about = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid if node else ""}
    event = {
        "metadata": {"name": f"{name[:200].rstrip('.-')}.{secrets.token_hex(8)}"},
        "involvedObject": about,
        "type": "Warning" if reason == HELD_BACK else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "nodepw-agent"},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
    try:
        kubectl.request("POST", "/api/v1/namespaces/default/events", event)
    except KubectlFailed as failure:
        return failure
    return None


def _create(kubectl: ApiClient, manifest: Document) -> bool:
    deadline = Deadline(_RETRY_SECONDS)
    while True:
        try:
            return model.create_secret(kubectl, manifest)
        except KubectlFailed:
            if not deadline.pause(1):
                raise
