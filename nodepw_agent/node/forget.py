"""The only deletions of an identity."""

import shlex
from contextlib import suppress

from nodepw_agent.agent.live import ID_FILE, PASSWORD_FILE, LiveFile, leftover_file, pin_file
from nodepw_agent.agent.names import is_real
from nodepw_agent.boot.observe import COMMAND_SECONDS, changing_node
from nodepw_agent.boot.save import save
from nodepw_agent.boot.volatility import why_live_volatile
from nodepw_agent.boot.wording import old_node_advice, token_file_finding
from nodepw_agent.findings import Finding, Problem, error, info, warning
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.node.current import claim_command
from nodepw_agent.node.last_verdict import forget_verdict, was_password_accepted
from nodepw_agent.policy.decision import current_plan
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.outcomes import Naming
from nodepw_agent.policy.witnesses import hear_witnesses
from nodepw_agent.stores import asides
from nodepw_agent.stores.base import FOUND, UNASKED, Reading, Store, StoreError
from nodepw_agent.stores.record import FORMAT
from nodepw_agent.stores.registry import store_at


def forget_identity(root: Root, unit: str | None) -> tuple[list[str], list[Finding]]:
    """Returns the places that were cleared."""
    with changing_node(root, unit) as observation:
        # What may fail goes first, and the live files last, so that a failure loses nothing.
        cleared, findings = _clear_copies(root, observation)
        live = _live_files(observation)
        if observation.token_file_setting:
            live = tuple(path for path in live if path != PASSWORD_FILE)
            findings.append(token_file_finding(root, observation))
        cleared += [root.shown(path) for path in live if files.remove_file(root.path(path))]
        files.remove_file(root.path(pin_file(observation.agent.unit.name)))
    return cleared, [*findings, *_remains(root, observation)]


def forget_saved(root: Root, unit: str | None) -> tuple[list[str], list[Finding]]:
    """Delete every copy, and leave what the agent itself uses."""
    with changing_node(root, unit) as observation:
        require_spare_copies(root, observation)
        cleared, findings = _clear_copies(root, observation)
    if observation.live.password and (why := why_live_volatile(root, observation)):
        message = (
            f"The live password is {why}. Unless the hook derives it from a seed, "
            "the server will refuse this node after a reboot."
        )
        flags = ("--keep-in-firmware",) if observation.firmware_records else ()
        fix = f"To undo this: {root.command('install', *flags)}"
        findings.append(warning("not-durable", message, fix))
    return cleared, findings


def require_spare_copies(root: Root, observation: Observation) -> None:
    """Raises unless the node can do without its saved copies, and all of them can be read."""

    def refusal(code: str, why: str, fix: str) -> Problem:
        return Problem(code, f"{why}, so nothing was deleted.", fix)

    observation.setup.require_valid()
    # Firmware that no wait would bring back, such as a TPM without its tools, is passed over.
    late = (each for each in observation.having(FOUND) if each.is_late)
    for each in (*observation.unavailable, *late):
        fix = (
            f"{each.fix}\nIf it is gone for good, take it out of the configuration. "
            "With the chart, that takes an upgrade with removeHook=false and purge=false."
        )
        raise refusal("store-unavailable", f"Cannot read {each.store.shown} ({each.cause})", fix)

    live, records = observation.live, observation.own_records(list(observation.readings))
    put_back = f"To put it back first: {root.command('ensure')}"
    if not live.password and any(each.password for each in records):
        raise refusal("no-password", "This node's password is only in a store", put_back)
    if observation.agent.uses_id and not live.id and any(each.id for each in records):
        raise refusal("no-id", "This node's id is only in a store", put_back)

    for each in observation.readings:
        record = observation.own_record(each)
        if record and record.standby and record.password == live.password:
            clear = root.command("forget", "--store", each.store.location)
            raise refusal(
                "standby-staged",
                "A rotation is not finished, and the server may expect the staged password",
                f"Finish it as `{root.command('status')}` says. If that names no rotation and "
                f"`{root.command('check')}` passes, this copy is out of date: {clear}",
            )

    if _saved_passwords(root, observation) - {live.password, *observation.join_tokens} and (
        not was_password_accepted(root, observation)
    ):
        if claim := claim_command(root, observation, current_plan(observation)):
            raise refusal(
                "foreign-identity",
                "The only copy of this name's password is in another machine's record",
                f"Only if this is that node, on a new board: {claim}\n"
                f"Else let the server accept this node first: {root.command('check')}",
            )
        raise refusal(
            "password-changed",
            "An earlier password is saved, and the server is not known to accept the live one",
            f"First: {root.command('check', '--heal')}\n"
            "If no server can be asked, and you are sure of the live password, clear each store: "
            f"{root.command('forget', '--store', 'PLACE')}",
        )


def _saved_passwords(root: Root, observation: Observation) -> set[str]:
    """All that clearing the copies would delete, whichever machine's record has them."""
    deadline, records = Deadline(COMMAND_SECONDS), list[Record | None]()
    for reading in observation.readings:
        records += [reading.record, reading.record and reading.record.displaced_record()]
        with suppress(StoreError):  # Then it cannot be cleared either.
            records += reading.store.asides(deadline).values()
    saved = {each.password for record in records if record for each in record.identities()}
    for path in (PASSWORD_FILE, leftover_file(observation.agent.data_dir)):
        saved |= {LiveFile(data=data).value for data in asides.read_all(root.path(path)).values()}
    return saved - {""}


