"""Everything that a decision depends on."""

from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent.agent.live import Live
from nodepw_agent.agent.settings import Agent
from nodepw_agent.config import Settings
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.identity import Record, SeedKind
from nodepw_agent.policy.ownership import machine_id, owner_of
from nodepw_agent.stores.base import Reading, Store

if TYPE_CHECKING:
    from nodepw_agent.seeds.seed import Seed


class Setup(NamedTuple):
    settings: Settings
    stores: tuple[Store, ...]
    problem: Problem | None = None
    findings: tuple[Finding, ...] = ()
    # What `keep-in-firmware` adds on this machine, the preferred one first.
    firmware: tuple[Store, ...] = ()

    @property
    def seed(self) -> "Seed":
        # Imported here: most boots never look at the seed.
        from nodepw_agent.seeds.seed import Seed, seed_from

        return Seed() if self.problem else seed_from(self.settings.seed)

    def require_valid(self) -> "Setup":
        if self.problem:
            raise self.problem
        return self


class Observation(NamedTuple):
    setup: Setup
    agent: Agent
    hostname: str
    machine: str  # As derivations take it. `machine_id` is what tells machines apart.
    live: Live
    readings: tuple[Reading, ...]  # The configured stores, and the fallbacks that count now.
    certified_name: str = ""
    # A copy of this disk would have the kubelet's certificate, but no store to expose the clone.
    clone_could_hide: bool = False
    findings: tuple[Finding, ...] = ()
    # Stores that are not configured. The hook reads them, and fills in the next two fields,
    # only for a node that needs them.
    fallbacks: tuple[Reading, ...] = ()
    seed_kind: SeedKind = "none"
    missing_mount: Finding | None = None
    unwritable_password_file: Finding | None = None
    is_running: bool = True  # False for an image.
    is_second_unit: bool = False  # The record's name is another unit's to change.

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
        """Configured stores that cannot be read. A new password waits for them without end."""
        return [each for each in self.readings if each.state == "unavailable" and not each.found]

    @property
    def late_hardware(self) -> list[Reading]:
        """Firmware that we merely found, and that may yet answer."""
        unread = (each for each in self.readings if each.state == "unavailable")
        return [each for each in unread if each.found and not each.is_hopeless]

    @property
    def writable(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.is_writable]

    def is_foreign(self, reading: Reading) -> bool:
        return reading.record is not None and owner_of(self, reading.record) == "theirs"

    def own_record(self, reading: Reading) -> Record | None:
        return reading.own_aside if self.is_foreign(reading) else reading.record

    def own_firmware_records(self) -> list[Record]:
        """Those in firmware that is not configured."""
        records = (self.own_record(each) for each in self.fallbacks if each.store.in_firmware)
        return [record for record in records if record]
