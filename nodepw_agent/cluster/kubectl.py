"""Finding kubectl, and talking to one context through it."""

import json
import os
import re
import shlex
import shutil
import threading
import weakref
from typing import Any
from urllib.parse import SplitResult, urlsplit

from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.cluster.proxy import ApiReply, KubectlProxy
from nodepw_agent.findings import Problem
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline

Document = dict[str, Any]

_RKE2_KUBECTL = f"{PROFILES['rke2'].data_dir}/bin/kubectl"
_RKE2_KUBECONFIG = "/etc/rancher/rke2/rke2.yaml"
# sudo often leaves these off PATH.
_K3S_PROGRAMS = ("/usr/local/bin/k3s", "/opt/bin/k3s")
SECONDS = 120
_MOST_OUTPUT = 1 << 30
_JSON = "application/json"
_COMMAND = re.compile(r"nodepw-agent cluster [a-z]+|kubectl get")


class KubectlFailed(Problem):
    """`reason` is the API server's word for the failure, such as NotFound, or is empty."""

    def __init__(self, said: str, reason: str = "") -> None:
        fix = "Check that `kubectl get nodes` works with the same kubeconfig and context."
        if reason == "Forbidden":
            fix = (
                "Use a context that has the right which the message names. "
                "docs/cluster.md has a role for each command."
            )
        super().__init__("kubectl-failed", f"kubectl failed: {said}.", fix)
        self.said, self.reason = said, reason


class Kubectl:
    """The first request starts a proxy, which runs until the end of the `with` block."""

    def __init__(self, context: str | None = None, kubeconfig: str | None = None) -> None:
        self._program = _find_program()
        self._env = {"KUBERC": "off", **_default_kubeconfig()}  # A kuberc changes flags' defaults.
        file_flag = [] if kubeconfig is None else [f"--kubeconfig={kubeconfig}"]
        self._asked = file_flag + ([] if context is None else [f"--context={context}"])
        self._pinned = self._asked
        self.context, server = self._read_context()
        # Behind Rancher, the path of the server's URL is what picks the cluster.
        self._server, self.server_path = server.netloc.rpartition("@")[2], server.path.rstrip("/")
        # Pinned, so that `use-context` in another terminal cannot move a repair half way.
        self._pinned = file_flag + ([f"--context={self.context}"] if self.context else [])
        self._proxy: KubectlProxy | None = None
        self._starting = threading.Lock()

    def __str__(self) -> str:
        return f"Context {self.context}" if self.context else "This pod's cluster"

    def __enter__(self) -> "Kubectl":
        return self

    def __exit__(self, *_failure: object) -> None:
        if self._proxy:
            self._proxy.close()

    def request(
        self, method: str, path: str, body: Document | None = None, accept: str = _JSON
    ) -> Document:
        """One API request. Like kubectl, it tries again when a busy server asks for that."""
        content = json.dumps(body).encode() if body else None
        deadline = Deadline(SECONDS)
        try:
            while True:
                reply = self._started_proxy().send(method, self.server_path + path, content, accept)
                is_busy = reply.status == 429 or (reply.status >= 500 and reply.retry_after)
                if not (is_busy and deadline.pause(_pause_asked_by(reply))):
                    return self._document(reply)
        except process.ProgramError as failure:
            raise KubectlFailed(str(failure)) from None

    def find(self, path: str) -> Document | None:
        """The object at this API path, or None if there is none."""
        try:
            return self.request("GET", path)
        except KubectlFailed as failure:
            if failure.reason != "NotFound":
                raise
            return None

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

    def get(self, *arguments: str, body: Document | None = None) -> list[Document]:
        output = self.run("get", *arguments, "--output=json", body=body)
        try:
            found = json.loads(output) if output.strip() else {"items": []}
            return list(found.get("items", [found]))
        except (ValueError, AttributeError, TypeError):
            raise KubectlFailed("it printed something other than Kubernetes objects") from None

    def command(self, *words: str) -> str:
        """A command line for the same cluster, to offer as a fix."""
        return shlex.join([*words, *self._asked])

    def aimed(self, advice: str) -> str:
        """Shared advice, with its commands pointed at the same cluster."""
        flags = "".join(f" {shlex.quote(flag)}" for flag in self._asked)
        return _COMMAND.sub(lambda command: command[0] + flags, advice)

    def _started_proxy(self) -> KubectlProxy:
        with self._starting:
            if not self._proxy:
                self._proxy = KubectlProxy([*self._program, *self._pinned], self._env, SECONDS)
                weakref.finalize(self, self._proxy.close)  # For a caller with no `with` block.
            return self._proxy

    def _document(self, reply: ApiReply) -> Document:
        try:
            document = json.loads(reply.body)
        except ValueError:
            document = None
        if isinstance(document, dict) and "kind" in document:
            if reply.status < 300:
                return document
            said = str(document.get("message") or f"HTTP {reply.status}")
            raise KubectlFailed(one_line(said), str(document.get("reason", "")))
        # The proxy's own complaint, or a page from something in front of the API server.
        said = one_line(reply.body[:300].decode(errors="replace")) or f"HTTP {reply.status}"
        raise KubectlFailed(f"The connection to the server {self._server} failed: {said}")

    def _read_context(self) -> tuple[str, SplitResult]:
        fields = r'{.current-context}{"\n"}{.clusters[0].cluster.server}'
        try:
            view = self.run("config", "view", "--minify", f"--output=jsonpath={fields}")
        except KubectlFailed as failure:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not self._asked:
                return "", urlsplit("")  # In a pod, kubectl needs no kubeconfig.
            raise Problem(
                "kubeconfig-unusable",
                f"kubectl has no cluster to talk to: {failure.said}.",
                "Give --kubeconfig a file that you may read, and pick one of "
                "`kubectl config get-contexts` with --context. On a server, run this as root.",
            ) from None
        context, _, server = view.decode(errors="replace").partition("\n")
        return context, urlsplit(server if "://" in server else f"//{server}")


def one_line(text: str) -> str:
    """Text from the cluster, cut down so that it can end one of our sentences."""
    return " ".join(text.split())[:500].rstrip(". ")


def _pause_asked_by(reply: ApiReply) -> int:
    return max(1, int(reply.retry_after)) if re.fullmatch(r"\d\d?", reply.retry_after) else 1


def _find_program() -> list[str]:
    if kubectl := shutil.which("kubectl") or shutil.which(_RKE2_KUBECTL):
        return [kubectl]
    for place in ("k3s", *_K3S_PROGRAMS):
        if k3s := shutil.which(place):
            return [k3s, "kubectl"]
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
