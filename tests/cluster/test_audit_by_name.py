"""Someone with kubectl and a refused node's name gets it back in with two commands."""

import pytest

from tests.cluster.samples import (
    MISMATCH,
    OLD,
    ON_KUBERNETES,
    add_event,
    join,
    report,
    type_in,
)
from tests.support.node import MACHINE_A
from tests.support.parts import free_port

pytestmark = ON_KUBERNETES


@pytest.mark.parametrize("program", ["nodepw-agent", "kubectl"])
def test_the_command_that_it_prints_frees_the_name_in_the_same_cluster(cluster, program):
    join(cluster, "worker-1")
    join(cluster, "worker-2")
    cluster.kubeconfig("my cluster")
    nowhere = {"KUBECONFIG": "/nowhere"}
    result = cluster.run("audit", "Worker-1", "--kubeconfig=~/my cluster", env=nowhere)
    assert result.status == 1
    assert "  Node    not Ready since 2025-01-01T00:00:00Z (" in result.stdout
    assert "  Secret  worker-1.node-password.rke2, created 20" in result.stdout
    assert "no webhook or policy blocks" in result.stdout
    assert "the likely cause is that the machine has lost its password" in result.stdout
    assert "cannot confirm" in result.stdout and "worker-2" not in result.stdout
    # Checked first: with no kubeconfig, kubectl would ask whatever is on localhost:8080.
    assert result.stdout.count("--kubeconfig=") == 2
    type_in(cluster, result.stdout, program, **nowhere)
    assert (cluster.hash_of("worker-1"), cluster.hash_of("worker-2")) == (None, OLD)


def test_without_a_name_it_points_to_the_node_that_is_down(cluster):
    join(cluster, "up", ready=True)
    join(cluster, "down")
    result = cluster.run("audit")
    assert "Not Ready: down.\n" in result.stdout
    assert result.stdout.endswith("run: nodepw-agent cluster audit down\n")


@pytest.mark.parametrize(
    ("node", "hash_text", "status", "code", "advice"),
    [
        ({"ready": True}, OLD, 0, "name-in-use", "Rename a second machine"),
        ({"ready": True}, "junk", 1, "corrupt-hash", "repair worker --from-node --yes"),
        ({}, "junk", 1, "corrupt-hash", "repair worker --yes"),
        ({}, None, 1, "missing-secret", "creates it at its next start"),
        (None, OLD, 1, "orphan-secret", "repair worker --yes"),
        (None, None, 1, "name-unknown", "kubectl get nodes"),
    ],
)
def test_each_state_of_a_name_has_one_cause(cluster, node, hash_text, status, code, advice):
    join(cluster, "bystander", "junk", ready=True)
    add_event(cluster, "bystander", 1, MISMATCH)
    if node is not None:
        cluster.add_node("worker", **node)
    if hash_text:
        cluster.add_password("worker", hash_text)
    result = cluster.run("audit", "worker", "--json")
    assert (result.status, result.codes) == (status, [code])
    assert advice in result.finding(code)["fix"]
    assert (result.json["nodes"], result.json["secrets"]) == (node is not None, bool(hash_text))


def test_gives_the_facts_as_json(cluster):
    join(cluster, "worker", annotations=report(survives_reboot=False))
    add_event(cluster, "worker", 1, MISMATCH, count=2)
    result = cluster.run("audit", "worker.node-password.rke2", "--json")
    [facts] = result.json["names"]
    created = cluster.password_secret("worker")["metadata"]["creationTimestamp"]
    assert facts["node"] == {"ready": False, "since": "2025-01-01T00:00:00Z"}
    assert facts["secrets"] == [{"name": "worker.node-password.rke2", "created": created}]
    assert (facts["events"], facts["report"]["survives"]["reboot"]) == (2, False)
    assert result.json["can_create"] is True
    assert "a reboot would lose its identity" in result.finding("secret-may-be-stale")["message"]


def test_a_host_name_from_a_log_finds_the_node_and_a_typo_is_only_suggested(cluster):
    for name in ("web-1.lab.example", "db-0123abcd", "storage-7"):
        join(cluster, name)
    result = cluster.run("audit", "web-1", "db", "stroage-7", "--json")
    fix = result.finding("secret-may-be-stale")["fix"]
    assert fix.endswith("repair web-1.lab.example db-0123abcd --yes")
    assert result.json["findings"][2]["message"].endswith("Did you mean storage-7?")


def test_says_what_else_may_keep_an_etcd_server_out(cluster):
    join(cluster, "cp-1", annotations={"etcd.k3s.cattle.io/node-name": "cp-1-0123abcd"})
    assert "etcd will still refuse its name" in cluster.run("audit", "cp-1").stdout


def test_offers_no_deletion_behind_a_dead_webhook(cluster):
    join(cluster, "worker")
    with cluster.webhook("secrets.lab.example", free_port()):
        result = cluster.run("audit", "worker")
    assert "The webhook secrets.lab.example " in result.stdout
    assert "Keep the Secret for now" in result.stdout
    assert "--yes" not in result.stdout and "delete secret" not in result.stdout


def test_sees_the_same_machine_under_a_name_that_was_not_asked_for(cluster):
    join(cluster, "old", systemUUID=MACHINE_A)
    join(cluster, "new", systemUUID=MACHINE_A, ready=True)
    assert (
        "new (Ready)" in cluster.run("audit", "old", "--json").finding("duplicate-node")["message"]
    )
