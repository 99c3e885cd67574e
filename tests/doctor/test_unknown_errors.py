"""A log with no known cause is not a healthy log if the agent dies, or fails again and again."""

import pytest

from tests.doctor.samples import (
    KUBELET,
    NOISE,
    REJECTED,
    UP,
    WAITING,
    answer,
    codes,
    doctor,
    journal,
    logrus,
    mismatch,
    summary,
    syslog,
)

ODD = "failed to find memory cgroup"
FATAL = [("agent-error", "error", "worker-a", 1)]
TUNNEL = 'level=error msg="Remotedialer proxy error" error="dial tcp 192.0.2.1:9345: i/o timeout"'


def repeated(message="cannot sync volume {n}f3a at 192.0.2.1:{n}", times=6, **options):
    return [syslog(message.format(n=n), second=n, **options) for n in range(times)]


def word(number):
    return "".join(chr(97 + int(digit)) for digit in str(number))


@pytest.mark.parametrize(
    "line",
    [
        syslog(ODD, level="fatal"),
        syslog("runtime core not ready", level="fatal"),
        syslog(f"Shutdown request received: {ODD}"),
        journal(logrus(ODD, level="fatal")),
        f"Jul  8 22:24:00 worker-a k3s[1]: FATA[0002] {ODD}",
        'Jul  8 22:24:00 worker-a k3s[1]: {"level":"fatal","msg":"cannot open the database"}',
        "Jul  8 22:24:00 worker-a k3s[1]: panic: runtime error: index out of range",
        f"Jul  8 22:24:00 worker-a k3s[1]: F0708 22:24:00.000000     811 kubelet.go:1] {ODD}",
        journal(f"F0708 22:24:00.000000     811 kubelet.go:1] {ODD}"),
        "Jul  8 22:24:00 worker-a k3s[1]: Error: unknown flag: --foo",
        '{"MESSAGE":"Error: unknown flag","SYSLOG_IDENTIFIER":"k3s","_HOSTNAME":"worker-a"}',
    ],
)
def test_one_fatal_error_is_enough(line):
    assert summary([NOISE, line, NOISE]) == FATAL


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("Error: --token is required", "bad-token"),
        ("K3S_TOKEN is required to join a cluster", "bad-token"),
        ("failed to bootstrap cluster data: not authorized", "bad-token"),
        ("Error: --server is required", "server-unreachable"),
        ("tombstone file has been detected but --server is empty", "etcd-member"),
        ("joining etcd cluster: etcdserver: Peer URLs already exists", "etcd-member"),
        ("joining etcd cluster: etcdserver: unhealthy cluster", "etcd-member"),
        ("error validating peerURLs: member count is unequal", "etcd-member"),
    ],
)
def test_a_known_fatal_error_is_named(message, code):
    assert codes([syslog(message, level="fatal")]) == [code]
    assert codes([syslog(f'Shutdown request received: "{message}"')]) == [code]


@pytest.mark.parametrize(
    "message",
    [
        "Waiting for other members to finish joining etcd cluster: etcdserver: unhealthy cluster",
        "Waiting to retrieve etcd cluster member list: context deadline exceeded",
    ],
)
def test_a_server_that_keeps_waiting_for_etcd(message):
    log = [*repeated(message, level="info"), syslog(KUBELET, second=20)]
    assert summary(log) == [("etcd-member", "warning", "worker-a", 6)]
    assert codes(log[:2]) == []
    assert summary([*log, syslog(UP, second=30)]) == [("etcd-member", "info", "worker-a", 6)]


@pytest.mark.parametrize(
    "log",
    [
        repeated(),
        [line.partition('Z" ')[2] for line in repeated()],
        [f"ERRO[{n:04}] {ODD}" for n in range(6)],
        repeated("Waiting to retrieve kube-proxy configuration; server is not ready", level="info"),
        repeated("Waiting for containerd startup: rpc error: code = Unimplemented", level="info"),
        ["Jul  8 22:24:00 a systemd[1]: k3s.service: Scheduled restart job, counter is at 9"] * 6,
    ],
    ids=["syslog", "no stamps", "terminal", "waiting", "containerd", "restarts"],
)
def test_an_error_counts_once_it_keeps_coming(log):
    assert [(code, severity, n) for code, severity, _, n in summary(log)] == [
        ("agent-error", "warning", 6)
    ]
    assert codes(log[:4]) == []


