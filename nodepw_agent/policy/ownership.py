"""Whose record this is, and whose disk: this machine's, another's, or we cannot tell."""

from typing import TYPE_CHECKING, Literal

from nodepw_agent.agent import names
from nodepw_agent.host.machine import is_real_uuid, same_machine
from nodepw_agent.identity import Record

if TYPE_CHECKING:
    from nodepw_agent.policy.observation import Observation

Owner = Literal["ours", "theirs", "unknown"]


def machine_id(machine: str) -> str:
    """Empty unless it tells this machine from others."""
    return machine if is_real_uuid(machine) else ""


def owner_of(observation: "Observation", record: Record) -> Owner:
    """A record whose owner is unknown is used: without an id, nothing could show a clone."""
    here, there = observation.machine_id, machine_id(record.machine)
    if not observation.setup.settings.bind_to_machine:
        return "ours"
    if here and there:
        return "ours" if same_machine(here, there) else "theirs"
    if not here or record.origin == "import":
        return "unknown"
    # This machine has an id, and the one that made the record had none: it was a template.
    if record.origin or record.machine:
        return "theirs"
    # The first release did not note whether a record was imported, so the name has to vouch.
    # With a certificate the disk had booted elsewhere, and only the very same name will do.
    present = observation.present_name
    is_alike = not observation.certified_name and names.only_domain_differs(record.name, present)
    return "unknown" if record.name == present or is_alike else "theirs"


def unclaimed_name(observation: "Observation") -> str:
    """The name in a record that the first release may have imported into this image."""
    records = (each.record for each in observation.readings if each.record)
    found = (each.name for each in records if not each.machine and not each.origin)
    return "" if observation.certified_name else next(found, "")  # Else it had booted elsewhere.


def whose_disk(observation: "Observation", own: Record) -> Owner:
    """`own` is this machine's record, or a blank one."""
    if own.name or not observation.setup.settings.bind_to_machine:
        return "ours"
    if any(map(observation.is_foreign, observation.readings)):
        return "theirs"
    if awaits_store(observation, own) or _no_record_could_tell(observation):
        return "unknown"
    return "ours"


def awaits_store(observation: "Observation", record: Record) -> bool:
    """A store that we cannot read might show that this disk is another machine's."""
    can_tell = observation.setup.settings.bind_to_machine and bool(observation.machine_id)
    return can_tell and not record.name and bool(observation.unavailable)


def trusted_certificate(observation: "Observation", record: Record) -> str:
    """The name in the kubelet's certificate, unless that may have come with a cloned disk."""
    name = observation.certified_name
    return "" if name in record.disowned or doubts_certificate(observation, record) else name


def doubts_certificate(observation: "Observation", record: Record) -> bool:
    """Where we cannot tell whose disk this is, the certificate must match the host's own name."""
    if observation.certified_name in record.disowned or whose_disk(observation, record) == "ours":
        return False
    agent, node_id = observation.agent, observation.live.id or record.id
    base_name = names.without_id(observation.certified_name, node_id, agent.with_node_id)
    present = agent.given_name or observation.hostname.lower()
    return not (names.is_placeholder(base_name) or names.only_domain_differs(base_name, present))


def _no_record_could_tell(observation: "Observation") -> bool:
    readings = observation.readings
    has_record = any(each.record for each in readings)
    was_recorded = has_record or any(each.state == "damaged" for each in readings)
    has_lost_track = was_recorded and not any(each.record and each.record.name for each in readings)
    # A template that kept its seed and its certificate looks just like this.
    is_lost = observation.agent.profile.has_password and not observation.live.password
    may_be_template = is_lost and not has_record and observation.seed_kind == "provisioned"
    return observation.clone_could_hide or has_lost_track or may_be_template
