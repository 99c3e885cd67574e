"""Bringing a host to what the chart asks for, from whatever state it is in.

A new program or configuration is tried before it is accepted. Each run first ends the trials that
it finds, and last checks the result, so the run after a kill ends as an undisturbed one would.
"""

from contextlib import suppress
from typing import NamedTuple

from nodepw_agent import __version__
from nodepw_agent.agent.unit import (
    Unit,
    enabled_units,
    owned_by_machine_config,
    read_unit,
    unit_name,
)
from nodepw_agent.config import CHART_FILE
from nodepw_agent.findings import Finding, Problem, warning
from nodepw_agent.host import durability, files
from nodepw_agent.host.root import Root
from nodepw_agent.pod import host, place, settings
from nodepw_agent.pod.host import Printed, Program

# Earlier releases lack commands that the pod gives, or would rewrite a MachineConfig's drop-in.
_OLDEST_USABLE = (0, 3, 0)


class Wanted(NamedTuple):
    bundle: bytes
    config: settings.Config
    unit: str | None = None
    directory: str | None = None

    @property
    def for_unit(self) -> tuple[str, ...]:
        return ("--unit", self.unit) if self.unit else ()


class PodLog(NamedTuple):
    lines: list[str]
    findings: list[Finding]


def install(root: Root, wanted: Wanted, report: bool) -> PodLog:
    unit = _agent_unit(root, wanted.unit)
    places = place.Places(root, unit.hook_program, wanted.directory)
    end_trials(places)
    settings.require_valid(root, wanted.config)
    installed, log = places.installed(), PodLog([], places.passed_over())
    if is_machine_configs(root, unit):
        log.lines.append(f"{unit.hook_file} belongs to a MachineConfig, and is left as it is.")
    if installed and not place.is_replaceable(root, installed.path):
        log.lines.append(f"{installed.path} was installed in another way, and is left as it is.")
        if not can_serve_chart(installed):
            message = f"{installed.path} is too old for the chart's configuration and for reports."
            fix = f"Upgrade it to {__version__} or later, then delete this pod."
            return PodLog(log.lines, [*log.findings, warning("program-too-old", message, fix)])
        program, is_new = installed, False
    else:
        program = Program(root, places.choose())
        is_new = not place.holds(root, program.path, wanted.bundle)
        log.lines.extend([f"Put nodepw-agent {__version__} at {program.path}."] if is_new else [])

    on_host = settings.keys_set_on_host(root)
    kept = [key for key in wanted.config if key in on_host]
    log.lines.extend(f"`{key}` keeps the value that it has in {on_host[key]}." for key in kept)
    wanted = wanted._replace(config={k: v for k, v in wanted.config.items() if k not in kept})
    if is_reconfigured := not settings.is_in_force(root, wanted.config):
        log.lines.append(f"{'Wrote' if wanted.config else 'Removed'} {CHART_FILE}.")

    try:
        if is_new or is_reconfigured:
            on_trial = places.put_on_trial(wanted.bundle) if is_new else program
            _try_out(on_trial, wanted, is_hooked=bool(unit.hook))
        if is_new:
            durability.remember_origin(root, program.path)
            files.move_file(root.path(on_trial.path), root.path(program.path))
        done = _hook(program, wanted, report)
    except BaseException:
        with suppress(Problem, OSError):  # A second failure must not hide the first.
            _give_up(places, installed, unit)
        raise
    settings.accept(root)
    host.reload_if_stale(root, unit.name)
    if report:
        host.start_reports(root)

    is_changed = is_new or is_reconfigured or done.fields["changed"]
    log.lines.append("Nothing was restarted." if is_changed else "Nothing has changed.")
    is_hooked = bool(read_unit(root, unit.name, None).hook)  # Not if the operator has masked it.
    log.lines.append(f"{unit.name} is {'' if is_hooked else 'NOT '}hooked.")
    return PodLog(log.lines, log.findings + done.findings)


def end_trials(places: place.Places) -> None:
    settings.end_trial(places.root)
    places.end_trial()


def is_machine_configs(root: Root, unit: Unit) -> bool:
    return unit.hook_file in owned_by_machine_config(root)


def can_serve_chart(program: Program) -> bool:
    return program.version() >= _OLDEST_USABLE


def _try_out(program: Program, wanted: Wanted, is_hooked: bool) -> None:
    """Changes no unit, and leaves a new configuration on trial."""
    root, before = program.root, _status(program, wanted)
    if settings.is_in_force(root, wanted.config):
        return
    settings.put_on_trial(root, wanted.config)
    # Some faults show only in a save. With no hook, no unit would hide a copy in a UEFI variable.
    saved = program.order("install", "--save-only", *wanted.for_unit) if is_hooked else None
    after = _status(program, wanted)
    settings.require_working(root, wanted.config, after, saved.findings if saved else None)
    if saved and before.fields["survives"]["reboot"] and not after.fields["survives"]["reboot"]:
        raise settings.unworkable("The node would no longer survive a reboot.")


def _hook(program: Program, wanted: Wanted, report: bool) -> Printed:
    flag = "--report" if report else "--no-report"
    done = program.order("install", "--program", program.path, flag, *wanted.for_unit)
    if wanted.config:
        status = _status(program, wanted)
        settings.require_working(program.root, wanted.config, status, done.findings)
    return done


def _status(program: Program, wanted: Wanted) -> Printed:
    answer = program.ask("status", *wanted.for_unit)
    for finding in answer.findings:
        has_failed = finding.severity == "error" and "installed" not in answer.fields
        if has_failed or finding.code == "config-invalid":
            raise Problem.of(finding)
    return answer


def _give_up(places: place.Places, had: Program | None, unit: Unit) -> None:
    """`had` and `unit` are as this run found them."""
    end_trials(places)
    if had:
        had.version()  # A new bundle that has run clears out the old one's tree. This unpacks it.
    elif not unit.hook:
        if program := places.installed():
            program.order("uninstall")
        places.remove_bundles()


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
