"""Whether anything on this host runs the hook, now and after a reboot."""

import os
import shlex
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.settings import Agent
from nodepw_agent.agent.unit import DROP_IN, LOCAL_UNITS, Unit, unit_file
from nodepw_agent.findings import Finding, Fix, info, on_node, warning
from nodepw_agent.host import durability, efi, process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.node.units import unit_files, unusual_leftovers

FIRMWARE_UNIT = "nodepw-agent-firmware.service"
EXTENSION_MARK = "/usr/lib/extension-release.d/extension-release.nodepw-agent"
INTO_IMAGE = (
    "Put the hook in the OS image: install the nodepw-agent package there, or run "
    "`nodepw-agent install` in its build."
)
_RENEW = (on_node("install"), "\nIf provisioning supplies the file, render that again.")


class Wiring(NamedTuple):
    broken: Finding | None  # Why the hook would not run at the agent's next start.
    findings: list[Finding]  # That one among them.
    # Whether `install` cannot give this host a hook that is there after a boot. Stores and seeds
    # then protect nothing.
    is_out_of_reach: bool
    runs_after_boot: bool
    # It runs after a boot only if something that we cannot see installs it.
    is_in_ram: bool = False


def examine_wiring(root: Root, agent: Agent) -> Wiring:
    unit, broken = agent.unit, why_hook_cannot_run(root, agent)
    if broken and broken.code == "cannot-hook":
        return Wiring(broken, [broken], True, False)
    is_late = _is_read_too_late(root, unit)
    has_program = root.is_host and unit.hook_program.startswith("/")
    needed = [unit.hook_file if unit.hook and not is_late else local_drop_in(unit.name)]
    needed += [unit.hook_program] if has_program else []
    lost = next((path for path in needed if why_lost_at_boot(root, path)), None)
    is_lost_for_good = lost is not None and durability.is_provisioned_once(root)
    if broken and is_lost_for_good:
        broken = broken._replace(fix=(how_to_keep(root), "\nUntil the next boot: ", broken.fix))
    findings = [broken] if broken else [*_outdated(root, agent), *limits_of_own_line(agent)]
    findings += _limits_of_extension(root, unit)
    if is_late:
        message = (
            f"{root.shown(unit.hook_file)} is in /var, which is mounted after systemd has read its "
            "units, so at a boot the agent starts without the hook."
        )
        findings.append(warning("wiring-not-durable", message, _in_time(root)))
    elif lost and not broken:
        findings.append(_lost_at_boot(root, lost, is_lost_for_good))
    runs_after_boot = not (broken or is_late or is_lost_for_good)
    findings += _firmware_unit_flaws(root, runs_after_boot)
    return Wiring(broken, findings, is_lost_for_good, runs_after_boot, is_in_ram=lost is not None)


def why_hook_cannot_run(root: Root, agent: Agent) -> Finding | None:
    if obstacle := cannot_hook(root, agent):
        return obstacle
    unit = agent.unit
    install = on_node("install", "--unit", unit.name)
    if not unit.hook:
        return warning("not-installed", f"The hook is not installed on {unit.name}.", install)
    program = unit.hook_program
    if root.is_host and program.startswith("/") and not os.access(program, os.X_OK):
        message = f"The hook runs {program}, which is missing or not executable."
        fix: Fix = (
            ("Put it back, or: ", install) if agent.launcher.takes_drop_in else "Put it back."
        )
        return warning("program-missing", message, fix)
    return None


def why_lost_at_boot(root: Root, path: str) -> str | None:
    """None if the file will be there after a reboot; else the reason, to follow "it is"."""
    if root.is_host and path.startswith(("/tmp/", "/var/tmp/")):
        return "in a temporary directory"
    if durability.comes_back_at_boot(root, path):
        return None
    return durability.why_path_volatile(root, path)


