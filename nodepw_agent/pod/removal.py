"""Taking the chart's work off a host. Each step can be done again after a kill."""

from nodepw_agent import __version__
from nodepw_agent.agent.unit import Unit, read_unit, unit_name
from nodepw_agent.config import CHART_FILE
from nodepw_agent.findings import Finding, Problem, on_node, warning
from nodepw_agent.host.root import Root
from nodepw_agent.pod import host, place, rollout, settings
from nodepw_agent.pod.host import Program
from nodepw_agent.pod.rollout import PodLog, Wanted
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES


def remove(root: Root, wanted: Wanted, purge: bool) -> PodLog:
    """The live password stays, and so does a hook or a program that came in another way."""
    unit = read_unit(root, unit_name(root, wanted.unit), None)
    places = place.Places(root, unit.hook_program, wanted.directory)
    rollout.end_trials(places)
    installed, log = places.installed(), PodLog([], places.passed_over())
    if stays := _why_not_the_charts(root, unit, installed):
        if installed and unit.hook and rollout.can_serve_chart(installed):
            installed.order("install", "--program", installed.path, "--no-report", *wanted.for_unit)
    elif installed or unit.hook or purge:
        try:
            stays = _unhook(_able_program(places, wanted, purge), unit, wanted, purge, log)
        except Problem as problem:
            if installed:
                raise
            raise Problem.of(_with_program_gone(problem.finding), problem.status) from None
        finally:
            rollout.end_trials(places)
    host.reload_if_stale(root, unit.name)

    removed = [] if stays else places.remove_bundles()
    removed += [CHART_FILE] if place.remove_with_directories(root, CHART_FILE) else []
    lines = [*filter(None, [stays]), *log.lines, *(f"Removed {path}" for path in removed)]
    if purge and stays:
        forget = on_node("forget", "--saved", *wanted.for_unit)
        message = "The saved copies were not purged, because this host keeps its hook."
        fix = ("Remove the hook in the way that it came, then: ", forget)
        log.findings.append(warning("not-purged", message, fix))
    is_purged = purge and not stays
    last = "The live password stays." if is_purged else "The password and its saved copies stay."
    findings = [each if stays else _with_program_gone(each) for each in dict.fromkeys(log.findings)]
    return PodLog([*(lines or ["There was nothing to remove."]), last], findings)


def _with_program_gone(finding: Finding) -> Finding:
    first = (
        "The program is no longer on this host. To run it there, upgrade with removeHook=false "
        "and purge=false.\n"
    )
    return finding._replace(fix=(first, finding.fix)) if finding.fix else finding


def _why_not_the_charts(root: Root, unit: Unit, installed: Program | None) -> str | None:
    if rollout.is_machine_configs(root, unit):
        return f"{unit.hook_file} belongs to a MachineConfig. It and its program are left."
    if installed and not place.is_replaceable(root, installed.path):
        return f"{installed.path} was installed in another way. It and its hook are left."
    return None


def _able_program(places: place.Places, wanted: Wanted, purge: bool) -> Program:
    """The host's copy needs no room on the disk. But it may be gone or broken.

    A purge cannot be undone, so no older guard than the image's decides on it.
    """
    installed = places.installed()
    version = installed.version() if installed else ()
    if installed and version and (not purge or version >= host.version_in(__version__)):
        return installed
    return places.put_on_trial(wanted.bundle)


def _unhook(program: Program, unit: Unit, wanted: Wanted, purge: bool, log: PodLog) -> str | None:
    """Returns why the program must stay, if it must."""
    if purge:
        _prepare_purge(program, wanted)
    _uninstall(program, log)
    if (left := read_unit(program.root, unit.name, None)).hook:
        return (
            f"{left.hook_file} is not ours, and still runs the hook. It is left.\n"
            "So is the program, without which the agent might not start."
        )
    if purge:
        _purge(program, wanted, log)
    return None


def _prepare_purge(program: Program, wanted: Wanted) -> None:
    """A purge that is refused must leave the hook, which restores and heals from the copies."""
    root = program.root
    if wanted.config and not root.exists(CHART_FILE):
        # An earlier removal took the file that names the stores.
        settings.require_valid(root, wanted.config)
        settings.put_on_trial(root, wanted.config)
    # Without --yes it deletes nothing, but says whether it would refuse.
    for finding in program.ask("forget", "--saved", *wanted.for_unit).findings:
        if finding.code != "not-confirmed":
            raise Problem.of(finding)


def _purge(program: Program, wanted: Wanted, log: PodLog) -> None:
    """With the hook gone, so that no start of the agent saves a new copy."""
    done = program.ask("forget", "--saved", "--yes", *wanted.for_unit)
    if "cleared" not in done.fields:
        raise Problem.of(done.findings[-1])
    log.lines.extend(f"Cleared {each}" for each in done.fields["cleared"])
    # All that can be an error now is firmware that nobody asked for, and that does not answer.
    log.findings.extend(
        each._replace(severity="warning") if each.severity == "error" else each
        for each in done.findings
    )
    for directory in DEFAULT_DIRECTORIES:
        place.remove_empty(program.root, directory)
    _uninstall(program, log)  # The unit that hides a UEFI variable stays until the variable goes.


def _uninstall(program: Program, log: PodLog) -> None:
    done = program.order("uninstall")
    log.lines.extend(f"Removed {path}" for path in done.fields["removed"])
    log.findings.extend(done.findings)
