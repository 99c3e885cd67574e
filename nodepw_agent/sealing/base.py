"""What the sealing tools have in common."""

import binascii
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Protocol

from nodepw_agent.findings import Finding, warning
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import TCTI_VARIABLE, find_tpm

# Left to themselves, the tools would find the host's TPM even under --root.
_NO_TPM = "device:/dev/null/no-tpm"


class SealError(Exception):
    pass


class Truncated(SealError):
    """No key will ever open it."""


class Unfinished(SealError):
    """The tool ran out of time, which says nothing about the key."""


class Sealer(Protocol):
    tool: str
    setting: str  # Differs whenever what it seals to does.

    def attempts(self, root: Root, secret: bytes, name: str, deadline: Deadline) -> Iterator[bytes]:
        """Sealed forms of the secret, the best first."""


def pcr_finding(what: str) -> Finding:
    return warning(
        "pcr-bound",
        f"{what} is bound to PCRs: a firmware or Secure Boot change would lock it.",
        "Keep another copy, or seal it with clevis's tpm2 pin and no `pcr_ids`.",
    )


def tcti(root: Root) -> str:
    tpm = find_tpm(root)
    return tpm.tcti if tpm else _NO_TPM


def run_tool(
    root: Root,
    argv: Sequence[str],
    stdin: bytes,
    deadline: Deadline,
    uses_tpm: bool,
    env: Mapping[str, str] = {},
) -> bytes:
    tpm = find_tpm(root) if uses_tpm else None
    try:
        with tpm.lent(deadline) if tpm else nullcontext():
            result = process.run(
                argv, deadline, stdin=stdin, env={**env, TCTI_VARIABLE: tcti(root)}
            )
    except process.TooSlow as failure:
        raise Unfinished(str(failure)) from None
    except process.ProgramError as failure:
        raise SealError(str(failure)) from None
    if result.status == 0:
        return result.stdout
    if uses_tpm and not tpm:
        raise SealError(f"it needs a TPM, and there is none ({result.complaint()})")
    raise SealError(f"{argv[0]} said: {result.complaint()}")


def lenient_base64(text: bytes) -> bytes:
    """As much as can be decoded, of either alphabet."""
    digits = text.rstrip(b"=").translate(bytes.maketrans(b"-_", b"+/"))
    try:
        return binascii.a2b_base64(digits[: len(digits) - (len(digits) % 4 == 1)] + b"==")
    except binascii.Error:
        return b""
