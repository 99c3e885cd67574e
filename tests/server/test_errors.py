"""The table of the server's errors."""

import pytest

from nodepw_agent.supervisor import server_errors as errors

VERIFY = "unable to verify password for node n1:"
EVENT = "Deferred node password secret validation failed:"


@pytest.mark.parametrize(
    ("said", "row"),
    [
        (f"{VERIFY} hash does not match", errors.MISMATCH),
        (f"{EVENT} {VERIFY} hash does not match", errors.SERVER_MISMATCH),
        (
            f"{EVENT} unable to verify hash for node 'n1': hash does not match",
            errors.SERVER_MISMATCH,
        ),
        ("unable to verify local node password: hash does not match", errors.LOCAL_MISMATCH),
        (f"{VERIFY} EOF", errors.CORRUPT_HASH),
        (f"{EVENT} {VERIFY} unexpected newline", errors.CORRUPT_HASH),
        (f'{VERIFY} strconv.ParseUint: parsing "9999": value out of range', errors.CORRUPT_HASH),
        ("unable to verify hash for node 'n1': EOF", errors.CORRUPT_HASH),
        (f'{VERIFY} Get "https://127.0.0.1:6443/api": EOF', None),
        (f"{EVENT} EOF", None),
        (f'{EVENT} failed calling webhook "a.example": connection refused', errors.WEBHOOK),
        (f'{EVENT} secrets "n1.node-password.k3s" already exists', errors.CACHE_RACE),
        (f"{VERIFY} etcdserver: leader changed", errors.TRANSIENT),
        ("unable to verify password for node timeout-1: something new", None),
        ('unable to verify node identity: nodes "timeout-1" not found', errors.NODE_DELETED),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_each_wording_finds_its_row(said, row):
    assert errors.error_in(said) == row
    assert errors.error_in(said.upper().replace(" ", "\n ")) == row


def test_no_row_advises_the_servers_token_or_says_that_no_fix_is_needed():
    fixes = " ".join(row.fix for row in errors.ERRORS).lower()
    assert "agent-token" in fixes
    assert not any(each in fixes for each in ("node-token", "none needed", "nothing to do"))
