"""The identity as it stands, for commands that run while no agent is starting."""

from contextlib import suppress

from nodepw_agent.agent.live import too_large
from nodepw_agent.boot.apply import hide_variable
from nodepw_agent.boot.observe import COMMAND_SECONDS, changing_node
from nodepw_agent.boot.save import save
from nodepw_agent.findings import TRY_LATER, Finding, Problem
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.decision import unavailable_finding
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.ownership import owner_of
from nodepw_agent.policy.plan import Plan, current_plan
from nodepw_agent.policy.records import next_serial
from nodepw_agent.stores.base import StoreError


def current_record(root: Root, observation: Observation) -> Record:
    """The live identity with all that the stores add to it. Raises if there is no password."""
    plan = current_plan(observation)
    if plan.record and plan.record.password:
        return plan.record
    if observation.live.password:
        raise too_large(root.shown(observation.live.effective.path))
    for finding in map(unavailable_finding, observation.unavailable):
        raise Problem(finding.code, finding.message, finding.fix, TRY_LATER)
    raise Problem(
        "no-password",
        "This node has no password, live or stored.",
        f"Start the agent, or: {root.command('ensure')}",
    )


def save_current(root: Root, unit: str | None) -> tuple[bool, list[Finding]]:
    """Returns whether a store was written. It creates no identity, so it is safe in an image."""
    with changing_node(root, unit) as observation:
        plan, findings = current_plan(observation), hide_variable(root)
        if plan.record is None:
            return False, findings
        record = plan.record._replace(serial=next_serial(observation, plan.record, 0))
        stale = [each.store for each in observation.writable if not each.holds(record)]
        saved = save(root, observation, plan.record, Deadline(COMMAND_SECONDS))
        wrote = any(store in saved.holders for store in stale)
        return wrote, [*findings, *plan.findings, *saved.findings]


def claim_command(root: Root, observation: Observation, plan: Plan) -> str | None:
    """How a node takes its identity back after a board swap, if one of its name was set aside."""
    deadline = Deadline(COMMAND_SECONDS)
    for reading in (*observation.readings, *observation.fallbacks):
        with suppress(StoreError):
            for file, record in reversed(reading.store.asides(deadline).items()):
                is_foreign = record and owner_of(observation, record) == "theirs"
                if record and is_foreign and record.name == plan.naming.present:
                    if record.password == observation.live.password:
                        return root.command("forget", "--name")
                    return root.command("import", "--force", file)
    return None
