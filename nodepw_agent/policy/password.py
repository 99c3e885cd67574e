"""Step 3: which password, for that name? `ensure` carries the outcome out; others print it."""

from collections.abc import Callable
from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.identity import Identity, Record, Seal
from nodepw_agent.policy.facts import Facts
from nodepw_agent.policy.name import choose_name, existing_id
from nodepw_agent.policy.outcome import (
    Action,
    BoundedWait,
    Derive,
    Generate,
    Keep,
    Note,
    Outcome,
    Refuse,
    Remark,
    Restore,
    SkippedSeed,
    UnreadStore,
    Wait,
)
from nodepw_agent.policy.owner import gather_evidence, with_verdict
from nodepw_agent.policy.record import record_to_save
from nodepw_agent.stores.base import KEEP_IN_FIRMWARE, KEPT_IN_SYNC, OTHER_FIRMWARE


class SeedAnswer(NamedTuple):
    identity: Identity | None = None
    failure: Problem | None = None
    type: str = "none"
    origin: str = ""
    seal: Seal | None = None


class Start(NamedTuple):
    """What a start of the agent may draw on, for a password or an id that no record has."""

    ask_seed: Callable[[str], SeedAnswer]  # Takes the base name. Called only if it matters.
    random: Identity


def decide(facts: Facts, start: Start | None) -> Outcome:
    """With no `start`, the agent is not starting: nothing is made, and no rename is accepted."""
    outcome = _choose_password(_Decision(facts, start))
    record = outcome.record
    if record is None or record.holds_name or (record.derived and facts.setup.seed.depends_on_name):
        return outcome
    # An agent that is given no name reads the host's at each retry, so a rename lets it in.
    return outcome._replace(naming=outcome.naming._replace(to_pin=""))


def _choose_password(step: "_Decision") -> Outcome:
    facts, start = step.facts, step.start
    if facts.token_file_setting:
        return Keep(step.naming, facts.live.id, "unchanged", None, (Note("token-file"),))
    if facts.live.password or not facts.agent.profile.has_password:
        return step.await_name() or step.keep()
    is_provisioned = facts.seed_kind == "provisioned"
    outcome = (
        step.refuse_oversized_file()
        or step.restore_installation()
        or step.await_name()
        or step.restore_same_name(step.evidence.in_firmware)
        or step.await_what_is_configured()
        or (step.derive() if is_provisioned else None)
        or step.restore_same_name(step.evidence.elsewhere)
        or step.await_firmware()
        or (None if is_provisioned else step.derive())
        or step.generate()
    )
    if start and outcome.record and facts.unwritable_password_file:
        return step.block(Refuse, facts.unwritable_password_file)
    return outcome


def current_plan(facts: Facts) -> Outcome:
    """The identity and name as they stand, for commands that run while no agent is starting."""
    return decide(facts, None)


