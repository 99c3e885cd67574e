"""Finding kubectl, and running it against one context."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from nodepw_agent.agent.profiles import PROFILES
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


class KubectlFailed(Problem):
    """`reason` is the API server's word for it, such as NotFound; empty if it gave none."""

    def __init__(self, said: str, reason: str = "") -> None:
        fix = "Check KUBECONFIG and --context, and that `kubectl get nodes` works. Then try again."
        if reason == "Forbidden":
            fix = "Use a context that may list Nodes and manage the Secrets in kube-system."
        super().__init__("kubectl-failed", f"kubectl failed: {said}.", fix)
        self.said, self.reason = said, reason


class Kubectl:
    def __init__(self, context: str | None = None) -> None:
        self._program = _find_program()
        self._env = {"KUBERC": "off", **_default_kubeconfig()}  # A kuberc changes flags' defaults.
        self._asked = [] if context is None else [f"--context={context}"]
        self._pinned = self._asked
        self.context, self.server_path = self._read_context()
        # Pinned, so that `use-context` in another terminal cannot move a repair half way.
        self._pinned = [f"--context={self.context}"] if self.context else []

    def __str__(self) -> str:
        return f"Context {self.context}" if self.context else "This pod's cluster"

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

    @contextmanager
    def proxy(self, address: str, path: str) -> Iterator[None]:
        """Serve GETs of one API path on a Unix socket."""
        only = (f"--accept-paths={re.escape(path)}$", "--reject-methods=^(POST|PUT|PATCH|DELETE)$")
        argv = [*self._program, "proxy", f"--unix-socket={address}", *only, *self._pinned]
        try:
            child = process.Child(argv, Deadline(SECONDS), env=self._env)
            with closing(child.output()) as output:
                if not next(output, b""):  # It prints a line once it listens.
                    raise _failure(process.Result(child.status, b"", child.stderr))
                yield
        except process.ProgramError as failure:
            raise KubectlFailed(str(failure)) from None

    def command(self, *words: str) -> str:
        """A command line for the same cluster, to offer as a fix."""
        return shlex.join([*words, *self._asked])

    def _read_context(self) -> tuple[str, str]:
        fields = r'{.current-context}{"\n"}{.clusters[0].cluster.server}'
        try:
            view = self.run("config", "view", "--minify", f"--output=jsonpath={fields}")
        except KubectlFailed as failure:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not self._asked:
                return "", ""  # In a pod, kubectl needs no kubeconfig.
            raise Problem(
                "kubeconfig-unusable",
                f"kubectl has no cluster to talk to: {failure.said}.",
                "Set KUBECONFIG to a file that you may read, and pick one of "
                "`kubectl config get-contexts` with --context. On a server, run this as root.",
            ) from None
        context, _, server = view.decode(errors="replace").partition("\n")
        return context, urlsplit(server).path.rstrip("/") if "://" in server else ""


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
        rb'^Error from server(?: \((\w+)\))?: (?:error when creating "STDIN": )?(.{1,500})',
        result.stderr,
        re.MULTILINE,
    )
    if from_server:
        said = from_server[2].decode(errors="replace").rstrip(". ")
        return KubectlFailed(said, (from_server[1] or b"").decode())
    # kubectl logs each retry before it sums up.
    summary = re.sub(rb"(?m)^[IWE]\d{4} .*\n", b"", result.stderr).strip() or result.stderr
    return KubectlFailed(result._replace(stderr=summary).complaint())
