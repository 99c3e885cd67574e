"""Asking the hook's own decision what it would do, without doing it."""

from nodepw_agent.boot.derive import ask_seed
from nodepw_agent.boot.observe import COMMAND_SECONDS, observe
from nodepw_agent.boot.setup import setup_from
from nodepw_agent.config import Settings, config_files, parse_settings
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host import durability, yamltree
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import random_identity
from nodepw_agent.policy import events
from nodepw_agent.policy.decision import SeedAnswer, Start, decide
from nodepw_agent.policy.events import Remains
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.outcomes import Outcome
from nodepw_agent.policy.witnesses import hear_witnesses
from nodepw_agent.stores.base import Store

_LOCKED = Problem("seed-unavailable", "The seed's key is gone.", "", TRY_LATER)


class Forecast:
    def __init__(self, root: Root, observation: Observation) -> None:
        self._root, self._now = root, observation
        self._answers: dict[tuple[bool, str], SeedAnswer] = {}
        self.next_start = self._decide(observation, None)
        self.lost_configuration = [
            path for path in config_files(root) if not durability.comes_back_at_boot(root, path)
        ]
        self._as_it_stands = self._once_started(observation)
        self._next_boot = self._as_it_stands
        if self.lost_configuration:
            self._next_boot = self._once_started(self._without_lost_configuration())

    def ask_seed(self, observation: Observation, base_name: str) -> SeedAnswer:
        setup = observation.setup
        key = (setup is self._now.setup, base_name if setup.seed.depends_on_name else "")
        if key not in self._answers:
            deadline = Deadline(COMMAND_SECONDS / 2)
            self._answers[key] = ask_seed(self._root, observation, base_name, deadline)
        return self._answers[key]

    def stores(self) -> list[Store]:
        """Every store that the node might read, at its next start or after a boot."""
        seen = (self._now, self._next_boot)
        return [reading.store for each in seen for reading in each.readings]

    def survives(
        self, remains: Remains, reimage: bool = False, as_configured: bool = False
    ) -> bool:
        """With the hook in place. `as_configured` counts configuration that is only in RAM too."""
        before = self._as_it_stands if as_configured else self._next_boot
        later = (events.after_reimage if reimage else events.after)(before, remains)
        return events.is_same_node(self._now, self.next_start, self._decide(later, remains))

    def keeps_standby(self, remains: Remains) -> bool:
        """Through a re-image."""
        record = self.next_start.record
        if not (record and record.standby):
            return True
        later = events.after_reimage(self._next_boot, remains)
        seed = self._ask(later, remains, self.next_start.naming.chosen).identity
        return events.has_standby(record, later, seed.password if seed else "")

    def _ask(self, observation: Observation, remains: Remains | None, name: str) -> SeedAnswer:
        answer = self.ask_seed(observation, name)
        if remains and not (remains.opens(answer.seal) and (remains.tpm or answer.type != "tpm")):
            return SeedAnswer(failure=_LOCKED)
        return answer

    def _decide(self, observation: Observation, remains: Remains | None) -> Outcome:
        start = Start(lambda name: self._ask(observation, remains, name), random_identity())
        return decide(observation, start)

    def _once_started(self, observation: Observation) -> Observation:
        """A node that has no identity yet is judged by the one that it would get."""
        now, record = self._now, self.next_start.record
        is_known = now.live.password or hear_witnesses(now).installation.serial
        if record is None or is_known or (now.certified_name and not record.password):
            return observation
        return events.after_first_start(observation, record, as_configured=now)

    def _without_lost_configuration(self) -> Observation:
        root = self._root
        kept = [path for path in config_files(root) if path not in self.lost_configuration]
        try:
            sources = [(path, root.read(path, yamltree.YAML_LIMIT)) for path in kept]
            setup = setup_from(root, parse_settings(sources))
        except (OSError, Problem):
            setup = setup_from(root, Settings())._replace(problem=self._now.setup.problem)
        return observe(root, setup, self._now.agent, Deadline(COMMAND_SECONDS), everything=True)
