"""Bringing the stores up to date, and saying how they stand."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.decision import unavailable_finding
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.records import next_serial
from nodepw_agent.stores.base import Reading, Store, StoreError
from nodepw_agent.stores.directory import RECORD_FILE

_FAILURES_FILE = "/run/nodepw-agent-failed-writes.json"


class Saved(NamedTuple):
    holders: list[Store]
    findings: list[Finding]


def save(root: Root, observation: Observation, record: Record, deadline: Deadline) -> Saved:
    """Under the lock. A store that fails is a finding, and the others are still written."""
    record = record._replace(serial=next_serial(observation, record, int(time.time())))
    holders: list[Store] = []
    failures, asides = [], {}
    # Those with room for every earlier password go first, so that the rest need set none aside.
    pending = sorted(
        observation.writable, key=lambda r: (r.store.in_firmware, r.found, r.store.is_sealed)
    )
    while pending:
        reading = pending.pop(0)
        if not is_wanted(reading, holders):
            continue
        store, is_foreign = reading.store, observation.is_foreign(reading)
        is_slow = [each.store.is_sealed or each.store.uses_tpm for each in (reading, *pending)]
        allowed = deadline if is_slow[0] and not any(is_slow[1:]) else deadline.share()
        try:
            if is_foreign or not reading.holds(record):
                if is_foreign or _would_lose(reading, record, holders):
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
    for reading in observation.readings:
        if reading.retired and reading.found and observation.is_foreign(reading):
            with suppress(StoreError):  # Only so that `import` has a file after a board swap.
                asides[reading.store.location] = reading.store.keep_aside(reading, deadline)
    in_firmware = any(store.in_firmware for store in holders)
    findings = store_findings(root, observation, asides, in_firmware)
    failed = [finding for each, finding in failures if not (each.found and in_firmware)]
    _note_failures(root, failed)
    return Saved(holders, findings + failed)


def failed_writes(root: Root) -> list[Finding]:
    """Those of this boot's last save. Only a write shows that a store is full, for example."""
    try:
        return [Finding(*each) for each in json.loads(root.read_setting(_FAILURES_FILE))]
    except (ValueError, TypeError):
        return []


def _note_failures(root: Root, failures: list[Finding]) -> None:
    with suppress(OSError):
        if failures:
            files.write_file(root.path(_FAILURES_FILE), json.dumps(failures).encode())
        else:
            files.remove_file(root.path(_FAILURES_FILE))


def is_wanted(reading: Reading, holders: list[Store]) -> bool:
    """`keep-in-firmware` fills one kind of firmware, and keeps up any that has a record already."""
    return not (reading.found and reading.state == "empty" and any(s.in_firmware for s in holders))


def _would_lose(reading: Reading, record: Record, holders: list[Store]) -> bool:
    """Whether writing the record destroys something, which must then be set aside first."""
    if reading.record is None:
        return reading.state == "damaged"
    fitted, displaced = reading.store.fit(record), reading.record.password
    is_newest_earlier = [each.password for each in record.earlier[:1]] == [displaced]
    if is_newest_earlier and displaced not in fitted.irreplaceable():
        # A file would not last as long as the firmware does.
        cause = "the password that it holds would not fit beside the new one"
        raise StoreError(cause, "Move to a shorter password: nodepw-agent rotate")
    safe = fitted.irreplaceable().union(*(s.fit(record).irreplaceable() for s in holders))
    return not reading.record.irreplaceable() <= safe


def store_findings(
    root: Root,
    observation: Observation,
    asides: Mapping[str, str] = {},
    in_firmware: bool | None = None,
) -> list[Finding]:
    """`in_firmware` says whether a save has just put the record there."""
    firmware = [r for r in observation.readings if r.store.in_firmware and not r.retired]
    if in_firmware is None:
        in_firmware = any(map(observation.own_record, firmware))
    findings = []
    for reading in observation.readings:
        # Firmware that we merely found is not missed if it is not asked for, or another serves.
        is_missed = not (reading.found and (reading.retired or in_firmware))
        if reading.state == "unavailable" and is_missed:
            findings.append(unavailable_finding(reading))
        if reading.retired and not reading.found:
            findings.append(_retired_finding(root, observation, reading))
        if reading.state == "empty" and reading.cause and is_missed:
            message = f"The identity cannot be saved in {reading.store.shown}: {reading.cause}."
            findings.append(warning("store-unwritable", message, reading.fix))
        if reading.state == "damaged":
            findings.append(_damaged_finding(root, reading, asides.get(reading.store.location)))
    if observation.setup.settings.keep_in_firmware and not firmware:
        message = "`keep-in-firmware` is on, but this machine has neither a TPM nor UEFI variables."
        fix = "Turn either on in its firmware, or give the node a seed or a disk that is spared."
        findings.append(info("no-firmware", message, fix))
    foreign = [reading for reading in observation.readings if observation.is_foreign(reading)]
    if foreign:
        newest = max(
            foreign, key=lambda r: (r.record.serial if r.record else 0, r.store.holds_history)
        )
        findings.append(_foreign_finding(root, newest, asides.get(newest.store.location)))
    return findings


def _damaged_finding(root: Root, reading: Reading, aside: str | None) -> Finding:
    message = f"The record in {reading.store.shown} is damaged: {reading.cause}."
    message += f" It was set aside as {aside}." if aside else ""
    fix = "Check the hardware." if aside else f"To write it anew: {root.command('ensure')}"
    if reading.retired:
        fix = f"To write it anew: {root.command('install', '--keep-in-firmware')}"
    return warning("store-damaged", message, fix)


def _retired_finding(root: Root, observation: Observation, reading: Reading) -> Finding:
    message = f"{reading.store.shown} is no longer configured, but has the only record."
    clear = root.command("forget", "--store", reading.store.location)
    if observation.writable:
        return info("store-retired", message, f"Once a configured store has it: {clear}")
    message += " It is not kept up to date, yet a lost password would be restored from it."
    return warning("store-retired", message, f"Configure a store, or rely on the seed: {clear}")


def _foreign_finding(root: Root, reading: Reading, aside: str | None) -> Finding:
    store, record = reading.store, reading.record or Record()
    message = (
        f"The record in {store.shown} is that of {record.name or 'a node'} on another machine "
        f"({record.machine or 'one with no UUID'})."
    )
    set_aside = f" It was set aside as {aside}." if aside else ""
    if reading.own_aside:
        message += f"{set_aside} This machine's own record was found among those set aside."
        fix = "If two machines share this store, give each a directory of its own."
        return warning("foreign-identity", message, fix)
    message += f" This {'machine' if store.in_firmware else 'disk'} was cloned or moved.{set_aside}"
    file = aside or (None if store.in_firmware else f"{root.path(store.location)}/{RECORD_FILE}")
    claim = root.command("import", "--force", file) if file else root.command("ensure")
    return warning(
        "foreign-identity", message, f"Only if this is that node, on a new board: {claim}"
    )
