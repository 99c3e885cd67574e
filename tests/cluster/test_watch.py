"""autoRepair on a real API server, with the account and the policy that Helm has installed.

Nodes and Secrets are backdated, so that the chart's default of ten minutes needs no waiting.
"""

import base64
import itertools
import json
import re
import shutil
import signal
import threading
import time

import pytest

from nodepw_agent.cluster.lending import LEDGER
from nodepw_agent.cluster.repair import DELETED, HELD_BACK, PUT_BACK
from tests.cluster.gateway import forwarding
from tests.cluster.lending import (
    NAMESPACE,
    OURS,
    SERVER,
    auto_repair_installed,
    events,
    ledger,
    long_down,
    with_copies,
)
from tests.cluster.samples import NEW, OLD, ON_KUBERNETES, OTHER, join, quick_hash
from tests.pod.repair_pod import new_token, repair_pod, repair_template
from tests.support.kubernetes import NODES, RBAC, SECRETS, reply
from tests.support.parts import free_port, wait_until
from tests.support.supervisor import Supervisor

pytestmark = ON_KUBERNETES
QUICK = {"downFor": "2s"}


@pytest.fixture(scope="module", autouse=True)
def account(api_server):
    with auto_repair_installed(api_server) as send:
        yield send


@pytest.fixture
def supervisor(cluster, tmp_path):
    return Supervisor(tmp_path).keeping_secrets_in(cluster)


def let_a_later_outage_pass(cluster, pod, name="witness", **about):
    """With QUICK, whatever was due before this node went down has been dealt with on return."""
    time.sleep(1)  # The cluster's times are in whole seconds.
    join(cluster, name, **about)
    pod.wait_for(f"Deleted {name}.")


def relabel(cluster, name, labels):
    node = cluster.call("GET", f"{NODES}/{name}")
    node["metadata"]["labels"] = labels
    cluster.call("PUT", f"{NODES}/{name}", node)


def test_the_pod_passes_the_restricted_level(cluster):
    pod = {"metadata": {"name": "pod"}, "spec": repair_template()["spec"]}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods?dryRun=All"
    cluster.call("POST", path, pod)
    pod["spec"]["hostNetwork"] = True
    assert "violates PodSecurity" in cluster.request("POST", path, pod).text


def test_a_node_that_returns_gets_its_secret_back_and_keeps_its_name(cluster, supervisor):
    own = quick_hash("its own")
    node = long_down(cluster, "paused", own, spec={"providerID": "hcloud://1001"})
    long_down(cluster, "recent", ready=True)
    with repair_pod(cluster, NAMESPACE, until="Deleted paused.") as pod:
        assert (cluster.hash_of("paused"), with_copies(cluster)) == (None, ["paused"])
        cluster.set_ready("recent", "Unknown", minutes_ago=9)
        cluster.set_ready("paused", "True")
        wait_until(lambda: cluster.hash_of("paused") and not with_copies(cluster), 15)
        pod.wait_for("recent has been down")
        pod.process.terminate()
        assert pod.process.wait(30) == 128 + signal.SIGTERM
    assert not supervisor.accepts("paused", "another machine's")
    assert supervisor.accepts("paused", "its own")
    secret = cluster.password_secret("paused")
    assert (secret["type"], secret["immutable"]) == ("rke2.cattle.io/node-password", True)
    assert secret["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"]
    assert list(events(cluster, PUT_BACK)) == list(events(cluster, DELETED)) == ["paused"]
    assert re.search("hcloud://1001.* Deleting the Node avoids", events(cluster, DELETED)["paused"])

    moment = r"\d{4}-\d\d-\d\dT\d\d:\d(\d:\d\d)Z"
    assert all(re.match(moment, line) for line in pod.lines)
    (line,) = pod.said("recent has been down")
    down, free = re.search(f"since {moment}. Its name will be free at {moment}", line).groups()
    assert (down, cluster.hash_of("recent")) == (free, OLD)  # Ten minutes apart.
    assert own.split(":")[-1] not in "".join(pod.lines)


