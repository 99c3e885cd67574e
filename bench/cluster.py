"""`cluster audit` on 500 Nodes among 8,000 Secrets, in a real API server on loopback."""

import statistics
import tempfile
import time

from nodepw_agent.cluster.secret_hash import make_hash
from tests.support.kubernetes import Kubernetes, running_kubernetes

_NODES = 500
_SECRETS = 8000
_RUNS = 3
# Most of a real Node object is the kubelet's list of images.
_IMAGES = [
    {"names": [f"images.example/app-{n}@sha256:{n:064x}", f"images.example/app-{n}:v1"]}
    for n in range(50)
]


def measure(fraction: float) -> dict[str, float]:
    nodes = round(_NODES * fraction)
    with tempfile.TemporaryDirectory() as directory, running_kubernetes(directory) as cluster:
        _populate(cluster, nodes, round(_SECRETS * fraction) - nodes)
        return {"seconds": statistics.median(_audit(cluster, nodes) for _ in range(_RUNS))}


def _populate(cluster: Kubernetes, nodes: int, other_secrets: int) -> None:
    secret_hash = make_hash("bench")

    def join(number: int) -> None:
        cluster.add_node(f"worker-{number}", True, ["agent"], _IMAGES, systemUUID=f"a-{number}")
        # Opaque, as older servers make them: nothing but its name tells it from the others.
        cluster.add_password(f"worker-{number}", secret_hash)

    def add_other(number: int) -> None:
        cluster.add_secret(f"other-{number}", {"value": "x" * 2048})

    cluster.each(join, range(nodes))
    cluster.each(add_other, range(other_secrets))


def _audit(cluster: Kubernetes, nodes: int) -> float:
    started = time.perf_counter()
    result = cluster.run("audit", "--json")
    seconds = time.perf_counter() - started
    assert (result.status, result.json["secrets"]) == (0, nodes), result.stdout
    return seconds
