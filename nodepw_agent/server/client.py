"""The supervisor's client. It finds a server and logs in as the agent does, and pins the CA first.

`interpret` says what the answer to a probe means.
"""

import base64
import json
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from nodepw_agent import causes
from nodepw_agent.agent.settings import Agent
from nodepw_agent.causes import KnownNode
from nodepw_agent.findings import (
    FINE,
    NEEDS_PERSON,
    TRY_LATER,
    Finding,
    Problem,
    on_node,
    warning,
)
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.identity import from_bytes, to_bytes, trim
from nodepw_agent.node.verdict import known_node
from nodepw_agent.server import https, trust

_TOKEN_LIMIT = 64 << 10
_TOKEN_PREFIX = "K10"
_BOOTSTRAP = re.compile(r"[a-z0-9]{6}\.[a-z0-9]{16}")
_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]+):[0-9]{1,5}")
_MOST_ADDRESSES = 16
# The agent connects through a load balancer of its own on loopback. So it expects a certificate
# for loopback, and never tells the server a VIP or DNS name, which an old server would add to its
# certificate. None is the URL's own host, for a server whose certificate has nothing else.
_NAMES = ("127.0.0.1", "::1", None)
_BUSY = (429, 503)
_STATUSES = {"accepted": FINE, "rejected": NEEDS_PERSON, "unknown": TRY_LATER}


class Answer(NamedTuple):
    status: int
    message: str
    # Who asked, and how. The remedy for a refusal depends on it.
    node: KnownNode | None = None
    had_bootstrap_token: bool = False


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
    context: ssl.SSLContext


class Supervisor:
    """Making one chooses a server and pins its CA. Every failure is a Problem."""

    def __init__(self, root: Root, agent: Agent) -> None:
        self._root, self._agent = root, agent
        urls = _server_urls(root, agent)
        # Without its own load balancer, the agent presents the host in `server`.
        has_load_balancer = agent.options.get("disable-apiserver-lb") != "true"
        self._names = _NAMES if has_load_balancer else _NAMES[::-1]
        self._token = _join_token(root, agent)
        self._host_authorities = trust.host_authorities(root, agent)
        self._server = self._choose(urls)

    def readiness(self) -> Answer:
        """Has no side effect."""
        return self._ask(self._server, "readyz")

    def probe(self, name: str, password: str) -> Answer:
        """If the name has no Secret, this registers the password."""
        distro = self._agent.profile.distro
        fields = {f"{distro}-Node-Name": name, f"{distro}-Node-Password": password}
        # http.client sends a header as Latin-1, so this puts the file's own bytes on the wire.
        headers = {key: to_bytes(value).decode("latin-1") for key, value in fields.items()}
        answer = self._ask(self._server, "serving-kubelet.crt", headers, password)
        node = known_node(self._root, self._agent, name)
        return answer._replace(node=node, had_bootstrap_token=self._token.is_bootstrap)

    def _choose(self, urls: list[str]) -> _Server:
        """The first server that is ready, else the first that is starting."""
        starting, failures = [], []
        for url in urls:
            try:
                server = self._pin(url)
                if len(urls) == 1 or self._ask(server, "readyz").status not in _BUSY:
                    return server
                starting.append(server)
            except Problem as failure:
                failures.append(failure.finding)
        if starting:
            return starting[0]
        first, *others = failures
        if others:
            addresses = "other address" if len(others) == 1 else f"{len(others)} other addresses"
            also = f"The {addresses} that the agent knows failed too."
            first = first._replace(message=f"{first.message} {also}")
        raise Problem.of(first, TRY_LATER)

    def _pin(self, url: str) -> _Server:
        """Sends no secret."""
        proxy = None
        if url != _own_url(self._agent):
            # Like the agent, choose the proxy for `server`, and use it for every address.
            proxy = https.agent_proxy(self._root, self._agent, _configured_url(self._agent))
        try:
            if self._host_authorities:
                with suppress(https.Untrusted):
                    return self._verified(url, proxy, self._host_authorities)
            return self._verified(url, proxy, self._pinned_authorities(url, proxy))
        except https.NoReply as failure:
            raise self._problem(url, proxy, failure) from None

    def _pinned_authorities(self, url: str, proxy: https.Proxy | None) -> bytes:
        unverified, route = trust.tls_context(None), https.Route(proxy, self._names[0])
        reply = https.request(f"{url}/cacerts", unverified, route, _host(route), keep_200=True)
        if reply.status != 200:
            raise https.NoReply(f"/cacerts gave HTTP {reply.status}")
        try:
            ca_hash, vouched = trust.pin(reply.body)
            trust.tls_context(vouched)
        except (ValueError, ssl.SSLError):
            raise https.NoReply("/cacerts is not a CA bundle") from None
        if self._token.ca_hash not in ("", ca_hash):
            raise https.Untrusted("its CA is not the one that the token names")
        return vouched

    def _verified(self, url: str, proxy: https.Proxy | None, authorities: bytes) -> _Server:
        context, failures = trust.tls_context(authorities), []
        for name in self._names:
            route = https.Route(proxy, name)
            try:
                https.request(f"{url}/cacerts", context, route, _host(route))
                return _Server(url, route, self._login_context(authorities))
            except https.WrongName as failure:
                failures.append(failure)
        raise failures[0]

    def _login_context(self, authorities: bytes) -> ssl.SSLContext:
        """With the kubelet's certificate, if there is one. It outlasts a bootstrap token.

        There is no second try without it. The agent's own never reaches the server, so ours would
        say "accepted" for an agent that stays out, and make a Secret for a Node that is gone.
        """
        certificate = self._agent.certificate_file
        key = certificate.removesuffix(".crt") + ".key"
        context = trust.tls_context(authorities)
        try:
            context.load_cert_chain(self._root.path(certificate), self._root.path(key), lambda: b"")
        except OSError:
            return trust.tls_context(authorities)  # The first may have a certificate but no key.
        return context

    def _ask(
        self, server: _Server, path: str, headers: Mapping[str, str] = {}, password: str = ""
    ) -> Answer:
        url = f"{server.url}/v1-{self._agent.profile.distro}/{path}"
        login = self._token.authorization.decode()
        headers = {**headers, **_host(server.route), "Authorization": login}
        try:
            reply = https.request(url, server.context, server.route, headers)
        except https.NoReply as failure:
            raise self._problem(server.url, server.route.proxy, failure) from None
        return Answer(reply.status, reply.message((login.split()[1], self._token.secret, password)))

    def _problem(self, url: str, proxy: https.Proxy | None, failure: https.NoReply) -> Problem:
        if isinstance(failure, https.ProxyFailed):
            return https.proxy_problem(self._agent, proxy, url, failure)
        where = f"{url} (through the proxy {proxy!r})" if proxy else url
        if isinstance(failure, https.Untrusted):
            message = f"{where} is not trusted, so no secret was sent: {failure}."
            fix = "Check that `server` and `token` belong to one cluster, and check the clock."
            return Problem("ca-mismatch", message, fix, TRY_LATER)
        fix = "Check that the server is running, and that this node can reach that address."
        return Problem("server-unreachable", f"No answer from {where}: {failure}.", fix, TRY_LATER)


