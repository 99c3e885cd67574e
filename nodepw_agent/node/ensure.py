"""The hook: observe, decide and apply, again and again until the deadline if it must wait."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.agent.live import PASSWORD_FILE, read_live
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.findings import (
    FINE,
    NEEDS_PERSON,
    TRY_LATER,
    Finding,
    Problem,
    error,
    on_node,
    warning,
)
from nodepw_agent.host.deadline import Deadline, OutOfTime, watchdog
from nodepw_agent.host.root import LockBusy, Root, locked
from nodepw_agent.identity import Record, random_identity
from nodepw_agent.node import save
from nodepw_agent.node.messages import Wording, about_stores, not_durable, one_about_the_tpm
from nodepw_agent.node.node import Node
from nodepw_agent.node.observe import load_setup, observe_agent, with_certificate, with_stores
from nodepw_agent.policy.facts import Facts, Setup, Waited
from nodepw_agent.policy.name import stores_may_decide_name
from nodepw_agent.policy.outcome import Action, BoundedWait, Outcome, Refuse, Wait
from nodepw_agent.policy.password import SeedAnswer, Start, decide
from nodepw_agent.stores.base import Store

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
    is_bounded_wait: bool = False  # What it waits for will be passed over at the timeout.


def ensure(root: Root, unit: str | None, log: Callable[[str], None]) -> HookResult:
    quick = Deadline(_HEALTHY_SECONDS)
    name = unit_name(root, unit)
    setup = load_setup(root)
    patience = Deadline(setup.settings.timeout)
    name_patience = Deadline(min(_NAME_SECONDS, setup.settings.timeout))
    pause, waiting_for, is_last_try = _FIRST_PAUSE, None, False
    while True:
        agent = read_agent(root, name, os.environ)
        waited = Waited(is_last_try or not name_patience.remaining, is_last_try)
        result = None
        if not agent.profile.has_password or read_live(root, agent.data_dir).password:
            # Whatever stalls the reading of the agent's own files would stall the agent too.
            facts = observe_agent(root, setup, agent)._replace(waited=waited)
            result = _with_password(root, facts, quick)
        result = result or _without_password(root, setup, agent, patience, waited)
        if result.status != TRY_LATER or is_last_try:
            return result
        reason = result.findings[-1]
        if reason != waiting_for and patience.remaining > pause:
            waiting_for = reason
            log(f"Waiting up to {patience.remaining:.0f} s: {reason.message}")
        is_last_try = not patience.pause(pause)
        if is_last_try and not result.is_bounded_wait:
            return result
        pause = min(2 * pause, _LONGEST_PAUSE)
        root.look_again()
        setup, quick = load_setup(root), Deadline(_HEALTHY_SECONDS)


def _with_password(
    root: Root, found: Facts, deadline: Deadline, is_patient: bool = False
) -> HookResult | None:
    """`found` has no store read yet. None if the password was a template's, and is gone now."""
    # Starting late is better than starting as another Node.
    if is_patient := is_patient or stores_may_decide_name(found):
        deadline = Deadline(_GRACE)
    # Sealing and a TPM take several steps, and each may be slow. A hung step still times out.
    stores = (*found.setup.stores, *found.setup.firmware)
    has_slow_store = any(store.is_sealed or store.uses_tpm for store in stores)
    facts = None
    with (
        suppress(OutOfTime),
        watchdog(deadline.remaining + (_GRACE if has_slow_store else _HEALTHY_GRACE)),
    ):
        try:
            with locked(root, Deadline(min(_HEALTHY_LOCK_SECONDS, deadline.remaining))):
                facts = with_stores(root, found, deadline)
                if is_patient or not _needs_patience(facts):
                    node = _without_template(root, found, facts)
                    if PASSWORD_FILE in node.facts.from_template:
                        return None
                    outcome = _decide(node, deadline)
                    if has_slow_store and all(r.state != "unavailable" for r in facts.readings):
                        deadline = deadline.at_least(_HEALTHY_SECONDS)
                    return _carry_out(node, outcome, deadline)
        except LockBusy as busy:
            return _name_only(root, with_stores(root, found, deadline), busy.finding)
    facts = facts or with_certificate(root, found)
    if not is_patient and _needs_patience(facts):
        root.look_again()
        return _with_password(root, found, deadline, is_patient=True)
    message = "The disk is too slow for the stores to be checked; the password is in place."
    fix = ("Later, run: ", on_node("ensure"))
    return _name_only(root, facts, warning("timed-out", message, fix))


def _needs_patience(facts: Facts) -> bool:
    """Whether the certificate is for another name, and a store that could tell why is unread."""
    return any(each.state == "unavailable" for each in facts.readings) and stores_may_decide_name(
        facts
    )


