"""What doctor tells people to do, and about which node."""

import json
import re

import pytest

from tests.doctor.samples import (
    CASES,
    CERTIFICATE,
    FAILED,
    MESSAGES,
    NAME_TAKEN,
    NO_CA,
    OTHER_NAME,
    PREPARING,
    REJECTED,
    VERIFY,
    WAITING,
    answer,
    doctor,
    finding_for,
    fix_for,
    lease_conflict,
    logrus,
    mismatch,
    saved,
    summary,
    syslog,
)

CLOUD = "ip-192-0-2-9.eu-west-3.compute.internal"


def summed(log):
    return doctor(log)["findings"]


def case(words):
    [line] = [line for line, _ in CASES if words in line]
    return line


def test_a_refusal_of_unknown_cause_points_to_audit_first_and_gives_the_kubectl_line():
    fix = fix_for([syslog(REJECTED)])
    assert fix.splitlines()[0].endswith("nodepw-agent cluster audit worker-a")
    assert "kubectl -n kube-system delete secret worker-a.node-password.rke2\n" in fix


@pytest.mark.parametrize(("distro", "lines"), [("rke2", 12), ("k3s", 2)])
def test_a_bootstrap_token_and_a_deleted_node_need_the_certificate_gone(distro, lines):
    log = [line.replace("rke2", distro) for line in saved("bootstrap-token-node-deleted.log")]
    finding = finding_for(log[:lines])
    assert (finding["code"], finding["severity"]) == ("node-deleted", "error")
    assert re.findall(r": ((?:rm|systemctl) .*)", finding["fix"]) == [
        f"rm /var/lib/rancher/{distro}/agent/client-kubelet.crt",
        f"systemctl restart {distro}-agent",
    ]
    joined = log[-1].replace("Waiting to", "Running kubelet --")
    assert finding_for([*log, joined])["severity"] == "info"


def test_the_kubectl_line_fits_the_product_or_else_both():
    assert "secret a.node-password.k3s\n" in fix_for([syslog(mismatch("a"), program="k3s")])
    both = "secret a.node-password.rke2 a.node-password.k3s --ignore-not-found\n"
    assert both in fix_for([mismatch("a")])


@pytest.mark.parametrize(
    "log",
    [
        [case("node solo")],
        [syslog(mismatch("solo"), "solo")],
        [syslog(mismatch("solo"), "cp-2"), FAILED + VERIFY.replace("worker-a", "solo") + "hash"],
    ],
    ids=["deferred", "about itself", "among other lines"],
)
def test_a_server_is_not_stopped_to_mend_its_secret(log):
    fix = fix_for(log)
    assert "cluster repair solo --hash 'HASH' --yes" in fix
    assert "stop" not in fix and "delete" not in fix


def test_a_cloud_providers_name_is_the_one_to_set():
    short_only = 'User "system:node:ip-192-0-2-9" cannot get: can only access x with the same name'
    for log in ([case(CLOUD)], [short_only, "", case(CLOUD)]):
        assert re.findall(r"node-name: ([\w.-]+)", fix_for(log)) == [CLOUD]


def test_a_401_names_both_of_its_causes():
    message = finding_for([case("401 Unauthorized")])["message"]
    assert "token is wrong" in message and "Node was deleted" in message


@pytest.mark.parametrize(
    "line",
    [
        f"error: error dialing backend: {OTHER_NAME}",
        OTHER_NAME,
        'nodes "oak" is forbidden: node elm cannot modify node oak',
        "node elm cannot modify node oak",
        syslog('node "elm" is not allowed to modify node "oak"', "oak"),
    ],
)
def test_the_way_back_from_a_rename_comes_first(line):
    assert re.search(r"node-name: ([\w.-]+)", fix_for([line]))[1] == "elm"


def test_a_renamed_hosts_new_name_is_not_offered_as_the_old_one():
    line = syslog("can only access CSINode with the same name as the requesting node", "oak")
    assert "`node-name: OLD`" in fix_for([line])


@pytest.mark.parametrize("ending", [">", "...", "\u2026", " and more"])
def test_a_name_without_quotes_is_taken_only_when_it_is_whole(ending):
    assert summary([OTHER_NAME + ending]) == [("name-mismatch", "error", None, 1)]


@pytest.mark.parametrize(
    "message",
    [CERTIFICATE + "401 Unauthorized", answer(401, "not authorized"), "token CA hash does not"],
)
def test_an_agent_is_given_the_agent_token(message):
    fix = fix_for([message])
    assert "server/agent-token" in fix and "node-token" not in fix


