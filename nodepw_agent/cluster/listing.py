"""Listing a page at a time, so that a large cluster is never in memory whole, and watching."""

from collections.abc import Iterator
from urllib.parse import urlencode

from nodepw_agent.cluster.api import ApiClient, Document, KubectlFailed

_AS_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
_NAMES_PER_PAGE = 4000
_OBJECTS_PER_PAGE = 100


def list_objects(
    kubectl: ApiClient, path: str, field_selector: str = "", label_selector: str = ""
) -> Iterator[Document]:
    return Listing(kubectl, path, field_selector, label_selector).objects()


class Listing:
    """The objects as they are now, and then their changes."""

    def __init__(
        self, kubectl: ApiClient, path: str, field_selector: str = "", label_selector: str = ""
    ) -> None:
        self._kubectl, self._path = kubectl, path
        self._selectors = {"fieldSelector": field_selector, "labelSelector": label_selector}
        self._version = ""

    def objects(self) -> Iterator[Document]:
        query = {"limit": str(_OBJECTS_PER_PAGE), **self._selectors}
        for page in _pages(self._kubectl, self._path, query, "application/json"):
            self._version = page.get("metadata", {}).get("resourceVersion", "")
            yield from page.pop("items", None) or []

    def changes(self, seconds: int) -> Iterator[tuple[Document, bool]]:
        """Each object that changes within that time, and whether it has left the listing.

        It goes on from where the last call, or `objects`, ended.
        """
        query = {
            "watch": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
            "allowWatchBookmarks": "true",  # Or the version expires while none of ours changes.
            **self._selectors,
        }
        for event in self._kubectl.stream(f"{self._path}?{urlencode(query)}"):
            if event["type"] != "BOOKMARK":
                yield event["object"], event["type"] == "DELETED"
            self._version = event["object"]["metadata"]["resourceVersion"]


def list_names(kubectl: ApiClient, path: str) -> list[str]:
    """Downloads no metadata, which is where `kubectl apply` keeps a copy of a Secret's data."""
    names: list[str] = []
    query = {"limit": str(_NAMES_PER_PAGE), "includeObject": "None"}
    for table in _pages(kubectl, path, query, _AS_TABLE):
        if table["kind"] != "Table":
            raise KubectlFailed("the API server did not answer with a table of names")
        names += [str(row["cells"][0]) for row in table.get("rows") or []]
    return names


def _pages(kubectl: ApiClient, path: str, query: dict[str, str], accept: str) -> Iterator[Document]:
    while True:
        page = kubectl.request("GET", f"{path}?{urlencode(query)}", accept=accept)
        yield page
        if not (token := page.get("metadata", {}).get("continue")):
            return
        query = {**query, "continue": token}