def how_to_keep(root: Root, is_configuration: bool = False) -> str:
    """The fix for a file of the hook, or of its configuration, that a reboot would take away."""
    if durability.why_path_volatile(root, LOCAL_UNITS) is None:
        return "Put that file on a disk."
    what, option = ("that file", " --config FILE") if is_configuration else ("the hook", "")
    into_image = "Put that file in the OS image." if is_configuration else INTO_IMAGE
    add, is_once = f"Add {what} to what boots this host", durability.is_provisioned_once(root)
    if not durability.boots_with_cloud_init(root):
        is_installed = is_once or durability.is_on_disk(root)
        return into_image if is_installed else f"{add}: nodepw-agent render ignition{option}"
    if not is_once:
        return f"{add}: nodepw-agent render cloud-init{option}"
    return (
        f"{into_image}\nOr give new hosts a boothook, which cloud-init runs at every boot: "
        f"nodepw-agent render boothook{option}"
    )


def local_drop_in(unit: str) -> str:
    return f"{LOCAL_UNITS}/{unit}.d/{DROP_IN}"


def _is_read_too_late(root: Root, unit: Unit) -> bool:
    """False if the agent's own unit is mounted late too: systemd then reloads, and finds both."""
    if not (unit.hook and unit.found and durability.is_mounted_late(root, unit.hook_file)):
        return False
    return not durability.is_mounted_late(root, unit_file(root, unit.name))


def _limits_of_extension(root: Root, unit: Unit) -> list[Finding]:
    if not (unit.hook and unit.hook_file.startswith("/usr/lib/") and root.exists(EXTENSION_MARK)):
        return []
    message = (
        "The hook comes only from a system extension, which is merged after systemd has read its "
        "units. At a boot it runs only if systemd then reloads them, as 255 and later do. Even so, "
        "nothing heals a refused password or hides a UEFI variable early in the boot."
    )
    return [info("hook-limited", message, _in_time(root))]


def _in_time(root: Root) -> Fix:
    """The fix for a hook that lasts, but that systemd reads too late."""
    is_lost = durability.why_path_volatile(root, LOCAL_UNITS)
    return how_to_keep(root) if is_lost else on_node("install")


def _lost_at_boot(root: Root, path: str, for_good: bool) -> Finding:
    where = f"{root.shown(path)} is {why_lost_at_boot(root, path)}, so the hook is"
    if for_good:
        message = f"{where} gone after a reboot: this host is provisioned only at its first boot."
        return warning("wiring-not-durable", message, how_to_keep(root))
    message = f"{where} there after a reboot only if something installs it again."
    return info("wiring-not-durable", message, how_to_keep(root))


def _outdated(root: Root, agent: Agent) -> list[Finding]:
    """A unit that differs from what `install` would write. A warning if that costs the name."""
    unit, program = agent.unit, agent.unit.hook_program
    if not unit.hook_file.endswith(f"/{DROP_IN}"):
        return []  # The operator wrote the hook's line.
    wanted = unit_files(program, [unit.name], unusual_leftovers([agent]))
    usual = unit_files(program, [unit.name])  # Packages and `render` cannot know the data-dir.
    for name in wanted:
        path = unit.hook_file if name == f"{unit.name}.d/{DROP_IN}" else _in_force(root, name)
        found = _settings(root.read_setting(path)) if path else []
        if found and found not in (_settings(wanted[name]), _settings(usual[name])):
            message = f"{root.shown(path)} differs from what `install` would write."
            if agent.name_source == "hostname" and not unit.has_own_pin_file:
                message += " With it, the node's name is not held when the host name drifts."
                return [warning("hook-outdated", message, _RENEW)]
            return [info("hook-outdated", message, _RENEW)]
    return []


def _in_force(root: Root, name: str) -> str:
    with suppress(OSError):
        return unit_file(root, name)
    return ""


