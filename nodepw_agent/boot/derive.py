"""Asking the seed on behalf of an observed node."""

from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.policy.naming import is_real
from nodepw_agent.policy.observation import Observation
from nodepw_agent.seeds.base import Secret, SeedQuery
from nodepw_agent.seeds.seed import Seed


def fetch_seed(
    root: Root,
    observation: Observation,
    seed: Seed,
    base_name: str,
    deadline: Deadline,
    patient: bool = False,
) -> Secret | None:
    # Every machine called localhost would get one password.
    name = base_name if is_real(base_name) else ""
    return seed.fetch(
        SeedQuery(root, deadline, observation.machine, name, seed.generation, patient)
    )
