"""The one way that the pod runs a program: only if no user but root could have put it there."""

import json
import os
import stat
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root

_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/opt/bin")
# Enough for a first start, which unpacks the bundle, on a slow and busy disk.
_SECONDS = 600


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
        env = {"PATH": ":".join(trusted_directories(self.root))}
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

    def starts(self) -> bool:
        try:
            return self.run("--version").status == 0
        except Problem:
            return False

    def has_option(self, command: str, option: str) -> bool:
        return option.encode() in self.run(command, "--help").stdout


def trusted_directories(root: Root) -> list[str]:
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
