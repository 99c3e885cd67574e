"""Two boards, two disks and a server, in memory, run by the real decision and the real saving."""

from functools import cache
from typing import NamedTuple

from nodepw_agent.agent.live import Live, LiveFile
from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.agent.settings import Agent
from nodepw_agent.agent.unit import Unit
from nodepw_agent.config import parse_settings
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.identity import Identity, Record
from nodepw_agent.node.save import write_stores
from nodepw_agent.policy.facts import Facts, Setup, Waited
from nodepw_agent.policy.owner import with_firmware_kept_in_sync, without_template_identity
from nodepw_agent.policy.password import SeedAnswer, Start, decide
from nodepw_agent.stores import nv_record
from nodepw_agent.stores.base import CONFIGURED, KEEP_IN_FIRMWARE, OTHER_FIRMWARE, Reading, Store
from tests.support.node import MACHINE_A, MACHINE_B

UUIDS = (MACHINE_A, MACHINE_B)
NO_NAME = "localhost"
_fit = cache(nv_record.fit)


class Kind:
    """A configuration, which every image has, and the hardware that both boards have."""

    def __init__(
        self, text="", seed="none", firmware=(), diskless=False, with_id=False, first=None
    ):
        """`first` is the configuration of each board's first image, if that had another."""
        self.settings, self.first_settings = (
            parse_settings([("config.yaml", each.encode())]) for each in (text, first or text)
        )
        self.is_default = not (text or first) and seed in ("none", "auto-tpm")
        self.keeps_in_firmware = bool(self.settings.keep_in_firmware or (diskless and firmware))
        self.seed, self.firmware, self.diskless = seed, firmware, diskless
        unit = Unit("rke2-agent.service")
        self.agent = Agent(unit, PROFILES["rke2"], name_source="hostname", with_node_id=with_id)


class Disk(NamedTuple):
    hostname: str
    seed: str  # The name that it was provisioned for.
    password: str = ""
    id: str = ""
    certificate: str = ""
    record: Record | None = None
    asides: tuple[Record, ...] = ()
    is_first: bool = False

    def emptied(self):
        return Disk(self.hostname, self.seed, is_first=self.is_first)


class Board(NamedTuple):
    disk: Disk | None = None
    tpm: Record | None = None
    efi: Record | None = None
    node: str = ""  # What the server has accepted it as, since it booted.
    home: str = ""  # What it must be after a boot at which nothing is late.


class World(NamedTuple):
    boards: tuple[Board, Board] = (Board(), Board())
    spare: Disk | None = None
    secrets: frozenset[tuple[str, str]] = frozenset()
    made: int = 0  # How many random passwords there have been.

    def with_board(self, index, **changes):
        boards = list(self.boards)
        boards[index] = boards[index]._replace(**changes)
        return self._replace(boards=tuple(boards))

    def alone(self, index):
        """All that the hook on one machine could see."""
        return World(made=self.made).joined_by(self, index)

    def joined_by(self, other, index):
        disk, tpm, efi, *_ = other.boards[index]
        return self.with_board(index, disk=disk, tpm=tpm, efi=efi)._replace(made=other.made)

    def with_secret(self, name, password):
        return self._replace(secrets=frozenset({**dict(self.secrets), name: password}.items()))

    def accepts(self, name, password):
        return dict(self.secrets).get(name, password) == password


class MemoryStore(Store):
    def __init__(self, kind, record):
        self.type = self.location = self.shown = kind
        self.in_firmware, self.uses_tpm = kind != "dir", kind == "tpm"
        self.record, self.kept, self.writes = record, [], 0

    def reading(self, is_silent=False):
        if is_silent and self.uses_tpm:
            return Reading(self, "unavailable")
        return Reading(self, "ok" if self.record else "empty", self.record)

    def fit(self, record):
        return _fit(record) if self.in_firmware else record

    def write(self, record, deadline):
        self.record, self.writes = self.fit(record), self.writes + 1

    def keep_aside(self, reading, deadline):
        self.kept.append(reading.record)
        return "aside"


class Machine:
    """One board with its disk, for as long as one boot or command takes."""

    def __init__(self, kind, world, index, is_silent=False):
        self.kind, self.world, self.index, self.is_silent = kind, world, index, is_silent
        board = world.boards[index]
        self.disk, self.made = board.disk, world.made
        self.directory = MemoryStore("dir", self.disk.record)
        self.firmware = [MemoryStore(each, getattr(board, each)) for each in kind.firmware]

    def observe(self, hostname=None, has_waited=True):
        kind, disk = self.kind, self.disk
        settings = kind.first_settings if disk.is_first else kind.settings
        role = KEEP_IN_FIRMWARE if settings.keep_in_firmware or kind.diskless else OTHER_FIRMWARE
        firmware = tuple(self.firmware) if role == KEEP_IN_FIRMWARE else ()
        setup = Setup(settings, (self.directory,), firmware=firmware, is_diskless=kind.diskless)
        readings = [self.directory.reading().with_role(CONFIGURED)]
        readings += [store.reading(self.is_silent).with_role(role) for store in self.firmware]
        files = (LiveFile(data=text.encode() or None) for text in (disk.password, disk.id))
        facts = Facts(
            setup,
            kind.agent,
            hostname or disk.hostname,
            UUIDS[self.index],
            Live(next(files), id_file=next(files)),
            tuple(readings),
            disk.certificate,
            seed_kind={"node": "provisioned", "fleet": "provisioned"}.get(kind.seed, kind.seed),
            waited=Waited(has_waited, has_waited),
        )
        own = [
            each for each in (*disk.asides, *self.directory.kept) if facts.owner_of(each) == "ours"
        ]
        if own and facts.is_foreign(readings[0]):
            readings[0] = readings[0]._replace(own_aside=max(own, key=lambda each: each.serial))
        facts = without_template_identity(facts._replace(readings=tuple(readings)))
        return with_firmware_kept_in_sync(facts)

    def ask_seed(self, name):
        seed = self.kind.seed
        if (seed == "auto-tpm" and self.is_silent) or (seed == "fleet" and name == NO_NAME):
            return SeedAnswer(failure=Problem("seed-unavailable", "", "", TRY_LATER))
        secret = {"node": self.disk.seed, "fleet": name, "auto-tpm": self.index}.get(seed)
        if secret is None:
            return SeedAnswer()
        return SeedAnswer(
            Identity(f"seed-{secret}", f"{sum(map(ord, str(secret))):07x}{self.index}")
        )

    def decide(self, facts):
        number = self.made + 1
        return decide(facts, Start(self.ask_seed, Identity(f"random-{number}", f"f{number:07x}")))

    def take(self, facts, record):
        """Save the record, and make it the live identity."""
        write_stores(facts, record, Deadline(1))
        number = self.made + 1
        self.made += bool({f"random-{number}", f"f{number:07x}"} & record.irreplaceable())
        self.disk = self.disk._replace(password=record.password, id=record.id)

    def left(self):
        asides = tuple(dict.fromkeys((*self.disk.asides, *self.directory.kept)))
        disk = self.disk._replace(record=self.directory.record, asides=asides)
        in_firmware = {store.type: store.record for store in self.firmware}
        return self.world.with_board(self.index, disk=disk, **in_firmware)._replace(made=self.made)
