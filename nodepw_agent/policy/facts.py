"""Everything that a decision depends on. node/observe.py gathers it."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.agent.live import Live
from nodepw_agent.agent.settings import Agent
from nodepw_agent.config import Settings
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host.machine import machine_id, same_machine
from nodepw_agent.identity import Record, SeedKind
from nodepw_agent.stores.base import CONFIGURED, KEEP_IN_FIRMWARE, Reading, Role, Store

if TYPE_CHECKING:
    from nodepw_agent.stores.seeds import Seed

Owner = Literal["ours", "theirs", "unknown"]


class Setup(NamedTuple):
    settings: Settings
    stores: tuple[Store, ...]
    problem: Problem | None = None
    firmware: tuple[Store, ...] = ()  # What `keep-in-firmware` adds, the preferred one first.
    is_diskless: bool = False  # None of `stores` is a directory that outlasts a reboot.

    @property
    def seed(self) -> "Seed":
        from nodepw_agent.stores.seeds import Seed, seed_from  # An unchanged start needs no seed.

        return Seed() if self.problem else seed_from(self.settings.seed)

    def require_valid(self) -> "Setup":
        if self.problem:
            raise self.problem
        return self


class Waited(NamedTuple):
    """Which of the bounded waits are over."""

    for_name: bool = True
    for_hardware: bool = True


class Facts(NamedTuple):
    setup: Setup
    agent: Agent
    hostname: str
    machine: str  # The raw UUID or serial, for derivations. `machine_id` tells machines apart.
    live: Live
    readings: tuple[Reading, ...]
    certified_name: str = ""  # In the kubelet's certificate. Left unread if `is_routine`.
    # A copy of this disk would have the kubelet's certificate, but no store to expose the clone.
    clone_could_hide: bool = False
    findings: tuple[Finding, ...] = ()
    accepted_name: str = ""  # The name under which `check` was accepted during this boot.
    refused_name: str = ""  # The name under which the running `check` has just been refused.
    # The live files that came with a template's disk. `live` is as if they were gone already.
    from_template: tuple[str, ...] = ()
    join_tokens: frozenset[str] = frozenset()  # Never to be copied into firmware.
    token_file_setting: str = ""  # The agent's setting that names the password file as a token's.
    # The hook fills in the next three only for a node that has no live password.
    seed_kind: SeedKind = "none"
    missing_mount: Finding | None = None
    sees_hosts_firmware: bool = False  # A container, which leaves that alone.
    unwritable_password_file: Finding | None = None  # For forecasts. The hook just tries.
    is_running: bool = True  # False for an image.
    is_second_unit: bool = False  # The record's name is another unit's to change.
    waited: Waited = Waited()

    @property
    def machine_id(self) -> str:
        return machine_id(self.machine)

    @property
    def present_name(self) -> str:
        """The base name that the agent would use without us. Empty if it cannot be known."""
        source = self.agent.name_source
        if source == "hostname":
            return self.hostname.lower()
        return self.agent.given_name if source in ("flag", "config", "environment") else ""

    @property
    def unavailable(self) -> list[Reading]:
        """The stores that cannot be read, and that a new password waits for without end."""
        unread = (each for each in self.readings if each.state == "unavailable")
        return [each for each in unread if each.role.is_awaited == "without end"]

    @property
    def writable(self) -> list[Reading]:
        return [each for each in self.readings if each.is_writable]

    @property
    def firmware_records(self) -> list[Record]:
        return self.own_records([each for each in self.readings if each.store.in_firmware])

    @property
    def derives(self) -> bool:
        """Whether a new password would come from the seed.

        A TPM would give the board's next owner the same password. So under `seed: auto` it serves
        only on a diskless host, or where `keep-in-firmware: true` finds no firmware to write.
        """
        if self.seed_kind != "auto-tpm":
            return self.seed_kind != "none"
        # A cloud's node cannot be healed, so it needs the password that earlier releases derived.
        if self.setup.is_diskless or self.agent.name_source == "cloud":
            return True
        can_write = any(each.is_writable for each in self.having(KEEP_IN_FIRMWARE))
        return bool(self.setup.settings.keep_in_firmware) and not can_write

    @property
    def is_routine(self) -> bool:
        """Whether the records alone decide this start, so the certificate need not be read."""
        records = [each.record for each in self.having(CONFIGURED) if not each.store.in_firmware]
        return bool(records) and all(
            record
            and record.password
            and self.live.password in ("", record.password)
            and self.live.id in ("", record.id)
            and record.with_id == self.agent.with_node_id
            and (record.id or not record.with_id)
            and (record.name == self.present_name or self.agent.name_source == "cloud")
            and record == record.as_joined()
            and not record.stopgap
            and self.owner_of(record) == "ours"
            for record in records
        )

    def having(self, *roles: Role) -> list[Reading]:
        return [each for each in self.readings if each.role in roles]

    def would_hold(self, old_name: str, new_name: str) -> bool:
        """Whether the `name` setting keeps a node's old name when its host gets the new one."""
        policy = self.setup.settings.name
        is_drift = not names.is_real(new_name) or names.only_domain_differs(old_name, new_name)
        wants_to = policy == "always" or (policy == "auto" and is_drift)
        return wants_to and self.agent.name_source == "hostname" and names.is_real(old_name)

    def owner_of(self, record: Record) -> Owner:
        """A record whose owner is unknown is used: without an id, nothing could show a clone."""
        here, there = self.machine_id, machine_id(record.machine)
        if not self.setup.settings.bind_to_machine:
            return "ours"
        if here and there:
            return "ours" if same_machine(here, there) else "theirs"
        if not here or record.origin == "import":
            return "unknown"
        if record.origin or record.machine:  # It was made on a machine with no id: a template.
            return "theirs"
        # Release 0.1.0 did not note whether a record was imported, so the host name must vouch
        # for it. A certificate shows that the disk has run before: then only the same name does.
        present = self.present_name
        none_came = names.is_placeholder(present) and self.waited.for_name
        is_alike = names.only_domain_differs(record.name, present)
        is_imported = not self.certified_name and (
            is_alike or (none_came and not self.live.password)
        )
        return "unknown" if record.name == present or is_imported else "theirs"

    def is_foreign(self, reading: Reading) -> bool:
        return reading.record is not None and self.owner_of(reading.record) == "theirs"

    def own_record(self, reading: Reading) -> Record | None:
        return reading.own_aside if self.is_foreign(reading) else reading.record

    def own_records(self, readings: list[Reading]) -> list[Record]:
        """The newest first. At the same serial, a directory's: firmware holds only a part."""
        own = filter(
            None, map(self.own_record, sorted(readings, key=lambda r: r.store.in_firmware))
        )
        return sorted(own, key=lambda record: (not record.password, -record.serial))
