"""Adding and removing the systemd wiring on this host."""

import os
import shutil
import sys
from contextlib import suppress

from nodepw_agent.agent.profiles import AGENT_UNITS
from nodepw_agent.agent.settings import read_agent
from nodepw_agent.agent.unit import LOCAL_UNITS, is_masked, unit_name
from nodepw_agent.boot.observe import COMMAND_SECONDS, changing_node
from nodepw_agent.boot.save import save
from nodepw_agent.config import config_files
from nodepw_agent.findings import Finding, Problem, info, warning
from nodepw_agent.host import durability, files, process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.policy.plan import current_plan
from nodepw_agent.provision.units import DROP_IN, HEAL_UNIT, unit_files

_PACKAGED_UNITS = "/usr/lib/systemd/system"
_EXTENSION_MARK = "/usr/lib/extension-release.d/extension-release.nodepw-agent"


def locate(root: Root, given: str | None) -> str:
    """The path that the user ran, with its symlinks: those are what upgrades keep."""
    if given:
        return given
    path = os.path.abspath(sys.argv[0])
    if not path.endswith("__main__.py"):
        return root.inside(path)
    if found := shutil.which("nodepw-agent", path=os.path.dirname(sys.executable)):
        return found
    fix = "Install the package, and run `nodepw-agent install` or give --program."
    raise Problem("program-missing", "There is no nodepw-agent command for the hook to run.", fix)


def units_to_hook(root: Root, unit: str | None) -> list[str]:
    return list(dict.fromkeys([*([] if unit else AGENT_UNITS), unit_name(root, unit)]))


def add_wiring(root: Root, units: list[str], program: str) -> list[Finding]:
    findings = [
        warning("unit-not-found", f"There is no {name} here yet.", "Check its spelling.")
        for name in units
        if name not in (*AGENT_UNITS, "kubelet.service") and not read_agent(root, name).unit.found
    ]
    for name, text in unit_files(program, units).items():
        local = f"{LOCAL_UNITS}/{name}"
        # A copy of the package's own file would hide that file's later versions.
        # An extension's files come too late: at boot, units are read before it is merged.
        needs_local = root.has_entry(local) or root.exists(_EXTENSION_MARK)
        in_force = local if needs_local else f"{_PACKAGED_UNITS}/{name}"
        if is_masked(root, local):
            message = f"{root.shown(local)} is masked, and was left so."
            findings.append(warning("unit-masked", message, "To use it, remove that link."))
        elif root.read_setting(in_force) != text:
            files.make_directory(os.path.dirname(root.path(local)))
            files.write_file(root.path(local), os.fsencode(text), 0o644)
    return findings + _reload(root) + _volatile_wiring(root, program)


def save_existing(root: Root, unit: str | None) -> list[Finding]:
    """Never creates an identity, so it is safe in an image build."""
    with changing_node(root, unit) as observation:
        plan = current_plan(observation)
        if plan.record is None:
            return []
        saved = save(root, observation, plan.record, Deadline(COMMAND_SECONDS))
        return [*plan.findings, *saved.findings]


def remove_wiring(root: Root, unit: str | None) -> tuple[list[str], list[Finding]]:
    """Returns the files that were removed. Stores and the live identity stay."""
    chosen = f"{unit_name(root, unit)}.d" if unit else None
    removed = []
    for directory in _drop_in_directories(root, LOCAL_UNITS):
        if chosen in (None, os.path.basename(directory)):
            files.remove_file(root.link_path(f"{directory}/{DROP_IN}"))
            removed.append(root.shown(f"{directory}/{DROP_IN}"))
            with suppress(OSError):  # It holds someone else's drop-in.
                os.rmdir(root.path(directory))
    heal = f"{LOCAL_UNITS}/{HEAL_UNIT}"
    if not _drop_in_directories(root, LOCAL_UNITS) and files.remove_file(root.link_path(heal)):
        removed.append(root.shown(heal))
    findings = _reload(root) if removed else []
    packaged = map(os.path.basename, _drop_in_directories(root, _PACKAGED_UNITS))
    if any(chosen in (None, directory) for directory in packaged):
        message = f"The hook is still in force through {root.shown(_PACKAGED_UNITS)}."
        findings.append(warning("still-packaged", message, "Remove the nodepw-agent package."))
    return removed, findings


def _drop_in_directories(root: Root, top: str) -> list[str]:
    directories = (f"{top}/{name}" for name in root.names_in(top) if name.endswith(".service.d"))
    return [directory for directory in directories if root.has_entry(f"{directory}/{DROP_IN}")]


def _reload(root: Root) -> list[Finding]:
    if not root.is_host or not os.path.isdir("/run/systemd/system"):
        return []
    try:
        result = process.run(["systemctl", "daemon-reload"], Deadline(120))
        cause = result.complaint() if result.status else ""
    except process.ProgramError as failure:
        cause = str(failure)
    message = f"systemd has not re-read its units: {cause}."
    return [warning("reload-failed", message, "systemctl daemon-reload")] if cause else []


def _volatile_wiring(root: Root, program: str) -> list[Finding]:
    places = {root.shown(path): root.path(path) for path in [LOCAL_UNITS, *config_files(root)]}
    if root.is_host:
        places[program] = os.path.realpath(program)
    reasons = {shown: durability.why_volatile(real) for shown, real in places.items()}
    if root.is_host and program.startswith(("/tmp/", "/var/tmp/")):
        reasons[program] = "in a temporary directory"
    findings = [
        warning(
            "wiring-not-durable",
            f"{shown} would not survive a reboot: it is {why}.",
            "Put it on a disk or in the image, or supply it at each boot: nodepw-agent render",
        )
        for shown, why in reasons.items()
        if why
    ]
    if root.is_host and os.path.exists(program) and os.stat(program).st_uid != 0:
        message = f"Root will run {program}, which belongs to another user."
        findings.append(info("program-not-roots", message, "Install it under /usr/local as root."))
    return findings
