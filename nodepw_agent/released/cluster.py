"""Released names of `nodepw_agent.cluster` that have no caller any more."""

from collections.abc import Iterator, Mapping

from nodepw_agent.cluster import events
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.wording import parse_time
from nodepw_agent.findings import Finding


def validation_findings(kubectl: Kubectl, secrets_created: Mapping[str, str]) -> Iterator[Finding]:
    for failure in events.read_failures(kubectl):
        created = secrets_created.get(failure.node)
        yield events.judge(kubectl, failure, parse_time(created) if created else None, None)
