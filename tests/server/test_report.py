"""`report`, against a real kube-apiserver with Node authorization and NodeRestriction."""

import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodepw_agent.agent.settings import read_agent
from nodepw_agent.findings import Problem
from nodepw_agent.host.root import Root
from nodepw_agent.node.observe import VERDICT_FILE
from nodepw_agent.server.report import OwnNode
from nodepw_agent.server.report_format import (
    ANNOTATION,
    CONDITIONS,
    LOST_ON_REBOOT,
    LOST_ON_REIMAGE,
    REJECTED,
    NodeReport,
    annotation_text,
    parse_report,
    report_on,
)
from nodepw_agent.wording import time_text
from tests.server.commands import run_json
from tests.support.kubernetes import NODES, running_kubernetes
from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    EFI_DIRECTORY,
    MACHINE_B,
    PASSWORD,
    SEED,
    SEED_TEXT,
)
from tests.support.parts import free_port
from tests.support.supervisor import TOKEN_SECRET

pytestmark = pytest.mark.xdist_group("report")
AGENT = "/var/lib/rancher/rke2/agent"
KUBECONFIG = f"{AGENT}/kubelet.kubeconfig"
# As the agent writes it.
_KUBECONFIG_TEXT = f"""\
apiVersion: v1
clusters:
- cluster:
    server: URL
    certificate-authority: {AGENT}/server-ca.crt
  name: local
contexts:
- context:
    cluster: local
    namespace: default
    user: user
  name: Default
current-context: Default
kind: Config
preferences: {{}}
users:
- name: user
  user:
    client-certificate: {AGENT}/client-kubelet.crt
    client-key: {AGENT}/client-kubelet.key
"""


