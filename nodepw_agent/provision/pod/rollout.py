"""Bringing a host to what the chart asks for, or else leaving it as it was."""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from nodepw_agent import __version__
from nodepw_agent.agent.unit import Unit, read_unit, unit_name
from nodepw_agent.findings import Finding, Problem, warning
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.provision.pod import host, place, settings

UNPACKED = (
    "/var/lib/nodepw-agent-bundle",
    "/usr/local/lib/nodepw-agent-bundle",
    "/opt/nodepw-agent-bundle",
    "/run/nodepw-agent-bundle",
)
_LARGEST_FILE = 1 << 27
# With one of these, a node that has lost its password would wait, or would find no copy of it.
_UNWORKABLE = (
    *("store-unavailable", "store-unwritable", "seal-failed"),
    *("seed-unavailable", "seed-invalid"),
)


class Wanted(NamedTuple):
    bundle: bytes
    config: Mapping[str, object]
    report: bool
    unit: str | None
    directory: str | None


class Outcome(NamedTuple):
    lines: list[str]
    findings: list[Finding]


def install(root: Root, wanted: Wanted) -> Outcome:
    settings.require_valid(root, wanted.config)
    unit = _agent_unit(root, wanted.unit)
    installed = place.installed_program(unit.hook_program, wanted.directory)
    if installed and not place.is_replaceable(installed):
        lines = [f"{installed} was installed in another way, and is left as it is."]
        if b"--report" not in host.run(installed, "install", "--help").stdout:
            message = f"{installed} is too old for the chart's configuration and for reports."
            fix = f"Upgrade it to {__version__} or later, then delete this pod."
            return Outcome(lines, [warning("program-too-old", message, fix)])
        program, is_new = installed, False
    else:
        program, lines = place.choose_path(installed, wanted.directory), []
        is_new = files.read_file(program, _LARGEST_FILE) != wanted.bundle

    on_host = settings.keys_set_on_host(root)
    kept = [key for key in wanted.config if key in on_host]
    lines += [f"`{key}` keeps the value that it has in {on_host[key]}." for key in kept]
    config = settings.file_content({k: v for k, v in wanted.config.items() if k not in kept})
    is_reconfigured = root.read(settings.CHART_FILE, _LARGEST_FILE) != config
    for_unit = ("--unit", unit.name) if wanted.unit else ()

    with ExitStack() as undo:
        runner = program
        if is_new:
            # Unpacking one version clears out the other, which then has to be unpacked again.
            undo.callback(_restore_unpacked, installed)
            # Beside its final place, so that it is tried on the same mount and with the same label.
            runner = f"{os.path.dirname(program)}/.nodepw-agent.new"
            files.remove_file(runner)
            _put(undo, runner, wanted.bundle, 0o755)
        if is_new or is_reconfigured:
            before = host.ask(runner, "status", *for_unit)
        if is_reconfigured:
            _put(undo, root.path(settings.CHART_FILE), config, 0o600)
            # `status` goes first because it writes nothing. Some faults show only in a save.
            _require_no_harm(before, host.ask(runner, "status", *for_unit).findings)
            saved = host.order(runner, "install", "--save-only", *for_unit)
            _require_no_harm(before, saved.findings)
            _require_survival(before, saved)
            lines.append(f"{'Wrote' if config else 'Removed'} {settings.CHART_FILE}.")
        if is_new:
            files.remove_file(runner)
            _put(undo, program, wanted.bundle, 0o755)
            lines.append(f"Put nodepw-agent {__version__} at {program}.")
        if not unit.hook:
            undo.callback(_try, program, "uninstall", *for_unit)
        report = "--report" if wanted.report else "--no-report"
        done = host.order(program, "install", "--program", program, report, *for_unit)
        undo.pop_all()

    is_changed = is_new or is_reconfigured or done.fields.get("changed")
    state = "is hooked. Nothing was restarted" if is_changed else "is hooked. Nothing has changed"
    return Outcome([*lines, f"{unit.name} {state}."], done.findings)


def remove(root: Root, unit: str | None, directory: str | None) -> Outcome:
    """Passwords and stores stay, and so does a program that was installed in another way."""
    hooked = read_unit(root, unit_name(root, unit), None).hook_program
    installed = place.installed_program(hooked, directory)
    removed, lines, findings = [], [], []
    if installed and place.is_replaceable(installed):
        done = host.order(installed, "uninstall")
        removed, findings = done.fields["removed"], done.findings
        bundles = filter(place.is_replaceable, [installed, *place.usual_paths(directory)])
        removed += [*_remove_unpacked(), *filter(files.remove_file, bundles)]
    elif installed:
        lines.append(f"{installed} was installed in another way. It and its hook are left.")
        if hooked and b"--report" in host.run(installed, "install", "--help").stdout:
            for_unit = ("--unit", unit) if unit else ()
            host.order(installed, "install", "--program", installed, "--no-report", *for_unit)
    elif hooked:
        message = f"The hook cannot be removed, because {hooked} is missing."
        fix = "Upgrade with removeHook=false, which puts the program back, and then with true."
        raise Problem("program-missing", message, fix)
    if files.remove_file(root.link_path(settings.CHART_FILE)):
        removed.append(settings.CHART_FILE)
    lines += [f"Removed {path}" for path in removed] or ["There was nothing to remove."]
    return Outcome([*lines, "The password and its saved copies stay."], findings)


def _agent_unit(root: Root, given: str | None) -> Unit:
    unit = read_unit(root, unit_name(root, given), None)
    if not unit.found:
        raise Problem(
            "unit-not-found",
            f"This host has no {unit.name if given else 'systemd unit of RKE2 or K3s'}.",
            "Set the value unit to the unit that runs the kubelet (on OKD, kubelet.service), "
            "or leave this node out with the value nodeSelector.",
        )
    return unit


def _require_no_harm(before: host.Answer, findings: Iterable[Finding]) -> None:
    """A fault that the host had already is not the new configuration's."""
    for finding in findings:
        is_fault = finding.code in _UNWORKABLE and finding.severity != "info"
        if is_fault and finding not in before.findings:
            raise _unworkable(finding.message)


def _require_survival(before: host.Answer, after: host.Answer) -> None:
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
