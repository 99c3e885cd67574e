"""The chart's autoRepair with no kubelet: its arguments and account, and this checkout's code."""

import json
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import yaml

from nodepw_agent.cluster.service_account import DIRECTORY
from tests.fleet.artifacts import CHART, helm
from tests.support.namespace import mount_namespace
from tests.support.node import PROGRAM
from tests.support.parts import background, wait_until

POLICIES = "--api-versions=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy"
ACCOUNT = "nodepw-agent-repair"


def repair_template(**settings):
    values = json.dumps({"autoRepair": {"enabled": True, **settings}})
    only = "--show-only=templates/repair-deployment.yaml"
    text = helm("template", "nodepw-agent", CHART, POLICIES, only, "--values=-", input=values)
    return yaml.safe_load(text)["spec"]["template"]


def new_token(cluster, namespace):
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{ACCOUNT}/token"
    return cluster.call("POST", path, {"spec": {}})["status"]["token"]


class RepairPod:
    def __init__(self, process, secrets):
        self.process, self.lines, self._secrets = process, [], secrets
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self.process.stderr:
            self.lines.append(line)

    def said(self, text):
        return [line for line in self.lines if text in line]

    def wait_for(self, text, times=1, seconds=60):
        def has_come():
            assert self.process.poll() is None
            return len(self.said(text)) >= times

        try:
            wait_until(has_come, seconds)
        except AssertionError:
            raise AssertionError(f"no {text!r} in:\n{''.join(self.lines)}") from None

    def renew(self, token):
        (self._secrets / "new").write_text(token)
        (self._secrets / "new").replace(self._secrets / "token")


@contextmanager
def repair_pod(cluster, namespace, port=None, **settings):
    """Yields once it has listed the Nodes. `port` is that of something before the API server."""
    (container,) = repair_template(**settings)["spec"]["containers"]
    with mount_namespace() as mounts:
        mounts.tmpfs("/run")
        secrets = Path(f"/proc/{mounts.prefix[2]}/root", DIRECTORY.removeprefix("/var/"))
        secrets.mkdir(parents=True)
        (secrets / "ca.crt").write_bytes(cluster.certificate.read_bytes())
        (secrets / "token").write_text(new_token(cluster, namespace))
        server = (
            "KUBERNETES_SERVICE_HOST=127.0.0.1",
            f"KUBERNETES_SERVICE_PORT={port or cluster.port}",
        )
        argv = (*mounts.prefix, "env", "-i", "PATH=/none", *server, PROGRAM, *container["args"])
        with background(*argv, stderr=subprocess.PIPE, text=True) as process:
            pod = RepairPod(process, secrets)
            pod.wait_for("Watching")
            yield pod
