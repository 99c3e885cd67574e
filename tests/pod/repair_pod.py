"""The chart's autoRepair with no kubelet: its arguments and account, and this checkout's code."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import yaml

from nodepw_agent.cluster.api import ACCOUNT_DIRECTORY
from tests.pod.artifacts import CHART, helm
from tests.support.namespace import mount_namespace
from tests.support.node import PROGRAM
from tests.support.parts import background, wait_until

ACCOUNT = "nodepw-agent-repair"


def repair_template(**settings):
    values = json.dumps({"autoRepair": {"enabled": True, **settings}})
    return yaml.safe_load(_deployment(values))["spec"]["template"]


@cache
def _deployment(values):
    options = ("--kube-version=1.30", "--show-only=templates/repair-deployment.yaml", "--values=-")
    return helm("template", "nodepw-agent", CHART, *options, input=values)


def new_token(cluster, namespace):
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{ACCOUNT}/token"
    return cluster.call("POST", path, {"spec": {}})["status"]["token"]


class RepairPod:
    def __init__(self, process, secrets, probe):
        self.process, self.lines, self._secrets, self._probe = process, [], secrets, probe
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

    def is_ready(self):
        return subprocess.run(list(map(str, self._probe))).returncode == 0

    def renew(self, token):
        (self._secrets / "new").write_text(token)
        (self._secrets / "new").replace(self._secrets / "token")


@contextmanager
def repair_pod(cluster, namespace, port=None, until="Watching", **settings):
    """Yields once it has said `until`. `port` is that of something before the API server."""
    (container,) = repair_template(**settings)["spec"]["containers"]
    with mount_namespace() as mounts:
        mounts.tmpfs("/run")
        secrets = Path(f"/proc/{mounts.prefix[2]}/root", ACCOUNT_DIRECTORY.removeprefix("/var/"))
        secrets.mkdir(parents=True)
        for mount in container["volumeMounts"]:
            Path(f"/proc/{mounts.prefix[2]}/root{mount['mountPath']}").mkdir()
        probe = (
            *mounts.prefix,
            sys.executable,
            *container["readinessProbe"]["exec"]["command"][1:],
        )
        (secrets / "ca.crt").write_bytes(cluster.certificate.read_bytes())
        (secrets / "token").write_text(new_token(cluster, namespace))
        server = (
            "KUBERNETES_SERVICE_HOST=127.0.0.1",
            f"KUBERNETES_SERVICE_PORT={port or cluster.port}",
        )
        argv = (*mounts.prefix, "env", "-i", "PATH=/none", *server, PROGRAM, *container["args"])
        with background(*argv, stderr=subprocess.PIPE, text=True) as process:
            pod = RepairPod(process, secrets, probe)
            if until:
                pod.wait_for(until)
            yield pod
