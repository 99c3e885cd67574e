"""Leaving the container for the host, and running programs there.

A program is run only if no user but root could have put it there.
"""

import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from nodepw_agent.agent.unit import LOCAL_UNITS, is_masked
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import files, process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.node.units import REPORT_TIMER, REPORT_UNIT

_NAMESPACES = ("ipc", "uts", "net", "mnt")
_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/opt/bin")
# Enough for a first start, which unpacks the bundle, on a slow and busy disk.
_SECONDS = 600


@contextmanager
def visit_host() -> Iterator[None]:
    """Take the host's host name and network for good, and its mounts until the block ends."""
    if not hasattr(os, "setns"):
        raise _not_in_pod("this Python cannot enter namespaces")
    with open("/proc/self/ns/mnt", "rb") as own_mounts:
        try:
            if os.path.samefile("/proc/1/ns/mnt", "/proc/self/ns/mnt"):
                raise _not_in_pod("it does not see the host's processes")
            _keep_imports_working()
            for name in _NAMESPACES:
                with open(f"/proc/1/ns/{name}", "rb") as namespace:
                    os.setns(namespace, 0)
        except OSError as failure:
            raise _not_in_pod(files.reason(failure)) from None
        # A variable that a webhook adds to the pod must not pass for one of the agent's settings.
        os.environ.clear()
        os.umask(0o022)
        try:
            yield
        finally:
            os.setns(own_mounts, 0)


def _keep_imports_working() -> None:
    """Modules are loaded when first needed, so reach the image's through an open directory."""
    image = f"/proc/self/fd/{os.open('/', os.O_RDONLY)}"
    packages = [vars(module).get("__path__") for module in list(sys.modules.values())]
    for search_path in (sys.path, *packages):
        if isinstance(search_path, list):
            search_path[:] = [image + directory for directory in search_path]


def _not_in_pod(cause: str) -> Problem:
    fix = "Run it as the chart does: as root, in a privileged container, with hostPID."
    return Problem("pod-not-privileged", f"The pod cannot enter the host: {cause}.", fix)


class Printed(NamedTuple):
    """What a command printed under --json."""

    status: int
    fields: dict[str, Any]
    findings: list[Finding]


class Program(NamedTuple):
    root: Root
    path: str

    def run(self, *arguments: str) -> process.Result:
        if why := why_untrusted(self.root, self.path):
            message = f"{self.path} was not run, because {why}."
            raise Problem("program-not-roots", message, "Let only root change it, and try again.")
        # The program looks for systemctl and the TPM's tools there.
        env = {"PATH": ":".join(_trusted_directories(self.root))}
        argv = [self.root.shown(self.path), *arguments]
        try:
            return process.run(argv, Deadline(_SECONDS), env=env)
        except process.ProgramError as failure:
            raise _failed(str(failure)) from None

    def ask(self, *arguments: str) -> Printed:
        """Raises if the program gives no answer, but not if the answer is bad news."""
        result = self.run(*arguments, "--json")
        try:
            fields = json.loads(result.stdout)
            findings = [
                Finding(each["code"], each["severity"], each["message"], each["fix"])
                for each in fields["findings"]
            ]
        except (ValueError, KeyError, TypeError):
            raise _failed(result.complaint()) from None
        for finding in findings:
            if finding.code == "internal-error":
                raise _failed(finding.message.rstrip("."))
        return Printed(result.status, fields, findings)

    def order(self, *arguments: str) -> Printed:
        """Like `ask`, for a command that must succeed."""
        answer = self.ask(*arguments)
        if answer.status:
            faults = [finding for finding in answer.findings if finding.severity != "info"]
            if not faults:
                raise _failed(f"exit status {answer.status}")
            worst = min(faults, key=lambda finding: finding.severity != "error")
            raise Problem.of(worst, answer.status)
        return answer

    def version(self) -> tuple[int, ...]:
        """Empty if it does not start."""
        try:
            result = self.run("--version")
        except Problem:
            return ()
        return () if result.status else version_in(result.stdout.decode(errors="replace"))


def version_in(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def _trusted_directories(root: Root) -> list[str]:
    return [directory for directory in _PATH if not why_untrusted(root, directory)]


def why_untrusted(root: Root, path: str) -> str | None:
    """Which part of the path another user could change. Only root can add what is missing."""
    for step in map(str, [*reversed(PurePosixPath(path).parents), path]):
        real = root.link_path(step)
        if not os.path.lexists(real):
            break
        found, name = os.lstat(real), root.inside(os.path.normpath(real))
        if stat.S_ISLNK(found.st_mode):
            if not root.exists(step):
                return f"{name} is a link that leads nowhere"
            if why := why_untrusted(root, os.path.join(os.path.dirname(name), os.readlink(real))):
                return why
        elif found.st_uid != 0:
            return f"{name} belongs to another user than root"
        # Root's own group counts too: its bits also stand for the users of an access list.
        elif found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return f"{name} can be written by other users than root"
    return None


def _failed(cause: str) -> Problem:
    return Problem(
        "program-failed",
        f"nodepw-agent does not run on this host: {cause}.",
        "Go back to an image that ran here, or leave this node out with the value nodeSelector.",
    )


def reload_if_stale(root: Root, unit: str) -> None:
    """A killed pod may have changed the files, and not yet told systemd.

    Not at every run: on some hosts, a reload takes the GPUs away from running containers.
    """
    if "=yes" in _systemctl(root, "show", "--property=NeedDaemonReload", unit, REPORT_UNIT):
        _systemctl(root, "daemon-reload")


def start_reports(root: Root) -> None:
    if not is_masked(root, f"{LOCAL_UNITS}/{REPORT_TIMER}"):
        _systemctl(root, "start", REPORT_TIMER)


def _systemctl(root: Root, *arguments: str) -> str:
    if not root.exists("/run/systemd/system"):
        return ""
    paths = (f"{directory}/systemctl" for directory in _trusted_directories(root))
    result = Program(root, next(filter(root.exists, paths), "/usr/bin/systemctl")).run(*arguments)
    if result.status:
        message = f"systemctl {arguments[0]} failed: {result.complaint()}."
        fix = f"The pod will try again. To see why, on the node: systemctl {' '.join(arguments)}"
        raise Problem("reload-failed", message, fix)
    return result.stdout.decode(errors="replace")
