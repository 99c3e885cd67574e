"""What `audit`, `status` and `repair` tell causes.py of a Node, and make of a blocked Secret."""

import json
from collections.abc import Sequence

from nodepw_agent import causes
from nodepw_agent.causes import Cause, KnownNode, remedy
from nodepw_agent.cluster.api import ApiClient, KubectlFailed, list_objects
from nodepw_agent.cluster.model import ClusterNode, blocking_webhook
from nodepw_agent.findings import Finding, Fix, error, kubectl_command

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
