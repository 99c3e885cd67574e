"""What a test does when its real part is missing."""

import pytest

from tests.support.parts import need_programs


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_a_missing_part_fails_in_ci_and_is_skipped_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    # Both are caught: a skip that got out would pass for success.
    with pytest.raises(
        (pytest.fail.Exception, pytest.skip.Exception), match="make parts"
    ) as raised:
        need_programs("no-such-program")
    assert raised.type is outcome.Exception
