"""How the cluster is reached, and what crosses the wire."""

import base64
import shutil
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import requests

from nodepw_agent.cluster import kubectl
from tests.cluster.samples import NEW, OLD, ON_KUBERNETES
from tests.support.kubernetes import reply
from tests.support.parts import free_port

pytestmark = ON_KUBERNETES
PREFIX = "/k8s/clusters/c-1"


@contextmanager
def gateway(cluster):
    """Serves the cluster under a path, as Rancher does. Gives its environment and its replies."""
    replies = []

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            body = b""
            if self.headers["Transfer-Encoding"] == "chunked":
                while size := int(self.rfile.readline(), 16):
                    body += self.rfile.read(size + 2)[:-2]
                self.rfile.readline()
            body += self.rfile.read(int(self.headers["Content-Length"] or 0))
            if not self.path.startswith(PREFIX):
                return reply(self, 404, b"", "text/plain")
            kept = ("Accept", "Authorization", "Content-Type")
            with requests.Session() as session:
                session.trust_env = False
                answer = session.request(
                    self.command,
                    cluster.url + self.path.removeprefix(PREFIX),
                    data=body,
                    headers={name: self.headers[name] for name in kept},
                    verify=str(cluster.certificate),
                )
            replies.append(answer.content)
            return reply(self, answer.status_code, answer.content, answer.headers["Content-Type"])

        do_GET = do_POST = do_DELETE = forward

    with cluster.serving(Forward) as port:
        url = f"https://127.0.0.1:{port}{PREFIX}"
        yield {"KUBECONFIG": cluster.kubeconfig("gateway", url)}, replies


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


def test_deletes_through_a_kubectl_whose_raw_mode_drops_the_servers_path(cluster):
    cluster.add_password("worker", OLD)
    real = cluster.programs / "kubectl"
    with gateway(cluster) as (env, _):
        origin = Path(env["KUBECONFIG"]).read_text().replace(PREFIX, "")
        Path("origin").write_text(origin)
        path = script("bin/kubectl", f'[ "$1" != delete ] || KUBECONFIG=origin\nexec {real} "$@"')
        assert cluster.run("repair", "worker", "--yes", env={**env, "PATH": path}).status == 0
    assert cluster.hash_of("worker") is None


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
    assert [node["metadata"]["name"] for node in kubectl.Kubectl().get("nodes")] == ["worker"]


@pytest.mark.parametrize(
    ("options", "env", "code", "cause"),
    [
        ([], {"PATH": "/nowhere"}, "kubectl-missing", "neither kubectl on PATH"),
        ([], {"KUBECONFIG": "absent"}, "kubeconfig-unusable", "current-context must exist"),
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
