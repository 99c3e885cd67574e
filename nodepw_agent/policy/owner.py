"""Step 1: whose installation is this, and which records are this node's?

The installation is what is on the disk. Firmware outlasts a re-image, and a disk can move to
another machine, so the records of the two are kept apart until something shows that they agree.
"""

from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.agent.live import ID_FILE, PASSWORD_FILE, LiveFile
from nodepw_agent.identity import Record
from nodepw_agent.policy.facts import Facts, Owner
from nodepw_agent.stores.base import (
    CONFIGURED,
    FORMER_DEFAULT,
    KEEP_IN_FIRMWARE,
    KEPT_IN_SYNC,
    OTHER_FIRMWARE,
    Reading,
)


class Evidence(NamedTuple):
    owner: Owner  # Of the installation.
    installation: Record  # Blank if it has no record.
    in_firmware: list[Record]  # This machine's records in configured firmware, newest first.
    elsewhere: list[Record]  # Its other records. They never hold a name.
    readings: list[Reading]  # All that were taken into account.
    certified: str  # The name in the kubelet's certificate, if that is this node's.
    doubted: str  # That name, if the certificate may have come with a cloned disk.
    disowned: list[str]  # Full names that came with another machine's disk.
    is_stopgap: bool  # The installation's identity is a stopgap that firmware may yet replace.


def gather_evidence(facts: Facts) -> Evidence:
    readings = facts.having(CONFIGURED, KEEP_IN_FIRMWARE)
    if not facts.unavailable and not any(each.record for each in readings):
        readings += [each for each in facts.having(FORMER_DEFAULT) if each.record]
    directories = [each for each in readings if not each.store.in_firmware]
    in_firmware = facts.own_records([each for each in readings if each.store.in_firmware])
    certified = facts.certified_name
    on_disk, elsewhere = _on_disk(facts, directories)

    is_replaced, is_stopgap = _judge_stopgap(facts, on_disk)
    if is_replaced and not facts.live.password:
        on_disk, certified, is_stopgap = Record(), "", False  # It gives way, with its name.
    installation = _completed_by_firmware(facts, on_disk, in_firmware, directories)
    if facts.agent.profile.has_password and not (facts.live.password or installation.password):
        readings += facts.having(OTHER_FIRMWARE)
        elsewhere += facts.own_records(facts.having(OTHER_FIRMWARE, KEPT_IN_SYNC))
    readings += facts.having(KEPT_IN_SYNC)

    foreign = [each.record for each in readings if each.record and facts.is_foreign(each)]
    is_confirmed = bool(on_disk.name) or _certifies(facts, installation)
    owner = _whose_installation(facts, is_confirmed, bool(foreign), directories)
    disowned = [certified] if owner == "theirs" else []
    # A template's random password never joined, so its name is free. A seed's may be copied too.
    claimants = (each for each in foreign if each.derived or "password" not in each.provisional)
    disowned += [facts.agent.full_name(record.name, record.id) for record in claimants]
    nameless = [record for record in (*in_firmware, *elsewhere) if not record.name]
    disowned += [name for each in (*foreign, installation, *nameless) for name in each.disowned]
    own_name = facts.agent.full_name(installation.name, installation.id)  # `import` can claim one.
    disowned = [name for name in disowned if name != own_name and names.is_valid(name)]

    certified, doubted = "" if certified in disowned else certified, ""
    if owner != "ours" and not _host_vouches(facts, _base_name(facts, installation)):
        certified, doubted = "", certified
    installation = with_verdict(facts, installation, certified)
    in_firmware = [with_verdict(facts, record, "") for record in in_firmware]
    return Evidence(
        owner,
        installation,
        in_firmware,
        elsewhere,
        readings,
        certified,
        doubted,
        disowned,
        is_stopgap,
    )


def with_verdict(facts: Facts, record: Record, certified: str) -> Record:
    """The record, with what a certificate that is this node's, or `check`, shows about joining."""
    name = facts.agent.full_name(record.name, record.id)
    if certified:
        record = record._replace(provisional=())
    if name and name in (certified, facts.accepted_name):
        return record.as_joined()
    return record._replace(refused=True) if name and name == facts.refused_name else record


def without_template_identity(facts: Facts) -> Facts:
    """On another machine, an identity that never joined is a template's, and every clone has it.

    A stock agent makes nothing until a server answers, so its clones would each make their own.
    """
    live = facts.live
    if (
        facts.certified_name
        or facts.accepted_name
        or live.leftover.value
        or facts.token_file_setting
    ):
        return facts
    if any(live.password in each.irreplaceable() for each in facts.own_records([*facts.readings])):
        return facts
    foreign = (each.record for each in facts.readings if each.record and facts.is_foreign(each))
    newest = max(foreign, key=lambda record: record.serial, default=Record())
    paths: tuple[str, ...] = ()
    if "id" in newest.provisional and live.id == newest.id:
        live, paths = live._replace(id_file=LiveFile(ID_FILE)), (ID_FILE,)
    if "password" in newest.provisional and live.password == newest.password:
        live, paths = live._replace(file=LiveFile(PASSWORD_FILE)), (*paths, PASSWORD_FILE)
    return facts._replace(live=live, from_template=paths)


