import json

from nodepw_agent.supervisor.report_format import ANNOTATION
from tests.cluster.samples import ON_KUBERNETES, join, report, type_in
from tests.support.kubernetes import NODES

pytestmark = ON_KUBERNETES
TABLE = """\
NODE             STATE            READY  HOOKED  ACCEPTED  REBOOT    RE-IMAGE  REPORTED
g-refused        rejected         yes    yes     no        survives  survives  2 days ago
f-in-ram         lost-on-reboot   yes    yes     yes       lost      lost      5 minutes ago
e-of-the-future  silent           yes    yes     yes       survives  survives  in the future
e-old            silent           yes    yes     yes       survives  survives  3 hours ago
e-quiet          silent           no     ?       ?         ?         ?         never
d-unhooked       not-hooked       yes    no      yes       survives  survives  5 minutes ago
c-disk-only      lost-on-reimage  yes    yes     yes       survives  lost      5 minutes ago
b-unasked        unknown          yes    yes     ?         survives  survives  5 minutes ago
a-fine           fine             yes    yes     yes       survives  survives  5 minutes ago
"""


def add(cluster, name, ready=True, **reported):
    annotation = report(**reported)
    cluster.add_node(name, ready, annotations=annotation)
    return json.loads(annotation[ANNOTATION])["reported"]


def test_one_table_with_the_worst_first(cluster):
    add(cluster, "a-fine")
    add(cluster, "b-unasked", accepted=None)
    add(cluster, "c-disk-only", survives_reimage=False)
    add(cluster, "d-unhooked", hooked=False)
    add(cluster, "e-old", age=200)
    add(cluster, "e-of-the-future", age=-600)
    cluster.add_node("e-quiet")
    add(cluster, "f-in-ram", survives_reboot=False, survives_reimage=False)
    add(cluster, "g-refused", age=3000, accepted=False, refusal="password-mismatch")
    result = cluster.run("status")
    assert result.stdout.replace("6 minutes", "5 minutes").startswith(TABLE)
    assert "9 Nodes, 1 rejected, 1 lost-on-reboot, 3 silent, 1 not-hooked, " in result.stdout
    assert "nodepw-agent cluster repair g-refused --from-node --yes" in result.stdout
    for name, code in [
        ("g-refused", "node-rejected"),
        ("f-in-ram", "node-lost-on-reboot"),
        ("e-old", "node-silent"),
        ("a-fien", "name-unknown"),
    ]:
        alone = cluster.run("status", name, "--json")
        assert (alone.status, alone.codes) == (1, [code])
    mild = cluster.run("status", "a-fine", "b-unasked", "c-disk-only", "d-unhooked", "--json")
    assert (mild.status, mild.codes) == (0, ["node-not-hooked", "node-lost-on-reimage"])


def test_a_windows_node_is_no_fault_and_is_sent_no_pod(cluster):
    join(cluster, "win", ready=True, operatingSystem="windows")
    result = cluster.run("status", "--json")
    assert (result.status, result.json["nodes"][0]["state"]) == (0, "windows")
    refused = cluster.run("repair", "win", "--from-node", "--image=x", "--yes", "--json")
    assert "runs Windows" in refused.finding("hash-pod-refused")["message"]
    type_in(cluster, refused.finding("hash-pod-refused")["fix"])
    assert cluster.hash_of("win") is None


def test_json_has_null_for_what_is_unknown(cluster):
    reported = add(cluster, "known", accepted=None, survives_reimage=False)
    cluster.add_node("quiet")
    quiet, known = cluster.run("status", "--json").json["nodes"]
    keys = ("name", "reported", "hooked", "accepted", "survives")
    assert [quiet[key] for key in keys] == [
        *("quiet", None, None, None),
        {"reboot": None, "reimage": None},
    ]
    assert [known[key] for key in keys] == [
        *("known", reported, True, None),
        {"reboot": True, "reimage": False},
    ]


def test_a_forged_report_is_no_report_and_none_of_its_text_is_shown(cluster):
    marked = "\x1b[2J; MARKED\nfix: reboot"
    fields = json.loads(report(accepted=False)[ANNOTATION])
    fields |= dict.fromkeys(("refusal", "version", "hooked", "checked"), marked)
    forged = {"a": json.dumps({**fields, "findings": [marked]}), "b": marked, "c": "[" * 9000}
    for name, text in forged.items():
        cluster.add_node(name, True, annotations={ANNOTATION: text})
    result = cluster.run("status", "--json")
    assert [node["state"] for node in result.json["nodes"]] == ["rejected", "silent", "silent"]
    shown = (result, cluster.run("status"), cluster.run("audit", "a", "b", "c"))
    assert "MARKED" not in "".join(each.stdout + each.stderr for each in shown)


def test_a_rejected_node_that_no_pod_could_mend_is_sent_to_audit(cluster):
    add(cluster, "down", ready=False, accepted=False, refusal="password-mismatch")
    add(cluster, "token", accepted=False, refusal="bad-token")
    fix = cluster.run("status", "--json").finding("node-rejected")["fix"]
    assert fix == "See what to do: nodepw-agent cluster audit down token"


def test_one_nodes_impossible_time_does_not_stop_the_table(cluster):
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "0000-06-01T00:00:00Z"}
    cluster.call("POST", NODES, {"metadata": {"name": "odd"}, "status": {"conditions": [ready]}})
    assert cluster.run("status", "--json").codes == ["node-silent"]


def test_an_empty_cluster_has_no_table(cluster):
    result = cluster.run("status")
    assert (result.status, result.stdout) == (0, "Context admin: 0 Nodes.\n")
