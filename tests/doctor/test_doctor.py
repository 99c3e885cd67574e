"""The command: its inputs, the node's side, and what it prints."""

import gzip
import lzma
import os
import shutil
from shlex import quote

import pytest

from nodepw_agent.host.root import Root
from tests.doctor.samples import KUBELET, NOISE, REJECTED, VECTORS, mismatch, syslog
from tests.support.node import AGENT_CONFIG, PASSWORD
from tests.support.node import run as run_program
from tests.support.parts import need_programs

AGENT = "/var/lib/rancher/rke2/agent"
PEM = "-----BEGIN EC PRIVATE KEY-----\nAAAA\n-----END EC PRIVATE KEY-----\n"
LOG = "\n".join([NOISE, syslog(mismatch(), "cp-1"), syslog(mismatch(), "cp-1", 7), ""])


@pytest.fixture
def doctor(node, tmp_path):
    def run(data, *arguments):
        (tmp_path / "log").write_bytes(data)
        return node.run("doctor", "log", *arguments, cwd=tmp_path)

    return run


def test_judges_a_log_where_there_is_no_node(doctor):
    result = doctor(LOG.encode())
    assert result.status == 1
    assert result.stdout.startswith("Read log (lines: 3).\n\nerror: worker-a: ")
    assert "Seen 2 times. [password-mismatch]\n" in result.stdout
    assert (
        "evidence: log, line 3, 2024-07-08T22:24:07Z: unable to verify password for node "
        "worker-a: hash does not match\n  fix: "
    ) in result.stdout


def test_all_the_public_lines_on_standard_input(node):
    result = node.run("doctor", "--log=-", "--json", stdin="\n".join(line for line, _ in VECTORS))
    assert set(result.codes) == {code for _, code in VECTORS if code}
    assert result.json["lines_read"] == {"standard input": len(VECTORS)}


def test_logs_may_be_arguments_or_options(doctor, tmp_path):
    (tmp_path / "second").write_text(syslog(REJECTED))
    (tmp_path / "third").write_text("\n\n")
    result = doctor(LOG.encode(), "second", "--json", "--log", "third")
    assert result.json["lines_read"] == {"log": 3, "second": 1, "third": 2}
    assert result.codes == ["password-mismatch"]


def test_a_fatal_error_with_no_known_cause_does_not_exit_0(doctor):
    result = doctor(syslog("no memory cgroup", level="fatal").encode())
    assert result.status == 1 and "Found no known cause" not in result.stdout
    assert "does not know. Seen 1 time. [agent-error]\n  evidence: log, line 1," in result.stdout


def test_a_summary_leaves_every_node_in_the_causes(doctor):
    log = "\n".join(syslog(mismatch(f"w{number}"), "cp-1") for number in range(30))
    result = doctor(log.encode(), "--json")
    assert result.codes == ["password-mismatch"]
    assert [(each["node"], each["severity"]) for each in result.json["causes"]] == [
        (f"w{number}", "error") for number in range(30)
    ]


def test_after_a_restore_one_command_is_for_every_agent_that_is_still_refused(doctor):
    refused = ("w2", "w1", "cp-1", "--force", "mended", "w1")
    log = [syslog(mismatch(name), "cp-1") for name in refused]
    log += [syslog(REJECTED, "mended"), syslog(KUBELET, "mended", 9, "info")]
    data = "\n".join(log).encode()
    assert doctor(data, "--json").json["stale_secrets"] == ["w1", "w2"]
    assert doctor(data).stdout.endswith(": nodepw-agent cluster repair w1 w2 --yes\n")


def test_too_many_names_for_a_command_line_are_piped(doctor, node, tmp_path):
    log = "\n".join(syslog(mismatch(f"w{number}"), "cp-1") for number in range(51))
    assert doctor(log.encode()).stdout.endswith(
        f": nodepw-agent doctor {tmp_path}/log --json --root {node.root} | "
        "nodepw-agent cluster repair --inventory - --yes\n"
    )


def test_a_logs_name_cannot_pass_for_a_line_of_ours(node, tmp_path):
    (tmp_path / "a\nfix: reboot").write_text(LOG)
    lines = node.run("doctor", "a\nfix: reboot", cwd=tmp_path).stdout.splitlines()
    assert len([line for line in lines if line.lstrip().startswith("fix:")]) == 1


def test_a_harmless_log_exits_0(doctor):
    race = next(line for line, code in VECTORS if code == "secret-cache-race")
    result = doctor(race.encode(), "--json")
    assert (result.status, result.codes) == (0, ["secret-cache-race"])
    assert "Found no known cause" in doctor(b"").stdout


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: (
            gzip.compress(text[:150].encode()) + gzip.compress(text[150:].encode()) + b"\0"
        ),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("password", "\x1b[01;31m\x1b[Kpassword\x1b[m\x1b[K").encode(),
        lambda text: gzip.compress(b"\0" * 3_000_000 + b"\xff" + text.encode()),
    ],
    ids=["gzip", "joined gzip", "utf-16", "bom", "coloured", "long binary line"],
)
def test_logs_as_they_are_saved(doctor, saved):
    assert (
        doctor(saved(LOG), "--json").json["causes"] == doctor(LOG.encode(), "--json").json["causes"]
    )


def test_a_cut_off_gzip_is_judged_as_far_as_it_goes(doctor):
    result = doctor(gzip.compress(LOG.encode() + os.urandom(9000))[:4000], "--json")
    assert result.codes == ["password-mismatch", "log-incomplete"]


