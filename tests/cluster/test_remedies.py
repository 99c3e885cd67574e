"""One cause has one remedy, and its commands work as they are printed."""

import re
from pathlib import Path

import pytest

from tests.cluster.lending import long_down
from tests.cluster.samples import OLD, ON_KUBERNETES, join, report, type_in
from tests.support.kubernetes import NODES
from tests.support.manual import sample
from tests.support.node import MACHINE_A, run
from tests.support.parts import wait_until

pytestmark = ON_KUBERNETES
CASES = Path(__file__).with_name("cases")
MEMBER = "etcd.rke2.cattle.io/node-name"
REMOVED = "etcd.rke2.cattle.io/removed-node-name"
REFUSAL = "Jan  1 00:00:00 cp-1 rke2[1]: unable to verify password for node w1: hash does not match"


def commands(fix, program="(?:nodepw-agent|kubectl)"):
    """The commands that end a line of the fix."""
    return re.findall(rf": ({program} .*)", fix)


def follow(cluster, fix, program):
    for command in commands(fix, program):
        type_in(cluster, f": {command}", program)


def audit_fix(cluster, code, *names):
    return cluster.run("audit", *names, "--json").finding(code)["fix"]


def doctor_fix(code, log):
    result = run("doctor", "-", "--json", "--root", ".", stdin=log)
    return result.finding(code)["fix"].replace(f" --root {Path.cwd()}", "")


def node_names(cluster):
    return [node["metadata"]["name"] for node in cluster.call("GET", NODES)["items"]]


@pytest.mark.parametrize("ready", [False, True])
def test_a_mismatch_has_one_remedy_in_doctor_audit_and_status(cluster, ready):
    refused = report(-1, accepted=False, refusal="password-mismatch")
    join(cluster, "w1", ready=ready, annotations=refused, kubeletVersion="v1.33.5+rke2r1")
    in_audit = audit_fix(cluster, "node-rejected", "w1")
    assert cluster.run("status", "--json").finding("node-rejected")["fix"] == in_audit
    # A log does not show whether the Node is Ready, so doctor has the steps for either case.
    in_doctor = doctor_fix("password-mismatch", REFUSAL)
    assert in_doctor.splitlines()[:2] == in_audit.splitlines()[:2]
    without_a_pod = [each for each in commands(in_audit) if "--from-node" not in each]
    assert len(without_a_pod) == 3
    assert without_a_pod == [each for each in commands(in_doctor) if each in without_a_pod]

    [mend] = [each for each in without_a_pod if "cluster repair" in each]
    cluster.call("DELETE", "/api/v1/namespaces/kube-system/secrets/w1.node-password.rke2")
    cluster.add_password("w1", "junk")
    type_in(cluster, f": {mend.replace('HASH', OLD)}")
    assert cluster.hash_of("w1") == (OLD if ready else None)


def add_servers(cluster, *readiness, **annotations_of_first):
    for number, ready in enumerate(readiness, 1):
        notes = {MEMBER: f"cp-{number}-0123abcd", **(annotations_of_first if number == 1 else {})}
        join(cluster, f"cp-{number}", ready=ready, annotations=notes, kubeletVersion="v1+rke2r1")


def test_a_reimaged_etcd_server_gets_from_its_log_to_the_deletion_of_its_node(cluster):
    add_servers(cluster, False, True, True)
    log = "Jan  1 00:00:00 cp-1 rke2[1]: duplicate node name found, please use a unique name"
    [audit] = commands(doctor_fix("etcd-member", log))
    assert audit in sample("docs/cluster.md", "audit cp-1")
    fix = audit_fix(cluster, "etcd-member", *audit.split()[3:])
    assert "doctor" not in fix and "annotate" not in fix
    assert fix.index("founds a new cluster") < fix.index("Local volumes") < fix.index("delete node")
    follow(cluster, fix, "kubectl")
    assert node_names(cluster) == ["cp-2", "cp-3"]


@pytest.mark.parametrize(
    ("args", "is_first"),
    [(["server", "--cluster-init"], True), (["server", "--server", "x"], False)],
)
def test_only_the_first_server_is_kept_from_founding_a_new_cluster(cluster, args, is_first):
    add_servers(cluster, True, True)
    join(cluster, "down", args=args, annotations={MEMBER: "down-0123abcd"})
    fix = audit_fix(cluster, "etcd-member", "down")
    assert ("It was the first server" in fix, "founds a new cluster" in fix) == (is_first, is_first)


@pytest.mark.parametrize(
    ("others", "can_spare"),
    [
        ((), False),
        ((True,), False),
        ((True, False), False),
        ((True, True, False), False),
        ((True, True, True), True),
        ((True, True, False, False), False),
        ((True, True, True, False), True),
    ],
    ids=str,
)
def test_an_etcd_servers_node_may_go_only_with_a_quorum_of_the_others(cluster, others, can_spare):
    add_servers(cluster, False, *others)
    join(cluster, "agent", ready=True)
    said = cluster.run("audit", "cp-1").stdout
    assert ("delete node" in said, "Do not delete its Node" in said) == (can_spare, not can_spare)


def test_a_removed_member_and_a_second_node_of_one_member_do_not_count(cluster):
    add_servers(cluster, False, True)
    join(cluster, "cp-2.lan", ready=True, annotations={MEMBER: "cp-2-0123abcd"})
    etcd = {"node-role.kubernetes.io/etcd": "true"}
    join(cluster, "left", ready=True, labels=etcd, annotations={REMOVED: "left-0123abcd"})
    assert "needs 2 of etcd's 2" in audit_fix(cluster, "etcd-member", "cp-1")


