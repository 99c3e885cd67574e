"""What the chart renders, in each form that it is released in."""

import base64
import json
import subprocess
import tarfile

import pytest
import yaml

from nodepw_agent import __version__
from tests.pod.artifacts import CHART, by_kind, chart_file, helm, pod_spec, rendered
from tests.pod.repair_pod import repair_template
from tests.support.parts import REPOSITORY, part

pytestmark = pytest.mark.xdist_group("fleet")


def refusal(values, *options):
    argv = [part("fleet/bin/helm"), "template", CHART, "--values=-", *options]
    done = subprocess.run(argv, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


def test_the_chart_passes_helms_linter_and_has_the_programs_version():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_only_the_init_container_is_privileged_and_the_account_has_no_rights():
    objects = rendered()
    assert set(objects) == {"DaemonSet", "ServiceAccount"}  # No role, and no Helm hook.
    spec = objects["DaemonSet"]["spec"]["template"]["spec"]
    assert spec["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"]
    assert spec["automountServiceAccountToken"] is False
    assert "volumes" not in spec
    (idle,) = spec["containers"]
    assert "privileged" not in idle["securityContext"]
    assert idle["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert idle["securityContext"]["runAsNonRoot"] is True
    assert idle["securityContext"]["allowPrivilegeEscalation"] is False


def test_it_runs_on_every_linux_node_and_changes_one_at_a_time():
    spec = rendered()["DaemonSet"]["spec"]
    assert spec["template"]["spec"]["tolerations"] == [{"operator": "Exists"}]
    assert spec["template"]["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
    assert spec["updateStrategy"]["rollingUpdate"] == {"maxUnavailable": 1}
    on_delete = rendered(updateStrategy={"type": "OnDelete"})["DaemonSet"]["spec"]
    assert on_delete["updateStrategy"] == {"type": "OnDelete"}


def test_the_conventional_values_reach_the_pod():
    passed = {
        "imagePullSecrets": [{"name": "pull"}],
        "tolerations": [{"key": "a", "operator": "Exists"}],
        "priorityClassName": "high",
        "affinity": {"nodeAffinity": {}},
        "hostNetwork": False,
    }
    digest = "sha256:" + "a" * 64
    spec = pod_spec(
        **passed,
        image={"repository": "r.example:5000/n", "tag": "1.10", "digest": digest},
        nodeSelector={"pool": "true"},
        resources={"limits": {"memory": "256Mi"}},
        serviceAccount={"create": False, "name": "mine"},
    )
    assert {key: spec[key] for key in passed} == passed
    assert spec["nodeSelector"]["pool"] == "true"
    assert spec["serviceAccountName"] == "mine"
    for container in spec["initContainers"] + spec["containers"]:
        assert container["image"] == f"r.example:5000/n:1.10@{digest}"
        assert container["resources"]["limits"] == {"memory": "256Mi"}


def test_no_value_changes_the_label_that_repair_looks_for():
    labels = {"app.kubernetes.io/name": "other", "team": "a"}
    daemons = rendered(nameOverride="keeper", podLabels=labels)["DaemonSet"]
    assert daemons["metadata"]["name"] == "nodepw-agent-keeper"
    assert daemons["metadata"]["labels"]["app.kubernetes.io/name"] == "nodepw-agent"
    on_pod = daemons["spec"]["template"]["metadata"]["labels"]
    assert on_pod == {**daemons["spec"]["selector"]["matchLabels"], "team": "a"}


def test_configuration_text_is_not_expanded_by_helm_or_the_kubelet():
    config = {"seed": {"argv": ["$(HOME)", "$$", "{{ .Values }}", 'a"\n- b: é']}}
    argument = pod_spec(config=config)["initContainers"][0]["args"][-1]
    assert "$" not in argument.replace("$$", "")
    assert json.loads(argument.replace("$$", "$").removeprefix("--config=")) == config


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"keepInFirmwear": True}, "keepInFirmwear"),
        ({"keepInFirmware": "false"}, "/keepInFirmware"),
        ({"removeHook": "no"}, "/removeHook"),
        ({"autoRepair": {"enable": True}}, "enable"),
        ({"autoRepair": {"downFor": 600}}, "/autoRepair/downFor"),
        ({"autoRepair": {"downFor": "0m"}}, "/autoRepair/downFor"),
        ({"autoRepair": {"maxDown": "101%"}}, "/autoRepair/maxDown"),
        ({"config": "name: always"}, "/config"),
        ({"serviceAccount": None}, "serviceAccount"),
        ({"unit": "a b"}, "/unit"),
        ({"programDirectory": "opt/bin"}, "/programDirectory"),
        ({"image": {"tag": 1.10}}, "/image/tag"),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}, "maxSurge"),
    ],
)
def test_the_schema_refuses_a_wrong_value_by_name(values, named):
    said = refusal(values)
    assert "schema" in said
    assert named in said


