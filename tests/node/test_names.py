import shlex
import threading

import pytest

from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    ID,
    MACHINE_B,
    NAME_FILE,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_TEXT,
    run,
)
from tests.support.pki import kubelet_certificate

KUBELET = ("--unit", "kubelet.service")
KUBELET_CERTIFICATE = "/var/lib/kubelet/pki/kubelet-client-current.pem"


def register(node, name):
    node.set_hostname(name)
    node.write(PASSWORD, "password")
    node.ensure()
    node.write(CERTIFICATE, kubelet_certificate(name).pem)


def whose_node(name):
    return f"whose Node {name} is, and whether it can go: nodepw-agent cluster audit"


def boot(node, hostname, *arguments):
    node.remove("/run")
    node.set_hostname(hostname)
    return node.ensure(*arguments)


@pytest.mark.parametrize(
    ("registered", "hostname"),
    [
        ("ip-192-0-2-9.eu-west-2.compute.internal", "ip-192-0-2-9.corp.example"),
        ("alder", "localhost.localdomain"),
        ("alder", "(none)"),
        ("alder", ""),
    ],
)
def test_a_drifted_name_is_held(node, registered, hostname):
    register(node, registered)
    result = boot(node, hostname)
    assert (result.json["node_name"], result.codes) == (registered, ["name-held"])
    assert result.finding("name-held")["severity"] == "info"
    assert node.read(NAME_FILE) == f"RKE2_NODE_NAME={registered}"


def test_a_name_is_held_over_several_boots_and_back(node):
    register(node, "app-1")
    node.remove(CERTIFICATE)
    for hostname in ("app-1.c.demo.internal", "app-1.c.demo.internal", "app-1", "app-1.lan"):
        boot(node, hostname)
        assert node.read(NAME_FILE) == "RKE2_NODE_NAME=app-1"


def test_a_kubelet_with_only_its_certificate_is_held(node):
    name = "ip-192-0-2-9.eu-west-2.compute.internal"
    issued = kubelet_certificate(name)
    node.write("/var/lib/kubelet/pki/kubelet-client-2026.pem", issued.key_pem + issued.pem)
    node.path(KUBELET_CERTIFICATE).symlink_to("/var/lib/kubelet/pki/kubelet-client-2026.pem")
    node.unit("kubelet", "/usr/bin/kubelet --hostname-override=${KUBELET_NODE_NAME}")
    node.ok("install", *KUBELET)
    assert boot(node, "ip-192-0-2-9.corp.example", *KUBELET).codes == ["name-held"]
    assert node.read(NAME_FILE.replace("rke2-agent", "kubelet")) == f"KUBELET_NODE_NAME={name}"
    assert not node.path("/etc/rancher").exists()
    status = node.status(*KUBELET)
    assert (status.status, status.json["node_name"], status.json["distro"]) == (0, name, "kubelet")
    assert "ExecStartPre=-" in node.read(
        "/etc/systemd/system/kubelet.service.d/90-nodepw-agent.conf"
    )


def test_a_kubelet_that_would_not_read_the_name_is_told_so(node):
    node.write(KUBELET_CERTIFICATE, kubelet_certificate("app-1").pem)
    node.unit("kubelet", "/usr/bin/kubelet --v=2")
    result = boot(node, "app-1.lan", *KUBELET)
    assert result.json["node_name"] == "app-1.lan"
    assert "--hostname-override=${KUBELET_NODE_NAME}" in result.finding("renamed")["message"]


def test_a_new_node_waits_for_a_real_host_name(node):
    node.set_hostname("localhost")
    threading.Timer(2, node.set_hostname, ["alder"]).start()
    assert node.ensure().json["node_name"] == "alder"
    assert node.record()["name"] == "alder"


def test_it_goes_on_without_one_but_never_writes_the_placeholder(node):
    node.configure(timeout=1)
    result = boot(node, "localhost")
    assert (result.json["action"], result.codes) == ("generated", ["name-placeholder"])
    assert (node.read(NAME_FILE), node.record()["name"]) == (None, "")
    assert boot(node, "alder").codes == []


def test_a_fleet_key_is_never_used_with_a_placeholder(node):
    node.configure(timeout=1, seed={"scope": "fleet"})
    node.write(SEED, SEED_TEXT)
    node.set_hostname("localhost")
    assert "name" in node.ensure(status=75).finding("seed-unavailable")["message"]
    assert node.password is None


def test_case_is_no_drift(node):
    register(node, "lab-node")
    result = boot(node, "LAB-Node")
    assert (result.json["node_name"], result.codes) == ("lab-node", [])


