"""clevis, with its tpm2, tang and sss pins."""

import json
from collections.abc import Iterator, Mapping

from nodepw_agent.config import Section
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Seal
from nodepw_agent.sealing.base import SealError, lenient_base64, run_tool

TOOL = "clevis"
PINS = ("tpm2", "tang", "sss")
_JWE_START = b"eyJhbGciOi"  # {"alg":
_JWE_PARTS, _TAG_DIGITS = 5, 22


class ClevisSealer:
    tool = TOOL

    def __init__(self, pin: str, config: Mapping[str, object]) -> None:
        """Raises ValueError for a configuration that could not work unattended."""
        if pin == "tang" and not ("url" in config and {"thp", "adv"} & set(config)):
            raise ValueError("the tang pin needs `url`, and `thp` from tang-show-keys")
        if pin == "sss" and not {"t", "pins"} <= set(config):
            raise ValueError("the sss pin needs `t` and `pins`")
        self._pin, self._config = pin, json.dumps(config, sort_keys=True)
        self.setting = f"{TOOL} {pin} {self._config}"

    @classmethod
    def from_settings(cls, section: Section) -> "ClevisSealer":
        section.allow("with", "pin", "config")
        try:
            return cls(section.choice("pin", PINS), section.data("config"))
        except ValueError as failure:
            raise section.invalid("config", str(failure), "Add that to `config`.") from None

    def attempts(self, root: Root, secret: bytes, name: str, deadline: Deadline) -> Iterator[bytes]:
        uses_tpm = self._pin == "tpm2" or '"tpm2"' in self._config
        argv = [TOOL, "encrypt", self._pin, self._config]
        yield run_tool(root, argv, secret, deadline, uses_tpm)


def inspect(text: bytes) -> Seal | None:
    parts = text.split(b".")
    if not text.startswith(_JWE_START if len(parts) < _JWE_PARTS else _JWE_START[:3]):
        return None
    if len(parts) < _JWE_PARTS or len(parts[-1]) < _TAG_DIGITS:
        return Seal(TOOL, truncated=True)
    try:
        settings = json.loads(lenient_base64(parts[0]))["clevis"]
        if settings["pin"] != "sss":
            pin = settings.get("tpm2", {})
            return Seal(TOOL, uses_tpm=bool(pin), bound_to_pcrs=bool(pin.get("pcr_ids")))
        shares = [inspect(share.encode()) or Seal(TOOL) for share in settings["sss"]["jwe"]]
        return Seal(
            TOOL,
            uses_tpm=any(share.uses_tpm for share in shares),
            bound_to_pcrs=sum(not share.bound_to_pcrs for share in shares) < settings["sss"]["t"],
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Seal(TOOL)  # clevis will say what is wrong with it.


def unseal(root: Root, text: bytes, seal: Seal, name: str, deadline: Deadline) -> bytes:
    try:
        return run_tool(root, [TOOL, "decrypt"], text, deadline, seal.uses_tpm)
    except SealError as failure:
        key = "sealed to another TPM" if seal.uses_tpm else "that its Tang server is out of reach"
        raise type(failure)(f"{failure}; it may be {key}") from None
