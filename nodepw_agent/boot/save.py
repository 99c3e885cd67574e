"""Bringing the stores up to date."""

import time
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.boot.store_findings import note_failed_writes, store_findings
from nodepw_agent.findings import Finding, warning
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.saving import is_wanted, next_serial, targets, without_tokens
from nodepw_agent.stores.base import FOUND, UNASKED, Reading, Store, StoreError


class Saved(NamedTuple):
    holders: list[Store]
    findings: list[Finding]


def save(root: Root, observation: Observation, record: Record, deadline: Deadline) -> Saved:
    """Under the lock. A store that fails is a finding, and the others are still written."""
    holders, failures, asides = write_stores(root, observation, record, deadline)
    in_firmware = any(store.in_firmware for store in holders)
    findings = store_findings(root, observation, asides, in_firmware)
    failed = [finding for each, finding in failures if not (each.role == FOUND and in_firmware)]
    note_failed_writes(root, failed)
    return Saved(holders, findings + failed)


def write_stores(
    root: Root, observation: Observation, record: Record, deadline: Deadline
) -> tuple[list[Store], list[tuple[Reading, Finding]], dict[str, str]]:
    """Returns the stores that hold the record, those that failed, and the files set aside."""
    record = without_tokens(observation, record)
    record = record._replace(serial=next_serial(observation, record, int(time.time())))
    holders: list[Store] = []
    failures, asides = [], {}
    pending = targets(observation, record)
    while pending:
        reading = pending.pop(0)
        if not is_wanted(reading, holders):
            continue
        store, is_foreign = reading.store, observation.is_foreign(reading)
        is_slow = [each.store.is_sealed or each.store.uses_tpm for each in (reading, *pending)]
        allowed = deadline if is_slow[0] and not any(is_slow[1:]) else deadline.share()
        try:
            if is_foreign or not reading.holds(record):
                if is_foreign or _would_lose(root, reading, record, holders):
                    asides[store.location] = store.keep_aside(reading, allowed)
                store.write(store.carrying_over(reading, record, is_foreign), allowed)
            if displaced := reading.record and reading.record.displaced_record():
                # Again after each boot, so that `import` has a file for it.
                store.keep_aside(Reading(store, "ok", displaced), allowed)
        except StoreError as failure:
            message = f"The identity was not saved in {store.shown}: {failure.cause}."
            failures.append((reading, warning("store-unwritable", message, failure.fix)))
        else:
            holders.append(store)
    for reading in filter(observation.is_foreign, observation.having(UNASKED)):
        with suppress(StoreError):  # Only so that `import` has a file after a board swap.
            asides[reading.store.location] = reading.store.keep_aside(reading, deadline)
    return holders, failures, asides


def _would_lose(root: Root, reading: Reading, record: Record, holders: list[Store]) -> bool:
    """Whether writing the record destroys something, which must then be set aside first."""
    if reading.record is None:
        return reading.state == "damaged"
    fitted, displaced = reading.store.fit(record), reading.record.password
    is_wanted_back = displaced in record.irreplaceable() - fitted.irreplaceable()
    if is_wanted_back and not fitted.earlier:
        # A file would not last as long as the firmware does.
        cause = "the password that it holds would not fit beside the new one"
        raise StoreError(cause, f"Move to a shorter password: {root.command('rotate')}")
    safe = fitted.irreplaceable().union(*(s.fit(record).irreplaceable() for s in holders))
    return not reading.record.irreplaceable() <= safe
