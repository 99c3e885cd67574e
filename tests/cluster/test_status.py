import json

import pytest

from nodepw_agent.server.report_format import ANNOTATION
from tests.cluster.samples import ON_KUBERNETES, join, report, type_in
from tests.support.kubernetes import NODES

pytestmark = ON_KUBERNETES
TABLE = """\
NODE         STATE            READY  HOOKED  ACCEPTED  REBOOT    RE-IMAGE  REPORTED       VERSION
g-refused    rejected         yes    yes     no        survives  survives  2 days ago     0.3.0
f-in-ram     lost-on-reboot   yes    yes     yes       lost      lost      5 minutes ago  0.3.0
e-future     silent           yes    yes     yes       survives  survives  in the future  0.3.0
e-old        silent           yes    yes     yes       survives  survives  3 hours ago    0.3.0
e-quiet      silent           no     ?       ?         ?         ?         never          ?
d-unhooked   not-hooked       yes    no      yes       survives  survives  5 minutes ago  0.3.0
c-disk-only  lost-on-reimage  yes    yes     yes       survives  lost      5 minutes ago  0.3.0
b-unasked    unknown          yes    yes     ?         survives  survives  5 minutes ago  0.3.0
a-fine       fine             yes    yes     yes       survives  survives  5 minutes ago  0.3.0
"""


def add(cluster, name, ready=True, **reported):
    annotation = report(version="0.3.0", **reported)
    cluster.add_node(name, ready, annotations=annotation)
    return json.loads(annotation[ANNOTATION])["reported"]


def test_one_table_with_the_worst_first(cluster):
    add(cluster, "a-fine")
    add(cluster, "b-unasked", accepted=None)
    add(cluster, "c-disk-only", survives_reimage=False)
    add(cluster, "d-unhooked", hooked=False)
    add(cluster, "e-old", age=200)
    add(cluster, "e-future", age=-600)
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


@pytest.mark.parametrize(
    ("reported", "reboot", "reimage"),
    [
        ({}, "", ""),
        ({"survives_reimage": False}, "", "not safe to re-image"),
        ({"survives_reimage": None}, "", "not known to be safe to re-image"),
        ({"survives_reboot": False}, "not safe to reboot", "not safe to reboot"),
        ({"hooked": False}, "not hooked", "not hooked"),
        ({"accepted": False}, "not accepted", "not accepted"),
        ({"accepted": None}, "not known to be accepted", "not known to be accepted"),
        ({"accepted": None, "has_password": False}, "", ""),
        ({"age": 200}, "no recent report", "no recent report"),
    ],
    ids=str,
)
def test_the_gate_passes_only_what_is_known_to_survive(cluster, reported, reboot, reimage):
    add(cluster, "good")
    add(cluster, "tried", **reported)
    cluster.add_node("win", True, operatingSystem="windows")
    for required, why in [("reboot", reboot), ("reimage", reimage)]:
        result = cluster.run("status", "--require", required, "--json")
        meets = {node["name"]: node["meets_requirement"] for node in result.json["nodes"]}
        assert (result.status, meets) == (bool(why), {"good": True, "tried": not why, "win": True})
        if why:
            assert result.finding("requirement-not-met")["message"].endswith(f": tried ({why}).")


def label(cluster, name, labels):
    node = cluster.call("GET", f"{NODES}/{name}")
    node["metadata"]["labels"] = labels
    cluster.call("PUT", f"{NODES}/{name}", node)


def test_labels_narrow_the_gate_and_a_typo_does_not_pass_it(cluster):
    gate = ("status", "--require", "reimage", "--json")
    assert cluster.run(*gate).codes == ["name-unknown"]
    add(cluster, "edge")
    cluster.add_node("quiet", True)
    label(cluster, "edge", {"pool": "edge", "node-role.kubernetes.io/etcd": "true"})
    assert "quiet (no recent report)" in cluster.run(*gate).stdout
    narrowed = cluster.run(*gate, "-l", "pool=edge")
    assert (narrowed.status, narrowed.codes) == (0, ["etcd-member"])
    assert [node["name"] for node in narrowed.json["nodes"]] == ["edge"]
    typo = cluster.run(*gate, "-l", "pool=egde")
    assert typo.status == 1 and "pool=egde" in typo.finding("name-unknown")["message"]
    for wrong, cause in [
        (("-l", ""), "is empty"),
        (("-l", "pool=edge", "edge"), "do not go together"),
        (("--require", "both"), "'reboot', 'reimage'"),
    ]:
        refused = cluster.run("status", *wrong)
        assert refused.status == 2 and cause in refused.stderr


def test_the_advice_on_a_reimage_fits_each_node(cluster):
    nodes = {
        "firmware-off": {"has_firmware": True, "reimage_requested": False},
        "firmware-failing": {"has_firmware": True, "reimage_requested": True},
        "none-but-on": {"has_firmware": False, "reimage_requested": True},
        "none": {"has_firmware": False, "reimage_requested": False},
        "unused-seed": {"has_firmware": False, "findings": ("seed-not-in-use",)},
        "old-release": {},
    }
    for name, reported in nodes.items():
        add(cluster, name, survives_reimage=False, **reported)
    found = cluster.run("status", "--json").json["findings"]
    fixes = {each["message"].partition(": ")[2]: each["fix"] for each in found}
    assert fixes["firmware-off."].endswith("install --keep-in-firmware")
    assert "autoRepair" in fixes["none, none-but-on."] and "seed" in fixes["none, none-but-on."]
    assert fixes["firmware-failing, old-release, unused-seed."].endswith(": nodepw-agent status")
    assert sum("keep-in-firmware" in fix for fix in fixes.values()) == 1


def test_the_advice_on_a_silent_or_unhooked_node_fits_it(cluster):
    cluster.add_node("down")
    cluster.add_node("never", True)
    add(cluster, "stopped", age=200)
    add(cluster, "in-docker", hooked=False, findings=("cannot-hook",))

    def fix(name):
        [finding] = cluster.run("status", name, "--json").json["findings"]
        return finding["fix"]

    assert fix("down").endswith(": nodepw-agent cluster audit down") and "\n" not in fix("down")
    assert "install --report" in fix("never") and "audit" not in fix("never")
    assert fix("stopped").endswith(": nodepw-agent report") and "\n" not in fix("stopped")
    assert fix("in-docker").endswith(": nodepw-agent status")


def test_the_gate_does_not_pass_a_node_that_has_gone_down_since_a_good_report(cluster):
    cluster.add_node("worker", False, annotations=report())
    gate = cluster.run("status", "--require", "reboot", "--json")
    assert gate.status == 1 and "worker (down)" in gate.finding("requirement-not-met")["message"]
