"""The table of the server's errors."""

import pytest

from nodepw_agent import causes
from nodepw_agent.findings import NO_AIM
from tests.doctor.samples import MESSAGES

VERIFY = "unable to verify password for node n1:"
EVENT = "Deferred node password secret validation failed:"


@pytest.mark.parametrize(
    ("said", "row"),
    [
        (f"{VERIFY} hash does not match", causes.MISMATCH),
        (f"{EVENT} {VERIFY} hash does not match", causes.SERVER_MISMATCH),
        (
            f"{EVENT} unable to verify hash for node 'n1': hash does not match",
            causes.SERVER_MISMATCH,
        ),
        ("unable to verify local node password: hash does not match", causes.LOCAL_MISMATCH),
        (f"{VERIFY} EOF", causes.CORRUPT_HASH),
        (f"{EVENT} {VERIFY} unexpected newline", causes.CORRUPT_HASH),
        (f'{VERIFY} strconv.ParseUint: parsing "9999": value out of range', causes.CORRUPT_HASH),
        ("unable to verify hash for node 'n1': EOF", causes.CORRUPT_HASH),
        (f'{VERIFY} Get "https://127.0.0.1:6443/api": EOF', None),
        (f"{EVENT} EOF", None),
        (f'{EVENT} failed calling webhook "a.example": connection refused', causes.WEBHOOK),
        (f'{EVENT} secrets "n1.node-password.k3s" already exists', causes.CACHE_RACE),
        (f"{VERIFY} etcdserver: leader changed", causes.TRANSIENT),
        ("unable to verify password for node timeout-1: something new", None),
        ('unable to verify node identity: nodes "timeout-1" not found', causes.NODE_DELETED),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_each_wording_finds_its_row(said, row):
    assert causes.cause_in(said) == row
    assert causes.cause_in(said.upper().replace(" ", "\n ")) == row


def test_no_row_advises_the_servers_token_or_says_that_no_fix_is_needed():
    fixes = " ".join(
        NO_AIM.spell(causes.remedy(row, causes.KnownNode())) for row in causes.SERVER_ERRORS
    ).lower()
    assert "agent-token" in fixes
    assert not any(each in fixes for each in ("node-token", "none needed", "nothing to do"))


def test_check_and_audit_agree_with_doctor_on_what_a_server_says():
    said = [(text, code) for text, code in MESSAGES if text.startswith("Sending HTTP")]
    known = [(row.code, code) for text, code in said if (row := causes.cause_in(text))]
    assert len(known) > 15 and [pair for pair in known if pair[0] != pair[1]] == []


def test_each_of_a_servers_errors_has_a_sample_line():
    assert {row.code for row in causes.SERVER_ERRORS} <= {code for _, code in MESSAGES}