def test_a_whole_pool_is_replaced_and_so_is_a_replacement(cluster, supervisor):
    pool = [f"vm-{number}" for number in range(70)]  # More than one round takes.
    cluster.each(lambda name: long_down(cluster, name), ["long-dead", *pool])
    long_down(cluster, "later", ready=True)
    with repair_pod(cluster, NAMESPACE) as pod:
        pod.wait_for("Deleted", times=71)
        for name in pool:
            cluster.add_password(name, NEW)
            cluster.set_ready(name, "True", bootID="second")
        wait_until(lambda: with_copies(cluster) == ["long-dead"])
        assert {cluster.hash_of(name) for name in pool} == {NEW}

        cluster.backdate("vm-0")
        for name in ("vm-0", "later"):
            cluster.set_ready(name, "Unknown", minutes_ago=10)
        pod.wait_for("Deleted", times=73)
        assert supervisor.accepts("vm-0", "a third") and supervisor.accepts("later", "a second")


def test_a_name_that_is_lent_again_in_one_outage_goes_back_to_the_machine_that_reports(cluster):
    for name in ("old-returns", "new-arrives"):
        long_down(cluster, name)
    with repair_pod(cluster, NAMESPACE, **QUICK) as pod:
        for times, newcomer in ((2, OTHER), (4, NEW)):
            pod.wait_for("Deleted", times)
            for name in ("old-returns", "new-arrives"):
                cluster.add_password(name, newcomer)
        pod.wait_for("Deleted", times=6)
        assert len(with_copies(cluster)) == 4  # A machine that keeps failing does not fill it.
        cluster.set_ready("old-returns", "True")
        cluster.set_ready("new-arrives", "False", bootID="third")
        wait_until(lambda: not with_copies(cluster))
    assert (cluster.hash_of("old-returns"), cluster.hash_of("new-arrives")) == (OLD, NEW)


def test_a_newcomer_whose_secret_the_server_could_not_create_is_not_given_the_old_one(cluster):
    def refuse_to_create(asked):
        return "down" if asked["operation"] == "CREATE" else None

    long_down(cluster, "worker")
    with repair_pod(cluster, NAMESPACE, until="Deleted worker.", **QUICK) as pod:
        with cluster.admission(refuse_to_create):
            cluster.set_ready("worker", "True", bootID="second")  # The server let it in unchecked.
            pod.wait_for("Holding back for worker")
        time.sleep(5)  # Until the server's next try.
        assert cluster.hash_of("worker") is None
        cluster.add_password("worker", NEW)
        wait_until(lambda: not with_copies(cluster))
    assert cluster.hash_of("worker") == NEW


def break_at_request(cluster, number, kills, counts=lambda request: True):
    """Run until the API server has carried out that request, whose answer is then lost.

    False if the first round has fewer requests. A watcher that is not killed sees the Node return.
    """
    counter, is_broken = itertools.count(1), threading.Event()

    def loses_answer(request):
        is_lost = counts(request) and next(counter) == number
        if is_lost and kills:
            pod.process.kill()
        if is_lost:
            is_broken.set()
        return is_lost

    with (
        forwarding(cluster, lambda _: False, loses_answer=loses_answer) as (port, _),
        repair_pod(cluster, NAMESPACE, port, until=None, **({} if kills else QUICK)) as pod,
    ):
        wait_until(lambda: is_broken.is_set() or pod.said("Ready."))
        if not kills:
            cluster.set_ready("worker", "True")
            pod.wait_for("Ready.")
            wait_until(lambda: cluster.hash_of("worker") == OLD, 15)
    return is_broken.is_set()


def fresh_starts(cluster, task):
    """Gives 1, 2, 3..., each time with the cluster as it is just before that task."""
    long_down(cluster, "worker")
    if task == "put back":
        with repair_pod(cluster, NAMESPACE, until="Deleted"):
            cluster.set_ready("worker", "True")
        ours = cluster.call("GET", OURS)
        del ours["metadata"]["resourceVersion"]
    for number in itertools.count(1):
        cluster.call("DELETE", SECRETS)
        if task == "put back":
            cluster.call("POST", SECRETS, ours)
        else:
            cluster.add_password("worker", OLD)
            cluster.backdate("worker")
            cluster.set_ready("worker", "Unknown", minutes_ago=10)
        yield number


