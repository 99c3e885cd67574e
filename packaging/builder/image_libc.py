"""The C library that the image's Python needs. A host brings its own, but the image has no base."""

import json
import shutil
import tempfile
from pathlib import Path

from builder import conda, elf
from builder.architectures import Architecture
from builder.tools import PACKAGING, write

# The newest that conda-forge builds for every x86-64 processor.
_GLIBC = "2.28"
_LIBRARIES = (
    "libc.so.6",
    "libdl.so.2",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
)


def lock_file(architecture: Architecture) -> Path:
    return PACKAGING / "locks" / f"image-{architecture.name}.lock"


def update_lock(architecture: Architecture) -> None:
    sysroot = f"sysroot_{architecture.conda}"
    wanted = (f"{sysroot}={_GLIBC}", "libgcc")
    conda.pin(architecture, lock_file(architecture), wanted, (sysroot, "libgcc"), _GLIBC)


def assemble(architecture: Architecture, target: Path) -> None:
    """Fill `target` with the image's files (root) and the list of their components."""
    root = target / "root"
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        env = Path(scratch, "env")
        records = conda.install_pinned(architecture, lock_file(architecture), env)
        sysroot = env / f"{architecture.name}-conda-linux-gnu/sysroot"
        sources = {f"lib64/{name}": sysroot / "lib64" / name for name in _LIBRARIES}
        sources["lib64/libgcc_s.so.1"] = env / "lib/libgcc_s.so.1"
        sources[architecture.loader[1:]] = sysroot / "lib64" / Path(architecture.loader).name
        for name, source in sources.items():
            write(root / name, source.read_bytes(), 0o755)
            elf.strip(root / name)
        listed = []
        for record in records:
            is_glibc = record["name"].startswith("sysroot")
            each = conda.as_component(record, Path(scratch), "glibc" if is_glibc else None)
            # These packages keep the licence texts among their files, not where conda expects them.
            texts = sysroot / "usr/share/licenses/glibc" if is_glibc else env / "share/licenses"
            shutil.copytree(texts, root / "licenses" / each.name)
            licence = "LGPL-2.1-or-later" if is_glibc else each.licence
            listed.append(each._replace(licence=licence, texts=f"licenses/{each.name}"))
    write(target / "components.json", json.dumps(listed))