def _host(route: https.Route) -> dict[str, str]:
    """The Host header that goes with the name that TLS presents."""
    name = route.certified_name
    return {"Host": f"[{name}]" if ":" in name else name} if name else {}


def is_ready(readiness: Answer) -> bool:
    return readiness.status in (200, 404)  # Old servers have no such endpoint.


def interpret(answer: Answer, name: str, ready: bool) -> Verdict:
    if answer.status == 200 and ready:
        return Verdict("accepted")
    if answer.status == 200:
        message = "The server is still starting, and lets nodes in without checking them."
        return Verdict("unknown", (warning("server-not-ready", message, "Try again shortly."),))
    known = causes.cause_in_reply(answer.status, answer.message)
    if known is causes.NODE_DELETED and answer.had_bootstrap_token:
        known = causes.DELETED_WITH_BOOTSTRAP_TOKEN
    node = answer.node or KnownNode(name)
    cause = known.finding(node)._replace(code=known.code_in_check or known.code)
    said = f"(HTTP {answer.status}: {answer.message or 'no message'}). {cause.message}"
    if answer.status == 403 and known.refuses:
        finding = cause._replace(message=f"The server refuses {name} {said}")
        return Verdict("rejected", (finding,), cause=cause)
    # What is routine in a server's log is more than that here, where it leaves no verdict.
    severity = "warning" if cause.severity == "info" else cause.severity
    message = f"The server did not judge the password {said}"
    return Verdict("unknown", (cause._replace(severity=severity, message=message),))


def _server_urls(root: Root, agent: Agent) -> list[str]:
    """In the order to try. A server that keeps crashing cannot answer for itself."""
    own, configured = _own_url(agent), _configured_url(agent)
    saved = _saved_urls(root, agent) if configured else []
    if urls := [url for url in dict.fromkeys([own, configured, *saved]) if url]:
        return urls
    if lacks_agent(agent) and not agent.options.get("server"):
        raise no_agent("no-server")
    raise Problem(
        "no-server",
        f"The settings of {agent.unit.name} name no `server` with an https:// address.",
        f"Set it in {agent.profile.config_file}, or name the right unit with --unit.",
        TRY_LATER,
    )


