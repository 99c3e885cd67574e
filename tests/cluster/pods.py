"""The chart's DaemonSet, and a pod's status as its kubelet would post it.

No pod runs here: tests/pod runs this one on a real kubelet.
"""

import threading
from contextlib import contextmanager

PODS = "/api/v1/namespaces/kube-system/pods"
IMAGE = "registry.example/nodepw-agent:1"


def chart(cluster, namespace="kube-system", name="release", image=IMAGE):
    labels = {"app.kubernetes.io/name": "nodepw-agent"}
    spec = {
        "initContainers": [{"name": "install", "image": image, "imagePullPolicy": "Never"}],
        "containers": [{"name": "idle", "image": "registry.example/idle:1"}],
        "imagePullSecrets": [{"name": "pull"}],
    }
    template = {"metadata": {"labels": labels}, "spec": spec}
    return cluster.created(
        f"/apis/apps/v1/namespaces/{namespace}/daemonsets",
        {
            "metadata": {"name": name, "labels": labels},
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        },
    )


def service_account(cluster):
    """A controller would make it, and no pod is admitted without it."""
    path = "/api/v1/namespaces/kube-system/serviceaccounts"
    return cluster.created(path, {"metadata": {"name": "default"}})


def container_in(state, **details):
    container = {"name": "hash", "image": IMAGE, "imageID": "", "ready": False, "restartCount": 0}
    return {"containerStatuses": [{**container, "state": {state: details}}]}


def ended(message, status=0):
    return container_in("terminated", exitCode=status, message=message)


def pods_in(cluster):
    return cluster.call("GET", PODS)["items"]


@contextmanager
def statuses(cluster, by_node):
    """Give each new pod its node's status. Yields the pods that it has seen."""
    seen, stop = {}, threading.Event()

    def post():
        while not stop.wait(0.1):
            for pod in pods_in(cluster):
                name = pod["metadata"]["name"]
                if name not in seen:
                    seen[name] = pod
                    status = {**pod["status"], **by_node[pod["spec"]["nodeName"]]}
                    cluster.request("PUT", f"{PODS}/{name}/status", {**pod, "status": status})

    thread = threading.Thread(target=post)
    thread.start()
    try:
        yield seen.values()
    finally:
        stop.set()
        thread.join()
