import shutil
from functools import cache

import pytest

from tests.packaging.guest import Guest
from tests.packaging.unpacked import Place
from tests.support.dist import BUILDER, bundle
from tests.support.parts import REPOSITORY, sh

OLD_VERSION = "0.0.1"


def copy_of_checkout(target):
    for name in ("nodepw_agent", "systemd", "packaging", "requirements", "docs"):
        shutil.copytree(REPOSITORY / name, target / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, target)
    return target


def builder_of(checkout, cache=None):
    """The command line that builds from a copy of the checkout."""
    options = ("--cache", cache) if cache else ()
    return ("env", f"PYTHONPATH={checkout}/packaging:{checkout}", *BUILDER, *options)


@pytest.fixture(scope="session")
def old_release(tmp_path_factory):
    """Gives an earlier version's file, by its extension. That version has one more module."""
    bundle()
    checkout = copy_of_checkout(tmp_path_factory.mktemp("old-release"))
    (checkout / "nodepw_agent/__init__.py").write_text(f'__version__ = "{OLD_VERSION}"\n')
    (checkout / "nodepw_agent/since_removed.py").touch()
    command = (*builder_of(checkout), "file", "x86_64")
    return cache(lambda extension: sh(*command, extension, cwd=checkout).strip())


@pytest.fixture
def place(tmp_path):
    yield Place(tmp_path / "unpack")
    shutil.rmtree(tmp_path / "unpack", ignore_errors=True)


@pytest.fixture
def guest(tmp_path):
    yield Guest(tmp_path / "guest")
    shutil.rmtree(tmp_path / "guest")
