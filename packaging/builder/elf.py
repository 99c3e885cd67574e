"""The libraries that the tree's binaries need, and a check that old hosts can load them."""

import re
import shutil
from pathlib import Path

from builder.architectures import Architecture
from builder.tools import BuildError, files_below, run

GLIBC_FLOOR = (2, 17)
# Taken from the host: glibc, and libgcc_s, which glibc itself needs to end a thread.
_HOST_LIBRARY = re.compile(r"(lib(c|m|dl|rt|util|pthread|gcc_s)|ld-linux[\w-]*)\.so\.\d")


def binaries(top: Path) -> list[Path]:
    return [path for path in files_below(top) if _is_elf(path)]


def copy_libraries(architecture: Architecture, tree: Path, source: Path) -> None:
    """Copy from `source` all that the tree's binaries link against and the host does not have."""
    waiting = binaries(tree)
    while waiting:
        binary = waiting.pop()
        for name in _entries("NEEDED", _headers(architecture, binary)):
            target = tree / "lib" / name
            if _HOST_LIBRARY.fullmatch(name) or target.exists():
                continue
            if not (source / name).exists():
                raise BuildError(f"{binary.name} needs {name}. Add its package in conda.py.")
            waiting.append(Path(shutil.copy(source / name, target)))


def check(architecture: Architecture, tree: Path) -> None:
    for binary in binaries(tree):
        headers = _headers(architecture, binary)
        for version in re.findall(r"\bGLIBC_(\S+)", headers):
            # Named versions, such as GLIBC_ABI_DT_RELR, are all newer than 2.17.
            if not version[0].isdigit() or tuple(map(int, version.split("."))) > GLIBC_FLOOR:
                raise BuildError(f"{binary} needs glibc {version}. Pin a build for 2.17.")
        for directory in ":".join(_entries("R(?:UN)?PATH", headers)).split(":"):
            if directory and not directory.startswith("$ORIGIN"):
                raise BuildError(f"{binary} loads libraries from {directory}. Pin another build.")


def _is_elf(path: Path) -> bool:
    with open(path, "rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _headers(architecture: Architecture, binary: Path) -> str:
    return run(architecture.binutil("objdump"), "--private-headers", binary)


def _entries(tag: str, headers: str) -> list[str]:
    return re.findall(rf"^ +{tag} +(\S+)$", headers, re.MULTILINE)
