"""The record in an NV index or a UEFI variable. docs/reference/formats.md specifies it."""

import binascii
from collections.abc import Iterator

from nodepw_agent.identity import MOST_EARLIER, Identity, Record, from_bytes, to_bytes
from nodepw_agent.stores.record import Damaged, Newer, validated

SIZE = 512
MAGIC = b"NPWA"
_VERSION = 1
_HEADER, _CHECKSUM = 14, 4
_ROOM = SIZE - _CHECKSUM
_REQUIRED_TEXTS, _OPTIONAL_TEXTS = 6, 3 + 2 * MOST_EARLIER
_DERIVED, _REFUSED = 1, 32
_ORIGINS = {"": 0, "host-without-id": 2, "import": 4}
_PROVISIONAL = {"password": 8, "id": 16}


def fit(record: Record) -> Record:
    """The current identity, and as much of the rest as there is room for, the most needed first."""
    fitted = Record(record.password, record.id, machine=record.machine, serial=record.serial)
    fitted = fitted._replace(derived=record.derived, origin=record.origin)
    fitted = fitted._replace(provisional=record.provisional, refused=record.refused)

    def add(larger: Record) -> Record:
        return larger if len(_body(larger)) <= _ROOM else fitted

    fitted = add(fitted._replace(name=record.name))
    fitted = add(fitted._replace(standby=record.standby))
    fitted = add(fitted._replace(earlier=record.earlier[:1]))
    fitted = add(fitted._replace(displaced=record.displaced))
    fitted = add(fitted._replace(made_under=record.made_under))
    fitted = add(fitted._replace(disowned=record.disowned))
    for identity in record.earlier[1:]:
        fitted = add(fitted._replace(earlier=(*fitted.earlier, identity)))
    return add(fitted._replace(renamed_from=record.renamed_from))


def encode(record: Record) -> bytes:
    body = _body(fit(record)).ljust(_ROOM, b"\0")
    if len(body) > _ROOM:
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
    password, node_id, machine, name, made_under, disowned, *optional = _texts(body)
    standby, renamed, displaced, *rest = optional
    earlier = (Identity(*pair) for pair in zip(rest[::2], rest[1::2], strict=True) if pair[0])
    record = Record(
        password,
        node_id,
        name,
        machine,
        serial=int.from_bytes(body[6:_HEADER], "big"),
        standby=standby,
        earlier=tuple(earlier),
        made_under=made_under,
        derived=bool(body[5] & _DERIVED),
        disowned=tuple(disowned.split()),
        renamed_from=renamed,
        displaced=tuple(displaced.split("\n")) if displaced else (),
        origin=next((origin for origin, bit in _ORIGINS.items() if body[5] & bit), ""),
        provisional=tuple(part for part, bit in _PROVISIONAL.items() if body[5] & bit),
        refused=bool(body[5] & _REFUSED),
    )
    return validated(record)


def _texts(body: bytes) -> Iterator[str]:
    position = _HEADER
    for number in range(_REQUIRED_TEXTS + _OPTIONAL_TEXTS):
        start = position + 2
        if start > len(body) and number >= _REQUIRED_TEXTS:
            yield ""
            continue
        position = start + int.from_bytes(body[position:start], "big")
        if position > len(body):
            raise Damaged("a field runs past its end")
        yield from_bytes(body[start:position])


def _body(record: Record) -> bytes:
    required = [record.password, record.id, record.machine, record.name, record.made_under]
    required.append(" ".join(record.disowned))
    # These lie where the first release has padding, so that it still reads the rest.
    optional = [record.standby, record.renamed_from, "\n".join(record.displaced)]
    optional += [text for identity in record.earlier for text in identity]
    while optional and not optional[-1]:
        optional.pop()
    flags = record.derived | _ORIGINS.get(record.origin, 0)
    flags |= _REFUSED if record.refused else 0
    flags |= sum(bit for part, bit in _PROVISIONAL.items() if part in record.provisional)
    header = MAGIC + bytes([_VERSION, flags]) + record.serial.to_bytes(8, "big")
    texts = map(to_bytes, (*required, *optional))
    return header + b"".join(len(text).to_bytes(2, "big") + text for text in texts)


def _checksum(body: bytes) -> bytes:
    return binascii.crc32(body).to_bytes(_CHECKSUM, "big")
