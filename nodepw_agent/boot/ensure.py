"""The hook: observe, decide and apply, again and again until the deadline if it must wait."""

import os
from collections.abc import Callable
from typing import NamedTuple

from nodepw_agent.agent.live import PASSWORD_FILE, read_live
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.boot import apply
from nodepw_agent.boot.observe import observe_without_stores, read_stores
from nodepw_agent.boot.save import save
from nodepw_agent.boot.setup import load_setup
from nodepw_agent.boot.store_findings import store_findings
from nodepw_agent.boot.volatility import hook_findings
from nodepw_agent.boot.wording import Wording, one_about_the_tpm
from nodepw_agent.findings import FINE, NEEDS_PERSON, TRY_LATER, Finding, Problem, error, warning
from nodepw_agent.host.deadline import Deadline, OutOfTime, watchdog
from nodepw_agent.host.lock import LockBusy, locked
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record, random_identity
from nodepw_agent.policy import outcomes
from nodepw_agent.policy.decision import SeedAnswer, Start, current_plan, decide
from nodepw_agent.policy.naming import is_at_stake
from nodepw_agent.policy.observation import Observation, Setup, Waited
from nodepw_agent.policy.outcomes import Action, BoundedWait, Refuse, Wait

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
        waited = Waited(is_last_try or not name_patience.remaining, is_last_try)
        result, is_bounded_wait = None, True
        if not agent.profile.has_password or read_live(root, agent.data_dir).password:
            result = _with_password(root, setup, agent, quick, waited)
        if result is None:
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


def _with_password(
    root: Root, setup: Setup, agent: Agent, deadline: Deadline, waited: Waited
) -> HookResult | None:
    """None if the password was a template's, and is gone now."""
    # Whatever stalls the reading of the agent's own files would stall the agent too.
    seen = observe_without_stores(root, setup, agent)._replace(waited=waited)
    if is_at_stake(seen):  # Starting late is better than starting as another Node.
        deadline = Deadline(_GRACE)
    # Sealing and a TPM take several steps, and each may be slow. One that hangs still ends it.
    has_slow_store = any(s.is_sealed or s.uses_tpm for s in (*setup.stores, *setup.firmware))
    try:
        with watchdog(deadline.remaining + (_GRACE if has_slow_store else _HEALTHY_GRACE)):
            try:
                with locked(root, Deadline(min(_HEALTHY_LOCK_SECONDS, deadline.remaining))):
                    seen = apply.drop_template_identity(
                        root, seen, read_stores(root, seen, deadline)
                    )
                    if PASSWORD_FILE in seen.from_template:
                        return None
                    outcome = _decide(root, seen, deadline)
                    if has_slow_store and all(r.state != "unavailable" for r in seen.readings):
                        deadline = deadline.at_least(_HEALTHY_SECONDS)
                    return _carry_out(root, seen, outcome, deadline)
            except LockBusy as busy:
                return _name_only(root, read_stores(root, seen, deadline), busy.finding)
    except OutOfTime:
        message = "The disk is too slow for the stores to be checked; the password is in place."
        finding = warning("timed-out", message, f"Later, run: {root.command('ensure')}")
        return _name_only(root, seen, finding)


def _without_password(
    root: Root, setup: Setup, agent: Agent, patience: Deadline, waited: Waited
) -> tuple[HookResult, bool]:
    """One try. Also returns whether it is waiting for something that it will pass over."""
    deadline = patience.at_least(_LEAST_ATTEMPT)
    try:
        with watchdog(deadline.remaining + _GRACE), locked(root, deadline):
            found = observe_without_stores(root, setup, agent)._replace(waited=waited)
            seen = apply.drop_template_identity(root, found, read_stores(root, found, deadline))
            outcome = _decide(root, seen, deadline)
            result = _carry_out(root, seen, outcome, deadline.at_least(_LEAST_SAVE))
            return result, isinstance(outcome, BoundedWait)
    except LockBusy as busy:
        return HookResult("failed", None, [busy.finding], TRY_LATER), False
    except OutOfTime:
        finding = error("timed-out", "The disk did not answer in time.", "Check the disk.")
        return HookResult("failed", None, [finding], TRY_LATER), False


def _decide(root: Root, seen: Observation, deadline: Deadline) -> outcomes.Outcome:
    def ask(base_name: str) -> SeedAnswer:
        from nodepw_agent.boot.derive import ask_seed  # Most starts need no seed.

        # Even at the last moment, a TPM gets time to answer before it is passed over.
        least = _LEAST_TPM if seen.seed_kind == "found-tpm" else 0
        return ask_seed(root, seen, base_name, deadline.at_least(least))

    return decide(seen, Start(ask, random_identity()))


def _carry_out(
    root: Root, seen: Observation, outcome: outcomes.Outcome, deadline: Deadline
) -> HookResult:
    naming, words = outcome.naming, Wording(root, seen, outcome.node_id)
    findings = [*seen.findings, *apply.hide_variable(root)]
    findings += apply.pin_name(root, seen, naming.to_pin)
    if isinstance(outcome, Wait | Refuse):
        status = TRY_LATER if isinstance(outcome, Wait) else NEEDS_PERSON
        return _failed(root, seen, findings, words.reason(outcome), status)
    findings += words.of((*outcome.notes, *naming.notes))
    try:
        findings += _write(root, seen, outcome.record, deadline)
    except Problem as problem:
        return _failed(root, seen, findings, problem.finding, problem.status)
    name = seen.agent.full_name(naming.chosen, outcome.node_id)
    return _started(seen.setup, outcome.action, name or None, one_about_the_tpm(findings))


def _write(
    root: Root, seen: Observation, record: Record | None, deadline: Deadline
) -> list[Finding]:
    # With an invalid configuration, the stores that we know may be ones that it rules out.
    if record is None or seen.setup.problem:
        findings = store_findings(root, seen)
    else:
        saved = save(root, seen, record, deadline)
        findings = saved.findings + hook_findings(root, seen, record, saved.holders)
    if record and seen.agent.profile.has_password:
        findings += apply.fill_in(root, seen.live, record, seen.agent.uses_id)
    return findings


def _name_only(root: Root, seen: Observation, why: Finding) -> HookResult:
    """With no lock, or no time, no identity is written. But the name must not drift for that."""
    naming, node_id, *_ = current_plan(seen._replace(waited=Waited()))
    findings = [*seen.findings, *Wording(root, seen, node_id).of(naming.notes)]
    findings += [why._replace(severity="warning"), *apply.pin_name(root, seen, naming.to_pin)]
    name = seen.agent.full_name(naming.chosen, seen.live.id)
    return _started(seen.setup, "unchanged", name or None, findings)


def _started(setup: Setup, action: Action, name: str | None, findings: list[Finding]) -> HookResult:
    return HookResult(action, name, findings, NEEDS_PERSON if setup.problem else FINE)


def _failed(
    root: Root, observation: Observation, findings: list[Finding], reason: Finding, status: int
) -> HookResult:
    others = (*findings, *store_findings(root, observation))
    known = [each for each in others if each.message != reason.message]
    return HookResult("failed", None, [*known, reason], status)
