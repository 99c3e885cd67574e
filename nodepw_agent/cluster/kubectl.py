"""Finding kubectl, and talking to one context through it."""

import json
import os
import re
import shutil
import threading
import weakref
from contextlib import suppress
from http.client import HTTPConnection
from typing import NoReturn
from urllib.parse import SplitResult, urlsplit

from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.cluster.api import SECONDS, ApiClient, Document, KubectlFailed, is_in_pod
from nodepw_agent.cluster.proxy import KubectlProxy
from nodepw_agent.findings import Problem
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline

_RKE2_KUBECTL = f"{PROFILES['rke2'].data_dir}/bin/kubectl"
_RKE2_KUBECONFIG = "/etc/rancher/rke2/rke2.yaml"
# sudo often leaves these off PATH.
_K3S_PROGRAMS = ("/usr/local/bin/k3s", "/opt/bin/k3s")
_MOST_OUTPUT = 1 << 30
_LOGIN_SECONDS = 600
_PLUGIN_FAILED = "getting credentials"  # kubectl's words.


class Kubectl(ApiClient):
    """The first request starts a proxy, which runs until the end of the `with` block."""

    def __init__(self, context: str | None = None, kubeconfig: str | None = None) -> None:
        self._program = find_program() or _missing()
        self._env = {"KUBERC": "off", **_default_kubeconfig()}  # A kuberc changes flags' defaults.
        file_flag = [] if kubeconfig is None else [f"--kubeconfig={kubeconfig}"]
        self._pinned = asked = file_flag + ([] if context is None else [f"--context={context}"])
        self.context, server, self._login_plugin = self._read_context()
        # Behind Rancher, the path of the server's URL is what picks the cluster.
        super().__init__(server.netloc.rpartition("@")[2], server.path.rstrip("/"), asked)
        # Pinned, so that `use-context` in another terminal cannot move a repair half way.
        self._pinned = file_flag + ([f"--context={self.context}"] if self.context else [])
        self._proxy: KubectlProxy | None = None
        self._starting = threading.Lock()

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
        if self._proxy:
            self._proxy.close()
            self._proxy = None

    def run(self, *arguments: str, body: Document | None = None) -> bytes:
        try:
            result = process.run(
                [*self._program, *arguments, *self._pinned],
                Deadline(SECONDS),
                stdin=json.dumps(body).encode() if body else b"",
                env=self._env,
                limit=_MOST_OUTPUT,
            )
        except process.ProgramError as failure:
            raise KubectlFailed(str(failure)) from None
        if result.status:
            raise _failure(result)
        return result.stdout

    def _connect(self) -> HTTPConnection:
        with self._starting:
            if not self._proxy:
                kubectl = [*self._program, *self._pinned]
                try:
                    proxy = KubectlProxy(kubectl, self._env, SECONDS, bool(self._login_plugin))
                except process.ProgramError as failure:
                    raise KubectlFailed(str(failure)) from None
                self._proxy = proxy
                weakref.finalize(self, proxy.close)  # For a caller with no `with` block.
            return self._proxy.connect(self.timeout)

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
                f"Log in, then run this again: {self.command('kubectl', 'get', 'nodes')}",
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
            super().close()  # Its connection has the long time-out.
        return ""

    def _read_context(self) -> tuple[str, SplitResult, str]:
        """The context's name, its server, and its login plugin if it has one."""
        fields = (".current-context", ".clusters[0].cluster.server", ".users[0].user.exec.command")
        template = "".join(f'{{{field}}}{{"\\n"}}' for field in fields)
        try:
            view = self.run("config", "view", "--minify", f"--output=jsonpath={template}")
        except KubectlFailed as failure:
            if is_in_pod() and not self._pinned:
                return "", urlsplit(""), ""  # In a pod, kubectl needs no kubeconfig.
            raise Problem(
                "kubeconfig-unusable",
                f"kubectl has no cluster to talk to: {failure.said}.",
                "Give --kubeconfig a file that you may read, and pick one of "
                "`kubectl config get-contexts` with --context. On a server, run this as root.",
            ) from None
        context, server, plugin, *_ = (view.decode(errors="replace") + "\n\n").split("\n")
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


def _failure(result: process.Result) -> KubectlFailed:
    from_server = re.search(
        rb"^Error from server(?: \((\w+)\))?: (.{1,500})",
        result.stderr,
        re.MULTILINE,
    )
    if from_server:
        said = from_server[2].decode(errors="replace").rstrip(". ")
        return KubectlFailed(said, (from_server[1] or b"").decode())
    # kubectl logs each retry before it sums up.
    summary = re.sub(rb"(?m)^[IWE]\d{4} .*\n", b"", result.stderr).strip() or result.stderr
    return KubectlFailed(result._replace(stderr=summary).complaint())
