"""The mount table and fstab."""

import os
import re
from functools import cache
from typing import NamedTuple

_REMOTE_TYPES = ("fuse", "nfs", "cifs", "smb", "ceph", "9p", "virtiofs", "autofs", "lustre", "afs")
_REMOTE_DEVICES = ("/dev/nbd", "/dev/rbd", "/dev/drbd")


class Mount(NamedTuple):
    id: str
    parent: str
    device: str
    point: str
    writable: bool
    fstype: str
    source: str
    options: str

    @property
    def may_hang(self) -> bool:
        return self.fstype.startswith(_REMOTE_TYPES) or self.source.startswith(_REMOTE_DEVICES)

    def option(self, name: str) -> str | None:
        for option in self.options.split(","):
            if option.startswith(name + "="):
                return _unescape(option[len(name) + 1 :])
        return None


def parse_mount_table(text: str) -> tuple[Mount, ...]:
    mounts = []
    for line in text.split("\n"):
        before, _, after = line.partition(" - ")
        head, tail = before.split(" "), after.split(" ")
        if len(head) >= 6 and len(tail) >= 3:
            point, writable = _unescape(head[4]), head[5].startswith("rw")
            fstype, source, options = tail[0], _unescape(tail[1]), tail[2]
            mounts.append(
                Mount(head[0], head[1], head[2], point, writable, fstype, source, options)
            )
    return tuple(mounts)


@cache
def mount_table() -> tuple[Mount, ...]:
    """As first read. Whoever waits for a mount calls `Root.look_again`."""
    try:
        with open("/proc/self/mountinfo", "rb") as stream:
            return parse_mount_table(os.fsdecode(stream.read()))
    except OSError:
        return ()


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def mount_holding(path: str, table: tuple[Mount, ...]) -> Mount | None:
    """Walk down the tree as the kernel does, so that a covered mount does not count."""
    above = [mount for mount in table if is_within(path, mount.point)]
    ids = {mount.id for mount in above}
    found = None
    level = [mount for mount in above if mount.parent not in ids or mount.parent == mount.id]
    while level:
        found = min(reversed(level), key=lambda mount: len(mount.point))
        above.remove(found)
        level = [mount for mount in above if mount.parent == found.id]
    return found


def is_mounted(point: str) -> bool:
    mount = mount_holding(point, mount_table())
    if mount and mount.fstype == "autofs":
        os.path.exists(f"{point}/.")  # Using it is what mounts it.
        mount_table.cache_clear()
        mount = mount_holding(point, mount_table())
    return mount is not None and mount.point == point and mount.fstype != "autofs"


def fstab_points(text: str) -> list[str]:
    """The mount points that a boot mounts, or has mounted on first use."""
    rows = (line.split() for line in text.split("\n") if not line.lstrip().startswith("#"))
    points = (_unescape(row[1]) for row in rows if len(row) >= 2 and _is_mounted_at_boot(row))
    return [os.path.normpath(point) for point in points if point.startswith("/")]


def _is_mounted_at_boot(row: list[str]) -> bool:
    fstype, options = [*row[2:4], "", ""][:2]
    words = options.split(",")
    is_manual = [word for word in words if word in ("auto", "noauto")][-1:] == ["noauto"]
    on_demand = "x-systemd.automount" in words or "comment=systemd.automount" in words
    return fstype not in ("swap", "ignore") and (on_demand or not is_manual)


def _unescape(field: str) -> str:
    if "\\" not in field:
        return field
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), field)
