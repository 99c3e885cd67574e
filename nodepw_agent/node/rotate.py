"""The other passwords that a node knows: staging one, and making one live."""

from collections.abc import Callable
from typing import NamedTuple

from nodepw_agent.findings import TRY_LATER, Finding, Problem, on_node, warning
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.machine import read_machine
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Identity, Record, random_identity
from nodepw_agent.node.messages import (
    can_save_durably,
    firmware_command,
    require_record,
    unavailable,
    where_to_store,
)
from nodepw_agent.node.node import COMMAND_SECONDS, Node
from nodepw_agent.node.save import Saved, save, switch_identity
from nodepw_agent.stores.base import CONFIGURED, OTHER_FIRMWARE, Store
from nodepw_agent.stores.seeds import Skipped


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
    node: Node, record: Record, base_name: str
) -> tuple[list[Candidate], list[Finding]]:
    """The live one first. The findings say why the seed's are missing, if they are."""
    facts = node.facts
    labelled = [("live", record.password), ("standby", record.standby)]
    in_firmware = (each for held in facts.firmware_records for each in held.identities())
    labelled += [("earlier", identity.password) for identity in (*record.earlier, *in_firmware)]
    findings = [unavailable(each) for each in facts.readings if each.is_late]
    current, generation = "", node.setup.seed.generation
    try:
        if _may_derive(node, record, base_name):
            current = _seed_password(node, base_name, generation)
            labelled.append(("seed", current))
            if generation:
                labelled.append(("previous-seed", _seed_password(node, base_name, generation - 1)))
            # The TPM's password depends on the UUID, whose byte order firmware can change.
            swapped = facts._replace(machine=read_machine(node.root, swapped=True))
            if swapped.machine != facts.machine and facts.seed_kind != "provisioned":
                previous = _seed_password(Node(node.root, swapped), base_name, generation)
                labelled.append(("previous-seed", previous))
    except Problem as problem:
        findings.append(problem.finding._replace(severity="warning"))
    distinct: dict[str, Candidate] = {}
    for label, password in labelled:
        if password:
            distinct.setdefault(password, Candidate(label, password, password == current))
    return list(distinct.values()), findings


def which_password(node: Node, fits: Callable[[str], bool]) -> tuple[str | None, list[Finding]]:
    """The label of the first known password that fits."""
    candidates, findings = known_passwords(node, require_record(node), node.plan.naming.chosen)
    return next((each.label for each in candidates if fits(each.password)), None), findings


def knows_several(node: Node, record: Record) -> bool:
    """As far as can be told without touching the seed."""
    facts, generation = node.facts, node.setup.seed.generation
    seed_adds_one = facts.seed_kind != "none" and (not record.derived or generation > 0)
    held = {each.password for r in (record, *facts.firmware_records) for each in r.identities()}
    return len(held) > 1 or seed_adds_one or any(each.is_late for each in facts.readings)


def stage_standby(root: Root, unit: str | None, force: bool = False) -> Staged:
    """The seed's password if that is a new one, else a random one. A repeat stages the same."""
    with Node.changing(root, unit) as node:
        record = require_record(node)
        _refuse_to_leave_firmware_behind(node, record)
        from_seed = _next_from_seed(node, record, force)
        is_spent = from_seed in record.irreplaceable() - {record.standby}
        from_seed = "" if is_spent else from_seed
        staged = record._replace(standby=from_seed or record.standby or random_identity().password)
        staged = staged.with_earlier(Identity(record.standby, record.id), *record.earlier)
        lasting, renew = _lasting_stores(node, staged), node.setup.seed.how_to_renew(root)
        if is_spent and not lasting:
            message = "The node has had the seed's password, and no store would keep another."
            raise Problem("seed-already-live", message, f"First {renew}.")
        holders, findings = save(node, staged) if from_seed or lasting else Saved([], [])
    # A random password that the cluster expects and the node has lost would lock the node out.
    if not from_seed and not any(store in holders for store in lasting):
        causes = "".join(f" {finding.message}" for finding in findings)
        message = f"A random standby needs a lasting store, and none took it.{causes}"
        fix = findings[-1].fix if lasting and findings else None
        raise Problem("not-durable", message, fix or firmware_command(node) or where_to_store(node))
    if is_spent and not any(store.in_firmware for store in holders):
        message = (
            "The node has had the seed's password already, so the standby is a random one. "
            "The seed will not bring that back after a re-image."
        )
        fix = (f"To stay with the seed, {renew}, and repeat: ", on_node("rotate"))
        findings.append(warning("seed-not-in-use", message, fix))
    return Staged(staged.standby, node.name, findings)


