"""Letting any number of nodes in by hand, with one command."""

import re
import time
from pathlib import Path

import pytest

from nodepw_agent.cli import app
from nodepw_agent.cluster import audit as audit_module
from tests.cluster.lending import long_down
from tests.cluster.samples import (
    MISMATCH,
    OLD,
    ON_KUBERNETES,
    actions,
    add_event,
    join,
    saved_files,
    type_in,
)
from tests.support.kubernetes import SECRETS, WEBHOOKS
from tests.support.node import run
from tests.support.parts import free_port, wait_until

pytestmark = ON_KUBERNETES
ROLE = "node-role.kubernetes.io/"


def with_secrets(cluster):
    names = (each["metadata"]["name"] for each in cluster.call("GET", SECRETS)["items"])
    return {name.partition(".node-password.")[0] for name in names}


def add_bystanders(cluster):
    """Nodes that no selection may take."""
    join(cluster, "ready", ready=True)
    join(cluster, "control-plane", labels={f"{ROLE}control-plane": "true"})
    join(cluster, "etcd", labels={f"{ROLE}etcd": "true"})
    join(cluster, "unlabelled-server", args=["server"])
    for name, state in (("reporting", "False"), ("just-down", "Unknown")):
        join(cluster, name)
        cluster.set_ready(name, state)
    for name in with_secrets(cluster):
        cluster.backdate(name)
    return with_secrets(cluster)


def test_down_for_takes_the_agents_that_are_down_that_long_and_saves_their_secrets(cluster):
    bystanders = add_bystanders(cluster)
    long_down(cluster, "a")
    cluster.add_node("b")
    cluster.add_password("b", OLD, "k3s")
    cluster.backdate("b", "k3s")
    cluster.add_password("orphan", OLD)
    before = cluster.versions()
    assert "Selected 2 Secrets" in cluster.run("repair", "--down-for", "10m").stdout
    assert cluster.versions() == before

    done = cluster.run("repair", "--down-for", "10m", "--timeout=0", "--yes", "--json")
    assert (done.status, actions(done)) == (0, {"a": "delete", "b": "delete"})
    assert (with_secrets(cluster), len(saved_files())) == ({*bystanders, "orphan"}, 1)
    assert actions(cluster.run("repair", "--down-for=0s", "--json")) == {"just-down": "delete"}
    assert cluster.run("repair", "--down-for", "10m", "--yes").status == 0


def test_labels_and_names_narrow_it_and_make_no_orphans(cluster):
    for name, pool in (("a", "vms"), ("b", "vms"), ("c", "metal")):
        long_down(cluster, name, labels={"pool": pool})
    cluster.add_password("orphan", OLD)
    cluster.add_secret("database", {"password": "unrelated"})

    def selected(*options):
        return set(actions(cluster.run("repair", *options, "--json")))

    assert selected("--down-for=0s", "-l", "pool=vms", "--orphans") == {"a", "b", "orphan"}
    assert selected("--down-for=1h30m", "--selector=pool=vms", "b", "c") == {"b"}
    assert selected("--orphans") == set()  # It is not ten minutes old.
    refusal = cluster.run("repair", "--down-for=1m", "-l", "pool in vms", "--yes")
    assert refusal.status == 1 and "unable to parse requirement" in refusal.stderr


def test_a_node_that_comes_back_during_the_run_keeps_its_secret(cluster):
    for name in "abc":
        long_down(cluster, name)

    def bring_b_back(asked):
        if asked["operation"] == "DELETE" and asked["name"].startswith("a."):
            cluster.set_ready("b", "True")

    with cluster.admission(bring_b_back):
        done = cluster.run("repair", "--down-for=1m", "--timeout=0", "--yes", "--json")
    assert (done.status, done.codes, with_secrets(cluster)) == (1, ["node-changed"], {"b"})


def test_a_dead_webhook_stops_it_and_can_be_set_aside_and_put_back_as_printed(cluster):
    long_down(cluster, "a")
    long_down(cluster, "b")
    repair = ("repair", "--down-for=1m", "--timeout=0", "--yes", "--json")
    with cluster.webhook("secrets.lab.example", free_port()):
        configuration = cluster.call("GET", f"{WEBHOOKS}/secrets.lab.example")["webhooks"]
        assert "cluster repair" not in cluster.run("audit").stdout
        finding = cluster.run(*repair).finding("webhook-blocks-secret")
        assert "validatingwebhookconfiguration/secrets.lab.example" in finding["message"]
        assert with_secrets(cluster) == {"a", "b"}
        set_aside, put_back = re.findall(r"^  kubectl .*", finding["fix"], re.M)
        type_in(cluster, set_aside, "kubectl")
        wait_until(lambda: cluster.run(*repair).status == 0)
        assert with_secrets(cluster) == set()
        type_in(cluster, put_back, "kubectl")
        assert cluster.call("GET", f"{WEBHOOKS}/secrets.lab.example")["webhooks"] == configuration


