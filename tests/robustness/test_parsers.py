import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodepw_agent.agent import unit_syntax
from nodepw_agent.host import mounts
from nodepw_agent.identity import Identity, Record, from_bytes, usable
from nodepw_agent.stores import nv_record, record
from tests.robustness.parsers import PARSERS
from tests.support.node import AGENT_CONFIG, CONFIG, RECORDS, SEED, run

edits = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 4),
        st.binary(max_size=3) | st.text("'\"\\$%{}[]:,#&*!-\n 0", max_size=3).map(str.encode),
    ),
    max_size=4,
)
secrets = st.binary(min_size=1, max_size=40).map(from_bytes).filter(usable)
records = st.builds(
    Record,
    secrets,
    secrets,
    st.text("ab.", max_size=20),
    st.text(max_size=9),
    st.integers(0, 1 << 61),
    secrets,
    st.lists(st.builds(Identity, secrets, secrets), max_size=4).map(tuple),
    st.just("a"),
    st.booleans(),
    st.just(("b", "c")),
    st.sampled_from(["", "old"]),
    st.sampled_from(["", "import", "host-without-id"]),
    st.just(()),
    st.just(False),
    st.sampled_from([(), ("password",), ("id",), ("password", "id")]),
    st.booleans(),
    st.just(False),
)


def edited(data, changes):
    for place, length, insert in changes:
        start = int(place * len(data))
        data = data[:start] + insert + data[start + length :]
    return data


@pytest.mark.parametrize("parser", PARSERS)
@settings(max_examples=200)
@given(data=st.data(), changes=edits)
def test_any_input_gives_a_result_or_a_stated_refusal(parser, data, changes):
    parser(edited(data.draw(st.sampled_from(PARSERS[parser]) | st.binary()), changes))


@pytest.mark.parametrize("codec", [record, nv_record])
@given(original=records, changes=edits)
def test_a_record_comes_back_whole_or_not_at_all(codec, original, changes):
    expected = original if codec is record else nv_record.fit(original)
    assert codec.decode(codec.encode(original)) == expected
    try:
        assert codec.decode(edited(codec.encode(original), changes)) == expected
    except (record.Damaged, record.Newer):
        assert changes


@given(st.lists(st.text(st.characters(min_codepoint=1, codec="utf-8"))))
def test_quoted_words_and_values_come_back(words):
    def quoted(word):
        return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'

    assert unit_syntax.split_words(" ".join(map(quoted, words))) == words
    text = "".join(f"V{number}={quoted(word)}\n" for number, word in enumerate(words))
    assert list(unit_syntax.parse_environment(text).values()) == words


def test_a_covered_mount_does_not_count():
    lines = [
        "1 0 8:1 / / rw - ext4 a rw",
        "2 1 8:2 / /my\\040var/lib rw - xfs b rw",
        "3 1 0:3 / /my\\040var rw - tmpfs c rw",
    ]
    table = mounts.parse_mount_table("\n".join(lines))
    assert mounts.mount_holding("/my var/lib/store", table).fstype == "tmpfs"
    assert mounts.mount_holding("/my var/lib/store", table[:2]).fstype == "xfs"


UNDER_A_CAP = ("prlimit", f"--as={300 << 20}", "--cpu=5")
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 50))
YAML_REFUSALS = {
    "aliases": (BOMB + "node-name: *a49", "aliases are expanded"),
    "long-aliases": (
        f"a: &a {'x' * 500_000}\nnode-name: [{'*a, ' * 10_000}]",
        "aliases are expanded",
    ),
    "deep": ("a: " + "[" * 100_000, "deeper than 64"),
    "deep-by-alias": (
        "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)),
        "deeper than 64",
    ),
    "large": ("#" * ((1 << 20) + 1), "larger than 1 MiB"),
}


@pytest.mark.parametrize("kind", YAML_REFUSALS)
def test_every_yaml_reader_refuses_under_a_memory_cap(joined, kind):
    text, cause = YAML_REFUSALS[kind]
    file = joined.write(AGENT_CONFIG, text)
    joined.write(CONFIG, text)
    result = joined.ensure(status=1, through=UNDER_A_CAP)
    assert all(
        cause in result.finding(code)["message"] for code in ("agent-config", "config-invalid")
    )
    assert cause in run("render", "cloud-init", "--base", file, through=UNDER_A_CAP).stderr


def test_64_levels_are_within_the_limit(joined):
    joined.write(AGENT_CONFIG, "a: " + "[" * 63 + "]" * 63)
    assert joined.ensure().codes == []


@pytest.mark.parametrize(
    ("path", "status", "code"), [(SEED, 1, "seed-invalid"), (RECORDS[0], 75, "store-unavailable")]
)
def test_a_huge_seed_or_record_is_refused_under_a_memory_cap(node, path, status, code):
    with node.write(path, "").open("w") as sparse:
        sparse.truncate(8 << 30)
    node.configure(timeout=1)
    assert (
        "larger than 64 KiB"
        in node.ensure(status=status, through=UNDER_A_CAP).finding(code)["message"]
    )
    assert "larger than 64 KiB" in node.run("import", "/dev/zero", through=UNDER_A_CAP).stderr
