"""systemd-creds."""

import os
from collections.abc import Iterator

from nodepw_agent.config import Section
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import find_tpm
from nodepw_agent.identity import Seal
from nodepw_agent.sealing.base import SealError, lenient_base64, run_tool, tcti

TOOL = "systemd-creds"
KEYS = ("auto", "tpm2", "host", "host+tpm2")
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
    tool = TOOL

    def __init__(self, key: str) -> None:
        self._key, self.setting = key, f"{TOOL} {key}"

    @classmethod
    def from_settings(cls, section: Section) -> "CredsSealer":
        section.allow("with", "key")
        return cls(section.choice("key", KEYS, "auto"))

    def attempts(self, root: Root, secret: bytes, name: str, deadline: Deadline) -> Iterator[bytes]:
        key = self._key if self._key != "auto" else "tpm2" if find_tpm(root) else "host"
        argv = [TOOL, "encrypt", f"--name={name}", f"--with-key={key}"]
        env = _environment(root)
        if env and "host" in key:
            files.make_directory(os.path.dirname(env[_HOST_KEY_VARIABLE]))
        if "tpm2" not in key:
            yield run_tool(root, [*argv, "-", "-"], secret, deadline, False, env)
            return
        allowed = deadline.remaining
        # No PCRs, so that a firmware update locks nobody out; systemd 252 cannot open that.
        for pcrs in ("", "7"):
            deadline = deadline.at_least(allowed)  # The first try has shown that it is not stuck.
            tpm = [f"--tpm2-device={tcti(root)}", f"--tpm2-pcrs={pcrs}"]
            yield run_tool(root, [*argv, *tpm, "-", "-"], secret, deadline, True, env)


def inspect(text: bytes) -> Seal | None:
    data = lenient_base64(text)
    is_known_kind, keys = data[:16].hex() in _KEYS_BY_ID, _KEYS_BY_ID.get(data[:16].hex(), "")
    if not is_known_kind and data[16:32] != _SIZES:
        return None

    def number(offset: int, size: int) -> int:
        return int.from_bytes(data[_HEADER + offset : _HEADER + offset + size], "little")

    uses_tpm = "tpm2" in keys
    least = _HEADER + _LEAST_BODY + (_TPM_HEADER + number(12, 4) + number(16, 4) if uses_tpm else 0)
    return Seal(
        TOOL,
        truncated=len(data) < least or len(text) % 4 != 0,
        uses_tpm=uses_tpm,
        uses_host_key="host" in keys,
        bound_to_pcrs=uses_tpm and (number(0, 8) != 0 or "signed" in keys),
        is_known_kind=is_known_kind,
    )


def unseal(root: Root, text: bytes, seal: Seal, name: str, deadline: Deadline) -> bytes:
    argv = [TOOL, "decrypt", f"--name={name}", f"--tpm2-device={tcti(root)}", "-", "-"]
    may_use_tpm = seal.uses_tpm or (not seal.is_known_kind and find_tpm(root) is not None)
    try:
        return run_tool(root, argv, text, deadline, may_use_tpm, _environment(root))
    except SealError as failure:
        key = "another TPM or other PCR values" if seal.uses_tpm else "another host's key"
        key = key if seal.is_known_kind else "a key that this systemd or this host lacks"
        raise type(failure)(f"{failure}; it may be sealed to {key}, or truncated") from None


def _environment(root: Root) -> dict[str, str]:
    if root.is_host or _HOST_KEY_VARIABLE in os.environ:
        return {}
    return {_HOST_KEY_VARIABLE: root.path(HOST_KEY_FILE)}
