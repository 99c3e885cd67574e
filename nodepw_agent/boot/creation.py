"""Whether a password may be made now, and from what."""

from nodepw_agent.agent import names
from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.boot.derive import fetch_seed
from nodepw_agent.boot.save import unavailable_finding
from nodepw_agent.config import CONFIG_FILE
from nodepw_agent.findings import TRY_LATER, Finding, Problem
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.durability import missing_mount
from nodepw_agent.host.root import Root
from nodepw_agent.identity import derive_identity
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import Fresh, current_plan, repeats_another_machine
from nodepw_agent.seeds.base import Skipped


def new_identity(
    root: Root,
    observation: Observation,
    deadline: Deadline,
    name_patience: Deadline,
    findings: list[Finding],
) -> Fresh | None:
    """The seed's identity, or None if a random one is right. Raises if neither may be used yet."""
    seed = observation.setup.require_valid().seed
    for reading in observation.unavailable:
        finding = unavailable_finding(reading)
        raise Problem(finding.code, finding.message, finding.fix, TRY_LATER)
    for path in (PASSWORD_FILE, CONFIG_FILE):
        if point := missing_mount(root, path):
            message = f"{root.shown(path)} is on {point}, which is not mounted."
            raise Problem("not-mounted", message, f"Mount {point}.", TRY_LATER)
    naming = current_plan(observation).naming
    is_nameless = observation.agent.name_source == "hostname" and names.is_placeholder(
        naming.chosen
    )
    if is_nameless and name_patience.remaining:
        message = f"The host name is still {naming.chosen or 'unset'}."
        raise Problem("name-placeholder", message, "Give the host a name.", TRY_LATER)
    try:
        secret = fetch_seed(root, observation, seed, naming.chosen, deadline, patient=True)
    except Skipped as skipped:
        findings.append(skipped.finding._replace(severity="warning"))
        return None
    identity = secret and derive_identity(secret.value, observation.machine)
    # A seed that came with a cloned disk would make two machines one Node.
    if not identity or (
        seed.scope == "node" and repeats_another_machine(observation, identity.password)
    ):
        return None
    return Fresh(identity, derived=True)
