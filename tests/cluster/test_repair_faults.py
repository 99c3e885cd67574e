"""Things that go wrong in mid-repair. A live webhook acts at the exact moment."""

import json
import signal
import threading
from pathlib import Path

import pytest

from tests.cluster.samples import (
    NEW,
    OLD,
    ON_KUBERNETES,
    OTHER,
    derived,
    fleet_key_file,
    quick_hash,
    saved_files,
)
from tests.support.kubernetes import NODES, SECRETS
from tests.support.parts import free_port

pytestmark = ON_KUBERNETES
WORKER = f"{SECRETS}/worker.node-password.rke2"
REPLACE = ("repair", "worker", "--hash", NEW, "--yes", "--json")


@pytest.fixture(autouse=True)
def worker(cluster):
    cluster.add_node("worker")
    cluster.add_password("worker", OLD)


def is_our_create(asked):
    return asked["operation"] == "CREATE" and not asked["dryRun"] and is_typed(asked)


def is_typed(asked):
    return asked["object"]["type"] != "Opaque"


def agent_that_gets_in_first(cluster, hashes):
    def decide(asked):
        if is_our_create(asked) and hashes:
            cluster.add_password("worker", hashes.pop())

    return cluster.admission(decide)


def test_deletes_nothing_behind_a_dead_webhook(cluster):
    before = cluster.versions()
    with cluster.webhook("secrets.lab.example", free_port()):
        for options in ([], ["--yes", "--force"], ["--yes", "--hash", NEW]):
            result = cluster.run("repair", "worker", "--json", *options)
            assert result.status == 1
            assert "secrets.lab.example" in result.finding("webhook-blocks-secret")["message"]
    assert (cluster.versions(), saved_files()) == (before, [])


def test_stops_at_the_first_node_whose_secret_could_not_be_created(cluster):
    for name in ("denied", "later"):
        cluster.add_password(name, OLD)
    with cluster.admission(lambda asked: "no" if asked["name"].startswith("denied") else None):
        result = cluster.run("repair", "worker", "denied", "later", "--yes", "--json")
    assert (result.status, result.codes) == (1, ["webhook-blocks-secret"])
    assert [step["done"] for step in result.json["steps"]] == [True, False, False]
    assert [cluster.hash_of(name) for name in ("worker", "denied", "later")] == [None, OLD, OLD]


def test_deletes_nothing_that_it_cannot_save(cluster):
    result = cluster.run(*REPLACE, cwd="/proc")
    assert "left as it is" in result.finding("file-unwritable")["message"]
    assert cluster.hash_of("worker") == OLD


def test_leaves_a_secret_that_a_finalizer_would_hold(cluster):
    secret = cluster.password_secret("worker")
    secret["metadata"]["finalizers"] = ["lab.example/hold"]
    cluster.call("PUT", WORKER, secret)
    result = cluster.run(*REPLACE)
    held = cluster.password_secret("worker")
    del held["metadata"]["finalizers"]
    cluster.call("PUT", WORKER, held)
    assert (result.status, result.codes) == (1, ["secret-has-finalizer"])
    assert "deletionTimestamp" not in held["metadata"]


def test_replaces_what_an_agent_creates_in_between(cluster):
    with agent_that_gets_in_first(cluster, [OTHER]):
        assert cluster.run(*REPLACE).status == 0
    (saved,) = saved_files()
    assert (cluster.hash_of("worker"), len(json.loads(saved.read_text())["items"])) == (NEW, 2)


def test_keeps_what_an_agent_creates_with_the_right_password(cluster):
    right = quick_hash(derived("worker"))
    with agent_that_gets_in_first(cluster, [right]):
        assert cluster.run("repair", "worker", "--fleet-key", fleet_key_file(), "--yes").status == 0
    assert cluster.hash_of("worker") == right


def test_gives_up_on_an_agent_that_always_wins(cluster):
    with agent_that_gets_in_first(cluster, [OTHER] * 20):
        result = cluster.run(*REPLACE)
    assert result.status == 1
    assert "Stop the agent" in result.finding("secret-contested")["fix"]
    assert cluster.hash_of("worker") == OTHER


