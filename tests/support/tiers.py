"""Two tiers of tests: `make test-real` runs those marked slow, and `make test` the rest."""

import os
import time
from pathlib import Path

import pytest

from tests.support import parts

SLOW_FOLDERS = {"booted", "packaging", "pod"}
SLOW_FIXTURES = {"api_server", "namespace", "tang", "tpm"}
# The longest tests start first, so that no worker is left alone with one at the end.
_FIRST = ("test_every_history.py", "test_histories.py")


def pytest_addoption(parser):
    parser.addoption(
        "--note-starts", metavar="FILE", help="Sync each test's start and end to this file."
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "slow: needs root or a real part, or waits out a deadline; in `make test-real`"
    )


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        folders = Path(os.path.relpath(item.path.parent, config.rootpath)).parts
        if SLOW_FOLDERS.intersection(folders[1:2]) or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: (*_FIRST, item.path.name).index(item.path.name))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    parts.quick_test = None if item.get_closest_marker("slow") else item.name
    _note("start", item)
    result = yield
    _note("end", item)
    return result


def _note(event, item):
    if not (name := item.config.getoption("--note-starts")):
        return
    path = item.config.invocation_params.dir / name
    with open(path, "a") as notes:
        print(time.strftime("%F %T"), event, item.nodeid, file=notes, flush=True)
        os.fsync(notes)
    directory = os.open(path.parent, os.O_RDONLY)
    os.fsync(directory)
    os.close(directory)
