"""Each known message, in each form, whole, wrapped and cut."""

import re
import textwrap
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.doctor.samples import (
    CASES,
    FORMS,
    MESSAGES,
    NOISE,
    REJECTED,
    VECTORS,
    codes,
    doctor,
    mismatch,
    summary,
    syslog,
)

LINES = VECTORS + CASES + [(syslog(message), code) for message, code in MESSAGES]


def short(value):
    return str(value)[-40:]


def hard_wrap(line, width):
    return [line[start : start + width] for start in range(0, len(line), width)]


def word_wrap(line, width):
    return textwrap.wrap(line, width, subsequent_indent="  ", break_on_hyphens=False)


@pytest.mark.parametrize(("line", "code"), VECTORS + CASES, ids=short)
def test_lines_from_public_reports(line, code):
    assert codes([line]) == ([code] if code else [])


@pytest.mark.parametrize(("message", "code"), MESSAGES, ids=short)
def test_every_message_in_every_form(message, code):
    found = summary(*([NOISE, form(message), NOISE] for form in FORMS.values()))
    assert {each[0] for each in found} == ({code} if code else set())
    assert sum(count for *_, count in found) == (len(FORMS) if code else 0)


@pytest.mark.parametrize("wrap", [hard_wrap, word_wrap])
@pytest.mark.parametrize(("line", "code"), LINES, ids=short)
def test_wrapping_changes_nothing(line, code, wrap):
    widths = range(72, min(len(line), 200), 1 if (line, code) in VECTORS else 7) or [72]
    wrapped = [wrap(line, width) * 2 for width in widths]
    found, expected = summary(*wrapped), summary(*[[line, line]] * len(widths))
    if "localhost, not" in line:  # Nothing marks this name's end, so a wrap may leave it out.
        assert {each[::2] for each in found} - {each[::2] for each in expected} <= {(code, None)}
        assert bool(found) == bool(expected)
    else:
        assert found == expected


@pytest.mark.parametrize("mark", ["", ">", "\u2026"])
@pytest.mark.parametrize(
    ("message", "shortest", "code"),
    [
        (REJECTED, "Node password rej", "rejected-cause-unknown"),
        (mismatch(), "unable to verify password", "password-mismatch"),
    ],
    ids=short,
)
def test_a_line_cut_short_still_matches_and_gives_no_half_name(message, shortest, code, mark):
    line = syslog(message)
    widths = range(line.index(shortest) + len(shortest), len(line))
    # Less than the first word of the server's reason says nothing.
    widths = [width for width in widths if not line[:width].endswith((": h", ": ha", ": has"))]
    found = summary(*([line[:width] + mark, NOISE] for width in widths))
    assert {(each[0], each[2]) for each in found} <= {(code, "worker-a"), (code, None)}
    assert sum(count for *_, count in found) == len(widths)


@pytest.mark.parametrize(("line", "code"), LINES, ids=short)
def test_a_line_cut_short_never_blames_another_cause(line, code):
    admitting_doubt = {"agent-waiting", "validation-failed", "apiserver-transient", "agent-error"}
    if "unable to verify password" in line:
        admitting_doubt |= {"password-mismatch", "corrupt-hash"}
    if "is not allowed" in line:
        admitting_doubt.add("name-mismatch")
    cuts = [part for width in range(len(line)) for part in (line[:width], "")]
    if "to update lease" in line:  # So many in one log are a burst.
        admitting_doubt.add("duplicate-name")
    assert set(codes(cuts)) <= {code, *admitting_doubt}


def test_a_line_that_went_through_a_chat_program():
    line = syslog('node "a" is not allowed to modify node "b"')
    pasted = line.replace(" ", "\u00a0").replace('"a', "\u201ca").replace('a\\"', "a\u201d")
    assert summary([pasted]) == summary([line]) == [("name-mismatch", "error", "a", 1)]


def test_a_log_whose_lines_repeat_is_counted_like_one_whose_lines_do_not():
    lines = [syslog(message, level="info") for message, code in MESSAGES if code]
    thrice = [(*about, count * 3) for *about, count in summary(lines)]
    assert summary(lines * 3) == thrice != []


def test_a_line_is_not_passed_over_for_one_that_differs_only_in_its_numbers():
    line = syslog("serving-kubelet.crt: 400 Bad Request", level="info")
    assert codes([line.replace("400", "200"), line]) == ["empty-password"]
    harmless, failing = (FORMS["journal-bytes"](each) for each in ("x" * len(REJECTED), REJECTED))
    assert codes([harmless, failing]) == ["rejected-cause-unknown"]


def test_what_systemctl_status_leaves_of_a_line():
    line = 'Jul 08 22:24:21 worker-a rke2[1]: time="2024-07-08T22:24:21Z" level=in...node-id flag"'
    assert summary([line]) == [("rejected-cause-unknown", "error", "worker-a", 1)]


@given(st.lists(st.sampled_from(MESSAGES), max_size=6), st.sampled_from(list(FORMS.values())))
def test_neighbouring_messages_are_told_apart(cases, form):
    cases = [case for case in cases if case[1] != "rejected-cause-unknown"]  # It can be merged.
    if form in (str, str.upper):
        # With no header, an unknown line may be a wrapped one's rest, and so may whatever follows
        # a line whose reason is unknown.
        unsure = (None, "agent-waiting", "validation-failed", "apiserver-transient")
        cases = [case for case in cases if case[1] not in unsure and "unhealthy" not in case[0]]
    counted = Counter()
    for code, _, _, count in summary([form(message) for message, _ in cases]):
        counted[code] += count
    assert counted == Counter(code for _, code in cases if code)


@given(st.sampled_from(LINES), st.data(), st.sampled_from([" {} ", " token={} ", '"{}"', ":{}@"]))
def test_a_secret_beside_any_word_is_not_echoed(case, data, form):
    line, secret = case[0], data.draw(st.sampled_from(["hunter2", "abc123.0123456789abcdef"]))
    header = line.find("]: ") + 1
    blanks = [found.start() for found in re.finditer(" |$", line) if found.start() > header]
    place = data.draw(st.sampled_from(blanks))
    # Between quotes after the word "node", it is a node's name.
    if form != '"{}"' or not line[:place].endswith(("node", "webhook", "read")):
        assert secret not in repr(doctor([line[:place] + form.format(secret) + line[place:]]))


pieces = st.sampled_from([line.encode() for line, _ in LINES]).flatmap(
    lambda line: st.slices(len(line)).map(lambda part: line[part.start : part.stop])
)


@given(st.lists(pieces | st.binary(max_size=4) | st.just(b"\n"), max_size=12))
def test_any_bytes_give_well_formed_findings(parts):
    log = b"".join(parts)
    result = doctor(log)
    assert all(each["fix"] or each["severity"] == "info" for each in result["findings"])
    for cause in result["causes"]:
        assert cause["code"] and cause["count"] > 0
        assert re.fullmatch(r"[\w.-]*", cause["node"] or "")
        assert 0 < int(re.search(r"line (\d+)", cause["evidence"][0])[1]) <= log.count(b"\n") + 1