def test_deletes_only_the_very_secret_that_it_planned_to(cluster):
    def recreate_during_the_dry_run(asked):
        if asked["dryRun"]:
            cluster.call("DELETE", WORKER)
            cluster.add_password("worker", OTHER)

    with cluster.admission(recreate_during_the_dry_run):
        result = cluster.run("repair", "worker", "--yes", "--json")
    assert (result.status, result.codes) == (1, ["secret-contested"])
    assert cluster.hash_of("worker") == OTHER


def test_reports_a_refused_delete(cluster):
    with cluster.admission(lambda asked: "protected" if asked["operation"] == "DELETE" else None):
        result = cluster.run(*REPLACE)
    assert "protected" in result.finding("kubectl-failed")["message"]
    assert cluster.hash_of("worker") == OLD


def test_tries_a_failed_create_again(cluster):
    denials = ["not yet"]
    with cluster.admission(
        lambda asked: denials.pop() if is_our_create(asked) and denials else None
    ):
        assert cluster.run(*REPLACE).status == 0
    assert (cluster.hash_of("worker"), denials) == (NEW, [])


def test_puts_the_old_secret_back_when_the_new_one_is_refused_after_all(cluster):
    with cluster.admission(lambda asked: "no" if is_our_create(asked) else None):
        result = cluster.run(*REPLACE)
    assert "The old one is back" in result.finding("secret-not-replaced")["message"]
    assert cluster.hash_of("worker") == OLD


def test_a_second_run_mends_a_secret_that_could_not_be_put_back(cluster):
    def deny_real_creates(asked):
        return "down" if asked["operation"] == "CREATE" and not asked["dryRun"] else None

    with cluster.admission(deny_real_creates):
        result = cluster.run(*REPLACE)
    assert result.finding("secret-not-replaced")["fix"].endswith(str(saved_files()[0].absolute()))
    assert cluster.run(*REPLACE, "--distro", "rke2").status == 0
    assert cluster.hash_of("worker") == NEW


def test_a_new_secret_is_owned_by_the_node_as_it_is_by_then(cluster):
    cluster.add_node("renewed")
    cluster.add_node("gone")
    uids = {"worker": cluster.call("GET", f"{NODES}/worker")["metadata"]["uid"]}

    def change_the_later_nodes(asked):
        if asked["operation"] == "DELETE":
            for name in ("renewed", "gone"):
                cluster.call("DELETE", f"{NODES}/{name}")
            uids["renewed"] = cluster.add_node("renewed")["metadata"]["uid"]

    hashes = "".join(f"{name} {NEW}\n" for name in ("worker", "renewed", "gone"))
    with cluster.admission(change_the_later_nodes):
        assert cluster.run("repair", "--hashes=-", "--yes", stdin=hashes).status == 0
    for name in ("worker", "renewed"):
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uids[name]}
        assert cluster.password_secret(name)["metadata"]["ownerReferences"] == [owner]
    assert "ownerReferences" not in cluster.password_secret("gone")["metadata"]


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, ["--hashes=hashes"]),
        (signal.SIGHUP, ["--hashes=hashes"]),
        (signal.SIGTERM, []),
    ],
)
def test_a_signal_waits_for_the_secret_in_hand_and_all_is_reported(cluster, number, options):
    cluster.add_password("later", OLD)
    Path("hashes").write_text(f"worker {NEW}\nlater {NEW}\n")
    started = threading.Event()

    def interrupt(asked):
        if asked["operation"] == "DELETE" and started.wait(30):
            process.send_signal(number)

    with (
        cluster.admission(interrupt),
        cluster.start("repair", "worker", "later", "--yes", *options) as process,
    ):
        started.set()
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert (cluster.hash_of("worker"), cluster.hash_of("later")) == (NEW if options else None, OLD)
    assert f"[1/2] {'replaced' if options else 'deleted'} worker.node-password.rke2" in stderr
    assert "Interrupted after 1 of 2 changes" in stderr
    saved = f"Saved the old Secrets in {saved_files()[0].absolute()}"
    assert f"Changed 1 of 2 Secrets.\n{saved}\nNext: " in stdout
