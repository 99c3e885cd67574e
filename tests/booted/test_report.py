"""The report's timer and its sandboxed service, under real systemd and a real API server."""

import json

import pytest

from nodepw_agent.server.report_format import report_on
from tests.booted.test_healing import machine
from tests.server.test_report import KUBECONFIG, give_login, read
from tests.support.kubernetes import running_kubernetes
from tests.support.node import Node
from tests.support.parts import background
from tests.support.supervisor import Supervisor

pytestmark = pytest.mark.slow
UNITS = "/etc/systemd/system"
_SCENARIO = f"""
REPORT=nodepw-agent-report.service
await joined
agent=$(systemctl show -P MainPID rke2-agent)
nodepw-agent install --report >&2
await logged 'report written'
await logged 'nothing new to write'
systemctl stop nodepw-agent-report.timer $REPORT
rm /run/nodepw-agent-verdict/verdict.json
systemctl start $REPORT
test -s /run/nodepw-agent-verdict/verdict.json
nodepw-agent status --json || true

rm -rf /var/lib/nodepw-agent-bundle /usr/local/lib/nodepw-agent-bundle /run/nodepw-agent-bundle
mv {KUBECONFIG} /run/kubeconfig
systemctl start $REPORT
: >{KUBECONFIG}
if systemctl start $REPORT; then exit 1; fi
joined
test $(systemctl show -P MainPID rke2-agent) = $agent

# This kubeconfig works without the agent, as with K3s's disable-apiserver-lb.
mv /run/kubeconfig {KUBECONFIG}
systemctl stop rke2-agent
before=$(stat -c %y /run/nodepw-agent-verdict/verdict.json)
nodepw-agent report --check 2>&1 | grep -q agent-stopped
test "$(stat -c %y /run/nodepw-agent-verdict/verdict.json)" = "$before"
"""
_SOON = "[Timer]\nOnActiveSec=1\nOnUnitInactiveSec=1\nRandomizedDelaySec=0\n"
_OFTEN_AND_READ_ONLY = (
    "[Unit]\nStartLimitIntervalSec=0\n[Service]\nExecStartPre=/bin/sh -c "
    "'test -r /etc/rancher/node/password && ! test -w /etc/rancher/node/password'\n"
)


def test_the_timer_reports_what_status_says_and_a_failure_stops_nothing(tmp_path):
    (tmp_path / "kubernetes").mkdir()
    relay = tmp_path / "api"
    with (
        running_kubernetes(tmp_path / "kubernetes") as cluster,
        background("socat", f"UNIX-LISTEN:{relay},fork", f"TCP:127.0.0.1:{cluster.port}"),
        Supervisor(tmp_path).serving(tmp_path / "socket") as server,
    ):
        cluster.add_node("node-1", ready=True)
        guest = machine(server, tmp_path, "node")
        guest.image.ok("uninstall")  # The scenario installs it on the running node, as a pod does.
        guest.image.remove("/run")
        guest.servers.append(f"socat TCP-LISTEN:6443,bind=127.0.0.1,fork UNIX-CONNECT:{relay}")
        give_login(Node(guest.top), cluster, url="https://127.0.0.1:6443")  # Into its /var.
        guest.image.write(f"{UNITS}/nodepw-agent-report.timer.d/soon.conf", _SOON, 0o644)
        guest.image.write(
            f"{UNITS}/nodepw-agent-report.service.d/test.conf", _OFTEN_AND_READ_ONLY, 0o644
        )
        boot = guest.boot(_SCENARIO)
        sent = report_on(read(cluster))
    status = json.loads(boot.stdout)
    # The sandbox has mounts of its own, which must not change what the node seems to survive.
    assert set(sent.findings) == {finding["code"] for finding in status["findings"]}
    assert (sent.hooked, sent.accepted) == (True, True)
    # The guest's /etc is in RAM, so the next boot has no hook.
    assert "wiring-not-durable" in sent.findings and sent.survives_reboot is False
    assert boot.journal.count("report written") == 1
    assert "has not joined" in boot.journal and "cannot be used" in boot.journal
