"""One HTTPS request, bounded in time and size, by the route that the agent would take."""

import base64
import ipaddress
import json
import re
import ssl
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import socks  # type: ignore[import-untyped]
import urllib3
from urllib3.contrib.socks import SOCKSProxyManager
from urllib3.exceptions import HTTPError, InsecureRequestWarning, ProxyError

from nodepw_agent import __version__
from nodepw_agent.agent.flags import Refused, parse_switch
from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline, OutOfTime, watchdog
from nodepw_agent.host.root import Root
from nodepw_agent.server import trust

_REPLY_LIMIT = 1 << 20
_LONGEST_MESSAGE = 400
_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080}
_SECONDS = 10  # The agent's own limit.
_NAME_MISMATCHES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and _IP_ADDRESS_MISMATCH.
# A tunnel's status reaches us only in the text of http.client's error.
_TUNNEL_STATUS = re.compile(r"Tunnel connection failed: (\d{3})")
_PROXY_ERRORS = (ProxyError, socks.ProxyConnectionError)
_LOGIN_REFUSED = "it refuses the user name or password"


class Reply(NamedTuple):
    status: int
    body: bytes

    def message(self, secrets: tuple[str, ...] = ()) -> str:
        """Servers answer with a Kubernetes Status; old ones with plain text."""
        text = self.body.decode(errors="replace")
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            text = str(json.loads(text)["message"])
        for secret in secrets:
            # A proxy's error page may echo the request. Blanking a short word would only garble it.
            text = text.replace(secret, "...") if len(secret) >= 6 else text
        return " ".join(text.split())[:_LONGEST_MESSAGE]


class Proxy(NamedTuple):
    url: str  # May hold a password.
    context: ssl.SSLContext | None = None  # Verifies an https:// proxy.

    def __repr__(self) -> str:
        scheme, _, rest = self.url.partition("://")
        return f"{scheme}://{rest.rpartition('@')[2]}"


class Route(NamedTuple):
    proxy: Proxy | None = None
    # The name that the server's certificate must have. By default, the URL's host.
    certified_name: str | None = None


class NoReply(Exception):
    """Its text is ours: the library's own could quote a header."""


class Untrusted(NoReply):
    pass


class WrongName(Untrusted):
    """The certificate is not for the name that was expected."""


class ProxyFailed(NoReply):
    """The proxy is at fault, and the server was never asked."""


def request(
    url: str,
    context: ssl.SSLContext,
    route: Route,
    headers: Mapping[str, str] = {},
    *,
    method: str = "GET",
    body: bytes | None = None,
    keep_200: bool = False,
) -> Reply:
    """Follows no redirect. A 200's body is read only on request: it may hold a private key."""
    headers = {**headers, "User-Agent": f"nodepw-agent/{__version__}"}
    try:
        with watchdog(_SECONDS), warnings.catch_warnings(), _pools(context, route) as pools:
            warnings.simplefilter("ignore", InsecureRequestWarning)
            with pools.request(
                method, url, body, None, headers, redirect=False, preload_content=False
            ) as response:
                is_wanted = keep_200 or response.status >= 400
                content = response.read(_REPLY_LIMIT + 1) if is_wanted else b""
    except OutOfTime:
        raise NoReply(f"it did not answer within {_SECONDS} s") from None
    except (HTTPError, OSError, ValueError) as failure:
        raise _explained(failure) from None
    if len(content) > _REPLY_LIMIT:
        raise NoReply("its reply is larger than 1 MiB")
    return Reply(response.status, content)


def _pools(context: ssl.SSLContext, route: Route) -> urllib3.PoolManager:
    options: dict[str, Any] = {
        "ssl_context": context,
        "cert_reqs": context.verify_mode,
        "server_hostname": route.certified_name,
        "retries": False,
    }
    if not route.proxy:
        return urllib3.PoolManager(**options)
    parts = urlsplit(route.proxy.url)
    login, _, address = parts.netloc.rpartition("@")
    user, _, password = login.partition(":")
    if parts.scheme == "socks5":
        # The agent leaves name resolution to a SOCKS proxy, which urllib3 spells socks5h.
        url = f"socks5h://{address}"
        return SOCKSProxyManager(url, unquote(user) or None, unquote(password) or None, **options)
    if login:
        credentials = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        options["proxy_headers"] = {"Proxy-Authorization": f"Basic {credentials}"}
    if route.proxy.context:
        options["proxy_ssl_context"] = _AlwaysVerifying(route.proxy.context)
    return urllib3.ProxyManager(f"{parts.scheme}://{address}", **options)


class _AlwaysVerifying:
    """A TLS context that ignores changes.

    urllib3 stops verifying the proxy whenever it does not verify the server, as when the CA is
    fetched. The proxy's password would then go to anyone who answers at its address.
    """

    def __init__(self, context: ssl.SSLContext) -> None:
        vars(self)["_context"] = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def __setattr__(self, name: str, value: object) -> None:
        pass


