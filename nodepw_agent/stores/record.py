"""The record as it is kept in a directory and exported. docs/reference/formats.md specifies it."""

import binascii
import json
from typing import Any

from nodepw_agent.identity import (
    EARLIER_LIMIT,
    MOST_EARLIER,
    PASSWORD_LIMIT,
    Identity,
    Record,
    to_bytes,
    usable,
)

RECORD_LIMIT = 64 << 10
RECORD_CREDENTIAL = "nodepw-agent.record"
FORMAT, _VERSION = "nodepw-agent-record", 1
UPGRADE = "Upgrade nodepw-agent."  # The fix for a record that is `Newer`.
_HIGHEST_SERIAL = 1 << 62
# The first release neither writes nor reads these, and opens a record that has them.
_OPTIONAL = ("renamed_from", "origin", "displaced", "stopgap", "provisional", "refused", "with_id")


class Damaged(ValueError):
    """It will never be readable."""


class Newer(ValueError):
    """A later release wrote it."""

    def __init__(self, version: int) -> None:
        super().__init__(f"it is in format {version}, from a newer release")


def fit(record: Record) -> Record:
    return record._replace(earlier=record.earlier[:EARLIER_LIMIT], displaced=())


def encode(record: Record, sealed_as: str = "") -> bytes:
    record = fit(record)
    identity = {**record._asdict(), "earlier": [each._asdict() for each in record.earlier]}
    identity = {key: value for key, value in identity.items() if value or key not in _OPTIONAL}
    whole = {"format": FORMAT, "version": _VERSION, "identity": identity}
    whole |= {"sealed_as": sealed_as} if sealed_as else {}
    return json.dumps({**whole, "checksum": _checksum(identity)}, indent=2).encode() + b"\n"


def decode(data: bytes) -> Record:
    if not data.strip(b"\0 \r\n"):
        raise Damaged("it is empty")
    try:
        whole = json.loads(data)
    except (ValueError, RecursionError):
        raise Damaged("it is cut short, or is not JSON") from None
    if not isinstance(whole, dict) or whole.get("format") != FORMAT:
        raise Damaged("it is not a nodepw-agent record")
    # The version first: a later format may have another checksum.
    if type(version := whole.get("version")) is int and version > _VERSION:
        raise Newer(version)
    try:
        if version != _VERSION or whole["checksum"] != _checksum(whole["identity"]):
            raise Damaged("its checksum does not match")
        return fit(validated(_record(whole["identity"])))
    except (KeyError, TypeError, RecursionError):
        raise Damaged("a field is missing or of the wrong kind") from None


def sealed_as(data: bytes) -> object:
    """The `seal` setting under which a sound record was written."""
    return json.loads(data).get("sealed_as", "")


def validated(record: Record) -> Record:
    """A right checksum does not make it safe to write into the agent's files."""
    secrets = (record.password, record.id, record.standby, *(t for e in record.earlier for t in e))
    secrets += tuple(record.displaced[:2])
    texts = (*secrets, record.name, record.machine, record.made_under, *record.disowned)
    texts += (record.renamed_from, record.origin)
    flags = (record.derived, record.stopgap, record.refused, record.with_id)
    try:
        sound = (
            all(type(text) is str and len(to_bytes(text)) <= PASSWORD_LIMIT for text in texts)
            and all(usable(text) for text in secrets if text)
            and type(record.serial) is int
            and 0 <= record.serial < _HIGHEST_SERIAL
            and all(type(flag) is bool for flag in flags)
            and all(part in ("password", "id") for part in record.provisional)
            and len(record.earlier) <= MOST_EARLIER
            and len(record.displaced) in (0, 4)
        )
    except UnicodeError:
        sound = False
    if not sound:
        raise Damaged("a field has an impossible value")
    return record


def _record(fields: Any) -> Record:
    names = (name for name in Record._fields if name not in _OPTIONAL or name in fields)
    known = {name: fields[name] for name in names}
    known["earlier"] = tuple(Identity(each["password"], each["id"]) for each in known["earlier"])
    known["disowned"] = tuple(known["disowned"])
    known["provisional"] = tuple(known.get("provisional", ()))
    return Record(**known)


def _checksum(identity: object) -> str:
    canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"))
    return f"crc32:{binascii.crc32(canonical.encode()):08x}"
