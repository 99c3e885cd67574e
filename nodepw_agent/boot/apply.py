"""Writing the agent's files. All of it runs under the lock, and after the stores."""

import os
from contextlib import suppress

from nodepw_agent.agent.live import (
    ID_FILE,
    PASSWORD_FILE,
    Live,
    LiveFile,
    pin_file,
    unwritable,
    write_live,
)
from nodepw_agent.boot.observe import COMMAND_SECONDS
from nodepw_agent.boot.save import save
from nodepw_agent.findings import Finding, Problem, info, warning
from nodepw_agent.host import efi, files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.stores.efi import EfiStore


def pin_name(root: Root, observation: Observation, name: str) -> list[Finding]:
    """Hand the name to the agent through its environment; with none, take back any earlier one."""
    path = pin_file(observation.agent.unit.name)
    line = f"{observation.agent.profile.variable('NODE_NAME')}={name}"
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
    fix = f"{root.command('install')}\nIf this stays: {efi.how_to_hide(root)}"
    return [warning("firmware-readable", message, fix)]


def drop_template_identity(root: Root, found: Observation, seen: Observation) -> Observation:
    """`found` has the live files as they are. The template's record keeps what is deleted here."""
    try:
        for path in seen.from_template:
            files.remove_file(root.path(path))
    except OSError as failure:  # The node starts with what it has.
        finding = _unwritable(root, path, failure).finding._replace(severity="warning")
        return seen._replace(live=found.live, from_template=(), findings=(*seen.findings, finding))
    return seen


def fill_in(root: Root, live: Live, record: Record, needs_id: bool = True) -> list[Finding]:
    """Write only what is missing: a usable password or id is never touched."""
    findings = []
    # The id first: a password is what tells the next start that nothing is left to do.
    if record.id and not live.id:
        try:
            _write(root, live.id_file, record.id, keep_old=False)
        except Problem as problem:
            if needs_id and not live.password:
                raise
            findings.append(problem.finding._replace(severity="warning"))
    if not live.leftover.value:
        findings += _remove_leftover(root, live.leftover, keep_old=live.leftover.is_damaged)
    if not live.password:
        findings += _write(root, live.file, record.password, keep_old=live.file.is_damaged)
    return findings


def switch_identity(root: Root, observation: Observation, record: Record) -> list[Finding]:
    """Replace the live identity, as only an operator or the server's verdict may."""
    live = observation.live
    holders, findings = save(root, observation, record, Deadline(COMMAND_SECONDS))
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
    assert file.path in (PASSWORD_FILE, ID_FILE)
    try:
        findings = _keep_aside(root, file) if keep_old else []
        write_live(root, file.path, value)
    except OSError as failure:
        raise _unwritable(root, file.path, failure) from None
    return findings


def _remove_leftover(root: Root, leftover: LiveFile, keep_old: bool) -> list[Finding]:
    if leftover.data is None:
        return []
    try:
        findings = _keep_aside(root, leftover) if keep_old else []
        files.remove_file(root.link_path(leftover.path))
    except OSError as failure:
        raise _unwritable(root, leftover.path, failure) from None
    message = f"{root.shown(leftover.path)} was removed: the agent would have made it the password."
    return [*findings, info("leftover-removed", message, "")]


def _keep_aside(root: Root, file: LiveFile) -> list[Finding]:
    aside = files.keep_aside(root.path(file.path), file.data or b"")
    message = f"What {root.shown(file.path)} held was kept aside as {aside}."
    return [info("kept-aside", message, "")]


def _unwritable(root: Root, path: str, failure: OSError) -> Problem:
    return unwritable(root.shown(path), files.reason(failure), isinstance(failure, PermissionError))
