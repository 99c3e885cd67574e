"""Carrying out a repair's plan, so that nothing is deleted that could not be created again."""

import json
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nodepw_agent.cluster import advice, password_secrets
from nodepw_agent.cluster.api import ApiClient, Document, KubectlFailed
from nodepw_agent.cluster.fleet import Progress
from nodepw_agent.cluster.nodes import read_node
from nodepw_agent.cluster.password_secrets import PasswordSecret
from nodepw_agent.cluster.plan import Derived, FromNode, Given, Step
from nodepw_agent.findings import NEEDS_PERSON, Finding, Problem, error
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline

_ROUNDS = 5
_RETRY_SECONDS = 5


class RepairResult(NamedTuple):
    done: list[Step]
    saved: list[str]
    failure: Finding | None = None
    interrupted: int = 0  # The exit status that a signal calls for, if one came.
    passed_over: Sequence[Finding] = ()


def repair(kubectl: ApiClient, changes: Sequence[Step], progress: Progress) -> RepairResult:
    """Stops at the first failure, whose cause would meet the remaining nodes too.

    A signal also stops it, once the Secret in hand is dealt with and counted.
    """
    outcome = RepairResult([], [])
    try:
        for number, step in enumerate(changes, 1):
            manifest = _prepare(kubectl, step)
            if not manifest and (change := _node_changed(kubectl, step)):
                outcome = outcome._replace(passed_over=[*outcome.passed_over, change])
                continue
            with signals_held():
                try:
                    _carry_out(kubectl, step, manifest, outcome.saved)
                except Problem as problem:  # Noted here, or a waiting signal would displace it.
                    outcome = outcome._replace(failure=problem.finding)
                    break
                outcome.done.append(step)
                progress(f"[{number}/{len(changes)}] {step.action}d {step.name}")
    except Problem as problem:
        return outcome._replace(failure=problem.finding)
    except (KeyboardInterrupt, SystemExit) as ending:
        return outcome._replace(interrupted=signal_status(ending))
    return outcome


def signal_status(ending: KeyboardInterrupt | SystemExit) -> int:
    """The exit status for a signal. The entry point turns SIGTERM and SIGHUP into SystemExit."""
    if isinstance(ending, SystemExit):
        return int(ending.code or NEEDS_PERSON)
    return 128 + signal.SIGINT


def rehearse(kubectl: ApiClient, changes: Sequence[Step]) -> RepairResult:
    failure = password_secrets.rehearse_create(kubectl, changes[0].name) if changes else None
    return RepairResult([], [], advice.cannot_create(failure, kubectl) if failure else None)


def _prepare(kubectl: ApiClient, step: Step) -> Document | None:
    """The new Secret, if there is to be one. Raises if the API server would not create any."""
    assert not isinstance(step.wanted, FromNode), "hash_pod.fetch_hashes comes first"
    secret_hash = step.wanted.hash() if step.wanted else None
    # Read again: a Secret whose owner was deleted since the plan would be garbage collected.
    node = read_node(kubectl, step.name.node) if secret_hash else None
    node_uid = node.uid if node else ""
    if failure := password_secrets.rehearse_create(kubectl, step.name, secret_hash, node_uid):
        finding = advice.cannot_create(failure, kubectl)
        message = f"{step.name} was left as it is. {finding.message}"
        raise Problem(finding.code, message, finding.fix)
    return password_secrets.new_manifest(step.name, secret_hash, node_uid) if secret_hash else None


def _node_changed(kubectl: ApiClient, step: Step) -> Finding | None:
    """Asked just before each deletion, since a node may come back while others are dealt with."""
    node = read_node(kubectl, step.name.node)
    if not node or (step.node and step.node.state == node.state):
        return None
    return error(
        "node-changed",
        f"{step.name} was left as it is: its Node has changed since the plan was made, and is "
        f"now {'Ready' if node.ready else 'not Ready'}.",
        f"If its agent is still refused, see why: {advice.audit_command(kubectl, node.name)}",
    )


def _carry_out(kubectl: ApiClient, step: Step, manifest: Document | None, saved: list[str]) -> None:
    """`saved` gains the path of each Secret that is saved, even if the step then fails."""
    if manifest:
        _replace(kubectl, step, manifest, saved)
    elif step.old:
        if step.old.is_whole:
            saved.append(_save(step.old))
        if not password_secrets.delete(kubectl, step.old):
            raise Problem(
                "secret-contested",
                f"{step.name} was created anew since the plan was made, and was left as it is.",
                "See whether the node has joined. If not, stop its agent and run this again.",
            )


def _replace(kubectl: ApiClient, step: Step, manifest: Document, saved: list[str]) -> None:
    present = step.old
    for _ in range(_ROUNDS):
        if present:
            saved.append(_save(present))
        if _swap(kubectl, present, manifest, saved):
            return
        # The name is taken: an agent got in first, or a create whose answer was lost did succeed.
        present = password_secrets.fetch_one(kubectl, step.name)
        if present and isinstance(step.wanted, Given | Derived) and step.wanted.is_in(present):
            return
    raise Problem(
        "secret-contested",
        f"Something re-created {step.name} with another hash {_ROUNDS} times in a row.",
        f"Stop the agent on every machine that calls itself {step.name.node}, then run this again.",
    )


def _swap(kubectl: ApiClient, old: PasswordSecret | None, new: Document, saved: list[str]) -> bool:
    """A Secret is immutable, so this deletes and creates. False if another took the name."""
    if not old:
        return _create(kubectl, new)
    try:
        password_secrets.delete(kubectl, old)
    except KubectlFailed as failure:
        raise Problem(
            "kubectl-failed",
            f"Deleting {old.name} failed: {failure.said}.",
            "Mend that, then run this again. If the Secret was deleted after all, that creates it.",
        ) from None
    try:
        return _create(kubectl, new)
    except KubectlFailed as failure:
        raise _put_back(kubectl, old, failure, saved[-1]) from None


def _create(kubectl: ApiClient, manifest: Document) -> bool:
    deadline = Deadline(_RETRY_SECONDS)
    while True:
        try:
            password_secrets.create(kubectl, manifest)
            return True
        except KubectlFailed as failure:
            if failure.reason == "AlreadyExists":
                return False
            if not deadline.pause(1):
                raise


def _put_back(
    kubectl: ApiClient, old: PasswordSecret, failure: KubectlFailed, path: str
) -> Problem:
    cause = f"{old.name} was deleted, but creating the new one failed: {failure.said}."
    try:
        password_secrets.create(kubectl, old.manifest())
    except KubectlFailed:
        return Problem(
            "secret-not-replaced",
            f"{cause} The old one could not be put back.",
            "Mend that, then run this again. Or put the old one back: "
            + kubectl.command("kubectl", "create", "--filename", path),
        )
    return Problem(
        "secret-not-replaced", f"{cause} The old one is back.", "Mend that, then run this again."
    )


def _save(secret: PasswordSecret) -> str:
    version = secret.document["metadata"]["resourceVersion"]
    path = os.path.abspath(f"{str(secret.name)[:180]}.{secret.uid[:8]}-{version}.json")
    try:
        files.write_file(path, json.dumps(secret.manifest(), indent=2).encode() + b"\n")
    except OSError as failure:
        raise Problem(
            "file-unwritable",
            f"{secret.name} was left as it is: cannot save it as {path}: {files.reason(failure)}.",
            "Run this in a directory that you may write to.",
        ) from None
    return path


@contextmanager
def signals_held() -> Iterator[None]:
    """Ctrl-C or a dropped SSH connection takes effect only at the end of the block."""
    held = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
