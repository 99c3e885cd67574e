from tests.cluster.samples import (
    FLEET_KEY,
    OLD,
    ON_KUBERNETES,
    derived,
    fleet_key_file,
    messages,
    quick_hash,
)
from tests.support.kubernetes import EVENTS, RBAC
from tests.support.node import MACHINE_A, MACHINE_B
from tests.support.parts import free_port

pytestmark = ON_KUBERNETES


def join(cluster, name, hash_text=OLD, **about):
    cluster.add_node(name, **about)
    cluster.add_password(name, hash_text)


def add_event(cluster, node, minute, failure=None, count=1):
    outcome = f"failed: {failure}" if failure else "complete"
    event = {
        "metadata": {"generateName": "event-"},
        "involvedObject": {"kind": "Node", "name": node, "uid": node},
        "reason": "NodePasswordValidation" + ("Failed" if failure else "Complete"),
        "message": f"Deferred node password secret validation {outcome}",
        "lastTimestamp": f"2025-01-01T00:{minute:02}:00Z",
        "count": count,
    }
    cluster.call("POST", EVENTS, event)


def test_a_healthy_cluster_of_any_era_has_no_finding(cluster):
    join(cluster, "opaque", ready=True)
    cluster.add_node("typed", ready=True)
    cluster.add_password("typed", OLD + "\n", typed=True)
    cluster.add_secret("app.node-password.other", {"hash": "no"})
    result = cluster.run("audit")
    assert result.stdout == "Context admin: 2 Nodes, 2 node password Secrets. Nothing is wrong.\n"
    assert result.status == 0


def test_finds_each_fault_and_changes_nothing(cluster):
    join(cluster, "fine")
    cluster.add_password("gone", OLD, "k3s")
    cluster.add_node("bare")
    join(cluster, "padded", OLD + "==")
    join(cluster, "keyless", None)
    join(cluster, "greedy", OLD.replace(":15:", ":30:"))
    before = cluster.versions()
    result = cluster.run("audit", "--json", "--context", "admin")
    assert result.status == 1
    assert result.codes == ["corrupt-hash"] * 3 + ["orphan-secret", "missing-secret"]
    greedy, keyless, padded = messages(result, "corrupt-hash")
    assert "memory" in greedy and "empty" in keyless and "padding" in padded
    assert "cluster repair gone --yes --context=admin" in result.finding("orphan-secret")["fix"]
    assert "Node bare" in result.finding("missing-secret")["message"]
    assert cluster.versions() == before


def test_one_machine_under_two_names_is_told_from_clones(cluster):
    join(cluster, "old-name", systemUUID=MACHINE_A.upper(), machineID="1")
    join(cluster, "new-name", systemUUID=MACHINE_A, machineID="2", ready=True)
    join(cluster, "clone", systemUUID=MACHINE_B, machineID="2")
    for name, machine_id in [("board-1", "3"), ("board-2", "4"), ("board-2.lan", "4")]:
        join(cluster, name, systemUUID="03000200-0400-0500-0006-000700080009", machineID=machine_id)
    for name in ("container-1", "container-2"):
        join(cluster, name, systemUUID="ab12", ready=True)
    boards, containers, renamed = cluster.run("audit", "--json").json["findings"]
    assert {each["code"] for each in (boards, containers, renamed)} == {"duplicate-node"}
    assert boards["message"].endswith(": board-2 (not Ready), board-2.lan (not Ready).")
    assert boards["fix"].endswith("kubectl delete node OLD-NAME")
    assert containers["severity"] == "info"
    assert renamed["message"].endswith(": new-name (Ready), old-name (not Ready).")
    assert renamed["fix"].endswith("kubectl delete node old-name")


def test_names_a_dead_webhook_and_one_that_denies(cluster):
    join(cluster, "worker")
    with cluster.webhook("secrets.lab.example", free_port()):
        dead = cluster.run("audit", "--json")
    with cluster.admission(lambda _: "not in kube-system"):
        denying = cluster.run("audit", "--json")
    assert (dead.status, dead.codes) == (1, ["webhook-blocks-secret"])
    assert "The webhook secrets.lab.example " in dead.finding("webhook-blocks-secret")["message"]
    assert "The webhook policy.lab.example " in denying.finding("webhook-blocks-secret")["message"]


