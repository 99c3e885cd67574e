"""The systemd files that wire the hook in. `install`, `render` and the packages all use these."""

import os
import shlex
from collections.abc import Iterable

from nodepw_agent.agent.profiles import AGENT_UNITS, distro_by_name

DROP_IN = "90-nodepw-agent.conf"
HEAL_UNIT = "nodepw-agent-heal@.service"
PACKAGED_PROGRAM = "/usr/bin/nodepw-agent"


def unit_files(program: str, units: Iterable[str] = AGENT_UNITS) -> dict[str, str]:
    """Each file's text, by its path below a unit directory."""
    templates = {
        f"{unit}.d/{DROP_IN}": "kubelet.conf" if distro_by_name(unit) == "kubelet" else "agent.conf"
        for unit in units
    }
    if "agent.conf" in templates.values():
        templates[HEAL_UNIT] = HEAL_UNIT
    quoted = _quote_for_unit(shlex.quote(program))
    return {
        path: _template(name).replace(PACKAGED_PROGRAM, quoted) for path, name in templates.items()
    }


def gate() -> str:
    return _template("gate.conf")


def _quote_for_unit(text: str) -> str:
    """For use between the single quotes of an Exec line."""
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
