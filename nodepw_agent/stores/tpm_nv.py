"""A record in an NV index of the TPM."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from nodepw_agent.config import Section
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import Tpm, TpmError, TpmUnusable, memory_file, require_tpm
from nodepw_agent.identity import Record
from nodepw_agent.stores import nv_record
from nodepw_agent.stores.base import Reading, StoreError
from nodepw_agent.stores.firmware import FirmwareStore

DEFAULT_INDEX = 0x018E7077
_LOWEST_INDEX, _HIGHEST_INDEX = 0x01000000, 0x01BFFFFF
# SHA-256 of "nodepw-agent/v1/nv". As the index's policy, which nothing uses, it marks the index
# as ours from the moment that it exists, even if the power fails before the first write.
_OUR_MARK = "5b99c51724945b0a42703278a041d5963b24c852c741f007690ee380e496faf0"
# The index's own empty password keeps working after someone gives the owner one.
_ATTRIBUTES = "ownerread|ownerwrite|authread|authwrite|no_da"
_OWNER_HAS_PASSWORD = re.compile(rb"ownerAuthSet:\s*1")
_THEIRS = StoreError(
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
                    return Reading(self, "empty", cause=_THEIRS.cause, fix=_THEIRS.fix)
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
                raise _THEIRS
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
