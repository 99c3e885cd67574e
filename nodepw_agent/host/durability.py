"""Whether what is written at a path is still there after a reboot."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from nodepw_agent.host import files
from nodepw_agent.host.mounts import (
    Mount,
    fstab_points,
    is_mounted,
    is_within,
    mount_holding,
    mount_table,
)
from nodepw_agent.host.root import Root

_RAM_TYPES = ("tmpfs", "ramfs", "rootfs", "devtmpfs", "hugetlbfs")
_DISK_TYPES = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
_LASTING_FUSE = ("fuseblk", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.sshfs")
_DEEPEST = 8
# Written when Ignition or cloud-init is done.
_IGNITION_MARK = "/etc/.ignition-result.json"
_CLOUD_INIT_MARK = "/var/lib/cloud/data/result.json"  # Its boot-finished is optional.
# Written when our boothook is done. cloud-init runs a boothook at every boot, and it acts again if
# this file has gone.
BOOTHOOK_MARK = "/etc/systemd/system/.nodepw-agent-instance"
_OSTREE_MARK = "/run/ostree-booted"
# The files that came with this boot and that we have replaced since, each ended by a zero byte.
_REPLACED = "/run/nodepw-agent.d/came-with-boot"


def why_path_volatile(root: Root, path: str) -> str | None:
    """`why_volatile` for a path as the node names it."""
    try:
        return why_volatile(root.reachable_path(path))
    except OSError:
        return "behind symlinks that cannot be followed"


def why_volatile(path: str, depth: int = 0) -> str | None:
    """None for lasting storage; else the reason, to follow "it is". The path is a real one."""
    return _why_mount_volatile(mount_holding(path, mount_table()), depth)


def comes_back_at_boot(root: Root, path: str) -> bool:
    """Whether this file is on a disk, or else was put there by the boot and so will be again."""
    if why_path_volatile(root, path) is None:
        return True
    try:
        changed = os.stat(root.path(path)).st_ctime
    except OSError:
        return False
    if path in root.read_setting(_REPLACED).split("\0") or _is_in_ostree_image(root, path):
        return True
    marks = map(root.path, _marks_of_every_boot(root))
    boot_times = re.findall(r"^btime (\d+)", root.read_setting("/proc/stat"), re.MULTILINE)
    ends = [*map(float, boot_times), *(os.stat(m).st_ctime for m in marks if os.path.exists(m))]
    return any(changed <= end for end in ends)


def is_provisioned_once(root: Root) -> bool:
    """Whether this host's disk remembers that its first boot is over."""
    if root.exists(_CLOUD_INIT_MARK):
        return not _runs_cloud_init_again(root)
    is_installed = root.exists(_OSTREE_MARK) or (is_on_disk(root) and root.exists(_IGNITION_MARK))
    return is_installed and not root.exists("/run/ostree-live")


def is_on_disk(root: Root) -> bool:
    """Whether this is an installed system, whatever becomes of its /etc."""
    return not any(why_path_volatile(root, path) for path in ("/", "/var"))


def is_mounted_late(root: Root, path: str) -> bool:
    """ostree leaves /var, and so /usr/local, to systemd, which has read its units by then."""
    return root.exists(_OSTREE_MARK) and is_within(root.inside(root.reachable_path(path)), "/var")


def boots_with_cloud_init(root: Root) -> bool:
    switch = "/etc/cloud/cloud-init.disabled"
    is_off = root.exists(switch) and not why_path_volatile(root, switch)
    return root.exists(_CLOUD_INIT_MARK) and not is_off


def _is_in_ostree_image(root: Root, path: str) -> bool:
    """By content: each new deployment hard-links the image's file, which renews its ctime."""
    text = root.read_setting(f"/usr{path}") if root.exists(_OSTREE_MARK) else ""
    return bool(text) and text == root.read_setting(path)


def _marks_of_every_boot(root: Root) -> Iterator[str]:
    # Ignition goes by a flag from the boot loader, and never reads its own mark.
    if why_path_volatile(root, _IGNITION_MARK) and not is_provisioned_once(root):
        yield _IGNITION_MARK
    if _runs_cloud_init_again(root):
        yield _CLOUD_INIT_MARK
    if why_path_volatile(root, BOOTHOOK_MARK) and boots_with_cloud_init(root):
        yield BOOTHOOK_MARK


def _runs_cloud_init_again(root: Root) -> bool:
    """cloud-init does go by its own files. Where those are in RAM, every boot is its first."""
    return boots_with_cloud_init(root) and bool(why_path_volatile(root, _CLOUD_INIT_MARK))


def remember_origin(root: Root, path: str) -> None:
    """Call before replacing a file. If the boot supplied it, the next boot still will."""
    noted = root.read_setting(_REPLACED)
    is_news = path not in noted.split("\0") and why_path_volatile(root, path)
    if is_news and comes_back_at_boot(root, path):
        with suppress(OSError):  # It costs no more than a needless warning.
            files.make_directory(os.path.dirname(root.path(_REPLACED)))
            files.write_file(root.path(_REPLACED), os.fsencode(f"{noted}{path}\0"), 0o644)


