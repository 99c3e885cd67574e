"""The supervisor's client. It finds a server as the agent does, and pins its CA first.

`interpret` says what the answer to a probe means.
"""

import json
import ssl
from contextlib import suppress
from typing import Literal, NamedTuple

from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import FINE, NEEDS_PERSON, TRY_LATER, Finding, Problem, warning
from nodepw_agent.host.root import Root
from nodepw_agent.identity import to_bytes
from nodepw_agent.supervisor import advice, https, trust
from nodepw_agent.supervisor.endpoint import (
    asks_itself,
    join_token,
    saved_urls,
    server_url,
    uses_load_balancer,
)
from nodepw_agent.supervisor.proxy import agent_proxy, proxy_problem
from nodepw_agent.supervisor.server_errors import error_in_reply

_LONGEST_MESSAGE = 400
# The agent connects through a load balancer of its own on loopback. So it expects a certificate
# for loopback, and never tells the server a VIP or DNS name, which an old server would add to its
# certificate. None is the URL's own host, for a server whose certificate has nothing else.
_NAMES = ("127.0.0.1", "::1", None)
_BUSY = (429, 503)
_STATUSES = {"accepted": FINE, "rejected": NEEDS_PERSON, "unknown": TRY_LATER}


class Answer(NamedTuple):
    status: int
    message: str


class Verdict(NamedTuple):
    word: Literal["accepted", "rejected", "unknown"]
    findings: tuple[Finding, ...] = ()
    healed_with: str | None = None
    # Why it was rejected, without the server's own words, so that it is safe to keep on disk.
    cause: Finding | None = None

    @property
    def status(self) -> int:
        return _STATUSES[self.word]

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings)


class _Server(NamedTuple):
    """One whose CA has been pinned."""

    url: str
    route: https.Route
    logins: list[ssl.SSLContext]  # With the kubelet's certificate if there is one, then without.


class Supervisor:
    """Making one chooses a server and pins its CA. Every failure is a Problem."""

    def __init__(self, root: Root, agent: Agent) -> None:
        self._root, self._agent = root, agent
        self.url = server_url(agent, root)
        self._names = _NAMES if uses_load_balancer(agent) else _NAMES[::-1]
        self._token = join_token(root, agent)
        self._host_authorities = trust.host_authorities(root, agent)
        self._proxy, saved = None, []
        if not asks_itself(agent):
            # Like the agent, choose the proxy for `server`, and use it for every address.
            self._proxy, saved = agent_proxy(root, agent, self.url), saved_urls(root, agent)
        self._server = self._choose(list(dict.fromkeys([self.url, *saved])))
        self.url = self._server.url

    def readiness(self) -> Answer:
        """Has no side effect."""
        return self._ask_chosen("readyz", {})

    def probe(self, name: str, password: str) -> Answer:
        """If the name has no Secret, this registers the password."""
        headers = {"Node-Name": to_bytes(name), "Node-Password": to_bytes(password)}
        prefixed = {f"{self._agent.profile.distro}-{key}": value for key, value in headers.items()}
        return self._ask_chosen("serving-kubelet.crt", prefixed, password)

    def _choose(self, urls: list[str]) -> _Server:
        """The first server that is ready, else the first that is starting."""
        starting, failures = [], []
        for url in urls:
            try:
                server = self._pin(url)
                if len(urls) == 1 or self._ask(server, "readyz", {}).status not in _BUSY:
                    return server
                starting.append(server)
            except https.NoReply as failure:
                failures.append(failure)
        if not starting:
            raise self._problem(failures[0], others=len(urls) - 1)
        return starting[0]

    def _pin(self, url: str) -> _Server:
        """Sends no secret."""
        if self._host_authorities:
            with suppress(https.Untrusted):
                return self._verified(url, self._host_authorities)
        unverified, route = trust.tls_context(None), https.Route(self._proxy, self._names[0])
        reply = https.get(f"{url}/cacerts", unverified, _host(route), keep_200=True, route=route)
        if reply.status != 200:
            raise https.NoReply(f"/cacerts gave HTTP {reply.status}")
        try:
            ca_hash, vouched = trust.pin(reply.body)
            trust.tls_context(vouched)
        except (ValueError, ssl.SSLError):
            raise https.NoReply("/cacerts is not a CA bundle") from None
        if self._token.ca_hash not in ("", ca_hash):
            raise https.Untrusted("its CA is not the one that the token names")
        return self._verified(url, vouched)

    def _verified(self, url: str, authorities: bytes) -> _Server:
        context, failures = trust.tls_context(authorities), []
        for name in self._names:
            route = https.Route(self._proxy, name)
            try:
                https.get(f"{url}/cacerts", context, _host(route), route=route)
                return _Server(url, route, [*self._with_kubelet_certificate(authorities), context])
            except https.WrongName as failure:
                failures.append(failure)
        raise failures[0]

    def _with_kubelet_certificate(self, authorities: bytes) -> list[ssl.SSLContext]:
        """The agent logs in with this once its bootstrap token has expired."""
        certificate = self._agent.certificate_file
        key = certificate.removesuffix(".crt") + ".key"
        context = trust.tls_context(authorities)
        try:
            context.load_cert_chain(self._root.path(certificate), self._root.path(key), lambda: b"")
        except OSError:
            return []
        return [context]

    def _ask_chosen(self, path: str, headers: dict[str, bytes], password: str = "") -> Answer:
        try:
            return self._ask(self._server, path, headers, password)
        except https.NoReply as failure:
            raise self._problem(failure) from None

    def _ask(
        self, server: _Server, path: str, headers: dict[str, bytes], password: str = ""
    ) -> Answer:
        url = f"{server.url}/v1-{self._agent.profile.distro}/{path}"
        headers = {**headers, **_host(server.route), "Authorization": self._token.authorization}
        for context in server.logins:
            try:
                reply = https.get(url, context, headers, route=server.route)
            except https.NoReply:
                if context is server.logins[-1]:
                    raise
                continue
            if reply.status != 401:
                break
        secrets = (self._token.authorization.split()[1].decode(), self._token.secret, password)
        return Answer(reply.status, message_in(reply.body, secrets))

    def _problem(self, failure: https.NoReply, others: int = 0) -> Problem:
        if isinstance(failure, https.ProxyFailed):
            return proxy_problem(self._agent, self._proxy, self.url, failure)
        where = f"{self.url} (through the proxy {self._proxy!r})" if self._proxy else self.url
        also = ""
        if others:
            addresses = "other address" if others == 1 else f"{others} other addresses"
            also = f" The {addresses} that the agent has saved failed too."
        if isinstance(failure, https.Untrusted):
            message = f"{where} is not trusted, so no secret was sent: {failure}.{also}"
            fix = "Check that `server` and `token` belong to one cluster, and check the clock."
            return Problem("ca-mismatch", message, fix, TRY_LATER)
        message = f"No answer from {where}: {failure}.{also}"
        fix = "Check that the server is running, and that this node can reach that address."
        return Problem("server-unreachable", message, fix, TRY_LATER)


