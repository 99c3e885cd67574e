"""The files that the agent keeps its identity in: its password, its id and its certificate."""

import warnings
from typing import NamedTuple

from nodepw_agent.findings import Problem
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.identity import PASSWORD_LIMIT, from_bytes, to_bytes, trim, usable

PASSWORD_FILE = "/etc/rancher/node/password"
ID_FILE = "/etc/rancher/node/id"
PIN_DIRECTORY = "/run/nodepw-agent.d"
_READ_LIMIT = 1 << 20
_MOVE_AWAY = "The agent could not start with it. Mend it, or move it away to have it restored."


class LiveFile(NamedTuple):
    path: str = ""
    data: bytes | None = None

    def __repr__(self) -> str:
        return f"LiveFile({self.path!r})"

    @property
    def value(self) -> str:
        """What the agent would send; empty unless that is usable."""
        text = trim(from_bytes(self.data or b""))
        return text if usable(text) else ""

    @property
    def is_damaged(self) -> bool:
        """Unusable, yet it may hold part of a password."""
        return not self.value and bool((self.data or b"").strip(b"\0 \t\r\n"))

    @property
    def is_oversized(self) -> bool:
        return len((self.data or b"").strip()) > PASSWORD_LIMIT


class Live(NamedTuple):
    file: LiveFile = LiveFile()
    # An old agent's password file. The agent moves it over the other, even if it is empty.
    leftover: LiveFile = LiveFile()
    id_file: LiveFile = LiveFile()

    @property
    def effective(self) -> LiveFile:
        return self.leftover if self.leftover.value else self.file

    @property
    def password(self) -> str:
        return self.effective.value

    @property
    def id(self) -> str:
        return "" if self.id_file.is_oversized else self.id_file.value


def pin_file(unit: str) -> str:
    """The environment file through which this unit, and no other, gets its node name."""
    return f"{PIN_DIRECTORY}/{unit.removesuffix('.service')}/node.env"


def leftover_file(data_dir: str) -> str:
    return f"{data_dir}/agent/node-password.txt"


def read_live(root: Root, data_dir: str) -> Live:
    password = _read(root, PASSWORD_FILE)
    # The agent, too, passes over a leftover that it cannot read, and needs an id only at times.
    return Live(
        password, _read_or_skip(root, leftover_file(data_dir)), _read_or_skip(root, ID_FILE)
    )


def write_live(root: Root, path: str, value: str) -> None:
    files.replace_file(root.path(path), to_bytes(value) + b"\n")


def _read(root: Root, path: str) -> LiveFile:
    try:
        return LiveFile(path, root.read(path, _READ_LIMIT))
    except files.TooLarge:
        raise too_large(root.shown(path)) from None
    except OSError as failure:
        denied = isinstance(failure, PermissionError)
        raise Problem(
            "live-unreadable",
            f"Cannot read {root.shown(path)}: {files.reason(failure)}. It was left alone.",
            "Run it as root." if denied else _MOVE_AWAY,
        ) from None


def _read_or_skip(root: Root, path: str) -> LiveFile:
    try:
        return _read(root, path)
    except Problem:
        return LiveFile(path)


def unwritable(shown: str, cause: str, denied: bool = False) -> Problem:
    fix = "Run it as root." if denied else "Make its file system writable, with room to spare."
    return Problem("live-unwritable", f"Cannot write {shown}: {cause}.", fix)


def too_large(shown: str) -> Problem:
    return Problem(
        "password-too-large",
        f"{shown} is larger than 4 KiB, so it was left alone and not saved.",
        "If it is not this node's password, move it away and restart the agent.",
    )


# The kubelet's client certificate

_NODE_PREFIX = "system:node:"


def node_name_in(pem: bytes) -> str:
    """Raises ValueError, with the cause, for anything but a node's certificate."""
    from cryptography import x509  # It costs tens of milliseconds, and most starts need no name.

    if not pem.strip(b"\0 \r\n"):
        raise ValueError("it is empty")
    if b"-----END CERTIFICATE-----" not in pem:
        raise ValueError("it holds no whole certificate")
    try:
        # It warns of a common name over 64 characters, which a node with a long name has.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            subject = x509.load_pem_x509_certificate(pem).subject
    except (ValueError, TypeError, KeyError, x509.InvalidVersion):
        raise ValueError("its certificate is damaged") from None
    names = [str(each.value) for each in subject.get_attributes_for_oid(x509.OID_COMMON_NAME)]
    if not names or not names[0].startswith(_NODE_PREFIX):
        raise ValueError("its certificate is not a node's")
    return names[0].removeprefix(_NODE_PREFIX)
