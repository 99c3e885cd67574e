"""How a node claims its identity again, on the boots after a board swap."""

from contextlib import suppress

from nodepw_agent.boot.observe import COMMAND_SECONDS
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import Plan
from nodepw_agent.stores.base import StoreError
from nodepw_agent.stores.directory import DirectoryStore


def claim_command(root: Root, observation: Observation, plan: Plan) -> str | None:
    """None unless a record of the present name was set aside as another machine's."""
    deadline = Deadline(COMMAND_SECONDS)
    for store in observation.setup.stores:
        with suppress(StoreError):
            asides = store.asides(deadline) if isinstance(store, DirectoryStore) else {}
            for file, record in reversed(asides.items()):
                is_foreign = record.machine not in ("", observation.machine)
                if is_foreign and record.name == plan.naming.present:
                    if record.password == observation.live.password:
                        return root.command("forget", "--name")
                    return root.command("import", "--force", file)
    return None
