"""What to say on hosts where a drop-in cannot help."""

import os
import shlex

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import Finding, info, on_node, warning
from nodepw_agent.host.root import Root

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
