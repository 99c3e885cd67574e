"""Something in front of the API server, which sees each request and can fail it."""

from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import requests

from tests.support.kubernetes import reply

PREFIX = "/k8s/clusters/c-1"


@contextmanager
def forwarding(cluster, intercept, prefix="", loses_answer=lambda request: False):
    """Gives its port and its replies. `intercept` may answer a request itself, and says if it has.

    `loses_answer` is asked once the API server has answered. A watch is passed on when it ends.
    """
    replies = []

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            body = b""
            if self.headers["Transfer-Encoding"] == "chunked":
                while size := int(self.rfile.readline(), 16):
                    body += self.rfile.read(size + 2)[:-2]
                self.rfile.readline()
            body += self.rfile.read(int(self.headers["Content-Length"] or 0))
            if not self.path.startswith(prefix):
                return reply(self, 404, b"", "text/plain")
            if intercept(self):
                return None
            kept = ("Accept", "Authorization", "Content-Type")
            with requests.Session() as session:
                session.trust_env = False
                answer = session.request(
                    self.command,
                    cluster.url + self.path.removeprefix(prefix),
                    data=body,
                    headers={name: self.headers[name] for name in kept},
                    verify=str(cluster.certificate),
                )
            replies.append(answer.content)
            if loses_answer(self):
                return None
            return reply(self, answer.status_code, answer.content, answer.headers["Content-Type"])

        do_GET = do_POST = do_PUT = do_DELETE = forward

    with cluster.serving(Forward) as port:
        yield port, replies


@contextmanager
def gateway(cluster, busy=()):
    """Serves the cluster under a path, as Rancher does. Gives its environment and its replies.

    While `busy` has any seconds left in it, a request is told to come back after that many.
    """

    def throttle(request):
        if is_busy := bool(busy):
            reply(request, 429, b"", "text/plain", {"Retry-After": busy.pop()})
        return is_busy

    with forwarding(cluster, throttle, PREFIX) as (port, replies):
        url = f"https://127.0.0.1:{port}{PREFIX}"
        yield {"KUBECONFIG": cluster.kubeconfig("gateway", url)}, replies
