"""One HTTPS request, bounded in time and size, which follows no redirect."""

import re
import ssl
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import requests
import socks  # type: ignore[import-untyped]
from requests.adapters import HTTPAdapter
from urllib3 import PoolManager
from urllib3.exceptions import HTTPError, InsecureRequestWarning, ProxyError

from nodepw_agent import __version__
from nodepw_agent.host.deadline import OutOfTime, watchdog

REPLY_LIMIT = 1 << 20
_SECONDS = 10  # The agent's own limit.
_NAME_MISMATCHES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and _IP_ADDRESS_MISMATCH.
# A tunnel's status reaches us only in the text of http.client's error.
_TUNNEL_STATUS = re.compile(r"Tunnel connection failed: (\d{3})")
_PROXY_ERRORS = (ProxyError, socks.ProxyConnectionError)
_LOGIN_REFUSED = "it refuses the user name or password"


class Reply(NamedTuple):
    status: int
    body: bytes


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


DIRECT = Route()


class NoReply(Exception):
    """Its text is ours: the library's own could quote a header."""


class Untrusted(NoReply):
    pass


class WrongName(Untrusted):
    """The certificate is not for the name that was expected."""


class ProxyFailed(NoReply):
    """The proxy is at fault, and the server was never asked."""


def get(
    url: str,
    context: ssl.SSLContext,
    headers: Mapping[str, bytes] = {},
    *,
    keep_200: bool = False,
    route: Route = DIRECT,
) -> Reply:
    """A 200's body is read only on request: the supervisor's may hold a private key."""
    return _send(requests.Request("GET", url, dict(headers)), context, route, keep_200)


def patch(
    url: str, context: ssl.SSLContext, content_type: str, body: bytes, route: Route = DIRECT
) -> Reply:
    request = requests.Request("PATCH", url, {"Content-Type": content_type}, data=body)
    return _send(request, context, route, keep_200=False)


class _Adapter(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext, route: Route) -> None:
        self._route = route
        self._tls: dict[str, Any] = {"ssl_context": context}
        self._tls["server_hostname"] = route.certified_name
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **(options | self._tls))

    def proxy_manager_for(self, proxy: str, **options: Any) -> PoolManager:
        if self._route.proxy and self._route.proxy.context:
            options["proxy_ssl_context"] = _AlwaysVerifying(self._route.proxy.context)
        manager: PoolManager = super().proxy_manager_for(proxy, **options, **self._tls)
        return manager

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """Does nothing, because requests would add its own public CAs to the pinned one."""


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


def _send(
    request: requests.Request, context: ssl.SSLContext, route: Route, keep_200: bool
) -> Reply:
    request.headers["User-Agent"] = f"nodepw-agent/{__version__}"
    adapter, verify = _Adapter(context, route), context.verify_mode != ssl.CERT_NONE
    # The agent leaves name resolution to a SOCKS proxy, which requests spells socks5h.
    proxies = {"https": route.proxy.url.replace("socks5:", "socks5h:", 1)} if route.proxy else {}
    try:
        with watchdog(_SECONDS), warnings.catch_warnings():
            warnings.simplefilter("ignore", InsecureRequestWarning)
            # No Session: it would follow redirects, and read the caller's proxy and .netrc.
            sent = adapter.send(request.prepare(), stream=True, verify=verify, proxies=proxies)
            with sent as response:
                wanted = keep_200 or response.status_code >= 400
                return Reply(response.status_code, _body(response) if wanted else b"")
    except OutOfTime:
        raise NoReply(f"it did not answer within {_SECONDS} s") from None
    except (requests.RequestException, HTTPError, OSError, ValueError) as failure:
        raise _explained(failure) from None
    finally:
        adapter.close()


def _body(response: requests.Response) -> bytes:
    body = b""
    for chunk in response.iter_content(1 << 16):
        if len(body := body + chunk) > REPLY_LIMIT:
            raise NoReply("its reply is larger than 1 MiB")
    return body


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
