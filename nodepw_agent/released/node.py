"""Released names of the hook and its commands that have lost their last caller."""

from typing import NamedTuple

from nodepw_agent.agent.names import is_real
from nodepw_agent.findings import Finding
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.yamltree import Mapping, YamlError, parsed_documents
from nodepw_agent.node.current import save_current
from nodepw_agent.policy.observation import Observation
from nodepw_agent.provision.install import wire
from nodepw_agent.seeds.base import Secret, SeedQuery
from nodepw_agent.seeds.seed import Seed


class SeedRequest(NamedTuple):
    root: Root
    deadline: Deadline
    machine: str
    base_name: str
    generation: int
    patient: bool = False  # The hook does the waiting now.


def fetch_seed(
    root: Root,
    observation: Observation,
    seed: Seed,
    base_name: str,
    deadline: Deadline,
    patient: bool = False,
) -> Secret | None:
    name = base_name if is_real(base_name) else ""
    return seed.fetch(SeedQuery(root, deadline, observation.machine, name, seed.generation))


def flat_mapping(text: str) -> Mapping | None:
    try:
        document = next(parsed_documents(text), None)
    except YamlError:
        return None
    return document if isinstance(document, Mapping) and document.pairs else None


def add_wiring(root: Root, units: list[str], program: str) -> list[Finding]:
    return wire(root, units, program).findings


def save_existing(root: Root, unit: str | None) -> list[Finding]:
    return save_current(root, unit)[1]
