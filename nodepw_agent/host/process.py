"""The one child-process runner. Secrets go in by pipe; nothing outlives the deadline."""

import os
import signal
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.files import reason
from nodepw_agent.host.text import printable

if TYPE_CHECKING:  # A boot that starts no process should not pay for the import.
    from subprocess import Popen

_STDERR_LIMIT = 4 << 20
# `communicate` has no limit of size, and waits for a daemon that has inherited the pipes. So it is
# called for this long at a time, and only a few more times once the program itself has ended.
_TURN_SECONDS = 0.02
_TURNS_AFTER_EXIT = 10


class ProgramError(Exception):
    """The program could not be started, took too long, or printed too much."""


class TooSlow(ProgramError):
    pass


class ProgramMissing(ProgramError):
    pass


class TooMuchOutput(ProgramError):
    pass


class Result(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes

    def __repr__(self) -> str:
        return f"Result(status={self.status})"

    def complaint(self) -> str:
        """The end of stderr on one line. Only for programs known to print no secret there."""
        lines = [line.strip() for line in self.stderr.decode(errors="replace").splitlines()]
        said = "; ".join([line for line in lines if line][-3:])[-500:].rstrip(".")
        return printable(said) or f"exit status {self.status}"


def run(
    argv: Sequence[str],
    deadline: Deadline,
    *,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    limit: int = 1 << 20,
    pass_fds: Sequence[int] = (),
) -> Result:
    """Run to the end. `env` adds to our own environment; `limit` bounds stdout."""
    from subprocess import PIPE

    reader = _pipe_with(stdin)
    try:
        process = _start(argv, env, stdin=reader, stderr=PIPE, pass_fds=pass_fds)
    finally:
        os.close(reader)
    try:
        return _collect(process, argv[0], deadline, limit)
    finally:
        _end(process)


def run_on_terminal(argv: Sequence[str], seconds: float, env: Mapping[str, str]) -> None:
    """Run it as a shell would, so that it can open /dev/tty. Its stdout and status are dropped."""
    import subprocess

    try:
        subprocess.run(argv, stdout=subprocess.DEVNULL, env={**os.environ, **env}, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise TooSlow(f"{argv[0]} did not finish in time") from None


class Child:
    """A running program whose stdout is streamed. `status` and `stderr` are set when it ends.

    One that `may_prompt` has our own stdin and stderr.
    """

    def __init__(
        self,
        argv: Sequence[str],
        deadline: Deadline,
        *,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        may_prompt: bool = False,
    ) -> None:
        from subprocess import DEVNULL, PIPE

        self.status, self.stderr = -signal.SIGKILL.value, b""
        self._name, self._deadline, self._is_ended = argv[0], deadline, False
        streams = {} if may_prompt else {"stdin": DEVNULL, "stderr": PIPE}
        self._process = _start(argv, env, pass_fds=pass_fds, **streams)

    def output(self) -> Generator[bytes, None, None]:
        import select

        stdout = self._process.stdout
        try:
            while stdout and self._deadline.remaining:
                if select.select([stdout], [], [], self._deadline.remaining)[0]:
                    if not (chunk := stdout.read(1 << 20)):
                        break
                    yield chunk
            else:
                raise TooSlow(f"{self._name} did not finish in time")
            self.status, _, self.stderr = _collect(self._process, self._name, self._deadline, 0)
        finally:
            self.end()

    def end(self) -> None:
        """Kill the program and all that it started."""
        if not self._is_ended:  # Later, its id could be another program's.
            self._is_ended = True
            _end(self._process)


def _start(argv: Sequence[str], env: Mapping[str, str] | None, **options: Any) -> "Popen[bytes]":
    from subprocess import PIPE, Popen

    env = {**os.environ, **(env or {})}
    try:
        return Popen(argv, bufsize=0, stdout=PIPE, env=env, start_new_session=True, **options)
    except FileNotFoundError:
        raise ProgramMissing(f"{argv[0]} is not installed") from None
    except OSError as failure:
        raise ProgramError(f"{argv[0]} cannot be started: {reason(failure)}") from None


def _pipe_with(data: bytes) -> int:
    """The end to read from. `communicate` stops sending its input when it is called again."""
    from threading import Thread

    reader, writer = os.pipe()

    def send() -> None:
        with suppress(BrokenPipeError), open(writer, "wb") as stream:
            stream.write(data)

    Thread(target=send, daemon=True).start()
    return reader


def _collect(process: "Popen[bytes]", name: str, deadline: Deadline, limit: int) -> Result:
    from subprocess import TimeoutExpired

    turns_left = _TURNS_AFTER_EXIT
    while turns_left:
        if process.poll() is not None:
            turns_left -= 1
        elif not deadline.remaining:
            raise TooSlow(f"{name} did not finish in time")
        try:
            stdout, stderr = process.communicate(timeout=_TURN_SECONDS)
            turns_left = 0
        except TimeoutExpired as so_far:
            stdout, stderr = so_far.stdout or b"", so_far.stderr or b""
        if len(stdout) > limit:
            raise TooMuchOutput(f"{name} printed more than {limit >> 10} KiB")
        if len(stderr or b"") > _STDERR_LIMIT:
            raise ProgramError(f"{name} printed more than {_STDERR_LIMIT >> 20} MiB of errors")
    return Result(process.returncode, stdout, stderr or b"")


def _end(process: "Popen[bytes]") -> None:
    from subprocess import TimeoutExpired

    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(TimeoutExpired):  # A program that is stuck in a driver cannot be killed.
        process.wait(0.2)
    for pipe in filter(None, (process.stdout, process.stderr)):
        pipe.close()