def give_login(node, cluster, name="node-1", url=None):
    identity = cluster.node_identity(name)
    node.write(CERTIFICATE, identity.pem)
    node.write(f"{AGENT}/client-kubelet.key", identity.key_pem)
    node.write(f"{AGENT}/server-ca.crt", cluster.certificate.read_bytes())
    node.write(KUBECONFIG, _KUBECONFIG_TEXT.replace("URL", url or cluster.url))


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    with running_kubernetes(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


@pytest.fixture
def cluster(api_server, joined, supervisor):
    api_server.clear()
    api_server.add_node("node-1", ready=True, args=["agent"])
    give_login(joined, api_server)
    joined.unit("rke2-agent", "/usr/local/bin/rke2 agent")
    assert run_json(joined, "install", "--program", "/usr/bin/nodepw-agent").status == 0
    return api_server


def report(node, *options, status=0):
    result = run_json(node, "report", *options)
    assert result.status == status, result
    return result


def read(cluster, name="node-1"):
    return cluster.call("GET", f"{NODES}/{name}")


def conditions(cluster):
    return {each["type"]: each for each in read(cluster)["status"]["conditions"]}


def states(cluster):
    return {kind: each["status"] for kind, each in conditions(cluster).items()}


def ago(**span):
    return time_text(datetime.now(timezone.utc) - timedelta(**span))


def age_report(cluster, **span):
    node = read(cluster)
    annotations = node["metadata"]["annotations"]
    fields = json.loads(annotations[ANNOTATION]) | {"reported": ago(**span)}
    annotations[ANNOTATION] = json.dumps(fields, separators=(",", ":"))
    for condition in node["status"]["conditions"]:
        condition["lastTransitionTime"] = "2020-01-01T00:00:00Z"
    cluster.call("PUT", f"{NODES}/node-1/status", node)


def age_verdict(node, **span):
    node.write(
        VERDICT_FILE, json.dumps(json.loads(node.read(VERDICT_FILE)) | {"time": ago(**span)})
    )


def test_a_report_sets_three_conditions_and_one_annotation(joined, cluster):
    before, secrets = joined.disk(), (joined.password, TOKEN_SECRET, "$1:")
    assert report(joined).json == {
        "node_name": "node-1",
        "written": True,
        "hooked": True,
        "accepted": True,
        "survives": {"reboot": True, "reimage": False},
        "findings": [],
    }
    expected = {REJECTED: "False", LOST_ON_REBOOT: "False", LOST_ON_REIMAGE: "Unknown"}
    assert states(cluster) == {"Ready": "True", **expected}
    node = read(cluster)
    assert set(node["metadata"]["annotations"]) == {ANNOTATION, "rke2.io/node-args"}
    sent = report_on(node)
    assert sent[1:5] == (True, True, True, False) and "reimage-unprotected" in sent.findings
    assert not sent.is_silent(datetime.now(timezone.utc))
    assert not any(secret in json.dumps(node) for secret in secrets)
    assert joined.disk() == before


@pytest.mark.parametrize(
    ("settings", "has_uefi", "condition"),
    [
        ({}, False, ("Unknown", "NotRequested")),
        ({}, True, ("Unknown", "NotRequested")),
        ({"keep_in_firmware": True}, False, ("True", "LostOnReimage")),
        ({"seed": {"type": "file", "path": SEED}}, False, ("True", "LostOnReimage")),
        ({"keep_in_firmware": True}, True, ("False", "SurvivesReimage")),
    ],
)
def test_a_reimage_is_a_problem_only_where_protection_was_asked_for(
    joined, cluster, settings, has_uefi, condition
):
    joined.configure(**settings)
    if "seed" in settings:
        joined.write(SEED, SEED_TEXT)  # It came after the password, so it protects nothing yet.
    if has_uefi:
        joined.write(f"{EFI_DIRECTORY}/Boot0000-8be4df61-93ca-11d2-aa0d-00e098032b8c", "x")
    joined.ensure()
    report(joined)
    raised = conditions(cluster)[LOST_ON_REIMAGE]
    assert (raised["status"], raised["reason"]) == condition
    sent = report_on(read(cluster))
    assert sent.survives_reimage is (condition[0] == "False")
    assert (sent.reimage_requested, sent.has_firmware) == (bool(settings), has_uefi)


def test_with_nothing_new_it_writes_and_asks_nothing_until_that_is_due(joined, cluster, supervisor):
    report(joined)
    age_report(cluster, minutes=50)
    age_verdict(joined, hours=3.9)
    versions, requests = cluster.versions(), len(supervisor.requests)
    assert "nothing new to write" in joined.ok("report").stdout
    assert (cluster.versions(), len(supervisor.requests)) == (versions, requests)

    age_verdict(joined, hours=8.1)
    assert not report(joined).json["written"]
    assert (cluster.versions(), len(supervisor.probes)) == (versions, 2)

    age_report(cluster, minutes=60)
    assert report(joined).json["written"] and len(supervisor.probes) == 2
    renewed = conditions(cluster)[REJECTED]
    assert renewed["lastHeartbeatTime"] == time_text(report_on(read(cluster)).reported)
    assert renewed["lastTransitionTime"] == "2020-01-01T00:00:00Z"


def test_a_refusal_shows_and_then_its_repair(joined, cluster, supervisor):
    report(joined)
    age_report(cluster, minutes=1)
    supervisor.secrets["node-1"] = "replaced-behind-its-back"
    assert report(joined, "--check").codes == ["password-mismatch"]
    rejected = conditions(cluster)[REJECTED]
    assert rejected["status"] == "True" and rejected["lastTransitionTime"] > "2021"
    assert report_on(read(cluster)).refusal == "password-mismatch"
    assert not report(joined).json["written"]
    supervisor.secrets["node-1"] = joined.password
    report(joined)
    assert states(cluster)[REJECTED] == "False"


def test_a_node_that_its_next_start_would_rename_is_lost_on_reboot(joined, cluster):
    host_name = "/proc/sys/kernel/hostname"
    joined.write(host_name, "node-1.example.com")
    assert report(joined).json["survives"]["reboot"]
    joined.write(host_name, "ip-10-0-0-7")
    assert not report(joined).json["survives"]["reboot"]
    assert states(cluster)[LOST_ON_REBOOT] == "True"
    joined.write(f"{AGENT_CONFIG}.d/name.yaml", "node-name: node-1")
    assert report(joined).json["survives"]["reboot"]


def test_a_changed_password_is_asked_about_and_never_healed(joined, cluster):
    report(joined)
    joined.write(PASSWORD, "overwritten")
    assert report(joined).json["accepted"] is False
    assert joined.password == "overwritten"


def test_an_old_acceptance_is_not_claimed_for_ever(joined, cluster, supervisor):
    report(joined)
    supervisor.starting = True
    age_verdict(joined, hours=9)
    assert report(joined).json["accepted"] is True
    age_verdict(joined, hours=25)
    assert report(joined).codes == ["server-not-ready"]
    assert states(cluster)[REJECTED] == "Unknown"


def test_a_node_object_that_was_made_again_or_edited_gets_the_report_again(joined, cluster):
    report(joined)
    node = read(cluster)
    node["status"]["conditions"] = [conditions(cluster)["Ready"]]
    cluster.call("PUT", f"{NODES}/node-1/status", node)
    assert report(joined).json["written"] and set(CONDITIONS) < set(states(cluster))
    cluster.clear()
    assert report(joined, status=75).codes == ["node-deleted"]
    cluster.add_node("node-1")
    assert report(joined).json["written"]


def test_a_hook_in_ram_is_lost_by_a_reboot(joined, cluster, namespace):
    password = joined.password
    for place in ("/etc/systemd", "/etc/rancher/node"):
        namespace.tmpfs(joined.path(place))
    namespace.adopt(joined).write(PASSWORD, password)
    joined.unit("rke2-agent", "/usr/local/bin/rke2 agent")
    joined.run("install", "--program", "/usr/bin/nodepw-agent")
    assert "wiring-not-durable" in joined.status().codes
    sent = report(joined).json
    assert (sent["hooked"], sent["survives"]["reboot"]) == (True, False)
    assert states(cluster)[LOST_ON_REBOOT] == "True"


def _in_firmware(node, _):
    node.path(EFI_DIRECTORY).mkdir(parents=True)
    node.ok("install", "--keep-in-firmware", "--program", "/usr/bin/nodepw-agent")


def _hook_in_ram(node, namespace):
    password, settings = node.password, node.read(AGENT_CONFIG)
    namespace.tmpfs(node.path("/etc"))
    namespace.adopt(node).write(PASSWORD, password)
    node.write(AGENT_CONFIG, settings)


SCENES = {
    "on a disk": (lambda *_: None, True, False),
    "in firmware": (_in_firmware, True, True),
    "about to be renamed": (lambda n, s: (_in_firmware(n, s), n.set_hostname("ash")), False, False),
    "holding its name": (lambda node, _: node.set_hostname("localhost"), True, False),
    "with the hook in RAM": (_hook_in_ram, False, False),
    "with a store that is away": (
        lambda node, _: node.configure(stores=[{"path": "/mnt/s", "mount": "/mnt"}]),
        True,
        False,
    ),
    "on KubeVirt": (
        lambda n, s: (n.write("/sys/class/dmi/id/sys_vendor", "KubeVirt"), _in_firmware(n, s)),
        True,
        False,
    ),
}


@pytest.mark.parametrize("scene", SCENES)
def test_status_install_the_report_and_the_metrics_agree(joined, cluster, namespace, scene):
    arrange, reboot, reimage = SCENES[scene]
    arrange(joined, namespace)
    expected = {"reboot": reboot, "reimage": reimage}
    install = ("install", "--program", "/usr/bin/nodepw-agent")
    assert joined.ok(*install, "--json").json["survives"] == expected
    assert ("would survive a reboot" in joined.ok(*install).stdout) is reboot
    assert joined.status().json["survives"] == report(joined).json["survives"] == expected
    assert states(cluster)[LOST_ON_REBOOT] == str(not reboot)
    metrics = joined.run("status", "--prometheus").stdout
    for event, survives in expected.items():
        assert f'nodepw_agent_survives{{event="{event}"}} {survives:d}\n' in metrics


def test_a_node_that_takes_anothers_name_still_reports_only_for_itself(joined, cluster, supervisor):
    other = cluster.add_node("node-2")
    joined.write("/etc/rancher/rke2/config.yaml.d/name.yaml", "node-name: node-2")
    joined.run("ensure")
    result = report(joined)
    assert (result.json["node_name"], result.codes) == ("node-1", ["name-unknown"])
    assert read(cluster, "node-2") == other and supervisor.requests == []


def test_the_api_server_refuses_a_report_for_another_node(joined, cluster):
    other, root = cluster.add_node("node-2"), Root(str(joined.root))
    own = OwnNode(root, read_agent(root, "rke2-agent.service"))
    own._url = own._url.replace("node-1", "node-2")
    with pytest.raises(Problem, match=r"refused the report \(HTTP 403: .*node-1") as refused:
        own.write("{}", [{"type": REJECTED, "status": "True"}])
    assert refused.value.finding.code == "report-refused"
    assert read(cluster, "node-2") == other


def test_a_clone_does_not_report_with_the_originals_certificate(joined, cluster):
    joined.set_machine(MACHINE_B)
    joined.set_hostname("clone")
    assert report(joined, status=1).codes == ["foreign-identity"]
    assert report_on(read(cluster)) is None


@pytest.mark.parametrize(
    ("fault", "status", "code", "cause"),
    [
        ("agent stopped", 75, "server-unreachable", "Connection refused"),
        ("not joined", 75, "no-kubeconfig", "has not joined"),
        ("empty kubeconfig", 1, "no-kubeconfig", "no current context"),
        ("damaged key", 1, "no-kubeconfig", "is damaged"),
        ("not a node", 1, "no-kubeconfig", "not a node's"),
        ("another CA", 75, "server-unreachable", "certificate"),
    ],
)
def test_a_failing_report_harms_nothing(joined, cluster, supervisor, fault, status, code, cause):
    {
        "agent stopped": lambda: give_login(
            joined, cluster, url=f"https://127.0.0.1:{free_port()}"
        ),
        "not joined": lambda: joined.remove(KUBECONFIG),
        "empty kubeconfig": lambda: joined.write(KUBECONFIG, ""),
        "damaged key": lambda: joined.write(f"{AGENT}/client-kubelet.key", b"\0" * 99),
        "not a node": lambda: joined.write(CERTIFICATE, cluster.user_identity("someone").pem),
        "another CA": lambda: joined.write(f"{AGENT}/server-ca.crt", supervisor.ca.pem),
    }[fault]()
    before = joined.disk(), cluster.versions()
    assert cause in report(joined, status=status).finding(code)["message"]
    assert (joined.disk(), cluster.versions()) == before and supervisor.requests == []


def test_a_node_whose_status_cannot_be_read_reports_that(joined, cluster):
    joined.remove(PASSWORD)
    joined.path(PASSWORD).mkdir()
    report(joined)
    sent = report_on(read(cluster))
    assert "live-unreadable" in sent.findings and not sent.survives_reboot


def test_a_plain_kubelet_reports_with_its_own_kubeconfig(joined, cluster, supervisor):
    joined.unit("kubelet", "/usr/bin/kubelet --kubeconfig=/etc/kubernetes/kubelet.conf")
    joined.write(
        "/etc/kubernetes/kubelet.conf", Path(cluster.node_kubeconfig("node-1")).read_text()
    )
    assert report(joined, "--unit", "kubelet").json["written"]
    assert states(cluster)[REJECTED] != "True" and supervisor.requests == []
    assert report_on(read(cluster)).has_password is False


def test_withdrawing_leaves_the_node_as_it_was(joined, cluster):
    before = read(cluster)
    report(joined)
    assert [report(joined, "--withdraw").json["written"] for _ in range(2)] == [True, False]
    after = read(cluster)
    assert after["status"] == before["status"]
    assert after["metadata"]["annotations"] == before["metadata"]["annotations"]


_MOMENT = datetime(2026, 1, 2, 3, 4, 5, tzinfo=timezone.utc)
_SOUND = NodeReport(_MOMENT, True, False, True, None, _MOMENT, "corrupt-hash", ("renamed",), "1.0")
_ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("ok\n\x1b[2J"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("reboot"), inner),
    max_leaves=4,
)


def test_a_report_reads_back_and_anything_else_is_no_report():
    text = annotation_text(_SOUND)
    assert parse_report(text) == _SOUND
    wrong_times = (text.replace("2026-01", each) for each in ("2026-13", "0001-01"))
    for other in (
        None,
        7,
        "",
        "[]",
        "{}",
        "[" * 9999,
        "9" * 9999,
        text + " " * 99999,
        *wrong_times,
    ):
        assert parse_report(other) is None
    hours = [_SOUND.is_silent(_MOMENT + timedelta(hours=each)) for each in (-4, 0, 2, 4)]
    assert hours == [True, False, False, True]


@given(st.sampled_from(list(json.loads(annotation_text(_SOUND)))), _ANY_JSON)
def test_no_field_of_a_report_carries_anything_but_plain_values(key, value):
    parsed = parse_report(json.dumps(json.loads(annotation_text(_SOUND)) | {key: value}))
    if parsed is None:
        assert key in ("format", "reported")
        return
    assert all(flag is None or isinstance(flag, bool) for flag in parsed[1:5])
    words = "".join([parsed.refusal, parsed.version, *parsed.findings]).lower()
    assert set(words) <= set("abcdefghijklmnopqrstuvwxyz0123456789.+-")
