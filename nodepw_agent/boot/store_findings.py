"""Saying how the stores stand."""

import json
from collections.abc import Mapping
from contextlib import suppress

from nodepw_agent.boot.wording import how_to_claim, unavailable_finding
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host import files
from nodepw_agent.host.machine import is_container
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.witnesses import hear_witnesses
from nodepw_agent.stores.base import FORMER, Reading
from nodepw_agent.stores.directory import RECORD_FILE

_FAILURES_FILE = "/run/nodepw-agent-failed-writes.json"


def store_findings(
    root: Root,
    observation: Observation,
    asides: Mapping[str, str] = {},
    in_firmware: bool | None = None,
) -> list[Finding]:
    """`in_firmware` says whether a save has just put the record there."""
    readings = hear_witnesses(observation).readings
    firmware = [each for each in readings if each.store.in_firmware and each.role.is_written]
    if in_firmware is None:
        in_firmware = any(map(observation.own_record, firmware))
    reported = ("always",) if in_firmware else ("always", "if no other firmware works")
    findings = []
    for reading in readings:
        is_missed = reading.role.is_reported in reported
        if reading.state == "unavailable" and is_missed:
            findings.append(unavailable_finding(reading))
        if reading.role == FORMER:
            findings.append(_retired_finding(root, observation, reading))
        if reading.state == "empty" and reading.cause and is_missed:
            message = f"The identity cannot be saved in {reading.store.shown}: {reading.cause}."
            findings.append(warning("store-unwritable", message, reading.fix))
        if reading.state == "damaged":
            findings.append(_damaged_finding(root, reading, asides.get(reading.store.location)))
    if observation.setup.settings.keep_in_firmware and not firmware:
        message = "`keep-in-firmware` is on, but this machine has neither a TPM nor UEFI variables."
        fix = "Turn either on in its firmware, or give the node a seed or a disk that is spared."
        if is_container(root):
            message = "`keep-in-firmware` is on, but a container has no firmware of its own."
            fix = "Give it a volume for /etc/rancher/node, or a seed."
        findings.append(info("no-firmware", message, fix))
    foreign = [reading for reading in readings if observation.is_foreign(reading)]
    if foreign:
        newest = max(
            foreign, key=lambda r: (r.record.serial if r.record else 0, r.store.holds_history)
        )
        findings.append(_foreign_finding(root, newest, asides.get(newest.store.location)))
    return findings


def failed_writes(root: Root) -> list[Finding]:
    """Those of this boot's last save. Only a write shows that a store is full, for example."""
    try:
        return [Finding(*each) for each in json.loads(root.read_setting(_FAILURES_FILE))]
    except (ValueError, TypeError):
        return []


def note_failed_writes(root: Root, failures: list[Finding]) -> None:
    with suppress(OSError):
        if failures:
            files.write_file(root.path(_FAILURES_FILE), json.dumps(failures).encode())
        else:
            files.remove_file(root.path(_FAILURES_FILE))


def _damaged_finding(root: Root, reading: Reading, aside: str | None) -> Finding:
    message = f"The record in {reading.store.shown} is damaged: {reading.cause}."
    message += f" It was set aside as {aside}." if aside else ""
    fix = "Check the hardware." if aside else f"To write it anew: {root.command('ensure')}"
    if not reading.role.is_written:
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
    claim = how_to_claim(root, record, file) if file else root.command("ensure")
    return warning(
        "foreign-identity", message, f"Only if this is that node, on a new board: {claim}"
    )