def _clear_copies(root: Root, observation: Observation) -> tuple[list[str], list[Finding]]:
    readings = [each for each in observation.readings if each.role.is_written or _may_clear(each)]
    # A broken TPM that nobody asked for must not keep a template from being cleaned.
    # A newer release's record there is left alone too, until it is named.
    unread = [r for r in readings if r.role in (FOUND, UNASKED) and r.state == "unavailable"]
    readings = [each for each in readings if each not in unread]
    readings.sort(key=lambda each: (each.state != "unavailable", not each.store.in_firmware))
    cleared = [reading.store.shown for reading in readings if _clear(reading.store)]
    forget_verdict(root, observation)
    for path in map(root.path, _live_files(observation)):
        files.remove_temporaries(path)
        cleared += filter(files.remove_file, files.list_asides(path))
    return cleared, [_not_cleared(root, each) for each in unread]


def _live_files(observation: Observation) -> tuple[str, ...]:
    """The id is before the password: an old id with a new password is refused for good."""
    agent = observation.agent
    paths = (leftover_file(agent.data_dir), ID_FILE, PASSWORD_FILE)
    return paths if agent.profile.has_password else ()


def forget_store(root: Root, unit: str | None, place: str) -> list[str]:
    with changing_node(root, unit) as observation:
        named = store_at(root, place)
        for store in observation.setup.stores:
            is_by_type = store.in_firmware and place.lower() == store.type
            if is_by_type or store.location == named.location:
                return [store.shown] if _clear(store) else []
        # One that has been taken out of the configuration still holds a password.
        if _may_clear(named.read(Deadline(COMMAND_SECONDS))) and _clear(named):
            return [named.shown]
    known = ", ".join(store.location for store in observation.setup.stores) or "none"
    raise Problem("no-such-store", f"There is no store at {place}.", f"Those configured: {known}.")


def forget_name(root: Root, unit: str | None) -> tuple[str, list[Finding]]:
    """Accept the present name as the node's own. Returns it."""
    with changing_node(root, unit) as observation:
        plan, agent = current_plan(observation), observation.agent
        record = plan.record or Record(machine=observation.machine_id)
        name = plan.naming.present or (record.name if record.renamed_from else "")
        if not is_real(name):
            raise Problem(
                "name-invalid",
                f"The present name ({name or 'unknown'}) is not one that a node should take.",
                "Give the host its new name first.",
            )
        if doubted := hear_witnesses(observation).doubted:
            record = record._replace(disowned=(*record.disowned, doubted))
        record = record.as_joined()._replace(name=name, renamed_from="", stopgap=False)
        record = record.claiming(agent.full_name(name, plan.node_id))
        holders, findings = save(root, observation, record, Deadline(COMMAND_SECONDS))
    if not holders:
        cause = findings[-1].message if findings else "No store is configured."
        raise Problem("store-unwritable", f"The name was not saved. {cause}", "Mend a store first.")
    if old := plan.naming.renamed_from or _joined_name(observation, plan.naming, name):
        findings.append(
            info("renamed", f"The old Node {old} remains.", old_node_advice(old, agent))
        )
    return name, findings


def _joined_name(observation: Observation, naming: Naming, new: str) -> str:
    """The name that is being given up, if this node is known to have joined under it."""
    old = naming.registered_in_full
    had_joined = old in (observation.certified_name, observation.accepted_name)
    return old if had_joined and naming.registered != new and is_real(old) else ""


def _may_clear(reading: Reading) -> bool:
    """Firmware knows what is ours. A directory may have some other program's identity.json."""
    return reading.store.in_firmware or reading.seal is not None or FORMAT.encode() in reading.data


def _clear(store: Store) -> bool:
    try:
        return store.clear(Deadline(COMMAND_SECONDS))
    except StoreError as failure:
        message = f"Cannot clear {store.shown}: {failure.cause}. The live files were left alone."
        raise Problem("store-unavailable", message, failure.fix) from None


def _not_cleared(root: Root, reading: Reading) -> Finding:
    message = f"If {reading.store.shown} has a record, it is still there: {reading.cause}."
    clear = root.command("forget", "--store", reading.store.type)
    fix = f"To clear it, once it can be reached: {clear}"
    # Without its tools, this system cannot have written it, and no second try would clear it.
    return (info if reading.is_hopeless else error)("store-unavailable", message, fix)


def _remains(root: Root, observation: Observation) -> list[Finding]:
    findings, agent = [], observation.agent
    if agent.profile.has_password and observation.derives:
        message = (
            "This node has a seed, which will bring its derived password back at the next start."
        )
        fix = f"For a new one, {observation.setup.seed.how_to_renew(root)}."
        findings.append(warning("seed-remains", message, fix))
    if observation.certified_name:
        message = f"The kubelet's certificate still names this node {observation.certified_name}."
        file = shlex.quote(root.shown(agent.certificate_file))
        findings.append(info("certificate-remains", message, f"Before cloning the disk: rm {file}"))
    return findings
