"""Asking the hook's own decision what it would do, without doing it."""

from typing import NamedTuple

from nodepw_agent.agent.names import is_real
from nodepw_agent.config import Settings, config_files, parse_settings
from nodepw_agent.findings import TRY_LATER, Finding, Problem
from nodepw_agent.host import durability, yamltree
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.identity import Seal, random_identity
from nodepw_agent.node.messages import tpm_skipped
from nodepw_agent.node.node import COMMAND_SECONDS, Node
from nodepw_agent.node.observe import observe, setup_from
from nodepw_agent.policy import events
from nodepw_agent.policy.events import Remains
from nodepw_agent.policy.facts import Facts
from nodepw_agent.policy.outcome import Outcome
from nodepw_agent.policy.password import SeedAnswer, Start, decide
from nodepw_agent.stores.base import Store

_LOCKED = Problem("seed-unavailable", "The seed's key is gone.", "", TRY_LATER)


class SeedState(NamedTuple):
    type: str
    state: str  # none, ok, skipped, unavailable or invalid
    origin: str = ""
    seal: Seal | None = None
    gives_password: bool = False
    gives_id: bool = False
    is_spent: bool = False  # The node has moved away from its password.
    findings: tuple[Finding, ...] = ()

    @property
    def protects(self) -> bool:
        return self.gives_password and self.gives_id


class Forecast:
    def __init__(self, node: Node) -> None:
        self._node, root = node, node.root
        self._answers: dict[tuple[bool, str], SeedAnswer] = {}
        self.next_start = self._decide(node.facts, None)
        self.lost_configuration = [
            path for path in config_files(root) if not durability.comes_back_at_boot(root, path)
        ]
        self._as_it_stands = self._once_started(node.facts)
        self._next_boot = self._as_it_stands
        if self.lost_configuration:
            self._next_boot = self._once_started(self._without_lost_configuration())

    def stores(self) -> list[Store]:
        """Every store that the node might read, at its next start or after a boot."""
        both = (self._node.facts, self._next_boot)
        return [reading.store for facts in both for reading in facts.readings]

    def survives(
        self, remains: Remains, reimage: bool = False, as_configured: bool = False
    ) -> bool:
        """With the hook in place. `as_configured` counts configuration that is only in RAM too."""
        before = self._as_it_stands if as_configured else self._next_boot
        later = (events.after_reimage if reimage else events.after)(before, remains)
        return events.is_same_node(self._node.facts, self.next_start, self._decide(later, remains))

    def keeps_standby(self, remains: Remains) -> bool:
        """Through a re-image."""
        record = self.next_start.record
        if not (record and record.standby):
            return True
        later = events.after_reimage(self._next_boot, remains)
        seed = self._ask_after(later, remains, self.next_start.naming.chosen).identity
        return events.has_standby(record, later, seed.password if seed else "")

    def seed_state(self) -> SeedState:
        node, plan = self._node, self._node.plan
        if not (node.agent.profile.has_password and node.facts.derives):
            return SeedState("none", "none")
        # A node that has lost everything holds no name, so it would derive for the present one.
        name = plan.naming.present if is_real(plan.naming.present) else plan.naming.chosen
        answer = self._ask(node.facts, name)
        if answer.failure:
            finding = answer.failure.finding._replace(severity="warning")
            if node.facts.seed_kind == "auto-tpm":
                skipped = tpm_skipped(finding)._replace(severity="info")
                return SeedState("tpm", "skipped", findings=(skipped,))
            return SeedState(answer.type, finding.code.removeprefix("seed-"), findings=(finding,))
        if (derived := answer.identity) is None:
            return SeedState("none", "none")
        password = node.live.password or (plan.record.password if plan.record else "")
        earlier = plan.record.earlier if plan.record else ()
        return SeedState(
            answer.type,
            "ok",
            answer.origin,
            answer.seal,
            gives_password=password in ("", derived.password),
            gives_id=not node.agent.uses_id or plan.node_id in ("", derived.id),
            is_spent=any(each.password == derived.password for each in earlier),
        )

    def _ask(self, facts: Facts, base_name: str) -> SeedAnswer:
        """A TPM or a command is slow, so each question is put once."""
        setup = facts.setup
        key = (setup is self._node.setup, base_name if setup.seed.depends_on_name else "")
        if key not in self._answers:
            node, deadline = Node(self._node.root, facts), Deadline(COMMAND_SECONDS / 2)
            self._answers[key] = node.ask_seed(base_name, deadline)
        return self._answers[key]

    def _ask_after(self, facts: Facts, remains: Remains | None, name: str) -> SeedAnswer:
        answer = self._ask(facts, name)
        if remains and not (remains.opens(answer.seal) and (remains.tpm or answer.type != "tpm")):
            return SeedAnswer(failure=_LOCKED)
        return answer

    def _decide(self, facts: Facts, remains: Remains | None) -> Outcome:
        start = Start(lambda name: self._ask_after(facts, remains, name), random_identity())
        return decide(facts, start)

    def _once_started(self, facts: Facts) -> Facts:
        """A node that has no identity yet is judged by the one that it would get."""
        node, record = self._node, self.next_start.record
        is_known = node.live.password or node.evidence.installation.serial
        if record is None or is_known or (node.facts.certified_name and not record.password):
            return facts
        return events.after_first_start(facts, record, as_configured=node.facts)

    def _without_lost_configuration(self) -> Facts:
        root = self._node.root
        kept = [path for path in config_files(root) if path not in self.lost_configuration]
        try:
            sources = [(path, root.read(path, yamltree.YAML_LIMIT)) for path in kept]
            setup = setup_from(root, parse_settings(sources))
        except (OSError, Problem):
            setup = setup_from(root, Settings())._replace(problem=self._node.setup.problem)
        return observe(root, setup, self._node.agent, Deadline(COMMAND_SECONDS))
