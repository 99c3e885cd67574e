"""How a node claims its identity again, on the boots after a board swap."""

from contextlib import suppress

from nodepw_agent.boot.observe import COMMAND_SECONDS
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.ownership import owner_of
from nodepw_agent.policy.plan import Plan
from nodepw_agent.stores.base import StoreError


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
