"""Which tier a test lands in, and the notes that outlast a shutdown."""

import subprocess
import sys

import pytest

from tests.support.dist import bundle, source_of
from tests.support.node import run
from tests.support.parts import REPOSITORY, need_programs, need_root, part

TESTS = """
import os, pytest

@pytest.fixture
def tpm(): pass

@pytest.fixture
def sealed(tpm): pass

def test_plain(): pass
def test_sealed(sealed): pass

@pytest.mark.slow
def test_that_ends_the_machine(): os._exit(1)
"""


@pytest.fixture
def pytest_on_samples(tmp_path):
    for name in ("node/test_a.py", "booted/test_b.py", "policy/test_every_history.py"):
        (tmp_path / "tests" / name).parent.mkdir(parents=True)
        (tmp_path / "tests" / name).write_text(TESTS)

    def output(*options):
        argv = (sys.executable, "-m", "pytest", "-q", "-p", "tests.support.tiers", *options)
        env = {"PYTHONPATH": REPOSITORY, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    return output


def test_folders_and_fixtures_decide_and_the_exhaustive_check_is_first(pytest_on_samples):
    listed = pytest_on_samples("--collect-only", "-m", "not slow").partition("\n\n")[0]
    assert listed.splitlines() == [
        "tests/policy/test_every_history.py::test_plain",
        "tests/node/test_a.py::test_plain",
    ]


def test_a_test_that_never_ends_is_named_in_the_notes(pytest_on_samples, tmp_path):
    pytest_on_samples("tests/node", "-m", "slow", "--note-starts=notes")
    assert [line.split()[2:] for line in (tmp_path / "notes").read_text().splitlines()] == [
        ["start", "tests/node/test_a.py::test_sealed"],
        ["end", "tests/node/test_a.py::test_sealed"],
        ["start", "tests/node/test_a.py::test_that_ends_the_machine"],
    ]


@pytest.mark.parametrize(
    "ask",
    [
        need_root,
        bundle,
        lambda: need_programs("sh"),
        lambda: part("kernel"),
        lambda: source_of("0.1.0", None),
        lambda: run("--version", through=["strace"]),
    ],
)
def test_an_unmarked_test_gets_no_part_even_where_it_is_installed(ask):
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="Mark it with"):
        ask()
