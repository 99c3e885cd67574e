"""Step 1: whose installation is this, and what do it and the board remember?

A board outlives its installations, and a disk its boards, so their records are kept apart.
"""

from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.agent.live import ID_FILE, PASSWORD_FILE, LiveFile
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation, Owner
from nodepw_agent.stores.base import CONFIGURED, FORMER, FOUND, KEPT_UP, UNASKED, Reading


class Witnesses(NamedTuple):
    owner: Owner  # Of the installation.
    installation: Record  # Blank if it has no record.
    board: list[Record]  # This machine's other records in firmware that is asked for, newest first.
    unasked: list[Record]  # Its records anywhere else. They never hold a name.
    readings: list[Reading]  # All that were taken into account.
    certified: str  # The name in the kubelet's certificate, if that is this node's.
    doubted: str  # That name, if the certificate may have come with a cloned disk.
    disowned: list[str]  # Full names that came with another machine's disk.
    is_stopgap: bool  # The installation's identity is a stopgap that firmware may yet replace.


def hear_witnesses(seen: Observation) -> Witnesses:
    readings = seen.having(CONFIGURED, FOUND)
    if not seen.unavailable and not any(each.record for each in readings):
        readings += [each for each in seen.having(FORMER) if each.record]
    directories = [each for each in readings if not each.store.in_firmware]
    board = seen.own_records([each for each in readings if each.store.in_firmware])
    certified = seen.certified_name
    on_disk, unasked = _on_disk(seen, directories)

    has_rival, is_stopgap = _judge_stopgap(seen, on_disk)
    if has_rival and not seen.live.password:
        on_disk, certified, is_stopgap = Record(), "", False  # It gives way, with its name.
    installation = _completed_by_board(seen, on_disk, board, directories)
    if seen.agent.profile.has_password and not (seen.live.password or installation.password):
        readings += seen.having(UNASKED)
        unasked += seen.own_records(seen.having(UNASKED, KEPT_UP))
    readings += seen.having(KEPT_UP)

    foreign = [each.record for each in readings if each.record and seen.is_foreign(each)]
    is_confirmed = bool(on_disk.name) or _certifies(seen, installation)
    owner = _whose_installation(seen, is_confirmed, bool(foreign), directories)
    disowned = [certified] if owner == "theirs" else []
    # A template's random password never joined, so its name is free. A seed's may be copied too.
    claimants = (each for each in foreign if each.derived or "password" not in each.provisional)
    disowned += [seen.agent.full_name(record.name, record.id) for record in claimants]
    nameless = [record for record in (*board, *unasked) if not record.name]
    disowned += [name for each in (*foreign, installation, *nameless) for name in each.disowned]
    own_name = seen.agent.full_name(installation.name, installation.id)  # `import` can claim one.
    disowned = [name for name in disowned if name != own_name and names.is_valid(name)]

    certified, doubted = "" if certified in disowned else certified, ""
    if owner != "ours" and not _host_vouches(seen, _base_name(seen, installation)):
        certified, doubted = "", certified
    installation = with_verdict(seen, installation, certified)
    board = [with_verdict(seen, record, "") for record in board]
    return Witnesses(
        owner, installation, board, unasked, readings, certified, doubted, disowned, is_stopgap
    )


def with_verdict(seen: Observation, record: Record, certified: str) -> Record:
    """The record, with what a certificate that is this node's, or `check`, shows about joining."""
    name = seen.agent.full_name(record.name, record.id)
    if certified:
        record = record._replace(provisional=())
    if name and name in (certified, seen.accepted_name):
        return record.as_joined()
    return record._replace(refused=True) if name and name == seen.refused_name else record


def without_template_identity(seen: Observation) -> Observation:
    """On another machine, an identity that never joined is a template's, and every clone has it.

    A stock agent makes nothing until a server answers, so its clones would each make their own.
    """
    live = seen.live
    if seen.certified_name or seen.accepted_name or live.leftover.value or seen.token_file_setting:
        return seen
    if any(live.password in each.irreplaceable() for each in seen.own_records([*seen.readings])):
        return seen
    foreign = (each.record for each in seen.readings if each.record and seen.is_foreign(each))
    newest = max(foreign, key=lambda record: record.serial, default=Record())
    paths: tuple[str, ...] = ()
    if "id" in newest.provisional and live.id == newest.id:
        live, paths = live._replace(id_file=LiveFile(ID_FILE)), (ID_FILE,)
    if "password" in newest.provisional and live.password == newest.password:
        live, paths = live._replace(file=LiveFile(PASSWORD_FILE)), (*paths, PASSWORD_FILE)
    return seen._replace(live=live, from_template=paths)


