"""Finding the real parts that `make parts` installs, and running servers for a test."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

PARTS = Path(os.environ.get("NODEPW_TEST_PARTS", "/var/cache/nodepw-agent-parts"))
REPOSITORY = Path(__file__).parents[2]

quick_test = None  # The running test's name, unless it is marked slow.


def only_if_slow(what):
    """Fails on every machine, also one that has the part, so that `make test` never needs it."""
    if quick_test:
        pytest.fail(f"{quick_test} needs {what}. Mark it with @pytest.mark.slow.", pytrace=False)


def missing(what):
    only_if_slow(what)
    message = f"needs {what}; as root on a Debian that can be thrown away, run: make test-real"
    if os.environ.get("CI") == "true":
        pytest.fail(message)
    pytest.skip(message)


def need_programs(*names):
    only_if_slow(", ".join(names))
    for name in names:
        if not shutil.which(name):
            missing(name)


def need_root():
    only_if_slow("root")
    if os.geteuid() != 0:
        missing("root")


def part(name):
    only_if_slow(f"the real part {name}")
    if not (PARTS / name).exists():
        missing(PARTS / name)
    return PARTS / name


def sh(*argv, **options):
    """Run a helper program that must succeed, and return its stdout."""
    options.setdefault("timeout", 300)
    done = subprocess.run([str(word) for word in argv], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{argv}: {done.stdout}{done.stderr}"
    return done.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, seconds=30):
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"still waiting after {seconds} s"
        time.sleep(0.02 if waited < 1 else 0.1)  # Asking takes the processor from what is awaited.
    return result


class _Unreaped(subprocess.Popen):
    """Stays a zombie when it ends, so that its id cannot pass to another process or group."""

    def poll(self):
        if self.returncode is None:
            end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if end:
                self.returncode = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode


@contextmanager
def background(*argv, **options):
    """A process that ends, with all that it started, when the block does.

    Its id is good until then, even if it ends sooner.
    """
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    process = _Unreaped([str(word) for word in argv], start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.waitpid(process.pid, 0)
