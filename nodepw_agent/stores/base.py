"""What every store can do, why one is read, and what a reading of it gives."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

from nodepw_agent.findings import Fix
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.identity import Record, Seal
from nodepw_agent.stores.record import RECORD_LIMIT

DEFAULT_DIRECTORIES = ("/var/lib/rancher/nodepw-agent", "/var/lib/nodepw-agent")


class StoreError(Exception):
    def __init__(self, cause: str, fix: Fix, is_hopeless: bool = False) -> None:
        super().__init__(cause, fix, is_hopeless)
        self.cause, self.fix, self.is_hopeless = cause, fix, is_hopeless


class Store(Protocol):
    """Methods that act raise StoreError."""

    type: str
    location: str  # As configured, and as `forget --store` takes it.
    location_key: str  # What `status --json` calls the location.
    shown: str
    # A store is one of two sorts. Firmware outlasts the machine's disks, has little room, and wears
    # out. For any other, `location` is a directory.
    in_firmware: bool
    # Either makes a store slow, so that the hook gives it more time.
    uses_tpm: bool = False
    is_sealed: bool = False

    def read(self, deadline: Deadline) -> "Reading": ...

    def fit(self, record: Record) -> Record:
        """The part of the record that this store would hold."""

    def write(self, record: Record, deadline: Deadline) -> None: ...

    def keep_aside(self, reading: "Reading", deadline: Deadline) -> str:
        """Save what was read, before it is overwritten. Returns a file that `import` can read."""

    def asides(self, deadline: Deadline) -> dict[str, Record | None]:
        """What was set aside, by file, the oldest first. None for what is not a sound record."""

    def count_asides(self, deadline: Deadline) -> int:
        """Without opening a seal. Zero if they cannot be listed."""

    def clear(self, deadline: Deadline) -> bool:
        """Delete the record and all that was kept aside. Returns whether there was any."""

    def carrying_over(self, reading: "Reading", record: Record, is_foreign: bool) -> Record:
        """What to write over this reading: the record, and whatever has nowhere else to go."""
        return record

    def why_volatile(self) -> str | None:
        """None if it lasts through a reboot."""


class Role(NamedTuple):
    """Why a store is read, and what follows from that."""

    name: str
    is_written: bool
    is_awaited: Literal["without end", "until the timeout", "never"]  # By a node with no password.
    is_reported: Literal["always", "if no other firmware works", "never"]  # If it cannot be used.


# Named under `stores`, or one of the default directories.
CONFIGURED = Role("configured", True, "without end", "always")
# This machine's firmware, where `keep-in-firmware` is true, or is auto and there is no disk.
KEEP_IN_FIRMWARE = Role("keep-in-firmware", True, "until the timeout", "if no other firmware works")
# This machine's firmware otherwise. An earlier image may have left a record there.
OTHER_FIRMWARE = Role("other firmware", False, "until the timeout", "never")
# Such firmware, if its record is this very node's. A re-image would restore from it, so it must
# not fall behind.
KEPT_IN_SYNC = Role("kept in sync", True, "until the timeout", "if no other firmware works")
# A default directory that `stores` has replaced.
FORMER_DEFAULT = Role("former default", False, "never", "never")


class Reading(NamedTuple):
    store: Store
    state: Literal["ok", "empty", "damaged", "unavailable"]
    record: Record | None = None
    data: bytes = b""
    cause: str = ""
    fix: Fix = ""
    seal: Seal | None = None
    sealed_as_configured: bool = True
    role: Role = CONFIGURED
    is_hopeless: bool = False  # Unavailable, and waiting will not change that.
    own_aside: Record | None = None  # This machine's record, which another machine's displaced.

    def __repr__(self) -> str:
        return f"Reading({self.store.shown!r}, {self.state!r})"

    def with_role(self, role: Role) -> "Reading":
        return self._replace(role=role)

    @property
    def is_late(self) -> bool:
        """It may yet answer, and will be passed over if it does not."""
        may_answer = self.state == "unavailable" and not self.is_hopeless
        return may_answer and self.role.is_awaited == "until the timeout"

    @property
    def is_writable(self) -> bool:
        """An empty store has a `cause` only when it can never take a record."""
        is_useless = self.state == "empty" and bool(self.cause)
        return self.state != "unavailable" and not is_useless and self.role.is_written

    def holds(self, record: Record) -> bool:
        """Whether writing this record would change nothing that matters."""
        if self.record is None or not self.sealed_as_configured:
            return False
        if self.store.in_firmware:  # Firmware wears out, so a serial is no reason to write.
            record = record._replace(serial=self.record.serial, displaced=self.record.displaced)
        return self.store.fit(record) == self.record


# Records that were displaced from a store, in files beside one another


def read_asides(file: str) -> dict[str, bytes]:
    """What was set aside from this file, by its own file, the oldest first."""
    found = ((each, files.read_file(each, RECORD_LIMIT)) for each in files.list_asides(file))
    return {each: data or b"" for each, data in found}


def superseded_aside(
    reading: Reading, kept: Callable[[], Mapping[str, Record | None]]
) -> str | None:
    """An earlier copy from the same machine, with no password or id that this one lacks."""
    if (new := reading.record) is None:
        return None
    for file, old in kept().items():
        if old and old.machine == new.machine and old.irreplaceable() <= new.irreplaceable():
            return file
    return None


def write_aside(file: str, reading: Reading, replacing: str | None) -> str:
    if replacing is None:
        return files.keep_aside(file, reading.data)
    if files.read_file(replacing, RECORD_LIMIT) != reading.data:
        files.write_file(replacing, reading.data)
    return replacing
