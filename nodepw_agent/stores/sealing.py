"""Sealing through the host's own tools. Sealed data says by its format which one opens it."""

import binascii
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Protocol

from nodepw_agent.config import Section
from nodepw_agent.findings import Finding, warning
from nodepw_agent.host import files, process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import TCTI_VARIABLE, find_tpm
from nodepw_agent.identity import Seal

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


def _run_tool(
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


def _lenient_base64(text: bytes) -> bytes:
    """As much as can be decoded, of either alphabet."""
    digits = text.rstrip(b"=").translate(bytes.maketrans(b"-_", b"+/"))
    try:
        return binascii.a2b_base64(digits[: len(digits) - (len(digits) % 4 == 1)] + b"==")
    except binascii.Error:
        return b""


# With either tool


def sealer_from(section: Section) -> Sealer:
    if section.choice("with", (CREDS, CLEVIS)) == CLEVIS:
        return ClevisSealer.from_settings(section)
    return CredsSealer.from_settings(section)


def seal_of(data: bytes) -> Seal | None:
    """None for data that is not sealed."""
    text = _compact(data)
    return _inspect_credential(text) or _inspect_jwe(text)


def unseal(root: Root, data: bytes, name: str, deadline: Deadline) -> bytes:
    seal = seal_of(data)
    if seal is None:
        raise SealError("it is in no known sealed format")
    if seal.truncated:
        raise Truncated(f"it was sealed by {seal.tool}, but is truncated")
    with_tool = _unseal_jwe if seal.tool == CLEVIS else _unseal_credential
    return with_tool(root, _compact(data), seal, name, deadline)


def seal(root: Root, sealer: Sealer, secret: bytes, name: str, deadline: Deadline) -> bytes:
    """The result has been opened once: some systemd releases seal what they cannot open."""
    failure = SealError("what was sealed opens to something else")
    allowed = deadline.remaining
    for sealed in sealer.attempts(root, secret, name, deadline):
        try:
            # A tool that has just answered is slow rather than stuck, so it gets the time again.
            if unseal(root, sealed, name, deadline.at_least(allowed)) == secret:
                return sealed
        except Unfinished:
            raise
        except SealError as unopened:
            failure = SealError(f"the test of the result failed: {unopened}")
    raise failure


def _compact(data: bytes) -> bytes:
    # clevis fails on a trailing newline, and editors add those, CRs and byte order marks.
    return b"".join(data.removeprefix(b"\xef\xbb\xbf").split())


# clevis, with its tpm2, tang and sss pins

CLEVIS = "clevis"
CLEVIS_PINS = ("tpm2", "tang", "sss")
_JWE_START = b"eyJhbGciOi"  # {"alg":
_JWE_PARTS, _TAG_DIGITS = 5, 22


class ClevisSealer:
    tool = CLEVIS

    def __init__(self, pin: str, config: Mapping[str, object]) -> None:
        """Raises ValueError for a configuration that could not work unattended."""
        if pin == "tang" and not ("url" in config and {"thp", "adv"} & set(config)):
            raise ValueError("the tang pin needs `url`, and `thp` from tang-show-keys")
        if pin == "sss" and not {"t", "pins"} <= set(config):
            raise ValueError("the sss pin needs `t` and `pins`")
        self._pin, self._config = pin, json.dumps(config, sort_keys=True)
        self.setting = f"{CLEVIS} {pin} {self._config}"

    @classmethod
    def from_settings(cls, section: Section) -> "ClevisSealer":
        section.allow("with", "pin", "config")
        try:
            return cls(section.choice("pin", CLEVIS_PINS), section.data("config"))
        except ValueError as failure:
            raise section.invalid("config", str(failure), "Add that to `config`.") from None

    def attempts(self, root: Root, secret: bytes, name: str, deadline: Deadline) -> Iterator[bytes]:
        uses_tpm = self._pin == "tpm2" or '"tpm2"' in self._config
        argv = [CLEVIS, "encrypt", self._pin, self._config]
        yield _run_tool(root, argv, secret, deadline, uses_tpm)


def _inspect_jwe(text: bytes) -> Seal | None:
    parts = text.split(b".")
    if not text.startswith(_JWE_START if len(parts) < _JWE_PARTS else _JWE_START[:3]):
        return None
    if len(parts) < _JWE_PARTS or len(parts[-1]) < _TAG_DIGITS:
        return Seal(CLEVIS, truncated=True)
    try:
        settings = json.loads(_lenient_base64(parts[0]))["clevis"]
        if settings["pin"] != "sss":
            pin = settings.get("tpm2", {})
            return Seal(CLEVIS, uses_tpm=bool(pin), bound_to_pcrs=bool(pin.get("pcr_ids")))
        shares = [_inspect_jwe(share.encode()) or Seal(CLEVIS) for share in settings["sss"]["jwe"]]
        return Seal(
            CLEVIS,
            uses_tpm=any(share.uses_tpm for share in shares),
            bound_to_pcrs=sum(not share.bound_to_pcrs for share in shares) < settings["sss"]["t"],
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Seal(CLEVIS)  # clevis will say what is wrong with it.


def _unseal_jwe(root: Root, text: bytes, seal: Seal, name: str, deadline: Deadline) -> bytes:
    try:
        return _run_tool(root, [CLEVIS, "decrypt"], text, deadline, seal.uses_tpm)
    except SealError as failure:
        key = "sealed to another TPM" if seal.uses_tpm else "that its Tang server is out of reach"
        raise type(failure)(f"{failure}; it may be {key}") from None


# systemd-creds

CREDS = "systemd-creds"
CREDS_KEYS = ("auto", "tpm2", "host", "host+tpm2")
_HOST_KEY_VARIABLE = "SYSTEMD_CREDENTIAL_SECRET"
HOST_KEY_FILE = "/var/lib/systemd/credential.secret"
# A credential starts with an id for the keys that it needs.
_KEYS_BY_ID = {
    "5a1c6a86df9d4096b1d5a65e0862f19a": "host",
    "0c7cc07b117645919c4b0bea08bc20fe": "tpm2",
    "faf7eb9341e3412ca1a436f95a29362f": "tpm2+signed",
    "93a894094874449090caf2fc93cab553": "host+tpm2",
    "af4950a849134eb1a73846304ff30c05": "host+tpm2+signed",
    # The same four, from systemd 262 on.
    "d4062dfb71ad4c86804b40ef1180f1fc": "tpm2",
    "5e2d5c7603724eaf843c6fb5f64098f5": "tpm2+signed",
    "1414258818a240cd900bce862db5c7b9": "host+tpm2",
    "afbfeaaceb6a4a3795419d135c47f37b": "host+tpm2+signed",
    "058469daf6f54324800549da0f8ea2fb": "",
}
# The key, block, IV and tag sizes that follow the id, also in kinds newer than this list.
_SIZES = b"".join(size.to_bytes(4, "little") for size in (32, 1, 12, 16))
_HEADER, _TPM_HEADER, _LEAST_BODY = 48, 20, 24 + 32 + 16


class CredsSealer:
    tool = CREDS

    def __init__(self, key: str) -> None:
        self._key, self.setting = key, f"{CREDS} {key}"

    @classmethod
    def from_settings(cls, section: Section) -> "CredsSealer":
        section.allow("with", "key")
        return cls(section.choice("key", CREDS_KEYS, "auto"))

    def attempts(self, root: Root, secret: bytes, name: str, deadline: Deadline) -> Iterator[bytes]:
        key = self._key if self._key != "auto" else "tpm2" if find_tpm(root) else "host"
        argv = [CREDS, "encrypt", f"--name={name}", f"--with-key={key}"]
        env = _environment(root)
        if env and "host" in key:
            files.make_directory(os.path.dirname(env[_HOST_KEY_VARIABLE]))
        if "tpm2" not in key:
            yield _run_tool(root, [*argv, "-", "-"], secret, deadline, False, env)
            return
        allowed = deadline.remaining
        # No PCRs, so that a firmware update locks nobody out; systemd 252 cannot open that.
        for pcrs in ("", "7"):
            deadline = deadline.at_least(allowed)  # The first try has shown that it is not stuck.
            tpm = [f"--tpm2-device={tcti(root)}", f"--tpm2-pcrs={pcrs}"]
            yield _run_tool(root, [*argv, *tpm, "-", "-"], secret, deadline, True, env)


def _inspect_credential(text: bytes) -> Seal | None:
    data = _lenient_base64(text)
    is_known_kind, keys = data[:16].hex() in _KEYS_BY_ID, _KEYS_BY_ID.get(data[:16].hex(), "")
    if not is_known_kind and data[16:32] != _SIZES:
        return None

    def number(offset: int, size: int) -> int:
        return int.from_bytes(data[_HEADER + offset : _HEADER + offset + size], "little")

    uses_tpm = "tpm2" in keys
    least = _HEADER + _LEAST_BODY + (_TPM_HEADER + number(12, 4) + number(16, 4) if uses_tpm else 0)
    return Seal(
        CREDS,
        truncated=len(data) < least or len(text) % 4 != 0,
        uses_tpm=uses_tpm,
        uses_host_key="host" in keys,
        bound_to_pcrs=uses_tpm and (number(0, 8) != 0 or "signed" in keys),
        is_known_kind=is_known_kind,
    )


def _unseal_credential(root: Root, text: bytes, seal: Seal, name: str, deadline: Deadline) -> bytes:
    argv = [CREDS, "decrypt", f"--name={name}", f"--tpm2-device={tcti(root)}", "-", "-"]
    may_use_tpm = seal.uses_tpm or (not seal.is_known_kind and find_tpm(root) is not None)
    try:
        return _run_tool(root, argv, text, deadline, may_use_tpm, _environment(root))
    except SealError as failure:
        key = "another TPM or other PCR values" if seal.uses_tpm else "another host's key"
        key = key if seal.is_known_kind else "a key that this systemd or this host lacks"
        raise type(failure)(f"{failure}; it may be sealed to {key}, or truncated") from None


def _environment(root: Root) -> dict[str, str]:
    if root.is_host or _HOST_KEY_VARIABLE in os.environ:
        return {}
    return {_HOST_KEY_VARIABLE: root.path(HOST_KEY_FILE)}
