"""What differs between RKE2, K3s and a plain kubelet."""

from typing import NamedTuple

SERVER_UNITS = ("rke2-server.service", "k3s.service")
AGENT_UNITS = ("rke2-agent.service", "k3s-agent.service", *SERVER_UNITS)
DEFAULT_UNIT = AGENT_UNITS[0]
KUBELET_CERTIFICATE = "/var/lib/kubelet/pki/kubelet-client-current.pem"


class Profile(NamedTuple):
    distro: str
    port: int = 0

    @property
    def has_password(self) -> bool:
        return self.distro != "kubelet"

    @property
    def config_file(self) -> str:
        return f"/etc/rancher/{self.distro}/config.yaml"

    @property
    def data_dir(self) -> str:
        return f"/var/lib/rancher/{self.distro}"

    def variable(self, name: str) -> str:
        return f"{self.distro.upper()}_{name}"


PROFILES = {
    "rke2": Profile("rke2", 9345),
    "k3s": Profile("k3s", 6443),
    "kubelet": Profile("kubelet"),
}
DISTROS = tuple(distro for distro, profile in PROFILES.items() if profile.has_password)


def distro_by_name(name: str) -> str | None:
    """From the name of a unit or of a program."""
    return next((distro for distro in PROFILES if name.startswith(distro)), None)
