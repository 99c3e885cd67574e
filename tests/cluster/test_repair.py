import base64
import json
from pathlib import Path

from nodepw_agent.cluster.hashes import parse_hash
from tests.cluster.samples import (
    FLEET_KEY,
    NEW,
    OLD,
    ON_KUBERNETES,
    OTHER,
    actions,
    derived,
    fleet_key_file,
    join,
    quick_hash,
    report,
    saved_files,
)
from tests.support.parts import sh

pytestmark = ON_KUBERNETES


def test_only_shows_its_plan_without_yes(cluster):
    cluster.add_password("worker", OLD)
    before = cluster.versions()
    result = cluster.run("repair", "Worker", "unknown")
    assert result.status == 0
    assert "delete  worker.node-password.rke2\n" in result.stdout
    assert "skip    unknown.node-password.rke2 (there is no such Secret)" in result.stdout
    assert "Add --yes" in result.stdout
    assert (cluster.versions(), saved_files()) == (before, [])


def test_deletes_a_stale_secret_and_saves_what_brings_it_back(cluster):
    node = cluster.add_node("worker")
    owner = {"apiVersion": "v1", "kind": "Node", "name": "worker", "uid": node["metadata"]["uid"]}
    cluster.add_password("worker", OLD, "k3s", typed=True, ownerReferences=[owner])
    result = cluster.run("repair", "worker", "--yes", "--json")
    assert (result.status, result.json["steps"][0]["done"]) == (0, True)
    assert cluster.hash_of("worker", "k3s") is None
    [saved] = saved_files()
    assert result.json["saved"] == [str(saved.absolute())]
    assert saved.stat().st_mode & 0o777 == 0o600
    sh("kubectl", "create", "-f", saved, "--validate=false", env=cluster.environment())
    assert cluster.hash_of("worker", "k3s") == OLD
    assert "ownerReferences" not in cluster.password_secret("worker", "k3s")["metadata"]


def test_keeps_a_ready_nodes_secret_unless_forced(cluster):
    cluster.add_node("worker", ready=True)
    cluster.add_password("worker", OLD)
    cluster.add_password("gone", OLD)
    result = cluster.run("repair", "worker", "gone", "--yes", "--json")
    assert (result.status, result.codes) == (1, ["node-ready"])
    assert (cluster.hash_of("worker"), cluster.hash_of("gone")) == (OLD, None)
    assert cluster.run("repair", "worker", "--yes", "--force").status == 0
    assert cluster.hash_of("worker") is None


def test_replaces_for_a_ready_node_in_the_form_that_every_era_reads(cluster):
    cluster.add_node("worker", ready=True)
    cluster.add_password("worker", "corrupt")
    result = cluster.run("repair", "worker", "--hash", NEW, "--yes", "--json")
    assert (result.status, result.codes) == (0, ["password-needed"])
    secret = cluster.password_secret("worker")
    assert (secret["type"], secret["immutable"]) == ("rke2.cattle.io/node-password", True)
    assert cluster.hash_of("worker") == NEW
    assert (
        base64.b64decode(json.loads(saved_files()[0].read_text())["items"][0]["data"]["hash"])
        == b"corrupt"
    )
    again = cluster.run("repair", "worker", "--hash", NEW, "--yes", "--json")
    assert (actions(again), cluster.password_secret("worker")) == ({"worker": "skip"}, secret)


def test_takes_every_node_of_a_hashes_file_and_warns_of_an_absent_one(cluster):
    cluster.add_node("a")
    cluster.add_password("a", OLD, "k3s")
    result = cluster.run("repair", "--hashes=-", "--yes", "--json", stdin=f"a {NEW}\nb {OTHER}\n")
    assert (result.status, actions(result)) == (0, {"a": "replace", "b": "create"})
    assert (cluster.hash_of("a", "k3s"), cluster.hash_of("b", "k3s")) == (NEW, OTHER)
    assert "no Node b" in result.finding("node-absent")["message"]


