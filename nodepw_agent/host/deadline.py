"""Time limits, including for calls that the kernel will not interrupt."""

import errno
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

T = TypeVar("T")

_LONGEST_STEP = 20.0


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def share(self) -> "Deadline":
        """Time for one of several steps, so that one that hangs leaves some for the others."""
        return Deadline(min(self.remaining * 2 / 3, _LONGEST_STEP))

    def at_least(self, seconds: float) -> "Deadline":
        return Deadline(max(self.remaining, seconds))

    def pause(self, seconds: float) -> bool:
        """Sleep before another try. False, at the deadline, when there is no time for one."""
        remaining = self.remaining
        time.sleep(min(seconds, remaining))
        return remaining > seconds


class OutOfTime(BaseException):
    """The watchdog fired. Not an Exception, so that no error handler on the way swallows it."""


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    def fire(_signal: int, _frame: object) -> None:
        raise OutOfTime

    previous = signal.signal(signal.SIGALRM, fire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def no_answer(path: str | None = None) -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, "its file system does not answer", path)


def in_fork(action: Callable[[], T], deadline: Deadline) -> T:
    """Run `action` in a copy of this process, which is abandoned at the deadline.

    A thread would not do: a process cannot exit while one of its threads waits on a dead mount.
    """
    import pickle  # Most boots have no mount to be wary of.

    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        _answer(action, writer)
    os.close(writer)
    reply = b""
    try:
        while select.select([reader], [], [], deadline.remaining)[0]:
            if not (chunk := os.read(reader, 1 << 16)):
                os.waitpid(child, 0)
                child = 0
                break
            reply += chunk
    finally:
        os.close(reader)
        if child:
            os.kill(child, signal.SIGKILL)
    if child or not reply:
        raise no_answer()
    outcome: T | Exception = pickle.loads(reply)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _answer(action: Callable[[], object], pipe: int) -> NoReturn:
    import pickle

    try:
        # If this process sticks, it must hold neither the lock nor the caller's output.
        os.closerange(0, pipe)
        os.closerange(pipe + 1, 1024)
        try:
            outcome = action()
        except Exception as failure:
            outcome = failure
        with open(pipe, "wb") as stream:
            pickle.dump(outcome, stream)
    finally:
        os._exit(0)
