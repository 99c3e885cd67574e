"""The processors that we build for, as each tool names them."""

import platform
from typing import NamedTuple

from builder.tools import BuildError


class Architecture(NamedTuple):
    name: str
    conda: str
    debian: str
    systemd: str
    loader: str


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("x86_64", "linux-64", "amd64", "x86-64", "/lib64/ld-linux-x86-64.so.2"),
        Architecture("aarch64", "linux-aarch64", "arm64", "arm64", "/lib/ld-linux-aarch64.so.1"),
    )
}


def native() -> Architecture:
    if platform.system() != "Linux" or platform.machine() not in ARCHITECTURES:
        raise BuildError(f"The build runs on Linux only, on {' or '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[platform.machine()]