def test_moves_a_fleet_to_seeds_and_finishes_an_interrupted_run(cluster):
    bases = {name: name for name in ("todo", "done", "cut-off", "pool-0123abcd")}
    bases |= {"twin-0123abcd": "twin", "twin-4567abcd": "twin"}
    for name, base in bases.items():
        cluster.add_node(name, ready=True, args=["agent"] + ["--with-node-id"] * (name != base))
        if name != "cut-off":
            cluster.add_password(name, quick_hash(derived(name, 2 if name == "done" else 1)))
    Path("nodes.txt").write_text("\n".join(dict.fromkeys(bases.values())))
    key = ("--fleet-key", fleet_key_file(), "--generation", "2", "--json")
    result = cluster.run("repair", "--inventory", "nodes.txt", "--yes", *key)
    assert result.status == 0
    assert actions(result) == dict.fromkeys(bases, "replace") | {
        "done": "skip",
        "cut-off": "create",
    }
    assert "[5/5] replaced twin-4567abcd.node-password.rke2" in result.stderr
    for name, base in bases.items():
        assert parse_hash(cluster.hash_of(name)).matches(derived(base, 2))
        assert derived(base, 2) not in result.stdout + result.stderr
    assert FLEET_KEY.hex() not in result.stdout + result.stderr
    before = cluster.versions()
    again = cluster.run("repair", "--inventory", "nodes.txt", "--yes", *key)
    assert (set(actions(again).values()), cluster.versions()) == ({"skip"}, before)
    assert cluster.run("audit", *key).codes == []


def test_does_not_guess_whether_a_suffix_is_an_id(cluster):
    cluster.add_node("web-0123abcd")
    cluster.add_password("web-0123abcd", OLD)
    options = ("web-0123abcd", "--fleet-key", fleet_key_file(), "--yes", "--json")
    refused = cluster.run("repair", *options)
    assert (refused.status, refused.codes) == (1, ["base-name-unknown"])
    assert cluster.hash_of("web-0123abcd") == OLD
    for flag, base in [("--no-with-node-id", "web-0123abcd"), ("--with-node-id", "web")]:
        assert cluster.run("repair", *options, flag).status == 0
        assert parse_hash(cluster.hash_of("web-0123abcd")).matches(derived(base))


def test_a_base_name_means_the_node_with_an_id_and_not_a_leftover_secret(cluster):
    cluster.add_password("web", OLD)
    cluster.add_node("web-0123abcd")
    cluster.add_password("web-0123abcd", OLD)
    assert cluster.run("repair", "web", "--fleet-key", fleet_key_file(), "--yes").status == 0
    assert parse_hash(cluster.hash_of("web-0123abcd")).matches(derived("web"))
    assert cluster.hash_of("web") == OLD


def test_asks_the_node_and_then_the_operator_when_no_secret_shows_the_distro(cluster):
    cluster.add_node("silent")
    cluster.add_node("told", kubeletVersion="v1.31.4+k3s1")
    assert cluster.run("repair", "silent", "--hash", NEW, "--json").codes == ["distro-unknown"]
    cluster.run("repair", "told", "--hash", NEW, "--yes")
    cluster.run("repair", "silent", "--hash", NEW, "--yes", "--distro", "rke2")
    assert (cluster.hash_of("told", "k3s"), cluster.hash_of("silent", "rke2")) == (NEW, NEW)


def test_the_wrong_distro_is_a_warning_and_promises_nothing(cluster):
    cluster.add_node("db")
    cluster.add_password("db", OLD, "k3s")
    result = cluster.run("repair", "db", "--distro=rke2", "--yes", "--json")
    assert "db runs k3s" in result.finding("distro-differs")["message"]
    assert result.json["next"] == [] and cluster.hash_of("db", "k3s") == OLD
    written = cluster.run("repair", "db", "--distro=rke2", "--hash", NEW, "--yes", "--json")
    assert (written.status, written.codes, cluster.hash_of("db")) == (1, ["distro-differs"], None)
    assert "distro-differs" not in cluster.run("repair", "db", "--yes", "--json").codes
    assert cluster.hash_of("db", "k3s") is None


