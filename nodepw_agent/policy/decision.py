"""What the next start does. `ensure` carries the answer out, and the other commands print it."""

from collections.abc import Callable
from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.agent.live import too_large
from nodepw_agent.findings import TRY_LATER, Finding, Problem, error, warning
from nodepw_agent.identity import Identity, Seal
from nodepw_agent.policy.naming import is_real
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.ownership import unclaimed_name
from nodepw_agent.policy.plan import Fresh, Plan, make_plan
from nodepw_agent.policy.plan import current_plan as current_plan
from nodepw_agent.policy.records import needs_new_password, stored_record, with_fallbacks
from nodepw_agent.stores.base import Reading


class Outcome:
    """`plan.naming.to_pin` is the name to pin, whichever outcome it is."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


class Keep(Outcome):
    """The node has a usable password, or is a plain kubelet and needs none."""


class Restore(Outcome):
    """A store has this machine's password."""


class Derive(Outcome):
    """The password comes from the seed."""


class Generate(Outcome):
    """No password exists anywhere, so a random one is made."""


class Blocked(Outcome):
    """The agent cannot start."""

    def __init__(self, plan: Plan, reason: Finding) -> None:
        super().__init__(plan._replace(action="failed", record=None, findings=()))
        self.reason = reason._replace(severity="error")


class Wait(Blocked):
    """The real password may still turn up. A bounded wait ends in another outcome at `timeout`."""

    def __init__(self, plan: Plan, reason: Finding, is_bounded: bool = False) -> None:
        super().__init__(plan, reason)
        self.is_bounded = is_bounded


class Refuse(Blocked):
    """Only a person can mend this."""


class AskSeed(NamedTuple):
    """No outcome yet: decide again, with the seed's answer for this name."""

    base_name: str


class SeedAnswer(NamedTuple):
    identity: Identity | None = None
    failure: Problem | None = None
    type: str = "none"
    origin: str = ""
    seal: Seal | None = None


class Waited(NamedTuple):
    """Which of the bounded waits are over."""

    for_name: bool = True
    for_hardware: bool = True


def decide(
    observation: Observation, seed: SeedAnswer | None, spare: Identity, waited: Waited
) -> Outcome | AskSeed:
    """`seed` is None until it has been asked. `spare` is random, for what exists nowhere."""
    live = observation.live
    if live.password or not observation.agent.profile.has_password:
        return Keep(make_plan(observation, Fresh(spare)))
    if live.file.is_oversized:
        return Refuse(current_plan(observation), too_large(live.file.path).finding)
    if needs_new_password(observation):
        outcome = _without_record(observation, seed, spare, waited)
    else:
        outcome = Restore(make_plan(observation, Fresh(spare)))
    if observation.unwritable_password_file and not isinstance(outcome, AskSeed | Blocked):
        return Refuse(outcome.plan, observation.unwritable_password_file)
    return outcome


def decide_asking(
    observation: Observation, ask: Callable[[str], SeedAnswer], spare: Identity, waited: Waited
) -> Outcome:
    """`decide`, with the seed asked only if the outcome depends on it."""
    answer = None
    while isinstance(outcome := decide(observation, answer, spare, waited), AskSeed):
        answer = ask(outcome.base_name)
    return outcome


def _without_record(
    observation: Observation, seed: SeedAnswer | None, spare: Identity, waited: Waited
) -> Outcome | AskSeed:
    plan = current_plan(observation)
    if problem := observation.setup.problem:
        return Refuse(plan, problem.finding)
    if observation.unavailable:
        return Wait(plan, unavailable_finding(observation.unavailable[0]))
    if observation.missing_mount:
        return Wait(plan, observation.missing_mount)
    name = plan.naming.chosen
    is_nameless = observation.agent.name_source == "hostname" and names.is_placeholder(name)
    if is_nameless and not waited.for_name:
        message = f"The host name is still {name or 'unset'}."
        return Wait(plan, error("name-placeholder", message, "Give the host a name."), True)
    if is_nameless and is_real(unclaimed := unclaimed_name(observation)):
        # No host name has come that would show this to be a clone.
        return decide(observation._replace(hostname=unclaimed), seed, spare, waited)
    skipped = [unavailable_finding(each) for each in observation.late_hardware]
    if skipped and not waited.for_hardware:
        return Wait(plan, skipped[0], is_bounded=True)

    if observation.seed_kind == "none":
        seed = SeedAnswer()
    if seed is None:
        return AskSeed(name)
    if failure := seed.failure:
        if observation.seed_kind != "found-tpm":
            return (Wait if failure.status == TRY_LATER else Refuse)(plan, failure.finding)
        if failure.finding.code != "tpm-skipped" and not waited.for_hardware:
            return Wait(plan, failure.finding, is_bounded=True)
        skipped = [each for each in skipped if each.code != "tpm-skipped"]
        skipped.append(tpm_skipped(failure.finding))
    if seed.identity and repeats_another_machine(observation, seed.identity.password):
        without_seed = with_fallbacks(observation._replace(seed_kind="none"))
        return decide(without_seed, None, spare, waited)
    plan = make_plan(observation, Fresh(seed.identity or spare, derived=bool(seed.identity)))
    plan = plan._replace(findings=(*skipped, *plan.findings))
    return Derive(plan) if seed.identity else Generate(plan)


def repeats_another_machine(observation: Observation, password: str) -> bool:
    """Whether a seed that came with a cloned disk would make two machines one Node."""
    foreign = (each.record for each in observation.readings if observation.is_foreign(each))
    if not any(record and password in record.irreplaceable() for record in foreign):
        return False
    if observation.setup.seed.scope == "fleet":  # There, whoever has the name has the password.
        return False
    name = current_plan(observation).naming.chosen
    full_name = observation.agent.full_name(name, observation.live.id)
    # A host that has no name yet may still be given the other machine's.
    return full_name in stored_record(observation).disowned or not is_real(name)


def unavailable_finding(reading: Reading) -> Finding:
    message = f"Cannot read {reading.store.shown}: {reading.cause}."
    if not reading.store.in_firmware:
        message = f"The store {reading.store.shown} is unavailable: {reading.cause}."
    is_skipped = reading.found and reading.store.uses_tpm
    return warning("tpm-skipped" if is_skipped else "store-unavailable", message, reading.fix)


def tpm_skipped(failure: Finding) -> Finding:
    return warning("tpm-skipped", f"{failure.message} The node goes on without it.", failure.fix)
