"""Reaching the API server from a pod that has no kubectl."""

import os
from http.client import HTTPConnection, HTTPSConnection

from nodepw_agent import __version__
from nodepw_agent.cluster.api import ApiClient, KubectlFailed
from nodepw_agent.findings import Problem
from nodepw_agent.host import files
from nodepw_agent.supervisor.trust import tls_context

DIRECTORY = "/var/run/secrets/kubernetes.io/serviceaccount"


class ServiceAccount(ApiClient):
    """The kubelet renews the token and the CA in place, so each is read whenever it is used."""

    def __init__(self) -> None:
        self._host = os.environ["KUBERNETES_SERVICE_HOST"]
        port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
        if not (port.isdecimal() and os.path.exists(f"{DIRECTORY}/token")):
            raise Problem(
                "kubeconfig-unusable",
                f"There is no kubectl, and this pod has no token in {DIRECTORY}, or no number "
                "in KUBERNETES_SERVICE_PORT.",
                "Give the pod a service account, with automountServiceAccountToken: true.",
            )
        self._port = int(port)
        super().__init__(f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}")

    def __str__(self) -> str:
        return "This pod's cluster"

    def _connect(self) -> HTTPConnection:
        try:
            context = tls_context(_read("ca.crt"))
        except (OSError, ValueError):
            raise KubectlFailed(f"{DIRECTORY}/ca.crt holds no certificate") from None
        return HTTPSConnection(self._host, self._port, timeout=self.timeout, context=context)

    def _credentials(self) -> dict[str, str]:
        token = "".join(_read("token").decode("ascii", "ignore").split())
        return {"Authorization": f"Bearer {token}", "User-Agent": f"nodepw-agent/{__version__}"}


def _read(name: str) -> bytes:
    try:
        with open(f"{DIRECTORY}/{name}", "rb") as stream:
            return stream.read()
    except OSError as failure:
        raise KubectlFailed(f"{DIRECTORY}/{name} cannot be read: {files.reason(failure)}") from None
