"""Which copy of the program a host already has, and where the pod puts its own."""

import os
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nodepw_agent.agent.unit import owned_by_machine_config
from nodepw_agent.findings import Finding, Problem, warning
from nodepw_agent.host import files
from nodepw_agent.host.durability import why_path_volatile
from nodepw_agent.host.root import Root
from nodepw_agent.node.units import PACKAGED_PROGRAM
from nodepw_agent.pod.host import Program, why_untrusted

# The first two are on PATH. The others serve hosts where only /var, or a part of it, lasts.
DIRECTORIES = (
    "/usr/local/bin",
    "/opt/bin",
    "/var/lib/rancher/nodepw-agent-bin",
    "/var/lib/nodepw-agent-bin",
)
UNPACKED = (
    "/var/lib/nodepw-agent-bundle",
    "/usr/local/lib/nodepw-agent-bundle",
    "/opt/nodepw-agent-bundle",
    "/run/nodepw-agent-bundle",
)
_BUNDLE_MARK = b"\nnodepw_payload_start="
_ON_TRIAL = ".nodepw-agent.new"


class Places(NamedTuple):
    root: Root
    hooked: str  # What the agent's unit runs, if anything.
    directory: str | None = None  # The one that the operator chose.

    def installed(self) -> Program | None:
        """The host's copy. One that another user could have put there does not count."""
        trusted = (path for path in self._copies() if not why_untrusted(self.root, path))
        return next((Program(self.root, path) for path in trusted), None)

    def passed_over(self) -> list[Finding]:
        fix = "Find out who put it there, and delete it."
        return [
            warning("program-not-roots", f"{path} is not used, because {why}.", fix)
            for path in self._copies()
            if (why := why_untrusted(self.root, path))
        ]

    def choose(self) -> str:
        """The first usable place that outlasts a reboot. If none does, the first usable one."""
        installed = self.installed()
        paths = [*([installed.path] if installed else []), *self._usual()]
        flaws = {path: _why_unusable(self.root, path) for path in paths}
        in_ram = {path: why_path_volatile(self.root, path) for path in paths if not flaws[path]}
        # A hook that outlasts its program could hold the agent back.
        if None in in_ram.values():
            flaws |= {p: f"{os.path.dirname(p)} is {why}" for p, why in in_ram.items() if why}
        choices = self._usual()[:1] if self.directory else list(flaws)
        if usable := [path for path in choices if not flaws[path]]:
            return usable[0]
        causes = "; ".join(dict.fromkeys(str(flaws[path]) for path in choices))
        fix = "Set the value programDirectory to a directory on a disk that only root can change."
        raise Problem("no-program-directory", f"The program has no place: {causes}.", fix)

    def put_on_trial(self, bundle: bytes) -> Program:
        """Beside its final place, so that it is tried on the same mount and with the same label."""
        directory = os.path.dirname(self.choose())
        files.make_directory(self.root.path(directory))
        files.write_file(self.root.link_path(f"{directory}/{_ON_TRIAL}"), bundle, 0o755)
        return Program(self.root, f"{directory}/{_ON_TRIAL}")

    def end_trial(self) -> None:
        for directory in map(os.path.dirname, self._all()):
            if not why_untrusted(self.root, directory):
                remove_with_directories(self.root, f"{directory}/{_ON_TRIAL}")

    def remove_bundles(self) -> list[str]:
        """Returns what was removed: the unpacked trees, and each copy that is the chart's."""
        trees = [path for path in UNPACKED if _remove_trees(self.root, path)]
        bundles = [path for path in self._copies() if is_replaceable(self.root, path)]
        return trees + [path for path in bundles if remove_with_directories(self.root, path)]

    def _usual(self) -> list[str]:
        directories = (self.directory, *DIRECTORIES) if self.directory else DIRECTORIES
        return [os.path.normpath(f"{each}/nodepw-agent") for each in directories]

    def _all(self) -> list[str]:
        paths = dict.fromkeys((PACKAGED_PROGRAM, self.hooked, *self._usual()))
        return [path for path in paths if path.startswith("/")]

    def _copies(self) -> list[str]:
        there = filter(self.root.exists, self._all())
        return [path for path in there if os.path.isfile(self.root.path(path))]


def is_replaceable(root: Root, path: str) -> bool:
    """Only a bundle is. A package, a wheel and an OS image each have their own way to upgrade."""
    if path in (PACKAGED_PROGRAM, *owned_by_machine_config(root)) or why_untrusted(root, path):
        return False
    real = root.link_path(path)
    if os.path.islink(real) or not os.access(os.path.dirname(real), os.W_OK):
        return False
    with suppress(OSError), open(real, "rb") as stream:
        return _BUNDLE_MARK in stream.read(4096)
    return False


def holds(root: Root, path: str, bundle: bytes) -> bool:
    real = Path(root.path(path))
    return os.access(real, os.X_OK) and real.read_bytes() == bundle


def remove_with_directories(root: Root, path: str) -> bool:
    """Also what a killed writer left of it, and the directories of ours that are then empty."""
    files.remove_temporaries(root.link_path(path))
    was_there = files.remove_file(root.link_path(path))
    remove_empty(root, os.path.dirname(path))
    return was_there


def remove_empty(root: Root, directory: str) -> None:
    """It and those above it, as far up as the one that is named after this program."""
    with suppress(OSError):
        while "nodepw-agent" in directory:
            with suppress(FileNotFoundError):
                os.rmdir(root.link_path(directory))
            directory = os.path.dirname(directory)


def _remove_trees(root: Root, directory: str) -> bool:
    if why_untrusted(root, directory) or not root.exists(directory):
        return False
    # The interpreter goes first: without it, a bundle takes a tree as not unpacked.
    for interpreter in Path(root.path(directory)).glob("*/bin/python"):
        with suppress(OSError):
            files.remove_file(str(interpreter))
    shutil.rmtree(root.path(directory), ignore_errors=True)
    return not root.exists(directory)


def _why_unusable(root: Root, path: str) -> str | None:
    # Root runs the program at each start, so whoever could replace it would become root.
    if why := why_untrusted(root, path):
        return why
    directory = os.path.dirname(path)
    if root.has_entry(path) and not is_replaceable(root, path):
        return f"{directory} has a nodepw-agent that is not the chart's"
    nearest = next(filter(os.path.exists, PurePosixPath(root.path(path)).parents))
    if not os.path.isdir(nearest):
        return f"{directory} is not a directory"
    if not os.access(nearest, os.W_OK):
        return f"{directory} is read-only"
    if os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        return f"{directory} is on a mount that forbids execution"
    return None