@pytest.mark.parametrize(
    "line",
    [
        case("different token"),
        syslog(PREPARING + "not authorized", level="fatal"),
        "FATA[0000] Error: preparing server: failed to bootstrap cluster data: forbidden",
    ],
)
def test_only_a_joining_server_is_given_the_server_token(line):
    fix = fix_for([line])
    assert "server/token" in fix and "agent-token" not in fix


def test_the_api_servers_port_is_not_taken_for_a_bad_token():
    fix = fix_for([NO_CA + "https://192.0.2.1:6443/cacerts: 401 Unauthorized"])
    assert "9345" in fix and "token" not in fix


def test_a_rebuilt_server_is_sent_to_audit_only_after_the_checks():
    fix = fix_for([syslog(NAME_TAKEN, "cp-2")])
    assert fix.index("another running machine") < fix.index("gone for good")
    assert fix.index("gone for good") < fix.index("nodepw-agent cluster audit cp-2")


FAILURES = [[syslog(message)] for message, code in MESSAGES if code]
FAILURES += [[line] for line, code in CASES if code]
FAILURES += [[syslog(lease_conflict())] * 6, [syslog("odd")] * 6, [syslog("odd", level="fatal")]]


@pytest.mark.parametrize("log", FAILURES, ids=lambda log: log[0][-40:])
def test_each_fix_is_a_step_that_keeps_the_root_and_deletes_no_node(log):
    finding = finding_for(log)
    fix = finding["fix"]
    assert fix or finding["severity"] == "info"
    assert not re.search(r"None needed|Nothing to do|node-token|delete node|\{", fix, re.IGNORECASE)
    for command in re.findall(r"nodepw-agent (?!cluster|doctor -$).*", fix, re.M):
        assert " --root /mnt" in command


@pytest.mark.parametrize(
    "log",
    [
        [syslog(REJECTED, "logs-7d9f8-x2k9p", program="fluent-bit")],
        [json.dumps({"MESSAGE": REJECTED, "_HOSTNAME": "job-x2k9p", "SYSLOG_IDENTIFIER": "job"})],
        ["Name:       job-x2k9p", "Namespace:  default", "Message:", f"  {REJECTED}"],
    ],
    ids=["syslog", "journal", "describe pod"],
)
def test_a_pods_name_is_not_taken_for_the_nodes(log):
    assert summary(log) == [("rejected-cause-unknown", "error", None, 1)]
    assert "x2k9p" not in repr(doctor(log))


def test_a_host_name_in_a_command_is_said_to_be_one():
    assert "worker-a is the host name" in fix_for([syslog(REJECTED)])
    assert "is the host name" not in fix_for([syslog(mismatch(), "cp-1")])


def test_many_nodes_with_one_cause_are_summed_up():
    log = [syslog(mismatch(f"w{number:02}"), "cp-1") for number in range(40)] * 2
    log += [syslog(CERTIFICATE + "400 Bad Request", host) for host in "abc"]
    many, *few = summed(log)
    assert many["message"].startswith("40 nodes, for one cause: w00, w01, ")
    assert "w09 and 30 more" in many["message"] and "Seen 80 times" in many["message"]
    names = " ".join(f"w{number:02}" for number in range(40))
    assert many["fix"].endswith(f": nodepw-agent cluster repair {names} --yes")
    assert [finding["message"][:2] for finding in few] == ["a:", "b:", "c:"]


def test_servers_are_not_summed_up_with_workers():
    log = [syslog(mismatch(f"w{number}"), "cp-1") for number in range(5)] + [case("node solo")]
    workers, server = summed(log)
    assert workers["message"].startswith("5 nodes") and server["message"].startswith("solo: ")


def test_a_summary_of_renamed_nodes_has_both_names_of_each():
    log = [syslog(f'node "old{n}" is not allowed to modify node "new{n}"') for n in range(5)]
    [finding] = summed(log)
    assert "old0 (now new0), old1 (now new1)" in finding["message"]
    assert finding["fix"].startswith("For each node, OLD is its name in the list")


def test_a_read_only_directory_is_mended_on_the_node():
    fix = fix_for([logrus(WAITING + "mkdir /etc/rancher: read-only file system", level="info")])
    assert fix.startswith("Make /etc/rancher writable") and "check" not in fix
