"""What the tests of lending share."""

import base64
import json
from contextlib import contextmanager

import requests

from nodepw_agent.cluster.lending import LEDGER
from tests.cluster.samples import OLD, join
from tests.pod.artifacts import CHART, helm
from tests.pod.repair_pod import new_token
from tests.support.kubernetes import EVENTS, SECRETS
from tests.support.parts import wait_until

NAMESPACE = "restricted"
OURS = f"{SECRETS}/{LEDGER}"
SERVER = {"node-role.kubernetes.io/control-plane": "true"}


def long_down(cluster, name, hash_text=OLD, **about):
    """An agent that has been down for years, and whose Secret is a day old."""
    node = join(cluster, name, hash_text, **{"bootID": f"{name}-boot", **about})
    cluster.backdate(name)
    return node


def ledger(cluster):
    reply = cluster.request("GET", OURS)
    encoded = reply.ok and reply.json()["data"]["lent.json"]
    return json.loads(base64.b64decode(encoded)) if encoded else {"copies": [], "servers": []}


def with_copies(cluster):
    return sorted(copy["secret"].split(".")[0] for copy in ledger(cluster)["copies"])


def events(cluster, reason):
    found = cluster.call("GET", f"{EVENTS}?fieldSelector=reason={reason}")["items"]
    return {each["involvedObject"]["name"]: each["message"] for each in found}


def named(name, **fields):
    return {"metadata": {"name": name}, **fields}


def as_account(cluster, namespace):
    """A way to send a request as autoRepair's account."""
    session = requests.Session()
    session.trust_env, session.verify = False, str(cluster.certificate)
    session.headers["Authorization"] = f"Bearer {new_token(cluster, namespace)}"
    return lambda method, path, body=None: session.request(
        method, cluster.url + path, json=body, timeout=60
    )


@contextmanager
def auto_repair_installed(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.request(
        "POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}}
    )
    where, env = f"--namespace={NAMESPACE}", cluster.environment()
    values = "--set=installHook=false,autoRepair.enabled=true"
    helm("install", "nodepw-agent", CHART, where, values, env=env)
    send = as_account(cluster, NAMESPACE)
    wait_until(lambda: "autoRepair may" in send("POST", f"{SECRETS}?dryRun=All", named("x")).text)
    yield send
    helm("uninstall", "nodepw-agent", where, env=env)
