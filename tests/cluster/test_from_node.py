import signal

import pytest

from nodepw_agent.cluster.hashes import parse_hash
from tests.cluster.pods import (
    IMAGE,
    PODS,
    chart,
    container_in,
    ended,
    pods_in,
    service_account,
    statuses,
)
from tests.cluster.samples import NEW, OLD, ON_KUBERNETES, actions, join, messages, report
from tests.support.kubernetes import RBAC
from tests.support.node import PASSWORD
from tests.support.parts import free_port, wait_until

pytestmark = ON_KUBERNETES
FROM_NODE = ("repair", "worker", "--from-node")
WITH_IMAGE = (*FROM_NODE, "--image", IMAGE, "--yes", "--json")


@pytest.fixture(autouse=True)
def no_pod_is_left(cluster):
    join(cluster, "worker", ready=True, annotations=report(accepted=False))
    with service_account(cluster):
        yield
    assert pods_in(cluster) == []


def test_puts_the_hash_that_the_node_gives_in_its_secret(cluster, node):
    node.write(PASSWORD, "the-live-password\n")
    with chart(cluster), statuses(cluster, {"worker": ended(node.ok("hash").stdout)}) as pods:
        result = cluster.run(*FROM_NODE, "--yes", "--json")
    assert (result.status, result.codes, actions(result)) == (0, [], {"worker": "replace"})
    assert parse_hash(cluster.hash_of("worker")).matches("the-live-password")
    [spec] = [pod["spec"] for pod in pods]
    [container] = spec["containers"]
    assert (container["image"], container["imagePullPolicy"]) == (IMAGE, "Never")
    assert spec["imagePullSecrets"] == [{"name": "pull"}]
    assert [volume["name"] for volume in spec["volumes"]] == ["host"], "it has no token"


def test_starts_no_pod_without_yes_or_when_the_secret_could_not_be_created(cluster):
    with chart(cluster), statuses(cluster, {"worker": ended(NEW)}) as pods:
        plan = cluster.run(*FROM_NODE)
        with cluster.webhook("secrets.lab.example", free_port()):
            blocked = cluster.run(*FROM_NODE, "--yes", "--json")
    assert f"Each pod is privileged, and runs {IMAGE} in kube-system." in plan.stdout
    assert (plan.status, blocked.codes) == (0, ["webhook-blocks-secret"])
    assert (list(pods), cluster.hash_of("worker")) == ([], OLD)


def test_a_node_that_gives_no_hash_keeps_its_secret_and_holds_up_no_other(cluster):
    failures = {
        "a": (ended("error: This node has no password.\n", 1), "status 1: error: This node has no"),
        "b": (ended(NEW[:-42]), "gave no usable hash. The hash is not whole"),
        "c": (ended(""), "it is empty"),
        "d": (container_in("waiting", reason="ErrImageNeverPull"), "cannot start: ErrImageNever"),
        "e": ({"phase": "Failed", "reason": "OutOfpods"}, "failed: OutOfpods"),
    }
    for name in failures:
        join(cluster, name, ready=True)
    by_node = {name: status for name, (status, _) in failures.items()}
    with statuses(cluster, {**by_node, "worker": ended(NEW)}):
        result = cluster.run(*WITH_IMAGE, *failures)
    assert (result.status, cluster.hash_of("worker")) == (1, NEW)
    for name, message in zip(failures, messages(result, "hash-pod-failed"), strict=True):
        assert failures[name][1] in message
        assert (actions(result)[name], cluster.hash_of(name)) == ("refuse", OLD)


def test_takes_no_hash_from_another_pod_of_the_same_name(cluster):
    with cluster.start(*WITH_IMAGE) as process:
        (ours,) = wait_until(lambda: pods_in(cluster))
        name = ours["metadata"]["name"]
        process.send_signal(signal.SIGSTOP)
        cluster.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        other = cluster.call("POST", PODS, {"metadata": {"name": name}, "spec": ours["spec"]})
        status = {**other["status"], **ended(NEW)}
        cluster.call("PUT", f"{PODS}/{name}/status", {**other, "status": status})
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 1
        assert "was deleted by something else" in process.stdout.read()
    assert cluster.hash_of("worker") == OLD


def test_gives_up_on_a_pod_that_never_starts(cluster):
    result = cluster.run(*WITH_IMAGE, "--timeout", "1")
    assert "within --timeout. It was at: Pending" in result.finding("hash-pod-failed")["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_deletes_its_pod_when_interrupted(cluster, number):
    with cluster.start(*WITH_IMAGE) as process:
        wait_until(lambda: pods_in(cluster))
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        assert "Interrupted after 0 of 1 change" in process.stdout.read()
    assert (pods_in(cluster), cluster.hash_of("worker")) == ([], OLD)


def test_says_how_to_delete_a_pod_that_it_may_not(cluster):
    rule = {"apiGroups": [""], "resources": ["*"], "verbs": ["get", "list", "create"]}
    secrets = {**rule, "resources": ["secrets"], "verbs": ["delete"]}
    named = {"metadata": {"name": "no-pod-deletion"}}
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "no-pod-deletion"},
        "subjects": [{"kind": "User", "name": "reader"}],
    }
    with (
        cluster.created(f"{RBAC}/clusterroles", {**named, "rules": [rule, secrets]}),
        cluster.created(f"{RBAC}/clusterrolebindings", {**named, **binding}),
        statuses(cluster, {"worker": ended(NEW)}),
    ):
        wait_until(lambda: cluster.run("status", "--context=reader", "--json").json["nodes"])
        result = cluster.run(*WITH_IMAGE, "--context=reader")
    [pod] = pods_in(cluster)
    cluster.call("DELETE", f"{PODS}/{pod['metadata']['name']}?gracePeriodSeconds=0")
    assert f"delete pod {pod['metadata']['name']}" in result.finding("hash-pod-left")["fix"]
    assert (result.status, cluster.hash_of("worker")) == (0, NEW)


def test_refuses_a_node_that_could_run_no_pod(cluster):
    join(cluster, "down")
    result = cluster.run("repair", "down", "dwon", "--from-node", "--image=x", "--yes", "--json")
    assert (result.status, result.codes) == (1, ["node-not-ready", "name-unknown"])
    assert result.finding("node-not-ready")["fix"].endswith("cluster repair down --yes")


def test_does_not_guess_the_image(cluster):
    assert "--image" in cluster.run(*FROM_NODE, "--json").finding("image-unknown")["fix"]
    with chart(cluster, "default"):
        elsewhere = cluster.run(*FROM_NODE, "--yes", "--json")
    assert elsewhere.finding("image-unknown")["fix"].endswith("--namespace default")
    with chart(cluster), chart(cluster, name="other", image="other:2"):
        several = cluster.run(*FROM_NODE, "--yes", "--json")
    assert f"other:2, {IMAGE}" in several.finding("image-unknown")["message"]


def test_says_that_pod_security_forbids_the_pod(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    account = {"metadata": {"name": "default"}}
    cluster.call("POST", "/api/v1/namespaces/strict/serviceaccounts", account)
    result = cluster.run(*WITH_IMAGE, "--namespace", "strict")
    assert "violates PodSecurity" in result.finding("hash-pod-refused")["message"]
