"""What the advice of `audit`, `status` and `repair` has in common. Remedies are in causes.py."""

import difflib
import json
from collections.abc import Sequence
from functools import cached_property

from nodepw_agent import causes
from nodepw_agent.agent.names import only_domain_differs, split_id
from nodepw_agent.causes import Cause, KnownNode, remedy
from nodepw_agent.cluster import model
from nodepw_agent.cluster.api import ApiClient, KubectlFailed, list_objects
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.model import (
    ClusterNode,
    SecretName,
    blocking_webhook,
    list_node_names,
    read_nodes,
)
from nodepw_agent.findings import Finding, Fix, error, kubectl_command, warning

_ADMISSION = "/apis/admissionregistration.k8s.io/v1"


def known_node(node: ClusterNode) -> KnownNode:
    """What a remedy needs to know of it."""
    return KnownNode(
        node.name,
        # A kubelet that reports "not Ready" may still be running, or may have just stopped.
        ready=None if node.kubelet_in_touch and not node.ready else node.ready,
        is_server=node.is_server,
        is_windows=node.is_windows,
        is_etcd=node.is_etcd,
        provider_id=node.provider_id,
        is_cordoned=node.is_cordoned,
        distros=(node.distro,) if node.distro else (),
        may_heal=bool(node.report),
    )


def reported_refusal(node: ClusterNode) -> Cause | None:
    """Why the server refuses the node, by its own last report. None if it reports no refusal."""
    if not node.report or node.report.accepted is not False:
        return None
    code = node.report.refusal or causes.MISMATCH.code
    return causes.cause_with_code(code) or causes.UNEXPLAINED_REFUSAL


def cannot_create(failure: KubectlFailed, kubectl: ApiClient | None = None) -> Finding:
    if webhook := blocking_webhook(failure.said):
        objects = _configurations(kubectl, webhook) if kubectl else []
        where = f" (in {' and '.join(objects)})" if objects else ""
        fix = remedy(causes.WEBHOOK, KnownNode())
        # One that answers, and says no, is not helped by a failure policy.
        if objects and "failed calling webhook" in failure.said:
            fix = _set_aside(webhook, objects)
        return error(
            "webhook-blocks-secret",
            f"The webhook {webhook}{where} keeps node password Secrets from being created: "
            f"{failure.said}.",
            fix,
        )
    return error(
        "secret-create-refused",
        f"A node password Secret cannot be created: {failure.said}.",
        remedy(causes.CREATE_REFUSED, KnownNode()),
    )


def _configurations(kubectl: ApiClient, webhook: str) -> list[str]:
    """KIND/NAME of each object that has this webhook, and refuses requests when it is down."""
    try:
        return [
            f"{kind}/{each['metadata']['name']}"
            for kind in ("mutatingwebhookconfiguration", "validatingwebhookconfiguration")
            for each in list_objects(kubectl, f"{_ADMISSION}/{kind}s")
            for hook in each.get("webhooks") or ()
            if hook["name"] == webhook and hook.get("failurePolicy") != "Ignore"
        ]
    except KubectlFailed:
        return []  # The general advice needs no right to list them.


def _set_aside(webhook: str, objects: Sequence[str]) -> Fix:
    def with_policy(policy: str) -> Fix:
        patch = json.dumps({"webhooks": [{"name": webhook, "failurePolicy": policy}]})
        return ("  ", kubectl_command("patch", *objects, "--patch", patch))

    return causes.lines(
        "Delete no Secret while this lasts: it could not be created again. Bring the webhook's "
        "service back. If that needs the refused nodes, set the webhook aside, so that what it "
        "would check is let through while it is down:",
        with_policy("Ignore"),
        "Then run this again. Once its service is back, put it back:",
        with_policy("Fail"),
    )


# A name that the cluster does not know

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
