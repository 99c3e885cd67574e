"""What every store can do."""

from typing import Literal, NamedTuple, Protocol

from nodepw_agent.host.deadline import Deadline
from nodepw_agent.identity import Record, Seal

DEFAULT_DIRECTORIES = ("/var/lib/rancher/nodepw-agent", "/var/lib/nodepw-agent")


class StoreError(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix


class Store(Protocol):
    """Methods that act raise StoreError."""

    type: str
    location: str  # As configured, and as `forget --store` takes it.
    shown: str
    holds_history: bool

    def read(self, deadline: Deadline) -> "Reading": ...

    def fit(self, record: Record) -> Record:
        """The part of the record that this store would hold."""

    def write(self, record: Record, deadline: Deadline) -> None: ...

    def keep_aside(self, reading: "Reading", deadline: Deadline) -> str:
        """Save what was read, before it is overwritten. Returns a file that `import` can read."""

    def clear(self, deadline: Deadline) -> bool:
        """Delete the record and all that was kept aside. Returns whether there was any."""

    def why_volatile(self) -> str | None:
        """None if it lasts through a reboot."""


class Reading(NamedTuple):
    store: Store
    state: Literal["ok", "empty", "damaged", "unavailable"]
    record: Record | None = None
    data: bytes = b""
    cause: str = ""
    fix: str = ""
    seal: Seal | None = None
    sealed_as_configured: bool = True
    retired: bool = False  # No longer configured: read as a last resort, and never written.

    def __repr__(self) -> str:
        return f"Reading({self.store.shown!r}, {self.state!r})"

    @property
    def is_writable(self) -> bool:
        """An empty store has a `cause` only when something else has taken its place."""
        is_taken = self.state == "empty" and bool(self.cause)
        return self.state != "unavailable" and not is_taken and not self.retired

    def holds(self, record: Record) -> bool:
        """Whether writing this record would change nothing that matters."""
        if self.record is None or not self.sealed_as_configured:
            return False
        if not self.store.holds_history:  # NV memory wears out, so a serial is no reason to write.
            record = record._replace(serial=self.record.serial)
        return self.store.fit(record) == self.record
