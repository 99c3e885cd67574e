"""A proxy on loopback that leads every tunnel to one local port, and resolves no name."""

import base64
import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

from tests.support.pki import issue


class Proxy:
    def __init__(self, scheme, to_port, directory):
        self.scheme, self._to_port = scheme, to_port
        self.tunnels = []  # The address that was asked for, and the login.
        self.refusal = None  # The HTTP status for every tunnel. SOCKS then refuses the login.
        self.ca = issue("proxy-ca", ca=True)
        own = issue("proxy", self.ca, address="127.0.0.1")
        (directory / "proxy.pem").write_bytes(own.pem + own.key_pem)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(directory / "proxy.pem")

    @contextmanager
    def serving(self, unix_socket=None):
        def handle(client, *_):
            with suppress(OSError):
                if self.scheme == "https":
                    client = self._tls.wrap_socket(client, server_side=True)
                with client, socket.create_connection(("127.0.0.1", self._to_port)) as server:
                    (self._socks if self.scheme == "socks5" else self._connect)(client)
                    _relay(client, server)

        if unix_socket:
            server = socketserver.ThreadingUnixStreamServer(str(unix_socket), handle)
        else:
            server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle)
            self.address = f"127.0.0.1:{server.server_address[1]}"
        server.daemon_threads = True
        with server:
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()

    def _connect(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += _take(client, 1)
        login = head.partition(b"Proxy-Authorization: Basic ")[2].partition(b"\r")[0]
        self.tunnels.append((head.split()[1].decode(), base64.b64decode(login).decode()))
        client.sendall(f"HTTP/1.1 {self.refusal or 200} Whatever\r\n\r\n".encode())
        if self.refusal:
            raise ConnectionError

    def _socks(self, client):
        """With a login and a host name only."""

        def field(after):
            return _take(client, _take(client, after + 1)[-1]).decode()

        field(after=1)
        client.sendall(b"\5\2")
        login = f"{field(after=1)}:{field(after=0)}"
        client.sendall(b"\1\1" if self.refusal else b"\1\0")
        self.tunnels.append((f"{field(after=4)}:{int.from_bytes(_take(client, 2), 'big')}", login))
        client.sendall(b"\5\0\0\1" + bytes(6))


def _take(connection, size):
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError
        data += more
    return data


def _relay(one, other):
    while True:
        for source in select.select([one, other], [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            (other if source is one else one).sendall(data)
