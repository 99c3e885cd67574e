"""One bounded HTTPS request."""

import ssl
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import requests
from requests.adapters import HTTPAdapter

from nodepw_agent.host.deadline import OutOfTime, watchdog

REPLY_LIMIT = 1 << 20
_SECONDS = 10  # The agent's own limit.


class Reply(NamedTuple):
    status: int
    body: bytes


class NoReply(Exception):
    """Its text is ours: the library's own could quote a header."""


class Untrusted(NoReply):
    pass


class _Adapter(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options, ssl_context=self._context)

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """Left alone, requests would add its own public CAs to the pinned one."""


def get(
    url: str, context: ssl.SSLContext, headers: Mapping[str, bytes] = {}, *, keep_200: bool = False
) -> Reply:
    try:
        with watchdog(_SECONDS), requests.Session() as session, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session.trust_env = False  # No proxy and no .netrc from whoever runs us.
            session.mount("https://", _Adapter(context))
            verify = context.verify_mode != ssl.CERT_NONE
            request = session.prepare_request(requests.Request("GET", url, headers=dict(headers)))
            # Straight to the adapter, which knows nothing of redirects.
            with session.get_adapter(url).send(request, stream=True, verify=verify) as response:
                # A 200 from the validating endpoints may carry a private key.
                wanted = keep_200 or response.status_code >= 400
                return Reply(response.status_code, _body(response) if wanted else b"")
    except OutOfTime:
        raise NoReply(f"it did not answer within {_SECONDS} s") from None
    except (requests.RequestException, OSError, ValueError) as failure:
        raise _explained(failure) from None


def _body(response: requests.Response) -> bytes:
    body = b""
    for chunk in response.iter_content(1 << 16):
        if len(body := body + chunk) > REPLY_LIMIT:
            raise NoReply("its reply is larger than 1 MiB")
    return body


def _explained(failure: BaseException) -> NoReply:
    cause: BaseException | None = failure
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Untrusted(cause.verify_message.rstrip("."))
        if isinstance(cause, ssl.SSLError):
            return NoReply(f"TLS failed ({cause.reason})")
        if isinstance(cause, OSError) and cause.strerror and cause.errno:
            return NoReply(str(cause.strerror))
        cause = cause.__cause__ or cause.__context__
    return NoReply("the connection failed")
