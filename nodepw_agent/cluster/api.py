"""Requests to the API server, whichever way it is reached: through kubectl, or from a pod."""

import json
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlencode

from urllib3 import BaseHTTPResponse, HTTPConnectionPool, HTTPSConnectionPool, Retry
from urllib3.exceptions import HTTPError, MaxRetryError, ReadTimeoutError

from nodepw_agent import __version__
from nodepw_agent.findings import NO_AIM, Aim, Fix, Problem, kubectl_command
from nodepw_agent.host import files

Document = dict[str, Any]
T = TypeVar("T")
R = TypeVar("R")

SECONDS = 120
# Enough to hide a laptop's round trips, and few enough to be no burden on the API server.
REQUESTS_AT_ONCE = 16
ACCOUNT_DIRECTORY = "/var/run/secrets/kubernetes.io/serviceaccount"

_JSON = "application/json"
_AS_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
_NAMES_PER_PAGE = 4000
_OBJECTS_PER_PAGE = 100
# As kubectl does. A request whose answer was lost is not repeated: it may have taken effect.
_WHILE_BUSY = Retry(
    total=10,
    connect=0,
    read=False,
    other=0,
    allowed_methods=None,
    status_forcelist=[429],
    backoff_factor=0.5,
    backoff_max=12,
    retry_after_max=12,
    raise_on_status=False,
)


class KubectlFailed(Problem):
    """`reason` is the API server's word for the failure, such as NotFound, or is empty."""

    def __init__(self, said: str, reason: str = "") -> None:
        fix: Fix = ("Check that this works: ", kubectl_command("get", "nodes"))
        if reason == "Forbidden":
            fix = (
                "Use a context that has the right which the message names. "
                "docs/reference/cluster-commands.md has a role for each command."
            )
        elif reason == "BadRequest":
            fix = "Correct what the message names. A selector looks like pool=a,zone!=b."
        super().__init__("kubectl-failed", f"kubectl failed: {said}.", fix)
        self.said, self.reason = said, reason


