"""Leaving the container for the host, and running the host's copy of this program there."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import files, process
from nodepw_agent.host.deadline import Deadline

_NAMESPACES = ("ipc", "uts", "net", "mnt")
_HOST_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin"
# Enough for a first start, which unpacks the bundle, on a slow and busy disk.
_SECONDS = 600


class Printed(NamedTuple):
    """What a command printed under --json."""

    status: int
    fields: dict[str, Any]
    findings: list[Finding]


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
        os.environ["PATH"] = _HOST_PATH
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


def run(program: str, *arguments: str) -> process.Result:
    try:
        return process.run([program, *arguments], Deadline(_SECONDS))
    except process.ProgramError as failure:
        raise _failed(str(failure)) from None


def ask(program: str, *arguments: str) -> Printed:
    """Raises if the program gives no answer, but not if the answer is bad news."""
    result = run(program, *arguments, "--json")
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


def order(program: str, *arguments: str) -> Printed:
    """Like `ask`, for a command that must succeed."""
    answer = ask(program, *arguments)
    if answer.status:
        errors = [finding for finding in answer.findings if finding.severity == "error"]
        if not errors:
            raise _failed(f"exit status {answer.status}")
        raise Problem(errors[0].code, errors[0].message, errors[0].fix, answer.status)
    return answer


def _failed(cause: str) -> Problem:
    return Problem(
        "program-failed",
        f"nodepw-agent does not run on this host: {cause}.",
        "Go back to an image that ran here, or leave this node out with the value nodeSelector.",
    )
