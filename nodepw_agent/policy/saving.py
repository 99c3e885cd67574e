"""Which stores take a record, and under which serial."""

from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.stores.base import CONFIGURED, FORMER, FOUND, KEPT_UP, Reading, Store


def targets(seen: Observation, record: Record) -> list[Reading]:
    """Those with room for every earlier password go first, so that the rest set none aside."""
    takers = [each for each in seen.writable if not (record.stopgap and each.role == FOUND)]
    if record.password in seen.join_tokens:  # It would outlast the disks, and every rotation.
        takers = [each for each in takers if not each.store.in_firmware]
    return sorted(takers, key=lambda r: (r.store.in_firmware, r.role == FOUND, r.store.is_sealed))


def without_tokens(seen: Observation, record: Record) -> Record:
    """A join token that once served as the password is not kept among the earlier ones."""
    kept = (each for each in record.earlier if each.password not in seen.join_tokens)
    return record._replace(earlier=tuple(kept))


def is_wanted(reading: Reading, holders: list[Store]) -> bool:
    """`keep-in-firmware` fills one kind of firmware, and keeps up any that has a record already."""
    is_spare = reading.role == FOUND and reading.state == "empty"
    return not (is_spare and any(store.in_firmware for store in holders))


def next_serial(observation: Observation, record: Record, now: int) -> int:
    """It moves only on a change, so that a boot where nothing changed writes nothing."""
    readings = observation.having(CONFIGURED, FOUND, KEPT_UP, FORMER)
    own = [(each.store, held) for each in readings if (held := observation.own_record(each))]
    highest = max((held.serial for _, held in own), default=0)
    # Firmware holds only a part of the record, so it has a say only if it is ahead or alone.
    newest = [(store, held) for store, held in own if held.serial == highest]
    for store, held in [pair for pair in newest if pair[0].holds_history] or newest:
        if held == store.fit(record._replace(serial=highest, displaced=held.displaced)):
            return highest
    # Firmware that is not asked for today may be tomorrow, and its record must not win then.
    serials = (held.serial for held in observation.own_records(list(observation.readings)))
    # A store that cannot be read may hold any serial so far. The clock outruns them all.
    is_blind = any(each.state == "unavailable" for each in observation.having(CONFIGURED, FOUND))
    return max(max(serials, default=0) + 1, now if is_blind else 0)


def stale_stores(seen: Observation, record: Record) -> list[Store]:
    """Those that a save would write."""
    record = without_tokens(seen, record)
    record = record._replace(serial=next_serial(seen, record, 0))
    holders: list[Store] = []
    stale = []
    for reading in targets(seen, record):
        if is_wanted(reading, holders):
            holders.append(reading.store)
            stale += [] if reading.holds(record) else [reading.store]
    return stale
