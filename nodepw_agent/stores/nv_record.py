"""The record as it is kept in an NV index. docs/formats.md specifies it."""

import binascii

from nodepw_agent.identity import Record, from_bytes, to_bytes
from nodepw_agent.stores.record import Damaged, Newer, validated

SIZE = 512
MAGIC = b"NPWA"
_VERSION = 1
_HEADER, _CHECKSUM = 14, 4
_TEXTS = 6


def fit(record: Record) -> Record:
    """The current identity alone, with as much about its name as there is room for."""
    record = record._replace(standby="", earlier=())
    for smaller in (
        record,
        record._replace(disowned=()),
        record._replace(disowned=(), made_under=""),
    ):
        if len(_body(smaller)) <= SIZE - _CHECKSUM:
            return smaller
    return record._replace(disowned=(), made_under="", name="")


def encode(record: Record) -> bytes:
    body = _body(fit(record)).ljust(SIZE - _CHECKSUM, b"\0")
    if len(body) > SIZE - _CHECKSUM:
        raise ValueError(f"the password is too long for {SIZE} bytes")
    return body + _checksum(body)


def decode(data: bytes) -> Record:
    if not data.startswith(MAGIC) or len(data) < _HEADER:
        raise Damaged("it is not a nodepw-agent record")
    if data[4] > _VERSION:
        raise Newer(data[4])
    body = data[:-_CHECKSUM]
    if data[4] != _VERSION or len(data) != SIZE or data[-_CHECKSUM:] != _checksum(body):
        raise Damaged("its checksum does not match")
    texts, position = [], _HEADER
    for _ in range(_TEXTS):
        start = position + 2
        position = start + int.from_bytes(body[position:start], "big")
        if position > len(body):
            raise Damaged("a field runs past its end")
        texts.append(from_bytes(body[start:position]))
    password, node_id, machine, name, made_under, disowned = texts
    serial, derived = int.from_bytes(body[6:_HEADER], "big"), bool(body[5] & 1)
    record = Record(password, node_id, name, machine, serial, made_under=made_under)
    return validated(record._replace(derived=derived, disowned=tuple(disowned.split())))


def _body(record: Record) -> bytes:
    names = (record.name, record.made_under, " ".join(record.disowned))
    texts = map(to_bytes, (record.password, record.id, record.machine, *names))
    header = MAGIC + bytes([_VERSION, record.derived]) + record.serial.to_bytes(8, "big")
    return header + b"".join(len(text).to_bytes(2, "big") + text for text in texts)


def _checksum(body: bytes) -> bytes:
    return binascii.crc32(body).to_bytes(_CHECKSUM, "big")
