"""The decision table. Pure: randomness, the seed and the clock are handed in."""

from typing import Literal, NamedTuple

from nodepw_agent.agent.live import too_large
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.identity import Identity, Record
from nodepw_agent.policy.naming import Naming, choose_name, is_real
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.records import doubts_certificate, existing_id, stored_record

Action = Literal["unchanged", "adopted", "restored", "derived", "generated", "failed"]


class Fresh(NamedTuple):
    """What may be used for a password or an id that exists nowhere."""

    identity: Identity
    derived: bool = False


class Plan(NamedTuple):
    action: Action
    record: Record | None  # None when there is nothing to save.
    naming: Naming
    node_id: str
    findings: tuple[Finding, ...] = ()


def needs_new_password(observation: Observation) -> bool:
    if not observation.agent.profile.has_password:
        return False
    return not observation.live.password and not stored_record(observation).password


def decide(observation: Observation, fresh: Fresh | None) -> Plan:
    """With no `fresh`, the agent is not starting: nothing is created and no rename is accepted."""
    stored, live = stored_record(observation), observation.live
    naming, node_id = choose_name(observation, stored), existing_id(observation, stored)
    name = naming.to_record
    if fresh is None and is_real(naming.registered):
        name = naming.registered
    record = stored._replace(name=name, machine=observation.machine or stored.machine)
    plan = Plan("unchanged", None, naming, node_id)

    if not observation.agent.profile.has_password:
        if not (naming.registered or record.disowned or (fresh and name)):
            return plan
        return plan._replace(action="unchanged" if stored.serial else "adopted", record=record)
    if live.effective.is_oversized:
        finding = too_large(live.effective.path).finding._replace(severity="warning")
        return plan._replace(findings=(finding,))
    may_create = fresh is not None and not observation.unavailable
    is_new = needs_new_password(observation)
    if fresh and may_create and not node_id and (is_new or observation.agent.with_node_id):
        plan = plan._replace(node_id=fresh.identity.id)
    if live.password:
        return _keep(observation, plan, record)
    if not is_new:
        return _restore(observation, plan, record)
    if not fresh or not may_create:
        return plan._replace(action="failed")
    record = record.switched_to(fresh.identity.password, plan.node_id)
    record = record._replace(
        derived=fresh.derived, made_under=_made_under(observation, plan, record, is_new=True)
    )
    return plan._replace(action="derived" if fresh.derived else "generated", record=record)


def current_plan(observation: Observation) -> Plan:
    """The identity and name as they stand, for commands that run while no agent is starting."""
    return decide(observation, None)


def name_in_use(observation: Observation, plan: Plan) -> str | None:
    """As the agent will send it: a held name and a restored id count only with the hook."""
    agent = observation.agent
    if agent.unit.hook:
        return agent.full_name(plan.naming.chosen, plan.node_id) or None
    return agent.full_name(plan.naming.present, observation.live.id) or None


def next_serial(observation: Observation, record: Record, now: int) -> int:
    """It moves only on a change, so that a boot where nothing changed writes nothing."""
    own = [r for r in observation.readings if r.record and not observation.is_foreign(r)]
    highest = max((reading.record.serial for reading in own if reading.record), default=0)
    newest = [reading for reading in own if reading.record and reading.record.serial == highest]
    if any(reading.record == record._replace(serial=highest) for reading in newest):
        return highest
    # A store that cannot be read may hold any serial so far; the clock outruns those.
    return max(highest + 1, now if observation.unavailable else 0)


def repeats_another_machine(observation: Observation, password: str) -> bool:
    """Whether this password and this name are both those of the node that the disk came from."""
    stored = stored_record(observation)
    name = choose_name(observation, stored).chosen
    foreign = (r.record for r in observation.readings if observation.is_foreign(r))
    is_theirs = any(record and password in record.irreplaceable() for record in foreign)
    full_name = observation.agent.full_name(name, observation.live.id)
    # A host that has no name yet may still be given theirs.
    return is_theirs and (full_name in stored.disowned or not is_real(name))


def _made_under(observation: Observation, plan: Plan, record: Record, is_new: bool) -> str:
    name = plan.naming.chosen
    if not is_new:  # The password is older than the present name, if the two differ.
        name = "" if doubts_certificate(observation, record) else plan.naming.registered or name
    is_disowned = observation.agent.full_name(name, plan.node_id) in record.disowned
    return name if is_real(name) and not is_disowned else ""


def _keep(observation: Observation, plan: Plan, stored: Record) -> Plan:
    live = observation.live
    record = stored.switched_to(live.password, plan.node_id)
    if live.file.value and not live.file.is_oversized:  # A leftover is about to overwrite it.
        record = record.with_earlier(*record.earlier, Identity(live.file.value, live.id))
    if not stored.password:
        record = record._replace(made_under=_made_under(observation, plan, record, is_new=False))
        can_save = len(observation.unavailable) < len(observation.readings)
        return plan._replace(action="adopted" if can_save else "unchanged", record=record)
    if stored.password == live.password:
        id_was_lost = bool(stored.id) and not live.id
        is_moving = observation.setup.stores and any(r.retired for r in observation.readings)
        action: Action = "restored" if id_was_lost else "adopted" if is_moving else "unchanged"
        return plan._replace(action=action, record=record)
    changed = warning(
        "password-changed",
        f"{live.effective.path} differs from the stored password, which is kept as an earlier one.",
        "If the cluster refuses the node: nodepw-agent check --heal",
    )
    return plan._replace(action="adopted", record=record, findings=(changed,))


def _restore(observation: Observation, plan: Plan, stored: Record) -> Plan:
    plan = plan._replace(action="restored", record=stored._replace(id=plan.node_id))
    if observation.setup.settings.bind_to_machine and not (observation.machine and stored.machine):
        unknown = info(
            "machine-unknown",
            "This machine has no known UUID or serial number, so clones cannot be noticed.",
            "Before you copy this disk as a template: nodepw-agent forget",
        )
        return plan._replace(findings=(unknown,))
    return plan