def with_firmware_kept_up(seen: Observation) -> Observation:
    """Under `keep-in-firmware: auto`, firmware is written if its record is this node's own."""
    if seen.setup.settings.keep_in_firmware is not None or not seen.having(UNASKED):
        return seen
    installation = hear_witnesses(seen).installation
    current = {seen.live.password, installation.password} - {""}

    def is_this_nodes(held: Record | None) -> bool:
        if held is None or not held.password:
            return False
        is_behind = held.id == installation.id and held.password in installation.irreplaceable()
        return held.password in current or is_behind

    readings = (
        each.having(KEPT_UP)
        if each.role == UNASKED and not seen.is_foreign(each) and is_this_nodes(each.record)
        else each
        for each in seen.readings
    )
    return seen._replace(readings=tuple(readings))


def _whose_installation(
    seen: Observation, is_confirmed: bool, has_foreign_record: bool, directories: list[Reading]
) -> Owner:
    if is_confirmed or not seen.setup.settings.bind_to_machine:
        return "ours"
    if has_foreign_record:
        return "theirs"
    has_lost_track = any(each.record or each.state == "damaged" for each in directories)
    awaits_store = bool(seen.machine_id and seen.unavailable)
    # A template that kept its seed and its certificate looks like a node that lost its password.
    is_lost = seen.agent.profile.has_password and not seen.live.password
    may_be_template = is_lost and seen.seed_kind == "provisioned"
    cannot_tell = has_lost_track or awaits_store or may_be_template or seen.clone_could_hide
    return "unknown" if cannot_tell else "ours"


def _host_vouches(seen: Observation, certified: str) -> bool:
    """With no record to tell a clone by, only the host's name can vouch for the certificate."""
    present = (seen.agent.given_name or seen.hostname).lower()
    firmware = [each for each in seen.having(CONFIGURED) if each.store.in_firmware]
    if firmware and all(each.is_writable for each in firmware):
        # The original's board would have its name, so this may be a clone in another domain.
        return certified == present or names.is_placeholder(certified)
    return names.is_placeholder(certified) or names.only_domain_differs(certified, present)


def _on_disk(seen: Observation, directories: list[Reading]) -> tuple[Record, list[Record]]:
    """The newest record in a directory, and this machine's that no longer speak for the disk."""
    outdated = []
    for reading in directories:
        if (aside := reading.own_aside) and reading.record:
            is_another_node_now = seen.certified_name and not _certifies(seen, aside)
            # The disk has run elsewhere with this password, and this may be a copy of it.
            may_live_on = aside.password == reading.record.password
            is_same_node = (aside.name, aside.id) == (seen.present_name, reading.record.id)
            if is_another_node_now or (may_live_on and not is_same_node):
                outdated.append(aside)
    current = [record for record in seen.own_records(directories) if record not in outdated]
    return current[0] if current else Record(), outdated


def _completed_by_board(
    seen: Observation, on_disk: Record, board: list[Record], directories: list[Reading]
) -> Record:
    """A record in firmware is the installation's own only if something in the installation fits."""
    for record in board:
        if on_disk.serial:  # The firmware took a change that the directories missed.
            knows_it = not on_disk.password or on_disk.password in record.irreplaceable()
            if knows_it and record.name == on_disk.name and record.serial > on_disk.serial:
                is_same = record.password == on_disk.password  # It may lack room for the standby.
                return record._replace(standby=record.standby or on_disk.standby * is_same)
        elif seen.live.password in ("", record.password):
            is_nameless_copy = bool(seen.live.password) and not record.name
            fits = record.name == seen.present_name or _certifies(seen, record) or is_nameless_copy
            if fits and not any(map(seen.is_foreign, directories)):
                return record
    return on_disk


def _judge_stopgap(seen: Observation, on_disk: Record) -> tuple[bool, bool]:
    """Whether firmware has the identity that a stopgap stands in for, and whether it may have."""
    found, live = seen.having(FOUND), seen.live
    records = seen.own_records(found)
    if any(not store.in_firmware for store in seen.setup.stores):
        is_marked = on_disk.stopgap and live.password in ("", on_disk.password)
    else:  # No directory could keep the mark. But a stopgap's id is new, and in no record.
        is_marked = bool(live.password and live.id) and all(live.id != r.id for r in records)
    identity = (live.password or on_disk.password, live.id or on_disk.id)
    name = on_disk.name if seen.would_hold(on_disk.name, seen.present_name) else seen.present_name
    has_rival = is_marked and any(
        (each.password, each.id) != identity
        and (each.name == name or seen.would_hold(each.name, name))
        for each in records
    )
    return has_rival, has_rival or (is_marked and any(each.is_late for each in found))


def _certifies(seen: Observation, record: Record) -> bool:
    """Whether the kubelet's certificate is for the record's name, or for the one before it."""
    is_old_name = seen.certified_name == record.renamed_from
    return bool(seen.certified_name) and (is_old_name or _base_name(seen, record) == record.name)


def _base_name(seen: Observation, record: Record) -> str:
    return names.without_id(seen.certified_name, seen.live.id or record.id, seen.agent.with_node_id)