@pytest.mark.parametrize(
    "log",
    [
        [syslog(ODD, level="fatal", program="dockerd")],
        repeated(program="containerd"),
        repeated(level="warning"),
        [syslog("set level=fatal msg=x", level="info")],
        [syslog(f"cannot {word(n)}") for n in range(20)],
        ['E0708 22:24:21.000001 1 pod_workers.go:1] "Error syncing pod" err="panic: x"'] * 20,
        ["Jul  8 22:24:00 a systemd[1]: cups.service: Scheduled restart job, counter is at 9"] * 6,
    ],
    ids=["dockerd", "containerd", "warnings", "quoted", "all different", "a pod", "other unit"],
)
def test_other_programs_and_passing_errors_are_left_alone(log):
    assert codes(log) == []


@pytest.mark.parametrize("success", [KUBELET, UP])
@pytest.mark.parametrize("log", [repeated(), [syslog(ODD, level="fatal")]])
def test_an_agent_that_came_up_afterwards_is_fine(log, success):
    assert codes([*log, syslog(success, second=30)]) == []
    assert codes([*log, syslog(success, "worker-b", 30)]) == ["agent-error"]


@pytest.mark.parametrize(
    "line",
    [
        "systemd[1]: rke2-agent.service: Failed with result 'exit-code'.",
        'rke2[1]: time="2024-07-08T22:24:00Z" level=fatal msg="Error: context canceled"',
        "k3s[1]: Error: context canceled",
        f"cilium[1]: F0708 22:24:00.000000 1 a.go:1] {ODD}",
        f"helm[1]: Error: {ODD}",
    ],
)
def test_a_requested_stop_or_another_programs_end_is_no_failure(line):
    assert codes([f"Jul  8 22:24:00 worker-a {line}"]) == []


def test_the_wait_for_kube_proxy_ends_when_it_runs():
    log = repeated("Waiting to retrieve kube-proxy configuration; not ready", level="info")
    assert codes([*log, syslog("Running kube-proxy --v=1", second=30, level="info")]) == []


def test_a_kubelet_that_starts_in_each_round_of_a_crash_loop_ends_nothing():
    log = [syslog(KUBELET, second=n) for n in (0, 10, 20)]
    log += [syslog(ODD, second=n, level="fatal") for n in (5, 15)]
    assert codes(sorted(log)) == ["agent-error"]
    assert codes([*sorted(log), syslog("all is well", second=900, level="info")]) == []


def test_a_repeated_error_is_over_once_the_log_goes_on_without_it():
    for second, expected in ((60, ["agent-error"]), (900, [])):
        log = [*repeated(), syslog("all is well", second=second, level="info")]
        assert codes(log) == codes(log[::-1]) == expected


def test_a_known_cause_hides_the_errors_that_follow_from_it_on_that_host_only():
    fatal = syslog(ODD, level="fatal")
    assert codes([*repeated(), fatal, syslog(REJECTED)]) == ["rejected-cause-unknown"]
    assert summary([*repeated(), fatal]) == FATAL
    assert "agent-error" in codes([fatal, syslog(REJECTED, "worker-b")])
    assert "agent-error" in codes([fatal, syslog(WAITING + "who knows")])
    assert "agent-error" in codes([fatal, syslog(mismatch("worker-b"))])


def test_the_text_of_an_unknown_error_is_not_quoted():
    log = [syslog("bad flag hunter", "a", level="fatal"), *repeated("bad hunter")]
    assert codes(log) == ["agent-error"] * 2 and "hunter" not in repr(doctor(log))


def test_a_flood_of_different_errors_hides_nothing():
    flood = [syslog(f"cannot {word(n)}", "noisy") for n in range(10_100)]
    log = [*repeated(), *flood, syslog(ODD, "b", level="fatal"), *flood, syslog(REJECTED, "c")]
    assert {node for _, _, node, _ in summary(log)} == {"worker-a", "b", "c"}


def test_a_server_that_never_finishes_starting_is_not_harmless():
    log = [syslog(answer(503, "runtime core not ready"), "cp-1")] * 100
    assert codes(log[:20]) == ["apiserver-transient"]
    assert summary(log)[0] == ("agent-error", "warning", "cp-1", 100)
    assert codes([*log, syslog("rke2 is up and running", "cp-1", 9)]) == ["apiserver-transient"]


def test_a_tunnel_that_keeps_failing_is_an_unreachable_server():
    assert codes([TUNNEL] * 2) == []
    assert summary([TUNNEL] * 6) == [("server-unreachable", "warning", None, 6)]
    connected = 'level=info msg="Remotedialer connected to proxy"'
    assert summary([*[TUNNEL] * 6, connected]) == [("server-unreachable", "info", None, 6)]
