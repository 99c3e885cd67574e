"""Bringing a host to what the chart asks for, or else leaving it as it was."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from nodepw_agent import __version__
from nodepw_agent.agent.unit import Unit, enabled_units, read_unit, unit_name
from nodepw_agent.config import CHART_FILE
from nodepw_agent.findings import Finding, Problem, warning
from nodepw_agent.host import durability, files
from nodepw_agent.host.root import Root
from nodepw_agent.provision.install import is_reporting
from nodepw_agent.provision.pod import host, place, settings

UNPACKED = (
    "/var/lib/nodepw-agent-bundle",
    "/usr/local/lib/nodepw-agent-bundle",
    "/opt/nodepw-agent-bundle",
    "/run/nodepw-agent-bundle",
)
_LARGEST_FILE = 1 << 27
_REPORT_FLAGS = {True: "--report", False: "--no-report"}
# The findings that show that a key's value does not work here. A node that lost its password would
# wait, or would find no copy. `keep-in-firmware` has none: it uses whatever firmware does work.
_FAULTS = {
    "stores": ("store-unavailable", "store-unwritable", "seal-failed"),
    "seed": ("seed-unavailable", "seed-invalid"),
}


class Wanted(NamedTuple):
    bundle: bytes
    config: Mapping[str, object]
    report: bool
    unit: str | None
    directory: str | None


class _Change(NamedTuple):
    unit: Unit
    installed: str | None  # The program that the host has now.
    program: str
    is_new: bool
    config: Mapping[str, object]  # Without the keys that the host sets itself.
    is_reconfigured: bool


class PodLog(NamedTuple):
    lines: list[str]
    findings: list[Finding]


def install(root: Root, wanted: Wanted) -> PodLog:
    settings.require_valid(root, wanted.config)
    unit = _agent_unit(root, wanted.unit)
    installed = place.installed_program(unit.hook_program, wanted.directory)
    if installed and not place.is_replaceable(installed):
        lines = [f"{installed} was installed in another way, and is left as it is."]
        if not _can_report(installed):
            message = f"{installed} is too old for the chart's configuration and for reports."
            fix = f"Upgrade it to {__version__} or later, then delete this pod."
            return PodLog(lines, [warning("program-too-old", message, fix)])
        program, is_new = installed, False
    else:
        program = place.choose_path(installed, wanted.directory)
        is_new = files.read_file(program, _LARGEST_FILE) != wanted.bundle
        lines = [f"Put nodepw-agent {__version__} at {program}."] if is_new else []

    on_host = settings.keys_set_on_host(root)
    kept = [key for key in wanted.config if key in on_host]
    lines += [f"`{key}` keeps the value that it has in {on_host[key]}." for key in kept]
    config = {key: value for key, value in wanted.config.items() if key not in kept}
    is_reconfigured = root.read(CHART_FILE, _LARGEST_FILE) != settings.file_content(config)
    if is_reconfigured:
        lines.append(f"{'Wrote' if config else 'Removed'} {CHART_FILE}.")

    change = _Change(unit, installed, program, is_new, config, is_reconfigured)
    done = _carry_out(root, wanted, change)
    is_changed = is_new or is_reconfigured or done.fields["changed"]
    lines.append("Nothing was restarted." if is_changed else "Nothing has changed.")
    is_hooked = bool(read_unit(root, unit.name, None).hook)  # Not if the operator has masked it.
    lines.append(f"{unit.name} is {'' if is_hooked else 'NOT '}hooked.")
    return PodLog(lines, done.findings)


def _carry_out(root: Root, wanted: Wanted, change: _Change) -> host.Printed:
    """Returns the answer of `install`. If any step fails, those before it are taken back."""
    program, installed = change.program, change.installed
    for_unit = ("--unit", change.unit.name) if wanted.unit else ()
    # Beside its final place, so that it is tried on the same mount and with the same label.
    beside = f"{os.path.dirname(program)}/.nodepw-agent.new"
    files.remove_file(beside)  # A pod that was killed may have left it.
    on_trial = beside if change.is_new else program
    with ExitStack() as undo:
        undo_last = undo.enter_context(ExitStack())
        if change.is_new:
            # Unpacking one version clears out the other, which then has to be unpacked again.
            undo.callback(_restore_unpacked, installed)
            _put(undo, beside, wanted.bundle, 0o755)
        if change.is_new or change.is_reconfigured:
            before = tried = host.ask(on_trial, "status", *for_unit)
            if change.is_reconfigured:
                content = settings.file_content(change.config)
                _put(undo, root.path(CHART_FILE), content, 0o600)
                tried = host.ask(on_trial, "status", *for_unit)
            _require_valid_configuration(tried)
            _require_no_fault(change, before, tried)
        if change.is_new:
            files.remove_file(beside)
            durability.remember_origin(root, program)
            _put(undo, program, wanted.bundle, 0o755)

        if not change.unit.hook:
            undo.callback(_try, program, "uninstall", *for_unit)
        elif installed:
            undo_last.callback(_try, installed, "install", "--program", installed, *for_unit)
        hook = (program, "install", "--program", program, *for_unit)
        if change.unit.hook and is_reporting(root) != wanted.report:
            undo.callback(_try, *hook, _REPORT_FLAGS[not wanted.report])
        done = host.order(*hook, _REPORT_FLAGS[wanted.report])
        if change.is_reconfigured:
            _require_no_fault(change, before, done)  # Some show only when the identity is saved.
            _require_survival(before, done)
        undo.pop_all()
    return done


def remove(root: Root, unit: str | None, directory: str | None) -> PodLog:
    """Passwords and stores stay, and so does a program that was installed in another way."""
    name = unit_name(root, unit)
    hooked = read_unit(root, name, None).hook_program
    installed = place.installed_program(hooked, directory)
    removed, lines, findings = [], [], []
    if installed and place.is_replaceable(installed):
        done = host.order(installed, "uninstall")
        removed, findings = done.fields["removed"], done.findings
        if (left := read_unit(root, name, None)).hook:
            lines.append(f"{left.hook_file} is not ours, and still runs the hook. It is left.")
            lines.append(f"So is {installed}, without which the agent might not start.")
        else:
            bundles = filter(place.is_replaceable, [installed, *place.usual_paths(directory)])
            removed += [*_remove_unpacked(), *filter(files.remove_file, bundles)]
    elif installed:
        lines.append(f"{installed} was installed in another way. It and its hook are left.")
        if hooked and _can_report(installed):
            for_unit = ("--unit", unit) if unit else ()
            host.order(installed, "install", "--program", installed, "--no-report", *for_unit)
    elif hooked:
        message = f"The hook cannot be removed, because {hooked} is missing."
        fix = "Upgrade with removeHook=false, which puts the program back, and then with true."
        raise Problem("program-missing", message, fix)
    if files.remove_file(root.link_path(CHART_FILE)):
        removed.append(CHART_FILE)
    lines += [f"Removed {path}" for path in removed] or ["There was nothing to remove."]
    return PodLog([*lines, "The password and its saved copies stay."], findings)


def _agent_unit(root: Root, given: str | None) -> Unit:
    unit = read_unit(root, unit_name(root, given), None)
    if not unit.found:
        raise Problem(
            "unit-not-found",
            f"This host has no {unit.name if given else 'systemd unit of RKE2 or K3s'}.",
            "Set the value unit to the unit that runs the kubelet (on OKD, kubelet.service), "
            "or leave this node out with the value nodeSelector.",
        )
    enabled = enabled_units(root)
    # RKE2 installs both of its units on every host.
    if unit.name not in enabled and (agent := unit_name(root, None)) in enabled:
        raise Problem(
            "unit-not-found",
            f"This host runs {agent}, and not {unit.name}.",
            "Leave the value unit empty, which hooks servers and agents alike. Or leave this "
            "node out with the value nodeSelector.",
        )
    return unit


def _can_report(program: str) -> bool:
    return b"--report" in host.run(program, "install", "--help").stdout


def _require_valid_configuration(answer: host.Printed) -> None:
    for finding in answer.findings:
        if finding.code == "config-invalid":
            raise Problem(finding.code, finding.message, finding.fix)


def _require_no_fault(change: _Change, before: host.Printed, after: host.Printed) -> None:
    """A fault that the host had already is not the new configuration's."""
    codes = [code for key in change.config for code in _FAULTS.get(key, ())]
    for finding in after.findings:
        is_fault = finding.code in codes and finding.severity != "info"
        if is_fault and finding not in before.findings:
            raise _unworkable(finding.message)


