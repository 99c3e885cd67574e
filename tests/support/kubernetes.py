"""A real kube-apiserver and etcd on loopback. No controller runs, and no RKE2 or K3s server.

It authorizes as RKE2 does: Node and RBAC, with the NodeRestriction admission plugin.
"""

import base64
import ipaddress
import json
import os
import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from ssl import PROTOCOL_TLS_SERVER, SSLContext

import requests

from tests.support import pki
from tests.support.node import PROGRAM, run
from tests.support.parts import background, free_port, need_programs, part, sh, wait_until

SECRETS = "/api/v1/namespaces/kube-system/secrets"
NODES = "/api/v1/nodes"
EVENTS = "/api/v1/namespaces/default/events"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Kubernetes:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.programs = part("kubernetes/bin")
        self.certificate, self.key = self.directory / "tls.crt", self.directory / "tls.key"
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "reader")}
        self.client_ca = pki.issue("client-ca", ca=True)
        self.client_ca_file = self.directory / "client-ca.crt"
        self.etcd_url = f"http://127.0.0.1:{free_port()}"
        self.commands, self.processes = [], ExitStack()
        self._threads = threading.local()

    def request(self, method, path, body=None):
        if not hasattr(self._threads, "session"):
            self._threads.session = session = requests.Session()
            session.trust_env, session.verify = False, str(self.certificate)
            session.headers["Authorization"] = f"Bearer {self.tokens['admin']}"
        return self._threads.session.request(method, self.url + path, json=body, timeout=60)

    def call(self, method, path, body=None):
        reply = self.request(method, path, body)
        assert reply.ok, reply.text
        return reply.json()

    def each(self, action, items):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(action, items))

    def add_node(
        self,
        name,
        ready=False,
        args=None,
        images=(),
        annotations=(),
        labels=(),
        spec=(),
        **node_info,
    ):
        annotations = dict(annotations)
        if args is not None:
            annotations["rke2.io/node-args"] = json.dumps(args)
        state = "True" if ready else "Unknown"
        condition = {"type": "Ready", "status": state, "lastTransitionTime": "2025-01-01T00:00:00Z"}
        status = {"conditions": [condition], "nodeInfo": node_info, "images": images}
        metadata = {"name": name, "annotations": annotations, "labels": dict(labels)}
        return self.call(
            "POST", NODES, {"metadata": metadata, "spec": dict(spec), "status": status}
        )

    def set_ready(self, name, state, minutes_ago=0, **node_info):
        """As the kubelet does with True and False, and the node controller with Unknown."""
        node = self.call("GET", f"{NODES}/{name}")
        now = f"{datetime.now(timezone.utc) - timedelta(minutes=minutes_ago):%FT%TZ}"
        node["status"]["nodeInfo"] |= node_info
        node["status"]["conditions"] = [
            {"type": "Ready", "status": state, "lastTransitionTime": now}
        ]
        self.call("PUT", f"{NODES}/{name}/status", node)

    def add_secret(self, name, data, kind="Opaque", **metadata):
        body = {"metadata": {"name": name, **metadata}, "type": kind, "stringData": data}
        return self.call("POST", SECRETS, {**body, "immutable": True})

    def add_password(self, node, hash_text, distro="rke2", typed=False, **metadata):
        """The Secret as a server makes it: typed since late 2025, Opaque before."""
        kind = f"{distro}.cattle.io/node-password" if typed else "Opaque"
        data = {} if hash_text is None else {"hash": hash_text}
        return self.add_secret(f"{node}.node-password.{distro}", data, kind, **metadata)

    def backdate(self, node, distro="rke2"):
        """Make its Secret a day old. The API server allows no such change, so this is in etcd."""
        secret = self.password_secret(node, distro)
        day_ago = f"{datetime.now(timezone.utc) - timedelta(days=1):%FT%TZ}"
        secret["metadata"] |= {"creationTimestamp": day_ago, "resourceVersion": ""}
        key = f"/registry/secrets/kube-system/{secret['metadata']['name']}"
        entry = {"key": _base64(key.encode()), "value": _base64(json.dumps(secret).encode())}
        with requests.Session() as session:
            session.trust_env = False
            session.post(f"{self.etcd_url}/v3/kv/put", json=entry, timeout=60).raise_for_status()

    def start_servers(self):
        for argv in self.commands:
            self.processes.enter_context(background(*argv))
        wait_until(self._ready, 120)

    @contextmanager
    def stopped(self):
        """Gives etcd's directory."""
        self.processes.close()
        yield self.directory / "etcd"
        self.start_servers()

    def password_secret(self, node, distro="rke2"):
        reply = self.request("GET", f"{SECRETS}/{node}.node-password.{distro}")
        assert reply.status_code in (200, 404), reply.text
        return reply.json() if reply.ok else None

    def hash_of(self, node, distro="rke2"):
        secret = self.password_secret(node, distro)
        return secret and base64.b64decode(secret["data"]["hash"]).decode()

    def versions(self):
        """Changes whenever a Secret, a Node or an event does."""
        lists = (self.call("GET", path)["items"] for path in (SECRETS, NODES, EVENTS))
        return [item["metadata"]["resourceVersion"] for items in lists for item in items]

    def clear(self):
        for path in (SECRETS, NODES, EVENTS):
            self.call("DELETE", path)

    @contextmanager
    def created(self, path, body):
        """An object that exists until the end of the block."""
        made = self.call("POST", path, body)
        try:
            yield made
        finally:
            self.call("DELETE", f"{path}/{made['metadata']['name']}")

    @contextmanager
    def webhook(self, name, port, operations=("CREATE",)):
        """Send changes of Secrets to this port. With nothing behind it, the webhook is dead."""
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"]}
        hook = {
            "name": name,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "rules": [{**rule, "operations": operations}],
            "clientConfig": {
                "url": f"https://127.0.0.1:{port}/",
                "caBundle": _base64(self.certificate.read_bytes()),
            },
        }
        self.call("POST", WEBHOOKS, {"metadata": {"name": name}, "webhooks": [hook]})
        try:
            wait_until(lambda: name in self._canary().text)
            yield
        finally:
            self.call("DELETE", f"{WEBHOOKS}/{name}")
            wait_until(lambda: self._canary().ok)

    @contextmanager
    def admission(self, decide):
        """A live webhook. `decide` sees each request for a Secret, and returns a denial or None."""

        class Review(BaseHTTPRequestHandler):
            def do_POST(self):
                review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                asked = review.pop("request")
                denial = "canary" if asked["name"] == "canary" else decide(asked)
                answer = {"uid": asked["uid"], "allowed": not denial, "status": {"message": denial}}
                reply(self, 200, json.dumps({**review, "response": answer}).encode())

        with (
            self.serving(Review) as port,
            self.webhook("policy.lab.example", port, ("CREATE", "DELETE")),
        ):
            yield

    @contextmanager
    def serving(self, handler):
        """A TLS server that the API server and kubectl both trust."""
        handler.log_message = lambda *_: None
        context = SSLContext(PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield server.server_port
            finally:
                server.shutdown()

    def kubeconfig(self, name="kubeconfig", url=None):
        """One context for each user; the current one is admin."""
        cluster = {"server": url or self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "admin",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": u, "user": {"token": token}} for u, token in self.tokens.items()],
            "contexts": [
                {"name": user, "context": {"cluster": "lab", "user": user}} for user in self.tokens
            ],
        }
        (self.directory / name).write_text(json.dumps(config))
        return str(self.directory / name)

    def node_identity(self, name):
        """The key and certificate that this node's kubelet would have."""
        return pki.kubelet_certificate(name, self.client_ca)

    def user_identity(self, user, group=None):
        """A key and certificate with no rights, unless the user or group has some."""
        return pki.issue(user, self.client_ca, group=group)

    def node_kubeconfig(self, name, url=None):
        return self.kubeconfig_for(self.node_identity(name), url)

    def user_kubeconfig(self, user, group=None, url=None):
        return self.kubeconfig_for(self.user_identity(user, group), url)

    def kubeconfig_for(self, identity, url=None):
        """The path of a new kubeconfig. It names no other file, so it can be copied to a guest."""
        cluster = {
            "server": url or self.url,
            "certificate-authority-data": _base64(self.certificate.read_bytes()),
        }
        user = {
            "client-certificate-data": _base64(identity.pem),
            "client-key-data": _base64(identity.key_pem),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "default",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "user", "user": user}],
            "contexts": [{"name": "default", "context": {"cluster": "lab", "user": "user"}}],
        }
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return str(path)

    def environment(self):
        return {
            "KUBECONFIG": str(self.directory / "kubeconfig"),
            "HOME": str(self.directory),
            "PATH": f"{self.programs}{os.pathsep}{os.environ['PATH']}",
        }

    def run(self, *arguments, env=None, **options):
        return run("cluster", *arguments, env={**self.environment(), **(env or {})}, **options)

    def start(self, *arguments):
        """Like `run`, as a context manager that gives the running process."""
        # Under nohup or in a background job, some signals would be inherited as ignored.
        argv = ("env", "--default-signal", PROGRAM, "cluster", *arguments)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return background(*argv, env=self.environment(), **pipes)

    def _canary(self):
        return self.request("POST", f"{SECRETS}?dryRun=All", {"metadata": {"name": "canary"}})

    def _ready(self):
        with suppress(requests.ConnectionError):
            return self.request("GET", "/readyz").ok and self._canary().ok
        return False


