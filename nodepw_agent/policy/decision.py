"""Step 3: which password, for that name? `ensure` carries the outcome out; others print it."""

from collections.abc import Callable
from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.findings import TRY_LATER, Finding, Problem
from nodepw_agent.host.machine import machine_id
from nodepw_agent.identity import Identity, Record, Seal
from nodepw_agent.policy.naming import choose_name, existing_id
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.outcomes import (
    Action,
    BoundedWait,
    Derive,
    Generate,
    Keep,
    Note,
    Outcome,
    Refuse,
    Restore,
    Wait,
)
from nodepw_agent.policy.witnesses import hear_witnesses, with_verdict
from nodepw_agent.stores.base import FOUND, KEPT_UP, UNASKED

_MOST_DISOWNED = 8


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


def decide(seen: Observation, start: Start | None) -> Outcome:
    """With no `start`, the agent is not starting: nothing is made, and no rename is accepted."""
    outcome = _choose_password(_Decision(seen, start))
    record = outcome.record
    if (
        record
        and not record.holds_name
        and not (record.derived and seen.setup.seed.depends_on_name)
    ):
        # An agent that is given no name reads the host's at each retry, so a rename lets it in.
        return outcome._replace(naming=outcome.naming._replace(to_pin=""))
    return outcome


def _choose_password(node: "_Decision") -> Outcome:
    seen, start = node.seen, node.start
    if seen.token_file_setting:
        return Keep(node.naming, seen.live.id, "unchanged", None, (Note("token-file"),))
    if seen.live.password or not seen.agent.profile.has_password:
        return node.await_name() or node.keep()
    is_provisioned = seen.seed_kind == "provisioned"
    outcome = (
        node.refuse_oversized_file()
        or node.restore_installation()
        or node.await_name()
        or node.restore_same_name(node.past.board)
        or node.await_what_is_configured()
        or (node.derive() if is_provisioned else None)
        or node.restore_same_name(node.past.unasked)
        or node.await_firmware()
        or (None if is_provisioned else node.derive())
        or node.generate()
    )
    if start and outcome.record and seen.unwritable_password_file:
        return node.block(Refuse, seen.unwritable_password_file)
    return outcome


def current_plan(seen: Observation) -> Outcome:
    """The identity and name as they stand, for commands that run while no agent is starting."""
    return decide(seen, None)


