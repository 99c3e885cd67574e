import shutil
import subprocess
from functools import cache

import pytest

from tests.packaging.guest import Guest
from tests.packaging.unpacked import Place, write_small_bundle
from tests.support.dist import BUILDER, cache_directory
from tests.support.parts import REPOSITORY, missing, need_programs, sh

OLD_VERSION = "0.1.0"
# In one process, so that only one waits for that release to be built.
WITH_OLD_RELEASE = pytest.mark.xdist_group("old-release")
OLD_COMMIT = "81718cddf4eebddfb7a4820bf9506df7a5446600"


def copy_of_checkout(target):
    for name in (
        "nodepw_agent",
        "systemd",
        "packaging",
        "requirements",
        "docs",
        "deploy",
        "scripts",
    ):
        shutil.copytree(REPOSITORY / name, target / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "Makefile"):
        shutil.copy(REPOSITORY / name, target)
    return target


def builder_of(checkout, cache=None):
    """The command line that builds from a copy of the checkout."""
    options = ("--cache", cache) if cache else ()
    return ("env", f"PYTHONPATH={checkout}/packaging:{checkout}", *BUILDER, *options)


@pytest.fixture(scope="session")
def old_release(tmp_path_factory):
    """Gives a file of the first release, by its extension, as that release's builder makes it."""
    need_programs("git", "micromamba")
    git = ("git", "-C", REPOSITORY)
    if subprocess.run([*git, "cat-file", "-e", OLD_COMMIT], capture_output=True).returncode:
        missing(f"commit {OLD_COMMIT}, which `git fetch --unshallow` brings")
    checkout = tmp_path_factory.mktemp("old-release")
    sh(*git, "archive", "--output", checkout / "source.tar", OLD_COMMIT)
    sh("tar", "-xf", "source.tar", cwd=checkout)
    # A cache of its own, as each builder clears out results that it does not know.
    command = (*builder_of(checkout, cache_directory() / OLD_VERSION), "file", "x86_64")
    return cache(lambda extension: sh(*command, extension, cwd=checkout, timeout=900).strip())


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path / "unpack")


@pytest.fixture(scope="session")
def small_bundle(tmp_path_factory):
    return write_small_bundle(tmp_path_factory.mktemp("small") / "bundle")


@pytest.fixture
def guest(tmp_path):
    yield Guest(tmp_path / "guest")
    shutil.rmtree(tmp_path / "guest")
