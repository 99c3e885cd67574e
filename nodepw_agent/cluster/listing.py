"""Listing a page at a time, so that a large cluster is never in memory whole."""

from collections.abc import Iterator
from urllib.parse import urlencode

from nodepw_agent.cluster.kubectl import Document, Kubectl, KubectlFailed

_AS_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
_NAMES_PER_PAGE = 4000
_OBJECTS_PER_PAGE = 250


def list_objects(
    kubectl: Kubectl, path: str, field_selector: str = "", label_selector: str = ""
) -> Iterator[Document]:
    query = {
        "limit": str(_OBJECTS_PER_PAGE),
        "fieldSelector": field_selector,
        "labelSelector": label_selector,
    }
    for page in _pages(kubectl, path, query, "application/json"):
        yield from page.pop("items", None) or []


def list_names(kubectl: Kubectl, path: str) -> list[str]:
    """Downloads no metadata, which is where `kubectl apply` keeps a copy of a Secret's data."""
    names: list[str] = []
    query = {"limit": str(_NAMES_PER_PAGE), "includeObject": "None"}
    for table in _pages(kubectl, path, query, _AS_TABLE):
        if table["kind"] != "Table":
            raise KubectlFailed("the API server did not answer with a table of names")
        names += [str(row["cells"][0]) for row in table.get("rows") or []]
    return names


def _pages(kubectl: Kubectl, path: str, query: dict[str, str], accept: str) -> Iterator[Document]:
    while True:
        page = kubectl.request("GET", f"{path}?{urlencode(query)}", accept=accept)
        yield page
        if not (token := page.get("metadata", {}).get("continue")):
            return
        query = {**query, "continue": token}
