"""The one lock that covers all writers."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root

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
