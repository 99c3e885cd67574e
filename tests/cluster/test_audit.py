from nodepw_agent.cluster.hashes import make_hash
from tests.cluster.samples import (
    FLEET_KEY,
    MISMATCH,
    OLD,
    ON_KUBERNETES,
    add_event,
    derived,
    fleet_key_file,
    join,
    messages,
    quick_hash,
    report,
    type_in,
)
from tests.support.kubernetes import NODES, RBAC
from tests.support.node import MACHINE_A, MACHINE_B
from tests.support.parts import free_port

pytestmark = ON_KUBERNETES


def test_a_healthy_cluster_of_any_era_has_no_finding(cluster):
    join(cluster, "opaque", ready=True)
    cluster.add_node("typed", ready=True)
    cluster.add_password("typed", OLD + "\n", typed=True)
    cluster.add_secret("app.node-password.other", {"hash": "no"})
    result = cluster.run("audit")
    assert result.stdout.startswith(
        "Context admin: 2 Nodes, 2 node password Secrets.\nNo Secret is"
    )
    assert "cannot show whether each node still has its password" in result.stdout
    assert result.status == 0


def test_reads_every_page_of_a_large_cluster(cluster):
    def add(number):
        cluster.add_node(f"n-{number}", ready=number != 99)
        cluster.add_password(f"n-{number}", OLD, typed=number > 2)

    cluster.each(add, range(260))
    result = cluster.run("audit", "--json").json
    assert (result["nodes"], result["secrets"], result["findings"]) == (260, 260, [])
    assert result["not_ready"] == ["n-99"]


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
    assert result.codes == ["corrupt-hash"] * 3 + [
        "orphan-secret",
        "missing-secret",
        "secret-may-be-stale",
    ]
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
    boards, containers, renamed, _down = cluster.run("audit", "--json").json["findings"]
    assert {each["code"] for each in (boards, containers, renamed)} == {"duplicate-node"}
    assert boards["message"].endswith(": board-2 (not Ready), board-2.lan (not Ready).")
    assert boards["fix"].endswith("kubectl delete node OLD-NAME")
    assert containers["severity"] == "info"
    assert renamed["message"].endswith(": new-name (Ready), old-name (not Ready).")
    type_in(cluster, renamed["fix"], "kubectl")
    assert [cluster.request("GET", f"{NODES}/{n}-name").ok for n in ("old", "new")] == [False, True]


def test_a_uuid_in_the_other_byte_order_is_the_same_machine(cluster):
    join(cluster, "before", systemUUID="6f1c2a3b-0d4e-4f50-8a61-72839405a6b7")
    join(cluster, "after", systemUUID="3B2A1C6F-4E0D-504F-8A61-72839405A6B7", ready=True)
    join(cluster, "other", systemUUID="3b2a1c6f-4e0d-504f-618a-72839405a6b7")
    [message] = messages(cluster.run("audit", "--json"), "duplicate-node")
    assert message.endswith(": after (Ready), before (not Ready).")


