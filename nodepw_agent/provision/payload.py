"""What a node is to be given, whatever the format that takes it there."""

from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names
from nodepw_agent.agent.profiles import distro_by_name
from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.findings import usage
from nodepw_agent.provision.units import unit_files

# The next step wherever provisioning cannot carry the hook.
CHART = "Install the Helm chart in that cluster, which hooks every node: see docs/fleet.md."
# Flatcar's /usr is read-only; on Fedora CoreOS, SELinux lets systemd run nothing from /opt.
_BUNDLE_PATHS = {"fcos": "/usr/local/bin/nodepw-agent", "flatcar": "/opt/bin/nodepw-agent"}


class Bundle(NamedTuple):
    url: str  # Empty when the output carries the bundle itself.
    sha512: str
    data: bytes = b""


class Payload(NamedTuple):
    files: dict[str, str]  # Configuration and seed, by path. All are 0600.
    units: tuple[str, ...]
    bundle: Bundle | None = None
    variant: str = "fcos"
    program_path: str | None = None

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
    def unit_files(self) -> dict[str, str]:
        return unit_files(self.program, self.units)

    @property
    def node_files(self) -> dict[str, str]:
        """All but the bundle, by path. The units come last, so the hook never lacks its seed."""
        units = {f"{LOCAL_UNITS}/{path}": text for path, text in self.unit_files.items()}
        return {**self.files, **units}

    def for_flatcar(self) -> "Payload":
        if self.bundle and (self.program_path or "").startswith("/usr/"):
            message = f"The bundle cannot go to {self.program_path}: Flatcar's /usr is read-only."
            raise usage(message, "Leave --program out, and it goes to /opt/bin.")
        return self._replace(variant="flatcar")


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
