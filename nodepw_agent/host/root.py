"""The node's files, at / or under --root."""

import errno
import os
from collections.abc import Callable, Collection
from typing import TypeVar

from nodepw_agent.findings import USAGE, Problem
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline, in_fork
from nodepw_agent.host.mounts import mount_table

T = TypeVar("T")

_MOST_LINKS = 40


class Root:
    def __init__(self, directory: str | None = None) -> None:
        if directory is not None and not os.path.isdir(directory):
            raise Problem(
                "usage", f"--root {directory} is not a directory.", "Create it first.", USAGE
            )
        self.directory = os.path.realpath(directory or "/").rstrip("/")
        # Even `--root /` keeps systemd and the TPM out of it.
        self.is_host = directory is None

    def path(self, path: str) -> str:
        """The real path, with every symlink followed inside the root."""
        return self._resolve(path, ())

    def link_path(self, path: str) -> str:
        """Like `path`, but a symlink in the last place is not followed."""
        directory, name = os.path.split(path)
        return os.path.join(self.path(directory), name)

    def reachable_path(self, path: str) -> str:
        """Like `path`, but stops looking at a mount that might never answer."""
        return self._resolve(path, self._risky_points())

    def inside(self, real_path: str) -> str:
        return real_path.removeprefix(self.directory) or "/"

    def shown(self, path: str) -> str:
        return self.directory + path

    def read(self, path: str, limit: int) -> bytes | None:
        return files.read_file(self.path(path), limit)

    def read_setting(self, path: str) -> str:
        """A small system file's text, or nothing if it cannot be read."""
        try:
            return (self.read(path, 1 << 20) or b"").decode("utf-8", "surrogateescape")
        except OSError:
            return ""

    def exists(self, path: str) -> bool:
        try:
            return os.path.exists(self.path(path))
        except OSError:
            return False

    def names_in(self, path: str) -> list[str]:
        return files.list_directory(self.path(path))

    def guarded(self, path: str, deadline: Deadline, action: Callable[[], T]) -> T:
        """Run file operations at `path`; on a network or FUSE mount, give up at the deadline."""
        risky = self._risky_points()
        reached = self._resolve(path, risky) if risky else ""
        if any((reached + "/").startswith(point + "/") for point in risky):
            return in_fork(action, deadline)
        return action()

    def command(self, *words: str) -> str:
        """A command line of ours, to offer as a fix."""
        import shlex

        rooted = () if self.is_host else ("--root", self.directory or "/")
        return shlex.join(("nodepw-agent", *words, *rooted))

    def _risky_points(self) -> set[str]:
        below = self.directory + "/"
        points = (mount.point for mount in mount_table() if mount.may_hang)
        return {point for point in points if point.startswith(below) and point != "/"}

    def _resolve(self, path: str, stops: Collection[str]) -> str:
        pending = path.split("/")[::-1]
        resolved, links = self.directory, 0
        while pending:
            part = pending.pop()
            if part == "..":
                resolved = resolved if resolved == self.directory else resolved.rpartition("/")[0]
            elif part not in ("", "."):
                step = f"{resolved}/{part}"
                if step in stops:
                    return "/".join([step, *reversed(pending)])
                try:
                    target = os.readlink(step)
                except OSError:
                    resolved = step
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, "its symlinks form a loop", self.shown(path))
                resolved = self.directory if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
        return resolved or "/"
