"""The hook: observe, decide and apply, again and again until the deadline if it must wait."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names
from nodepw_agent.agent.live import read_live
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.boot import apply
from nodepw_agent.boot.observe import observe
from nodepw_agent.boot.save import save
from nodepw_agent.boot.setup import load_setup
from nodepw_agent.boot.store_findings import store_findings
from nodepw_agent.boot.volatility import hook_findings
from nodepw_agent.findings import FINE, NEEDS_PERSON, TRY_LATER, Finding, Problem, error, warning
from nodepw_agent.host.deadline import Deadline, OutOfTime, watchdog
from nodepw_agent.host.lock import LockBusy, locked
from nodepw_agent.host.root import Root
from nodepw_agent.identity import random_identity
from nodepw_agent.policy import decision
from nodepw_agent.policy.decision import Blocked, SeedAnswer, Wait, Waited, decide_asking
from nodepw_agent.policy.observation import Observation, Setup
from nodepw_agent.policy.plan import Action, Plan, current_plan

# A node that has a password is through in 5 s, the interpreter's start included.
_HEALTHY_SECONDS, _HEALTHY_GRACE = 3.6, 0.7
_HEALTHY_LOCK_SECONDS = 2.0
_NAME_SECONDS = 30
_LEAST_ATTEMPT, _LEAST_TPM, _LEAST_SAVE, _GRACE = 1.0, 2.0, 5.0, 20.0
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
    pause, waiting_for, is_last_try = _FIRST_PAUSE, "", False
    while True:
        agent = read_agent(root, name, os.environ)
        if not agent.profile.has_password or read_live(root, agent.data_dir).password:
            return _with_password(root, setup, agent, quick)
        waited = Waited(is_last_try or not name_patience.remaining, is_last_try)
        result, is_bounded_wait = _without_password(root, setup, agent, patience, waited)
        if result.status != TRY_LATER or is_last_try:
            return result
        reason = result.findings[-1]
        if reason.message != waiting_for and patience.remaining > pause:
            log(f"Waiting up to {patience.remaining:.0f} s: {(waiting_for := reason.message)}")
        is_last_try = not patience.pause(pause)
        if is_last_try and not is_bounded_wait:
            return result
        pause = min(2 * pause, _LONGEST_PAUSE)
        root.look_again()
        setup, quick = load_setup(root), Deadline(_HEALTHY_SECONDS)


def _with_password(root: Root, setup: Setup, agent: Agent, deadline: Deadline) -> HookResult:
    # Sealing and a TPM take several steps, and each may be slow. One that hangs still ends it.
    has_slow_store = any(s.is_sealed or s.uses_tpm for s in (*setup.stores, *setup.firmware))
    try:
        with watchdog(deadline.remaining + (_GRACE if has_slow_store else _HEALTHY_GRACE)):
            try:
                with locked(root, Deadline(min(_HEALTHY_LOCK_SECONDS, deadline.remaining))):
                    observation = observe(root, setup, agent, deadline)
                    outcome = _decide(root, observation, deadline, Waited())
                    if has_slow_store and all(
                        r.state != "unavailable" for r in observation.readings
                    ):
                        deadline = Deadline(_HEALTHY_SECONDS)
                    return _carry_out(root, observation, outcome, deadline)
            except LockBusy as busy:
                return _name_only(root, observe(root, setup, agent, deadline), busy.finding)
    except OutOfTime:
        message = "The disk is too slow for the stores to be checked; the password is in place."
        findings = [warning("timed-out", message, f"Later, run: {root.command('ensure')}")]
        return _started(setup, "unchanged", None, findings)


def _without_password(
    root: Root, setup: Setup, agent: Agent, patience: Deadline, waited: Waited
) -> tuple[HookResult, bool]:
    """One try. Also returns whether it is waiting for something that it will pass over."""
    deadline = patience.at_least(_LEAST_ATTEMPT)
    try:
        with watchdog(deadline.remaining + _GRACE), locked(root, deadline):
            observation = observe(root, setup, agent, deadline)
            outcome = _decide(root, observation, deadline, waited)
            result = _carry_out(root, observation, outcome, deadline.at_least(_LEAST_SAVE))
            return result, isinstance(outcome, Wait) and outcome.is_bounded
    except LockBusy as busy:
        return HookResult("failed", None, [busy.finding], TRY_LATER), False
    except OutOfTime:
        finding = error("timed-out", "The disk did not answer in time.", "Check the disk.")
        return HookResult("failed", None, [finding], TRY_LATER), False


def _decide(
    root: Root, observation: Observation, deadline: Deadline, waited: Waited
) -> decision.Outcome:
    def ask(base_name: str) -> SeedAnswer:
        from nodepw_agent.boot.derive import ask_seed  # Most boots need none of it.

        # Even at the last moment, a TPM gets time to answer before it is passed over.
        least = _LEAST_TPM if observation.seed_kind == "found-tpm" else 0
        return ask_seed(root, observation, base_name, deadline.at_least(least))

    return decide_asking(observation, ask, random_identity(), waited)


def _carry_out(
    root: Root, observation: Observation, outcome: decision.Outcome, deadline: Deadline
) -> HookResult:
    plan = outcome.plan
    findings = [*observation.findings, *apply.hide_variable(root)]
    findings += apply.pin_name(root, observation, plan.naming.to_pin)
    if isinstance(outcome, Blocked):
        status = TRY_LATER if isinstance(outcome, Wait) else NEEDS_PERSON
        return _failed(root, observation, findings, outcome.reason, status)
    findings += [*plan.findings, *plan.naming.findings]
    try:
        findings += _write(root, observation, plan, deadline)
    except Problem as problem:
        return _failed(root, observation, findings, problem.finding, problem.status)
    name = observation.agent.full_name(plan.naming.chosen, plan.node_id)
    return _started(observation.setup, plan.action, name or None, findings)


def _write(root: Root, observation: Observation, plan: Plan, deadline: Deadline) -> list[Finding]:
    # With an invalid configuration, the stores that we know may be ones that it rules out.
    if plan.record is None or observation.setup.problem:
        findings = store_findings(root, observation)
    else:
        saved = save(root, observation, plan.record, deadline)
        findings = saved.findings + hook_findings(root, observation, plan.record, saved.holders)
    if plan.record and observation.agent.profile.has_password:
        findings += apply.fill_in(root, observation.live, plan.record, observation.agent.uses_id)
    return findings


def _name_only(root: Root, observation: Observation, busy: Finding) -> HookResult:
    """Without the lock no identity is written, but the name must not drift for that."""
    plan = current_plan(observation)
    findings = [*observation.findings, *plan.naming.findings, busy._replace(severity="warning")]
    findings += apply.pin_name(root, observation, plan.naming.to_pin)
    name = observation.agent.full_name(plan.naming.chosen, observation.live.id)
    return _started(observation.setup, "unchanged", name or None, findings)


def _started(setup: Setup, action: Action, name: str | None, findings: list[Finding]) -> HookResult:
    return HookResult(action, name, findings, NEEDS_PERSON if setup.problem else FINE)


def _failed(
    root: Root, observation: Observation, findings: list[Finding], reason: Finding, status: int
) -> HookResult:
    others = (*findings, *store_findings(root, observation))
    known = [each for each in others if each.message != reason.message]
    return HookResult("failed", None, [*known, reason], status)


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