class ApiClient(ABC):
    """Threads may share it. Connections are kept until the end of the `with` block."""

    def __init__(self, server: str, server_path: str = "", aim: Aim = NO_AIM) -> None:
        self._server, self._server_path, self.aim = server, server_path, aim
        self._pool: HTTPConnectionPool | None = None
        self._opening = threading.Lock()
        self.timeout: float = SECONDS  # For an answer.
        self.was_busy = False  # Set whenever a request had to be sent again.

    @abstractmethod
    def _open_pool(self) -> HTTPConnectionPool: ...

    def _credentials(self) -> dict[str, str]:
        """Headers for each request."""
        return {}

    def __exit__(self, *_failure: object) -> None:
        self.close()

    def close(self) -> None:
        """A later request connects anew."""
        if self._pool:
            self._pool.close()
        self._pool = None

    def request(
        self, method: str, path: str, body: Document | None = None, accept: str = _JSON
    ) -> Document:
        """One API request. It is sent again when a busy server asks for that."""
        content = json.dumps(body).encode() if body else None
        headers = {"Accept": accept, "Accept-Encoding": "gzip"}
        with self._explaining_failures():
            reply = self._send(method, path, headers, body=content, retries=_WHILE_BUSY)
        if reply.retries and reply.retries.history:
            self.was_busy = True
        if reply.status < 300 and "kind" in (document := _parsed(reply.data)):
            return document
        raise self._refusal(reply.data, reply.status)

    def find(self, path: str) -> Document | None:
        """The object at this API path, or None if there is none."""
        try:
            return self.request("GET", path)
        except KubectlFailed as failure:
            if failure.reason != "NotFound":
                raise
            return None

    def watch(self, path: str, version: str, seconds: int) -> Iterator[tuple[str, Document]]:
        """The kind and the object of each event after that version, for that long."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(seconds),
            "allowWatchBookmarks": "true",  # Or the version expires while nothing changes.
        }
        path, headers = f"{path}?{urlencode(query)}", {"Accept": _JSON}
        with (
            self._explaining_failures(),
            self._send("GET", path, headers, retries=False, preload_content=False) as reply,
        ):
            if reply.status != 200:
                raise self._refusal(reply.data, reply.status)
            for line in reply:
                event = _parsed(line)
                if "type" not in event or not isinstance(event.get("object"), dict):
                    raise self._refusal(line, reply.status)
                if event["type"] == "ERROR":
                    raise self._refusal(json.dumps(event["object"]).encode(), reply.status)
                yield event["type"], event["object"]

    def _send(
        self, method: str, path: str, headers: dict[str, str], **options: Any
    ) -> BaseHTTPResponse:
        with self._opening:
            pool = self._pool = self._pool or self._open_pool()
        return pool.urlopen(
            method,
            self._server_path + path,
            headers={"Content-Type": _JSON, **headers, **self._credentials()},
            timeout=self.timeout,
            redirect=False,
            **options,
        )

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except ReadTimeoutError:
            said = f"the API server did not answer within {self.timeout:.0f} s"
            raise KubectlFailed(said) from None
        except HTTPError as failure:
            cause = failure.reason if isinstance(failure, MaxRetryError) else failure
            raise self._unreachable(as_clause(str(cause))) from None

    def _refusal(self, content: bytes, status: int) -> KubectlFailed:
        if "kind" in (document := _parsed(content)):
            said = as_clause(str(document.get("message") or f"HTTP {status}"))
            return KubectlFailed(said, str(document.get("reason", "")))
        # The proxy's own complaint, or a page from something in front of the API server.
        said = as_clause(content[:300].decode(errors="replace"))
        return self._unreachable(said or f"HTTP {status}")

    def _unreachable(self, cause: str) -> KubectlFailed:
        return KubectlFailed(f"The connection to the server {self._server} failed: {cause}")


class ServiceAccount(ApiClient):
    """For a pod with no kubectl. The kubelet renews the token in place, so it is read each time."""

    def __init__(self) -> None:
        self._host = os.environ["KUBERNETES_SERVICE_HOST"]
        port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
        if not (port.isdecimal() and os.path.exists(f"{ACCOUNT_DIRECTORY}/token")):
            raise Problem(
                "kubeconfig-unusable",
                f"There is no kubectl, and this pod has no token in {ACCOUNT_DIRECTORY}, or no "
                "number in KUBERNETES_SERVICE_PORT.",
                "Give the pod a service account, with automountServiceAccountToken: true.",
            )
        self._port = int(port)
        super().__init__(f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}")

    def __str__(self) -> str:
        return "This pod's cluster"

    def _open_pool(self) -> HTTPConnectionPool:
        from nodepw_agent.server.trust import tls_context  # Commands with kubectl need none.

        try:
            context = tls_context(_account_file("ca.crt"))
        except (OSError, ValueError):
            raise KubectlFailed(f"{ACCOUNT_DIRECTORY}/ca.crt holds no certificate") from None
        return HTTPSConnectionPool(
            self._host, self._port, maxsize=REQUESTS_AT_ONCE, ssl_context=context
        )

    def _credentials(self) -> dict[str, str]:
        token = "".join(_account_file("token").decode("ascii", "ignore").split())
        return {"Authorization": f"Bearer {token}", "User-Agent": f"nodepw-agent/{__version__}"}


def is_in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def list_pages(
    kubectl: ApiClient, path: str, field_selector: str = "", label_selector: str = ""
) -> Iterator[Document]:
    """A page at a time, so that a large cluster is never in memory whole."""
    selectors = {"fieldSelector": field_selector, "labelSelector": label_selector}
    return _pages(kubectl, path, {"limit": str(_OBJECTS_PER_PAGE), **selectors}, _JSON)


def list_objects(
    kubectl: ApiClient, path: str, field_selector: str = "", label_selector: str = ""
) -> Iterator[Document]:
    for page in list_pages(kubectl, path, field_selector, label_selector):
        yield from page.pop("items", None) or []


def list_names(kubectl: ApiClient, path: str, label_selector: str = "") -> list[str]:
    """Downloads no metadata, which is where `kubectl apply` keeps a copy of a Secret's data."""
    names: list[str] = []
    query = {
        "limit": str(_NAMES_PER_PAGE),
        "includeObject": "None",
        "labelSelector": label_selector,
    }
    for table in _pages(kubectl, path, query, _AS_TABLE):
        if table["kind"] != "Table":
            raise KubectlFailed("the API server did not answer with a table of names")
        names += [str(row["cells"][0]) for row in table.get("rows") or []]
    return names


def in_parallel(
    action: Callable[[T], R], items: Iterable[T], threads: int = REQUESTS_AT_ONCE
) -> Iterator[R]:
    """`map` in threads. Few items are queued at a time, so a failure stops the rest."""
    pool = ThreadPoolExecutor(threads)
    queued: deque[Future[R]] = deque()
    try:
        for item in items:
            queued.append(pool.submit(action, item))
            if len(queued) > 4 * threads:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a dead server.
        raise
    pool.shutdown()


def as_clause(text: str) -> str:
    """Text from the cluster, cut down so that it can end one of our sentences."""
    return " ".join(text.split())[:500].rstrip(". ")


def _pages(kubectl: ApiClient, path: str, query: dict[str, str], accept: str) -> Iterator[Document]:
    while True:
        page = kubectl.request("GET", f"{path}?{urlencode(query)}", accept=accept)
        yield page
        if not (token := page.get("metadata", {}).get("continue")):
            return
        query = {**query, "continue": token}


def _account_file(name: str) -> bytes:
    path = f"{ACCOUNT_DIRECTORY}/{name}"
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except OSError as failure:
        raise KubectlFailed(f"{path} cannot be read: {files.reason(failure)}") from None


def _parsed(content: bytes) -> Document:
    """Empty, unless it is a JSON object."""
    try:
        document = json.loads(content)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