def promote(root: Root, unit: str | None, displaced: str, candidate: Candidate) -> list[Finding]:
    """Only on the server's verdict. The id stays, since it is part of the name that was judged."""
    with Node.changing(root, unit) as node:
        if node.live.password != displaced:
            message = "Something else changed the live password while the server was asked."
            raise Problem("password-changed", message, on_node("check"), TRY_LATER)
        record = require_record(node)
        record = record.switched_to(candidate.password, record.id)
        if candidate.derived:
            record = record._replace(derived=True, made_under=record.name)
        return switch_identity(node, record)


def _refuse_to_leave_firmware_behind(node: Node, record: Record) -> None:
    """A re-image would restore this id with its old password. A stock agent would make a new id."""
    for reading in node.facts.having(OTHER_FIRMWARE):
        held = node.facts.own_record(reading)
        if node.agent.with_node_id and held and held.id == record.id:
            raise Problem(
                "store-retired",
                f"{reading.store.shown} has this node's id, and `keep-in-firmware: false` keeps it "
                "from learning a new password. After a re-image the node would be locked out.",
                (
                    "Take that setting out. Or first: ",
                    on_node("forget", "--store", reading.store.type),
                ),
            )


def _lasting_stores(node: Node, staged: Record) -> list[Store]:
    """Those that should keep the standby through a reboot, a configured one even if it is away."""
    readings = node.facts.readings
    stores = [each.store for each in readings if each.is_writable or each.role == CONFIGURED]
    return [store for store in stores if store.fit(staged).standby and not store.why_volatile()]


def _next_from_seed(node: Node, record: Record, force: bool) -> str:
    """The password of the operator's seed. A TPM's counts only if no store could keep another."""
    if not (base_name := node.plan.naming.chosen):
        raise Problem(
            "name-unknown",
            "The node's name is unknown, so healing could never make a standby live.",
            ("See why it is unknown: ", on_node("status")),
        )
    is_auto_tpm = node.facts.seed_kind == "auto-tpm"
    if not node.facts.derives or (is_auto_tpm and can_save_durably(node)):
        return ""
    if not (force or _may_derive(node, record, base_name)):
        raise Problem(
            "foreign-identity",
            f"This identity was not made under the name {base_name}, so the seed's password for "
            "that name may be another machine's.",
            "If no other machine has this name, add --force.",
        )
    try:
        return _seed_password(node, base_name, node.setup.seed.generation)
    except Problem:
        if is_auto_tpm:  # As at a start, a TPM that `seed: auto` found is passed over.
            return ""
        raise


def _may_derive(node: Node, record: Record, base_name: str) -> bool:
    """A machine that takes another's name must not thereby get the other's password."""
    if node.agent.full_name(base_name, record.id) in record.disowned:
        return False
    is_own_name = bool(base_name) and base_name == record.made_under
    return is_own_name or not node.setup.seed.depends_on_name


def _seed_password(node: Node, base_name: str, generation: int) -> str:
    answer = node.ask_seed(base_name, Deadline(COMMAND_SECONDS), generation)
    if answer.failure and not isinstance(answer.failure, Skipped):
        raise answer.failure
    return answer.identity.password if answer.identity else ""