@pytest.mark.parametrize("task", ["lend", "put back"])
def test_a_kill_at_any_request_loses_no_secret(cluster, task):
    recovered = set()
    for number in fresh_starts(cluster, task):
        if not break_at_request(cluster, number, kills=True):
            break
        # A new watcher knows only what the cluster shows, so each such state needs one trial.
        if (left := (cluster.hash_of("worker"), len(with_copies(cluster)))) not in recovered:
            cluster.set_ready("worker", "True")
            with repair_pod(cluster, NAMESPACE, until="Ready."):
                assert cluster.hash_of("worker") == OLD, number
            recovered.add(left)
    assert recovered == {(OLD, 0), (OLD, 1), (None, 1)}


@pytest.mark.parametrize("task", ["lend", "put back"])
def test_a_lost_answer_to_any_write_loses_no_secret(cluster, task):
    def is_write(request):
        return request.command != "GET" and "dryRun" not in request.path

    # Each task writes the ledger, the node's Secret and an Event.
    for number in itertools.islice(fresh_starts(cluster, task), 3):
        assert break_at_request(cluster, number, kills=False, counts=is_write)


def test_a_slow_delete_that_lands_after_the_node_is_back_is_undone_by_another_watcher(cluster):
    has_begun, may_end = threading.Event(), threading.Event()

    def hold_the_delete(asked):
        if asked["name"].startswith("worker") and not asked["dryRun"] and not may_end.is_set():
            has_begun.set()
            may_end.wait(9)

    long_down(cluster, "worker")
    with cluster.admission(hold_the_delete), repair_pod(cluster, NAMESPACE, **QUICK) as first:
        assert has_begun.wait(30)
        first.process.send_signal(signal.SIGSTOP)
        cluster.set_ready("worker", "True")
        with repair_pod(cluster, NAMESPACE, until="Ready.", **QUICK) as second:
            may_end.set()
            second.wait_for("Put back worker.")
            first.process.send_signal(signal.SIGCONT)
            first.wait_for("Ready.")
            wait_until(lambda: not with_copies(cluster))
    assert cluster.hash_of("worker") == OLD


def test_a_slow_api_server_only_delays_it(cluster):
    slow = [6]  # For one dry run. Every other request takes half a second.

    def delay(request):
        time.sleep(slow.pop() if slow and request.command == "DELETE" else 0.5)

    long_down(cluster, "worker")
    with forwarding(cluster, delay) as (port, _), repair_pod(cluster, NAMESPACE, port) as pod:
        pod.wait_for("Ready.")
    assert (cluster.hash_of("worker"), with_copies(cluster)) == (None, ["worker"])


def test_it_frees_the_names_of_down_and_deleted_agents_and_of_no_others(cluster):
    pool = {"labels": {"pool": "vms"}}
    for name in ("down", "lent-and-left"):
        long_down(cluster, name, **pool)
    for name in ("ready", "reporting", "deleted", "left", "left-and-deleted"):
        long_down(cluster, name, ready=True, **pool)
    cluster.set_ready("reporting", "False")
    for name in ("server", "deleted-server"):
        long_down(cluster, name, labels={"pool": "vms", **SERVER})
    long_down(cluster, "other-pool")
    cluster.add_password("joining", OLD)
    with repair_pod(cluster, NAMESPACE, until="Ready.", selector="pool=vms", **QUICK) as pod:
        for name in ("left", "left-and-deleted", "lent-and-left"):
            relabel(cluster, name, {})
        for name in ("deleted", "deleted-server", "left-and-deleted"):
            cluster.call("DELETE", f"{NODES}/{name}")
        cluster.set_ready("left", "Unknown", minutes_ago=10)
        cluster.set_ready("lent-and-left", "True")
        pod.wait_for("Deleted deleted.")
        let_a_later_outage_pass(cluster, pod, **pool)
        freed = {"deleted", "down", "lent-and-left", "witness"}
        wait_until(lambda: set(events(cluster, DELETED)) == freed)
    left = {
        each["metadata"]["name"].split(".")[0] for each in cluster.call("GET", SECRETS)["items"]
    }
    kept = {"ready", "reporting", "left", "left-and-deleted", "lent-and-left", "other-pool"}
    assert left == {*kept, "server", "deleted-server", "joining", LEDGER}
    assert with_copies(cluster) == ["down", "witness"] and not pod.said("Holding back")