def test_the_annotation_that_would_leave_the_member_is_taken_off_first(cluster):
    add_servers(cluster, False, True, True, **{REMOVED: "cp-1-ffffffff"})
    annotate, delete = commands(audit_fix(cluster, "etcd-member", "cp-1"))
    type_in(cluster, f": {annotate}", "kubectl")
    assert list(cluster.call("GET", f"{NODES}/cp-1")["metadata"]["annotations"]) == [MEMBER]
    assert delete == "kubectl delete node cp-1"


def test_the_node_of_a_member_that_runs_under_another_name_is_kept(cluster):
    add_servers(cluster, False, True, True)
    join(cluster, "renamed", ready=True, annotations={MEMBER: "cp-1-0123abcd"})
    assert "delete node" not in cluster.run("audit", "cp-1").stdout


def create(cluster, case):
    type_in(cluster, f": kubectl create -f {CASES / case}", "kubectl")


def test_a_machine_that_became_localhost_is_given_the_way_back(cluster):
    create(cluster, "wanted-name.yaml")
    try:
        fix = audit_fix(cluster, "duplicate-node")
        [volumes] = re.findall(r"`(kubectl .*?)`", fix)
        assert "shop.example" in type_in(cluster, f": {volumes}", "kubectl")
    finally:
        cluster.call("DELETE", "/api/v1/persistentvolumes/data")
    assert fix.index("`node-name: shop.example`") < fix.index("Local volumes")
    follow(cluster, fix, "kubectl")
    assert node_names(cluster) == ["shop.example"]


@pytest.mark.parametrize(
    ("old", "way_back"),
    [
        ("web", "`node-name: web` in the agent's configuration."),
        ("0123", '`node-name: "0123"`'),
        ("web-0123abcd", "with `with-node-id` off"),
        ("localhost", None),
    ],
)
def test_any_other_rename_may_be_undone_or_kept(cluster, old, way_back):
    join(cluster, old, systemUUID=MACHINE_A)
    join(cluster, "ubuntu", systemUUID=MACHINE_A, ready=True)
    fix = audit_fix(cluster, "duplicate-node")
    assert way_back in fix if way_back else "node-name" not in fix
    assert "Local volumes" in fix and commands(fix, "kubectl") == [f"kubectl delete node {old}"]


def test_a_host_name_that_is_no_nodes_stands_for_the_only_orphan_secret(cluster):
    create(cluster, "other-name.yaml")
    result = cluster.run("audit", "debian", "--json")
    assert "looks at 198.51.100.7," in result.finding("name-unknown")["message"]
    follow(cluster, result.finding("orphan-secret")["fix"], "nodepw-agent")
    assert not cluster.hash_of("198.51.100.7", "k3s") and cluster.hash_of("198.51.100.2", "k3s")


def test_or_for_the_only_node_that_is_down_but_not_for_one_of_two(cluster):
    join(cluster, "up", ready=True)
    join(cluster, "down")
    assert "repair down --yes" in audit_fix(cluster, "secret-may-be-stale", "debian")
    cluster.add_password("orphan", OLD)
    result = cluster.run("audit", "debian", "--json")
    assert result.codes == ["name-unknown"]
    assert result.finding("name-unknown")["fix"].endswith("cluster audit down orphan")


@pytest.mark.parametrize(
    ("spec", "inherited"),
    [
        ({"providerID": "hcloud://1001"}, "providerID (hcloud://1001)"),
        ({"unschedulable": True}, "cordon"),
        ({"providerID": "k3s://pear"}, None),
    ],
)
def test_it_says_what_a_new_machine_would_inherit(cluster, spec, inherited):
    node = join(cluster, "pear")
    cluster.call("PUT", f"{NODES}/pear", {**node, "spec": spec})
    fix = audit_fix(cluster, "secret-may-be-stale", "pear")
    assert inherited in fix and "Local volumes" in fix if inherited else "inherits" not in fix
    follow(cluster, fix, "kubectl")
    assert node_names(cluster) == ([] if inherited else ["pear"])


def test_status_aims_its_commands_at_the_same_cluster(cluster):
    join(cluster, "w1", annotations=report(accepted=False, refusal="password-mismatch"))
    fix = cluster.run("status", "--json", "--context", "admin").finding("node-rejected")["fix"]
    assert "cluster repair w1 --yes --context=admin" in fix


def test_it_shows_which_names_are_lent_and_how_to_end_that(cluster):
    long_down(cluster, "down")
    long_down(cluster, "back")
    with cluster.start("repair", "--down-for=1m", "--yes") as lender:
        wait_until(lambda: not (cluster.hash_of("down") or cluster.hash_of("back")))
        lender.kill()
    cluster.add_node("bare")
    only_down = cluster.run("audit", "down")
    assert only_down.status == 0 and "Secret  set aside: the name was lent at " in only_down.stdout
    cluster.set_ready("back", "True")
    result = cluster.run("audit", "--json")
    assert result.json["lent"] == ["back", "down"]
    down, back, bare = result.json["findings"]
    assert (down["severity"], back["severity"]) == ("info", "warning")
    assert "Node bare has no Secret" in bare["message"]
    type_in(cluster, back["fix"])
    assert (cluster.hash_of("back"), cluster.hash_of("down")) == (OLD, None)
    type_in(cluster, down["fix"])
    assert cluster.hash_of("down") == OLD and cluster.run("audit", "--json").json["lent"] == []
