"""Counting, attributing and resolving."""

import json
from datetime import datetime, timedelta

import pytest

from tests.doctor.samples import (
    CERTIFICATE,
    COMPLETE,
    DEAD_HOOK,
    FAILED,
    KUBELET,
    NAME_TAKEN,
    NOISE,
    REJECTED,
    VERIFY,
    answer,
    clock,
    codes,
    doctor,
    event,
    finding_for,
    fix_for,
    journal,
    lease_conflict,
    logrus,
    mismatch,
    saved,
    severities,
    summary,
    syslog,
)

TIMED_OUT = FAILED + "Internal error occurred: resource quota evaluation timed out"


def test_one_finding_for_each_cause_and_node():
    log = [syslog(mismatch(node), "cp-1") for node in ("a", "b", "a", "A")]
    log += [syslog(CERTIFICATE + "400 Bad Request", "a"), syslog(answer(401, "not authorized"))]
    assert summary(log) == [
        ("password-mismatch", "error", "a", 3),
        ("password-mismatch", "error", "b", 1),
        ("empty-password", "error", "a", 1),
        ("bad-token", "error", None, 1),
    ]
    assert doctor(log)["findings"][-1]["message"].startswith("The client at 192.0.2.21: ")


def test_acceptance_in_a_servers_log_ends_a_refusal():
    refused, accepted = saved("refused-then-accepted.log")
    other = refused.replace("vm-4", "vm-5")
    for logs in ([[refused, other, accepted]], [[accepted], [other, refused]]):
        assert severities(*logs) == {"vm-4": "info", "vm-5": "error"}
        assert doctor(*logs)["stale_secrets"] == ["vm-5"]
    again = refused.replace("10:44:25", "10:44:41")
    assert doctor([refused, accepted, again])["stale_secrets"] == ["vm-4"]
    agent = syslog(REJECTED, "vm-4")
    assert summary([agent], [refused, accepted]) == [("password-mismatch", "info", "vm-4", 1)]


@pytest.mark.parametrize(
    "failure",
    [
        mismatch("vm-4-0123abcd"),
        FAILED + "unable to verify password for node vm-4: hash does not match",
        answer(403, "unable to verify local node password: no match for node 'vm-4'"),
        answer(401, "not authorized"),
    ],
    ids=["another node", "checked later", "a server's name", "another client"],
)
def test_acceptance_ends_nothing_that_it_is_no_evidence_for(failure):
    accepted = saved("refused-then-accepted.log")[1]
    assert list(severities([syslog(failure, "server-1"), accepted]).values()) == ["error"]


def test_a_name_that_would_be_an_option_stays_out_of_the_fix():
    assert "cluster repair NODE --yes" in fix_for([mismatch("--force")])


def test_the_agents_line_alone_says_what_to_look_for():
    assert "unable to verify password for node" in fix_for([REJECTED])


@pytest.mark.parametrize("name", ["worker-a", "worker-a.corp.example", "worker-a-0123abcd"])
def test_the_servers_line_explains_the_agents(name):
    agents = [syslog(REJECTED, "worker-a"), syslog(REJECTED, "worker-b")]
    explained, unexplained = doctor([syslog(mismatch(name), "cp-1")], agents)["causes"]
    assert (explained["code"], explained["node"]) == ("password-mismatch", name)
    assert explained["evidence"][1].endswith("Node password rejected")
    assert (unexplained["code"], unexplained["node"]) == ("rejected-cause-unknown", "worker-b")


def test_a_dead_webhook_explains_a_rejection():
    server = [syslog(answer(403, DEAD_HOOK), "cp-1")]
    assert codes([syslog(REJECTED)], server) == ["webhook-blocks-secret"]


@pytest.mark.parametrize("form", [syslog, journal])
@pytest.mark.parametrize(("completed", "severity"), [(30, "info"), (10, "warning")])
def test_only_a_later_validation_resolves_whatever_the_order_of_input(form, completed, severity):
    lines = [form(TIMED_OUT, "cp-1", 5), form(TIMED_OUT, "cp-1", 20)]
    lines += [form(TIMED_OUT, "cp-2", 5), form(COMPLETE, "cp-1", completed)]
    for logs in ([lines], [lines[::-1]], [lines[3:], lines[:3]]):
        assert severities(*logs) == {"cp-1": severity, "cp-2": "warning"}


def test_time_zones_count():
    failure = logrus(TIMED_OUT).replace("22:24:00Z", "23:30:00+02:00")
    assert severities([logrus(COMPLETE), failure]) == {None: "info"}


def test_a_stamp_without_a_year_is_from_the_last_twelve_months():
    long_ago, lately = (f"{datetime.now() - timedelta(days):%b %d %H:%M:%S}" for days in (360, 1))
    log = [f"{long_ago} cp-1 k3s[1]: {TIMED_OUT}", f"{lately} cp-1 k3s[1]: {COMPLETE}"]
    assert severities(log) == severities(log[::-1]) == {"cp-1": "info"}


