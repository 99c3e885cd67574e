"""The identity as it stands, for commands that need there to be one."""

from nodepw_agent.agent.live import too_large
from nodepw_agent.boot.save import store_findings
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import current_plan


def current_record(root: Root, observation: Observation) -> Record:
    """The live identity with all that the stores add to it. Raises if there is no password."""
    plan = current_plan(observation)
    if plan.record and plan.record.password:
        return plan.record
    if observation.live.password:
        raise too_large(root.shown(observation.live.effective.path))
    for finding in store_findings(root, observation):
        if finding.code == "store-unavailable":
            raise Problem(finding.code, finding.message, finding.fix, TRY_LATER)
    raise Problem(
        "no-password",
        "This node has no password, live or stored.",
        f"Start the agent, or: {root.command('ensure')}",
    )