def test_a_servers_new_node_that_has_no_role_yet_is_no_agents(cluster):
    for name in ("server", "now-an-agent"):
        long_down(cluster, name, labels=SERVER)
    with repair_pod(cluster, NAMESPACE, until="Ready."):
        for name, arguments in (("server", None), ("now-an-agent", ["agent"])):
            cluster.call("DELETE", f"{NODES}/{name}")
            cluster.add_node(name, args=arguments)
    with repair_pod(cluster, NAMESPACE, until="Ready."):  # It has not seen the old Nodes.
        assert (cluster.hash_of("server"), cluster.hash_of("now-an-agent")) == (OLD, None)
    assert ledger(cluster)["servers"] == ["server"]
    by_hand = cluster.run("repair", "--down-for=1m", "server", "--json")
    assert by_hand.json["steps"] == []


def test_a_node_that_is_deleted_while_lent_loses_its_copy(cluster):
    long_down(cluster, "worker")
    with repair_pod(cluster, NAMESPACE, until="Ready."):
        assert with_copies(cluster) == ["worker"]
    cluster.call("DELETE", f"{NODES}/worker")
    with repair_pod(cluster, NAMESPACE, until="Ready."):
        assert cluster.call("GET", SECRETS)["items"] == []


def test_max_down_counts_only_agents_whose_secret_is_in_place(cluster):
    cluster.add_node("long-dead")
    for name in "abcd":
        long_down(cluster, name, ready=name == "d")
    with repair_pod(cluster, NAMESPACE, maxDown="40%", **QUICK) as pod:
        wait_until(lambda: set(events(cluster, HELD_BACK)) == {*"abc"})
        assert len(pod.said("3 of 5 agents are down")) == 3
        assert [cluster.hash_of(name) for name in "abc"] == [OLD] * 3
        cluster.set_ready("c", "True")
        pod.wait_for("Deleted", times=2)
        cluster.set_ready("d", "Unknown")
        pod.wait_for("Deleted d.")
    assert [cluster.hash_of(name) for name in "abcd"] == [None, None, OLD, None]


def test_a_dead_webhook_stops_it_and_makes_it_not_ready_until_that_is_mended(cluster):
    cluster.add_password("worker", OLD)
    with repair_pod(cluster, NAMESPACE, until="Ready.", **QUICK) as pod:
        assert pod.is_ready()
        with cluster.webhook("secrets.lab.example", free_port()):
            pod.wait_for("Not ready: The webhook secrets.lab.example")  # Before any node needs it.
            cluster.add_node("worker")
            wait_until(lambda: list(events(cluster, HELD_BACK)) == ["worker"])
            assert (cluster.hash_of("worker"), pod.is_ready()) == (OLD, False)
        pod.wait_for("Deleted worker.")
        wait_until(pod.is_ready)


def test_it_is_not_ready_without_its_rights(cluster):
    path = f"{RBAC}/namespaces/kube-system/rolebindings"
    binding = cluster.call("GET", name := f"{path}/nodepw-agent-repair.{NAMESPACE}.secrets")
    del binding["metadata"]["resourceVersion"]
    with repair_pod(cluster, NAMESPACE, until="Ready.", **QUICK) as pod:
        cluster.call("DELETE", name)
        try:
            pod.wait_for("is forbidden")
            assert not pod.is_ready()
        finally:
            cluster.call("POST", path, binding)
        wait_until(pod.is_ready)


@pytest.mark.parametrize("why", ["it is full", "it is damaged", "immutable"])
def test_nothing_is_deleted_if_no_copy_can_be_set_aside(cluster, why):
    long_down(cluster, "worker")
    empty = {"format": 1, "copies": [], "servers": ["x" * ((1 << 20) - 99 if "full" in why else 1)]}
    content = b"[" if "damaged" in why else json.dumps(empty).encode()
    data = {"lent.json": base64.b64encode(content).decode()}
    ours = {"metadata": {"name": LEDGER}, "data": data, "immutable": why == "immutable"}
    cluster.call("POST", SECRETS, ours)
    with repair_pod(cluster, NAMESPACE, until="Not ready", **QUICK) as pod:
        by_hand = cluster.run("repair", "--down-for=1m", "--yes", "--json")
        assert why in by_hand.finding("copies-unusable")["message"] and pod.said(why)
        assert (cluster.hash_of("worker"), pod.is_ready()) == (OLD, False)
        cluster.call("DELETE", OURS)
        pod.wait_for("Deleted worker.")