def _explained(failure: BaseException) -> NoReply:
    cause: BaseException | None = failure
    at_proxy = False
    while cause:
        at_proxy = at_proxy or isinstance(cause, _PROXY_ERRORS)
        failed = ProxyFailed if at_proxy else NoReply
        if isinstance(cause, socks.SOCKS5AuthError):
            return ProxyFailed(_LOGIN_REFUSED)
        if type(cause) is OSError and (status := _TUNNEL_STATUS.match(str(cause))):
            return _tunnel_refused(int(status[1]))
        if isinstance(cause, ssl.SSLCertVerificationError):
            why = cause.verify_message.rstrip(".")
            if at_proxy:
                return ProxyFailed(f"it is not trusted ({why})")
            return WrongName(why) if cause.verify_code in _NAME_MISMATCHES else Untrusted(why)
        if isinstance(cause, ssl.SSLError):
            return failed(f"TLS failed ({cause.reason})")
        if isinstance(cause, OSError) and cause.strerror and cause.errno:
            return failed(str(cause.strerror))
        wrapped = (each for each in cause.args if isinstance(each, BaseException))
        cause = cause.__cause__ or cause.__context__ or next(wrapped, None)
    return ProxyFailed("it opened no tunnel") if at_proxy else NoReply("the connection failed")


def _tunnel_refused(status: int) -> NoReply:
    if status >= 500:
        return NoReply(f"the proxy could not reach it (HTTP {status})")
    why = _LOGIN_REFUSED if status in (401, 407) else "it does not allow that address"
    return ProxyFailed(f"{why} (HTTP {status})")


def agent_proxy(root: Root, agent: Agent, url: str) -> Proxy | None:
    """The environment is the unit's. That of whoever runs this command does not count."""
    environment = {**_given_to_every_unit(root), **agent.unit.environment}
    # A plain kubelet needs no permission to use a proxy.
    if agent.profile.has_password and not _is_allowed(agent, environment):
        return None
    if not (chosen := proxy_for(url, environment)):
        return None
    try:
        parts = urlsplit(chosen)
        default_port, port = _DEFAULT_PORTS[parts.scheme], parts.port
        if not parts.hostname:
            raise ValueError
    except (ValueError, KeyError):
        raise Problem(
            "server-unreachable",
            f"HTTPS_PROXY of {agent.unit.name} is not an http, https or socks5 address.",
            "Correct it in the unit's environment file.",
            TRY_LATER,
        ) from None
    context = None
    if parts.scheme == "https":
        authorities = trust.host_authorities(root, agent)
        no_authorities = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context = trust.tls_context(authorities) if authorities else no_authorities
    netloc = parts.netloc if port else f"{parts.netloc.rstrip(':')}:{default_port}"
    return Proxy(f"{parts.scheme}://{netloc}", context)


def proxy_problem(agent: Agent, proxy: Proxy | None, url: str, failure: ProxyFailed) -> Problem:
    return Problem(
        "server-unreachable",
        f"The proxy {proxy!r} cannot be used, so {url} was not asked: {failure}.",
        f"Check the proxy, and its address and login in HTTPS_PROXY of {agent.unit.name}. Special "
        "characters in a password must be percent-encoded. To go round the proxy, add the server "
        "to NO_PROXY. After a change, restart that unit.",
        TRY_LATER,
    )


def proxy_for(url: str, environment: Mapping[str, str]) -> str:
    """The proxy's URL by the rules of Go's httpproxy, or an empty string for a direct way."""
    proxy = environment.get("HTTPS_PROXY") or environment.get("https_proxy")
    exceptions = environment.get("NO_PROXY") or environment.get("no_proxy", "")
    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or 443
    address = _address(host)
    if not proxy or host == "localhost" or (address and address.is_loopback):
        return ""
    if any(_covers(entry.strip(), host, port) for entry in exceptions.lower().split(",")):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY is for this host and port."""
    if entry == "*":
        return True
    address = _address(host)
    with suppress(ValueError):
        network = ipaddress.ip_network(entry, strict=False)
        return address is not None and address in network
    name, colon, only_port = entry.rpartition(":")
    if not colon:
        name = entry
    elif only_port not in ("", str(port)):
        return False
    if address:
        return address == _address(name.strip("[]"))
    if name.startswith((".", "*.")):  # Subdomains only.
        return host.endswith(name.removeprefix("*"))
    return bool(name) and (host == name or host.endswith(f".{name}"))


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_allowed(agent: Agent, environment: Mapping[str, str]) -> bool:
    variable = agent.profile.variable("AGENT_HTTP_PROXY_ALLOWED")
    try:
        return parse_switch(variable, environment.get(variable, "false"))
    except Refused:
        return False


def _given_to_every_unit(root: Root) -> dict[str, str]:
    """systemd's DefaultEnvironment, which is where some hosts set their proxy."""
    if not root.is_host:
        return {}
    try:
        shown = process.run(["systemctl", "show-environment"], Deadline(10)).stdout
    except process.ProgramError:
        return {}
    pairs = (line.partition("=")[::2] for line in shown.decode(errors="replace").splitlines())
    # A value with a character that is special to a shell, such as *, is shown as $'value'.
    return {name: value[2:-1] if value.startswith("$'") else value for name, value in pairs}
