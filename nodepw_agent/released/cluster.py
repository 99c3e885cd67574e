"""Released names of `nodepw_agent.cluster` that have no caller any more."""

from collections.abc import Iterator, Mapping

from nodepw_agent.cluster import events
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.wording import parse_time
from nodepw_agent.findings import Finding
from nodepw_agent.supervisor.server_errors import CORRUPT_HASH, VERIFYING, error_in

NOTHING_TO_DO = "Nothing to do."


def validation_findings(kubectl: Kubectl, secrets_created: Mapping[str, str]) -> Iterator[Finding]:
    for failure in events.read_failures(kubectl):
        created = secrets_created.get(failure.node)
        yield events.judge(kubectl, failure, parse_time(created) if created else None, None)


def stop_and_repair(node: str) -> str:
    return (
        "stop the agent, and once the Node is not Ready run on a server: "
        f"nodepw-agent cluster repair {node} --yes"
    )


def blames_stored_hash(said: str) -> bool:
    """Takes the server's whole message, or its reason alone."""
    return CORRUPT_HASH in (error_in(said), error_in(f"{VERIFYING[0]} {said}"))
