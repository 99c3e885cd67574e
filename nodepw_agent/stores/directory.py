"""A record in a directory, plain or sealed."""

import os
import shlex
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from nodepw_agent.config import Section
from nodepw_agent.findings import Fix, on_node
from nodepw_agent.host import durability, files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.stores import record as codec
from nodepw_agent.stores.base import (
    Reading,
    Store,
    StoreError,
    read_asides,
    superseded_aside,
    write_aside,
)

if TYPE_CHECKING:
    from nodepw_agent.stores.sealing import Sealer

T = TypeVar("T")

RECORD_FILE = "identity.json"


class DirectoryStore(Store):
    type = "dir"
    location_key = "path"
    in_firmware = False

    def __init__(
        self, root: Root, path: str, mount: str | None = None, sealer: "Sealer | None" = None
    ) -> None:
        self._root, self._mount, self._sealer = root, mount, sealer
        self._seal_setting = sealer.setting if sealer else ""
        self.location, self.shown, self.is_sealed = path, root.shown(path), sealer is not None

    @classmethod
    def from_settings(cls, root: Root, section: Section) -> "DirectoryStore":
        section.allow("type", "path", "mount", "seal")
        sealer = None
        if seal := section.section("seal"):
            from nodepw_agent.stores import sealing

            sealer = sealing.sealer_from(seal)
        mount = section.path("mount") if "mount" in section else None
        return cls(root, section.path("path"), mount, sealer)

    def read(self, deadline: Deadline) -> Reading:
        try:
            data = self._at_file(deadline, lambda file: files.read_file(file, codec.RECORD_LIMIT))
        except StoreError as failure:
            return Reading(self, "unavailable", cause=failure.cause, fix=failure.fix)
        return Reading(self, "empty") if data is None else self._interpret(data, deadline)

    def fit(self, record: Record) -> Record:
        return codec.fit(record)

    def write(self, record: Record, deadline: Deadline) -> None:
        data = self._sealed(codec.encode(record, self._seal_setting), deadline)
        if len(data) > codec.RECORD_LIMIT:
            raise StoreError("the record would be larger than 64 KiB", "Use shorter passwords.")
        self._at_file(deadline, lambda file: files.replace_file(file, data, directory_mode=0o700))

    def keep_aside(self, reading: Reading, deadline: Deadline) -> str:
        replacing = superseded_aside(reading, lambda: self.asides(deadline))
        return self._at_file(deadline, lambda file: write_aside(file, reading, replacing))

    def asides(self, deadline: Deadline) -> dict[str, Record | None]:
        found = self._at_file(deadline, read_asides).items()
        return {file: self._interpret(data, deadline).record for file, data in found}

    def count_asides(self, deadline: Deadline) -> int:
        with suppress(StoreError):
            return len(self._at_file(deadline, files.list_asides))
        return 0

    def clear(self, deadline: Deadline) -> bool:
        return self._at_file(deadline, files.remove_with_asides)

    def why_volatile(self) -> str | None:
        return durability.why_path_volatile(self._root, self.location)

    def may_last(self) -> bool:
        """Also if its disk is yet to be mounted, so that a late disk is not taken for none."""
        with suppress(OSError):
            return not self.why_volatile() or bool(
                durability.missing_mount(self._root, self.location, self._mount)
            )
        return True

    def _interpret(self, data: bytes, deadline: Deadline) -> Reading:
        reading, plain = Reading(self, "ok", data=data), data
        if not data.startswith(b"{"):
            from nodepw_agent.stores import sealing

            try:
                if seal := sealing.seal_of(data):
                    reading = reading._replace(seal=seal)
                    plain = sealing.unseal(self._root, data, codec.RECORD_CREDENTIAL, deadline)
            except sealing.SealError as failure:
                fix = (
                    _if_only_slow(failure),
                    "Bring back its TPM or Tang server. If that is gone for good: ",
                    on_node("forget", "--store", self.location),
                )
                cause = f"its seal does not open: {failure}"
                return reading._replace(state="unavailable", cause=cause, fix=fix)
        try:
            record = codec.decode(plain)
        except codec.Newer as failure:
            return reading._replace(state="unavailable", cause=str(failure), fix=codec.UPGRADE)
        except codec.Damaged as failure:
            return reading._replace(state="damaged", cause=str(failure))
        found = (codec.sealed_as(plain) or reading.seal.tool) if reading.seal else ""
        return reading._replace(record=record, sealed_as_configured=found == self._seal_setting)

    def _sealed(self, data: bytes, deadline: Deadline) -> bytes:
        if self._sealer is None:
            return data
        from nodepw_agent.stores import sealing

        try:
            return sealing.seal(self._root, self._sealer, data, codec.RECORD_CREDENTIAL, deadline)
        except sealing.SealError as failure:
            fix = (_if_only_slow(failure), "Check its `seal` setting.")
            raise StoreError(f"sealing failed: {failure}", fix) from None

    def _at_file(self, deadline: Deadline, action: Callable[[str], T]) -> T:
        """Act on the record's real path, once the directory is known to be the right one."""

        def checked() -> T:
            directory = self._root.path(self.location)
            self._require_mounts()
            self._require_private(directory)
            return action(os.path.join(directory, RECORD_FILE))

        try:
            return self._root.guarded(self.location, deadline, checked)
        except PermissionError as failure:
            raise StoreError(files.reason(failure), "Run it as root.") from None
        except OSError as failure:
            fix = f"Check {self.shown} and its disk, or name another place under `stores`."
            raise StoreError(files.reason(failure), fix) from None

    def _require_mounts(self) -> None:
        if point := durability.missing_mount(self._root, self.location, self._mount):
            fix = f"Mount {point}; a waiting agent then starts by itself."
            raise StoreError(f"{point} is not mounted", fix)

    def _require_private(self, directory: str) -> None:
        """Whoever can write here chooses the node's password."""
        trusted = (0, os.geteuid(), os.stat(self._root.directory or "/").st_uid)
        for path in (directory, os.path.join(directory, RECORD_FILE)):
            try:
                status = os.lstat(path)
            except (FileNotFoundError, NotADirectoryError):
                return
            if stat.S_ISLNK(status.st_mode):
                raise StoreError(f"{path} is a symlink", "Find out who made it, and remove it.")
            if status.st_uid not in trusted or status.st_mode & 0o022:
                quoted = shlex.quote(path)
                fix = f"Check what it holds, then: chown root {quoted} && chmod go-rwx {quoted}"
                raise StoreError(f"another user can write to {path}", fix)


def _if_only_slow(failure: Exception) -> Fix:
    from nodepw_agent.stores import sealing

    if not isinstance(failure, sealing.Unfinished):
        return ""
    retry = on_node("install", "--save-only")
    return ("First give the tool more time: ", retry, "\nIf that fails too:\n")
