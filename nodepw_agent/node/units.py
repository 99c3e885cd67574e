"""The systemd files that wire the hook in. `install`, `render` and the packages all use these."""

import os
import shlex
from collections.abc import Iterable, Mapping

from nodepw_agent.agent.live import PASSWORD_FILE, leftover_file
from nodepw_agent.agent.profiles import AGENT_UNITS, distro_by_name
from nodepw_agent.agent.settings import Agent
from nodepw_agent.agent.unit import DROP_IN
from nodepw_agent.findings import usage

HEAL_UNIT = "nodepw-agent-heal@.service"
REPORT_UNIT, REPORT_TIMER = "nodepw-agent-report.service", "nodepw-agent-report.timer"
PACKAGED_PROGRAM = "/usr/bin/nodepw-agent"
# Each file's template, by its path below a unit directory. A target's drop-in enables a unit as a
# symlink would, and every provisioning format can carry it.
FIRMWARE_FILES = {
    "nodepw-agent-firmware.service": "nodepw-agent-firmware.service",
    f"sysinit.target.d/{DROP_IN}": "sysinit.conf",
}
REPORT_FILES = {
    REPORT_UNIT: REPORT_UNIT,
    REPORT_TIMER: REPORT_TIMER,
    f"timers.target.d/{DROP_IN}": "timers.conf",
}


def unit_files(
    program: str, units: Iterable[str] = AGENT_UNITS, leftovers: Mapping[str, str] = {}
) -> dict[str, str]:
    """Each file's text, by its path below a unit directory.

    `leftovers` has, by unit, the path of node-password.txt where the data directory is unusual.
    """
    texts = {}
    for unit in units:
        is_kubelet = distro_by_name(unit) == "kubelet"
        text = _template("kubelet.conf" if is_kubelet else "agent.conf")
        if unit in leftovers:
            text = text.replace(PASSWORD_FILE, f"{PASSWORD_FILE} {_word(leftovers[unit])}")
        texts[f"{unit}.d/{DROP_IN}"] = text
        if not is_kubelet:
            texts[HEAL_UNIT] = _template(HEAL_UNIT)
            texts |= firmware_files()
    return {path: text.replace(PACKAGED_PROGRAM, _word(program)) for path, text in texts.items()}


def unusual_leftovers(agents: Iterable[Agent]) -> dict[str, str]:
    """What `unit_files` takes as `leftovers`."""
    unusual = (agent for agent in agents if agent.data_dir != agent.profile.data_dir)
    return {agent.unit.name: leftover_file(agent.data_dir) for agent in unusual}


def firmware_files() -> dict[str, str]:
    return {path: _template(name) for path, name in FIRMWARE_FILES.items()}


def report_files(program: str, unit: str | None) -> dict[str, str]:
    command = f"{_word(program)} report" + (f" --unit {_word(unit)}" if unit else "")
    return {
        path: _template(name).replace(f"{PACKAGED_PROGRAM} report", command)
        for path, name in REPORT_FILES.items()
    }


def checked_program(program: str | None) -> str | None:
    if program is not None and not (program.startswith("/") and program.isprintable()):
        raise usage("--program must be an absolute path, on one line.", "Start it with /.")
    return program


def _word(text: str) -> str:
    """One word for the shell, between the single quotes of an Exec line."""
    text = shlex.quote(text)
    for plain, escaped in (("\\", "\\\\"), ("'", "\\'"), ("%", "%%"), ("$", "$$")):
        text = text.replace(plain, escaped)
    return "".join(c if c >= " " else f"\\x{ord(c):02x}" for c in text)


def _template(name: str) -> str:
    package = os.path.dirname(os.path.dirname(__file__))
    # A wheel has the files inside the package; a checkout has them beside it.
    inside, beside = (os.path.join(top, "systemd") for top in (package, os.path.dirname(package)))
    directory = inside if os.path.isdir(inside) else beside
    with open(os.path.join(directory, name), encoding="utf-8") as stream:
        return stream.read()
