"""An operator's deletions of an identity."""

import shlex
from contextlib import suppress

from nodepw_agent.agent.live import ID_FILE, PASSWORD_FILE, LiveFile, leftover_file, pin_file
from nodepw_agent.agent.names import is_real
from nodepw_agent.findings import Finding, Fix, Problem, error, info, on_node, warning
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.node.messages import HEAL, old_node_advice, token_file
from nodepw_agent.node.node import COMMAND_SECONDS, Node
from nodepw_agent.node.save import save
from nodepw_agent.node.verdict import forget_verdict, was_password_accepted
from nodepw_agent.stores.base import (
    KEEP_IN_FIRMWARE,
    OTHER_FIRMWARE,
    Reading,
    Store,
    StoreError,
    read_asides,
)
from nodepw_agent.stores.record import FORMAT
from nodepw_agent.stores.registry import store_at


def forget_identity(root: Root, unit: str | None) -> tuple[list[str], list[Finding]]:
    """Returns the places that were cleared."""
    with Node.changing(root, unit) as node:
        # What may fail goes first, and the live files last, so that a failure loses nothing.
        cleared, findings = _clear_copies(node)
        live = _live_files(node)
        if node.facts.token_file_setting:
            live.remove(PASSWORD_FILE)
            findings.append(token_file(node))
        cleared += [root.shown(path) for path in live if files.remove_file(root.path(path))]
        files.remove_file(root.path(pin_file(node.unit)))
    return cleared, [*findings, *_remains(node)]


def forget_saved(root: Root, unit: str | None) -> tuple[list[str], list[Finding]]:
    """Delete every copy, and leave what the agent itself uses."""
    with Node.changing(root, unit) as node:
        require_spare_copies(node)
        cleared, findings = _clear_copies(node)
    if node.live.password and (why := node.why_live_volatile):
        message = (
            f"The live password is {why}. Unless the hook derives it from a seed, "
            "the server will refuse this node after a reboot."
        )
        flags = ("--keep-in-firmware",) if node.facts.firmware_records else ()
        fix = ("To undo this: ", on_node("install", *flags))
        findings.append(warning("not-durable", message, fix))
    if node.plan.record and node.plan.record.provisional:
        message = "This node has never joined, and nothing shows that now to a clone of its disk."
        fix = ("Before you copy this disk as a template: ", on_node("forget"))
        findings.append(info("machine-unknown", message, fix))
    return cleared, findings


def require_spare_copies(node: Node) -> None:
    """Raises unless the node can do without its saved copies, and all of them can be read."""

    def refusal(code: str, why: str, *fix: Fix) -> Problem:
        return Problem(code, f"{why}, so nothing was deleted.", fix)

    facts, live = node.facts, node.live
    node.setup.require_valid()
    # Firmware that no wait would bring back, such as a TPM without its tools, is passed over.
    late = (each for each in facts.having(KEEP_IN_FIRMWARE) if each.is_late)
    for each in (*facts.unavailable, *late):
        raise refusal(
            "store-unavailable",
            f"Cannot read {each.store.shown} ({each.cause})",
            each.fix,
            "\nIf it is gone for good, take it out of the configuration. "
            "With the chart, that takes an upgrade with removeHook=false and purge=false.",
        )

    records = facts.own_records(list(facts.readings))
    put_back = ("To put it back first: ", on_node("ensure"))
    if not live.password and any(each.password for each in records):
        raise refusal("no-password", "This node's password is only in a store", put_back)
    if node.agent.uses_id and not live.id and any(each.id for each in records):
        raise refusal("no-id", "This node's id is only in a store", put_back)

    for each in facts.readings:
        record = facts.own_record(each)
        if record and record.standby and record.password == live.password:
            raise refusal(
                "standby-staged",
                "A rotation is not finished, and the server may expect the staged password",
                ("Finish it as `", on_node("status"), "` says. If that names no rotation and "),
                ("`", on_node("check"), "` passes, this copy is out of date: "),
                on_node("forget", "--store", each.store.location),
            )

    saved = _saved_records(node)
    at_risk = _saved_passwords(node, saved) - {live.password, *facts.join_tokens}
    # A server accepts any password under a new id, so that says nothing of the old id's.
    has_new_id = any(_is_claimable_under_another_id(node, record) for record in saved)
    if not at_risk or (was_password_accepted(node) and not has_new_id):
        return
    clear_each_store = on_node("forget", "--store", "PLACE")
    if claim := node.claim_command():
        raise refusal(
            "foreign-identity",
            "The only copy of this name's password is in another machine's record",
            ("Only if this is that node, on a new board: ", claim),
            ("\nElse clear each store: ", clear_each_store)
            if has_new_id
            else ("\nElse let the server accept this node first: ", on_node("check")),
        )
    raise refusal(
        "password-changed",
        "An earlier password is saved, and the server is not known to accept the live one",
        ("First: ", HEAL),
        "\nIf no server can be asked, and you are sure of the live password, clear each store: ",
        clear_each_store,
    )


def _is_claimable_under_another_id(node: Node, record: Record) -> bool:
    has_joined_with_id = node.agent.uses_id and bool(record.id) and not record.provisional
    return has_joined_with_id and record.id != node.live.id and node.may_claim(record)


def _saved_records(node: Node) -> list[Record]:
    """All that clearing the copies would delete, whichever machine's record has them."""
    deadline, records = Deadline(COMMAND_SECONDS), list[Record | None]()
    for reading in node.facts.readings:
        records += [reading.record, reading.record and reading.record.displaced_record()]
        with suppress(StoreError):  # Then it cannot be cleared either.
            records += reading.store.asides(deadline).values()
    return [record for record in records if record]


