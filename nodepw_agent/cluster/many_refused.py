"""Several names that may all be refused, as after an etcd restore. `audit` gives one command."""

from collections.abc import Iterable, Iterator, Sequence

from nodepw_agent.cluster import advice
from nodepw_agent.cluster.api import ApiClient
from nodepw_agent.cluster.causes import NameFacts, secret_is_at_fault
from nodepw_agent.cluster.choice import is_down_agent, is_down_for
from nodepw_agent.cluster.wording import age, duration, some_of
from nodepw_agent.findings import Finding, warning

_SECONDS = 60  # Sooner than this, a node may simply be rebooting, or joining.


def select(all_facts: Iterable[NameFacts], by_name: bool) -> dict[str, NameFacts]:
    """The names that the command covers. None if it would be one, which gets its own advice."""

    def is_covered(facts: NameFacts) -> bool:
        if not facts.secret_created:
            return False
        if facts.node:
            return is_down_agent(facts.node) if by_name else is_down_for(facts.node, _SECONDS)
        return by_name or age(facts.secret_created) >= _SECONDS

    covered = {facts.name: facts for facts in all_facts if is_covered(facts)}
    return covered if len(covered) > 1 else {}


def without_own_command(facts: NameFacts, finding: Finding) -> Finding:
    is_mended = finding.code in ("orphan-secret", *advice.STALE_SECRET_CODES) or (
        finding.code == "node-rejected" and facts.node and secret_is_at_fault(facts.node)
    )
    if is_mended and finding.fix:
        return finding._replace(fix="See secret-may-be-stale below, which covers this name.")
    return finding


def awaited(all_facts: Iterable[NameFacts]) -> tuple[set[str], list[Finding]]:
    """Several down agents with no Secret, as a repair of many leaves them, share one finding."""
    names = [f.name for f in all_facts if f.node and is_down_agent(f.node) and not f.secrets]
    if len(names) < 2:
        return set(), []
    message = (
        f"{len(names)} agents are down and have no Secret, so whoever has the token can take "
        f"their names: {some_of(names)}."
    )
    fix = "Each agent creates its own at its next start or retry. Start those that are stopped."
    return set(names), [warning("missing-secret", message, fix)]


def closing(
    kubectl: ApiClient, many: Sequence[NameFacts], by_name: bool, can_create: bool | None
) -> Iterator[Finding]:
    if not many:
        return
    names = [facts.name for facts in many]
    message = (
        f"{len(many)} names have a Secret, and an agent's Node that is down or no Node: "
        f"{some_of(names)}. After an etcd restore or a re-image, such machines are refused for "
        "their passwords. The cluster cannot tell that from being switched off: only the agents' "
        "and the servers' logs show a refusal."
    )
    orphans = [] if all(facts.node for facts in many) else ["--orphans"]
    selection = names if by_name else ["--down-for", duration(_SECONDS), *orphans]
    fix = (
        "If they are refused, delete their Secrets. The next agent to use each name registers its "
        "password, and until then any holder of the join token can. To read the plan first, leave "
        f"out --yes:\n  {advice.repair_command(kubectl, *selection)}"
    )
    if can_create is False:
        fix = "Keep the Secrets for now: they could not be created again. Mend that first."
    yield warning("secret-may-be-stale", message, fix)