class _Decision:
    """One method for each step of `decide`. A step that does not apply returns None."""

    def __init__(self, seen: Observation, start: Start | None) -> None:
        self.seen, self.start = seen, start
        self.past = hear_witnesses(seen)
        self.naming = choose_name(seen, self.past)
        if self.past.is_stopgap:
            self.naming = self.naming.noting(Note("stopgap"))
        # Firmware that is not asked for cannot beat a provisioned seed, so it is not awaited then.
        roles = (FOUND,) if seen.seed_kind == "provisioned" else (FOUND, UNASKED, KEPT_UP)
        self.late = [each for each in seen.having(*roles) if each.is_late]
        unread = (each for each in seen.having(*roles) if each.state == "unavailable")
        self.passed_over = [Note("passed-over", each) for each in unread]

    def keep(self) -> Outcome:
        seen, live, life = self.seen, self.seen.live, self.past.installation
        if not life.serial and not self.past.is_stopgap:
            life = self._same_name(self.past.board) or life
        record = self._record(life, live.password or life.password, self._id(life.id))
        if not seen.agent.profile.has_password:
            has_news = self.naming.registered or record.disowned or (self.start and record.name)
            action: Action = "adopted" if has_news and not life.serial else "unchanged"
            return Keep(self.naming, record.id, action, record if has_news else None)
        if live.effective.is_oversized:
            return Keep(self.naming, record.id, "unchanged", None, (Note("too-large"),))
        if live.file.value and not live.file.is_oversized:  # A leftover is about to overwrite it.
            record = record.with_earlier(*record.earlier, Identity(live.file.value, live.id))
        if not life.password:
            # The password is older than the present name, if the node had another.
            name = "" if self.past.doubted else self.naming.registered or self.naming.own
            record = record._replace(made_under=name * names.is_real(name))
            can_save = any(each.state != "unavailable" for each in self.past.readings)
            return Keep(self.naming, record.id, "adopted" if can_save else "unchanged", record)
        if life.password != live.password:
            return Keep(self.naming, record.id, "adopted", record, (Note("password-changed"),))
        is_moving = seen.setup.stores and any(not r.role.is_written for r in self.past.readings)
        action = "restored" if life.id and not live.id else "adopted" if is_moving else "unchanged"
        return Keep(self.naming, record.id, action, record)

    def refuse_oversized_file(self) -> Outcome | None:
        return self.block(Refuse, Note("too-large")) if self.seen.live.file.is_oversized else None

    def restore_installation(self) -> Outcome | None:
        life = self.past.installation
        if not life.password:
            return None
        awaited = self.await_firmware() if self.past.is_stopgap else None
        return awaited or self._restore(self._record(life, life.password, self._id(life.id)))

    def await_name(self) -> Outcome | None:
        note = Note("name-awaited", self.naming.present)
        return self.block(BoundedWait, note) if self.naming.is_awaited else None

    def restore_same_name(self, records: list[Record]) -> Outcome | None:
        life = self._same_name([record for record in records if record.password])
        return life and self._restore(self._record(life, life.password, self._id(life.id)))

    def await_what_is_configured(self) -> Outcome | None:
        seen = self.seen
        if seen.setup.problem:
            return self.block(Refuse, seen.setup.problem.finding)
        if seen.unavailable:
            return self.block(Wait, Note("unavailable", seen.unavailable[0]))
        return seen.missing_mount and self.block(Wait, seen.missing_mount)

    def await_firmware(self) -> Outcome | None:
        is_due = self.late and not self.seen.waited.for_hardware
        return self.block(BoundedWait, Note("unavailable", self.late[0])) if is_due else None

    def derive(self) -> Outcome | None:
        seen, kind = self.seen, self.seen.seed_kind
        if awaited := self.await_firmware():
            return awaited
        if not seen.derives:
            return None
        if not self.start:
            return self.block(Wait, Note("not-started"))
        identity, failure, *_ = self.start.ask_seed(self.naming.chosen)
        if failure and kind != "found-tpm":
            return self.block(Wait if failure.status == TRY_LATER else Refuse, failure.finding)
        if failure and failure.finding.code != "tpm-skipped" and not seen.waited.for_hardware:
            return self.block(BoundedWait, failure.finding)
        if failure:
            self.passed_over.append(Note("tpm-skipped", failure.finding))
        if identity is None or self._is_another_nodes(identity.password):
            return None
        # A derived id follows the UUID's byte order, which firmware can change. A stored one stays.
        records = seen.own_records(self.past.readings)
        stored_id = next((each.id for each in records if each.password == identity.password), "")
        return self._make(Derive, identity._replace(id=stored_id or identity.id))

    def generate(self) -> Outcome:
        if not self.start:
            return self.block(Wait, Note("not-started"))
        if self.seen.sees_hosts_firmware and not self.seen.firmware_records:
            self.passed_over.append(Note("container"))
        return self._make(Generate, self.start.random)

    def block(self, kind: type[Wait | Refuse], reason: Note | Finding) -> Outcome:
        node_id = existing_id(self.seen, self.past, self.past.installation.id)
        return kind(self.naming, node_id, notes=(reason,))

    def _same_name(self, records: list[Record]) -> Record | None:
        cannot_tell = (
            self.seen.agent.name_source in ("cloud", "unknown") or self.seen.is_second_unit
        )
        return next((each for each in records if cannot_tell or each.name == self.naming.own), None)

    def _is_another_nodes(self, password: str) -> bool:
        """Whether the seed would hand this node a password that is known to be another's."""
        seen = self.seen
        if seen.seed_kind == "found-tpm" and any(each.is_writable for each in seen.having(FOUND)):
            # The board has it on record under another name, and can keep a new one instead.
            earlier = (each for each in self.past.board if each.name or each.password != password)
            if any(password in record.irreplaceable() for record in earlier):
                return True
        # A seed that came with a cloned disk. With a fleet key, the name gives the password.
        if self.naming.own or seen.setup.seed.scope == "fleet":
            return False
        foreign = (each.record for each in self.past.readings if seen.is_foreign(each))
        return any(record and password in record.irreplaceable() for record in foreign)

    def _id(self, recorded: str) -> str:
        """A new one is made only for an agent that uses it, and while no store may have the old."""
        seen = self.seen
        is_needed = seen.agent.with_node_id and not seen.unavailable
        made = self.start.random.id if self.start and is_needed else ""
        return existing_id(seen, self.past, recorded) or made

    def _restore(self, record: Record, *notes: Note) -> Outcome:
        if self.seen.setup.settings.bind_to_machine and not self.seen.machine_id:
            notes += (Note("machine-unknown"),)
        return Restore(self.naming, record.id, "restored", record, notes)

    def _make(self, kind: type[Derive | Generate], identity: Identity) -> Outcome:
        is_derived, notes = kind is Derive, self.passed_over
        node_id = existing_id(self.seen, self.past, self.past.installation.id) or identity.id
        name = self.naming.own and self.naming.chosen
        record = self._record(self.past.installation, identity.password, node_id)._replace(
            made_under=name * names.is_real(name),
            stopgap=any(each.role == FOUND for each in self.late),
            derived=is_derived,
            provisional=("password", "id") if node_id == identity.id else ("password",),
        )
        record = with_verdict(self.seen._replace(accepted_name=""), record, self.past.certified)
        # With no store to look in, deriving the same password again is what every start does.
        is_routine = is_derived and not self.seen.setup.stores
        if (self.past.certified or self.past.doubted) and not is_routine:
            notes = [*notes, Note("password-lost", is_derived)]
        return kind(
            self.naming, node_id, "derived" if is_derived else "generated", record, (*notes,)
        )

    def _record(self, life: Record, password: str, node_id: str) -> Record:
        """One life, whole. Every other gives only its passwords, which are never destroyed."""
        seen, past = self.seen, self.past
        # Firmware that is only read keeps its own, and another name's is no business of this disk.
        sources = (
            each
            for each in past.readings
            if each.role != UNASKED or (each.record and each.record.name == self.naming.own)
        )
        others = (each for held in seen.own_records([*sources]) for each in held.identities())
        record = life.switched_to(password, node_id)
        record = self._named(record.with_earlier(*record.earlier, *others))
        if record.name != life.name:  # The server has refused only the old name.
            record = record._replace(refused=False)
        if self.start and node_id == self.start.random.id and "id" not in record.provisional:
            record = record._replace(provisional=(*record.provisional, "id"))
        record = with_verdict(seen, record, past.certified)
        # A record with a name vouches for its disk, so it must not leave a certificate in doubt.
        disowned = [past.doubted] if past.doubted and record.name else []
        disowned = list(dict.fromkeys([*disowned, *past.disowned, *life.disowned]))
        machine = seen.machine_id or machine_id(life.machine)
        is_in_use_here = self.start or (seen.is_running and not life.origin)
        return record._replace(
            machine=machine,
            origin="" if machine else "host-without-id" if is_in_use_here else life.origin,
            disowned=tuple(sorted(disowned[:_MOST_DISOWNED])),
            displaced=(),
            stopgap=past.is_stopgap,
        ).claiming(seen.agent.full_name(record.name, record.id))

    def _named(self, record: Record) -> Record:
        seen, past, naming = self.seen, self.past, self.naming
        if seen.is_second_unit:
            return record
        if not self.start and names.is_real(naming.registered):
            return record._replace(name=naming.registered)
        # A store that is late may yet show whose disk this is, and with it which name is right.
        awaits_store = past.owner != "ours" and seen.machine_id and seen.unavailable
        name = "" if past.doubted or awaits_store else naming.own
        record = record._replace(name=name or record.name)
        return record._replace(renamed_from=naming.renamed_from) if self.start else record
