"""The node's files, at / or under --root, some of which may be on a mount that never answers."""

import errno
import fcntl
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TypeVar

from nodepw_agent.findings import TRY_LATER, Problem, usage
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline, in_fork, no_answer
from nodepw_agent.host.mounts import is_within, mount_table

T = TypeVar("T")

_MOST_LINKS = 40
_GLANCE_SECONDS = 1.5


class Root:
    def __init__(self, directory: str | None = None) -> None:
        if directory is not None and not os.path.isdir(directory):
            raise usage(f"--root {directory} is not a directory.", "Create it first.")
        self.directory = os.path.realpath(directory or "/").rstrip("/")
        # Even `--root /` keeps systemd and the TPM out of it.
        self.is_host = directory is None
        self._silent_points: set[str] = set()

    def path(self, path: str) -> str:
        """The real path, with every symlink followed inside the root."""
        return self._resolve(path, ())[0]

    def link_path(self, path: str) -> str:
        """Like `path`, but a symlink in the last place is not followed."""
        directory, name = os.path.split(path)
        return os.path.join(self.path(directory), name)

    def reachable_path(self, path: str) -> str:
        """Like `path`, but stops looking at a mount that might never answer."""
        return self._resolve(path, self._risky_points)[0]

    def inside(self, real_path: str) -> str:
        if not is_within(real_path, self.directory or "/"):
            return real_path
        return real_path.removeprefix(self.directory) or "/"

    def shown(self, path: str) -> str:
        return self.directory + path

    def read(self, path: str, limit: int) -> bytes | None:
        return self._glance(path, lambda real: files.read_file(real, limit))

    def read_setting(self, path: str) -> str:
        """A small system file's text, or nothing if it cannot be read."""
        try:
            return (self.read(path, 1 << 20) or b"").decode("utf-8", "surrogateescape")
        except OSError:
            return ""

    def exists(self, path: str) -> bool:
        try:
            return self._glance(path, os.path.exists)
        except OSError:
            return False

    def has_entry(self, path: str) -> bool:
        """True also for a dangling symlink, and where we cannot tell."""
        directory, name = os.path.split(path)
        try:
            self._glance(directory, lambda real: os.lstat(os.path.join(real, name)))
        except OSError as failure:
            return not isinstance(failure, FileNotFoundError | NotADirectoryError)
        return True

    def names_in(self, path: str) -> list[str]:
        return self._glance(path, files.list_directory)

    def guarded(self, path: str, deadline: Deadline, action: Callable[[], T]) -> T:
        """Run file operations at `path`; on a network or FUSE mount, give up at the deadline."""
        if not self._resolve(path, self._risky_points)[1]:
            return action()

        def unguarded() -> T:
            self._risky_points = set()
            return action()

        return in_fork(unguarded, deadline)

    def look_again(self) -> None:
        """Forget what is known of the mounts."""
        mount_table.cache_clear()
        self._silent_points.clear()
        self.__dict__.pop("_risky_points", None)

    @cached_property
    def _risky_points(self) -> set[str]:
        below = self.directory + "/"
        points = (mount.point for mount in mount_table() if mount.may_hang)
        return {point for point in points if point.startswith(below) and point != "/"}

    def _glance(self, path: str, action: Callable[[str], T]) -> T:
        """A short look. A mount that has let one pass unanswered is not asked again."""
        real, risky_point = self._resolve(path, self._risky_points)
        if not risky_point:
            return action(real)
        if risky_point not in self._silent_points:
            try:
                return self.guarded(
                    path, Deadline(_GLANCE_SECONDS), lambda: action(self.path(path))
                )
            except TimeoutError:
                self._silent_points.add(risky_point)
        raise no_answer(self.shown(path))

    def _resolve(self, path: str, stops: Collection[str]) -> tuple[str, str]:
        """The real path, and the stop that cut the work short, if one did."""
        pending = path.split("/")[::-1]
        resolved, links = self.directory, 0
        while pending:
            part = pending.pop()
            if part == "..":
                resolved = resolved if resolved == self.directory else resolved.rpartition("/")[0]
            elif part not in ("", "."):
                step = f"{resolved}/{part}"
                if step in stops:
                    return "/".join([step, *reversed(pending)]), step
                try:
                    target = os.readlink(step)
                except OSError:
                    resolved = step
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, "its symlinks form a loop", self.shown(path))
                resolved = self.directory if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
        return resolved or "/", ""


# The one lock that covers all writers

LOCK_FILE = "/run/nodepw-agent.lock"


class LockBusy(Problem):
    pass


@contextmanager
def locked(root: Root, deadline: Deadline) -> Iterator[None]:
    try:
        path = root.path(LOCK_FILE)
        with suppress(OSError):  # It may have been made, and only its sync have failed.
            files.make_directory(os.path.dirname(path))
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o600)
    except OSError:
        # A full /run must not cost a node its password. Each write is atomic even so, and
        # someone who may not open the lock is stopped at the files themselves.
        descriptor = None
    try:
        while descriptor is not None and not _take(descriptor):
            if not deadline.pause(0.01):
                raise LockBusy(
                    "lock-busy",
                    f"Another process holds {root.shown(LOCK_FILE)}.",
                    "Try again. If it stays held, `lslocks` names the process.",
                    TRY_LATER,
                )
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
