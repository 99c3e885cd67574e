"""Our one UEFI variable, through efivarfs. No other variable is ever written."""

import errno
import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nodepw_agent.host import files
from nodepw_agent.host.mounts import mount_holding, mount_table
from nodepw_agent.host.root import Root

DIRECTORY = "/sys/firmware/efi/efivars"
VARIABLE = "NodepwAgent-7c1f3a52-9b0e-4d6a-8f21-5e0c6b9d4a17"
FILE = f"{DIRECTORY}/{VARIABLE}"
# In efivarfs they precede the value: non-volatile, boot service access and runtime access.
ATTRIBUTES = (7).to_bytes(4, "little")
# U-Boot has this variable when it accepts writes, yet keeps them only in RAM.
_KEPT_IN_RAM = f"{DIRECTORY}/RTStorageVolatile-b2ac5fc9-92b7-4acd-aeac-11e818c3130c"
_LIMIT = 1 << 20
_LONG = 8 if sys.maxsize > 1 << 32 else 4
_GET_FLAGS, _SET_FLAGS = 0x80006601 | _LONG << 16, 0x40006602 | _LONG << 16
_IMMUTABLE = 0x10


def has_variables(root: Root) -> bool:
    if not root.exists(DIRECTORY):
        return False
    mount = mount_holding(root.path(DIRECTORY), mount_table())
    return not (mount and mount.fstype == "sysfs")  # Then it is only the empty mount point.


def keeps_writes_in_ram(root: Root) -> bool:
    return root.exists(_KEPT_IN_RAM)


def read(root: Root) -> bytes:
    """The attributes and the value. A failed write leaves an empty file, which is no variable."""
    return files.read_file(root.link_path(FILE), _LIMIT) or b""


def write(root: Root, value: bytes) -> None:
    """Firmware replaces a variable whole or not at all, if it gets it in one call."""
    path, data = root.link_path(FILE), ATTRIBUTES + value
    with _changeable(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            os.write(descriptor, data)
            if os.fstat(descriptor).st_size > len(data):  # Only a plain file, under --root.
                os.ftruncate(descriptor, len(data))
        finally:
            os.close(descriptor)
    if read(root) != data:
        raise OSError(errno.EIO, "the firmware did not keep what was written", path)


def remove(root: Root) -> bool:
    with _changeable(path := root.link_path(FILE)):
        return files.remove_file(path)


def is_readable_by_others(root: Root) -> bool:
    try:
        return bool(os.lstat(root.shown(FILE)).st_mode & 0o077)
    except OSError:
        return False


def how_to_hide(root: Root) -> str:
    """The fix for a variable that could not be made private."""
    mount = mount_holding(root.path(DIRECTORY), mount_table())
    if mount and "ro" in mount.options.split(","):
        return f"Mount {DIRECTORY} read-write. Some firmware does not allow that."
    return (
        "Install chattr (e2fsprogs) if it is missing; under SELinux nothing else can do this early "
        f"in the boot. To hide it now: chattr -i {root.shown(FILE)}; chmod 600 {root.shown(FILE)}"
    )


def make_private(root: Root) -> None:
    """The kernel shows every variable as 0644 at each boot. This does not write to the firmware."""
    with _changeable(path := root.link_path(FILE)):
        os.chmod(path, 0o600)


@contextmanager
def _changeable(path: str) -> Iterator[None]:
    """Lift the immutable flag, with which the kernel guards variables against `rm -r`."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        yield
        return
    flags = 0
    try:
        with suppress(OSError):  # Under --root, the file system may have no such flags.
            answer = fcntl.ioctl(descriptor, _GET_FLAGS, bytes(_LONG))
            flags = int.from_bytes(answer[:4], sys.byteorder)
        if flags & _IMMUTABLE:
            _set_flags(descriptor, flags & ~_IMMUTABLE)
        yield
    finally:
        if flags & _IMMUTABLE:
            with suppress(OSError):
                _set_flags(descriptor, flags)
        os.close(descriptor)


def _set_flags(descriptor: int, flags: int) -> None:
    fcntl.ioctl(descriptor, _SET_FLAGS, flags.to_bytes(4, sys.byteorder).ljust(_LONG, b"\0"))
