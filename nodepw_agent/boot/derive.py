"""Asking the seed on behalf of an observed node."""

from nodepw_agent.agent.names import is_real
from nodepw_agent.findings import Problem
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import derive_identity
from nodepw_agent.policy.decision import SeedAnswer
from nodepw_agent.policy.observation import Observation
from nodepw_agent.seeds.base import SeedQuery


def ask_seed(
    root: Root,
    observation: Observation,
    base_name: str,
    deadline: Deadline,
    generation: int | None = None,
) -> SeedAnswer:
    seed, machine = observation.setup.seed, observation.machine
    # Every machine called localhost would get one password.
    name = base_name if is_real(base_name) else ""
    generation = seed.generation if generation is None else generation
    try:
        secret = seed.fetch(SeedQuery(root, deadline, machine, name, generation))
    except Problem as problem:
        return SeedAnswer(failure=problem, type=seed.type)
    if secret is None:
        return SeedAnswer()
    identity = derive_identity(secret.value, machine)
    return SeedAnswer(identity, None, secret.type, secret.origin, secret.seal)