def test_a_log_that_cannot_be_read_does_not_hide_the_others(doctor):
    assert "xzcat" in doctor(lzma.compress(b"text"), "--json").finding("log-unreadable")["fix"]
    result = doctor(LOG.encode(), "--json", "--log", "absent")
    assert result.codes == ["password-mismatch", "log-unreadable"]
    assert "absent: No such file" in result.finding("log-unreadable")["message"]


def test_secrets_in_matching_lines_are_not_echoed(doctor):
    secrets = "K10abcdef::node:marked-token password=marked-password \x1b]0;title\x07"
    log = "\n".join(syslog(f"{secrets} {each} {secrets}") for each in (mismatch(), REJECTED))
    for result in (doctor(log.encode()), doctor(log.encode(), "--json")):
        assert "password-mismatch" in result.stdout
        assert not any(part in result.stdout + result.stderr for part in ("marked", "K10", "title"))


def test_needs_a_node_or_a_log(node):
    result = node.run("doctor", "--json")
    assert (result.status, result.codes) == (1, ["no-node"])


def test_finds_what_a_power_cut_left_and_changes_nothing(node):
    node.write(AGENT_CONFIG, "data-dir: /data\n")
    node.write(PASSWORD, "")
    node.write("/data/agent/client-kubelet.crt", "")
    node.write("/data/agent/serving-kubelet.key", "\0" * 227)
    node.write("/data/agent/client-kube-proxy.key", PEM[:40])
    node.write("/data/agent/client-kubelet.key", PEM)
    before = node.disk()
    result = node.run("doctor", "--json")
    assert result.status == 1
    assert result.codes[:2] == ["damaged-agent-files", "empty-password"]
    assert len(result.codes) == len(set(result.codes)) and "not-installed" in result.codes
    assert result.json["causes"][0]["evidence"] == [
        f"{node.root}/data/agent/client-kube-proxy.key is cut short or not PEM.",
        f"{node.root}/data/agent/client-kubelet.crt is empty.",
        f"{node.root}/data/agent/serving-kubelet.key is empty.",
    ]
    assert node.disk() == before


def test_a_log_does_not_excuse_what_the_files_show(node, doctor):
    node.write(PASSWORD, "")
    log = [syslog("serving-kubelet.crt: 400 Bad Request", "node-1"), syslog(KUBELET, "node-1", 9)]
    result = doctor("\n".join(log).encode(), "--json")
    assert result.codes.count("empty-password") == 1
    assert result.finding("empty-password")["severity"] == "error"


def test_an_unreadable_password_does_not_hide_the_rest(node, doctor):
    node.path(PASSWORD).mkdir(parents=True)
    node.write(f"{AGENT}/serving-kubelet.key", "")
    result = doctor(LOG.encode(), "--json")
    assert result.codes == ["password-mismatch", "damaged-agent-files", "live-unreadable"]


def test_a_node_that_cannot_be_read_does_not_hide_the_log(node, doctor):
    node.path("/etc").symlink_to("etc")
    result = doctor(LOG.encode(), "--json")
    assert result.codes == ["password-mismatch", "node-unreadable"]
    assert "form a loop" in result.finding("node-unreadable")["message"]


@pytest.fixture
def with_journal(node, tmp_path, monkeypatch):
    """Runs doctor as on the node itself, with this script as journalctl."""
    make_root = Root.__init__

    def as_the_host(root, *arguments):
        make_root(root, *arguments)
        root.is_host = True  # Its files stay those of the scratch root.

    def run(script, *arguments):
        node.write(AGENT_CONFIG, "node-name: chosen\n")
        if script:
            node.write("/bin/journalctl", f"#!/bin/sh\n{script}\n", 0o755)
        env = {"PATH": str(node.path("/bin")), "TPM2TOOLS_TCTI": f"swtpm:path={tmp_path}/none"}
        return run_program(
            "doctor", "--json", "--root", node.root, *arguments, env=env, cwd=tmp_path
        )

    monkeypatch.setattr(Root, "__init__", as_the_host)
    return run


def test_on_the_node_itself_the_journal_is_read_and_is_about_this_node(with_journal):
    script = f'[ "$1" = --unit=rke2-agent.service ] && echo {quote(syslog(REJECTED))}'
    result = with_journal(script).json
    assert result["lines_read"] == {"the journal of rke2-agent.service": 1}
    assert [(each["code"], each["node"]) for each in result["causes"]] == [
        ("rejected-cause-unknown", "chosen")
    ]


@pytest.mark.parametrize(
    ("script", "lines", "trouble"),
    [
        pytest.param(
            'exec {real} --directory="$PWD" "$@" >/dev/null',
            0,
            "No journal files",
            marks=pytest.mark.slow,
        ),
        ('[ "$1" = --unit=k3s.service ] && echo some', 1, ""),
        ("echo some; echo 'disk error' >&2; exit 1", 1, "disk error"),
        ("echo 'Hint: You are currently not seeing messages from' >&2", 0, "not seeing"),
        ("", 0, "journalctl is not installed"),
    ],
    ids=["real journalctl, empty journal", "unit", "failure", "no rights", "missing"],
)
def test_reads_the_journal_or_says_why_not(node, with_journal, script, lines, trouble):
    if "{real}" in script:
        need_programs("journalctl")
    node.unit("k3s", "/usr/local/bin/k3s agent")
    result = with_journal(script.format(real=shutil.which("journalctl")), "--unit", "k3s").json
    assert result["lines_read"] == {"the journal of k3s.service": lines}
    troubles = [each["message"] for each in result["findings"] if each["code"] == "log-incomplete"]
    assert [trouble in each for each in troubles] == [True] * bool(trouble)