def _settings(text: str) -> list[str]:
    """A unit's lines without its comments, which provisioning leaves out to save room."""
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _firmware_unit_flaws(root: Root, is_hooked: bool) -> list[Finding]:
    """The hook hides the variable too, so its mode now does not show how the boot left it."""
    if not root.exists(efi.FILE):
        return []
    effect = "so after each boot every user can read the password"
    effect += " until the agent starts" if is_hooked else ""
    if root.is_host and os.path.isdir("/run/systemd/system"):
        with suppress(process.ProgramError):
            if not process.run(["systemctl", "is-failed", FIRMWARE_UNIT], Deadline(10)).status:
                fix = f"{efi.how_to_hide(root)}\nThen: systemctl restart {FIRMWARE_UNIT}"
                return [warning("firmware-readable", f"{FIRMWARE_UNIT} failed, {effect}.", fix)]
    return []


# Hosts where a drop-in cannot help

_BEFORE_THE_AGENT = "in {}, before the agent is started"
# For each kind of host, why a drop-in is of no use, and the way that works. As in the drop-in, each
# line lets a node that has a password start, whatever becomes of the hook.
_WAYS = {
    "script": (
        "This host starts its services with {name}, so nothing runs the hook.",
        "Keep {directory} on a disk that lasts.\n"
        "Or, to have it restored, put this line {where}: "
        "{program} ensure || test -s {directory}/password || exit 1",
    ),
    "nixos": (
        "This is NixOS, where only the system's configuration can add the hook to a unit.",
        "Keep {directory} on a disk that lasts. With impermanence, add it to the persisted "
        "directories.\nOr, to have it restored, in configuration.nix: "
        "systemd.services.{service}.serviceConfig.ExecStartPre = "
        "[ \"/bin/sh -c '{program} ensure --unit %n || test -s {directory}/password'\" ];",
    ),
    "rootless": (
        "This is rootless K3s, which has its own {directory}. The hook cannot reach it.",
        "Keep {data}/agent{directory} on a disk that lasts.",
    ),
    "container": (
        "{unit} runs the agent in a {name} container, and shows no volume that gives it this "
        "host's {directory}. It would never read what the hook writes.",
        "If it has joined, first: {engine} cp CONTAINER:{directory} /etc/rancher/\n"
        "Give it a fixed --hostname, and the volume: -v {directory}:{directory}\nThen: ",
    ),
}


def cannot_hook(root: Root, agent: Agent) -> Finding | None:
    """None where `install` works, and where the operator has added the line that we advise."""
    launcher, unit = agent.launcher, agent.unit
    if launcher.takes_drop_in or unit.hook:
        return None
    script = root.shown(launcher.place) if launcher.place else "the agent's service script"
    where = "first in start_pre() of {}" if launcher.name == "OpenRC" else _BEFORE_THE_AGENT
    words = {
        "name": launcher.name,
        "unit": unit.name,
        "service": unit.name.removesuffix(".service") if unit.found else "k3s",
        "directory": os.path.dirname(PASSWORD_FILE),
        "program": shlex.quote(_program(root)),
        "where": where.format(script),
        "data": agent.options.get("data-dir") or f"{launcher.place}/.rancher/k3s",
        "engine": "podman" if launcher.name == "podman" else "docker",
    }
    message, way = (text.format(**words) for text in _WAYS[launcher.kind])
    then = on_node("install") if launcher.kind == "container" else ""
    return warning("cannot-hook", message, (way, then))


def limits_of_own_line(agent: Agent) -> list[Finding]:
    if agent.launcher.takes_drop_in or agent.unit.has_own_pin_file:
        return []
    message = (
        f"On this host ({agent.launcher.name}) the hook restores the password, but it does not "
        "hold the node's name, heal a refused password or hide a UEFI variable early in the boot."
    )
    return [info("hook-limited", message, "Set `node-name` in the agent's configuration.")]


def _program(root: Root) -> str:
    """A service's PATH is short, so the line names the program in full where that is known."""
    places = ["/usr/local/bin", "/usr/bin", "/opt/bin", "/run/current-system/sw/bin"]
    places += os.get_exec_path() if root.is_host else []
    paths = (f"{place}/nodepw-agent" for place in places if place.startswith("/"))
    return next(filter(root.exists, paths), "nodepw-agent")
