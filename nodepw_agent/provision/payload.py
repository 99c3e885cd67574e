"""What a node is to be given, whatever the format that takes it there."""

import re
from collections.abc import Collection
from typing import NamedTuple

from nodepw_agent.agent.profiles import AGENT_UNITS, distro_by_name
from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.findings import usage
from nodepw_agent.provision.bundle import Bundle
from nodepw_agent.provision.units import HEAL_UNIT, report_files, unit_files

# The next step wherever provisioning cannot carry the hook.
CHART = "Install the Helm chart in that cluster, which hooks every node: see docs/fleet.md."
# Flatcar's /usr is read-only; on Fedora CoreOS, SELinux lets systemd run nothing from /opt.
_BUNDLE_PATHS = {"fcos": "/usr/local/bin/nodepw-agent", "flatcar": "/opt/bin/nodepw-agent"}


class Payload(NamedTuple):
    files: dict[str, str]  # Configuration and seed, by path. All are 0600.
    units: tuple[str, ...]
    bundle: Bundle | None = None
    variant: str = "fcos"
    program_path: str | None = None
    report: bool = False

    def __repr__(self) -> str:
        return f"Payload({list(self.files)})"

    @property
    def program(self) -> str:
        # An installed one is looked up on the unit's PATH, wherever it was put.
        return self.program_path or (_BUNDLE_PATHS[self.variant] if self.bundle else "nodepw-agent")

    @property
    def agents(self) -> list[str]:
        """The units that need a password: a plain kubelet has none."""
        return [unit for unit in self.units if distro_by_name(unit) != "kubelet"]

    @property
    def chosen_units(self) -> tuple[str, ...]:
        """Empty when the usual ones are all among them."""
        return () if set(AGENT_UNITS) <= set(self.units) else self.units

    @property
    def unit_files(self) -> dict[str, str]:
        unit = self.units[0] if len(self.units) == 1 else None
        reporting = report_files(self.program, unit) if self.report else {}
        return unit_files(self.program, self.units) | reporting

    @property
    def node_files(self) -> dict[str, str]:
        """By path, what must be on the node before our commands run.

        With a bundle, those run `install`, which writes the units that need the program. The hook
        and the unit that hides the UEFI variable do their part even if the download fails.
        """
        texts = self.unit_files
        if self.bundle:
            texts = unit_files(self.program, self.units)
            texts.pop(HEAL_UNIT, None)
        # The units come last, so the hook never lacks its seed.
        return self.files | {f"{LOCAL_UNITS}/{path}": _short(text) for path, text in texts.items()}

    def for_running(self, running: Collection[str]) -> "Payload":
        """Without those of the usual units that this kind of node never runs."""
        kept = (unit for unit in self.units if unit in running or unit not in AGENT_UNITS)
        return self if self.chosen_units else self._replace(units=tuple(kept))

    def for_flatcar(self) -> "Payload":
        if self.bundle and (self.program_path or "").startswith("/usr/"):
            message = f"The bundle cannot go to {self.program_path}: Flatcar's /usr is read-only."
            raise usage(message, "Leave --program out, and it goes to /opt/bin.")
        return self._replace(variant="flatcar")


def _short(unit_text: str) -> str:
    """User data is short of room, so only the first line of comment stays."""
    return re.sub(r"\n(#.*)?(?=\n)", "", unit_text)