def test_does_not_offer_to_delete_an_etcd_servers_old_node(cluster):
    member = {"etcd.rke2.cattle.io/node-name": "cp-1-0123abcd"}
    join(cluster, "cp-1", systemUUID=MACHINE_A, annotations=member)
    join(cluster, "cp-1.lan", systemUUID=MACHINE_A, ready=True)
    fix = cluster.run("audit", "--json").finding("duplicate-node")["fix"]
    assert "removes the etcd member" in fix and "kubectl delete" not in fix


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
    add_event(cluster, "race", 1, 'secrets "race.node-password.rke2" already exists', count=3)
    add_event(cluster, "mended", 5)
    add_event(cluster, "mended", 2, MISMATCH)
    add_event(cluster, "broken", 4, MISMATCH)
    add_event(cluster, "broken", 3)
    add_event(cluster, "slow", 6, "Internal error occurred: resource quota evaluation timed out")
    add_event(cluster, "blocked", 7, 'failed calling webhook "rancher.cattle.io.secrets": EOF')
    add_event(cluster, "garbled", 8, "unable to verify password for node x: illegal base64 data")
    add_event(cluster, "full", 9, 'secrets "x" is forbidden: exceeded quota: secrets')
    add_event(cluster, "cut", 9, "unable to verify password for node x: EOF")
    add_event(cluster, "x; reboot", 9, MISMATCH)
    result = cluster.run("audit", "--json")
    found = {f["message"].split()[3]: (f["code"], f["severity"]) for f in result.json["findings"]}
    assert found == {
        "race's": ("secret-cache-race", "info"),
        "mended's": ("password-mismatch", "info"),
        "broken's": ("password-mismatch", "error"),
        "garbled's": ("corrupt-hash", "error"),
        "cut's": ("corrupt-hash", "error"),
        "full's": ("secret-create-refused", "error"),
        "slow's": ("apiserver-transient", "warning"),
        "blocked's": ("webhook-blocks-secret", "error"),
    }
    assert "Events: 3." in result.finding("secret-cache-race")["message"]
    assert [f["fix"] for f in result.json["findings"] if f["severity"] == "info"] == ["", ""]


def test_a_webhooks_event_is_over_once_the_secret_has_been_made(cluster):
    add_event(cluster, "w1", 7, 'failed calling webhook "rancher.cattle.io.secrets": EOF')
    cluster.add_node("w1", ready=True)
    cluster.add_password("w1", make_hash("a"))
    result = cluster.run("audit", "--json")
    assert (result.status, result.finding("webhook-blocks-secret")["severity"]) == (0, "info")


def test_says_when_an_event_may_be_stale_and_when_it_is(cluster):
    cluster.add_node("a-bare", ready=True)
    join(cluster, "b-healed", ready=True, annotations=report(age=5))
    join(cluster, "c-checked-before", ready=True, annotations=report(age=50))
    for name in ("a-bare", "b-healed", "c-checked-before"):
        add_event(cluster, name, -20, MISMATCH)
    result = cluster.run("audit", "--json", "--context", "admin")
    bare, healed, before = (f for f in result.json["findings"] if f["code"] == "password-mismatch")
    assert "minutes ago). The event may be stale: no event follows" in bare["message"]
    assert "may be stale: its Secret is newer" in before["message"]
    assert (before["severity"], healed["severity"], healed["fix"]) == ("error", "info", "")
    assert "The event is stale: the node reports that it was accepted" in healed["message"]
    assert "cluster repair a-bare --context=admin --hash" in bare["fix"]
    assert "cluster repair a-bare --from-node --yes --context=admin\n" in bare["fix"]


def test_passes_on_a_refusal_that_a_node_reports(cluster):
    def refused(code, age):
        return {"ready": True, "annotations": report(age, accepted=False, refusal=code)}

    join(cluster, "a-now", **refused("password-mismatch", -1))
    join(cluster, "b-before-its-secret", **refused("password-mismatch", 30))
    join(cluster, "c-token", **refused("bad-token", 30))
    result = cluster.run("audit", "--json")
    assert result.codes == ["node-rejected"] * 3
    now, before, token = result.json["findings"]
    assert now["severity"] == "error" and "cluster repair a-now --from-node --yes" in now["fix"]
    assert before["severity"] == "warning" and "report may be stale" in before["message"]
    assert "agent token" in token["fix"] and "repair" not in token["fix"]


def test_does_not_claim_that_a_reimage_locks_out_a_node_that_has_no_seed(cluster):
    join(cluster, "quiet", quick_hash("random"))
    join(cluster, "tpm", quick_hash("random"), annotations=report())
    join(cluster, "plain", quick_hash("random"), annotations=report(survives_reimage=False))
    result = cluster.run("audit", "--json", "--fleet-key", fleet_key_file())
    assert result.finding("seed-not-in-use")["message"].endswith(
        "Something else may, such as a TPM or a disk that is kept. These report that they would "
        "survive one: tpm. These report that one would lock them out: plain."
    )


def test_lists_the_nodes_whose_secret_is_not_for_their_derived_password(cluster):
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
