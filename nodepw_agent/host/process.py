"""The one child-process runner. Secrets go in by pipe; nothing outlives the deadline."""

import os
import signal
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.files import reason
from nodepw_agent.host.text import printable

_STDERR_KEPT = 1 << 16
_EXIT_POLL = 0.05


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
    stdout = bytearray()
    child = Child(argv, deadline, stdin=stdin, env=env, pass_fds=pass_fds)
    for chunk in child.output():
        stdout += chunk
        if len(stdout) > limit:
            child.end()
            raise TooMuchOutput(f"{argv[0]} printed more than {limit >> 10} KiB")
    return Result(child.status, bytes(stdout), child.stderr)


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
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        may_prompt: bool = False,
    ) -> None:
        import subprocess  # A boot that starts no process should not pay for it.

        self.status = -signal.SIGKILL
        self.stderr = b""
        self._name, self._deadline, self._unsent = argv[0], deadline, stdin
        try:
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=None if may_prompt else subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if may_prompt else subprocess.PIPE,
                env={**os.environ, **(env or {})},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise ProgramMissing(f"{argv[0]} is not installed") from None
        except OSError as failure:
            raise ProgramError(f"{argv[0]} cannot be started: {reason(failure)}") from None

    def output(self) -> Generator[bytes, None, None]:
        try:
            yield from self._exchange()
        finally:
            self.end()

    def end(self) -> None:
        """Kill the program and all that it started."""
        import subprocess

        process = self._process
        if process.returncode is None:
            # The child is not reaped yet, so its id cannot have passed to another group.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self.status = process.wait(0.2)
        for pipe in (process.stdin, process.stdout, process.stderr):
            if pipe:
                pipe.close()

    def _exchange(self) -> Iterator[bytes]:
        import select

        stdin, stdout, stderr = self._process.stdin, self._process.stdout, self._process.stderr
        writing = [stdin] if stdin else []
        for pipe in writing:
            os.set_blocking(pipe.fileno(), False)
        reading = [pipe for pipe in (stdout, stderr) if pipe]
        while True:
            if writing and not self._unsent:
                writing.pop().close()
            exited = self._has_exited()
            if not exited and not self._deadline.remaining:
                raise TooSlow(f"{self._name} did not finish in time")
            wait = 0 if exited else _EXIT_POLL if reading else 0.0005
            readable, writable, _ = select.select(
                reading, writing, [], min(wait, self._deadline.remaining)
            )
            # A grandchild may hold the pipes open, so their end is not waited for.
            if exited and not (readable and self._deadline.remaining):
                return
            for pipe in writable:
                self._send(pipe.fileno())
            for pipe in readable:
                if not (chunk := os.read(pipe.fileno(), 1 << 20)):
                    reading.remove(pipe)
                elif pipe is stdout:
                    yield chunk
                else:
                    self.stderr = (self.stderr + chunk)[-_STDERR_KEPT:]

    def _send(self, pipe: int) -> None:
        try:
            self._unsent = self._unsent[os.write(pipe, self._unsent) :]
        except BrokenPipeError:
            self._unsent = b""

    def _has_exited(self) -> bool:
        if not hasattr(os, "waitid"):  # macOS, where only the laptop commands run.
            if (status := self._process.poll()) is not None:
                self.status = status
            return status is not None
        return bool(os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
