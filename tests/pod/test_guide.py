import os
import re

import pytest
import yaml

from nodepw_agent.pod.place import DIRECTORIES
from tests.pod import guide
from tests.pod.artifacts import CHART
from tests.pod.kubelet import running_control_plane
from tests.pod.test_alerts import ALERTS
from tests.support.dist import chart_files, image_archive
from tests.support.parts import part, sh, wait_until

pytestmark = pytest.mark.xdist_group("fleet")
VALUES = (CHART / "values.yaml").read_text()


def test_the_table_of_values_has_their_defaults():
    values, listed = yaml.safe_load(VALUES), set()
    for names, defaults, _ in guide.rows("Values"):
        names, defaults = (re.findall("`(.*?)`", cell) for cell in (names, defaults))
        listed |= {name.partition(".")[0] for name in names}
        for name, default in zip(names, defaults, strict=False):
            top, _, below = name.partition(".")
            assert (values[top][below] if below else values[top]) == yaml.safe_load(default), name
    assert {"autoRepair", "installHook", "keepInFirmware", "purge"} <= listed


def test_the_alerts_and_the_directories_are_the_real_ones():
    real = [[f"`{name}`", each["labels"]["severity"], each["for"]] for name, each in ALERTS.items()]
    assert [row[:3] for row in guide.rows("Alerts")] == real
    assert [each for each in DIRECTORIES if each not in VALUES] == []


@pytest.mark.slow
def test_the_commands_work_as_typed_on_a_real_api_server(tmp_path):
    """The cluster has no node, and no Helm controller. A directory stands for the registry."""
    for path in (*chart_files().iterdir(), image_archive()):
        (tmp_path / path.name).symlink_to(path)
    version = {"name": "v1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"x-kubernetes-preserve-unknown-fields": True}}
    version["schema"]["openAPIV3Schema"]["type"] = "object"
    spec = {"group": "helm.cattle.io", "scope": "Namespaced", "versions": [version]}
    spec["names"] = {"plural": "helmcharts", "kind": "HelmChart"}
    with running_control_plane(tmp_path / "cluster") as kubernetes:
        definition = {"metadata": {"name": "helmcharts.helm.cattle.io"}, "spec": spec}
        kubernetes.call(
            "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition
        )
        wait_until(lambda: kubernetes.request("GET", "/apis/helm.cattle.io/v1/helmcharts").ok)
        env = kubernetes.environment()
        env["PATH"] += f"{os.pathsep}{part('fleet/bin')}"
        for line in guide.commands():
            line = line.replace("docker://registry.example/", "--insecure-policy oci:")
            # The page offers these instead of Helm, so they must not take over its objects.
            line = line.replace("kubectl apply", "kubectl apply --dry-run=server")
            sh("sh", "-ec", line, cwd=tmp_path, env=env)
            if "--set removeHook=true" in line:
                final = sh("kubectl", "get", "daemonsets", "-A", "-o", "yaml", env=env)
                assert "- remove\n" in final
                assert "image: registry.example/nodepw-agent:" in final
        assert kubernetes.call("GET", "/apis/apps/v1/daemonsets")["items"] == []
        kinds = "validatingadmissionpolicies,validatingadmissionpolicybindings"
        assert sh("kubectl", "get", kinds, "--output=name", env=env) == ""
