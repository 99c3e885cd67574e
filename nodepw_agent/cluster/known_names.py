"""The node names that a cluster knows, and which of them a name that it does not know may mean."""

import difflib
from functools import cached_property

from nodepw_agent.agent.names import only_domain_differs, split_id
from nodepw_agent.cluster import model
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.model import SecretName, list_node_names, read_nodes
from nodepw_agent.findings import Finding, kubectl_command, warning

_MOST_SUGGESTED = 3
# Each search goes through all the names, and a wrong inventory may have thousands to search for.
_MOST_SEARCHES = 10


class KnownNames:
    """Lists nothing until it is asked, since most commands name only nodes that exist."""

    def __init__(self, kubectl: Kubectl, *, with_secrets: bool = True) -> None:
        self._kubectl, self._with_secrets = kubectl, with_secrets
        self._searches = 0

    @cached_property
    def names(self) -> set[str]:
        return {*list_node_names(self._kubectl), *(name.node for name in self._secrets)}

    @cached_property
    def distros_of_secrets(self) -> list[str]:
        return sorted({name.distro for name in self._secrets})

    @cached_property
    def distros_of_nodes(self) -> list[str]:
        return sorted({node.distro for node in read_nodes(self._kubectl).values() if node.distro})

    def same_host(self, name: str) -> list[str]:
        """Names that differ from this one only in their domain or their id."""
        base = split_id(name)[0]
        candidates = self._by_host.get(base.partition(".")[0], ())
        return [each for each in candidates if only_domain_differs(base, split_id(each)[0])]

    def suggestion(self, name: str) -> str:
        """A sentence to append, or nothing."""
        self._searches += 1
        if self._searches > _MOST_SEARCHES:
            return ""
        near = self.same_host(name) or difflib.get_close_matches(name, self.names, _MOST_SUGGESTED)
        return f" Did you mean {' or '.join(near[:_MOST_SUGGESTED])}?" if near else ""

    def unknown(self, name: str) -> Finding:
        missing = "no Node and no password Secret" if self._with_secrets else "no Node"
        return warning(
            "name-unknown",
            f"The cluster has {missing} called {name}.{self.suggestion(name)}",
            (
                "Check the context, and the name: it is the agent's node-name, or else the host "
                "name. The cluster's names are listed by: ",
                kubectl_command("get", "nodes"),
            ),
        )

    @cached_property
    def _secrets(self) -> list[SecretName]:
        return model.list_secret_names(self._kubectl) if self._with_secrets else []

    @cached_property
    def _by_host(self) -> dict[str, list[str]]:
        hosts: dict[str, list[str]] = {}
        for name in sorted(self.names):
            hosts.setdefault(split_id(name)[0].partition(".")[0], []).append(name)
        return hosts
