"""`cluster repair --down-for` lends the names for a while, and `--put-back` ends any loan."""

import json
import signal
import threading
import time
from pathlib import Path

import pytest

from nodepw_agent.cluster.repair import DELETED, PUT_BACK
from tests.cluster.gateway import forwarding
from tests.cluster.lending import events, long_down, with_copies
from tests.cluster.samples import NEW, OLD, ON_KUBERNETES, actions, join, saved_files, type_in
from tests.support.kubernetes import SECRETS, reply
from tests.support.parts import sh

pytestmark = ON_KUBERNETES
LEND = ("repair", "--down-for=10m", "-y")


def until(process, text):
    return next(line for line in process.stderr if text in line)


def test_it_says_who_got_in_and_puts_back_the_rest(cluster):
    for name in ("replaced", "paused", "off"):
        long_down(cluster, name)
    join(cluster, "newcomer", NEW)
    with cluster.start(*LEND, "--timeout=5", "--json") as process:
        until(process, "Waiting up to 5 s for 3 agents")
        cluster.set_ready("replaced", "True", bootID="second")  # Its Secret comes late.
        cluster.set_ready("paused", "True")
        until(process, "Put back paused.")
        time.sleep(0.5)
        assert cluster.hash_of("off") is cluster.hash_of("replaced") is None
        cluster.add_password("replaced", NEW)
        result = json.loads(process.stdout.read())
        assert process.wait(60) == 0
    assert (result["got_in"], result["put_back"]) == (["replaced"], ["off", "paused"])
    hashes = [cluster.hash_of(name) for name in ("replaced", "paused", "off", "newcomer")]
    assert (hashes, len(cluster.call("GET", SECRETS)["items"])) == ([NEW, OLD, OLD, NEW], 4)
    (young,) = result["findings"]
    assert "younger than 10m" in young["message"] and "newcomer" in young["message"]
    assert set(events(cluster, DELETED)) == {"replaced", "paused", "off"}
    assert set(events(cluster, PUT_BACK)) == {"paused", "off"}
    (saved,) = saved_files()
    assert len(json.loads(saved.read_text())["items"]) == 3
    assert "should now get in" not in str(result)


def test_it_waits_no_longer_once_all_are_in(cluster):
    long_down(cluster, "worker")
    with cluster.start(*LEND, "--timeout=3600") as process:
        until(process, "Waiting")
        cluster.add_password("worker", NEW)
        assert process.wait(60) == 0 and "Got in: worker." in process.stdout.read()


def test_with_no_timeout_the_names_stay_free_and_one_file_brings_all_back(cluster):
    for name in "ab":
        long_down(cluster, name)
    assert "a, b should now get in" in cluster.run(*LEND, "--timeout=0").stdout
    assert cluster.call("GET", SECRETS)["items"] == []
    sh("kubectl", "create", "-f", *saved_files(), "--validate=false", env=cluster.environment())
    assert cluster.hash_of("a") == cluster.hash_of("b") == OLD


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_puts_the_secrets_back(cluster, number):
    long_down(cluster, "worker")
    with cluster.start(*LEND, "--timeout=3600") as process:
        until(process, "Waiting")
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert (cluster.hash_of("worker"), with_copies(cluster)) == (OLD, [])


def test_a_second_ctrl_c_ends_it_though_the_server_hangs_and_it_says_how_to_go_on(cluster):
    long_down(cluster, "worker")
    hangs, is_hanging, is_over = threading.Event(), threading.Event(), threading.Event()

    def hang(_request):
        if is_held := hangs.is_set() and not is_over.is_set():
            is_hanging.set()
            is_over.wait(300)
        return is_held

    with forwarding(cluster, hang) as (port, _):
        kubeconfig = cluster.kubeconfig("hanging", f"https://127.0.0.1:{port}")
        with cluster.start(*LEND, "--kubeconfig", kubeconfig) as process:
            until(process, "Waiting")
            hangs.set()
            assert is_hanging.wait(30)
            process.send_signal(signal.SIGINT)
            until(process, "Ctrl-C again")
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
            advice = process.stderr.read().partition("[name-still-lent]")[2]
        is_over.set()
        assert cluster.hash_of("worker") is None
        type_in(cluster, advice, KUBECONFIG="/nowhere")
    assert (cluster.hash_of("worker"), with_copies(cluster)) == (OLD, [])


