"""autoRepair on a real API server, with the account and the policy that Helm has installed."""

import json
import signal
import time

import pytest
import requests

from nodepw_agent.cluster.node_events import DELETED, HELD_BACK
from tests.cluster.gateway import forwarding
from tests.cluster.samples import NEW, OLD, ON_KUBERNETES, join
from tests.fleet.artifacts import CHART, helm
from tests.fleet.repair_pod import new_token, repair_pod, repair_template
from tests.support.kubernetes import EVENTS, NODES, SECRETS, reply
from tests.support.parts import free_port, wait_until
from tests.support.supervisor import Supervisor

pytestmark = ON_KUBERNETES
NAMESPACE = "restricted"
QUICK = {"downFor": "2s", "maxDown": "100%"}


@pytest.fixture(scope="module", autouse=True)
def account(api_server):
    """Gives a way to send a request as autoRepair's account."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    api_server.call(
        "POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}}
    )
    where, env = f"--namespace={NAMESPACE}", api_server.environment()
    values = "--set=installHook=false,autoRepair.enabled=true"
    helm("install", "nodepw-agent", CHART, where, values, env=env)
    session = requests.Session()
    session.trust_env, session.verify = False, str(api_server.certificate)
    session.headers["Authorization"] = f"Bearer {new_token(api_server, NAMESPACE)}"

    def send(method, path, body=None):
        return session.request(method, api_server.url + path, json=body, timeout=60)

    wait_until(lambda: "autoRepair may" in send("POST", f"{SECRETS}?dryRun=All", named("x")).text)
    yield send
    helm("uninstall", "nodepw-agent", where, env=env)


def named(name):
    return {"metadata": {"name": name}}


def events(cluster, reason):
    found = cluster.call("GET", f"{EVENTS}?fieldSelector=reason={reason}")["items"]
    return sorted(each["involvedObject"]["name"] for each in found)


def let_a_later_outage_pass(cluster, pod, name="witness", **about):
    """Whatever was due before this node went down has been dealt with on return."""
    join(cluster, name, **about)
    pod.wait_for(f"Deleted {name}.")


def test_the_pod_passes_the_restricted_level(cluster):
    pod = {"metadata": {"name": "pod"}, "spec": repair_template()["spec"]}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods?dryRun=All"
    cluster.call("POST", path, pod)
    pod["spec"]["hostNetwork"] = True
    assert "violates PodSecurity" in cluster.request("POST", path, pod).text


def test_its_account_can_read_or_change_no_other_secret(cluster, account):
    join(cluster, "worker")
    others = ("database", "worker.node-password.rke2.copy", "worker-node-password-rke2")
    for name in others:
        cluster.add_secret(name, {"password": "private"})
    before, password = cluster.versions(), f"{SECRETS}/worker.node-password.rke2"
    by_role = [
        *(
            ("GET", path)
            for path in (SECRETS, f"{SECRETS}?watch=1", password, f"{SECRETS}/database")
        ),
        *((method, f"{SECRETS}/database") for method in ("PUT", "PATCH")),
        ("DELETE", SECRETS),
        ("DELETE", "/api/v1/namespaces/default/secrets/worker.node-password.rke2"),
        ("DELETE", f"{NODES}/worker"),
    ]
    for request in by_role:
        answer = account(*request)
        assert answer.status_code == 403 and "cannot" in answer.text, request

    # Each of these would have the API server answer with the Secret's data.
    queries = ("?dryRun=All&propagationPolicy=Orphan", "?propagationPolicy=Foreground")
    queries += ("?dryRun=All&orphanDependents=true",)
    by_policy = [
        *(("DELETE", f"{SECRETS}/{name}{query}") for name in others for query in ("", *queries)),
        *(("DELETE", password + query) for query in queries),
        ("DELETE", password, {"propagationPolicy": "Orphan"}),
        ("POST", SECRETS, named("new")),
        ("POST", f"{SECRETS}?dryRun=All", named("new")),
        ("POST", SECRETS, named("new.node-password.rke2")),
    ]
    for request in by_policy:
        answer = account(*request)
        assert answer.status_code == 403 and "autoRepair may" in answer.text, request
    assert cluster.versions() == before

    assert account("POST", f"{SECRETS}?dryRun=All", named("new.node-password.k3s")).ok
    assert account("DELETE", password).json()["kind"] == "Status"
    assert cluster.hash_of("worker") is None


def test_it_frees_the_names_of_down_and_deleted_agents_and_of_no_others(cluster):
    pool = {"labels": {"pool": "vms"}}
    server = {"labels": {"pool": "vms", "node-role.kubernetes.io/control-plane": "true"}}
    for name in ("down", "ready", "reporting", "deleted", "relabelled"):
        join(cluster, name, ready=name != "down", **pool)
    cluster.set_ready("reporting", "False")
    join(cluster, "server", **server)
    join(cluster, "deleted-server", **server)
    join(cluster, "other-pool")
    cluster.add_password("joining", OLD)
    with repair_pod(cluster, NAMESPACE, selector="pool=vms", **QUICK) as pod:
        # Its Node says that it has been down for years.
        assert cluster.hash_of("down") == OLD
        for name in ("deleted", "deleted-server"):
            cluster.call("DELETE", f"{NODES}/{name}")
        relabelled = cluster.call("GET", f"{NODES}/relabelled")
        relabelled["metadata"]["labels"] = {}
        cluster.call("PUT", f"{NODES}/relabelled", relabelled)
        let_a_later_outage_pass(cluster, pod, **pool)
        wait_until(lambda: events(cluster, DELETED) == ["deleted", "down", "witness"])
        pod.process.terminate()
        assert pod.process.wait(30) == 128 + signal.SIGTERM
    left = {
        each["metadata"]["name"].split(".")[0] for each in cluster.call("GET", SECRETS)["items"]
    }
    kept = {"ready", "reporting", "relabelled", "server", "deleted-server", "other-pool", "joining"}
    assert left == kept
    assert not pod.said("Holding back")


def test_the_same_machine_returns_and_its_new_secret_stays_until_its_next_outage(cluster, tmp_path):
    supervisor = Supervisor(tmp_path).keeping_secrets_in(cluster)
    cluster.add_node("worker")
    assert supervisor.accepts("worker", "its own")
    with repair_pod(cluster, NAMESPACE, **QUICK) as pod:
        pod.wait_for("Deleted worker.")
        assert supervisor.accepts("worker", "its own")
        let_a_later_outage_pass(cluster, pod)
    with repair_pod(cluster, NAMESPACE, **QUICK) as pod:  # A restart is no new outage.
        pod.wait_for("Keeping the Secret of worker")
        assert not supervisor.accepts("worker", "another machine's")
        cluster.set_ready("worker", "True")
        cluster.set_ready("worker", "Unknown")
        pod.wait_for("Deleted worker.")


def test_a_pool_that_is_mostly_down_keeps_its_secrets_until_it_is_back(cluster):
    for name in "abcde":
        join(cluster, name, ready=name in "de")
    with repair_pod(cluster, NAMESPACE, downFor="2s") as pod:
        wait_until(lambda: events(cluster, HELD_BACK) == [*"abc"])
        assert len(pod.said("3 of 5 agents are down")) == 3
        assert [cluster.hash_of(name) for name in "abc"] == [OLD] * 3
        cluster.set_ready("c", "True")
        pod.wait_for("Deleted", times=2)
    assert [cluster.hash_of(name) for name in "abc"] == [None, None, OLD]


def test_a_dead_webhook_stops_it_until_that_is_mended(cluster):
    with repair_pod(cluster, NAMESPACE, **QUICK) as pod:
        cluster.add_password("worker", OLD)
        with cluster.webhook("secrets.lab.example", free_port()):
            cluster.add_node("worker")
            wait_until(lambda: events(cluster, HELD_BACK) == ["worker"])
            assert pod.said("The webhook secrets.lab.example")
            assert cluster.hash_of("worker") == OLD
        pod.wait_for("Deleted worker.")


def status(code, reason):
    return {"kind": "Status", "code": code, "reason": reason, "message": reason}


def test_it_outlasts_faults_and_a_new_token_and_deletes_nothing_on_stale_knowledge(cluster):
    expired = json.dumps({"type": "ERROR", "object": status(410, "Expired")}).encode() + b"\n"
    faults, tokens = [], []

    def intercept(request):
        tokens.append(request.headers["Authorization"].removeprefix("Bearer "))
        if is_failed := bool(faults) and "watch=" in request.path:
            faults.pop(0)(request)
        return is_failed

    def come_back_unseen(request):
        """For longer than --down-for, the watch is silent."""
        cluster.set_ready("back", "True")
        time.sleep(7)
        reply(request, 200, b"")

    join(cluster, "back", ready=True)
    with (
        forwarding(cluster, intercept) as (port, _),
        repair_pod(cluster, NAMESPACE, port, **QUICK) as pod,
    ):
        faults.append(lambda request: reply(request, 429, b"", headers={"Retry-After": "1"}))
        pod.wait_for("answers again")
        assert len(pod.said("Watching")) == 1  # A busy server is not asked for all the Nodes.
        faults.append(lambda request: reply(request, 200, expired))
        pod.wait_for("answers again", times=2)

        cluster.set_ready("back", "Unknown")
        faults += [lambda request: request.connection.close(), come_back_unseen]
        pod.wait_for("1 down")
        wait_until(lambda: not faults)
        pod.renew(token := new_token(cluster, NAMESPACE))
        let_a_later_outage_pass(cluster, pod)
        assert tokens[0] != tokens[-1] == token
    assert (cluster.hash_of("back"), pod.said("back.")) == (OLD, [])


def test_by_kubectl_it_only_tells_without_yes_and_takes_orphans_with_it(cluster):
    join(cluster, "worker")
    cluster.add_password("orphan", NEW)
    watch, before = ("repair", "--watch", "--down-for=1s", "--orphans"), cluster.versions()
    for options, verb in (((), "Would delete"), (("--yes",), "Deleted")):
        assert cluster.versions() == before
        with cluster.start(*watch, *options) as process:
            told = (line for line in process.stderr if line.startswith(verb))
            assert {next(told).removeprefix(verb).split(".")[0] for _ in "12"} == {
                " worker",
                " orphan",
            }
    assert cluster.call("GET", SECRETS)["items"] == []


def test_a_server_whose_node_is_deleted_does_not_become_an_orphan_to_take(cluster):
    join(cluster, "cp-2", labels={"node-role.kubernetes.io/control-plane": "true"})
    with cluster.start("repair", "--watch", "--down-for=1s", "--orphans", "--yes") as process:
        next(line for line in process.stderr if line.startswith("Watching"))
        cluster.call("DELETE", "/api/v1/nodes/cp-2")
        for witness in ("first", "second"):  # Each takes the whole wait.
            cluster.add_password(witness, NEW)
            assert witness in next(line for line in process.stderr if line.startswith("Deleted"))
    assert cluster.hash_of("cp-2")