def reply(handler, status, body, content_type="application/json", headers=()):
    handler.send_response(status)
    for name, value in dict(headers).items():
        handler.send_header(name, value)
    handler.send_header("Content-Type", content_type)
    handler.send_header("Content-Length", str(len(body)))
    handler.end_headers()
    handler.wfile.write(body)


def _base64(data):
    return base64.b64encode(data).decode()


def _alternative_name(name):
    try:
        return f"IP:{ipaddress.ip_address(name)}"
    except ValueError:
        return f"DNS:{name}"


@contextmanager
def running_kubernetes(directory, flags=(), names=()):
    """`flags` are added to the API server's, and `names` (DNS or IP) to its certificate."""
    need_programs("openssl")
    cluster = Kubernetes(directory)
    cluster.client_ca_file.write_bytes(cluster.client_ca.pem)
    alternatives = ",".join(map(_alternative_name, ["127.0.0.1", *names]))
    sh(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=lab"],
        *["-addext", f"subjectAltName={alternatives}"],
        *["-keyout", cluster.key, "-out", cluster.certificate],
    )
    tokens = cluster.directory / "tokens.csv"
    tokens.write_text(
        "{admin},admin,1,system:masters\n{reader},reader,2\n".format(**cluster.tokens)
    )
    cluster.kubeconfig()
    clients, peers = cluster.etcd_url, f"http://127.0.0.1:{free_port()}"
    etcd = [
        f"--data-dir={cluster.directory / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    apiserver = [
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={cluster.port}",
        f"--tls-cert-file={cluster.certificate}",
        f"--tls-private-key-file={cluster.key}",
        f"--token-auth-file={tokens}",
        f"--service-account-key-file={cluster.key}",
        f"--service-account-signing-key-file={cluster.key}",
        f"--service-account-issuer={cluster.url}",
        "--service-cluster-ip-range=10.43.0.0/24",
        f"--client-ca-file={cluster.client_ca_file}",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        "--allow-privileged",
        *flags,
    ]
    cluster.commands = [
        (cluster.programs / "etcd", *etcd),
        (cluster.programs / "kube-apiserver", *apiserver),
    ]
    with cluster.processes:
        cluster.start_servers()
        yield cluster
