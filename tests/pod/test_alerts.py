import json
import re
import shlex

import pytest
import yaml

from nodepw_agent.server.report_format import CONDITIONS
from tests.pod.artifacts import CHART, helm, rendered
from tests.support.node import run
from tests.support.parts import part, sh

RULES = CHART / "files/alerts.yaml"
REPORTS, REPAIR = GROUPS = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
pytestmark = pytest.mark.xdist_group("fleet")


def promtool(*arguments):
    return sh(part("prometheus/usr/bin/promtool"), *arguments)


def series(node, condition, state, values="1x180"):
    """As two replicas of kube-state-metrics export a condition: a series for each status."""
    return [
        {
            "series": f'kube_node_status_condition{{node="{node}",condition="{condition}",'
            f'status="{status}",instance="{replica}"}}',
            "values": values if status == state else "0x180",
        }
        for status in ("true", "false", "unknown")
        for replica in ("a", "b")
    ]


def firing(alert, minute, *nodes):
    def expected(node):
        texts = ALERTS[alert]["annotations"].items()
        return {
            "exp_labels": {"node": node, **ALERTS[alert]["labels"]},
            "exp_annotations": {k: text.replace("{{ $labels.node }}", node) for k, text in texts},
        }

    return {"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": [*map(expected, nodes)]}


def check(tmp_path, inputs, expectations):
    test = {"interval": "1m", "input_series": inputs, "alert_rule_test": expectations}
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")


@pytest.mark.parametrize(
    ("condition", "alert", "minutes"),
    [
        ("NodePasswordRejected", "NodePasswordRejected", 5),
        ("IdentityLostOnReboot", "NodeIdentityLostOnReboot", 15),
        ("IdentityLostOnReimage", "NodeIdentityLostOnReimage", 60),
    ],
)
def test_a_true_condition_fires_once_for_its_node_until_it_is_mended(
    tmp_path, condition, alert, minutes
):
    inputs = series("bad", condition, "true", "1x99 0x80")
    inputs += series("good", condition, "false") + series("unsure", condition, "unknown")
    for other in set(CONDITIONS) - {condition}:
        inputs += series("good", other, "true")
    moments = [firing(alert, minutes - 1), firing(alert, minutes, "bad"), firing(alert, 101)]
    check(tmp_path, inputs, moments)


def test_a_ready_node_that_never_reports_fires_unless_it_runs_windows(tmp_path):
    inputs = series("quiet", "Ready", "true") + series("off", "Ready", "unknown")
    inputs += series("good", "Ready", "true") + series("good", "IdentityLostOnReboot", "false")
    inputs += series("win", "Ready", "true")
    for node, image in [("win", "Windows Server 2022 Datacenter"), ("quiet", "Fedora CoreOS 41")]:
        info = f'kube_node_info{{node="{node}",os_image="{image}"}}'
        inputs.append({"series": info, "values": "1x180"})
    alert = "NodeIdentityNotReported"
    check(tmp_path, inputs, [firing(alert, 119), firing(alert, 120, "quiet")])


def test_each_condition_has_a_rule_and_each_rule_ends_in_a_command_that_exists():
    assert f"{len(ALERTS)} rules found" in promtool("check", "rules", RULES)
    assert set(re.findall(r'condition="(\w+)"', RULES.read_text())) == {*CONDITIONS, "Ready"}
    for rule in ALERTS.values():
        advice = rule["annotations"]["description"].replace("{{ $labels.node }}", "node-1")
        advice = re.sub(r"{{ .labels.(\w+) }}", r"\1", advice)
        program, *words = shlex.split(advice.rpartition(": ")[2])
        if program == "kubectl":
            assert "Usage" in sh(part("kubernetes/bin/kubectl"), *words, "--help")
        else:
            assert run(*words, "--help").status == 0, words


def test_the_prometheus_rule_is_optional_and_holds_the_same_rules():
    assert "PrometheusRule" not in rendered()
    made = rendered(prometheusRule={"enabled": True, "labels": {"release": "x"}})["PrometheusRule"]
    assert made["spec"] == {"groups": [REPORTS]}
    assert made["metadata"]["labels"]["release"] == "x"


@pytest.mark.parametrize(
    "values", [{"report": {"enabled": False}}, {"installHook": False}, {"removeHook": True}]
)
def test_no_alert_needs_reports_where_none_is_sent(values):
    assert "PrometheusRule" not in rendered(prometheusRule={"enabled": True}, **values)
    values = {"prometheusRule": {"enabled": True}, "autoRepair": {"enabled": True}, **values}
    options = ("--kube-version=1.30", "--show-only=templates/prometheusrule.yaml", "--values=-")
    made = helm("template", "mine", CHART, "--namespace=ops", *options, input=json.dumps(values))
    ((rule,),) = (group["rules"] for group in yaml.safe_load(made)["spec"]["groups"])
    assert '{namespace="ops",deployment="mine-nodepw-agent-repair"}' in rule["expr"]


def test_auto_repair_fires_while_its_pod_is_not_ready(tmp_path):
    (rule,) = REPAIR["rules"]
    metric = "kube_deployment_status_replicas_available"
    inputs = [
        {"series": f'{metric}{{namespace="ops",deployment="{name}"}}', "values": "1x9 0x29 1x9"}
        for name in ("nodepw-agent-repair", "another")
    ]
    labels = {"namespace": "ops", "deployment": "nodepw-agent-repair"}
    texts = {
        key: re.sub(r"{{ .labels.(\w+) }}", lambda found: labels[found[1]], text)
        for key, text in rule["annotations"].items()
    }
    alert = {"exp_labels": labels | rule["labels"], "exp_annotations": texts}
    name = rule["alert"]
    check(
        tmp_path,
        inputs,
        [firing(name, 24), firing(name, 25) | {"exp_alerts": [alert]}, firing(name, 41)],
    )