@pytest.mark.parametrize("by_name", [False, True])
def test_after_an_etcd_restore_audit_ends_in_one_command_for_all(cluster, by_name):
    bystanders = add_bystanders(cluster)
    refused = [f"worker-{number}" for number in range(40)]
    cluster.each(lambda name: long_down(cluster, name), refused)
    add_event(cluster, "worker-1", 1, MISMATCH)
    audit = cluster.run("audit", *(refused if by_name else ()), "--context", "admin")
    assert (audit.status, audit.stdout.count("cluster repair")) == (1, 1)
    type_in(cluster, audit.stdout.splitlines()[-1] + ("" if by_name else " --timeout=0"))
    assert with_secrets(cluster) == bystanders


def test_audits_command_covers_the_orphans_that_it_names(cluster, monkeypatch, capsys):
    long_down(cluster, "down")
    cluster.add_password("orphan", OLD)
    assert "secret-may-be-stale" not in cluster.run("audit", "--json").codes  # It may be joining.
    monkeypatch.setattr(audit_module, "_SETTLING_SECONDS", 1)
    time.sleep(1)
    for name, value in cluster.environment().items():
        monkeypatch.setenv(name, value)
    assert app.run(["cluster", "audit"]) == 1
    type_in(cluster, capsys.readouterr().out.splitlines()[-1] + " --timeout=0")
    assert with_secrets(cluster) == set()


@pytest.mark.parametrize("nodes", [3, 51])
def test_doctor_on_a_servers_log_ends_in_one_command_for_all(cluster, tmp_path, nodes):
    refused = [f"worker-{number}" for number in range(nodes)]
    cluster.each(lambda name: join(cluster, name), [*refused, "switched-off", "server-1"])
    line = 'Jan 01 00:00:00 server-1 rke2[1]: level=error msg="{}"\n'
    said = (MISMATCH.replace(" x:", f" {name}:") for name in (*refused, "server-1"))
    Path("server.log").write_text("".join(map(line.format, said)))
    type_in(cluster, run("doctor", "server.log", "--root", tmp_path).stdout.splitlines()[-1])
    assert with_secrets(cluster) == {"switched-off", "server-1"}


def test_an_inventory_that_names_nobody_does_not_mean_everybody(cluster, tmp_path):
    join(cluster, "worker")
    calm = run("doctor", "-", "--json", "--root", tmp_path, stdin="all is well").stdout
    for text in (calm, "", "# nobody\n"):
        done = cluster.run(
            "repair", "--inventory=-", "--down-for=1m", "--yes", "--json", stdin=text
        )
        assert (done.codes, with_secrets(cluster)) == (["inventory-invalid"], {"worker"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--down-for=10", "not a duration"),
        ("--down-for=", "not a duration"),
        ("--down-for=1m --selector=", "--selector is empty"),
        ("worker -l pool=a", "narrows the Nodes of --down-for"),
        ("--down-for=1m --force", "never that of a Ready Node"),
        ("--orphans --from-node", "only delete Secrets"),
        ("--down-for=1m --max-down=3", "is for --watch"),
        ("worker --timeout=5", "is for --down-for or the pod"),
        ("worker --from-node --timeout=0", "no time"),
        ("--put-back --down-for=1m", "only puts back"),
        ("--watch", "needs a --down-for"),
        ("--watch --down-for=1m --orphans -l pool=a", "would reach beyond --selector"),
        ("--watch --down-for=0s", "above zero"),
        ("--watch --down-for=1m worker", "selects its own nodes"),
        ("--watch --down-for=1m --max-down=101%", "neither a count nor a share"),
    ],
)
def test_says_what_is_wrong_with_the_options(cluster, options, cause):
    done = cluster.run("repair", *options.split(), "--yes")
    assert done.status == 2 and cause in done.stderr


def test_a_choice_of_nothing_says_whether_it_is_a_typo_or_too_early(cluster):
    join(cluster, "a")
    cluster.set_ready("a", "Unknown")
    early = cluster.run("repair", "--down-for", "5m", "--yes", "--json")
    assert "not yet for 5m: a." in early.finding("secret-may-be-stale")["message"]
    for typo in (("-l", "pool=typo"), ("typo",)):
        assert cluster.run("repair", "--down-for", "5m", *typo, "--json").codes == ["name-unknown"]


def test_after_a_repair_of_many_audit_has_one_finding_and_no_command(cluster):
    for name in "abc":
        long_down(cluster, name)
    cluster.run("repair", "--down-for", "1m", "--timeout=0", "--yes")
    (finding,) = cluster.run("audit", "--json").json["findings"]
    assert finding["code"] == "missing-secret" and "repair" not in finding["fix"]
