"""Everything that a decision depends on."""

from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent.agent.live import Live
from nodepw_agent.agent.settings import Agent
from nodepw_agent.config import Settings
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.stores.base import Reading, Store

if TYPE_CHECKING:
    from nodepw_agent.seeds.seed import Seed


class Setup(NamedTuple):
    settings: Settings
    stores: tuple[Store, ...]
    problem: Problem | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def seed(self) -> "Seed":
        # Imported here: most boots never look at the seed.
        from nodepw_agent.seeds.seed import Seed, seed_from

        return Seed() if self.problem else seed_from(self.settings.seed)

    @property
    def has_nv_store(self) -> bool:
        return any(store.type == "tpm-nv" for store in self.stores)

    def require_valid(self) -> "Setup":
        if self.problem:
            raise self.problem
        return self


class Observation(NamedTuple):
    setup: Setup
    agent: Agent
    hostname: str
    machine: str
    live: Live
    readings: tuple[Reading, ...]
    certified_name: str = ""
    # Whether, were this disk a clone, no record would be there to show it.
    clone_could_hide: bool = False
    findings: tuple[Finding, ...] = ()

    @property
    def unavailable(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.state == "unavailable"]

    @property
    def writable(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.is_writable]

    def is_foreign(self, reading: Reading) -> bool:
        theirs = reading.record.machine if reading.record else ""
        both_known = bool(theirs and self.machine)
        return self.setup.settings.bind_to_machine and both_known and theirs != self.machine
