"""Reaching one context through kubectl, which handles the login as it does for the operator.

Starting kubectl costs about 70 ms of CPU, so one `kubectl proxy`, on a private Unix socket, serves
all the requests of a command. A proxy also passes headers on, which is the only way to list
Secrets without their metadata.
"""

import os
import shutil
import socket
import tempfile
from contextlib import ExitStack, suppress
from typing import NoReturn
from urllib.parse import SplitResult, urlsplit

from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.cluster.api import (
    REQUESTS_AT_ONCE,
    SECONDS,
    ApiClient,
    KubectlFailed,
    is_in_pod,
)
from nodepw_agent.findings import Aim, Problem, kubectl_command
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline

_RKE2_KUBECTL = f"{PROFILES['rke2'].data_dir}/bin/kubectl"
_RKE2_KUBECONFIG = "/etc/rancher/rke2/rke2.yaml"
# sudo often leaves these off PATH.
_K3S_PROGRAMS = ("/usr/local/bin/k3s", "/opt/bin/k3s")
_LOGIN_SECONDS = 600
_PLUGIN_FAILED = "getting credentials"  # kubectl's words.
# Whoever reaches the socket acts with our credentials, so it serves only what we use.
_ONLY = (
    "--accept-paths=/(version|api/v1/(nodes|events|namespaces/[^/]+/(pods|events)"
    "|namespaces/kube-system/secrets)(/[^/]+)?|apis/apps/v1/(namespaces/[^/]+/)?daemonsets"
    "|apis/admissionregistration.k8s.io/v1/[a-z]+webhookconfigurations)$",
    "--reject-methods=^PATCH$",
)
# Starts kubectl beside a watcher. However we end, even by SIGKILL, the pipe in $1 closes. The
# watcher then removes the socket's directory, $2, and kills its process group, which has kubectl.
_WATCHED = """
{ read -r _; command -p rm -rf -- "$2"; kill -s KILL 0; } <"$1" >/dev/null 2>&1 &
shift 2
exec "$@"
"""


