"""Requests to the API server, whichever way it is reached: through kubectl, or from a pod."""

import gzip
import json
import os
import re
import shlex
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from nodepw_agent.findings import Problem
from nodepw_agent.host.deadline import Deadline

Document = dict[str, Any]

SECONDS = 120
_JSON = "application/json"
_COMMAND = re.compile(r"nodepw-agent cluster [a-z]+|kubectl get")


class KubectlFailed(Problem):
    """`reason` is the API server's word for the failure, such as NotFound, or is empty."""

    def __init__(self, said: str, reason: str = "", retry_after: int = 0) -> None:
        fix = "Check that `kubectl get nodes` works with the same kubeconfig and context."
        if reason == "Forbidden":
            fix = (
                "Use a context that has the right which the message names. "
                "docs/reference/cluster-commands.md has a role for each command."
            )
        elif reason == "BadRequest":
            fix = "Correct what the message names. A selector looks like pool=a,zone!=b."
        super().__init__("kubectl-failed", f"kubectl failed: {said}.", fix)
        self.said, self.reason = said, reason
        self.retry_after = retry_after  # Seconds, if a busy server asked us to come back.


class ApiClient(ABC):
    """Threads may share it. Connections are kept until the end of the `with` block."""

    def __init__(self, server: str, server_path: str = "", flags: Sequence[str] = ()) -> None:
        """`flags` are what another command needs in order to reach the same cluster."""
        self._server, self.server_path, self._flags = server, server_path, flags
        self._idle: deque[HTTPConnection] = deque()
        self.timeout: float = SECONDS  # For an answer.
        self.patience: float = SECONDS  # For how long a busy server is asked again.

    @abstractmethod
    def _connect(self) -> HTTPConnection: ...

    def _credentials(self) -> dict[str, str]:
        """Headers for each request."""
        return {}

    def __exit__(self, *_failure: object) -> None:
        self.close()

    def close(self) -> None:
        """A later request connects anew."""
        while self._idle:
            self._idle.pop().close()

    def request(
        self, method: str, path: str, body: Document | None = None, accept: str = _JSON
    ) -> Document:
        """One API request. Like kubectl, it tries again when a busy server asks for that."""
        deadline = Deadline(self.patience)
        while True:
            try:
                with self._exchange(method, path, body, accept) as reply:
                    return self._document(reply)
            except KubectlFailed as failure:
                if not (failure.retry_after and deadline.pause(failure.retry_after)):
                    raise

    def find(self, path: str) -> Document | None:
        """The object at this API path, or None if there is none."""
        try:
            return self.request("GET", path)
        except KubectlFailed as failure:
            if failure.reason != "NotFound":
                raise
            return None

    def stream(self, path: str) -> Iterator[Document]:
        """The events of a watch, as they come."""
        with self._exchange("GET", path, None, _JSON, encoding="identity") as reply:
            if reply.status != 200:
                self._document(reply)
            for line in reply:
                event = _parsed(line)
                if "type" not in event or not isinstance(event.get("object"), dict):
                    raise self._failure(line, reply)
                if event["type"] == "ERROR":
                    raise self._failure(json.dumps(event["object"]).encode(), reply)
                yield event

    def command(self, *words: str) -> str:
        """A command line for the same cluster, to offer as a fix."""
        return shlex.join([*words, *self._flags])

    def aimed(self, advice: str) -> str:
        """Shared advice, with its commands pointed at the same cluster."""
        flags = "".join(f" {shlex.quote(flag)}" for flag in self._flags)
        return _COMMAND.sub(lambda command: command[0] + flags, advice)

    @contextmanager
    def _exchange(
        self, method: str, path: str, body: Document | None, accept: str, encoding: str = "gzip"
    ) -> Iterator[HTTPResponse]:
        headers = {"Accept": accept, "Accept-Encoding": encoding, "Content-Type": _JSON}
        headers |= self._credentials()
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        reply = None
        try:
            content = json.dumps(body).encode() if body else None
            connection.request(method, self.server_path + path, content, headers)
            reply = connection.getresponse()
            yield reply
        except TimeoutError:
            said = f"the API server did not answer within {self.timeout:.0f} s"
            raise KubectlFailed(said) from None
        except OSError as failure:
            raise self._unreachable(failure.strerror or str(failure)) from None
        except (EOFError, zlib.error, HTTPException):
            raise KubectlFailed("the API server's answer broke off") from None
        finally:
            if reply and reply.isclosed():  # It was read to its end.
                self._idle.append(connection)
            else:
                connection.close()

    def _document(self, reply: HTTPResponse) -> Document:
        content = reply.read()
        if reply.getheader("Content-Encoding") == "gzip":
            content = gzip.decompress(content)
        if reply.status < 300 and "kind" in (document := _parsed(content)):
            return document
        raise self._failure(content, reply)

    def _failure(self, content: bytes, reply: HTTPResponse) -> KubectlFailed:
        asked, pause = reply.getheader("Retry-After", ""), 0
        if reply.status == 429 or (reply.status >= 500 and asked):
            pause = max(1, int(asked)) if re.fullmatch(r"\d\d?", asked) else 1
        if "kind" in (status := _parsed(content)):
            said = one_line(str(status.get("message") or f"HTTP {reply.status}"))
            return KubectlFailed(said, str(status.get("reason", "")), pause)
        # The proxy's own complaint, or a page from something in front of the API server.
        said = one_line(content[:300].decode(errors="replace")) or f"HTTP {reply.status}"
        return self._unreachable(said, pause)

    def _unreachable(self, cause: str, retry_after: int = 0) -> KubectlFailed:
        said = f"The connection to the server {self._server} failed: {cause}"
        return KubectlFailed(said, retry_after=retry_after)


def is_in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def one_line(text: str) -> str:
    """Text from the cluster, cut down so that it can end one of our sentences."""
    return " ".join(text.split())[:500].rstrip(". ")


def _parsed(content: bytes) -> Document:
    """Empty, unless it is a JSON object."""
    try:
        document = json.loads(content)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
