"""Making the running systemd agree with its files. A killed pod may have changed only those."""

from nodepw_agent.agent.unit import LOCAL_UNITS, is_masked
from nodepw_agent.findings import Problem
from nodepw_agent.host.root import Root
from nodepw_agent.provision.pod.program import Program, trusted_directories
from nodepw_agent.provision.units import REPORT_TIMER, REPORT_UNIT


def reload_if_stale(root: Root, unit: str) -> None:
    """Not at every run: on some hosts, a reload takes the GPUs away from running containers."""
    if "=yes" in _systemctl(root, "show", "--property=NeedDaemonReload", unit, REPORT_UNIT):
        _systemctl(root, "daemon-reload")


def start_reports(root: Root) -> None:
    if not is_masked(root, f"{LOCAL_UNITS}/{REPORT_TIMER}"):
        _systemctl(root, "start", REPORT_TIMER)


def _systemctl(root: Root, *arguments: str) -> str:
    if not root.exists("/run/systemd/system"):
        return ""
    paths = (f"{directory}/systemctl" for directory in trusted_directories(root))
    result = Program(root, next(filter(root.exists, paths), "/usr/bin/systemctl")).run(*arguments)
    if result.status:
        message = f"systemctl {arguments[0]} failed: {result.complaint()}."
        fix = f"The pod will try again. To see why, on the node: systemctl {' '.join(arguments)}"
        raise Problem("reload-failed", message, fix)
    return result.stdout.decode(errors="replace")