@pytest.mark.parametrize("has_record", [True, False])
def test_an_id_suffix_is_added_once(node, has_record):
    unit = "/usr/local/bin/k3s \\\n    agent \\\n\t'--with-node-id' \\\n"
    node.unit("k3s-agent", unit)
    node.set_hostname("pi-a")
    node.write(PASSWORD, "password")
    node.write(
        "/var/lib/rancher/k3s/agent/client-kubelet.crt", kubelet_certificate("pi-a-0a1b2c3d").pem
    )
    if has_record:
        node.write(ID, "0a1b2c3d\n")
        node.ensure()
        node.remove("/etc/rancher")
    assert boot(node, "pi-a.lan").json["node_name"] == "pi-a-0a1b2c3d"
    assert (node.read(NAME_FILE.replace("rke2", "k3s")), node.read(ID)) == (
        "K3S_NODE_NAME=pi-a",
        "0a1b2c3d",
    )


@pytest.mark.parametrize(("old", "new"), [("m-alpha", "rancher-1111"), ("10.0.0.1", "10.0.0.2")])
def test_a_real_rename_is_accepted_and_reported(node, old, new):
    register(node, old)
    result = boot(node, new)
    assert result.json["node_name"] == new
    assert result.finding("renamed")["fix"].endswith(whose_node(old))
    assert boot(node, new).codes == []


def test_always_holds_even_a_rename_that_install_has_seen(node):
    register(node, "m-alpha")
    node.set_hostname("rancher-1111")
    assert "renamed" in node.ok("install", "--json").codes
    node.configure(name="always")
    assert boot(node, "rancher-1111").json["node_name"] == "m-alpha"


def test_never_only_reports(node):
    register(node, "app-1")
    node.configure(name="never")
    node.set_hostname("app-1.lan")
    result = node.ensure()
    assert (result.json["node_name"], result.codes) == ("app-1.lan", ["renamed"])
    assert node.read(NAME_FILE) is None


def test_installing_after_the_drift_holds_the_certificates_name(node):
    node.write(PASSWORD, "password")
    node.write(CERTIFICATE, kubelet_certificate("db-2").pem)
    node.set_hostname("db-2.corp.example")
    before = node.status()
    assert (before.json["node_name"], before.status) == ("db-2.corp.example", 1)
    assert before.json["name"] == {
        "present": "db-2.corp.example",
        "present_from": "hostname",
        "registered": "db-2",
        "registered_from": "certificate",
    }
    node.ok("install")
    assert node.status().json["node_name"] == node.ensure().json["node_name"] == "db-2"
    assert "db-2, from the kubelet's certificate" in node.ok("status").stdout


def test_forget_name_accepts_the_present_host_name(node):
    register(node, "app-1")
    boot(node, "app-1.lan")
    assert whose_node("app-1") in node.ok("forget", "--name").stderr
    result = boot(node, "app-1.lan")
    assert (result.json["node_name"], result.codes, node.password) == ("app-1.lan", [], "password")
    node.set_hostname("localhost")
    assert node.run("forget", "--name", "--json").codes == ["name-invalid"]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (AGENT_CONFIG, "node-name: Theirs"),
        ("/etc/default/rke2-agent", "RKE2_NODE_NAME=theirs"),
        (
            "/etc/systemd/system/rke2-agent.service",
            "[Service]\nExecStart=rke2 agent --node-name theirs",
        ),
    ],
)
def test_the_operators_name_wins_at_once(node, path, text):
    register(node, "app-1")
    node.configure(name="always")
    node.write(path, text)
    result = node.ensure()
    assert (result.json["node_name"], result.codes, node.read(NAME_FILE)) == ("theirs", [], None)


@pytest.mark.parametrize(("before", "after"), [("", "true"), ("true", "false")])
def test_the_certificate_is_parsed_only_once_something_has_changed(node, before, after):
    def start():
        result = node.ensure(env={"PYTHONPROFILEIMPORTTIME": "1"})
        return result.codes, "cryptography" in result.stderr

    node.write(AGENT_CONFIG, before and f"with-node-id: {before}")
    node.has_joined_as(node.ensure().json["node_name"])
    assert (start(), start()) == (([], True), ([], False))
    node.remove("/etc/rancher/node")
    assert start() == ([], False)
    node.write(AGENT_CONFIG, f"with-node-id: {after}")
    assert start() == (["renamed"], True)


def test_our_own_variable_is_not_taken_for_the_operators(node):
    register(node, "app-1")
    node.set_hostname("other")
    assert node.ensure(env={"RKE2_NODE_NAME": "app-1"}).json["node_name"] == "other"