def test_purge_alone_is_refused():
    assert "purge works only together with removeHook" in refusal({"purge": True})


def test_auto_repair_is_refused_where_no_policy_could_hold_it():
    said = refusal({"autoRepair": {"enabled": True}}, "--kube-version=v1.29.9+rke2r1")
    assert "needs ValidatingAdmissionPolicy" in said


def test_auto_repair_has_no_limit_by_default_and_waits_for_no_pod_on_a_dead_node():
    options = ("--kube-version=v1.30.1+k3s1", "--show-only=templates/repair-deployment.yaml")
    spec = yaml.safe_load(helm("template", CHART, "--set=autoRepair.enabled=true", *options))[
        "spec"
    ]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert spec["template"]["spec"]["containers"][0]["args"][-2:] == ["--yes", "--down-for=10m"]


def test_auto_repairs_pod_takes_resources_and_a_node_selector():
    spec = repair_template(resources={"limits": {"memory": "1Gi"}}, nodeSelector={"a": "1"})["spec"]
    assert spec["nodeSelector"] == {"a": "1", "kubernetes.io/os": "linux"}
    assert spec["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    # As after an upgrade that reuses the values of a release which had neither.
    assert repair_template(resources=None, nodeSelector=None, dryRun=None) == repair_template()


def test_keep_in_firmware_is_written_only_when_it_is_true():
    for value, config in ((False, {}), (True, {"keep-in-firmware": True})):
        argument = pod_spec(keepInFirmware=value)["initContainers"][0]["args"][-1]
        assert json.loads(argument.removeprefix("--config=")) == config


def test_without_the_hook_nothing_goes_to_the_nodes_but_it_can_still_be_removed():
    assert rendered(installHook=False) == {}
    (container,) = pod_spec(installHook=False, removeHook=True, purge=True)["initContainers"]
    assert container["args"][:2] == ["remove", "--purge"]


@pytest.mark.parametrize("most", [0, 3, 1000000, "3", "100%"])
def test_auto_repairs_values_reach_its_command(most):
    template = repair_template(downFor="1h30m", maxDown=most, selector="pool in (a, b),!x")
    assert template["spec"]["containers"][0]["args"][-3:] == [
        "--down-for=1h30m",
        f"--max-down={most}",
        "--selector=pool in (a, b),!x",
    ]


def test_an_upgrade_that_reuses_an_earlier_releases_values_changes_nothing():
    assert rendered(installHook=None, purge=None, autoRepair=None) == rendered()


def test_the_values_that_rancher_adds_are_accepted():
    assert rendered(**{"global": {"cattle": {"clusterId": "c-1"}}}) == rendered()


@pytest.mark.slow
def test_the_package_the_manifests_and_the_helmchart_resource_give_the_same_objects(tmp_path):
    package, expected = chart_file(".tgz"), rendered()
    assert rendered(package) == expected
    with tarfile.open(package) as archive:
        licence = archive.extractfile("nodepw-agent/LICENSE").read()
    assert licence == (REPOSITORY / "LICENSE").read_bytes()

    plain = by_kind(chart_file("-manifests.yaml").read_text())
    assert plain["DaemonSet"]["spec"] == expected["DaemonSet"]["spec"]
    assert {each["metadata"]["namespace"] for each in plain.values()} == {"kube-system"}
    assert set(plain) == set(expected)

    repair = [
        each for each in yaml.safe_load_all(chart_file("-autorepair.yaml").read_text()) if each
    ]
    (deployment,) = (each for each in repair if each["kind"] == "Deployment")
    assert deployment["spec"]["template"] == repair_template()
    kinds = [each["kind"] for each in repair]
    assert (kinds.count("ValidatingAdmissionPolicy"), kinds.count("DaemonSet")) == (1, 0)

    spec = yaml.safe_load(chart_file("-helmchart.yaml").read_text())["spec"]
    assert not {"repo", "chart"} & set(spec)
    (tmp_path / "inside.tgz").write_bytes(base64.b64decode(spec["chartContent"], validate=True))
    assert rendered(tmp_path / "inside.tgz", **yaml.safe_load(spec["valuesContent"])) == expected
