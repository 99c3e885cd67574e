"""The manual's roles are enough for their commands, and have no right to spare."""

import copy
import re
import secrets
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from nodepw_agent.cluster.lending import LEDGER
from tests.cluster.pods import PODS, chart, ended, pods_in, service_account, statuses
from tests.cluster.samples import NEW, ON_KUBERNETES, join
from tests.support.kubernetes import RBAC, SECRETS
from tests.support.parts import REPOSITORY, wait_until

pytestmark = ON_KUBERNETES
[BLOCK] = re.findall(
    r"```yaml\n(.*?)```", (REPOSITORY / "docs/reference/cluster-commands.md").read_text(), re.S
)
ROLES = {
    role["metadata"]["name"].removeprefix("nodepw-"): role for role in yaml.safe_load_all(BLOCK)
}
AUDIT = ["nodes", "events", "secrets-read", "secrets-create"]
REPAIR = ["nodes", "secrets-read", "secrets-create", "secrets-delete"]
# The arguments, the roles, and the roles whose every right this case shows to be needed.
CASES = {
    "status": (["status", "worker"], ["nodes"], ["nodes"]),
    "audit": (["audit"], AUDIT, AUDIT[1:]),
    "audit by name": (["audit", "worker"], AUDIT, []),
    "repair": (["repair", "worker", "--hash", NEW, "--yes"], REPAIR, ["secrets-delete"]),
    "from-node": (["repair", "worker", "--from-node", "--yes"], [*REPAIR, "pod"], ["pod"]),
}


@contextmanager
def user_with(cluster, roles):
    """A new user's kubeconfig. The server has seen all the roles by the time that it is given."""
    user = f"user-{secrets.token_hex(4)}"
    marker = {"apiGroups": [""], "resources": [user], "verbs": ["get"]}
    with ExitStack() as stack:
        for number, role in enumerate(roles):
            name, kind = f"{user}-{number}", role["kind"]
            namespace = role["metadata"].get("namespace")
            path = f"{RBAC}/namespaces/{namespace}" if namespace else RBAC
            rules = [*role["rules"], {**marker, "resourceNames": [name]}]
            binding = {
                "metadata": {"name": name},
                "roleRef": {"kind": kind, "name": name},
                "subjects": [{"kind": "User", "name": user}],
            }
            role = {**role, "metadata": {"name": name}, "rules": rules}
            stack.enter_context(cluster.created(f"{path}/{kind.lower()}s", role))
            stack.enter_context(cluster.created(f"{path}/{kind.lower()}bindings", binding))
            wait_until(lambda name=name: may_get(cluster, user, name))
        yield cluster.user_kubeconfig(user)


def may_get(cluster, user, name):
    asked = {"verb": "get", "resource": user, "name": name, "namespace": "kube-system"}
    review = {"spec": {"user": user, "resourceAttributes": asked}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return cluster.call("POST", path, review)["status"]["allowed"]


def with_one_right_less(role):
    for place, rule in enumerate(role["rules"]):
        for verb in rule["verbs"]:
            less = copy.deepcopy(role)
            less["rules"][place]["verbs"].remove(verb)
            less["rules"] = [each for each in less["rules"] if each["verbs"]]
            yield f'cannot {verb} resource "{rule["resources"][0]}"', less


@pytest.mark.parametrize("case", CASES)
def test_each_command_needs_just_the_rights_in_the_manual(cluster, case):
    arguments, needed, trimmed = CASES[case]

    def complaints(roles):
        cluster.clear()
        join(cluster, "worker", ready=True)
        with user_with(cluster, roles) as kubeconfig:
            result = cluster.run(*arguments, "--kubeconfig", kubeconfig, "--json")
        return result, " ".join(each["message"] for each in result.json["findings"])

    with service_account(cluster), chart(cluster), statuses(cluster, {"worker": ended(NEW)}):
        result, _ = complaints([ROLES[name] for name in needed])
        assert set(result.codes) <= {"node-silent", "name-in-use", "password-needed"}
        assert (cluster.hash_of("worker") == NEW) == (arguments[0] == "repair")
        for name in trimmed:
            for refusal, less in with_one_right_less(ROLES[name]):
                _, said = complaints([less if each == name else ROLES[each] for each in needed])
                assert ("right to create Secrets" if name == "secrets-create" else refusal) in said
    left = pods_in(cluster)
    cluster.call("DELETE", f"{PODS}?gracePeriodSeconds=0")
    assert len(left) == (case == "from-node"), "only the user who may not delete pods leaves one"


def test_lending_needs_one_right_more_and_none_for_events(cluster):
    def lend(roles):
        cluster.clear()
        join(cluster, "worker")
        cluster.call("POST", SECRETS, {"metadata": {"name": LEDGER}})
        with user_with(cluster, [ROLES[name] for name in roles]) as kubeconfig:
            options = ("--down-for=0s", "--timeout=1", "--yes", "--json")
            return cluster.run("repair", *options, "--kubeconfig", kubeconfig)

    assert "cannot update" in lend(REPAIR).finding("copies-unusable")["message"]
    assert lend([*REPAIR, "lend"]).json["put_back"] == ["worker"]
