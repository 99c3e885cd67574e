"""What autoRepair's account may do on a real API server, and that it has no rights unguarded."""

import subprocess

import pytest

from nodepw_agent.cluster.lending import LEDGER
from tests.cluster.lending import NAMESPACE, OURS, auto_repair_installed, named
from tests.cluster.samples import OLD, ON_KUBERNETES, join
from tests.cluster.test_rights import user_with
from tests.pod.artifacts import CHART, helm
from tests.pod.repair_pod import ACCOUNT
from tests.support.kubernetes import NODES, RBAC, SECRETS
from tests.support.parts import part

pytestmark = ON_KUBERNETES
POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
VALUES = "--set=installHook=false,autoRepair.enabled=true"


def test_it_can_read_create_or_change_no_other_secret_and_make_no_token(cluster):
    join(cluster, "worker")
    others = ("database", "worker.node-password.rke2.copy", f"{LEDGER}-2")
    for name in others:
        cluster.add_secret(name, {"password": "private"})
    password, new = f"{SECRETS}/worker.node-password.rke2", "new.node-password.rke2"
    good = named(new, type="rke2.cattle.io/node-password", stringData={"hash": OLD})
    token = {"type": "kubernetes.io/service-account-token"}

    def annotated(name):
        notes = {"kubernetes.io/service-account.name": "default"}
        return {"metadata": {"name": name, "annotations": notes}}

    reads = (SECRETS, f"{SECRETS}?watch=1", password, f"{SECRETS}/database")
    by_role = [
        *(("GET", path) for path in reads),
        *((method, path) for method in ("PUT", "PATCH") for path in reads[2:]),
        ("DELETE", SECRETS),
        ("DELETE", "/api/v1/namespaces/default/secrets/worker.node-password.rke2"),
        ("POST", f"/api/v1/namespaces/{NAMESPACE}/secrets", good),
        ("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{ACCOUNT}/token", {}),
        ("POST", POLICIES, named(f"{ACCOUNT}.{NAMESPACE}")),
        ("DELETE", f"{NODES}/worker"),
    ]
    # Most of these would have the API server answer with the Secret's data.
    queries = ("", "?dryRun=All&propagationPolicy=Orphan", "?propagationPolicy=Foreground")
    by_policy = [
        *(("DELETE", f"{SECRETS}/{name}{query}") for name in others for query in queries),
        ("POST", SECRETS, {**good, **named("new")}),
        ("POST", SECRETS, {**good, "metadata": {"generateName": new}}),
        ("POST", SECRETS, {**good, "type": "Opaque"}),
        ("POST", SECRETS, {**good, "stringData": {"hash": OLD, "token": "x"}}),
        ("POST", SECRETS, {**good, "stringData": {"token": "x"}}),
        ("POST", SECRETS, {**good, **annotated(new)}),
        ("POST", SECRETS, {**good, **annotated(new), **token}),
        ("POST", SECRETS, {**annotated(LEDGER), **token}),
        ("POST", SECRETS, named(LEDGER, type="bootstrap.kubernetes.io/token")),
        ("PUT", OURS, annotated(LEDGER)),
    ]
    with auto_repair_installed(cluster) as account:
        assert account("POST", SECRETS, named(LEDGER)).ok
        before = cluster.versions()
        for requests, cause in ((by_role, "cannot"), (by_policy, "autoRepair may")):
            for request in requests:
                answer = account(*request)
                assert answer.status_code == 403 and cause in answer.text, request
        assert cluster.versions() == before
        assert account("POST", SECRETS, good).ok and account("DELETE", password).ok
        assert account("GET", OURS).ok
    assert (
        f"{ACCOUNT}.{NAMESPACE}.secrets" not in cluster.request("GET", f"{RBAC}/rolebindings").text
    )


@pytest.mark.parametrize("tool", ["helm", "kubectl"])
def test_an_installer_who_may_not_create_policies_gives_it_no_right_to_secrets(cluster, tool):
    """With Helm that holds even for one who may give out rights that they lack."""
    verbs = ["*"] if tool == "helm" else ["get", "list", "create", "patch"]
    rules = [
        {"apiGroups": ["", "apps"], "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["*"], "verbs": verbs},
        {"apiGroups": ["admissionregistration.k8s.io"], "resources": ["*"], "verbs": ["get"]},
    ]
    options, manifests = (tool, CHART, "--namespace=default", VALUES), ""
    argv = [part("fleet/bin/helm"), "install", *options]
    if tool == "kubectl":
        manifests = helm("template", *options, "--kube-version=1.30", "--no-hooks")
        argv = ["kubectl", "apply", "--validate=false", "--filename=-"]
    with user_with(
        cluster, [{"kind": "ClusterRole", "metadata": {}, "rules": rules}]
    ) as kubeconfig:
        env = {**cluster.environment(), "KUBECONFIG": kubeconfig}
        done = subprocess.run(argv, input=manifests, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and 'resource "validatingadmissionpolicies"' in done.stderr

    asked = {"verb": "delete", "resource": "secrets", "namespace": "kube-system"}
    user = f"system:serviceaccount:default:{tool}-{ACCOUNT}"
    review = {"spec": {"user": user, "resourceAttributes": asked}}
    answer = cluster.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
    assert not answer["status"]["allowed"]
