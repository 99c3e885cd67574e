"""The events in which servers report on a password that they checked after admitting the node."""

from collections.abc import Iterator, Mapping

from nodepw_agent.cluster.kubectl import Document, Kubectl
from nodepw_agent.cluster.password_secrets import blocking_webhook
from nodepw_agent.findings import Finding, error, info, warning
from nodepw_agent.supervisor import advice
from nodepw_agent.supervisor.server_errors import blames_stored_hash

_FAILED = "NodePasswordValidationFailed"
_COMPLETE = "NodePasswordValidationComplete"
_NEWER_SECRET = "Its Secret is newer than that: `nodepw-agent check` there says if this is over."


def validation_findings(kubectl: Kubectl, secrets_created: Mapping[str, str]) -> Iterator[Finding]:
    """One for each node and cause. `secrets_created` has the time of each node's Secret."""
    events = kubectl.get("events", "--all-namespaces", "--field-selector=involvedObject.kind=Node")
    # Times are in whole seconds. Within one, success is the later: it ends the retries.
    events.sort(key=lambda event: (_last_seen(event), event.get("reason") == _COMPLETE))
    failures: dict[str, dict[str, tuple[Finding, int]]] = {}
    for event in events:
        node = event["involvedObject"].get("name", "")
        causes = failures.setdefault(node, {})
        if event.get("reason") == _COMPLETE:
            for code, (finding, count) in causes.items():
                causes[code] = _settled(finding), count
        elif event.get("reason") == _FAILED:
            finding = _judge(kubectl, node, event.get("message", "").partition("failed: ")[2])
            if finding.severity != "info" and secrets_created.get(node, "") > _last_seen(event):
                # No proof of a repair: a starting server re-creates Secrets with the same hash.
                finding = finding._replace(message=f"{finding.message} {_NEWER_SECRET}")
            count = (event.get("series") or {}).get("count") or event.get("count") or 1
            causes[finding.code] = finding, count + causes.get(finding.code, (finding, 0))[1]
    for causes in failures.values():
        for finding, count in causes.values():
            yield finding._replace(message=f"{finding.message} Events: {count}.")


def _judge(kubectl: Kubectl, node: str, cause: str) -> Finding:
    failed = f"The validation of {node}'s password failed: {cause[:500] or 'no cause is given'}."
    repair = kubectl.command("nodepw-agent", "cluster", "repair", node, "--yes")
    if "hash does not match" in cause:
        return error("password-mismatch", failed, advice.drop_stale_secret(repair))
    if blocking_webhook(cause):
        return error("webhook-blocks-secret", failed, advice.MEND_WEBHOOK)
    if "already exists" in cause:
        harmless = "That is harmless: the server's cache was behind, and it tries again."
        return info("secret-cache-race", f"{failed} {harmless}", advice.NOTHING_TO_DO)
    if blames_stored_hash(cause):
        return error("corrupt-hash", failed, advice.drop_stale_secret(repair))
    if "is forbidden" in cause:
        return error("secret-create-refused", failed, advice.MEND_POLICY)
    return warning("apiserver-transient", failed, advice.WAIT_FOR_API)


def _settled(finding: Finding) -> Finding:
    if finding.severity == "info":
        return finding
    return finding._replace(
        severity="info",
        message=f"{finding.message} A later validation succeeded.",
        fix=advice.NOTHING_TO_DO,
    )


def _last_seen(event: Document) -> str:
    """In UTC, to the second, written so that text order is time order."""
    moment = (
        (event.get("series") or {}).get("lastObservedTime")
        or event.get("lastTimestamp")
        or event.get("eventTime")
        or event["metadata"]["creationTimestamp"]
    )
    return f"{moment[:19]}Z"
