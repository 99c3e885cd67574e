"""A node writes its own Node, and many accounts may write events or annotate Secrets."""

import pytest

from nodepw_agent.server.report_format import ANNOTATION
from tests.cluster.samples import MISMATCH, OLD, ON_KUBERNETES, add_event, report
from tests.support.node import run

pytestmark = ON_KUBERNETES
BREAKS = ("\n", "\r", "\n  ", "\x1b[1E", "\x0b", "\x85", "\u2028")
FORGED = "x" + "".join(f"{each}fix: forged" for each in BREAKS)


@pytest.fixture
def forged(cluster):
    about = dict.fromkeys(("systemUUID", "machineID", "kubeletVersion", "osImage"), FORGED)
    notes = {"rke2.io/node-args": FORGED, "etcd.rke2.cattle.io/node-name": FORGED}
    cluster.add_node("a", True, annotations=report(accepted=False, refusal=FORGED), **about)
    cluster.add_node("b", annotations={ANNOTATION: FORGED}, **about)
    cluster.add_node("c", annotations=notes, **about)
    owner = {"apiVersion": "v1", "kind": "Node", "name": FORGED, "uid": FORGED}
    cluster.add_password("a", FORGED)
    cluster.add_password("b", OLD, annotations={"note": FORGED}, ownerReferences=[owner])
    cluster.add_secret("c.node-password.rke2", {"hash": f"$1:{FORGED}"}, FORGED)
    for name, failure in [("a", FORGED), ("b", MISMATCH + FORGED), (FORGED, MISMATCH)]:
        add_event(cluster, name, 1, failure)
    add_event(cluster, "c", 1, f'failed calling webhook "{FORGED}.secrets": EOF')
    return cluster


def forged_lines(result):
    assert result.stdout
    said = result.stdout + result.stderr
    assert "\x1b" not in said
    return [line for line in said.splitlines() if line.strip().startswith("fix: forged")]


def test_no_text_from_the_cluster_starts_a_line(forged):
    assert "x fix: forged" in forged.run("audit").stdout  # It is shown, as text.
    for command in [
        "audit",
        "audit a b c",
        "status --require reimage",
        "repair a b c",
        "repair --down-for 1m --orphans",
        "repair a b c --force --yes",
    ]:
        assert forged_lines(forged.run(*command.split())) == [], command


def test_nor_does_it_through_doctor(tmp_path):
    log = f"Name: {FORGED}\nNode password rejected {FORGED}\n{MISMATCH}{FORGED}"
    result = run("doctor", "-", "--root", tmp_path, stdin=log)
    assert "password-mismatch" in result.stdout and forged_lines(result) == []