def _host(route: https.Route) -> dict[str, bytes]:
    """The Host header that goes with the name that TLS presents."""
    name = route.certified_name
    return {"Host": to_bytes(f"[{name}]" if ":" in name else name)} if name else {}


def message_in(body: bytes, secrets: tuple[str, ...] = ()) -> str:
    """Servers answer with a Kubernetes Status; old ones with plain text."""
    text = body.decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        text = str(json.loads(text)["message"])
    for secret in secrets:
        # A proxy's error page may echo the request. Blanking a short word would only garble it.
        text = text.replace(secret, "...") if len(secret) >= 6 else text
    return " ".join(text.split())[:_LONGEST_MESSAGE]


def is_ready(readiness: Answer) -> bool:
    return readiness.status in (200, 404)  # Old servers have no such endpoint.


def interpret(answer: Answer, name: str, ready: bool, root: Root | None = None) -> Verdict:
    if answer.status == 200 and ready:
        return Verdict("accepted")
    if answer.status == 200:
        message = "The server is still starting, and lets nodes in without checking them."
        return Verdict("unknown", (warning("server-not-ready", message, "Try again shortly."),))
    known = error_in_reply(answer.status, answer.message)
    cause = known.finding(name, root)._replace(code=known.code_in_check or known.code)
    if cause.code == "password-mismatch":
        # Whoever reads this has a shell on the node, so the agent need not be stopped.
        cause = cause._replace(fix=advice.fill(advice.replace_secret(try_healing=True), root, name))
    said = f"(HTTP {answer.status}: {answer.message or 'no message'}). {cause.message}"
    if answer.status == 403 and known.refuses:
        finding = cause._replace(message=f"The server refuses {name} {said}")
        return Verdict("rejected", (finding,), cause=cause)
    # What is routine in a server's log is more than that here, where it leaves no verdict.
    severity = "warning" if cause.severity == "info" else cause.severity
    message = f"The server did not judge the password {said}"
    return Verdict("unknown", (Finding(cause.code, severity, message, cause.fix),))
