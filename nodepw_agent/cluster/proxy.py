"""One `kubectl proxy`, on a private Unix socket.

kubectl handles the credentials, as it does for the operator. Starting it costs about 70 ms of
CPU, so one process serves all the requests of a command. A proxy also passes headers on, which
is the only way to list Secrets without their metadata.
"""

import http.client
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline

# Whoever reaches the socket acts with our credentials, so it serves only what we use.
_ONLY = (
    "--accept-paths=/(version|api/v1/(nodes|events|namespaces/[^/]+/(pods|events)"
    "|namespaces/kube-system/secrets)(/[^/]+)?|apis/apps/v1/(namespaces/[^/]+/)?daemonsets"
    "|apis/admissionregistration.k8s.io/v1/[a-z]+webhookconfigurations)$",
    "--reject-methods=^(PUT|PATCH)$",
)
# Starts kubectl beside a watcher. However we end, even by SIGKILL, the pipe in $1 closes. The
# watcher then removes the socket's directory, $2, and kills its process group, which has kubectl.
_WATCHED = """
{ read -r _; command -p rm -rf -- "$2"; kill -s KILL 0; } <"$1" >/dev/null 2>&1 &
shift 2
exec "$@"
"""


class KubectlProxy:
    """Starting it raises `process.ProgramError`."""

    def __init__(
        self, kubectl: Sequence[str], env: Mapping[str, str], seconds: float, may_prompt: bool
    ) -> None:
        with ExitStack() as cleanup:
            directory = tempfile.mkdtemp(prefix="nodepw-", dir=_short_temporary_directory())
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
            self._address = os.path.join(directory, "socket")
            argv = [*kubectl, "proxy", f"--unix-socket={self._address}", *_ONLY]
            reader, writer = os.pipe()
            for end in (reader, writer):
                cleanup.callback(os.close, end)
            argv = ["/bin/sh", "-c", _WATCHED, "sh", f"/dev/fd/{reader}", directory, *argv]
            child = process.Child(
                argv, Deadline(seconds), env=env, pass_fds=[reader], may_prompt=may_prompt
            )
            cleanup.callback(child.end)
            self._output = child.output()  # Dropping the generator would end the child.
            try:
                is_listening = next(self._output, b"")  # kubectl prints a line once it listens.
            except process.ProgramError:
                raise process.ProgramError("its proxy did not start in time") from None
            if not is_listening:
                raise process.ProgramError(
                    process.Result(child.status, b"", child.stderr).complaint()
                )
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def connect(self, seconds: float) -> http.client.HTTPConnection:
        return _UnixConnection(self._address, seconds)


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, address: str, seconds: float) -> None:
        super().__init__("localhost", timeout=seconds)
        self._address = address

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._address)


def _short_temporary_directory() -> str:
    """A socket's path may have about 100 bytes."""
    usual = tempfile.gettempdir()
    return usual if len(usual) < 70 else "/tmp"
