"""Released names of the hook and its commands that have lost their last caller."""

from typing import NamedTuple

from nodepw_agent.boot.derive import ask_seed
from nodepw_agent.findings import TRY_LATER, Finding, Problem
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import random_identity
from nodepw_agent.node.current import save_current
from nodepw_agent.policy import decision
from nodepw_agent.policy.naming import is_real
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import Fresh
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


def new_identity(
    root: Root,
    observation: Observation,
    deadline: Deadline,
    name_patience: Deadline,
    findings: list[Finding],
) -> Fresh | None:
    waited = decision.Waited(not name_patience.remaining, not deadline.remaining)
    answers = []

    def ask(name: str) -> decision.SeedAnswer:
        answers.append(ask_seed(root, observation, name, deadline))
        return answers[-1]

    outcome = decision.decide_asking(observation, ask, random_identity(), waited)
    if isinstance(outcome, decision.Blocked):
        reason, status = outcome.reason, TRY_LATER if isinstance(outcome, decision.Wait) else 1
        raise Problem(reason.code, reason.message, reason.fix, status)
    findings += [each for each in outcome.plan.findings if each.code == "tpm-skipped"]
    derived = answers[-1].identity if isinstance(outcome, decision.Derive) else None
    return derived and Fresh(derived, derived=True)


def add_wiring(root: Root, units: list[str], program: str) -> list[Finding]:
    return wire(root, units, program).findings


def save_existing(root: Root, unit: str | None) -> list[Finding]:
    return save_current(root, unit)[1]