@pytest.mark.parametrize("today", ["2026-12-31 23:00", "2027-01-01 01:00", "2027-07-01 12:00"])
def test_a_new_year_does_not_turn_time_back(monkeypatch, today):
    """On New Year's Eve, a log from a zone further east is in the new year already."""

    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromisoformat(today)

    monkeypatch.setattr("nodepw_agent.doctor.read.datetime", Clock)
    log = [f"Dec 31 23:59:59 cp-1 k3s[1]: {TIMED_OUT}", f"Jan  1 00:00:04 cp-1 k3s[1]: {COMPLETE}"]
    assert severities(log) == {"cp-1": "info"}


def test_described_nodes_are_kept_apart_and_ordered_by_age():
    log = ["Name:               cp-1", "Events:", event(COMPLETE, "40s")]
    log += [event(TIMED_OUT, "45s (x3 over 2m6s)"), "", "Name:               cp-2", "Events:"]
    log += [event(TIMED_OUT, age) for age in ("9m", "1m5s", "8m")] + [event(COMPLETE, "2m")]
    assert summary(log) == [
        ("apiserver-transient", "warning", "cp-2", 3),
        ("apiserver-transient", "info", "cp-1", 3),
    ]


@pytest.mark.parametrize(
    "form",
    [
        lambda node, text: f"5m   Warning   NodePasswordValidation   node/{node}   {text}",
        lambda node, text: f'I0708 22:24:21.000001 1 event.go:3] object="{node}" message="{text}"',
        lambda node, text: json.dumps(
            {"involvedObject": {"kind": "Node", "name": node}, "message": text}, indent=4
        ),
    ],
)
def test_an_event_is_about_the_node_that_it_names(form):
    log = [form("cp-1", TIMED_OUT), form("cp-2", TIMED_OUT), form("cp-1", COMPLETE)]
    assert severities(log) == {"cp-1": "info", "cp-2": "warning"}


def test_a_nameless_validation_resolves_only_a_lone_nodes_events():
    failure = event(FAILED + VERIFY + "hash does not match", "9m")
    other, complete = failure.replace("worker-a", "worker-b"), event(COMPLETE, "1m")
    assert severities([failure, complete]) == {"worker-a": "info"}
    assert severities([failure, other, complete]) == {"worker-a": "error", "worker-b": "error"}
    assert severities([mismatch(), COMPLETE]) == {"worker-a": "error"}


def test_a_servers_own_validation_leaves_other_nodes_refused():
    log = [syslog(mismatch(), "cp-1"), syslog(COMPLETE, "cp-1", 9)]
    assert severities(log) == {"worker-a": "error"}


def test_a_started_kubelet_ends_a_rejection_but_not_a_failed_validation():
    started = syslog(KUBELET, second=9)
    assert severities([syslog(REJECTED), started]) == {"worker-a": "info"}
    assert severities([started, syslog(REJECTED, second=20)]) == {"worker-a": "error"}
    failed = syslog(FAILED + VERIFY + "hash does not match")
    assert severities([failed, started]) == {"worker-a": "error"}


