"""Listing objects' names, and nothing else of them.

Even kubectl's table comes with each object's metadata, where `kubectl apply` keeps a copy of a
Secret's data. Only a request header can turn that off, and only `kubectl proxy` passes one on.
"""

import http.client
import json
import os
import socket
import tempfile
from contextlib import closing
from urllib.parse import urlencode

from nodepw_agent.cluster.kubectl import SECONDS, Document, Kubectl, KubectlFailed

_AS_TABLE = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
_PAGE = 4000


def list_names(kubectl: Kubectl, path: str) -> list[str]:
    names: list[str] = []
    query = {"includeObject": "None", "limit": str(_PAGE)}
    # The directory is private, since whoever reaches the socket acts with our credentials.
    with tempfile.TemporaryDirectory(dir=_short_temporary_directory()) as directory:
        address = os.path.join(directory, "socket")
        with kubectl.proxy(address, path):
            while True:
                table = _get(address, f"{kubectl.server_path}{path}?{urlencode(query)}")
                names += [str(row["cells"][0]) for row in table.get("rows") or []]
                if not (token := table.get("metadata", {}).get("continue")):
                    return names
                query["continue"] = token


def _short_temporary_directory() -> str:
    """A socket's path may have about 100 bytes."""
    usual = tempfile.gettempdir()
    return usual if len(usual) < 70 else "/tmp"


def _get(address: str, path: str) -> Document:
    try:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(SECONDS)
            connection.sock.connect(address)
            connection.request("GET", path, headers=_AS_TABLE)
            reply = connection.getresponse()
            body = reply.read()
    except (OSError, http.client.HTTPException):
        raise KubectlFailed("its proxy gave no answer") from None
    try:
        document = dict(json.loads(body))
    except (ValueError, TypeError):
        document = {}
    if reply.status != 200 or document.get("kind") != "Table":
        said = document.get("message") or f"the API server did not answer (HTTP {reply.status})"
        raise KubectlFailed(str(said)[:500], str(document.get("reason", "")))
    return document