def _saved_passwords(node: Node, records: list[Record]) -> set[str]:
    """Those in these records, and in the files that were set aside."""
    saved = {each.password for record in records for each in record.identities()}
    for path in map(node.root.path, (PASSWORD_FILE, leftover_file(node.agent.data_dir))):
        saved |= {LiveFile(data=data).value for data in read_asides(path).values()}
    return saved - {""}


def _clear_copies(node: Node) -> tuple[list[str], list[Finding]]:
    readings = [each for each in node.facts.readings if each.role.is_written or _may_clear(each)]
    # A broken TPM that `stores` does not name must not keep the rest of a template from being
    # cleaned. A newer release's record there is left alone too, until it is named.
    firmware = node.facts.having(KEEP_IN_FIRMWARE, OTHER_FIRMWARE)
    unread = [each for each in firmware if each.state == "unavailable"]
    readings = [each for each in readings if each not in unread]
    readings.sort(key=lambda each: (each.state != "unavailable", not each.store.in_firmware))
    cleared = [reading.store.shown for reading in readings if _clear(reading.store)]
    forget_verdict(node)
    for path in map(node.root.path, _live_files(node)):
        files.remove_temporaries(path)
        cleared += filter(files.remove_file, files.list_asides(path))
    return cleared, [_not_cleared(each) for each in unread]


def _live_files(node: Node) -> list[str]:
    """In the order to delete them: an old id with a new password would be refused for good."""
    paths = [leftover_file(node.agent.data_dir), ID_FILE, PASSWORD_FILE]
    return paths if node.agent.profile.has_password else []


def forget_store(root: Root, unit: str | None, place: str) -> list[str]:
    with Node.changing(root, unit) as node:
        named = store_at(root, place)
        for store in node.setup.stores:
            is_by_type = store.in_firmware and place.lower() == store.type
            if is_by_type or store.location == named.location:
                return [store.shown] if _clear(store) else []
        # One that has been taken out of the configuration still holds a password.
        if _may_clear(named.read(Deadline(COMMAND_SECONDS))) and _clear(named):
            return [named.shown]
        if named.location in (each.store.location for each in node.facts.readings):
            return []  # The machine has this firmware, and it has turned out to hold nothing.
    known = ", ".join(store.location for store in node.setup.stores) or "none"
    raise Problem("no-such-store", f"There is no store at {place}.", f"Those configured: {known}.")


def forget_name(root: Root, unit: str | None) -> tuple[str, list[Finding]]:
    """Accept the present name as the node's own. Returns it."""
    with Node.changing(root, unit) as node:
        plan = node.plan
        record = plan.record or Record(machine=node.facts.machine_id)
        name = plan.naming.present or (record.name if record.renamed_from else "")
        if not is_real(name):
            raise Problem(
                "name-invalid",
                f"The present name ({name or 'unknown'}) is not one that a node should take.",
                "Give the host its new name first.",
            )
        if doubted := node.evidence.doubted:
            record = record._replace(disowned=(*record.disowned, doubted))
        if node.facts.certified_name:  # With none, this may be a template.
            record = record.as_joined()
        record = record._replace(name=name, renamed_from="", stopgap=False, refused=False)
        holders, findings = save(node, record.claiming(node.agent.full_name(name, plan.node_id)))
    if not holders:
        cause = findings[-1].message if findings else "No store is configured."
        raise Problem("store-unwritable", f"The name was not saved. {cause}", "Mend a store first.")
    if old := plan.naming.renamed_from or _joined_name(node, name):
        findings.append(info("renamed", f"The old Node {old} remains.", old_node_advice(node, old)))
    return name, findings


def _joined_name(node: Node, new: str) -> str:
    """The name that is being given up, if this node is known to have joined under it."""
    old = node.plan.naming.registered_in_full
    had_joined = old in (node.facts.certified_name, node.facts.accepted_name)
    return old if had_joined and node.plan.naming.registered != new and is_real(old) else ""


def _may_clear(reading: Reading) -> bool:
    """A firmware store clears only what is ours. A directory may have another program's file."""
    return reading.store.in_firmware or reading.seal is not None or FORMAT.encode() in reading.data


def _clear(store: Store) -> bool:
    try:
        return store.clear(Deadline(COMMAND_SECONDS))
    except StoreError as failure:
        message = f"Cannot clear {store.shown}: {failure.cause}. The live files were left alone."
        raise Problem("store-unavailable", message, failure.fix) from None


def _not_cleared(reading: Reading) -> Finding:
    message = f"If {reading.store.shown} has a record, it is still there: {reading.cause}."
    clear = on_node("forget", "--store", reading.store.type)
    # Without its tools, this system cannot have written it, and no second try would clear it.
    kind = info if reading.is_hopeless else error
    return kind("store-unavailable", message, ("To clear it, once it can be reached: ", clear))


def _remains(node: Node) -> list[Finding]:
    findings, facts, record = [], node.facts, node.plan.record
    certified = facts.certified_name
    # A TPM that does not answer only seems to be a seed: it cannot be written just now.
    is_in_doubt = any(each.is_late for each in facts.readings) and not (record and record.derived)
    has_seed = facts.derives and not (facts.seed_kind == "auto-tpm" and is_in_doubt)
    if node.agent.profile.has_password and has_seed:
        message = (
            "This node has a seed, which will bring its derived password back at the next start."
        )
        fix = f"For a new one, {node.setup.seed.how_to_renew(node.root)}."
        findings.append(warning("seed-remains", message, fix))
    if certified:
        message = f"The kubelet's certificate still names this node {certified}."
        file = shlex.quote(node.root.shown(node.agent.certificate_file))
        findings.append(info("certificate-remains", message, f"Before cloning the disk: rm {file}"))
    return findings