@pytest.mark.parametrize("again", [("repair", "--put-back", "-y"), (*LEND, "--timeout=1")])
def test_what_a_killed_run_has_lent_is_put_back_by_the_next(cluster, again):
    for name in ("claimed", "off", "unnamed"):
        long_down(cluster, name)
    with cluster.start(*LEND) as process:
        until(process, "Waiting")
    cluster.add_password("claimed", NEW)
    assert set(actions(cluster.run("repair", "--put-back", "--json"))) == {"off", "unnamed"}
    done = cluster.run(*again, "claimed", "off", "--json")
    assert (done.status, done.json["put_back"]) == (0, ["off"])
    assert [cluster.hash_of(name) for name in ("claimed", "off", "unnamed")] == [NEW, OLD, None]


def test_a_secret_that_cannot_be_put_back_keeps_its_copy(cluster):
    def refuse_to_create(asked):
        is_ours = asked["operation"] == "CREATE" and asked["name"].startswith("worker")
        return "no" if is_ours and not asked["dryRun"] else None

    long_down(cluster, "worker")
    with cluster.admission(refuse_to_create):
        done = cluster.run(*LEND, "--timeout=1", "--json")
    assert (done.status, with_copies(cluster)) == (1, ["worker"])
    type_in(cluster, done.finding("name-still-lent")["fix"])
    assert cluster.hash_of("worker") == OLD


def test_a_run_that_stops_short_keeps_the_copy_of_what_a_watcher_has_lent_meanwhile(cluster):
    def lend_b_and_refuse_a(request):
        if is_refused := request.command == "POST" and "secrets?dryRun" in request.path:
            cluster.request("DELETE", f"{SECRETS}/b.node-password.rke2")
            reply(request, 500, b"", "text/plain")
        return is_refused

    for name in "ab":
        long_down(cluster, name)
    with forwarding(cluster, lend_b_and_refuse_a) as (port, _):
        kubeconfig = cluster.kubeconfig("refusing", f"https://127.0.0.1:{port}")
        assert (
            "a.node-password.rke2 was left" in cluster.run(*LEND, "--kubeconfig", kubeconfig).stderr
        )
    assert with_copies(cluster) == ["b"]
    assert cluster.run("repair", "--put-back", "-y").status == 0
    assert cluster.hash_of("a") == cluster.hash_of("b") == OLD


def test_it_says_what_a_new_machine_would_inherit(cluster):
    case = Path(__file__).with_name("cases") / "provider-id.yaml"
    sh("kubectl", "create", "--validate=false", "-f", case, env=cluster.environment())
    join(cluster, "cordoned", spec={"unschedulable": True, "providerID": "rke2://cordoned"})
    join(cluster, "plain", spec={"providerID": "rke2://plain"})
    for options in ((), ("-y",)):
        done = cluster.run("repair", "pear", "cordoned", "plain", "--json", *options)
        assert done.codes == ["node-inherited"] * 2
        pear, cordoned = done.json["findings"]
        assert "hcloud://1001" in pear["message"] and "Deleting the Node avoids" in pear["message"]
        assert "cordon." in cordoned["message"] and "providerID" not in cordoned["message"]
    assert done.status == 0 and pear["fix"].endswith("kubectl delete node pear")


def test_it_promises_nothing_after_it_changed_nothing(cluster):
    cluster.add_node("worker", kubeletVersion="v1.33.5+k3s1")
    said = cluster.run("repair", "worker", "-y").stdout
    assert "Changed 0 of 1" in said and "get in" not in said and "nodepw-agent doctor" in said
