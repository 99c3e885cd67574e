"""Writing an identity: to the stores first, then to the agent's files. All under the lock."""

import json
import os
import time
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.agent.live import LiveFile, pin_file, unwritable, write_live
from nodepw_agent.findings import Command, Finding, Fix, Problem, info, on_node, parts_of, warning
from nodepw_agent.host import efi, files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.node.messages import Wording, about_stores
from nodepw_agent.node.node import COMMAND_SECONDS, Node
from nodepw_agent.policy.facts import Facts, Waited
from nodepw_agent.policy.record import (
    as_kept_in,
    is_wanted,
    next_serial,
    stale_stores,
    targets,
    without_tokens,
)
from nodepw_agent.stores.base import KEEP_IN_FIRMWARE, OTHER_FIRMWARE, Reading, Store, StoreError
from nodepw_agent.stores.firmware import EfiStore

_FAILURES_FILE = "/run/nodepw-agent-failed-writes.json"


# The stores


class Saved(NamedTuple):
    holders: list[Store]
    findings: list[Finding]


class Written(NamedTuple):
    holders: list[Store]
    failures: list[tuple[Reading, StoreError]]
    asides: dict[str, str]  # The file that a store's old record went to, by the store's location.


def save(node: Node, record: Record, deadline: Deadline | None = None) -> Saved:
    """A store that fails is a finding, and the others are still written."""
    written = write_stores(node.facts, record, deadline or Deadline(COMMAND_SECONDS))
    in_firmware = any(store.in_firmware for store in written.holders)
    failed = [
        warning(
            "store-unwritable",
            f"The identity was not saved in {reading.store.shown}: {failure.cause}.",
            failure.fix,
            reading.store.location,
        )
        for reading, failure in written.failures
        if not (reading.role == KEEP_IN_FIRMWARE and in_firmware)  # One kind of firmware will do.
    ]
    _note_failed_writes(node.root, failed)
    return Saved(written.holders, about_stores(node, written.asides, in_firmware) + failed)


def write_stores(facts: Facts, record: Record, deadline: Deadline) -> Written:
    record = without_tokens(facts, record)
    record = record._replace(serial=next_serial(facts, record, int(time.time())))
    holders, failures, asides = written = Written([], [], {})
    pending = targets(facts, record)
    while pending:
        reading = pending.pop(0)
        if not is_wanted(reading, holders):
            continue
        store, is_foreign = reading.store, facts.is_foreign(reading)
        is_slow = [each.store.is_sealed or each.store.uses_tpm for each in (reading, *pending)]
        allowed = deadline if is_slow[0] and not any(is_slow[1:]) else deadline.share()
        kept = as_kept_in(store, facts, record)
        try:
            if is_foreign or not reading.holds(kept):
                if is_foreign or _would_lose(reading, kept, holders):
                    asides[store.location] = store.keep_aside(reading, allowed)
                store.write(store.carrying_over(reading, kept, is_foreign), allowed)
            if displaced := reading.record and reading.record.displaced_record():
                # Again after each boot, so that `import` has a file for it.
                store.keep_aside(Reading(store, "ok", displaced), allowed)
        except StoreError as failure:
            failures.append((reading, failure))
        else:
            holders.append(store)
    for reading in filter(facts.is_foreign, facts.having(OTHER_FIRMWARE)):
        with suppress(StoreError):  # Only so that `import` has a file after a board swap.
            asides[reading.store.location] = reading.store.keep_aside(reading, deadline)
    return written


def _would_lose(reading: Reading, record: Record, holders: list[Store]) -> bool:
    """Whether writing the record destroys something, which must then be set aside first."""
    if reading.record is None:
        return reading.state == "damaged"
    fitted, displaced = reading.store.fit(record), reading.record.password
    is_wanted_back = displaced in record.irreplaceable() - fitted.irreplaceable()
    if is_wanted_back and not fitted.earlier:
        # A file would not last as long as the firmware does.
        cause = "the password that it holds would not fit beside the new one"
        raise StoreError(cause, ("Move to a shorter password: ", on_node("rotate")))
    safe = fitted.irreplaceable().union(*(s.fit(record).irreplaceable() for s in holders))
    return not reading.record.irreplaceable() <= safe


def save_current(
    root: Root, unit: str | None, refused_name: str = ""
) -> tuple[bool, list[Finding]]:
    """Returns whether a store was written. It creates no identity, so it is safe in an image."""
    with Node.changing(root, unit) as found:
        # What the hook would wait for must not be settled here: a host name may be yet to come.
        facts = found.facts._replace(waited=Waited(False, False), refused_name=refused_name)
        node = Node(root, facts)
        findings = hide_variable(root)
        if node.plan.record is None:
            return False, findings
        stale = stale_stores(facts, node.plan.record)
        saved = save(node, node.plan.record)
        findings += Wording(node, node.plan).of(node.plan.notes)
        return any(store in saved.holders for store in stale), [*findings, *saved.findings]


def save_joining(root: Root, unit: str | None, refused_name: str = "") -> bool:
    """Tell the stores that the node has joined, or was refused. Returns whether that was news.

    A diskless node forgets its certificate and the verdict at a reboot, so this cannot wait.
    """
    with suppress(Problem):  # Whoever cannot write the stores still gets the server's verdict.
        facts = Node.read(root, unit).facts._replace(refused_name=refused_name)
        if now := Node(root, facts).plan.record:
            held = facts.own_records(facts.writable)
            news = (now.provisional, now.refused, now.stopgap)
            if any((each.provisional, each.refused, each.stopgap) != news for each in held):
                return save_current(root, unit, refused_name)[0]
    return False


