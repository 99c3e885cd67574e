"""Carrying out a repair's plan, so that nothing is deleted that could not be created again."""

import json
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names
from nodepw_agent.cluster import advice, password_secrets
from nodepw_agent.cluster.fleet import Progress
from nodepw_agent.cluster.kubectl import Document, Kubectl, KubectlFailed
from nodepw_agent.cluster.password_secrets import PasswordSecret, SecretName
from nodepw_agent.cluster.plan import Derived, Given, Step
from nodepw_agent.cluster.secret_hash import SecretHash
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline

_ROUNDS = 5
_RETRY_SECONDS = 5


class RepairResult(NamedTuple):
    done: list[Step]
    saved: list[str]
    failure: Finding | None = None


def repair(kubectl: Kubectl, changes: Sequence[Step], progress: Progress) -> RepairResult:
    """Stops at the first failure, whose cause would meet the remaining nodes too."""
    outcome = RepairResult([], [])
    for number, step in enumerate(changes, 1):
        try:
            _carry_out(kubectl, step, outcome.saved)
        except Problem as problem:
            return outcome._replace(failure=problem.finding)
        outcome.done.append(step)
        progress(f"[{number}/{len(changes)}] {step.action}d {step.name}")
    return outcome


def rehearse(kubectl: Kubectl, changes: Sequence[Step]) -> RepairResult:
    failure = password_secrets.rehearse_create(kubectl, changes[0].name) if changes else None
    return RepairResult([], [], advice.cannot_create(failure) if failure else None)


def _require_creatable(
    kubectl: Kubectl, name: SecretName, secret_hash: SecretHash | None = None
) -> None:
    if failure := password_secrets.rehearse_create(kubectl, name, secret_hash):
        finding = advice.cannot_create(failure)
        raise Problem(finding.code, f"{name} was left as it is. {finding.message}", finding.fix)


def _carry_out(kubectl: Kubectl, step: Step, saved: list[str]) -> None:
    """`saved` gains the path of each Secret that is saved, even if the step then fails."""
    if step.wanted:
        _replace(kubectl, step, step.wanted, saved)
    elif step.old:
        _require_creatable(kubectl, step.name)
        saved.append(_save(step.old))
        if not password_secrets.delete(kubectl, step.old):
            raise Problem(
                "secret-contested",
                f"{step.name} was created anew since the plan was made, and was left as it is.",
                "See whether the node has joined. If not, stop its agent and run this again.",
            )


def _replace(kubectl: Kubectl, step: Step, wanted: Given | Derived, saved: list[str]) -> None:
    secret_hash, present = wanted.hash(), step.old
    manifest = password_secrets.new_manifest(step.name, secret_hash)
    for _ in range(_ROUNDS):
        _require_creatable(kubectl, step.name, secret_hash)
        if present:
            saved.append(_save(present))
        with _signals_held():
            if _swap(kubectl, present, manifest, saved):
                return
        # An agent got in first, or a create whose answer was lost did succeed.
        present = password_secrets.fetch_one(kubectl, step.name)
        if present and wanted.is_in(present):
            return
    raise Problem(
        "secret-contested",
        f"Something re-created {step.name} with another hash {_ROUNDS} times in a row.",
        f"Stop the agent on every machine that calls itself {step.name.node}, then run this again.",
    )


def _swap(kubectl: Kubectl, old: PasswordSecret | None, new: Document, saved: list[str]) -> bool:
    """The data is immutable, so it takes a delete and a create. False if the name was taken."""
    if not old:
        return _create(kubectl, new)
    try:
        password_secrets.delete(kubectl, old)
    except KubectlFailed as failure:
        raise Problem(
            "kubectl-failed",
            f"Deleting {old.name} failed: {failure.said}.",
            "Mend that, then run this again: it creates the Secret if the delete did go through.",
        ) from None
    try:
        return _create(kubectl, new)
    except KubectlFailed as failure:
        raise _put_back(kubectl, old, failure, saved[-1]) from None


def _create(kubectl: Kubectl, manifest: Document) -> bool:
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


def _put_back(kubectl: Kubectl, old: PasswordSecret, failure: KubectlFailed, path: str) -> Problem:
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
def _signals_held() -> Iterator[None]:
    """Ctrl-C or a dropped SSH connection takes effect once the Secret exists again."""
    held = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
