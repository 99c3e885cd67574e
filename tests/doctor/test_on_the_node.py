"""What doctor makes of the node's next start, and of the server's last verdict on it."""

import re
from datetime import datetime, timedelta

import pytest

from tests.doctor.samples import FAILED, REJECTED, event, logrus, mismatch, saved, syslog
from tests.support.node import AGENT_CONFIG, PASSWORD, SEED, Node
from tests.support.parts import sh

DEFERRED = FAILED + "unable to verify password for node node-1: hash does not match"


def doctor(node, *lines):
    return node.run("doctor", "-", "--json", stdin="\n".join(lines))


def severities(result):
    return {each["node"]: each["severity"] for each in result.json["causes"]}


@pytest.fixture
def refused(joined, supervisor):
    supervisor.secrets["node-1"] = joined.password
    joined.write(PASSWORD, "overwritten")
    joined.ensure()
    return joined


def test_a_server_that_has_healed_itself_is_no_longer_an_error(refused):
    log = [logrus(DEFERRED), event(DEFERRED, "3h")]
    assert severities(doctor(refused, *log)) == {"node-1": "error"}
    refused.ok("check", "--heal")

    healed = doctor(refused, *log, syslog(mismatch("node-2"), "node-1"))
    assert severities(healed) == {"node-1": "info", "node-2": "error"}
    [over] = [each for each in healed.json["findings"] if "accepted it at" in each["message"]]
    assert (over["code"], over["fix"]) == ("password-mismatch", "")

    since = logrus(DEFERRED).replace("2024", str(datetime.now().year + 1))
    assert severities(doctor(refused, since)) == {"node-1": "error"}
    refused.write(PASSWORD, "changed-again")
    assert severities(doctor(refused, *log)) == {"node-1": "error"}


def test_the_healing_units_own_lines_show_a_heal_in_a_saved_journal(refused, tmp_path):
    said = refused.run("check").stderr + refused.ok("check", "--heal").stderr
    ours = [f"Jul  8 22:25:00 node-1 nodepw-agent[99]: {line}" for line in said.splitlines()]
    log, elsewhere = [syslog(DEFERRED, "node-1")], Node(tmp_path / "elsewhere")
    assert severities(doctor(elsewhere, *log, *ours[:-1])) == {"node-1": "error"}
    assert severities(doctor(elsewhere, *log, *ours)) == {"node-1": "info"}


def test_only_this_nodes_commands_get_its_root(joined):
    result = doctor(joined, syslog(mismatch("node-1"), "cp-1"), syslog(REJECTED, "node-2"))
    assert f"check --heal --root {joined.root}\n" in result.finding("password-mismatch")["fix"]
    assert "--root" not in result.finding("rejected-cause-unknown")["fix"]


def test_the_refusal_that_check_saw_explains_the_agents_line(refused):
    assert refused.run("check").status == 1
    result = doctor(refused, syslog(REJECTED, "node-1"))
    assert result.codes.count("password-mismatch") == 1
    assert "rejected-cause-unknown" not in result.codes
    [cause] = result.json["causes"]
    assert cause["evidence"][0].startswith("The server refused this node")
    assert cause["evidence"][1].endswith("Node password rejected")


@pytest.mark.parametrize(
    "form", ["%b %d %H:%M:%S", "E%m%d %H:%M:%S.000000", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]
)
def test_stamps_without_a_year_or_a_zone_are_compared_with_the_verdict(joined, supervisor, form):
    joined.ok("check")
    for hours, severity in ((-1, "info"), (1, "error")):
        stamp = (datetime.now().astimezone() + timedelta(hours=hours)).strftime(form)
        assert severities(doctor(joined, f"{stamp} {DEFERRED}")) == {"node-1": severity}


def test_a_line_of_unknown_age_is_not_taken_to_be_old(joined, supervisor):
    joined.ok("check")
    assert severities(doctor(joined, event(DEFERRED, "2h"))) == {"node-1": "info"}
    assert severities(doctor(joined, DEFERRED)) == {"node-1": "error"}


def test_it_prints_the_next_start_as_status_does(joined):
    joined.unit("rke2-agent", "/usr/bin/rke2 agent")
    joined.ok("install")
    joined.remove(PASSWORD)
    next_start = joined.run("doctor", "--json").json["next_start"]
    assert (next_start["action"], next_start["node_name"]) == ("restored", "node-1")
    assert next_start == joined.status().json["next_start"]
    assert "\nThe next start restores" in joined.run("doctor").stdout


@pytest.mark.parametrize("obstacle", ["missing seed", "unreadable password"])
def test_an_agent_that_could_not_start_gives_the_hooks_own_finding(node, obstacle):
    node.unit("rke2-agent", "/usr/bin/rke2 agent")
    node.ok("install")
    node.remove(PASSWORD, "/var/lib")
    if obstacle == "missing seed":
        node.configure(seed={"type": "file", "path": SEED}, timeout=0)
    else:
        node.path(PASSWORD).mkdir(parents=True)
    hook = node.run("ensure", "--json")
    reason = hook.json["findings"][-1]
    assert hook.json["action"] == "failed"

    result = node.run("doctor", "--json")
    assert result.status == 1 and result.json["next_start"]["action"] == "failed"
    found = result.finding(reason["code"])
    assert found["severity"] == "error"
    assert found["message"] == f"The agent could not start. {reason['message']}"
    text = node.run("doctor").stdout
    assert "\nThe agent could not start.\n" in text and "mends this" not in text


def test_the_certificate_to_delete_is_the_one_that_this_agent_uses(node):
    node.set_hostname("vm-6")
    node.unit("rke2-agent", "/usr/bin/rke2 agent")
    node.write(AGENT_CONFIG, "data-dir: /my data\n")
    certificate = node.write("/my data/agent/client-kubelet.crt", "")
    result = doctor(node, *saved("bootstrap-token-node-deleted.log"))
    [delete] = re.findall(r": (rm .*)", result.finding("node-deleted")["fix"])
    assert str(node.root) in delete
    sh("sh", "-c", delete)
    assert not certificate.exists()


def test_our_own_lines_count_only_under_our_own_name(tmp_path):
    quoted = f"Jul  8 22:25:00 node-1 sh[99]: error: {mismatch('node-1')} [password-mismatch]"
    healed = "Jul  8 22:25:09 host-7 sh[99]: info: The server accepted it. [healed]"
    log = [quoted.replace(" node-1 sh", " host-7 sh"), healed]
    assert severities(doctor(Node(tmp_path), *log)) == {"node-1": "error"}
    ours = [line.replace("sh[99]", "nodepw-agent[99]") for line in log]
    assert severities(doctor(Node(tmp_path), *ours)) == {"node-1": "info"}