def with_firmware_kept_in_sync(facts: Facts) -> Facts:
    """Under `keep-in-firmware: auto`, firmware is written if its record is this node's own."""
    if facts.setup.settings.keep_in_firmware is not None or not facts.having(OTHER_FIRMWARE):
        return facts
    installation = gather_evidence(facts).installation
    current = {facts.live.password, installation.password} - {""}

    def is_this_nodes(held: Record | None) -> bool:
        if held is None or not held.password:
            return False
        is_behind = held.id == installation.id and held.password in installation.irreplaceable()
        return held.password in current or is_behind

    readings = (
        each.with_role(KEPT_IN_SYNC)
        if each.role == OTHER_FIRMWARE and not facts.is_foreign(each) and is_this_nodes(each.record)
        else each
        for each in facts.readings
    )
    return facts._replace(readings=tuple(readings))


def _whose_installation(
    facts: Facts, is_confirmed: bool, has_foreign_record: bool, directories: list[Reading]
) -> Owner:
    if is_confirmed or not facts.setup.settings.bind_to_machine:
        return "ours"
    if has_foreign_record:
        return "theirs"
    has_lost_track = any(each.record or each.state == "damaged" for each in directories)
    awaits_store = bool(facts.machine_id and facts.unavailable)
    # A template that kept its seed and its certificate looks like a node that lost its password.
    is_lost = facts.agent.profile.has_password and not facts.live.password
    may_be_template = is_lost and facts.seed_kind == "provisioned"
    cannot_tell = has_lost_track or awaits_store or may_be_template or facts.clone_could_hide
    return "unknown" if cannot_tell else "ours"


def _host_vouches(facts: Facts, certified: str) -> bool:
    """With no record to tell a clone by, only the host's name can vouch for the certificate."""
    present = (facts.agent.given_name or facts.hostname).lower()
    firmware = [each for each in facts.having(CONFIGURED) if each.store.in_firmware]
    if firmware and all(each.is_writable for each in firmware):
        # The original's firmware would have its name, so this may be a clone in another domain.
        return certified == present or names.is_placeholder(certified)
    return names.is_placeholder(certified) or names.only_domain_differs(certified, present)


def _on_disk(facts: Facts, directories: list[Reading]) -> tuple[Record, list[Record]]:
    """The newest record in a directory, and this machine's records there that are outdated."""
    outdated = []
    for reading in directories:
        if (aside := reading.own_aside) and reading.record:
            is_another_node_now = facts.certified_name and not _certifies(facts, aside)
            # The disk has run elsewhere with this password, and this may be a copy of it.
            may_live_on = aside.password == reading.record.password
            is_same_node = (aside.name, aside.id) == (facts.present_name, reading.record.id)
            if is_another_node_now or (may_live_on and not is_same_node):
                outdated.append(aside)
    current = [record for record in facts.own_records(directories) if record not in outdated]
    return current[0] if current else Record(), outdated


def _completed_by_firmware(
    facts: Facts, on_disk: Record, in_firmware: list[Record], directories: list[Reading]
) -> Record:
    """A record in firmware is the installation's own only if something in the installation fits."""
    for record in in_firmware:
        if on_disk.serial:  # The firmware took a change that the directories missed.
            knows_it = not on_disk.password or on_disk.password in record.irreplaceable()
            if knows_it and record.name == on_disk.name and record.serial > on_disk.serial:
                # Firmware may lack room for the standby.
                standby = on_disk.standby if record.password == on_disk.password else ""
                return record._replace(standby=record.standby or standby)
        elif facts.live.password in ("", record.password):
            is_nameless_copy = bool(facts.live.password) and not record.name
            fits = (
                record.name == facts.present_name or _certifies(facts, record) or is_nameless_copy
            )
            if fits and not any(map(facts.is_foreign, directories)):
                return record
    return on_disk


def _judge_stopgap(facts: Facts, on_disk: Record) -> tuple[bool, bool]:
    """Whether firmware has the identity that a stopgap stands in for, and whether it may have."""
    firmware, live = facts.having(KEEP_IN_FIRMWARE), facts.live
    records = facts.own_records(firmware)
    if any(not store.in_firmware for store in facts.setup.stores):
        is_marked = on_disk.stopgap and live.password in ("", on_disk.password)
    else:  # No directory could keep the mark. But a stopgap's id is new, and in no record.
        is_marked = bool(live.password and live.id) and all(live.id != r.id for r in records)
    identity = (live.password or on_disk.password, live.id or on_disk.id)
    name = (
        on_disk.name if facts.would_hold(on_disk.name, facts.present_name) else facts.present_name
    )
    # The server has shown which password it knows. Under a new id it would have accepted any.
    is_marked = is_marked and (facts.agent.uses_id or facts.accepted_name != name or not name)
    is_replaced = is_marked and any(
        (each.password, each.id) != identity
        and (each.name == name or facts.would_hold(each.name, name))
        for each in records
    )
    return is_replaced, is_replaced or (is_marked and any(each.is_late for each in firmware))


def _certifies(facts: Facts, record: Record) -> bool:
    """Whether the kubelet's certificate is for the record's name, or for the one before it."""
    is_old_name = facts.certified_name == record.renamed_from
    return bool(facts.certified_name) and (is_old_name or _base_name(facts, record) == record.name)


def _base_name(facts: Facts, record: Record) -> str:
    return names.without_id(
        facts.certified_name, facts.live.id or record.id, facts.agent.with_node_id
    )
