"""The release files of the present working tree, built on first use and cached."""

import os
import sys
from functools import cache
from pathlib import Path

from tests.support.parts import REPOSITORY, need_programs, sh

BUILDER = (sys.executable, "-m", "builder")
BUILDER_ENV = {**os.environ, "PYTHONPATH": str(REPOSITORY / "packaging")}
_PROGRAMS = {"deb": ["dpkg-deb"], "rpm": ["rpmbuild"], "raw": ["mksquashfs"]}


@cache
def release_file(extension: str, architecture: str = "x86_64") -> Path:
    """Shared between tests and workers: copy it before you change it."""
    need_programs("micromamba", f"{architecture}-linux-gnu-strip", *_PROGRAMS.get(extension, []))
    return Path(sh(*BUILDER, "file", architecture, extension, env=BUILDER_ENV, timeout=900).strip())


def cache_directory() -> Path:
    return bundle().parents[1]


@cache
def release_directory() -> Path:
    """What `make dist ARCHITECTURES=x86_64` gives. Shared, as release_file's are."""
    for extension in _PROGRAMS:
        release_file(extension)
    return Path(sh(*BUILDER, "files", "x86_64", env=BUILDER_ENV, timeout=900).strip())


def bundle() -> Path:
    """The x86-64 bundle. Outside a guest, run it with NODEPW_AGENT_UNPACK_DIR set."""
    return release_file("run")
