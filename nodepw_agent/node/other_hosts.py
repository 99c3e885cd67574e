"""What to say on hosts where a drop-in cannot help, or where a password is not enough."""

import os
import shlex

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host.root import Root

_DIRECTORY = os.path.dirname(PASSWORD_FILE)
_KEEP = f"Keep {_DIRECTORY} on a disk that lasts."


def cannot_hook(root: Root, agent: Agent) -> Finding | None:
    """None where `install` works, and where the operator has added the line that we advise."""
    launcher, unit = agent.launcher, agent.unit
    if launcher.takes_drop_in or unit.hook:
        return None
    # As in the drop-in, a node that has a password starts whatever becomes of the hook.
    program, has_password = shlex.quote(_program(root)), f"test -s {PASSWORD_FILE}"
    if launcher.kind == "container":
        message = (
            f"{unit.name} runs the agent in a {launcher.name} container, and shows no volume that "
            f"gives it this host's {_DIRECTORY}. It would never read what the hook writes."
        )
        engine = "podman" if launcher.name == "podman" else "docker"
        fix = (
            f"If it has joined, first: {engine} cp CONTAINER:{_DIRECTORY} /etc/rancher/\n"
            f"Give it a fixed --hostname, and the volume: -v {_DIRECTORY}:{_DIRECTORY}\n"
            f"Then: {root.command('install')}"
        )
    elif launcher.kind == "rootless":
        data = agent.options.get("data-dir") or f"{launcher.place}/.rancher/k3s"
        message = f"This is rootless K3s, which has its own {_DIRECTORY}. The hook cannot reach it."
        fix = f"Keep {data}/agent{_DIRECTORY} on a disk that lasts."
    elif launcher.kind == "nixos":
        service = unit.name.removesuffix(".service") if unit.found else "k3s"
        line = f"/bin/sh -c '{program} ensure --unit %n || {has_password}'"
        message = "This is NixOS, where only the system's configuration can add the hook to a unit."
        fix = (
            f"{_KEEP} With impermanence, add it to the persisted directories.\n"
            f"Or, to have it restored, in configuration.nix: "
            f'systemd.services.{service}.serviceConfig.ExecStartPre = [ "{line}" ];'
        )
    else:
        script = root.shown(launcher.place) if launcher.place else "the agent's service script"
        where = f"first in start_pre() of {script}" if launcher.name == "OpenRC" else ""
        message = f"This host starts its services with {launcher.name}, so nothing runs the hook."
        fix = (
            f"{_KEEP}\nOr, to have it restored, put this line "
            f"{where or f'in {script}, before the agent is started'}: "
            f"{program} ensure || {has_password} || exit 1"
        )
    return warning("cannot-hook", message, fix)


def limits_of_own_line(agent: Agent) -> list[Finding]:
    if agent.launcher.takes_drop_in or agent.unit.has_own_pin_file:
        return []
    message = (
        f"On this host ({agent.launcher.name}) the hook restores the password, but it does not "
        "hold the node's name, heal a refused password or hide a UEFI variable early in the boot."
    )
    return [info("hook-limited", message, "Set `node-name` in the agent's configuration.")]


def etcd_member(root: Root, agent: Agent) -> list[Finding]:
    """To go with "re-image: yes", which speaks only of the password."""
    if not (agent.is_server and root.exists(f"{agent.data_dir}/server/db/etcd/name")):
        return []
    message = (
        "This server is an etcd member. Its password would survive a re-image, but its etcd data "
        "would not: the member must be removed before the server can rejoin under its name."
    )
    fix = (
        "Before a re-image, check that the other members have a quorum without it, and remove it "
        "from etcd. If it is the only member, take a snapshot to restore instead."
    )
    return [info("etcd-member", message, fix)]


def _program(root: Root) -> str:
    """A service's PATH is short, so the line names the program in full where that is known."""
    places = ["/usr/local/bin", "/usr/bin", "/opt/bin", "/run/current-system/sw/bin"]
    places += os.get_exec_path() if root.is_host else []
    paths = (f"{place}/nodepw-agent" for place in places if place.startswith("/"))
    return next(filter(root.exists, paths), "nodepw-agent")
