"""A record in a UEFI variable."""

import errno

from nodepw_agent.config import Section
from nodepw_agent.host import durability, efi, files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.stores import nv_record
from nodepw_agent.stores.base import Reading, StoreError
from nodepw_agent.stores.firmware import FirmwareStore

_USE_ANOTHER = "Keep the identity in a TPM or on a disk instead, or give the node a seed."
_THEIRS = "the variable holds something that is not ours, and was left alone"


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
            return Reading(self, "empty", cause=_THEIRS, fix=fix)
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
