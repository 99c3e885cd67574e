"""Step 4: what is saved, in which stores, and under which serial?"""

from nodepw_agent.agent import names
from nodepw_agent.host.machine import machine_id
from nodepw_agent.identity import Identity, Record
from nodepw_agent.policy.facts import Facts
from nodepw_agent.policy.outcome import Naming
from nodepw_agent.policy.owner import Evidence, with_verdict
from nodepw_agent.stores.base import (
    CONFIGURED,
    FORMER_DEFAULT,
    KEEP_IN_FIRMWARE,
    KEPT_IN_SYNC,
    OTHER_FIRMWARE,
    Reading,
    Store,
)

_MOST_DISOWNED = 8


def record_to_save(
    facts: Facts,
    evidence: Evidence,
    naming: Naming,
    stored: Record,
    identity: Identity,
    is_starting: bool,
) -> Record:
    """`stored` brought up to date. This machine's other records add only their passwords."""
    # From firmware that is only read, passwords are copied only if its record has this name.
    sources = [
        each
        for each in evidence.readings
        if each.role != OTHER_FIRMWARE or (each.record and each.record.name == naming.own)
    ]
    others = (each for held in facts.own_records(sources) for each in held.identities())
    record = stored.switched_to(*identity)
    record = record.with_earlier(*record.earlier, *others)
    if not facts.is_second_unit:
        record = _named(facts, evidence, naming, record, is_starting)
    if record.name != stored.name:  # The server has refused only the old name.
        record = record._replace(refused=False)
    record = with_verdict(facts, record, evidence.certified)
    # Disown a doubted name. Once the record has a name, the next start would trust the certificate.
    disowned = [evidence.doubted] if evidence.doubted and record.name else []
    disowned = list(dict.fromkeys([*disowned, *evidence.disowned, *stored.disowned]))
    machine = facts.machine_id or machine_id(stored.machine)
    is_in_use_here = is_starting or (facts.is_running and not stored.origin)
    return record._replace(
        machine=machine,
        origin="" if machine else "host-without-id" if is_in_use_here else stored.origin,
        disowned=tuple(sorted(disowned[:_MOST_DISOWNED])),
        displaced=(),
        stopgap=evidence.is_stopgap,
    ).claiming(facts.agent.full_name(record.name, record.id))


def _named(
    facts: Facts, evidence: Evidence, naming: Naming, record: Record, is_starting: bool
) -> Record:
    """Only a start renames a node. Other commands record the name that it is registered under."""
    if not is_starting and names.is_real(naming.registered):
        with_id = naming.registered_in_full != naming.registered
        return record._replace(name=naming.registered, with_id=with_id)
    # A store that is late may yet show whose disk this is, and with it which name is right.
    awaits_store = evidence.owner != "ours" and facts.machine_id and facts.unavailable
    name = "" if evidence.doubted or awaits_store else naming.own
    record = record._replace(name=name or record.name, with_id=facts.agent.with_node_id)
    return record._replace(renamed_from=naming.renamed_from) if is_starting else record


def targets(facts: Facts, record: Record) -> list[Reading]:
    """Those with room for every earlier password go first, so that the rest set none aside."""
    takers = [
        each for each in facts.writable if not (record.stopgap and each.role == KEEP_IN_FIRMWARE)
    ]
    if record.password in facts.join_tokens and not record.standby:
        takers = [each for each in takers if not each.store.in_firmware]
    return sorted(
        takers, key=lambda r: (r.store.in_firmware, r.role == KEEP_IN_FIRMWARE, r.store.is_sealed)
    )


def as_kept_in(store: Store, facts: Facts, record: Record) -> Record:
    """A join token would outlast the disks in firmware. So only its staged successor goes there."""
    if store.in_firmware and record.password in facts.join_tokens:
        return record._replace(password=record.standby, standby="")
    return record


def without_tokens(facts: Facts, record: Record) -> Record:
    """A join token that once served as the password is not kept among the earlier ones."""
    kept = (each for each in record.earlier if each.password not in facts.join_tokens)
    return record._replace(earlier=tuple(kept))


def is_wanted(reading: Reading, holders: list[Store]) -> bool:
    """`keep-in-firmware` fills one kind of firmware, and keeps up any that has a record already."""
    is_spare = reading.role == KEEP_IN_FIRMWARE and reading.state == "empty"
    return not (is_spare and any(store.in_firmware for store in holders))


def next_serial(facts: Facts, record: Record, now: int) -> int:
    """It moves only on a change, so that a boot where nothing changed writes nothing."""
    readings = facts.having(CONFIGURED, KEEP_IN_FIRMWARE, KEPT_IN_SYNC, FORMER_DEFAULT)
    own = [(each.store, held) for each in readings if (held := facts.own_record(each))]
    highest = max((held.serial for _, held in own), default=0)
    # Firmware holds only a part of the record, so it has a say only if it is ahead or alone.
    newest = [(store, held) for store, held in own if held.serial == highest]
    on_disk = [(store, held) for store, held in newest if not store.in_firmware]
    for store, held in on_disk or newest:
        if held == store.fit(record._replace(serial=highest, displaced=held.displaced)):
            return highest
    # Firmware that is not asked for today may be tomorrow, and its record must not win then.
    serials = (held.serial for held in facts.own_records(list(facts.readings)))
    # A store that cannot be read may hold any serial so far. The Unix time is above them all.
    is_blind = any(
        each.state == "unavailable" for each in facts.having(CONFIGURED, KEEP_IN_FIRMWARE)
    )
    return max(max(serials, default=0) + 1, now if is_blind else 0)


def stale_stores(facts: Facts, record: Record) -> list[Store]:
    """Those that a save would write."""
    record = without_tokens(facts, record)
    record = record._replace(serial=next_serial(facts, record, 0))
    holders: list[Store] = []
    stale = []
    for reading in targets(facts, record):
        if is_wanted(reading, holders):
            holders.append(reading.store)
            is_current = reading.holds(as_kept_in(reading.store, facts, record))
            stale += [] if is_current else [reading.store]
    return stale