def test_sorts_events_into_real_and_harmless(cluster):
    mismatch = "unable to verify password for node x: hash does not match"
    add_event(cluster, "race", 1, 'secrets "race.node-password.rke2" already exists', count=3)
    add_event(cluster, "mended", 5)
    add_event(cluster, "mended", 2, mismatch)
    add_event(cluster, "broken", 4, mismatch)
    add_event(cluster, "broken", 3)
    add_event(cluster, "slow", 6, "Internal error occurred: resource quota evaluation timed out")
    add_event(cluster, "blocked", 7, 'failed calling webhook "rancher.cattle.io.secrets": EOF')
    add_event(cluster, "garbled", 8, "unable to verify password for node x: illegal base64 data")
    add_event(cluster, "full", 9, 'secrets "x" is forbidden: exceeded quota: secrets')
    result = cluster.run("audit", "--json")
    found = {f["message"].split()[3]: (f["code"], f["severity"]) for f in result.json["findings"]}
    assert found == {
        "race's": ("secret-cache-race", "info"),
        "mended's": ("password-mismatch", "info"),
        "broken's": ("password-mismatch", "error"),
        "garbled's": ("corrupt-hash", "error"),
        "full's": ("secret-create-refused", "error"),
        "slow's": ("apiserver-transient", "warning"),
        "blocked's": ("webhook-blocks-secret", "error"),
    }
    assert "Events: 3." in result.finding("secret-cache-race")["message"]


def test_lists_the_nodes_that_a_reimage_would_lock_out(cluster):
    with_id, without_id = ["agent", "--with-node-id", "true"], ["agent", "--with-node-id=false"]
    join(cluster, "seeded", quick_hash(derived("seeded")))
    join(cluster, "random", quick_hash("random"))
    join(cluster, "raised", quick_hash(derived("raised", 1)))
    join(cluster, "a-0123abcd", quick_hash(derived("a")), args=with_id)
    join(cluster, "b-0123abcd", quick_hash(derived("b")))
    join(cluster, "c-0123abcd", quick_hash(derived("c-0123abcd")))
    join(cluster, "d-0123abcd", quick_hash(derived("d")), args=without_id)
    join(cluster, "e-1-rack-7", quick_hash(derived("e-1")), args=with_id)
    result = cluster.run("audit", "--json", "--fleet-key", fleet_key_file())
    assert (result.status, result.json["not_derived"]) == (1, ["d-0123abcd", "raised", "random"])
    assert "d-0123abcd, raised, random." in result.finding("seed-not-in-use")["message"]
    for secret in (FLEET_KEY.hex(), derived("seeded"), derived("random")):
        assert secret not in result.stdout + result.stderr
    raised = cluster.run("audit", "--json", "--fleet-key", "fleet.key", "--generation", "1")
    assert len(raised.json["not_derived"]) == 7 and "raised" not in raised.json["not_derived"]


def test_a_read_only_user_is_told_what_was_not_checked(cluster):
    join(cluster, "worker")
    refused = cluster.run("audit", "--json", "--context", "reader")
    assert "cannot list resource" in refused.finding("kubectl-failed")["message"]
    rule = {"apiGroups": [""], "resources": ["nodes", "secrets"], "verbs": ["get", "list"]}
    named = {"metadata": {"name": "reader"}}
    cluster.call("POST", f"{RBAC}/clusterroles", {**named, "rules": [rule]})
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "reader"},
        "subjects": [{"kind": "User", "name": "reader"}],
    }
    cluster.call("POST", f"{RBAC}/clusterrolebindings", {**named, **binding})
    try:
        result = cluster.run("audit", "--json", "--context", "reader")
        repair = cluster.run("repair", "worker", "--yes", "--json", "--context", "reader")
    finally:
        cluster.call("DELETE", f"{RBAC}/clusterrolebindings/reader")
    webhooks, events = messages(result, "audit-incomplete")
    assert "Webhooks were not tested" in webhooks and "events were not read" in events
    assert "cannot create resource" in repair.finding("secret-create-refused")["message"]
