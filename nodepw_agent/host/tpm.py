"""The TPM, through tpm2-tools."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root

TCTI_VARIABLE = "TPM2TOOLS_TCTI"
_DEVICE = "/dev/tpmrm0"
_ANNOUNCEMENTS = ("/sys/firmware/acpi/tables/TPM2", "/sys/class/tpm/tpm0")
# `noda` keeps the key out of the dictionary-attack counter, which power cuts would run up.
_KEY_ATTRIBUTES = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|sign"
_BAD_AUTHORIZATION, _HIERARCHY_DISABLED = 0x9A2, 0x185
_TIDY_SECONDS = 0.2


class TpmError(Exception):
    """The TPM did not do it this time."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class TpmUnusable(TpmError):
    """Waiting will not help."""


class Tpm:
    def __init__(self, tcti: str) -> None:
        self.tcti = tcti

    def run(
        self, argv: Sequence[str], deadline: Deadline, stdin: bytes = b"", fds: Sequence[int] = ()
    ) -> bytes:
        try:
            env = {TCTI_VARIABLE: self.tcti}
            result = process.run(argv, deadline, stdin=stdin, env=env, pass_fds=fds)
        except process.ProgramMissing:
            raise TpmUnusable("tpm2-tools is not installed") from None
        except process.ProgramError as failure:
            raise TpmError(str(failure)) from None
        if result.status == 0:
            return result.stdout
        # The tools print each failed call as Esys_Name(0x...).
        match = re.search(rb"Esys_\w+\(0x([0-9A-Fa-f]+)\)", result.stderr)
        code = int(match[1], 16) if match else 0
        if code in (_BAD_AUTHORIZATION, _HIERARCHY_DISABLED):
            state = "has a password" if code == _BAD_AUTHORIZATION else "is disabled"
            raise TpmUnusable(f"the TPM hierarchy that {argv[0]} needs {state}", code)
        if b"tcti" in result.stderr.lower() and not code:
            raise TpmError(f"the TPM at {self.tcti} does not answer")
        raise TpmError(f"{argv[0]} failed: {result.complaint()}", code)

    def hmac(self, message: bytes, deadline: Deadline) -> bytes:
        """Under a key that the endorsement hierarchy makes anew, and the same, every time."""
        with memory_file() as (context, path):
            key = ("-c", path, "-g", "sha256")
            create = ("tpm2_createprimary", "-Q", "-C", "e", "-G", "hmac", "-a", _KEY_ATTRIBUTES)
            try:
                self.run((*create, *key), deadline, fds=[context])
                return self.run(("tpm2_hmac", *key), deadline, message, [context])
            finally:
                self._tidy(deadline, ["-t"])

    @contextmanager
    def lent(self, deadline: Deadline) -> Iterator[None]:
        """Tidy up after systemd-creds or clevis."""
        try:
            yield
        finally:
            # Their objects count towards the lockout: after using one, a TPM takes a power cut
            # for a failed guess. An orderly-shutdown mark, after which it works on, prevents that.
            self._tidy(deadline, ("-t", "-l"), ("tpm2_shutdown", "-c"))

    def _tidy(self, deadline: Deadline, handles: Sequence[str], *then: Sequence[str]) -> None:
        is_managed = "tpmrm" in self.tcti or "tabrmd" in self.tcti  # These flush for us.
        flushes = [] if is_managed else [("tpm2_flushcontext", kind) for kind in handles]
        deadline = deadline.at_least(_TIDY_SECONDS)
        for argv in [*flushes, *then]:
            with suppress(TpmError):
                self.run(argv, deadline)


@contextmanager
def memory_file(data: bytes = b"") -> Iterator[tuple[int, str]]:
    """For a tool that insists on a file: a descriptor to pass on, and its path."""
    descriptor = _nameless_file()
    try:
        os.write(descriptor, data)
        yield descriptor, f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _nameless_file() -> int:
    # A Python built for old glibc, as the bundle's is, has no os.memfd_create.
    for directory in ("/dev/shm", "/run", "/tmp"):
        with suppress(OSError):
            path = f"{directory}/nodepw-agent-{os.urandom(8).hex()}"
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(path)
            return descriptor
    raise TpmError("none of /dev/shm, /run and /tmp can be written")


def find_tpm(root: Root) -> Tpm | None:
    if tcti := os.environ.get(TCTI_VARIABLE):
        return Tpm(tcti)
    return Tpm(f"device:{_DEVICE}") if root.is_host and os.path.exists(_DEVICE) else None


def require_tpm(root: Root) -> Tpm:
    if tpm := find_tpm(root):
        return tpm
    if root.read_setting("/sys/class/tpm/tpm0/tpm_version_major").strip() == "1":
        raise TpmUnusable("this is a TPM 1.2, and version 2.0 is needed")
    absent = f"there is no {_DEVICE}"
    absent = absent if root.is_host else f"none is used under --root unless {TCTI_VARIABLE} is set"
    raise TpmError(f"the firmware announces one, but {absent}" if tpm_announced(root) else absent)


def seems_to_have_tpm(root: Root) -> bool:
    return find_tpm(root) is not None or tpm_announced(root)


def tpm_announced(root: Root) -> bool:
    """Whether firmware or the kernel knows of a TPM, whose device may be yet to appear."""
    return any(root.exists(path) for path in _ANNOUNCEMENTS)