def test_warns_of_a_name_that_matches_nothing_and_suggests_the_near_ones(cluster):
    for name in ("worker-1.lan", "gpu-0123abcd", "storage-7"):
        join(cluster, name)
    result = cluster.run("repair", "worker-1", "gpu", "stroage-7", "zzz", "--yes", "--json")
    assert (result.status, set(actions(result).values())) == (0, {"skip"})
    assert [(f["severity"], f["message"].partition(". ")[2]) for f in result.json["findings"]] == [
        ("warning", "Did you mean worker-1.lan?"),
        ("warning", "Did you mean gpu-0123abcd?"),
        ("warning", "Did you mean storage-7?"),
        ("warning", ""),
    ]
    _, _, command = result.json["findings"][0]["fix"].partition("nodepw-agent cluster ")
    assert cluster.run(*command.split()).status == 0 and not cluster.hash_of("worker-1.lan")
    replacing = cluster.run("repair", "stroage-7", "--hash", NEW, "--json")
    assert "Did you mean storage-7?" in replacing.finding("node-absent")["message"]


def test_says_what_to_do_next(cluster):
    join(cluster, "down")
    join(cluster, "up", ready=True)
    deleted = cluster.run("repair", "down", "node/up", "--force", "--yes").stdout
    assert "Next: Restart the agent on up." in deleted
    assert "so down should now get in. Start the agent if it is stopped" in deleted
    [confirm] = cluster.run("repair", "up", "--hash", NEW, "--distro=rke2", "--yes", "--json").json[
        "next"
    ]
    assert confirm == "On up, confirm that it is accepted: nodepw-agent check --heal"


def test_a_retired_node_is_not_said_to_get_in(cluster):
    cluster.add_password("retired", OLD)
    cluster.add_password("other", OLD)
    said = [cluster.run("repair", "retired", "--yes").stdout for _ in ("left behind", "gone")]
    assert "For a retired node, nothing is left to do." in said[0]
    assert "get in" not in "".join(said)


def test_moving_a_ready_node_to_another_password_is_a_warning(cluster):
    join(cluster, "down")
    join(cluster, "up", ready=True, annotations=report(hooked=False))
    assert "info: " in cluster.run("repair", "down", "--hash", NEW).stderr
    finding = cluster.run("repair", "up", "--hash", NEW, "--json").finding("password-needed")
    assert finding["severity"] == "warning"
    assert "old Secret fits their password: up." in finding["message"]
    assert "no hook to switch over: up." in finding["message"]


def test_a_report_of_a_refusal_does_not_unlock_a_ready_nodes_secret(cluster):
    join(cluster, "worker", ready=True, annotations=report(accepted=False))
    refusal = cluster.run("repair", "worker", "--yes", "--json").finding("node-ready")
    assert "reports that the server refuses" in refusal["message"]
    assert "cluster repair worker --from-node --yes" in refusal["fix"]
    assert cluster.hash_of("worker") == OLD


def test_takes_what_kubectl_prints_as_an_inventory(cluster):
    for name in ("a", "b"):
        join(cluster, name)
    table = sh("kubectl", "get", "nodes", env=cluster.environment())
    result = cluster.run("repair", "--inventory=-", "--json", stdin=table)
    assert actions(result) == {"a": "delete", "b": "delete"}


def test_takes_a_hash_as_the_secrets_base64(cluster):
    join(cluster, "worker")
    cluster.add_password("donor", NEW)
    encoded = cluster.password_secret("donor")["data"]["hash"]
    assert cluster.run("repair", "worker", "--hash", encoded, "--yes").status == 0
    assert cluster.hash_of("worker") == NEW


def test_suggests_near_names_where_both_products_have_secrets(cluster):
    cluster.add_password("web-1.lab.example", OLD)
    cluster.add_password("other", OLD, "k3s")
    message = cluster.run("repair", "web-1", "--json").finding("distro-unknown")["message"]
    assert message.endswith("Did you mean web-1.lab.example?")
