"""Bringing the stores up to date, and saying how they stand."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import next_serial
from nodepw_agent.stores.base import Reading, Store, StoreError
from nodepw_agent.stores.directory import RECORD_FILE


class Saved(NamedTuple):
    holders: list[Store]
    findings: list[Finding]


def save(root: Root, observation: Observation, record: Record, deadline: Deadline) -> Saved:
    """Under the lock. A store that fails is a finding, and the others are still written."""
    record = record._replace(serial=next_serial(observation, record, int(time.time())))
    holders, findings, asides = [], [], {}
    safe: set[str] = set()
    # Those with room for earlier passwords go first, so that the rest need set none aside.
    for reading in sorted(observation.writable, key=lambda each: not each.store.holds_history):
        store, is_foreign = reading.store, observation.is_foreign(reading)
        will_be_safe = safe | store.fit(record).irreplaceable()
        try:
            if is_foreign or not reading.holds(record):
                at_risk = reading.record.irreplaceable() - will_be_safe if reading.record else None
                if at_risk or is_foreign or reading.state == "damaged":
                    asides[store.location] = store.keep_aside(reading, deadline.share())
                store.write(record, deadline.share())
        except StoreError as failure:
            message = f"The identity was not saved in {store.shown}: {failure.cause}."
            findings.append(warning("store-unwritable", message, failure.fix))
        else:
            holders.append(store)
            safe = will_be_safe
    return Saved(holders, store_findings(root, observation, asides) + findings)


def store_findings(
    root: Root, observation: Observation, asides: Mapping[str, str] = {}
) -> list[Finding]:
    findings = [unavailable_finding(reading) for reading in observation.unavailable]
    for reading in observation.readings:
        if reading.retired:
            findings.append(_retired_finding(root, observation, reading))
        if reading.state == "empty" and reading.cause:
            message = f"The identity cannot be saved in {reading.store.shown}: {reading.cause}."
            findings.append(warning("store-unwritable", message, reading.fix))
        if reading.state == "damaged":
            aside = asides.get(reading.store.location)
            message = f"The record in {reading.store.shown} is damaged: {reading.cause}."
            message += f" It was set aside as {aside}." if aside else ""
            fix = "Check the disk." if aside else f"To write it anew: {root.command('ensure')}"
            findings.append(warning("store-damaged", message, fix))
    foreign = [reading for reading in observation.readings if observation.is_foreign(reading)]
    if foreign:
        newest = max(
            foreign, key=lambda r: (r.record.serial if r.record else 0, r.store.holds_history)
        )
        findings.append(_foreign_finding(root, newest, asides.get(newest.store.location)))
    return findings


def unavailable_finding(reading: Reading) -> Finding:
    message = f"The store {reading.store.shown} is unavailable: {reading.cause}."
    return warning("store-unavailable", message, reading.fix)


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
        f"({record.machine}): this disk was cloned or moved."
    )
    message += f" It was set aside as {aside}." if aside else ""
    file = aside or (f"{root.path(store.location)}/{RECORD_FILE}" if store.type == "dir" else None)
    claim = root.command("import", "--force", file) if file else root.command("ensure")
    return warning(
        "foreign-identity", message, f"Only if this is that node, on a new board: {claim}"
    )
