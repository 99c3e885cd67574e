"""How the cluster is reached, and what crosses the wire."""

import base64
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nodepw_agent.cli import app
from nodepw_agent.cluster import kubectl
from nodepw_agent.cluster.model import read_nodes
from tests.cluster.gateway import PREFIX, gateway
from tests.cluster.samples import NEW, OLD, ON_KUBERNETES, fleet_key_file, join
from tests.support.parts import free_port, wait_until

pytestmark = ON_KUBERNETES


def script(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#!{shutil.which('sh')}\n{text}\n")
    Path(path).chmod(0o755)
    return str(Path(path).parent.absolute())


def test_unrelated_secrets_data_is_never_downloaded(cluster):
    cluster.add_node("worker")
    cluster.add_password("worker", OLD)
    copy = base64.b64encode(b"marked-unrelated-data").decode()
    applied = {"kubectl.kubernetes.io/last-applied-configuration": copy}
    cluster.add_secret("database", {"password": "marked-unrelated-data"}, annotations=applied)
    with gateway(cluster) as (env, replies):
        assert cluster.run("audit", env=env).status == 0
        assert cluster.run("repair", "worker", "--hash", NEW, "--yes", env=env).status == 0
    traffic = b"".join(replies)
    assert base64.b64encode(OLD.encode()) in traffic and b"database" in traffic
    assert base64.b64encode(b"marked-unrelated-data") not in traffic
    assert cluster.hash_of("worker") == NEW


def test_repairing_a_few_nodes_reads_nothing_of_the_others(cluster):
    for name in ("worker", "bystander"):
        join(cluster, name)
    with gateway(cluster) as (env, replies):
        for options in (["--hash", NEW], ["--fleet-key", fleet_key_file()], []):
            assert cluster.run("repair", "worker", "--yes", *options, env=env).status == 0
    assert b"bystander" not in b"".join(replies)
    assert cluster.hash_of("worker") is None


def test_one_kubectl_serves_all_the_nodes_and_ends_with_the_command(cluster, tmp_path):
    for name in "abc":
        join(cluster, name)
    path = script("bin/kubectl", f'echo "$$" >> starts; exec {cluster.programs}/kubectl "$@"')
    Path("tmp").mkdir()
    env = {"PATH": path, "TMPDIR": str(tmp_path / "tmp")}
    assert "Changed 3 of 3" in cluster.run("repair", *"abc", "--yes", env=env).stdout
    _read_the_context, proxy = Path("starts").read_text().split()
    assert not Path("/proc", proxy).exists()
    assert list(Path("tmp").iterdir()) == []


def test_the_proxy_and_its_socket_go_even_when_the_command_is_killed(cluster, tmp_path):
    Path("tmp").mkdir()
    path = script("bin/kubectl", f'echo "$$" >> starts; exec {cluster.programs}/kubectl "$@"')
    opens_and_dies = (
        "import os; from nodepw_agent.cluster.kubectl import Kubectl; k = Kubectl(); "
        "k.request('GET', '/api/v1/nodes'); os.kill(os.getpid(), 9)"
    )
    env = {**cluster.environment(), "PATH": path, "TMPDIR": str(tmp_path / "tmp")}
    assert subprocess.run([sys.executable, "-c", opens_and_dies], env=env).returncode == -9
    proxy = Path("/proc", Path("starts").read_text().split()[-1])
    # A process that has ended has no program, even if nobody has collected its status.
    wait_until(lambda: not (proxy / "exe").exists())
    assert list(Path("tmp").iterdir()) == []


def test_says_why_the_proxy_did_not_start(cluster):
    fails = '[ "$2" = proxy ] && { echo "error: no room" >&2; exit 1; }'
    path = script("bin/kubectl", f'{fails}; exec {cluster.programs}/kubectl "$@"')
    result = cluster.run("status", "--json", env={"PATH": path})
    assert "no room" in result.finding("kubectl-failed")["message"]


def test_waits_when_the_server_is_busy(cluster):
    join(cluster, "worker")
    busy = [1]
    with gateway(cluster, busy) as (env, _):
        assert cluster.run("repair", "worker", "--yes", env=env).status == 0
    assert (busy, cluster.hash_of("worker")) == ([], None)


def test_a_gateways_404_is_not_taken_for_a_missing_object(cluster):
    with gateway(cluster) as (env, _):
        wrong = Path(env["KUBECONFIG"]).read_text().replace(PREFIX, "/k8s/clusters/gone")
        Path("wrong").write_text(wrong)
        result = cluster.run("repair", "worker", "--kubeconfig", "wrong", "--json")
    assert "HTTP 404" in result.finding("kubectl-failed")["message"]


def test_an_empty_kubeconfig_option_does_not_mean_the_default_cluster(cluster):
    join(cluster, "worker")
    result = cluster.run("repair", "worker", "--kubeconfig", "", "--yes", "--json")
    assert (result.status, cluster.hash_of("worker")) == (2, OLD)
    assert "--kubeconfig is empty" in result.finding("usage")["message"]


def test_works_without_the_system_calls_that_macos_lacks(cluster, monkeypatch, capsys):
    for name in ("waitid", "pidfd_open", "sched_getaffinity", "fdatasync", "pipe2"):
        monkeypatch.delattr(os, name, raising=False)
    for name, value in cluster.environment().items():
        monkeypatch.setenv(name, value)
    join(cluster, "worker")
    assert app.run(["cluster", "audit", "worker"]) == 1
    assert app.run(["cluster", "repair", "worker", "--yes"]) == 0
    assert "Changed 1 of 1" in capsys.readouterr().out


def test_falls_back_to_k3s_kubectl(cluster):
    path = script("bin/k3s", f'program=$1; shift; exec {cluster.programs}/"$program" "$@"')
    cluster.add_password("worker", OLD)
    assert cluster.run("audit", "--json", env={"PATH": path}).codes == ["orphan-secret"]


def test_uses_rke2s_own_kubectl_and_kubeconfig_on_a_server(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(kubectl, "_RKE2_KUBECTL", str(cluster.programs / "kubectl"))
    monkeypatch.setattr(kubectl, "_RKE2_KUBECONFIG", cluster.kubeconfig())
    monkeypatch.delenv("KUBECONFIG", raising=False)
    for name in ("PATH", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    cluster.add_node("worker")
    with kubectl.Kubectl() as client:
        assert list(read_nodes(client)) == ["worker"]


@pytest.mark.parametrize(
    ("options", "env", "code", "cause"),
    [
        ([], {"PATH": "/nowhere"}, "kubectl-missing", "neither kubectl on PATH"),
        ([], {"KUBECONFIG": "absent"}, "kubeconfig-unusable", "current-context must exist"),
        (["--kubeconfig", "absent"], {}, "kubeconfig-unusable", "absent: no such file"),
        (["--context", "-x; y"], {}, "kubeconfig-unusable", "cannot locate context -x; y"),
    ],
)
def test_says_why_there_is_no_cluster(cluster, options, env, code, cause):
    result = cluster.run("audit", "--json", *options, env=env)
    assert result.status == 1
    assert cause in result.finding(code)["message"]


def test_says_that_the_server_is_down(cluster):
    env = {"KUBECONFIG": cluster.kubeconfig("down", f"https://127.0.0.1:{free_port()}")}
    message = cluster.run("audit", "--json", env=env).finding("kubectl-failed")["message"]
    assert message.startswith("kubectl failed: The connection to the server 127.0.0.1")
    assert "connection refused" in message