@pytest.mark.parametrize("filler", [NOISE, "no header here"])
@pytest.mark.parametrize("form", [syslog, str])
def test_no_wrapped_message_is_lost_between_blocks(form, filler):
    line = form(mismatch())
    wrapped = [line[start : start + 50] for start in range(0, len(line), 50)]
    padding = [filler] * ((256 << 10) // (len(filler) + 1) - 25)
    logs = (padding + [filler] * extra + wrapped + [filler] * 40 for extra in range(20, 26))
    assert summary(*logs) == [("password-mismatch", "error", "worker-a", 6)]


@pytest.mark.parametrize("before", [["x " * 300] * 30, ["x " * 400_000]], ids=["many", "huge"])
def test_a_message_is_found_after_long_lines_with_no_header(before):
    [cause] = doctor([*before, mismatch()])["causes"]
    assert cause["node"] == "worker-a"
    assert len(before) == 1 or cause["evidence"][0].startswith("log-0, line 31: ")


def test_endless_names_are_still_all_counted():
    found = summary([syslog(mismatch(f"node-{number}")) for number in range(10_050)])
    assert (len(found), sum(count for *_, count in found)) == (10_001, 10_050)


def test_a_log_of_little_but_failures_is_counted_exactly():
    line = syslog(mismatch("rare"), "cp-1")
    rare = [NOISE, line[:125], line[125:], NOISE]
    assert summary(([syslog(REJECTED)] * 500 + rare) * 40) == [
        ("rejected-cause-unknown", "error", "worker-a", 20_000),
        ("password-mismatch", "error", "rare", 40),
    ]


@pytest.mark.parametrize(
    "header",
    [
        "<30>Jul  8 22:24:{} {} rke2[1]: ",
        "<30>1 2024-07-08T22:24:{}Z {} rke2 1 - - ",
        '<30>1 2024-07-08T22:24:{}Z {} rke2 1 - [meta sequenceId="1"] ',
        "logs/all.log:Jul  8 22:24:{} {} rke2[1]: ",
        "logs/all.log:17:2024-07-08T22:24:{}Z {} rke2[1]: ",
    ],
)
def test_hosts_are_told_apart_behind_a_relays_or_greps_prefix(header):
    log = [header.format(10, host) + REJECTED for host in ("a", "b")]
    assert severities([*log, header.format(20, "b") + KUBELET]) == {"a": "error", "b": "info"}


def test_a_started_kubelet_ends_a_mismatch_only_on_the_machine_that_was_refused():
    server, started = [syslog(mismatch(), "cp-1", 5)], syslog(KUBELET, second=9)
    assert severities(server, [started]) == {"worker-a": "error"}
    assert severities(server, [syslog(REJECTED, second=5), started]) == {"worker-a": "info"}


def test_an_event_ends_only_its_own_nodes_failure():
    complete = f"5m   Normal   NodePasswordValidationComplete   node/worker-a   {COMPLETE}"
    log = [mismatch("worker-a"), mismatch("worker-a-0123abcd"), complete]
    assert severities(log) == {"worker-a": "info", "worker-a-0123abcd": "error"}


def test_a_mismatch_without_a_name_does_not_swallow_a_named_rejection():
    cut = syslog(mismatch("worker-b"), "cp-1").partition("rker-b")[0]
    assert severities([cut], [syslog(REJECTED)]) == {None: "error", "worker-a": "error"}


def test_a_server_starts_its_kubelet_before_it_joins_etcd():
    log = [syslog(NAME_TAKEN, "cp-2"), syslog(KUBELET, "cp-2", 9)]
    assert severities(log) == {"cp-2": "error"}
    assert severities([*log, syslog("rke2 is up and running", "cp-2", 20)]) == {"cp-2": "info"}


def test_the_healing_units_line_ends_a_servers_mismatch_and_leaves_no_fix():
    failed = syslog(FAILED + VERIFY + "hash does not match", "host-1", 5)
    healed = "Jul  8 22:24:09 {} nodepw-agent[7]: info: The server accepted it. [healed]"
    finding = finding_for([failed, healed.format("host-1")])
    assert (finding["severity"], finding["fix"]) == ("info", "")
    assert severities([failed, healed.format("host-2")]) == {"worker-a": "error"}


def test_a_host_name_that_fits_several_nodes_ends_no_failure():
    log = [syslog(mismatch(f"worker-{node_id}"), "cp-1") for node_id in ("0123abcd", "4567abcd")]
    assert set(severities([*log, syslog(COMPLETE, "worker", 9)]).values()) == {"error"}
    assert set(severities([log[0], syslog(COMPLETE, "worker", 9)]).values()) == {"info"}


def test_nodes_that_share_a_base_name_are_told_apart():
    names = [f"worker-{number:08x}" for number in range(200)]
    log = [syslog(mismatch(name), "cp-1") for name in names]
    log += [syslog(REJECTED, name) for name in names]
    log += [syslog(KUBELET, name, 9) for name in names[:100]]
    assert list(severities(log).values()) == ["error"] * 100 + ["info"] * 100


@pytest.mark.parametrize(
    ("host", "node", "is_same"),
    [
        ("a.x", "a", True),
        ("a.x", "a.x-0123abcd", True),
        ("a", "a.x-0123abcd", True),
        ("a.x", "a.y", False),
        ("a-0123abcd", "a-0123abce", False),
        ("192", "192.0.2.1", False),
    ],
)
def test_a_host_name_is_a_nodes_name_without_its_domain_or_id(host, node, is_same):
    log = [syslog(mismatch(node), "cp-1"), syslog(REJECTED, host)]
    assert ("rejected-cause-unknown" not in codes(log)) == is_same


def conflicts(seconds, lease="elm"):
    line = "Jul  8 {0} elm k3s[812]: E0708 {0}.000000     812 controller.go:187] {1}"
    return [line.format(clock(second), lease_conflict(lease)) for second in seconds]


def test_conflicts_at_every_renewal_of_a_lease_show_a_second_kubelet():
    burst = conflicts(range(0, 120, 10))
    assert summary(burst) == summary(burst[::-1]) == [("duplicate-name", "warning", "elm", 12)]
    assert "Do not touch the Secret" in fix_for(burst)
    later = NOISE.replace(clock(21), clock(900))
    assert severities([*burst, later]) == {"elm": "info"}


@pytest.mark.parametrize(
    "log",
    [
        conflicts([0]),
        conflicts([0, 1, 2]),
        conflicts(range(0, 2000, 200)),
        conflicts(range(0, 120, 10), "apiserver-4ng3bvyd"),
    ],
    ids=["one", "a few", "now and then", "not a node's lease"],
)
def test_other_conflicts_on_a_lease_are_no_finding(log):
    assert codes(log) == []