def is_read_only(root: Root, path: str) -> bool:
    mount = mount_holding(root.reachable_path(path), mount_table())
    if mount is None:
        return False
    # A unit's sandbox makes mounts read-only for that unit alone.
    is_sandboxed = root.is_host and "INVOCATION_ID" in os.environ
    return "ro" in mount.options.split(",") or not (mount.writable or is_sandboxed)


def why_unwritable(root: Root, path: str) -> str | None:
    """What would stop root from creating this file, as far as can be told without trying."""
    if is_read_only(root, path):
        return os.strerror(errno.EROFS)
    directory = os.path.dirname(root.path(path))
    while not os.path.exists(directory):
        directory = os.path.dirname(directory)
    if not os.path.isdir(directory):
        return f"{directory} is not a directory"
    room = os.statvfs(directory)
    is_full = (room.f_blocks and not room.f_bfree) or (room.f_files and not room.f_ffree)
    return os.strerror(errno.ENOSPC) if is_full else None


def _why_mount_volatile(mount: Mount | None, depth: int) -> str | None:
    if mount is None or depth > _DEEPEST:
        return "on a mount that cannot be followed"
    if mount.fstype in _RAM_TYPES:
        return f"in RAM ({mount.fstype} at {mount.point})"
    if mount.fstype == "overlay":
        return _overlay(mount, depth)
    if mount.fstype.startswith("fuse") and mount.fstype not in _LASTING_FUSE:
        return f"on a FUSE mount that cannot be followed ({mount.point})"
    device = f"/sys/dev/block/{mount.device}"
    if not os.path.exists(device) and mount.source.startswith("/dev/"):
        # Btrfs shows a made-up device number.
        name = os.path.basename(os.path.realpath(mount.source))
        device = f"/sys/class/block/{name}"
    return _block_device(os.path.realpath(device), depth)


def missing_mount(root: Root, path: str, required: str | None = None) -> str | None:
    """The required mount, or one in fstab above this path, that is not there yet."""
    needed, real = [required] if required else [], root.reachable_path(path)
    for point in fstab_points(root.read_setting("/etc/fstab")):
        if is_within(path, point) or is_within(real, root.reachable_path(point)):
            needed.append(point)
    absent = (p for p in needed if p != "/" and not is_mounted(root.reachable_path(p)))
    return next(map(root.shown, absent), None)


def on_one_device(root: Root, *paths: str) -> bool:
    holders = [mount_holding(root.reachable_path(path), mount_table()) for path in paths]
    return len({mount and mount.device for mount in holders}) == 1


def lasting_mount(root: Root) -> str | None:
    """A place that a store could move to, as the node would name it."""
    table = mount_table()
    top = root.directory or "/"
    points = {mount.point for mount in table if is_within(mount.point, top)} | {top}
    for point in sorted(points, key=lambda point: (point == top, len(point), point)):
        mount, inside = mount_holding(point, table), root.inside(point)
        if not mount or mount.fstype not in _DISK_TYPES or not mount.writable:
            continue
        if inside.startswith(("/boot", "/sysroot", "/run", "/tmp", "/var/lib/kubelet")):
            continue
        if not mount.may_hang and os.path.isdir(point) and why_volatile(point) is None:
            return inside
    return None


def _overlay(mount: Mount, depth: int) -> str | None:
    upper = mount.option("upperdir")
    if upper is None:
        return None  # A read-only image: it will hold the same next time.
    others = tuple(each for each in mount_table() if each != mount)
    for place in _places_of(upper, mount.point):
        holder = mount_holding(place, others)
        with suppress(OSError):
            # The path may name something else by now, so the file system's size must agree.
            size = os.statvfs(holder.point).f_blocks if holder and os.path.exists(place) else None
            if size == os.statvfs(mount.point).f_blocks:
                why = _why_mount_volatile(holder, depth + 1)
                return why and f"on an overlay that is {why}"
    return f"on an overlay that cannot be followed ({mount.point})"


def _places_of(upper: str, point: str) -> Iterator[str]:
    """Where an overlay's upper directory may be now."""
    if upper.startswith("/") and os.path.exists(upper):
        yield os.path.realpath(upper)
    # Flatcar and SUSE mount /etc in the initrd, where the root was still called /sysroot.
    _, in_initrd, below_root = upper.rpartition("/sysroot/")
    while in_initrd and point != "/":
        point = os.path.dirname(point)
        yield os.path.realpath(os.path.join(point, below_root))


def _block_device(device: str, depth: int) -> str | None:
    if os.path.exists(f"{device}/partition"):
        device = os.path.dirname(device)
    name = os.path.basename(device)
    if name.startswith(("ram", "zram")):
        return f"in RAM (/dev/{name})"
    if name.startswith("loop"):
        with suppress(OSError):
            backing = os.fsdecode(files.read_file(f"{device}/loop/backing_file", 8192) or b"")
            if os.path.exists(backing := backing.rstrip("\n")):
                why = why_volatile(os.path.realpath(backing), depth + 1)
                return why and f"on a loop file that is {why}"
        return f"on a loop device that cannot be followed (/dev/{name})"
    for lower in files.list_directory(f"{device}/slaves"):
        if why := _block_device(os.path.realpath(f"{device}/slaves/{lower}"), depth + 1):
            return why
    return None