class _Decision:
    """One method for each step of `decide`. A step that does not apply returns None."""

    def __init__(self, facts: Facts, start: Start | None) -> None:
        self.facts, self.start = facts, start
        self.evidence = gather_evidence(facts)
        self.naming = choose_name(facts, self.evidence)
        if self.evidence.is_stopgap:
            self.naming = self.naming.noting(Note("stopgap"))
        # Firmware that is not configured cannot beat a provisioned seed, so it is not awaited then.
        roles = (
            (KEEP_IN_FIRMWARE,)
            if facts.seed_kind == "provisioned"
            else (KEEP_IN_FIRMWARE, OTHER_FIRMWARE, KEPT_IN_SYNC)
        )
        self.late = [each for each in facts.having(*roles) if each.is_late]
        unread = (each for each in facts.having(*roles) if each.state == "unavailable")
        self.passed_over: list[Remark] = [UnreadStore("passed-over", each) for each in unread]

    def keep(self) -> Outcome:
        facts, live, stored = self.facts, self.facts.live, self.evidence.installation
        if not stored.serial and not self.evidence.is_stopgap:
            stored = self._same_name(self.evidence.in_firmware) or stored
        record = self._record(stored, live.password or stored.password, self._id(stored.id))
        if not facts.agent.profile.has_password:
            has_news = self.naming.registered or record.disowned or (self.start and record.name)
            action: Action = "adopted" if has_news and not stored.serial else "unchanged"
            return Keep(self.naming, record.id, action, record if has_news else None)
        if live.effective.is_oversized:
            return Keep(self.naming, record.id, "unchanged", None, (Note("too-large"),))
        if live.file.value and not live.file.is_oversized:  # A leftover is about to overwrite it.
            record = record.with_earlier(*record.earlier, Identity(live.file.value, live.id))
        if not stored.password:
            # The password is older than the present name, if the node had another.
            name = "" if self.evidence.doubted else self.naming.registered or self.naming.own
            record = record._replace(made_under=names.if_real(name))
            stores = (each for each in self.evidence.readings if each.role != KEPT_IN_SYNC)
            can_save = any(each.state != "unavailable" for each in stores)
            return Keep(self.naming, record.id, "adopted" if can_save else "unchanged", record)
        if stored.password != live.password:
            return Keep(self.naming, record.id, "adopted", record, (Note("password-changed"),))
        is_moving = facts.setup.stores and any(
            not r.role.is_written for r in self.evidence.readings
        )
        action = (
            "restored" if stored.id and not live.id else "adopted" if is_moving else "unchanged"
        )
        return Keep(self.naming, record.id, action, record)

    def refuse_oversized_file(self) -> Outcome | None:
        return self.block(Refuse, Note("too-large")) if self.facts.live.file.is_oversized else None

    def restore_installation(self) -> Outcome | None:
        stored = self.evidence.installation
        if not stored.password:
            return None
        awaited = self.await_firmware() if self.evidence.is_stopgap else None
        return awaited or self._restore(self._record(stored, stored.password, self._id(stored.id)))

    def await_name(self) -> Outcome | None:
        note = Note("name-awaited", self.naming.present)
        return self.block(BoundedWait, note) if self.naming.is_awaited else None

    def restore_same_name(self, records: list[Record]) -> Outcome | None:
        stored = self._same_name([record for record in records if record.password])
        return stored and self._restore(self._record(stored, stored.password, self._id(stored.id)))

    def await_what_is_configured(self) -> Outcome | None:
        facts = self.facts
        if facts.setup.problem:
            return self.block(Refuse, facts.setup.problem.finding)
        if facts.unavailable:
            return self.block(Wait, UnreadStore("unavailable", facts.unavailable[0]))
        return facts.missing_mount and self.block(Wait, facts.missing_mount)

    def await_firmware(self) -> Outcome | None:
        is_due = self.late and not self.facts.waited.for_hardware
        return self.block(BoundedWait, UnreadStore("unavailable", self.late[0])) if is_due else None

    def derive(self) -> Outcome | None:
        facts, kind = self.facts, self.facts.seed_kind
        if awaited := self.await_firmware():
            return awaited
        if not facts.derives:
            return None
        if not self.start:
            return self.block(Wait, Note("not-started"))
        identity, failure, *_ = self.start.ask_seed(self.naming.chosen)
        if failure and kind != "auto-tpm":
            return self.block(Wait if failure.status == TRY_LATER else Refuse, failure.finding)
        if failure and failure.finding.code != "tpm-skipped" and not facts.waited.for_hardware:
            return self.block(BoundedWait, failure.finding)
        if failure:
            self.passed_over.append(SkippedSeed(failure.finding))
        if identity is None or self._is_another_nodes(identity.password):
            return None
        # A derived id follows the UUID's byte order, which firmware can change. A stored one stays.
        records = facts.own_records(self.evidence.readings)
        stored_id = next((each.id for each in records if each.password == identity.password), "")
        return self._make(Derive, identity._replace(id=stored_id or identity.id))

    def generate(self) -> Outcome:
        if not self.start:
            return self.block(Wait, Note("not-started"))
        if self.facts.sees_hosts_firmware and not self.facts.firmware_records:
            self.passed_over.append(Note("container"))
        return self._make(Generate, self.start.random)

    def block(self, kind: type[Wait | Refuse], reason: Remark) -> Outcome:
        node_id = existing_id(self.facts, self.evidence, self.evidence.installation.id)
        return kind(self.naming, node_id, notes=(reason,))

    def _same_name(self, records: list[Record]) -> Record | None:
        cannot_tell = (
            self.facts.agent.name_source in ("cloud", "unknown") or self.facts.is_second_unit
        )
        return next((each for each in records if cannot_tell or each.name == self.naming.own), None)

    def _is_another_nodes(self, password: str) -> bool:
        """Whether the seed would hand this node a password that is known to be another's."""
        facts = self.facts
        if facts.seed_kind == "auto-tpm" and any(
            each.is_writable for each in facts.having(KEEP_IN_FIRMWARE)
        ):
            # Firmware has it on record under another name, and can keep a new one instead.
            earlier = (
                each for each in self.evidence.in_firmware if each.name or each.password != password
            )
            if any(password in record.irreplaceable() for record in earlier):
                return True
        # A seed that came with a cloned disk. With a fleet key, the name gives the password.
        if self.naming.own or facts.setup.seed.scope == "fleet":
            return False
        foreign = (each.record for each in self.evidence.readings if facts.is_foreign(each))
        return any(record and password in record.irreplaceable() for record in foreign)

    def _id(self, recorded: str) -> str:
        """A new one is made only for an agent that uses it, and while no store may have the old."""
        facts = self.facts
        is_needed = facts.agent.with_node_id and not facts.unavailable
        made = self.start.random.id if self.start and is_needed else ""
        return existing_id(facts, self.evidence, recorded) or made

    def _restore(self, record: Record, *notes: Note) -> Outcome:
        if self.facts.setup.settings.bind_to_machine and not self.facts.machine_id:
            notes += (Note("machine-unknown"),)
        return Restore(self.naming, record.id, "restored", record, notes)

    def _make(self, kind: type[Derive | Generate], identity: Identity) -> Outcome:
        is_derived, notes = kind is Derive, self.passed_over
        node_id = (
            existing_id(self.facts, self.evidence, self.evidence.installation.id) or identity.id
        )
        name = self.naming.own and self.naming.chosen
        record = self._record(self.evidence.installation, identity.password, node_id)._replace(
            made_under=names.if_real(name),
            stopgap=any(each.role == KEEP_IN_FIRMWARE for each in self.late),
            derived=is_derived,
            provisional=("password", "id") if node_id == identity.id else ("password",),
        )
        record = with_verdict(
            self.facts._replace(accepted_name=""), record, self.evidence.certified
        )
        # With no store to look in, deriving the same password again is what every start does.
        is_every_start = is_derived and not self.facts.setup.stores
        if (self.evidence.certified or self.evidence.doubted) and not is_every_start:
            notes = [*notes, Note("password-lost")]
        return kind(
            self.naming, node_id, "derived" if is_derived else "generated", record, (*notes,)
        )

    def _record(self, stored: Record, password: str, node_id: str) -> Record:
        record = record_to_save(
            self.facts,
            self.evidence,
            self.naming,
            stored,
            Identity(password, node_id),
            self.start is not None,
        )
        is_new_id = self.start and node_id == self.start.random.id
        if is_new_id and not self.evidence.certified and "id" not in record.provisional:
            return record._replace(provisional=(*record.provisional, "id"))
        return record
