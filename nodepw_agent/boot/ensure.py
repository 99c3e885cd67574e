"""The hook: observe, decide and apply, again and again until the deadline if it must wait."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names
from nodepw_agent.agent.live import read_live, too_large
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.boot import apply
from nodepw_agent.boot.observe import observe
from nodepw_agent.boot.save import save, store_findings
from nodepw_agent.boot.setup import load_setup
from nodepw_agent.boot.volatility import hook_findings
from nodepw_agent.findings import FINE, NEEDS_PERSON, TRY_LATER, Finding, Problem, warning
from nodepw_agent.host.deadline import Deadline, OutOfTime, watchdog
from nodepw_agent.host.lock import LockBusy, locked
from nodepw_agent.host.root import Root
from nodepw_agent.identity import random_identity
from nodepw_agent.policy.observation import Observation, Setup
from nodepw_agent.policy.plan import (
    Action,
    Fresh,
    Plan,
    current_plan,
    decide,
    needs_new_password,
)

# A node that has a password is through in 5 s, the interpreter's start included.
_HEALTHY_SECONDS, _HEALTHY_GRACE = 3.6, 0.7
_HEALTHY_LOCK_SECONDS = 2.0
_NAME_SECONDS = 30
_LEAST_ATTEMPT, _LEAST_SAVE, _GRACE = 1.0, 5.0, 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0


class HookResult(NamedTuple):
    action: Action
    node_name: str | None
    findings: list[Finding]
    status: int


def ensure(root: Root, unit: str | None, log: Callable[[str], None]) -> HookResult:
    quick = Deadline(_HEALTHY_SECONDS)
    name = unit_name(root, unit)
    setup = load_setup(root)
    patience = Deadline(setup.settings.timeout)
    name_patience = Deadline(min(_NAME_SECONDS, setup.settings.timeout))
    pause, waiting_for = _FIRST_PAUSE, ""
    while True:
        agent = read_agent(root, name, os.environ)
        if not agent.profile.has_password or read_live(root, agent.data_dir).password:
            return _with_password(root, setup, agent, quick)
        outcome = _without_password(root, setup, agent, patience, name_patience)
        if outcome.status != TRY_LATER:
            return outcome
        reason = outcome.findings[-1]
        if reason.message != waiting_for and patience.remaining > pause:
            log(f"Waiting up to {patience.remaining:.0f} s: {(waiting_for := reason.message)}")
        if not patience.pause(pause) and reason.code != "name-placeholder":
            return outcome
        pause = min(2 * pause, _LONGEST_PAUSE)
        root.look_again()
        setup, quick = load_setup(root), Deadline(_HEALTHY_SECONDS)


def _with_password(root: Root, setup: Setup, agent: Agent, deadline: Deadline) -> HookResult:
    try:
        with watchdog(deadline.remaining + _HEALTHY_GRACE):
            try:
                with locked(root, Deadline(min(_HEALTHY_LOCK_SECONDS, deadline.remaining))):
                    observation = observe(root, setup, agent, deadline)
                    return _attempt(root, observation, deadline, deadline, Deadline(0))
            except LockBusy as busy:
                return _name_only(root, observe(root, setup, agent, deadline), busy.finding)
    except OutOfTime:
        message = "The disk is too slow for the stores to be checked; the password is in place."
        findings = [warning("timed-out", message, f"Later, run: {root.command('ensure')}")]
        return _outcome(setup, "unchanged", None, findings)


def _without_password(
    root: Root, setup: Setup, agent: Agent, patience: Deadline, name_patience: Deadline
) -> HookResult:
    deadline = patience.at_least(_LEAST_ATTEMPT)
    try:
        with watchdog(deadline.remaining + _GRACE), locked(root, deadline):
            observation = observe(root, setup, agent, deadline)
            return _attempt(root, observation, deadline, None, name_patience)
    except LockBusy as busy:
        return HookResult("failed", None, [busy.finding], TRY_LATER)
    except OutOfTime:
        problem = Problem("timed-out", "The disk did not answer in time.", "Check the disk.")
        return HookResult("failed", None, [problem.finding], TRY_LATER)


def _attempt(
    root: Root,
    observation: Observation,
    deadline: Deadline,
    save_deadline: Deadline | None,
    name_patience: Deadline,
) -> HookResult:
    setup, findings = observation.setup, list(observation.findings)
    try:
        if observation.live.file.is_oversized and not observation.live.password:
            raise too_large(root.shown(observation.live.file.path))
        fresh = Fresh(random_identity())
        if needs_new_password(observation):
            from nodepw_agent.boot.creation import new_identity  # Most boots need none of it.

            fresh = new_identity(root, observation, deadline, name_patience, findings) or fresh
        plan = decide(observation, fresh)
        findings += [*plan.findings, *plan.naming.findings]
        findings += _apply(root, observation, plan, save_deadline or deadline.at_least(_LEAST_SAVE))
    except Problem as problem:
        known = [f for f in store_findings(root, observation) if f.message != str(problem)]
        return HookResult("failed", None, [*findings, *known, problem.finding], problem.status)
    name = observation.agent.full_name(plan.naming.chosen, plan.node_id)
    return _outcome(setup, plan.action, name or None, findings)


def _apply(root: Root, observation: Observation, plan: Plan, deadline: Deadline) -> list[Finding]:
    findings = apply.pin_name(root, observation, plan.naming.to_pin)
    # With an invalid configuration, the default stores may be ones that the operator ruled out.
    if plan.record is None or observation.setup.problem:
        findings += store_findings(root, observation)
    else:
        saved = save(root, observation, plan.record, deadline)
        findings += saved.findings + hook_findings(root, observation, plan.record, saved.holders)
    if plan.record and observation.agent.profile.has_password:
        findings += apply.fill_in(root, observation.live, plan.record)
    return findings


def _name_only(root: Root, observation: Observation, busy: Finding) -> HookResult:
    """Without the lock no identity is written, but the name must not drift for that."""
    plan = current_plan(observation)
    findings = [*observation.findings, *plan.naming.findings, busy._replace(severity="warning")]
    findings += apply.pin_name(root, observation, plan.naming.to_pin)
    name = observation.agent.full_name(plan.naming.chosen, observation.live.id)
    return _outcome(observation.setup, "unchanged", name or None, findings)


def _outcome(setup: Setup, action: Action, name: str | None, findings: list[Finding]) -> HookResult:
    return HookResult(action, name, findings, NEEDS_PERSON if setup.problem else FINE)


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