def _require_survival(before: host.Printed, after: host.Printed) -> None:
    if before.fields["survives"]["reboot"] and not after.fields["survives"]["reboot"]:
        raise _unworkable("The node would no longer survive a reboot.")


def _unworkable(cause: str) -> Problem:
    message = f"The chart's configuration does not work on this host, and was taken back. {cause}"
    fix = "Correct the values, or set that key for this host in its own config.yaml."
    return Problem("config-unworkable", message, fix)


def _put(undo: ExitStack, path: str, content: bytes | None, mode: int) -> None:
    """Replace or remove a file, and note in `undo` how to take that back."""

    def store(data: bytes | None) -> None:
        if data is None:
            files.remove_file(path)
        elif files.read_file(path, _LARGEST_FILE) != data:
            files.remove_temporaries(path)
            files.write_file(path, data, mode)

    for directory in reversed(Path(path).parents):
        if not directory.exists():
            files.make_directory(str(directory))
            undo.callback(_remove_if_empty, directory)
    undo.callback(store, files.read_file(path, _LARGEST_FILE))
    store(content)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _try(program: str, *arguments: str) -> None:
    """For undoing, where a second failure must not hide the first."""
    with suppress(Problem):
        host.run(program, *arguments)


def _restore_unpacked(installed: str | None) -> None:
    if installed:
        _try(installed, "--version")
    else:
        _remove_unpacked()


def _remove_unpacked() -> list[str]:
    present = list(filter(os.path.isdir, UNPACKED))
    for directory in present:
        # The interpreter goes first: without it, a bundle takes a tree as not unpacked.
        for interpreter in Path(directory).glob("*/bin/python"):
            with suppress(OSError):
                files.remove_file(str(interpreter))
        shutil.rmtree(directory, ignore_errors=True)
    return present