def test_a_dry_run_only_says_what_it_would_do(cluster):
    long_down(cluster, "worker")
    long_down(cluster, "server", labels=SERVER)
    before = cluster.versions()
    with repair_pod(cluster, NAMESPACE, until="Ready.", dryRun=True) as pod:
        assert len(pod.said("Would delete worker.")) == 1
    assert cluster.versions() == before


def test_it_outlasts_faults_and_a_new_token(cluster):
    gone = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}
    expired = json.dumps({"type": "ERROR", "object": gone}).encode() + b"\n"
    faults = [
        lambda request: reply(request, 429, b"", headers={"Retry-After": "1"}),
        lambda request: reply(request, 200, expired),
        lambda request: request.connection.close(),
    ]
    tokens = []

    def intercept(request):
        tokens.append(request.headers["Authorization"].removeprefix("Bearer "))
        if is_failed := bool(faults) and "watch=" in request.path:
            faults.pop(0)(request)
        return is_failed

    with (
        forwarding(cluster, intercept) as (port, _),
        repair_pod(cluster, NAMESPACE, port, **QUICK) as pod,
    ):
        pod.wait_for("Not ready", times=3)
        pod.renew(token := new_token(cluster, NAMESPACE))
        let_a_later_outage_pass(cluster, pod)
        assert tokens[0] != tokens[-1] == token and pod.is_ready()


def test_after_an_etcd_restore_it_sees_the_nodes_as_they_are(cluster, tmp_path):
    """One watcher is told to wait, one gets watches that show nothing, and one is paused."""
    is_restoring = threading.Event()

    def ask_to_wait(request):
        if is_away := is_restoring.is_set():
            reply(request, 429, b"", headers={"Retry-After": "1"})
        return is_away

    def show_nothing(request):
        if is_away := is_restoring.is_set():
            empty = {"kind": "NodeList", "metadata": {"resourceVersion": "999999999"}}
            time.sleep(1)
            reply(request, 200, b"" if "watch=" in request.path else json.dumps(empty).encode())
        return is_away

    long_down(cluster, "worker")
    with cluster.stopped() as etcd:
        shutil.copytree(etcd, tmp_path / "snapshot")
    for _ in range(50):  # So that the watchers' revision lies in the restored cluster's future.
        cluster.set_ready("worker", "True")
    settings = {"until": "Ready.", "dryRun": True, **QUICK}
    with (
        forwarding(cluster, ask_to_wait) as (waiting, _),
        forwarding(cluster, show_nothing) as (silent, _),
        repair_pod(cluster, NAMESPACE, waiting, **settings) as first,
        repair_pod(cluster, NAMESPACE, silent, **settings) as second,
        repair_pod(cluster, NAMESPACE, **settings) as third,
    ):
        is_restoring.set()
        time.sleep(1.5)
        third.process.send_signal(signal.SIGSTOP)
        with cluster.stopped() as etcd:
            shutil.rmtree(etcd)
            shutil.copytree(tmp_path / "snapshot", etcd)
        is_restoring.clear()
        third.process.send_signal(signal.SIGCONT)
        for pod in (first, second, third):
            pod.wait_for("Would delete worker.")


def told(process, verb):
    return next(line for line in process.stderr if line.partition(" ")[2].startswith(verb))


def test_by_kubectl_it_only_tells_without_yes_and_takes_orphans_with_it(cluster):
    join(cluster, "worker")
    cluster.add_password("orphan", NEW)
    watch, before = ("repair", "--watch", "--down-for=1s", "--orphans"), cluster.versions()
    for options, verb in (((), "Would delete"), (("-y",), "Deleted")):
        assert cluster.versions() == before
        with cluster.start(*watch, *options) as process:
            lines = told(process, verb) + told(process, verb)
            assert f"{verb} worker." in lines and f"{verb} orphan." in lines
    assert [each["metadata"]["name"] for each in cluster.call("GET", SECRETS)["items"]] == [LEDGER]


def test_a_server_whose_node_is_deleted_does_not_become_an_orphan_to_take(cluster):
    join(cluster, "cp-2", labels=SERVER)
    with cluster.start("repair", "--watch", "--down-for=1s", "--orphans", "--yes") as process:
        told(process, "Watching")
        cluster.call("DELETE", "/api/v1/nodes/cp-2")
        for witness in ("first", "second"):  # Each takes the whole wait.
            cluster.add_password(witness, NEW)
            assert witness in told(process, "Deleted")
    assert cluster.hash_of("cp-2")
