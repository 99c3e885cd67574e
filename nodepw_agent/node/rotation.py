"""The other passwords that a node knows: staging one, and making one live."""

from collections.abc import Callable
from typing import NamedTuple

from nodepw_agent.boot.apply import switch_identity
from nodepw_agent.boot.derive import ask_seed
from nodepw_agent.boot.observe import COMMAND_SECONDS, changing_node
from nodepw_agent.boot.save import Saved, save
from nodepw_agent.boot.volatility import firmware_command, where_to_store
from nodepw_agent.boot.wording import unavailable_finding
from nodepw_agent.findings import TRY_LATER, Finding, Problem, warning
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.machine import read_machine
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Identity, Record, random_identity
from nodepw_agent.node.current import current_record, name_in_use
from nodepw_agent.policy.decision import current_plan
from nodepw_agent.policy.observation import Observation
from nodepw_agent.seeds.base import Skipped
from nodepw_agent.stores.base import CONFIGURED, Reading, Store


class Candidate(NamedTuple):
    label: str  # live, standby, earlier, seed or previous-seed
    password: str
    derived: bool = False

    def __repr__(self) -> str:
        return f"Candidate({self.label!r})"


class Staged(NamedTuple):
    password: str
    node_name: str | None
    findings: list[Finding]

    def __repr__(self) -> str:
        return f"Staged({self.node_name!r})"


def known_passwords(
    root: Root, observation: Observation, record: Record, base_name: str
) -> tuple[list[Candidate], list[Finding]]:
    """The live one first. The findings say why the seed's are missing, if they are."""
    labelled = [("live", record.password), ("standby", record.standby)]
    in_firmware = (i for held in observation.firmware_records for i in held.identities())
    labelled += [("earlier", identity.password) for identity in (*record.earlier, *in_firmware)]
    findings = [unavailable_finding(each) for each in observation.readings if each.is_late]
    current, generation = "", observation.setup.seed.generation
    try:
        if _may_derive(observation, record, base_name):
            current = _seed_password(root, observation, base_name, generation)
            labelled.append(("seed", current))
            if generation:
                previous = _seed_password(root, observation, base_name, generation - 1)
                labelled.append(("previous-seed", previous))
            # The TPM's password depends on the UUID, whose byte order firmware can change.
            swapped = observation._replace(machine=read_machine(root, swapped=True))
            if swapped.machine != observation.machine and observation.seed_kind != "provisioned":
                previous = _seed_password(root, swapped, base_name, generation)
                labelled.append(("previous-seed", previous))
    except Problem as problem:
        findings.append(problem.finding._replace(severity="warning"))
    distinct: dict[str, Candidate] = {}
    for label, password in labelled:
        if password:
            distinct.setdefault(password, Candidate(label, password, password == current))
    return list(distinct.values()), findings


def which_password(
    root: Root, observation: Observation, fits: Callable[[str], bool]
) -> tuple[str | None, list[Finding]]:
    """The label of the first known password that fits."""
    record, name = current_record(root, observation), current_plan(observation).naming.chosen
    candidates, findings = known_passwords(root, observation, record, name)
    return next((each.label for each in candidates if fits(each.password)), None), findings


def knows_several(root: Root, observation: Observation, record: Record) -> bool:
    """As far as can be told without touching the seed."""
    generation = observation.setup.seed.generation
    seed_adds_one = observation.seed_kind != "none" and (not record.derived or generation > 0)
    held = (i.password for r in (record, *observation.firmware_records) for i in r.identities())
    return len(set(held)) > 1 or seed_adds_one or any(each.is_late for each in observation.readings)


