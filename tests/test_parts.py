"""What a test does when its real part is missing."""

import os
from pathlib import Path

import pytest

from tests.support.parts import background, need_programs


@pytest.mark.slow
@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_a_missing_part_fails_in_ci_and_is_skipped_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    # Both are caught: a skip that got out would pass for success.
    with pytest.raises(
        (pytest.fail.Exception, pytest.skip.Exception), match="make test-real"
    ) as raised:
        need_programs("no-such-program")
    assert raised.type is outcome.Exception


def test_a_background_process_keeps_its_id_until_the_block_ends():
    with background("sh", "-c", "exit 3") as process:
        assert process.wait(30) == 3
        assert "State:\tZ" in Path(f"/proc/{process.pid}/status").read_text()
    with pytest.raises(ChildProcessError):
        os.waitpid(process.pid, os.WNOHANG)
