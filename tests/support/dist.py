"""The release files of the present working tree, built on first use.

They lie in the builder's cache, which tests and checkouts share: copy one before you change it.
"""

import os
import sys
from functools import cache
from pathlib import Path

from tests.support.parts import REPOSITORY, need_programs, part, sh

BUILDER = (sys.executable, "-m", "builder")
BUILDER_ENV = {**os.environ, "PYTHONPATH": str(REPOSITORY / "packaging")}
_PROGRAMS = {"deb": ["dpkg-deb"], "rpm": ["rpmbuild"], "raw": ["mksquashfs"]}


@cache
def _built(*words: str) -> Path:
    return Path(sh(*BUILDER, *words, env=BUILDER_ENV, timeout=900).strip())


def _need_tools(*architectures: str) -> None:
    need_programs("micromamba", *(f"{name}-linux-gnu-strip" for name in architectures))


def release_file(extension: str, architecture: str = "x86_64") -> Path:
    _need_tools(architecture)
    need_programs(*_PROGRAMS.get(extension, []))
    return _built("file", architecture, extension)


def bundle() -> Path:
    """The x86-64 bundle. Outside a guest, run it with NODEPW_AGENT_UNPACK_DIR set."""
    return release_file("run")


def image_archive(*architectures: str) -> Path:
    """For x86-64 alone, unless others are named."""
    architectures = architectures or ("x86_64",)
    _need_tools(*architectures)
    return next(_built("image", *architectures).glob("*.tar"))


def chart_files() -> Path:
    part("fleet")
    return _built("chart")


def release_directory() -> Path:
    """What `make dist ARCHITECTURES=x86_64` gives."""
    _need_tools("x86_64")
    need_programs(*(name for names in _PROGRAMS.values() for name in names))
    part("fleet")
    return _built("files", "x86_64")


def cache_directory() -> Path:
    return bundle().parents[1]
