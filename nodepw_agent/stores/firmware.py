"""The stores in firmware: 512 bytes, in the TPM or a UEFI variable, that outlast the disks."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from nodepw_agent.config import Section
from nodepw_agent.findings import on_node
from nodepw_agent.host import durability, efi, files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import Tpm, TpmError, TpmUnusable, memory_file, require_tpm
from nodepw_agent.identity import Record
from nodepw_agent.stores import nv_record
from nodepw_agent.stores.base import (
    DEFAULT_DIRECTORIES,
    Reading,
    Store,
    StoreError,
    read_asides,
    superseded_aside,
    write_aside,
)
from nodepw_agent.stores.record import UPGRADE, Damaged, Newer


class FirmwareStore(Store):
    in_firmware = True

    def __init__(self, root: Root) -> None:
        self._root = root
        # The firmware has no room for what is set aside.
        self._aside_file = f"{DEFAULT_DIRECTORIES[1]}/{self.type}"

    def fit(self, record: Record) -> Record:
        return nv_record.fit(record)

    def keep_aside(self, reading: Reading, deadline: Deadline) -> str:
        reading = reading._replace(data=reading.data or self._encode(reading.record or Record()))
        replacing = superseded_aside(reading, lambda: self.asides(deadline))
        with self._at_asides() as file:
            files.make_directory(os.path.dirname(file), 0o700)
            return write_aside(file, reading, replacing)

    def asides(self, deadline: Deadline) -> dict[str, Record | None]:
        with self._at_asides() as file:
            found = read_asides(file)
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


# An NV index of the TPM

DEFAULT_INDEX = 0x018E7077
_LOWEST_INDEX, _HIGHEST_INDEX = 0x01000000, 0x01BFFFFF
# SHA-256 of "nodepw-agent/v1/nv". As the index's policy, which nothing uses, it marks the index
# as ours from the moment that it exists, even if the power fails before the first write.
_OUR_MARK = "5b99c51724945b0a42703278a041d5963b24c852c741f007690ee380e496faf0"
# The index's own empty password keeps working after someone gives the owner one.
_ATTRIBUTES = "ownerread|ownerwrite|authread|authwrite|no_da"
_OWNER_HAS_PASSWORD = re.compile(rb"ownerAuthSet:\s*1")
_NOT_OUR_INDEX = StoreError(
    "the index is not ours, and was left alone",
    "Give the store a free `index`; see: tpm2_getcap handles-nv-index",
)


class NvStore(FirmwareStore):
    type = "tpm-nv"
    location_key = "index"
    uses_tpm = True

    def __init__(self, root: Root, index: int) -> None:
        super().__init__(root)
        self.location = hex(index)
        self.shown = f"TPM NV index {self.location}"

    @classmethod
    def from_settings(cls, root: Root, section: Section) -> "NvStore":
        section.allow("type", "index")
        return cls(root, section.integer("index", DEFAULT_INDEX, _LOWEST_INDEX, _HIGHEST_INDEX, 16))

    def read(self, deadline: Deadline) -> Reading:
        try:
            with self._tpm() as tpm:
                state = self._state(tpm, deadline)
                if state == "theirs":
                    return Reading(
                        self, "empty", cause=_NOT_OUR_INDEX.cause, fix=_NOT_OUR_INDEX.fix
                    )
                if state == "absent" and _OWNER_HAS_PASSWORD.search(
                    tpm.run(("tpm2_getcap", "properties-variable"), deadline)
                ):
                    cause = "the TPM's owner has a password, so the index cannot be created"
                    fix = "Clear that password for one start of the agent, or use the efi store."
                    return Reading(self, "empty", cause=cause, fix=fix)
                read = ("tpm2_nvread", self.location, "-C", self.location)
                return self._interpret(tpm.run(read, deadline) if state == "written" else b"")
        except StoreError as failure:
            reading = Reading(self, "unavailable", cause=failure.cause, fix=failure.fix)
            return reading._replace(is_hopeless=failure.is_hopeless)

    def write(self, record: Record, deadline: Deadline) -> None:
        data = self._encode(record)
        with self._tpm() as tpm:
            state = self._state(tpm, deadline)
            if state == "theirs":
                raise _NOT_OUR_INDEX
            if state == "absent":
                with memory_file(bytes.fromhex(_OUR_MARK)) as (policy, path):
                    # SHA-256 is the default, and tpm2-tools before 5.1 has no option for it.
                    shape = ("-s", str(nv_record.SIZE), "-a", _ATTRIBUTES, "-L", path)
                    define = ("tpm2_nvdefine", self.location, "-C", "o", *shape)
                    tpm.run(define, deadline, fds=[policy])
            self._put(tpm, data, deadline)

    def clear(self, deadline: Deadline) -> bool:
        with self._tpm() as tpm:
            is_ours = self._state(tpm, deadline) in ("blank", "written")
            if is_ours:
                self._put(tpm, bytes(nv_record.SIZE), deadline)
                with suppress(TpmUnusable):  # With an owner password, zeros are the best we can do.
                    tpm.run(("tpm2_nvundefine", self.location, "-C", "o"), deadline)
        return self._clear_asides() or is_ours

    def _state(
        self, tpm: Tpm, deadline: Deadline
    ) -> Literal["absent", "theirs", "blank", "written"]:
        listed = tpm.run(("tpm2_getcap", "handles-nv-index"), deadline).lower().split()
        if self.location.encode() not in listed:
            return "absent"
        public = tpm.run(("tpm2_nvreadpublic", self.location), deadline).lower()
        if _OUR_MARK.encode() not in public:
            return "theirs"
        return "written" if b"written" in public else "blank"

    def _put(self, tpm: Tpm, data: bytes, deadline: Deadline) -> None:
        tpm.run(("tpm2_nvwrite", self.location, "-C", self.location, "-i", "-"), deadline, data)

    @contextmanager
    def _tpm(self) -> Iterator[Tpm]:
        try:
            yield require_tpm(self._root)
        except TpmError as failure:
            fix = "Check the TPM with: tpm2_getrandom --hex 8"
            raise StoreError(str(failure), fix, isinstance(failure, TpmUnusable)) from None


# A UEFI variable

_USE_ANOTHER = "Keep the identity in a TPM or on a disk instead, or give the node a seed."
_NOT_OUR_VARIABLE = "the variable holds something that is not ours, and was left alone"


class EfiStore(FirmwareStore):
    type = "efi"
    location_key = "variable"
    location = efi.VARIABLE
    shown = "the UEFI variable NodepwAgent"

    @classmethod
    def from_settings(cls, root: Root, section: Section) -> "EfiStore":
        section.allow("type")
        return cls(root)

    def read(self, deadline: Deadline) -> Reading:
        try:
            held = self._held()
        except StoreError as failure:
            return Reading(self, "unavailable", cause=failure.cause, fix=failure.fix)
        if held and not _is_ours(held):
            fix = f"Find out what wrote {self._root.shown(efi.FILE)}. {_USE_ANOTHER}"
            return Reading(self, "empty", cause=_NOT_OUR_VARIABLE, fix=fix)
        if not held and (cause := self._why_useless()):
            return Reading(self, "empty", cause=cause, fix=_USE_ANOTHER)
        return self._interpret(held[len(efi.ATTRIBUTES) :])

    def write(self, record: Record, deadline: Deadline) -> None:
        try:
            efi.write(self._root, self._encode(record))
        except OSError as failure:
            raise _explained(failure) from None

    def clear(self, deadline: Deadline) -> bool:
        try:
            removed = _is_ours(self._held()) and efi.remove(self._root)
        except OSError as failure:
            raise _explained(failure) from None
        return self._clear_asides() or removed

    def why_volatile(self) -> str | None:
        return "kept only in RAM by this firmware" if efi.keeps_writes_in_ram(self._root) else None

    def _held(self) -> bytes:
        if not efi.has_variables(self._root):
            raise StoreError(
                "this machine shows no UEFI variables",
                "Boot it through UEFI, or replace the efi store by `keep-in-firmware: true`.",
            )
        try:
            return efi.read(self._root)
        except OSError as failure:
            raise _explained(failure) from None

    def _why_useless(self) -> str:
        if durability.is_read_only(self._root, efi.DIRECTORY):
            return "this firmware's variables are read-only"
        return "this firmware would keep it only in RAM" if self.why_volatile() else ""


def _is_ours(held: bytes) -> bool:
    return held.startswith(efi.ATTRIBUTES + nv_record.MAGIC)


def _explained(failure: OSError) -> StoreError:
    if failure.errno == errno.ENOSPC:
        fix = "Free some, for example by deleting old boot entries or crash dumps, and reboot."
        return StoreError("the firmware has no room left for variables", fix)
    denied = isinstance(failure, PermissionError)
    return StoreError(files.reason(failure), "Run it as root." if denied else _USE_ANOTHER)
