"""Saying so when an identity is kept only in RAM, and where it could be kept instead."""

import json
from collections.abc import Sequence

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.boot.setup import unconfigured_firmware
from nodepw_agent.config import CONFIG_FILE
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host import durability
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.stores.base import FOUND, UNASKED, Store
from nodepw_agent.stores.registry import firmware_stores


def hook_findings(
    root: Root, observation: Observation, record: Record, holders: Sequence[Store]
) -> list[Finding]:
    """What the hook can tell without asking the seed."""
    if record.derived or observation.unavailable:  # The latter has a finding of its own.
        return []
    if any(store.why_volatile() is None for store in holders):
        return []
    if any(held.password == record.password for held in observation.firmware_records):
        return []
    if not observation.setup.stores and observation.setup.seed.source(root):
        return []  # With no record, only the seed knows whether this password is its own.
    return [not_durable(root, observation, why_live_volatile(root, observation) is None)]


def why_live_volatile(root: Root, observation: Observation) -> str | None:
    agent = observation.agent
    path = PASSWORD_FILE if agent.profile.has_password else agent.certificate_file
    return durability.why_path_volatile(root, path)


def can_save_durably(observation: Observation) -> bool:
    return any(each.store.why_volatile() is None for each in observation.writable)


def not_durable(root: Root, observation: Observation, survives: bool) -> Finding:
    volatile = [(store.shown, store.why_volatile()) for store in observation.setup.stores]
    reasons = "; ".join(f"{shown} is {why}" for shown, why in volatile if why)
    reasons = reasons or "no lasting store holds it"
    if can_save_durably(observation):
        fix = root.command("ensure" if observation.agent.unit.hook else "install")
    else:
        fix = firmware_command(root, observation) or where_to_store(root)
        if not firmware_stores(root):
            reasons += "; and this machine has no TPM or UEFI variables of its own"
    if survives:
        return info(
            "not-durable", f"The agent's own file is the only lasting copy: {reasons}.", fix
        )
    return warning("not-durable", f"The identity would not survive a reboot: {reasons}.", fix)


def firmware_command(root: Root, observation: Observation) -> str | None:
    """The command that keeps the identity in firmware, unless it would change nothing here."""
    useless = {
        each.store.location
        for each in observation.having(UNASKED)
        if not each.having(FOUND).is_writable or each.store.why_volatile()
    }
    if all(store.location in useless for store in unconfigured_firmware(root, observation.setup)):
        return None
    return root.command("install", "--keep-in-firmware")


def where_to_store(root: Root) -> str:
    if mount := durability.lasting_mount(root):
        store = {"type": "dir", "path": f"{mount.rstrip('/')}/nodepw-agent", "mount": mount}
        fix = f"{mount} would do. Configure `stores: [{json.dumps(store)}]`"
    else:
        fix = "Mount a disk, say at /var/mnt/state, and name a directory on it under `stores`"
    return (
        f"{fix} in {root.shown(CONFIG_FILE)}.\n"
        "Or give the node a seed (`render --fleet-key`), or turn on the chart's `autoRepair`."
    )
