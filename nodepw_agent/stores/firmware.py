"""What the TPM's NV index and the UEFI variable have in common: 512 bytes that outlast disks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nodepw_agent.findings import on_node
from nodepw_agent.host import durability, files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.stores import asides, nv_record
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES, Reading, Store, StoreError
from nodepw_agent.stores.record import UPGRADE, Damaged, Newer


class FirmwareStore(Store):
    in_firmware = True
    holds_history = False

    def __init__(self, root: Root) -> None:
        self._root = root
        # The firmware has no room for what is set aside.
        self._aside_file = f"{DEFAULT_DIRECTORIES[1]}/{self.type}"

    def fit(self, record: Record) -> Record:
        return nv_record.fit(record)

    def keep_aside(self, reading: Reading, deadline: Deadline) -> str:
        reading = reading._replace(data=reading.data or self._encode(reading.record or Record()))
        replacing = asides.superseded(reading, lambda: self.asides(deadline))
        with self._at_asides() as file:
            files.make_directory(os.path.dirname(file), 0o700)
            return asides.keep(file, reading, replacing)

    def asides(self, deadline: Deadline) -> dict[str, Record | None]:
        with self._at_asides() as file:
            found = asides.read_all(file)
        return {each: self._interpret(data).record for each, data in found.items()}

    def count_asides(self, deadline: Deadline) -> int:
        with suppress(StoreError):
            return len(self.asides(deadline))
        return 0

    def carrying_over(self, reading: Reading, record: Record, is_foreign: bool) -> Record:
        held = reading.record or Record()
        if (
            is_foreign
            and held.password
            and durability.why_path_volatile(self._root, self._aside_file)
        ):
            # The UUID may only have changed, and this is the one lasting copy of that password.
            return record._replace(displaced=(held.password, held.id, held.name, held.machine))
        is_claimed = held.displaced and held.displaced[0] in record.irreplaceable()
        return record if is_claimed else record._replace(displaced=held.displaced)

    def why_volatile(self) -> str | None:
        return None

    def _clear_asides(self) -> bool:
        with self._at_asides() as file:
            return files.remove_with_asides(file)

    def _interpret(self, data: bytes) -> Reading:
        if not data.strip(b"\0"):
            return Reading(self, "empty")
        try:
            return Reading(self, "ok", nv_record.decode(data), data)
        except Newer as failure:
            return Reading(self, "unavailable", data=data, cause=str(failure), fix=UPGRADE)
        except Damaged as failure:
            return Reading(self, "damaged", data=data, cause=str(failure))

    def _encode(self, record: Record) -> bytes:
        try:
            return nv_record.encode(record)
        except ValueError as failure:
            fix = ("Move to a shorter one: ", on_node("rotate"))
            raise StoreError(str(failure), fix) from None

    @contextmanager
    def _at_asides(self) -> Iterator[str]:
        try:
            yield self._root.path(self._aside_file)
        except OSError as failure:
            place = self._root.shown(os.path.dirname(self._aside_file))
            cause = f"{place}, where its old records go, gives: {files.reason(failure)}"
            raise StoreError(cause, f"Check {place} and its disk.") from None
