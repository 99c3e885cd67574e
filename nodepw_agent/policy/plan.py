"""The record and the name that go with keeping, restoring or making a password."""

from typing import Literal, NamedTuple

from nodepw_agent.agent.live import too_large
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.identity import Identity, Record
from nodepw_agent.policy.naming import Naming, choose_name, is_real
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.ownership import doubts_certificate, machine_id
from nodepw_agent.policy.records import existing_id, stored_record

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


def current_plan(observation: Observation) -> Plan:
    """The identity and name as they stand, for commands that run while no agent is starting."""
    return make_plan(observation, None)


def make_plan(observation: Observation, fresh: Fresh | None) -> Plan:
    """With no `fresh`, the agent is not starting: nothing is created and no rename is accepted."""
    stored, live = stored_record(observation), observation.live
    naming, node_id = choose_name(observation, stored), existing_id(observation, stored)
    record = _for_this_machine(observation, stored, is_starting=fresh is not None)
    if fresh and not observation.is_second_unit:
        record = record._replace(name=naming.to_record, renamed_from=naming.renamed_from)
    elif not observation.is_second_unit:
        name = naming.registered if is_real(naming.registered) else naming.to_record
        record = record._replace(name=name)
    plan = Plan("unchanged", None, naming, node_id)

    if not observation.agent.profile.has_password:
        if not (naming.registered or record.disowned or (fresh and record.name)):
            return plan
        return plan._replace(action="unchanged" if stored.serial else "adopted", record=record)
    if live.effective.is_oversized:
        finding = too_large(live.effective.path).finding._replace(severity="warning")
        return plan._replace(findings=(finding,))
    is_new = not live.password and not stored.password
    fresh = None if observation.unavailable else fresh
    if fresh and not node_id and (is_new or observation.agent.with_node_id):
        plan = plan._replace(node_id=fresh.identity.id)
    if live.password:
        return _keep(observation, plan, record)
    if stored.password:
        return _restore(observation, plan, record)
    return _create(observation, plan, record, fresh) if fresh else plan._replace(action="failed")


def name_in_use(observation: Observation, plan: Plan) -> str | None:
    """As the agent will send it: a held name and a restored id count only with the hook."""
    agent = observation.agent
    if agent.unit.hook:
        return agent.full_name(plan.naming.chosen, plan.node_id) or None
    return agent.full_name(plan.naming.present, observation.live.id) or None


def _for_this_machine(observation: Observation, stored: Record, is_starting: bool) -> Record:
    if machine := observation.machine_id or machine_id(stored.machine):
        return stored._replace(machine=machine, origin="")
    is_in_use_here = is_starting or (observation.is_running and not stored.origin)
    return stored._replace(
        machine="", origin="host-without-id" if is_in_use_here else stored.origin
    )


def _made_under(observation: Observation, plan: Plan, record: Record, is_new: bool) -> str:
    name = plan.naming.chosen
    if not is_new:  # The password is older than the present name, if the two differ.
        name = "" if doubts_certificate(observation, record) else plan.naming.registered or name
    is_disowned = observation.agent.full_name(name, plan.node_id) in record.disowned
    return name if is_real(name) and not is_disowned else ""


def _keep(observation: Observation, plan: Plan, stored: Record) -> Plan:
    live, readings = observation.live, observation.readings
    record = stored.switched_to(live.password, plan.node_id)
    if live.file.value and not live.file.is_oversized:  # A leftover is about to overwrite it.
        record = record.with_earlier(*record.earlier, Identity(live.file.value, live.id))
    if not stored.password:
        record = record._replace(made_under=_made_under(observation, plan, record, is_new=False))
        can_save = any(each.state != "unavailable" for each in readings)
        return plan._replace(action="adopted" if can_save else "unchanged", record=record)
    if stored.password == live.password:
        id_was_lost = bool(stored.id) and not live.id
        is_moving = observation.setup.stores and any(each.retired for each in readings)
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
    if observation.setup.settings.bind_to_machine and not observation.machine_id:
        unknown = info(
            "machine-unknown",
            "This machine has no known UUID or serial number, so clones cannot be noticed.",
            "Before you copy this disk as a template: nodepw-agent forget",
        )
        return plan._replace(findings=(unknown,))
    return plan


def _create(observation: Observation, plan: Plan, stored: Record, fresh: Fresh) -> Plan:
    record = stored.switched_to(fresh.identity.password, plan.node_id)
    beaten = (each for held in observation.own_firmware_records() for each in held.identities())
    record = record.with_earlier(*record.earlier, *beaten)._replace(
        derived=fresh.derived, made_under=_made_under(observation, plan, record, is_new=True)
    )
    plan = plan._replace(action="derived" if fresh.derived else "generated", record=record)
    had_joined = observation.certified_name not in ("", *record.disowned)
    # With no store to look in, deriving the same password again is what every start does.
    if not had_joined or (fresh.derived and not observation.setup.stores):
        return plan
    unless = ", unless the old one came from this seed too" if fresh.derived else ""
    lost = warning(
        "password-lost",
        f"The kubelet's certificate shows that this node had joined as "
        f"{observation.certified_name}, but its password is in no store. It gets a new one, "
        f"which the server will refuse under that name{unless}.",
        "If you have a backup or an export: nodepw-agent import --force FILE\n"
        "Else see whether the server refuses it, and what to do then: nodepw-agent check --heal",
    )
    return plan._replace(findings=(lost,))
