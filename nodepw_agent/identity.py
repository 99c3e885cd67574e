"""What a node's identity is, and how one is derived from a seed."""

import os
from typing import Literal, NamedTuple

PASSWORD_LIMIT = 4096
EARLIER_LIMIT = 4  # In a file, since the first release opens no record with more.
MOST_EARLIER = 16  # Firmware takes as many as fit.
SEED_SIZE = 32
HIGHEST_GENERATION = 10**18

# "tpm" is one that the configuration asks for, and "auto-tpm" one that `seed: auto` finds.
SeedKind = Literal["none", "provisioned", "tpm", "auto-tpm"]

# What Go's strings.TrimSpace removes; Python's own strip() also removes control characters.
_BLANKS = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)
_CONTROLS = frozenset(map(chr, [*range(0x20), 0x7F])) - {"\t"}


class Identity(NamedTuple):
    password: str
    id: str = ""

    def __repr__(self) -> str:
        return f"Identity(id={self.id!r})"


class Record(NamedTuple):
    """What a store holds. An empty string means unknown; a kubelet's record has no password."""

    password: str = ""
    id: str = ""
    name: str = ""
    machine: str = ""
    serial: int = 0
    standby: str = ""
    earlier: tuple[Identity, ...] = ()
    made_under: str = ""
    derived: bool = False
    disowned: tuple[str, ...] = ()
    renamed_from: str = ""  # The full name before a rename that no operator has confirmed.
    origin: str = ""  # Why `machine` is empty, if known: "host-without-id" or "import".
    # The password, id, name and machine of another machine's record, which this one displaced.
    # Only firmware has it, on a host with no disk to set that record aside on.
    displaced: tuple[str, ...] = ()
    # Made while firmware that may have the real identity did not answer. Never set in firmware.
    stopgap: bool = False
    # Which of "password" and "id" the hook made, for as long as the node has not joined with them.
    provisional: tuple[str, ...] = ()
    refused: bool = False  # The server refused this name, and has not accepted it since.
    # Whether the agent last started under `with-node-id`. A change of that renames the node.
    with_id: bool = False

    def __repr__(self) -> str:
        return f"Record(name={self.name!r}, serial={self.serial})"

    @property
    def holds_name(self) -> bool:
        """A name is worth holding only if the node may have joined under it."""
        return "password" not in self.provisional and not self.refused

    def as_joined(self) -> "Record":
        return self._replace(provisional=(), refused=False)

    def identities(self) -> tuple[Identity, ...]:
        """Every password in here: the current one, the standby, then the newest earlier one."""
        known = (Identity(self.password, self.id), Identity(self.standby, self.id), *self.earlier)
        return tuple(identity for identity in known if identity.password)

    def irreplaceable(self) -> set[str]:
        """The passwords and ids that must not vanish when this record is overwritten."""
        return {part for identity in self.identities() for part in identity if part}

    def with_earlier(self, *identities: Identity) -> "Record":
        """Replace the earlier ones by the first few of these that add a password."""
        distinct: dict[str, Identity] = {}
        for identity in identities:
            if identity.password not in ("", self.password, self.standby):
                distinct.setdefault(identity.password, identity)
        return self._replace(earlier=tuple(distinct.values())[:MOST_EARLIER])

    def displaced_record(self) -> "Record | None":
        if not self.displaced:
            return None
        password, node_id, name, machine = self.displaced
        return Record(password, node_id, name, machine, serial=self.serial)

    def claiming(self, full_name: str) -> "Record":
        return self._replace(disowned=tuple(name for name in self.disowned if name != full_name))

    def switched_to(self, password: str, node_id: str) -> "Record":
        """Make this the current identity; a displaced password becomes the newest earlier one."""
        if password == self.password:
            return self._replace(id=node_id)
        standby = "" if password == self.standby else self.standby
        switched = self._replace(password=password, id=node_id, standby=standby)
        switched = switched._replace(derived=False, stopgap=False).as_joined()
        return switched.with_earlier(Identity(self.password, self.id), *self.earlier)


class Seal(NamedTuple):
    """What a sealed record or seed says of itself."""

    tool: str
    truncated: bool = False
    uses_tpm: bool = False
    uses_host_key: bool = False
    bound_to_pcrs: bool = False
    is_known_kind: bool = True  # If not, nothing is known of the keys that it needs.


def trim(text: str) -> str:
    return text.strip(_BLANKS)


def from_bytes(data: bytes) -> str:
    """Decode without loss: the agent accepts any bytes as a password."""
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def usable(text: str) -> bool:
    """Whether the agent could send it: an HTTP header has no control character but the tab."""
    return bool(text) and text == trim(text) and _CONTROLS.isdisjoint(text)


def random_identity() -> Identity:
    return Identity(os.urandom(16).hex(), os.urandom(4).hex())


def derive_identity(node_seed: bytes, machine: str) -> Identity:
    return Identity(
        _hkdf(node_seed, "nodepw-agent/v1/password", 16).hex(),
        _hkdf(node_seed, f"nodepw-agent/v1/id\0{machine}", 4).hex(),
    )


def derive_node_seed(fleet_key: bytes, base_name: str, generation: int) -> bytes:
    return _hkdf(fleet_key, f"nodepw-agent/v1/node\0{base_name.lower()}\0{generation}", SEED_SIZE)


def tpm_label(machine: str, generation: int) -> bytes:
    """The message whose HMAC, under the TPM's key, is the node seed."""
    return to_bytes(f"nodepw-agent/v1/tpm\0{machine}\0{generation}")


def _hkdf(secret: bytes, label: str, length: int) -> bytes:
    # Imported here: only a boot that derives should pay for it.
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), length, salt=None, info=to_bytes(label)).derive(secret)