def _own_url(agent: Agent) -> str:
    """Empty for an agent, and for an etcd-only server that joins another: it checks nothing."""
    options = agent.options
    joins_another = options.get("server") and options.get("disable-apiserver") == "true"
    if not agent.is_server or joins_another:
        return ""
    port = str(agent.profile.port)
    if agent.profile.distro == "k3s":
        chosen = (options.get(key, "0") for key in ("supervisor-port", "https-listen-port"))
        port = next((each for each in chosen if each not in ("", "0")), port)
    host = options.get("bind-address", "")
    if host in ("", "0.0.0.0", "::"):
        host = "127.0.0.1"
    return _origin(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}")


def _configured_url(agent: Agent) -> str:
    return _origin(agent.options.get("server", ""))


def _origin(url: str) -> str:
    """Scheme, host and port alone, so that it is safe to show. Empty if it is no HTTPS address."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "https" and parts.hostname and parts.port != 0 and url.isprintable():
            return f"https://{parts.netloc.rpartition('@')[2]}"
    return ""


def _saved_urls(root: Root, agent: Agent) -> list[str]:
    """The servers that the agent has learnt of. With them it joins when `server` is long gone."""
    path = f"{agent.data_dir}/agent/etc/{agent.profile.distro}-agent-load-balancer.json"
    try:
        saved = json.loads(root.read_setting(path))
        if saved["ServerURL"] != agent.options.get("server"):
            return []  # They may be another cluster's, so the agent ignores them too.
        addresses = [each for each in saved["ServerAddresses"] if isinstance(each, str)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return [f"https://{a}" for a in addresses if _HOST_AND_PORT.fullmatch(a)][:_MOST_ADDRESSES]


def lacks_agent(agent: Agent) -> bool:
    return not agent.unit.found and agent.launcher.kind == "unit"


def no_agent(code: str) -> Problem:
    """With no unit to go by, RKE2 is only a guess, so this names no product."""
    message = "No agent's unit is installed here, and this machine is in no cluster."
    fix = (
        "If the agent was uninstalled, take out the hook and the report's timer too: ",
        on_node("uninstall"),
        "\nIf its unit has a name of its own, give that with --unit.",
    )
    return Problem(code, message, fix, TRY_LATER)


class Token(NamedTuple):
    ca_hash: str  # Empty when the token pins no CA.
    secret: str
    is_bootstrap: bool

    def __repr__(self) -> str:
        return "Token()"

    @property
    def authorization(self) -> bytes:
        if self.is_bootstrap:
            return b"Bearer " + self.secret.encode()
        # Whichever user the token names, the agent logs in as `node`.
        return b"Basic " + base64.b64encode(b"node:" + to_bytes(self.secret))


def parse_token(text: str) -> Token:
    """Raises ValueError with a cause that does not quote the token."""
    if not text:
        raise ValueError("it is empty")
    if not text.startswith(_TOKEN_PREFIX):
        return Token("", text, bool(_BOOTSTRAP.fullmatch(text)))
    ca_hash, separator, rest = text.removeprefix(_TOKEN_PREFIX).partition("::")
    if not separator:
        ca_hash, rest = "", ca_hash
    if len(ca_hash) not in (0, 64):
        raise ValueError("its CA hash is not 64 digits long")
    if _BOOTSTRAP.fullmatch(rest):
        return Token(ca_hash, rest, True)
    if not (password := rest.partition(":")[2]):
        raise ValueError("it starts with K10 but does not end in user:password")
    return Token(ca_hash, password, False)


def _join_token(root: Root, agent: Agent) -> Token:
    places = [("token-file", "token", "token")]
    if agent.is_server:
        places.insert(0, ("agent-token-file", "agent-token", "agent-token"))
    where, cause = "the agent's settings", "none is set"
    try:
        for file_key, key, written_by_server in places:
            path, text = agent.options.get(file_key), agent.options.get(key)
            own = f"{agent.data_dir}/server/{written_by_server}"
            if not path and not text and agent.is_server and root.exists(own):
                path = own
            if path:
                where = root.shown(agent.path(path))
                text = trim(from_bytes(root.read(agent.path(path), _TOKEN_LIMIT) or b""))
            if path or text:
                return parse_token(text or "")
    except OSError as failure:
        cause = files.reason(failure)
    except ValueError as failure:
        cause = str(failure)
    message = f"There is no usable token in {where}: {cause}."
    raise Problem("bad-token", message, causes.USE_AGENT_TOKEN, TRY_LATER)
