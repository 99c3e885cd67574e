"""The server's verdict is remembered until a later one, or another password, ends it."""

import json
from datetime import datetime, timezone

import pytest

from nodepw_agent.host.root import Root
from nodepw_agent.node.node import Node
from nodepw_agent.node.observe import VERDICT_FILE
from nodepw_agent.node.verdict import last_verdict, refusal_findings
from tests.server.commands import check, run_json
from tests.server.test_heal import MISMATCH, overwrite
from tests.support.node import AGENT_CONFIG, MACHINE_B, PASSWORD, STORES

ON_DISK = "/var/lib/nodepw-agent/verdict.json"


def remembered(node):
    return last_verdict(Node.read(Root(str(node.root)), None))


@pytest.fixture
def refused(joined, supervisor):
    supervisor.secrets["node-1"] = "another"
    check(joined, "rejected")
    return joined


def test_a_refusal_is_kept_with_its_time_until_a_check_is_accepted(joined, supervisor):
    assert remembered(joined) is None
    supervisor.secrets["node-1"] = "another"
    before = datetime.now(timezone.utc).replace(microsecond=0)
    check(joined, "rejected")
    verdict, (finding,) = remembered(joined), refusal_findings(remembered(joined))
    assert before <= verdict.time <= datetime.now(timezone.utc)
    assert (finding.code, finding.severity) == ("password-mismatch", "error")
    assert f"refused node-1 at {verdict.time_text}" in finding.message

    supervisor.script = [(503, "runtime core not ready")]
    check(joined, "unknown")
    assert remembered(joined) == verdict

    supervisor.secrets.clear()
    check(joined, "accepted")
    assert remembered(joined).accepted and refusal_findings(remembered(joined)) == []
    joined.remove("/run")
    assert remembered(joined) is None


def test_status_its_metrics_and_install_show_a_refusal(refused):
    for command in (("status",), ("install", "--program", "/usr/bin/nodepw-agent")):
        finding = run_json(refused, *command).finding("password-mismatch")
        assert remembered(refused).time_text in finding["message"]
    assert 'code="password-mismatch"' in refused.run("status", "--prometheus").stdout


def test_a_refusal_outlasts_a_reboot_that_wipes_the_live_password(refused):
    refused.remove("/run", "/etc/rancher/node")
    assert not remembered(refused).accepted
    assert refused.ensure().json["action"] == "restored"
    assert not remembered(refused).accepted


def test_a_refusal_outlasts_changes_that_leave_the_password(refused):
    refused.ok("rotate")
    assert not remembered(refused).accepted


def test_where_var_is_in_ram_a_refusal_is_kept_with_the_store(node, supervisor, namespace):
    node.configure(stores=[{"type": "dir", "path": "/state"}])
    namespace.tmpfs(node.path("/var"))
    namespace.adopt(node).ensure()
    supervisor.secrets["node-1"] = "another"
    check(node, "rejected")
    assert [path for path in node.disk() if "verdict" in path] == ["/state/verdict.json"]


@pytest.mark.parametrize("change", ["password", "forget", "name", "machine"])
def test_what_ends_a_refusal(refused, change):
    if change == "password":
        refused.write(PASSWORD, "the-joined-passworX\n")
    elif change == "forget":
        refused.ok("forget", "--yes")
    elif change == "name":
        refused.write(f"{AGENT_CONFIG}.d/name.yaml", "node-name: other")
    else:
        refused.set_machine(MACHINE_B)
    assert remembered(refused) is None
    refused.ensure()
    assert remembered(refused) is None


def test_a_verdict_on_a_password_that_has_just_been_replaced_is_not_kept(joined, supervisor):
    def while_an_operator_writes(*_):
        joined.write(PASSWORD, "the-operators")
        return MISMATCH

    supervisor._judge = while_an_operator_writes
    check(joined, "rejected")
    assert remembered(joined) is None


def test_healing_records_how_it_ended(joined, supervisor):
    overwrite(joined, supervisor)
    for script, word in [
        ([MISMATCH, (503, "runtime core not ready")], "unknown"),
        ([MISMATCH, (200, b""), MISMATCH], "rejected"),
    ]:
        joined.remove(VERDICT_FILE, ON_DISK)
        supervisor.script = script
        check(joined, word, "--heal")
        assert not remembered(joined).accepted
    check(joined, "accepted", "--heal")
    assert remembered(joined).accepted


def test_the_healing_unit_ends_a_refusal_that_was_repaired(refused, supervisor):
    supervisor.secrets.clear()
    refused.remove("/run")
    refused.ok("check", "--heal", "--unattended")
    assert remembered(refused).accepted


def test_the_file_is_the_same_whatever_the_password_and_whatever_the_server_said(node, supervisor):
    kept = []
    for password in ("abc", "a-much-longer-password"):
        node.remove(*STORES)
        node.write(PASSWORD, password)
        node.ensure()
        supervisor.script = [(403, f"{MISMATCH[1]} {password} {supervisor.token}")]
        check(node, "rejected")
        fields = json.loads(node.read(ON_DISK))
        kept.append({**fields, "time": None, "password_files": list(fields["password_files"])})
        assert node.path(ON_DISK).stat().st_mode & 0o777 == 0o600
    assert kept[0] == kept[1]


def test_a_damaged_file_is_no_verdict(refused):
    sound = json.loads(refused.read(VERDICT_FILE))
    refused.remove(ON_DISK)
    wrong = [json.dumps({**sound, key: [1]}) for key in sound if key != "node_name"]
    for damaged in ("", "\0" * 99, "[" * 9999, "[]", json.dumps(sound)[:-9], *wrong):
        refused.write(VERDICT_FILE, damaged)
        assert remembered(refused) is None, damaged


def test_a_verdict_that_cannot_be_kept_is_still_given(joined, supervisor):
    joined.write(VERDICT_FILE.rpartition("/")[0], "a file in the directory's place")
    assert "cannot be saved" in check(joined, "accepted").finding("io-error")["message"]