def _without_password(
    root: Root, setup: Setup, agent: Agent, patience: Deadline, waited: Waited
) -> HookResult:
    deadline = patience.at_least(_LEAST_ATTEMPT)
    try:
        with watchdog(deadline.remaining + _GRACE), locked(root, deadline):
            found = observe_agent(root, setup, agent)._replace(waited=waited)
            node = _without_template(root, found, with_stores(root, found, deadline))
            return _carry_out(node, _decide(node, deadline), deadline.at_least(_LEAST_SAVE))
    except LockBusy as busy:
        return HookResult("failed", None, [busy.finding], TRY_LATER)
    except OutOfTime:
        finding = error("timed-out", "The disk did not answer in time.", "Check the disk.")
        return HookResult("failed", None, [finding], TRY_LATER)


def _without_template(root: Root, found: Facts, facts: Facts) -> Node:
    """If a template's files cannot be removed, the node starts with them as they were `found`."""
    node = Node(root, facts)
    try:
        node.drop_template_identity()
    except OSError as failure:
        finding = save.cannot_write(failure.filename, failure).finding._replace(severity="warning")
        findings = (*facts.findings, finding)
        return Node(root, facts._replace(live=found.live, from_template=(), findings=findings))
    return node


def _decide(node: Node, deadline: Deadline) -> Outcome:
    def ask(base_name: str) -> SeedAnswer:
        # Even at the last moment, a TPM gets time to answer before it is passed over.
        least = _LEAST_TPM if node.facts.seed_kind == "auto-tpm" else 0
        return node.ask_seed(base_name, deadline.at_least(least))

    return decide(node.facts, Start(ask, random_identity()))


def _carry_out(node: Node, outcome: Outcome, deadline: Deadline) -> HookResult:
    naming, words = outcome.naming, Wording(node, outcome)
    findings = [*node.facts.findings, *save.hide_variable(node.root)]
    findings += save.pin_name(node, naming.to_pin)
    if isinstance(outcome, Wait | Refuse):
        status = TRY_LATER if isinstance(outcome, Wait) else NEEDS_PERSON
        result = _failed(node, findings, words.reason(outcome), status)
        return result._replace(is_bounded_wait=isinstance(outcome, BoundedWait))
    findings += words.of((*outcome.notes, *naming.notes))
    try:
        findings += _write(node, outcome.record, deadline)
    except Problem as problem:
        return _failed(node, findings, problem.finding, problem.status)
    name = node.agent.full_name(naming.chosen, outcome.node_id)
    return _started(node, outcome.action, name, one_about_the_tpm(findings))


def _write(node: Node, record: Record | None, deadline: Deadline) -> list[Finding]:
    # With an invalid configuration, the stores that we know may be ones that it rules out.
    if record is None or node.setup.problem:
        findings = about_stores(node)
    else:
        holders, findings = save.save(node, record, deadline)
        if _is_only_in_ram(node, record, holders):
            findings.append(not_durable(node, survives=node.why_live_volatile is None))
    if record and node.agent.profile.has_password:
        findings += save.fill_in(node, record)
    return findings


def _is_only_in_ram(node: Node, record: Record, holders: Sequence[Store]) -> bool:
    """As far as the hook can tell without asking the seed."""
    if record.derived or node.facts.unavailable:  # The latter has a finding of its own.
        return False
    if any(store.why_volatile() is None for store in holders):
        return False
    if any(held.password == record.password for held in node.facts.firmware_records):
        return False
    # With no store to have a record, only the seed knows whether this password is its own.
    return bool(node.setup.stores) or node.setup.seed.source(node.root) is None


def _name_only(root: Root, facts: Facts, why: Finding) -> HookResult:
    """With no lock, or no time, no identity is written. But the name must not drift for that."""
    node = Node(root, facts._replace(waited=Waited()))
    naming = node.plan.naming
    findings = [*facts.findings, *Wording(node, node.plan).of(naming.notes)]
    findings += [why._replace(severity="warning"), *save.pin_name(node, naming.to_pin)]
    return _started(node, "unchanged", node.agent.full_name(naming.chosen, node.live.id), findings)


def _started(node: Node, action: Action, name: str, findings: list[Finding]) -> HookResult:
    return HookResult(action, name or None, findings, NEEDS_PERSON if node.setup.problem else FINE)


def _failed(node: Node, findings: list[Finding], reason: Finding, status: int) -> HookResult:
    others = [each for each in (*findings, *about_stores(node)) if not each.repeats(reason)]
    return HookResult("failed", None, [*others, reason], status)
