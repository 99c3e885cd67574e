import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodepw_agent.cluster.hashes import SecretHash, make_hash, parse_hash
from nodepw_agent.findings import Problem
from tests.support.node import vectors

GOOD = vectors("hashes")[0]["hash"]


def with_parameters(parameters):
    return GOOD.replace(":15:8:1:", f":{parameters}:")


@pytest.mark.parametrize("case", vectors("hashes"), ids=lambda case: case["password"])
def test_agrees_with_the_servers_hashes(case):
    parsed = parse_hash(case["hash"] + "\n")
    assert str(parsed) == case["hash"]
    assert parsed.matches(case["password"])
    assert not parsed.matches(case["password"] + "x")


def test_makes_salted_hashes_in_the_servers_format_for_any_bytes():
    made = make_hash("caf\udce9")
    assert re.fullmatch(r"\$1:[0-9a-f]{16}:15:8:1:[A-Za-z0-9+/]{86}", made)
    assert parse_hash(made).matches("caf\udce9")
    assert make_hash("caf\udce9") != made


def test_takes_the_key_length_from_the_text():
    assert parse_hash(GOOD[:-42]).matches(vectors("hashes")[0]["password"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "empty"),
        (GOOD[2:], "shell expands"),
        (" " + GOOD, "does not start"),
        ("$2" + GOOD[2:], "does not start"),
        (GOOD + ":x", "7 fields"),
        (GOOD + "==", "padding"),
        (GOOD[:-1], "cut short"),
        (GOOD[:27], "missing"),
        (GOOD + "A" * 2000, "longer than"),
        (GOOD.replace("$1:66", "$1:6"), "salt"),
        (with_parameters("0:8:1"), "positive"),
        (with_parameters("15:-8:1"), "positive"),
        (with_parameters("19:8:1"), "memory"),
        (with_parameters("99999999999999:8:1"), "memory"),
        (with_parameters("15:99999:1"), "memory"),
        (with_parameters("15:8:100"), "too long"),
        (with_parameters("1:1:2000000"), "too long"),
        (with_parameters("16:1:1"), "block size"),
    ],
    ids=lambda value: value[:30],
)
def test_refuses_with_the_cause(text, cause):
    with pytest.raises(Problem, match=cause) as caught:
        parse_hash(text)
    assert caught.value.finding.code == "corrupt-hash"


def test_the_most_memory_that_is_accepted_can_be_checked():
    assert not parse_hash(with_parameters("11:1024:1")).matches("x")


cheap_hashes = st.builds(
    SecretHash,
    st.binary(min_size=1, max_size=32),
    st.binary(min_size=1, max_size=100),
    *[st.integers(1, 4)] * 3,
)


@given(cheap_hashes)
def test_what_is_written_reads_back(made):
    assert parse_hash(str(made)) == made


@given(cheap_hashes, st.integers(0, 120), st.integers(0, 3), st.text(max_size=3))
def test_a_damaged_hash_is_refused_unquoted_or_reads_back(made, place, cut, inserted):
    text = str(made)[:place] + inserted + str(made)[place + cut :]
    try:
        parsed = parse_hash(text)
    except Problem as problem:
        assert problem.finding.code == "corrupt-hash"
        assert len(text) < 12 or text not in str(problem)
    else:
        assert parse_hash(str(parsed)) == parsed
