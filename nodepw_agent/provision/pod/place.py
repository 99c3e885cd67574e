"""Which copy of the program a host already has, and where the pod puts its own."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from nodepw_agent.findings import Problem
from nodepw_agent.host.durability import why_volatile
from nodepw_agent.provision.units import PACKAGED_PROGRAM

# The first two are on PATH. The others serve hosts where only /var, or a part of it, lasts.
DIRECTORIES = (
    "/usr/local/bin",
    "/opt/bin",
    "/var/lib/rancher/nodepw-agent-bin",
    "/var/lib/nodepw-agent-bin",
)
_BUNDLE_MARK = b"\nnodepw_payload_start="


def usual_paths(directory: str | None) -> list[str]:
    directories = (directory, *DIRECTORIES) if directory else DIRECTORIES
    return [os.path.normpath(f"{each}/nodepw-agent") for each in directories]


def installed_program(hooked: str, directory: str | None = None) -> str | None:
    """The host's copy. `hooked` is what the agent's unit runs, if anything."""
    paths = (PACKAGED_PROGRAM, hooked, *usual_paths(directory))
    return next((path for path in paths if path.startswith("/") and os.path.isfile(path)), None)


def is_replaceable(program: str) -> bool:
    """Only a bundle is. A package, a wheel and an OS image each have their own way to upgrade."""
    if program == PACKAGED_PROGRAM or os.path.islink(program):
        return False
    if not os.access(os.path.dirname(program), os.W_OK):
        return False
    with suppress(OSError), open(program, "rb") as stream:
        return _BUNDLE_MARK in stream.read(4096)
    return False


def choose_path(installed: str | None, directory: str | None) -> str:
    """The first usable place that outlasts a reboot. If none does, the first usable one."""
    paths = [*filter(None, [installed]), *usual_paths(directory)]
    flaws = {path: _why_unusable(path) for path in paths}
    in_ram = {path: why_volatile(os.path.realpath(path)) for path in paths if not flaws[path]}
    if None in in_ram.values():  # A hook that outlasts its program could hold the agent back.
        flaws |= {path: f"is {why}" for path, why in in_ram.items() if why}
    choices = usual_paths(directory)[:1] if directory else list(flaws)
    if usable := [path for path in choices if not flaws[path]]:
        return usable[0]
    causes = "; ".join(f"{os.path.dirname(path)} {flaws[path]}" for path in choices)
    fix = "Set the value programDirectory to a directory on a disk that only root can change."
    raise Problem("no-program-directory", f"The program has no place: {causes}.", fix)


def _why_unusable(path: str) -> str | None:
    if os.path.lexists(path) and not is_replaceable(path):
        return "has a nodepw-agent that is not the chart's"
    existing = [each for each in Path(os.path.realpath(path)).parents if each.exists()]
    if not existing[0].is_dir():
        return "is not a directory"
    if not os.access(existing[0], os.W_OK):
        return "is read-only"
    if os.statvfs(existing[0]).f_flag & os.ST_NOEXEC:
        return "is on a mount that forbids execution"
    # Root runs the program at each start, so whoever could replace it would become root.
    for found in map(os.stat, existing):
        group_writes = found.st_mode & stat.S_IWGRP and found.st_gid != 0
        if found.st_uid != 0 or group_writes or found.st_mode & stat.S_IWOTH:
            return "can be changed by a user other than root"
    return None