@pytest.mark.parametrize(
    "setting", ["cloud-provider-name: aws", "node-name-from-cloud-provider-metadata: true"]
)
def test_a_cloud_name_is_never_touched(node, setting):
    register(node, "app-1")
    node.write(AGENT_CONFIG, f"node-name: ignored\n{setting}")
    before = node.disk()
    node.set_hostname("app-1.lan")
    # With no network at all, a request could only fail or stall.
    result = node.ensure(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.json["node_name"], result.codes, node.read(NAME_FILE)) == (None, [], None)
    assert "socket" not in result.stderr and "subprocess" not in result.stderr
    assert {path for path, state in node.disk().items() if state != before[path]} == {
        "/proc/sys/kernel/hostname"
    }


@pytest.mark.parametrize("keeps_password", [True, False])
@pytest.mark.parametrize(("policy", "hostname"), [("auto", "localhost"), ("always", "copy")])
def test_a_clone_never_takes_the_originals_name(node, policy, hostname, keeps_password):
    register(node, "orig")
    node.configure(name=policy, timeout=1)
    node.set_machine(MACHINE_B)
    if not keeps_password:
        node.remove(PASSWORD)
    assert "foreign-identity" in boot(node, hostname).codes
    for later in (hostname, hostname, "localhost", "orig.lan"):
        assert "orig" not in (node.read(NAME_FILE) or "")
        assert boot(node, later).json["node_name"] != "orig"


def test_a_clone_that_first_boots_with_the_originals_host_name_is_not_pinned_to_it(node):
    register(node, "orig")
    node.configure(name="always")
    node.set_machine(MACHINE_B)
    boot(node, "orig")
    assert node.read(NAME_FILE) is None
    assert boot(node, "copy").json["node_name"] == "copy"


def test_a_clone_whose_store_is_late_does_not_trust_the_certificate(node):
    register(node, "orig")
    node.set_machine(MACHINE_B)
    node.remove("/var/lib/rancher/nodepw-agent")
    node.write("/etc/fstab", "LABEL=state /var/lib/nodepw-agent xfs nofail")
    assert boot(node, "localhost").json["node_name"] == "localhost"
    node.remove("/etc/fstab")
    assert [boot(node, "localhost").json["node_name"] for _ in range(2)] == ["localhost"] * 2


def test_a_cloned_kubelet_does_not_take_the_originals_name(node):
    node.write(KUBELET_CERTIFICATE, kubelet_certificate("orig").pem)
    boot(node, "orig", *KUBELET)
    node.set_machine(MACHINE_B)
    for _ in range(2):
        boot(node, "localhost", *KUBELET)
        assert node.read(NAME_FILE) is None


@pytest.mark.parametrize(("cut", "cause"), [(0, "empty"), (300, "no whole certificate")])
def test_a_damaged_certificate_is_a_finding(node, cut, cause):
    register(node, "app-1")
    node.write(CERTIFICATE, kubelet_certificate("app-1").pem[:cut])
    result = boot(node, "app-1.lan")
    assert result.json["node_name"] == "app-1"
    assert cause in result.finding("damaged-agent-files")["message"]


@pytest.mark.parametrize("hostname", ["under_score", "a b", "x\nLD_PRELOAD=/y", "-a", "a..b", "ü"])
def test_an_invalid_host_name_is_reported_and_never_written(node, hostname):
    assert boot(node, hostname).codes == ["name-invalid"]
    assert node.read(NAME_FILE) is None


def test_a_clone_that_brought_no_record_is_not_held_to_the_certificate(node):
    node.configure(stores=[], name="always")
    register(node, "orig")
    assert boot(node, "orig.lan").json["node_name"] == "orig"
    for hostname in ("localhost", "copy"):
        assert boot(node, hostname).json["node_name"] == hostname


@pytest.mark.parametrize(("scope", "status"), [("fleet", 75), ("node", 0)])
def test_a_template_with_a_seed_and_a_certificate_does_not_become_the_original(node, scope, status):
    node.write(SEED, SEED_TEXT)
    node.configure(timeout=1, seed={"scope": scope})
    register(node, "orig")
    node.ok("forget", "--yes")
    node.set_hostname("localhost")
    assert node.ensure(status=status).json["node_name"] != "orig"
    assert node.read(NAME_FILE) is None


def test_a_noticed_clone_with_the_same_name_does_not_derive_the_same_password(node):
    node.write(SEED, SEED_TEXT)
    node.ensure()
    original = node.password
    node.remove("/etc/rancher/node")
    node.set_machine(MACHINE_B)
    assert node.ensure().json["action"] == "generated"
    assert node.password != original


