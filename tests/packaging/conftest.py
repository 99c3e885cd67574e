import shutil
from functools import cache

import pytest

from tests.packaging.guest import Guest
from tests.packaging.unpacked import Place, write_small_bundle
from tests.support.dist import BUILDER, cache_directory, source_of
from tests.support.parts import REPOSITORY, need_programs, sh

OLD_VERSION = "0.1.0"
# In one process, so that only one waits for that release to be built.
WITH_OLD_RELEASE = pytest.mark.xdist_group("old-release")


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
    """Gives a file of an earlier release, by its extension, as that release's builder makes it."""
    need_programs("git", "micromamba")
    source = cache(lambda version: source_of(version, tmp_path_factory.mktemp(version)))

    @cache
    def build(extension, version=OLD_VERSION):
        # A cache of its own, as each builder clears out results that it does not know.
        command = builder_of(source(version), cache_directory() / version)
        return sh(*command, "file", "x86_64", extension, cwd=source(version), timeout=900).strip()

    return build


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