def stage_standby(root: Root, unit: str | None, force: bool = False) -> Staged:
    """Repeating it stages the same password."""
    with changing_node(root, unit) as observation:
        record = current_record(root, observation)
        plan = current_plan(observation)
        standby = record.standby or random_identity().password
        from_seed = _next_from_seed(root, observation, record, plan.naming.chosen, force)
        # A password that the node has had is no new one.
        is_spent = from_seed in record.irreplaceable() - {record.standby}
        from_seed = "" if is_spent else from_seed
        staged = record._replace(standby=from_seed or standby)
        staged = staged.with_earlier(Identity(record.standby, record.id), *record.earlier)
        lasting = _lasting_stores(observation, staged)
        if is_spent and not lasting:
            raise Problem(
                "seed-already-live",
                "The node has had the seed's password already, and no store would keep another.",
                f"First {observation.setup.seed.how_to_renew(root)}.",
            )
        holders, findings = Saved([], [])
        if from_seed or lasting:
            holders, findings = save(root, observation, staged, Deadline(COMMAND_SECONDS))
    # A random password that the cluster expects and the node has lost would lock the node out.
    if not from_seed and not any(store in holders for store in lasting):
        causes = "".join(f" {finding.message}" for finding in findings)
        message = f"A random standby needs a lasting store, and none took it.{causes}"
        fix = findings[-1].fix if lasting and findings else None
        advice = fix or firmware_command(root, observation) or where_to_store(root)
        raise Problem("not-durable", message, advice)
    if is_spent and not any(store.in_firmware for store in holders):
        message = (
            "The node has had the seed's password already, so the standby is a random one. "
            "The seed will not bring that back after a re-image."
        )
        renew = observation.setup.seed.how_to_renew(root)
        fix = f"To stay with the seed, {renew}, and repeat: {root.command('rotate')}"
        findings.append(warning("seed-not-in-use", message, fix))
    return Staged(staged.standby, name_in_use(observation, plan), findings)


def _lasting_stores(observation: Observation, staged: Record) -> list[Store]:
    """Those that should keep the standby through a reboot, whether or not they answer now."""
    readings = (each for each in observation.readings if each.role.is_written)
    stores = [each.store for each in readings if each.is_writable or each.role == CONFIGURED]
    return [store for store in stores if store.fit(staged).standby and not store.why_volatile()]


def _next_from_seed(
    root: Root, observation: Observation, record: Record, base_name: str, force: bool
) -> str:
    """The password of the operator's seed. A TPM's counts only if no store could keep another."""
    if not base_name:
        raise Problem(
            "name-unknown",
            "The node's name is unknown, so healing could never make a standby live.",
            f"See why it is unknown: {root.command('status')}",
        )
    is_found_tpm = observation.seed_kind == "found-tpm"
    if not observation.derives or (is_found_tpm and any(map(_lasts, observation.writable))):
        return ""
    if not (force or _may_derive(observation, record, base_name)):
        raise Problem(
            "foreign-identity",
            f"This identity was not made under the name {base_name}, so the seed's password for "
            "that name may be another machine's.",
            "If no other machine has this name, add --force.",
        )
    try:
        return _seed_password(root, observation, base_name, observation.setup.seed.generation)
    except Problem:
        if is_found_tpm:  # As at a start, a TPM that we merely found is passed over.
            return ""
        raise


def _lasts(reading: Reading) -> bool:
    return reading.store.why_volatile() is None


def promote(root: Root, unit: str | None, displaced: str, candidate: Candidate) -> list[Finding]:
    """Only on the server's verdict. The id stays, since it is part of the name that was judged."""
    with changing_node(root, unit) as observation:
        if observation.live.password != displaced:
            message = "Something else changed the live password while the server was asked."
            raise Problem("password-changed", message, root.command("check"), TRY_LATER)
        record = current_record(root, observation)
        record = record.switched_to(candidate.password, record.id)
        if candidate.derived:
            record = record._replace(derived=True, made_under=record.name)
        return switch_identity(root, observation, record)


def _may_derive(observation: Observation, record: Record, base_name: str) -> bool:
    """A machine that takes another's name must not thereby get the other's password."""
    if observation.agent.full_name(base_name, record.id) in record.disowned:
        return False
    is_own_name = bool(base_name) and base_name == record.made_under
    return is_own_name or not observation.setup.seed.depends_on_name


def _seed_password(root: Root, observation: Observation, base_name: str, generation: int) -> str:
    answer = ask_seed(root, observation, base_name, Deadline(COMMAND_SECONDS), generation)
    if answer.failure and not isinstance(answer.failure, Skipped):
        raise answer.failure
    return answer.identity.password if answer.identity else ""
