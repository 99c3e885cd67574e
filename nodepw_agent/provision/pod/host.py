"""Leaving the container for the host."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nodepw_agent.findings import Problem
from nodepw_agent.host import files

_NAMESPACES = ("ipc", "uts", "net", "mnt")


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
