"""The decision in the shape of the first release: a worded plan, made from one merged record."""

from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.boot.derive import ask_seed
from nodepw_agent.boot.wording import Wording
from nodepw_agent.findings import NEEDS_PERSON, TRY_LATER, Finding, Problem, warning
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Identity, Record, random_identity
from nodepw_agent.node import status
from nodepw_agent.policy import decision, naming, outcomes
from nodepw_agent.policy.observation import Observation, Waited
from nodepw_agent.policy.witnesses import hear_witnesses


class Fresh(NamedTuple):
    identity: Identity
    derived: bool = False


class WordedNaming(NamedTuple):
    present: str
    chosen: str
    registered: str
    registered_in_full: str
    registered_from: str
    to_record: str
    to_pin: str = ""
    findings: tuple[Finding, ...] = ()


class Plan(NamedTuple):
    action: outcomes.Action
    record: Record | None
    naming: WordedNaming
    node_id: str
    findings: tuple[Finding, ...] = ()


def decide(observation: Observation, fresh: Fresh | None) -> Plan:
    if fresh is None:
        return _worded(Root("/"), observation, decision.current_plan(observation))
    # The caller has asked the seed already.
    answer = decision.SeedAnswer(fresh.identity)
    seen = observation._replace(seed_kind="tpm" if fresh.derived else "none")
    outcome = decision.decide(seen, decision.Start(lambda _: answer, fresh.identity))
    return _worded(Root("/"), seen, outcome)


def assess(root: Root, unit: str | None) -> status.Status:
    found = status.assess(root, unit)
    return found._replace(plan=_worded(root, found.observation, found.plan))  # type: ignore[arg-type]


def new_identity(
    root: Root,
    observation: Observation,
    deadline: Deadline,
    name_patience: Deadline,
    findings: list[Finding],
) -> Fresh | None:
    seen = observation._replace(waited=Waited(not name_patience.remaining, not deadline.remaining))
    start = decision.Start(lambda name: ask_seed(root, seen, name, deadline), random_identity())
    outcome = decision.decide(seen, start)
    words = Wording(root, seen, outcome.node_id)
    if isinstance(outcome, outcomes.Wait | outcomes.Refuse):
        reason = words.reason(outcome)
        exit_status = TRY_LATER if isinstance(outcome, outcomes.Wait) else NEEDS_PERSON
        raise Problem.of(reason, exit_status)
    findings += [each for each in words.of(outcome.notes) if each.code == "tpm-skipped"]
    if isinstance(outcome, outcomes.Derive) and outcome.record:
        return Fresh(Identity(outcome.record.password, outcome.node_id), derived=True)
    return None


def needs_new_password(observation: Observation) -> bool:
    has_one = observation.live.password or stored_record(observation).password
    return observation.agent.profile.has_password and not has_one


def repeats_another_machine(observation: Observation, password: str) -> bool:
    foreign = (each.record for each in observation.readings if observation.is_foreign(each))
    is_theirs = any(record and password in record.irreplaceable() for record in foreign)
    return is_theirs and not decision.current_plan(observation).naming.own


def stored_record(observation: Observation) -> Record:
    past = hear_witnesses(observation)
    records = [past.installation] if past.installation.serial else []
    records += [*observation.own_records(past.readings), Record()]
    best, *others = records
    best = best.with_earlier(*best.earlier, *(i for other in others for i in other.identities()))
    return best._replace(disowned=tuple(sorted(set(past.disowned))))


def trusted_certificate(observation: Observation, record: Record) -> str:
    certified = hear_witnesses(observation).certified
    return "" if certified in record.disowned else certified


def doubts_certificate(observation: Observation, record: Record) -> bool:
    return hear_witnesses(observation).doubted not in ("", *record.disowned)


def awaits_store(observation: Observation, record: Record) -> bool:
    can_tell = observation.setup.settings.bind_to_machine and bool(observation.machine_id)
    return can_tell and not record.name and bool(observation.unavailable)


def existing_id(observation: Observation, record: Record) -> str:
    return naming.existing_id(observation, hear_witnesses(observation), record.id)


def choose_name(observation: Observation, record: Record) -> WordedNaming:
    past = hear_witnesses(observation)._replace(installation=record)
    chosen = naming.choose_name(observation, past)
    node_id = naming.existing_id(observation, past, record.id)
    return _worded(Root("/"), observation, outcomes.Outcome(chosen, node_id)).naming


def renamed(old: str, new: str) -> Finding:
    old = old if names.is_valid(old) else "OLD-NAME"
    message = f"The node was {old} and will now register as {new}. The old Node remains."
    return warning("renamed", message, "To see whether it can go: nodepw-agent cluster audit")


def _worded(root: Root, seen: Observation, outcome: outcomes.Outcome) -> Plan:
    words, name = Wording(root, seen, outcome.node_id), outcome.naming
    to_record = outcome.record.name if outcome.record else name.own or name.registered
    worded = WordedNaming(*name[:5], to_record, name.to_pin, tuple(words.of(name.notes)))
    findings = () if outcome.action == "failed" else tuple(words.of(outcome.notes))
    return Plan(outcome.action, outcome.record, worded, outcome.node_id, findings)
