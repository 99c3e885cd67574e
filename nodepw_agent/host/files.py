"""Bounded reads, and the one durable writer. Paths here are real ones, already resolved."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

_TEMPORARY = ".nodepw-tmp-"
_ASIDE = ".aside-"


class TooLarge(OSError):
    """The file is over its limit."""


def reason(failure: OSError) -> str:
    return failure.strerror or str(failure)


def too_large(path: str, limit: int) -> TooLarge:
    size = f"{limit >> 20} MiB" if limit >= 1 << 20 else f"{limit >> 10} KiB"
    return TooLarge(errno.EFBIG, f"it is larger than {size}", path)


def read_file(path: str, limit: int) -> bytes | None:
    """The contents, or None if there is no such file. Never blocks on a FIFO or a device."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file", path)
        data = b""
        while chunk := os.read(descriptor, 1 << 16):
            data += chunk
            if len(data) > limit:
                raise too_large(path, limit)
        return data
    finally:
        os.close(descriptor)


def list_directory(path: str) -> list[str]:
    """Names in byte order; none if there is no such directory."""
    try:
        return sorted(os.listdir(path), key=os.fsencode)
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_file(path: str, data: bytes, mode: int = 0o600) -> None:
    """Replace the file whole or not at all, and return once that would survive a power cut."""
    if os.path.exists(path) and not os.path.isfile(path):  # A link to /dev/null leads here.
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    temporary = _temporary(path)
    try:
        _create(temporary, data, mode, sync=True)
        os.rename(temporary, path)
    except BaseException:
        _discard(temporary)
        raise
    _sync_directory(os.path.dirname(path))


def replace_file(path: str, data: bytes, mode: int = 0o600, directory_mode: int = 0o755) -> None:
    """`write_file`, which also makes the directory, and clears what a killed writer left."""
    make_directory(os.path.dirname(path), directory_mode)
    remove_temporaries(path)
    write_file(path, data, mode)


def write_many(directory: str, contents: Iterable[tuple[str, bytes]]) -> None:
    """`write_file` for thousands of files, which share one sync."""
    paths: list[str] = []
    try:
        for name, data in contents:
            paths.append(os.path.join(directory, name))
            _create(_temporary(paths[-1]), data, 0o600, sync=False)
        os.sync()
        for path in paths:
            os.rename(_temporary(path), path)
    except BaseException:
        for path in paths:
            _discard(_temporary(path))
        raise
    _sync_directory(directory)


def make_directory(path: str, mode: int = 0o755) -> None:
    """Create it with this mode, and its parents with 0755. What exists is left as it is."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path.rstrip("/")) or "."
    make_directory(parent)
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        if os.path.isdir(path):
            return
        raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a directory", path) from None
    with suppress(PermissionError):  # FAT has no modes.
        os.chmod(path, mode)
    _sync_directory(parent)


def move_file(path: str, target: str) -> None:
    """Within one directory, and so whole or not at all."""
    os.rename(path, target)
    _sync_directory(os.path.dirname(target))


def remove_file(path: str) -> bool:
    if not os.path.lexists(path):  # unlink() would complain of a read-only file system first.
        return False
    os.unlink(path)
    _sync_directory(os.path.dirname(path))
    return True


def keep_aside(path: str, data: bytes) -> str:
    """Save what is about to be lost from `path` next to it, once, and say where."""
    for aside in (kept := list_asides(path)):
        with suppress(OSError):
            if not os.path.islink(aside) and read_file(aside, len(data)) == data:
                return aside
    number = len(kept) + 1
    while os.path.lexists(aside := f"{path}{_ASIDE}{number}"):
        number += 1
    write_file(aside, data)
    return aside


def list_asides(path: str) -> list[str]:
    """The oldest first."""
    directory, name = os.path.split(path)
    names = [entry for entry in list_directory(directory) if entry.startswith(name + _ASIDE)]
    return [os.path.join(directory, entry) for entry in sorted(names, key=lambda e: (len(e), e))]


def remove_temporaries(path: str) -> None:
    """Clear what a killed writer of `path` left. Only safe under the lock."""
    directory, name = os.path.split(path)
    for entry in list_directory(directory):
        if entry.startswith(f".{name}") and _TEMPORARY in entry:
            _discard(os.path.join(directory, entry))


def remove_with_asides(path: str) -> bool:
    remove_temporaries(path)
    removed = [remove_file(each) for each in [*list_asides(path), path]]
    return any(removed)


def _temporary(path: str) -> str:
    # Beside the target: a rename stays on one file system and keeps the SELinux label.
    directory, name = os.path.split(path)
    return os.path.join(
        directory, f".{name[:200]}{_TEMPORARY}{os.getpid()}-{hash(name) & 0xFFFFFFFF}"
    )


def _create(path: str, data: bytes, mode: int, *, sync: bool) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with suppress(PermissionError):  # FAT has no modes.
            os.fchmod(descriptor, mode)
        while data:
            data = data[os.write(descriptor, data) :]
        if sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _sync_directory(path: str) -> None:
    descriptor = os.open(path or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as failure:
        if failure.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)
