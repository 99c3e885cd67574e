"""One look at a node: where it is, what was found there, and what follows from that."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from nodepw_agent.agent import names
from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.settings import read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.findings import Command, Problem, on_node
from nodepw_agent.host import durability, files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root, locked
from nodepw_agent.identity import Record, derive_identity
from nodepw_agent.node.observe import load_setup, observe
from nodepw_agent.policy.facts import Facts
from nodepw_agent.policy.outcome import Outcome
from nodepw_agent.policy.owner import Evidence, gather_evidence
from nodepw_agent.policy.password import SeedAnswer, current_plan
from nodepw_agent.stores.base import StoreError
from nodepw_agent.stores.directory import RECORD_FILE

# How long a command that a person runs waits for the lock, a store or a seed.
COMMAND_SECONDS = 20


class Node:
    """It does not change when the node does. After a write, `again` takes a new look."""

    def __init__(self, root: Root, facts: Facts) -> None:
        self.root, self.facts = root, facts
        self.agent, self.live, self.setup = facts.agent, facts.live, facts.setup

    @staticmethod
    def read(root: Root, unit: str | None) -> "Node":
        root.look_again()
        agent = read_agent(root, unit_name(root, unit))
        return Node(root, observe(root, load_setup(root), agent, Deadline(COMMAND_SECONDS)))

    @staticmethod
    @contextmanager
    def changing(root: Root, unit: str | None) -> Iterator["Node"]:
        """For commands that write: they hold the lock, and must know where the stores are."""
        with locked(root, Deadline(COMMAND_SECONDS)):
            node = Node.read(root, unit)
            node.setup.require_valid()
            node.drop_template_identity()
            yield node

    def again(self) -> "Node":
        return Node.read(self.root, self.unit)

    @property
    def unit(self) -> str:
        return self.agent.unit.name

    @cached_property
    def evidence(self) -> Evidence:
        return gather_evidence(self.facts)

    @cached_property
    def plan(self) -> Outcome:
        """The identity and name as they stand, while no agent is starting."""
        return current_plan(self.facts)

    @property
    def name(self) -> str | None:
        """As the agent will send it: a held name and a restored id count only with the hook."""
        if self.agent.unit.hook:
            return self.agent.full_name(self.plan.naming.chosen, self.plan.node_id) or None
        return self.agent.full_name(self.plan.naming.present, self.live.id) or None

    @property
    def why_live_volatile(self) -> str | None:
        """None if what the agent itself keeps of its identity outlasts a reboot."""
        path = PASSWORD_FILE if self.agent.profile.has_password else self.agent.certificate_file
        return durability.why_path_volatile(self.root, path)

    def ask_seed(
        self, base_name: str, deadline: Deadline, generation: int | None = None
    ) -> SeedAnswer:
        from nodepw_agent.stores.seeds import SeedQuery  # Most starts need no seed.

        seed, machine = self.setup.seed, self.facts.machine
        generation = seed.generation if generation is None else generation
        # Every machine called localhost would get one password.
        query = SeedQuery(self.root, deadline, machine, names.if_real(base_name), generation)
        try:
            secret = seed.fetch(query)
        except Problem as problem:
            return SeedAnswer(failure=problem, type=seed.type)
        if secret is None:
            return SeedAnswer()
        identity = derive_identity(secret.value, machine)
        return SeedAnswer(identity, None, secret.type, secret.origin, secret.seal)

    def drop_template_identity(self) -> None:
        """Under the lock, and before a save, which replaces the record that identifies these files.

        The template's record keeps what they held.
        """
        for path in self.facts.from_template:
            files.remove_file(self.root.path(path))

    def may_claim(self, record: Record) -> bool:
        """Another machine's record of this node's name: its own, if the board was swapped."""
        return self.facts.owner_of(record) == "theirs" and record.name == self.plan.naming.present

    def claim_command(self) -> Command | None:
        """How a node takes its identity back after a board swap, if there is one of its name."""
        deadline = Deadline(COMMAND_SECONDS)
        earlier = self.plan.record.earlier if self.plan.record else ()
        for reading in self.facts.readings:
            store, by_file = reading.store, dict[str, Record | None]()
            if not store.in_firmware:
                by_file[f"{self.root.path(store.location)}/{RECORD_FILE}"] = reading.record
            with suppress(StoreError):
                by_file |= reversed(store.asides(deadline).items())
            for file, record in by_file.items():
                if record and self.may_claim(record):
                    is_rotated = any(each.password == record.password for each in earlier)
                    return how_to_claim(record, None if is_rotated else file)
        return None


def how_to_claim(record: Record, file: str | None) -> Command:
    """The command for a board swap. A kubelet's record has only a name to claim."""
    if file and record.password:
        return on_node("import", "--force", file)
    return on_node("forget", "--name")