def failed_writes(root: Root) -> list[Finding]:
    """Those of this boot's last save. Only a write shows that a store is full, for example."""

    def fix_from(parts: list[str | list[str]]) -> Fix:
        return tuple(p if isinstance(p, str) else Command(tuple(p), "node") for p in parts)

    try:
        return [
            warning("store-unwritable", each["message"], fix_from(each["fix"]), each["store"])
            for each in json.loads(root.read_setting(_FAILURES_FILE))
        ]
    except (ValueError, TypeError, KeyError):
        return []


def _note_failed_writes(root: Root, failures: list[Finding]) -> None:
    noted = [
        {
            "store": each.subject,
            "message": each.message,
            "fix": [part if isinstance(part, str) else part.words for part in parts_of(each.fix)],
        }
        for each in failures
    ]
    with suppress(OSError):
        if noted:
            files.write_file(root.path(_FAILURES_FILE), json.dumps(noted).encode())
        else:
            files.remove_file(root.path(_FAILURES_FILE))


def hide_variable(root: Root) -> list[Finding]:
    """In case the early-boot unit is missing, or could not."""
    if not readable_variable(root):
        return []
    with suppress(OSError):
        efi.make_private(root)
    return readable_variable(root)


def readable_variable(root: Root) -> list[Finding]:
    if not efi.is_readable_by_others(root):
        return []
    if not EfiStore(root).read(Deadline(COMMAND_SECONDS)).data:  # It is not ours to change.
        return []
    message = f"Every user can read {root.shown(efi.FILE)}, which holds the password."
    fix = (on_node("install"), f"\nIf this stays: {efi.how_to_hide(root)}")
    return [warning("firmware-readable", message, fix)]


# The agent's files


def pin_name(node: Node, name: str) -> list[Finding]:
    """Hand the name to the agent through its environment; with none, take back any earlier one."""
    root, path = node.root, pin_file(node.unit)
    line = f"{node.agent.profile.variable('NODE_NAME')}={name}"
    try:
        if not name:
            files.remove_file(root.path(path))
        elif root.read_setting(path).strip() != line:
            files.make_directory(os.path.dirname(root.path(path)), 0o700)
            write_live(root, path, line)
    except OSError as failure:
        message = f"The name is not pinned: {root.shown(path)}: {files.reason(failure)}."
        return [warning("name-not-pinned", message, "Check that /run is writable and has room.")]
    return []


def fill_in(node: Node, record: Record) -> list[Finding]:
    """Write only what is missing: a usable password or id is never touched."""
    root, live, findings = node.root, node.live, []
    # The id first: a password is what tells the next start that nothing is left to do.
    if record.id and not live.id:
        try:
            _write(root, live.id_file, record.id, keep_old=False)
        except Problem as problem:
            if node.agent.uses_id and not live.password:
                raise
            findings.append(problem.finding._replace(severity="warning"))
    if not live.leftover.value:
        findings += _remove_leftover(root, live.leftover, keep_old=live.leftover.is_damaged)
    if not live.password:
        findings += _write(root, live.file, record.password, keep_old=live.file.is_damaged)
    return findings


def switch_identity(node: Node, record: Record) -> list[Finding]:
    """Replace the live identity, as only an operator or the server's verdict may."""
    root, live = node.root, node.live
    holders, findings = save(node, record)
    lasting = (store.fit(record) for store in holders if not store.why_volatile())
    safe = {"", record.password, record.id}.union(*(each.irreplaceable() for each in lasting))

    def at_risk(file: LiveFile) -> bool:
        return file.is_damaged or file.value not in safe

    if record.id and record.id != live.id:
        findings += _write(root, live.id_file, record.id, keep_old=at_risk(live.id_file))
    if record.password != live.file.value:
        findings += _write(root, live.file, record.password, keep_old=at_risk(live.file))
    return findings + _remove_leftover(root, live.leftover, keep_old=at_risk(live.leftover))


def _write(root: Root, file: LiveFile, value: str, keep_old: bool) -> list[Finding]:
    try:
        findings = _keep_aside(root, file) if keep_old else []
        write_live(root, file.path, value)
    except OSError as failure:
        raise cannot_write(root.shown(file.path), failure) from None
    return findings


def _remove_leftover(root: Root, leftover: LiveFile, keep_old: bool) -> list[Finding]:
    if leftover.data is None:
        return []
    try:
        findings = _keep_aside(root, leftover) if keep_old else []
        files.remove_file(root.link_path(leftover.path))
    except OSError as failure:
        raise cannot_write(root.shown(leftover.path), failure) from None
    message = f"{root.shown(leftover.path)} was removed: the agent would have made it the password."
    return [*findings, info("leftover-removed", message, "")]


def _keep_aside(root: Root, file: LiveFile) -> list[Finding]:
    aside = files.keep_aside(root.path(file.path), file.data or b"")
    message = f"What {root.shown(file.path)} held was kept aside as {aside}."
    return [info("kept-aside", message, "")]


def cannot_write(shown: str, failure: OSError) -> Problem:
    return unwritable(shown, files.reason(failure), isinstance(failure, PermissionError))
