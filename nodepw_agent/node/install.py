"""Adding and removing the systemd wiring on this host."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.agent.profiles import AGENT_UNITS
from nodepw_agent.agent.settings import read_agent
from nodepw_agent.agent.unit import (
    DROP_IN,
    LOCAL_UNITS,
    hooked_units,
    is_masked,
    owned_by_machine_config,
    unit_name,
)
from nodepw_agent.config import FIRMWARE_FILE, config_files, keys_in
from nodepw_agent.findings import Finding, Problem, info, warning
from nodepw_agent.host import durability, efi, files, process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.mounts import is_within
from nodepw_agent.host.root import Root
from nodepw_agent.node import units as texts
from nodepw_agent.node.observe import load_setup
from nodepw_agent.node.wiring import (
    EXTENSION_MARK,
    INTO_IMAGE,
    how_to_keep,
    local_drop_in,
    why_lost_at_boot,
)

_PACKAGED_UNITS = "/usr/lib/systemd/system"
_PROGRAM = "nodepw-agent"
_USUAL_PLACES = ("/usr/local/bin", "/usr/bin", "/opt/bin")

Withdraw = Callable[[], object]  # Takes this node's report off its Node.


class Change(NamedTuple):
    files: list[str]  # Written or removed.
    findings: list[Finding]


def locate(root: Root, given: str | None) -> str:
    """The path that the user ran, with its symlinks: those are what upgrades keep.

    An image that has no copy yet gets the bare name, which the hook looks up at each start.
    """
    if given:
        return given
    path: str | None = os.path.abspath(sys.argv[0])
    if sys.argv[0].endswith("__main__.py"):
        path = shutil.which(_PROGRAM, path=os.path.dirname(sys.executable))
    if root.directory:
        own = [root.inside(path)] if path and is_within(path, root.directory) else []
        places = [*own, *(f"{place}/{_PROGRAM}" for place in _USUAL_PLACES), *filter(None, [path])]
        return next((place for place in places if root.exists(place)), _PROGRAM)
    if path:
        return path
    fix = "Install the package, and run `nodepw-agent install` or give --program."
    raise Problem("program-missing", "There is no nodepw-agent command for the hook to run.", fix)


def units_to_hook(root: Root, unit: str | None) -> list[str]:
    """Unless one is named, that includes those hooked before, so that each drop-in is renewed."""
    if unit:
        return [unit_name(root, unit)]
    hooked = hooked_units(root, [LOCAL_UNITS])
    hooked = [name for name in hooked if not is_masked(root, local_drop_in(name))]
    found = unit_name(root, None)
    is_plain_kubelet = not read_agent(root, found).profile.has_password
    return list(dict.fromkeys([*([] if is_plain_kubelet else AGENT_UNITS), found, *hooked]))


def wire(
    root: Root,
    units: list[str],
    program: str,
    report: bool | None,
    unit: str | None,
    withdraw: Withdraw,
) -> Change:
    """With `report` None, reporting stays on or off as it is. `unit` is the one to report on."""
    agents = {name: read_agent(root, name) for name in units}
    findings = [
        warning("unit-not-found", f"There is no {name} here yet.", "Check its spelling.")
        for name, agent in agents.items()
        if name not in (*AGENT_UNITS, "kubelet.service") and not agent.unit.found
    ]
    wanted = texts.unit_files(program, units, texts.unusual_leftovers(agents.values()))
    was_reporting = is_reporting(root)
    if report or (report is None and was_reporting):
        wanted |= texts.report_files(program, unit)
    written = _write(root, wanted)
    changed, findings = written.files, findings + written.findings
    if report is False and was_reporting:
        stopped = _stop_reporting(root, withdraw)
        changed, findings = changed + stopped.files, findings + stopped.findings
    if changed:
        findings += _systemctl(root, "daemon-reload")
    if report and not was_reporting:
        findings += _systemctl(root, "start", "--no-block", texts.REPORT_TIMER, texts.REPORT_UNIT)
    findings += _about_program(root, program) + _volatile(root, units, program)
    return Change(changed, findings)


def keep_in_firmware(root: Root) -> bool:
    """Turn the setting on. Returns whether it was off."""
    if load_setup(root).settings.keep_in_firmware:
        return False
    if set(keys_in(root, FIRMWARE_FILE)) - {"keep-in-firmware"}:
        raise Problem(
            "config-invalid",
            f"{root.shown(FIRMWARE_FILE)} has other settings, which writing it would lose.",
            "Set `keep-in-firmware: true` in that file, and run this again.",
        )
    files.make_directory(os.path.dirname(root.path(FIRMWARE_FILE)))
    files.write_file(root.path(FIRMWARE_FILE), b"keep-in-firmware: true\n")
    if not load_setup(root).settings.keep_in_firmware:
        files.remove_file(root.path(FIRMWARE_FILE))
        raise Problem(
            "config-invalid",
            f"A file after {root.shown(FIRMWARE_FILE)} turns `keep-in-firmware` off.",
            "Remove the setting from that file, and try again.",
        )
    return True


def remove_wiring(
    root: Root, unit: str | None, withdraw: Withdraw
) -> tuple[list[str], list[Finding]]:
    """Returns the files that were removed. Stores, the live identity and masks stay."""
    chosen = unit_name(root, unit) if unit else None
    local = hooked_units(root, [LOCAL_UNITS])
    owned = owned_by_machine_config(root)
    asked = [name for name in local if chosen in (None, name)]
    going = [name for name in asked if local_drop_in(name) not in owned]
    staying = [n for n in local if n not in going and not is_masked(root, local_drop_in(n))]
    removed, findings = Change([], [])
    if not staying and is_reporting(root):
        removed, findings = _stop_reporting(root, withdraw)
    findings += [
        _left_to_machine_config(root, local_drop_in(n), warning) for n in asked if n not in going
    ]
    paths = [f"{name}.d/{DROP_IN}" for name in going]
    if not staying:  # Also what an earlier run left of each, if it was killed.
        paths += [*(f"{n}.d/{DROP_IN}" for n in AGENT_UNITS), texts.HEAL_UNIT, *texts.REPORT_FILES]
    renewed = []
    if not staying and not root.exists(efi.FILE):
        paths += texts.FIRMWARE_FILES
    elif going and not staying:
        # While the variable exists, it must be hidden, and from now on no hook will do that.
        renewed = _write(root, texts.firmware_files()).files
    removed += _remove(root, paths)
    findings += _systemctl(root, "daemon-reload") if removed or renewed else []
    packaged = (name for name in hooked_units(root, [_PACKAGED_UNITS]) if chosen in (None, name))
    if any(not is_masked(root, local_drop_in(name)) for name in packaged):
        message = f"The hook is still in force through {root.shown(_PACKAGED_UNITS)}."
        findings.append(warning("still-packaged", message, "Remove the nodepw-agent package."))
    return removed, findings


def _write(root: Root, wanted: Mapping[str, str]) -> Change:
    change, owned = Change([], []), owned_by_machine_config(root)
    for name, text in wanted.items():
        local = f"{LOCAL_UNITS}/{name}"
        # A copy of the package's own file would hide that file's later versions.
        # An extension's files come too late: at boot, units are read before it is merged.
        needs_local = root.has_entry(local) or root.exists(EXTENSION_MARK)
        in_force = local if needs_local else f"{_PACKAGED_UNITS}/{name}"
        if is_masked(root, local):
            message = f"{root.shown(local)} is masked, and was left so."
            change.findings.append(warning("unit-masked", message, "To use it, remove that link."))
        elif root.read_setting(in_force) != text:
            if local in owned:
                change.findings.append(_left_to_machine_config(root, local, info))
                continue
            if durability.is_read_only(root, local):
                message = f"{root.shown(local)} cannot be written: its file system is read-only."
                raise Problem("io-error", message, f"Mount it read-write. Or: {INTO_IMAGE}")
            durability.remember_origin(root, local)
            files.replace_file(root.path(local), os.fsencode(text), 0o644)
            change.files.append(root.shown(local))
    return change


def _remove(root: Root, names: Iterable[str]) -> list[str]:
    removed, owned = [], owned_by_machine_config(root)
    for path in (f"{LOCAL_UNITS}/{name}" for name in names):
        if path in owned or is_masked(root, path):
            continue
        if files.remove_file(root.link_path(path)):
            removed.append(root.shown(path))
        with suppress(OSError):  # The directory is not there, or holds someone else's drop-in.
            files.remove_temporaries(root.link_path(path))
            if (directory := os.path.dirname(path)) != LOCAL_UNITS:
                os.rmdir(root.path(directory))
    return removed


def _left_to_machine_config(root: Root, path: str, kind: Callable[..., Finding]) -> Finding:
    message = f"{root.shown(path)} belongs to a MachineConfig, and was left as it is."
    fix = "Change the MachineConfig. A change on the node would mark it as degraded."
    return kind("owned-by-machine-config", message, fix)


def is_reporting(root: Root) -> bool:
    return root.has_entry(f"{LOCAL_UNITS}/timers.target.d/{DROP_IN}")


def _stop_reporting(root: Root, withdraw: Withdraw) -> Change:
    findings = _systemctl(root, "stop", texts.REPORT_TIMER, texts.REPORT_UNIT)
    if root.is_host:
        try:
            withdraw()
        except Problem as problem:  # The Node keeps its last report, and shows as silent.
            findings.append(problem.finding._replace(severity="info"))
    return Change(_remove(root, texts.REPORT_FILES), findings)


def _systemctl(root: Root, *arguments: str) -> list[Finding]:
    if not root.is_host or not os.path.isdir("/run/systemd/system"):
        return []
    argv = ["systemctl", *arguments]
    try:
        result = process.run(argv, Deadline(120))
        cause = result.complaint() if result.status else ""
    except process.ProgramError as failure:
        cause = str(failure)
    message = f"systemctl {arguments[0]} failed: {cause}."
    return [warning("reload-failed", message, " ".join(argv))] if cause else []


def _about_program(root: Root, program: str) -> list[Finding]:
    if program == _PROGRAM:
        message = (
            f"{root.directory} has no {_PROGRAM} yet. The hook will look for it at each start, "
            "and a node with no password does not start without it."
        )
        fix = f"Put it in {' or '.join(_USUAL_PLACES)} of the image, or give --program."
        return [warning("program-missing", message, fix)]
    if root.is_host and os.path.exists(program) and os.stat(program).st_uid != 0:
        message = f"Root will run {program}, which belongs to another user."
        return [info("program-not-roots", message, "Install it under /usr/local as root.")]
    return []


def _volatile(root: Root, units: list[str], program: str) -> list[Finding]:
    configuration = config_files(root)
    drop_ins = (why_lost_at_boot(root, local_drop_in(name)) for name in units)
    reasons = {LOCAL_UNITS: next(filter(None, drop_ins), None)}
    for path in [*configuration, *([program] if root.is_host else [])]:
        reasons[path] = why_lost_at_boot(root, path)
    return [
        warning(
            "wiring-not-durable",
            f"{root.shown(path)} would not survive a reboot: it is {why}.",
            how_to_keep(root, is_configuration=path in configuration),
        )
        for path, why in reasons.items()
        if why
    ]
