"""The release files of the present working tree, built on first use.

They lie in the builder's cache, which tests and checkouts share: copy one before you change it.
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.support.parts import REPOSITORY, missing, need_programs, only_if_slow, part, sh

BUILDER = (sys.executable, "-m", "builder")
BUILDER_ENV = {**os.environ, "PYTHONPATH": str(REPOSITORY / "packaging")}
_PROGRAMS = {"deb": ["dpkg-deb"], "rpm": ["rpmbuild"], "raw": ["mksquashfs"]}


def _built(*words: str) -> Path:
    only_if_slow("a build")
    return _build_once(*words)


@cache
def _build_once(*words: str) -> Path:
    return Path(sh(*BUILDER, *words, env=BUILDER_ENV, timeout=900).strip())


def release_file(extension: str, architecture: str = "x86_64") -> Path:
    if extension in _PROGRAMS:
        need_programs(*_PROGRAMS[extension])
    return _built("file", architecture, extension)


def bundle() -> Path:
    """The x86-64 bundle. Outside a guest, run it with NODEPW_AGENT_UNPACK_DIR set."""
    return release_file("run")


@cache
def _unpacked() -> Path:
    top = tempfile.mkdtemp(prefix="nodepw-unpacked-")
    atexit.register(shutil.rmtree, top, ignore_errors=True)
    sh(bundle(), "--version", env={"NODEPW_AGENT_UNPACK_DIR": top})
    return Path(top, "nodepw-agent-bundle")


def put_unpacked(directory: Path) -> None:
    """Leave in `directory` what an earlier start of the bundle would have, in far less time."""
    directory.mkdir(parents=True, exist_ok=True)
    sh("cp", "-al", _unpacked(), directory)
    # The bundle locks these two, so no other test may share them.
    for pattern in ("lock", "*/start.py"):
        (linked,) = (directory / _unpacked().name).glob(pattern)
        Path(shutil.copy(linked, directory)).replace(linked)


def image_archive(*architectures: str) -> Path:
    """For x86-64 alone, unless others are named."""
    architectures = architectures or ("x86_64",)
    return next(_built("image-files", *architectures).glob("*.tar"))


def chart_files() -> Path:
    part("fleet")
    return _built("chart")


def release_directory() -> Path:
    """What `make dist ARCHITECTURES=x86_64` gives."""
    need_programs(*(name for names in _PROGRAMS.values() for name in names))
    part("fleet")
    return _built("files", "x86_64")


def cache_directory() -> Path:
    return bundle().parents[1]


RELEASES = {
    "0.1.0": "81718cddf4eebddfb7a4820bf9506df7a5446600",
    "0.2.0": "398352e034e8b40617a421226c81297ca6341a06",
    "0.3.0": "5fe51af3445e63ee320d646ed1ccaf5b476e3729",
}


def source_of(version, directory):
    only_if_slow("the git history")
    git, commit = ("git", "-C", REPOSITORY), RELEASES[version]
    if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        missing(f"commit {commit}, which `git fetch --unshallow` brings")
    sh(*git, "archive", "--output", directory / "source.tar", commit)
    sh("tar", "-xf", "source.tar", cwd=directory)
    return directory