def test_forget_name_on_a_clone_claims_only_its_own_name(node):
    register(node, "orig")
    node.set_machine(MACHINE_B)
    boot(node, "copy")
    node.ok("forget", "--name")
    assert boot(node, "localhost").json["node_name"] == "copy"


def test_a_domain_drift_is_held_and_the_id_found_although_the_store_is_late(node):
    node.write(PASSWORD, "password")
    node.write(AGENT_CONFIG, "with-node-id: true")
    node.write(CERTIFICATE, kubelet_certificate("pi-0a1b2c3d").pem)
    node.write("/etc/fstab", "LABEL=state /var/lib/nodepw-agent xfs nofail")
    assert boot(node, "pi.lan").json["node_name"] == "pi-0a1b2c3d"
    assert "name-unconfirmed" in boot(node, "localhost").codes


def test_turning_on_the_id_is_a_rename(node):
    register(node, "w")
    node.write(AGENT_CONFIG, "with-node-id: true")
    assert node.ensure().finding("renamed")["fix"].endswith(whose_node("w"))
    assert node.status().json["name"]["registered"] == "w"


@pytest.fixture
def certified_elsewhere(node):
    """Joined as db-2, with the only store where a copy of the disk might not bring it."""
    node.configure(stores=[{"type": "dir", "path": "/state"}], timeout=1)
    node.write(SEED, SEED_TEXT)
    node.write(CERTIFICATE, kubelet_certificate("db-2").pem)
    return node


def test_a_doubted_certificate_counts_once_the_host_has_its_name(certified_elsewhere):
    node = certified_elsewhere
    for _ in range(2):
        assert "name-unconfirmed" in boot(node, "localhost").codes
    assert boot(node, "db-2").codes == []
    assert boot(node, "localhost").json["node_name"] == "db-2"


@pytest.mark.parametrize("accepts_name", [False, True])
def test_a_doubted_certificate_is_not_held_on_a_later_boot(certified_elsewhere, accepts_name):
    node = certified_elsewhere
    boot(node, "copy")
    if accepts_name:
        node.ok("forget", "--name")
    assert boot(node, "localhost").json["node_name"] == ("copy" if accepts_name else "localhost")


def test_an_id_of_the_operators_does_not_cast_doubt_on_the_certificate(node):
    node.configure(stores=[])
    node.write(PASSWORD, "password")
    node.write(ID, "rack7")
    node.write(AGENT_CONFIG, "with-node-id: true")
    node.write(CERTIFICATE, kubelet_certificate("pi-rack7").pem)
    assert boot(node, "pi.lan").json["node_name"] == "pi-rack7"


def test_a_held_name_moves_to_a_new_store(node):
    register(node, "app-1")
    node.remove(CERTIFICATE)
    node.configure(stores=[{"type": "dir", "path": "/state"}])
    result = boot(node, "app-1.lan")
    assert (result.json["action"], result.json["node_name"]) == ("adopted", "app-1")
    assert {finding["severity"] for finding in result.json["findings"]} == {"info"}
    assert boot(node, "app-1.lan").codes == ["name-held"]


def test_an_adopted_password_belongs_to_the_certificates_name(node):
    node.write(PASSWORD, "password")
    node.write(CERTIFICATE, kubelet_certificate("worker-1").pem)
    node.write(SEED, SEED_TEXT)
    node.configure(seed={"scope": "fleet"})
    boot(node, "worker-2")
    refusal = node.run("rotate", "--json").finding("foreign-identity")
    assert "not made under the name worker-2" in refusal["message"]


def test_a_noticed_clone_with_no_name_yet_does_not_derive_the_same_password(node):
    node.write(SEED, SEED_TEXT)
    node.configure(timeout=1)
    node.ensure()
    node.remove("/etc/rancher/node")
    node.set_machine(MACHINE_B)
    assert boot(node, "localhost").json["action"] == "generated"


@pytest.mark.parametrize("keeps_password", [True, False])
def test_status_still_says_how_to_claim_the_identity_boots_after_a_board_swap(node, keeps_password):
    register(node, "orig")
    node.set_machine(MACHINE_B)
    if not keeps_password:
        node.remove(PASSWORD)
    for _ in range(2):
        boot(node, "orig")
    command = node.status().finding("foreign-identity")["fix"].partition(": ")[2]
    assert run(*shlex.split(command)[1:]).status == 0
    assert (boot(node, "localhost").json["node_name"], node.password) == ("orig", "password")


def test_a_clone_whose_records_are_damaged_is_not_held_to_the_certificate(node):
    register(node, "orig")
    node.set_machine(MACHINE_B)
    for record in RECORDS:
        node.write(record, "{")
    assert [boot(node, "localhost").json["node_name"] for _ in range(2)] == ["localhost"] * 2
