"""The one stand-in for the RKE2 and K3s supervisor, written from their documented behaviour.

tests/server/test_stand_ins.py holds it to answers that were recorded from a real server.
"""

import base64
import hashlib
import json
import re
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from nodepw_agent.cluster.hashes import make_hash
from tests.support.pki import NODE_ISSUERS, issue

TOKEN_SECRET = "join-secret-marker"
BOOTSTRAP_TOKEN = "abcdef.0123456789abcdef"
PRIVATE_BODY = "private-key-marker"
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SECRET_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")


class _Secrets:
    """The table of passwords, kept where the real supervisor keeps it."""

    def __init__(self, kubernetes):
        self._kubernetes = kubernetes

    def setdefault(self, name, password):
        while not (stored := self._kubernetes.hash_of(name)):
            self._kubernetes.add_password(name, make_hash(password))
        return stored


class Supervisor:
    def __init__(self, directory, ca=None, bundle=None, certified_for="127.0.0.1"):
        """As on a default cluster, the CA's serial is 0, and no VIP is in the certificate."""
        self.ca = ca or issue("server-ca", ca=True, serial_zero=True)
        self.client_ca = issue("client-ca", ca=True)
        self.bundle = bundle or self.ca.pem
        self.token = f"K10{hashlib.sha256(self.bundle).hexdigest()}::server:{TOKEN_SECRET}"
        self.distro = "rke2"
        self.secrets = {}  # By node name: a password, or a hash in the Secret's format.
        self.nodes = set()
        self.requests = []  # Path and headers.
        self.probes = []  # Name, password and status.
        self.starting = False
        self.bootstrap_valid = True
        self.is_v1_22 = False
        self.certified_for = certified_for
        self.added_names = set()  # v1.22 reissues its certificate for each SNI or Host it is sent.
        self.script = []  # Answers to give before judging again: status, message and headers.
        server = issue("supervisor", self.ca, address=certified_for)
        (directory / "supervisor.pem").write_bytes(server.pem + server.key_pem)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(directory / "supervisor.pem")
        self._tls.load_verify_locations(cadata=self.client_ca.pem.decode())
        self._known_issuers = set()
        self._tls.verify_mode = ssl.CERT_OPTIONAL
        self._tls.sni_callback = lambda _, name, __: self._presented(name)

    def keeping_secrets_in(self, kubernetes):
        self.secrets = _Secrets(kubernetes)
        return self

    def accepts(self, name, password):
        return self._judge(name, password, "")[0] == 200

    def _let_in_node_certificates(self):
        """A real server's handshake takes any client certificate. Python's must know its CA."""
        for issuer in list(NODE_ISSUERS):
            if issuer.der not in self._known_issuers:
                self._tls.load_verify_locations(cadata=issuer.der)
                self._known_issuers.add(issuer.der)

    def _presented(self, name):
        if self.is_v1_22 and name not in (None, "127.0.0.1", "::1", self.certified_for):
            self.added_names.add(name)

    @contextmanager
    def serving(self, unix_socket=None, host="127.0.0.1"):
        supervisor = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                peer = self.connection.getpeercert() or {}
                subject, issuer = (_common_name(peer.get(key, ())) for key in ("subject", "issuer"))
                certified = subject if issuer == "client-ca" else ""
                status, body, *extra = supervisor._answer(self.path, self.headers, certified)
                if isinstance(body, str):
                    body = json.dumps({"kind": "Status", "code": status, "message": body}).encode()
                self.send_response(status)
                for name, value in [*extra, ("Content-Length", len(body))]:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        kind = (
            socketserver.ThreadingUnixStreamServer
            if unix_socket
            else socketserver.ThreadingTCPServer
        )

        class Server(kind):
            daemon_threads = True

            def finish_request(self, request, address):
                supervisor._let_in_node_certificates()
                with suppress(OSError), supervisor._tls.wrap_socket(request, True) as connection:
                    Handler(connection, address, self)

        with Server(str(unix_socket) if unix_socket else (host, 0), Handler) as server:
            self.port = 9345 if unix_socket else server.server_address[1]
            self.url = f"https://{host}:{self.port}"
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()

    def _answer(self, path, headers, certified):
        self.requests.append((path, dict(headers)))
        self._presented(urlsplit(f"//{headers.get('Host', '')}").hostname)
        if path in ("/cacerts", "/ping"):
            return 200, self.bundle if path == "/cacerts" else b"pong"
        product, _, endpoint = path.removeprefix("/v1-").partition("/")
        if product != self.distro:
            return 404, b"404 page not found"
        login = headers.get("Authorization", "")
        if login == basic_login("server", TOKEN_SECRET):
            return 403, "forbidden"
        by_token = login == basic_login("node", TOKEN_SECRET)
        certified = "" if by_token else certified.removeprefix("system:node:")
        by_token = by_token or (self.bootstrap_valid and login == f"Bearer {BOOTSTRAP_TOKEN}")
        if not by_token and certified and self.is_v1_22:
            return 403, b""
        if not by_token and not certified:
            return (401, "not authorized") if login else (403, "forbidden")
        if endpoint == "readyz":
            return (503, "runtime core not ready") if self.starting else (200, b"ok")
        if endpoint not in ("serving-kubelet.crt", "client-kubelet.crt"):
            return 404, b"404 page not found"
        name = headers.get(f"{product}-Node-Name", "").lower()
        password = headers.get(f"{product}-Node-Password", "").encode("latin-1").decode()
        answer = self.script.pop(0) if self.script else None
        answer = answer or self._judge(name, password, certified)
        self.probes.append((name, password, answer[0]))
        return answer

    def _judge(self, name, password, certified):
        if not name or not password:
            return 400, "node password not set" if name else "node name not set"
        if certified and certified != name:
            return 400, "header node name does not match auth node name"
        if certified and name not in self.nodes:
            return 401, f'unable to verify node identity: nodes "{name}" not found'
        # A node is let in unchecked when its Secret cannot be made, as for an invalid name.
        is_checked = not self.starting and _SECRET_NAME.fullmatch(name)
        if is_checked and not _matches(self.secrets.setdefault(name, password), password):
            return 403, f"unable to verify password for node {name}: hash does not match"
        return 200, PRIVATE_BODY.encode()


def _common_name(name):
    return dict(part[0] for part in name).get("commonName", "")


def basic_login(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _matches(stored, password):
    if not stored.startswith("$1:"):
        return stored == password
    _, salt, cost, block, parallel, key = stored.split(":")
    parameters = {"n": 1 << int(cost), "r": int(block), "p": int(parallel), "maxmem": 64 << 20}
    made = hashlib.scrypt(password.encode(), salt=bytes.fromhex(salt), **parameters)
    return base64.b64encode(made).decode().rstrip("=") == key