class Kubectl(ApiClient):
    """The first request starts a proxy, which runs until the end of the `with` block."""

    def __init__(self, context: str | None = None, kubeconfig: str | None = None) -> None:
        self._program = find_program() or _missing()
        self._env = {"KUBERC": "off", **_default_kubeconfig()}  # A kuberc changes flags' defaults.
        file_flag = [] if kubeconfig is None else [f"--kubeconfig={kubeconfig}"]
        self._pinned = file_flag + ([] if context is None else [f"--context={context}"])
        self.context, server, self._login_plugin = self._read_context()
        aim = Aim(kubeconfig=kubeconfig, context=context)
        # Behind Rancher, the path of the server's URL is what picks the cluster.
        super().__init__(server.netloc.rpartition("@")[2], server.path.rstrip("/"), aim)
        # Pinned, so that `use-context` in another terminal cannot move a repair half way.
        self._pinned = file_flag + ([f"--context={self.context}"] if self.context else [])
        self._proxy = ExitStack()

    def __str__(self) -> str:
        return f"Context {self.context}" if self.context else "This pod's cluster"

    def __enter__(self) -> "Kubectl":
        """Logs in, if the kubeconfig has a plugin for that."""
        if self._login_plugin:
            try:
                self._log_in()
            except BaseException:
                self.close()
                raise
        return self

    def close(self) -> None:
        super().close()
        self._proxy.close()

    def _open_pool(self) -> HTTPConnectionPool:
        with ExitStack() as cleanup:
            directory = tempfile.mkdtemp(prefix="nodepw-", dir=_short_temporary_directory())
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
            address = os.path.join(directory, "socket")
            reader, writer = os.pipe()
            for end in (reader, writer):
                cleanup.callback(os.close, end)
            shell = ["/bin/sh", "-c", _WATCHED, "sh", f"/dev/fd/{reader}", directory]
            proxy = [*self._program, *self._pinned, "proxy", f"--unix-socket={address}", *_ONLY]
            try:
                child = process.Child(
                    [*shell, *proxy],
                    Deadline(SECONDS),
                    env=self._env,
                    pass_fds=[reader],
                    may_prompt=bool(self._login_plugin),
                )
                output = child.output()
                cleanup.callback(output.close)  # Which ends the child.
                is_listening = next(output, b"")  # kubectl prints a line once it listens.
            except process.ProgramError as failure:
                raise KubectlFailed(f"its proxy did not start: {failure}") from None
            if not is_listening:
                raise KubectlFailed(process.Result(child.status, b"", child.stderr).complaint())
            self._proxy = cleanup.pop_all()
        return _unix_socket_pool(address)

    def _log_in(self) -> None:
        """The proxy runs the plugin at its first request, which may have to wait for a person."""
        complaint = self._plugins_complaint()
        if _PLUGIN_FAILED in complaint and os.isatty(0):
            # The proxy is out of Ctrl-C's reach, so its plugin has our stdin but cannot open
            # /dev/tty. A plain kubectl's can, and leaves the login in the plugin's cache.
            argv = [*self._program, "get", "--raw=/version", *self._pinned]
            with suppress(process.TooSlow):
                process.run_on_terminal(argv, _LOGIN_SECONDS, self._env)
                complaint = self._plugins_complaint()
        if complaint:
            raise Problem(
                "kubectl-failed",
                f"kubectl's login plugin {self._login_plugin} gave no credentials: {complaint}.",
                ("Log in, then run this again: ", kubectl_command("get", "nodes")),
            )

    def _plugins_complaint(self) -> str:
        usual, self.timeout = self.timeout, _LOGIN_SECONDS
        deadline = Deadline(_LOGIN_SECONDS)
        try:
            self.request("GET", "/version")
        except KubectlFailed as failure:  # Any other failure will meet the next request too.
            if not deadline.remaining:
                return f"the login was not finished within {_LOGIN_SECONDS} s"
            return "".join(failure.said.partition(_PLUGIN_FAILED)[1:])
        finally:
            self.timeout = usual
        return ""

    def _read_context(self) -> tuple[str, SplitResult, str]:
        """The context's name, its server, and its login plugin if it has one."""
        fields = (".current-context", ".clusters[0].cluster.server", ".users[0].user.exec.command")
        template = "".join(f'{{{field}}}{{"\\n"}}' for field in fields)
        view = ["config", "view", "--minify", f"--output=jsonpath={template}", *self._pinned]
        try:
            result = process.run([*self._program, *view], Deadline(SECONDS), env=self._env)
        except process.ProgramError as failure:
            raise KubectlFailed(str(failure)) from None
        if result.status:
            if is_in_pod() and not self._pinned:
                return "", urlsplit(""), ""  # In a pod, kubectl needs no kubeconfig.
            raise Problem(
                "kubeconfig-unusable",
                f"kubectl has no cluster to talk to: {result.complaint()}.",
                "Give --kubeconfig a file that you may read, and pick one of "
                "`kubectl config get-contexts` with --context. On a server, run this as root.",
            )
        context, server, plugin, *_ = (result.stdout.decode(errors="replace") + "\n\n").split("\n")
        return context, urlsplit(server if "://" in server else f"//{server}"), plugin


def find_program() -> list[str] | None:
    if kubectl := shutil.which("kubectl") or shutil.which(_RKE2_KUBECTL):
        return [kubectl]
    for place in ("k3s", *_K3S_PROGRAMS):
        if k3s := shutil.which(place):
            return [k3s, "kubectl"]
    return None


def _missing() -> NoReturn:
    raise Problem(
        "kubectl-missing",
        f"Found neither kubectl on PATH, nor {_RKE2_KUBECTL}, nor k3s.",
        "Install kubectl, or run this on one of the cluster's servers.",
    )


def _default_kubeconfig() -> dict[str, str]:
    """RKE2's kubectl does not look for RKE2's kubeconfig; `k3s kubectl` finds its own."""
    chosen = os.environ.get("KUBECONFIG") or os.path.exists(os.path.expanduser("~/.kube/config"))
    return (
        {} if chosen or not os.path.exists(_RKE2_KUBECONFIG) else {"KUBECONFIG": _RKE2_KUBECONFIG}
    )


def _unix_socket_pool(address: str) -> HTTPConnectionPool:
    class Connection(HTTPConnection):
        def connect(self) -> None:
            self.sock = socket.socket(socket.AF_UNIX)
            self.sock.connect(address)

    pool = HTTPConnectionPool("localhost", maxsize=REQUESTS_AT_ONCE)
    pool.ConnectionCls = Connection
    return pool


def _short_temporary_directory() -> str:
    """A socket's path may have about 100 bytes."""
    usual = tempfile.gettempdir()
    return usual if len(usual) < 70 else "/tmp"
