"""The `cluster` commands among 50 and 5,000 Nodes of real size, in a real API server on loopback.

One cluster grows from the first size to the second, since filling it takes most of the time.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, NamedTuple

from bench import watch
from nodepw_agent.cluster.hashes import make_hash
from nodepw_agent.server import report_format
from nodepw_agent.wording import time_text
from tests.support.kubernetes import NODES, Kubernetes, running_kubernetes
from tests.support.node import PROGRAM

_FEW, _MANY = 50, 5000
_OTHER_SECRETS = 3000
_REPAIRED = 200
_RUNS = 3
_COMMAS = 1 << 20
# Most of a real Node object is the kubelet's list of images, which it cuts off at 50.
_IMAGES = [
    {
        "names": [f"{image}@sha256:{number:064x}", f"{image}:v1.31.4-build20241212"],
        "sizeBytes": 123456789,
    }
    for number in range(50)
    for image in [f"images.example/platform/hardened-application-{number}"]
]
_CONDITIONS = ("Ready", "MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


class Figure(NamedTuple):
    """CPU time and memory include kubectl's, and not the API server's."""

    seconds: float
    cpu_seconds: float
    peak_mib: float


def print_table() -> None:
    print("| Command | Seconds | CPU seconds | Peak MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, running_kubernetes(directory) as cluster:
        for name, (seconds, cpu_seconds, peak_mib) in measure(cluster):
            print(f"| {name} | {seconds:.2f} | {cpu_seconds:.2f} | {peak_mib:.0f} |", flush=True)
        print()
        watch.print_table(cluster, _MANY)


def measure(cluster: Kubernetes) -> Iterator[tuple[str, Figure]]:
    _add_nodes(cluster, range(_FEW))
    yield f"`cluster repair --yes`, 3 nodes among {_FEW}", _median(_repair, cluster, 3)
    _add_nodes(cluster, range(_FEW, _MANY))
    data = {"value": "x" * 2048}
    cluster.each(lambda n: cluster.add_secret(f"other-{n}", data), range(_OTHER_SECRETS))
    yield f"`cluster repair --yes`, 3 nodes among {_MANY:,}", _median(_repair, cluster, 3)
    among = f"{_MANY:,} Nodes, {_MANY + _OTHER_SECRETS:,} Secrets"
    yield f"`cluster audit`, {among}", _median(_audit, cluster, _MANY)
    yield f"`cluster audit NODE`, {among}", _median(_audit, cluster, 1, "worker-7")
    yield f"`cluster status`, {_MANY:,} Nodes", _median(_status, cluster)
    yield f"`cluster repair --yes`, {_REPAIRED} nodes", _repair(cluster, _REPAIRED)
    yield f"`cluster repair --down-for`, {_REPAIRED} nodes among {_MANY:,}", _clear(cluster)
    yield "`cluster repair --hashes`, a line of 1 MiB of commas", _median(_commas, cluster)


def _add_nodes(cluster: Kubernetes, numbers: range) -> None:
    secret_hash = make_hash("bench")

    def join(number: int) -> None:
        cluster.call("POST", NODES, _node(number))
        # Opaque, as older servers make them. That is the slow case: each is fetched by its name.
        cluster.add_password(f"worker-{number}", secret_hash)

    cluster.each(join, numbers)


def _node(number: int) -> dict[str, Any]:
    now = datetime.now(timezone.utc)
    report = report_format.NodeReport(now, True, True, True, True, now)
    times = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), time_text(now))
    conditions = [
        *(
            {"type": kind, "status": str(kind == "Ready"), "message": f"kubelet reports {kind}"}
            for kind in _CONDITIONS
        ),
        *(condition._asdict() for condition in report_format.conditions(report)),
    ]
    annotations = {
        report_format.ANNOTATION: report_format.annotation_text(report),
        "rke2.io/node-args": json.dumps(["agent", *["--node-label", "rack=some-rack"] * 8]),
        **{f"network.example/setting-{n}": "x" * 60 for n in range(12)},
    }
    labels = {f"feature.example/label-{n}": "some-value" for n in range(20)}
    resources = {"cpu": "64", "memory": "256Gi", "pods": "110", "ephemeral-storage": "900Gi"}
    status = {
        "conditions": [{**condition, **times} for condition in conditions],
        "nodeInfo": {"systemUUID": f"{number:08x}-0d4e-4f50-8a61-{number:012x}"},
        "capacity": resources,
        "allocatable": resources,
        "images": _IMAGES,
    }
    metadata = {"name": f"worker-{number}", "labels": labels, "annotations": annotations}
    return {"metadata": metadata, "status": status}


def _median(case: Any, *arguments: object) -> Figure:
    runs = [case(*arguments) for _ in range(_RUNS)]
    return Figure(*map(statistics.median, zip(*runs, strict=True)))


def _audit(cluster: Kubernetes, expected: int, *names: str) -> Figure:
    figure, result = _run(cluster, 0, "audit", *names)
    assert result["nodes"] == result["secrets"] == expected, result
    return figure


def _status(cluster: Kubernetes) -> Figure:
    figure, result = _run(cluster, 0, "status")
    assert [node["state"] for node in result["nodes"]] == ["fine"] * _MANY
    return figure


def _repair(cluster: Kubernetes, nodes: int) -> Figure:
    fresh = make_hash("bench")
    (cluster.directory / "hashes").write_text(
        "".join(f"worker-{n} {fresh}\n" for n in range(nodes))
    )
    figure, result = _run(cluster, 0, "repair", "--hashes=hashes", "--yes")
    assert [step["done"] for step in result["steps"]] == [True] * nodes, result
    return figure


def _clear(cluster: Kubernetes) -> Figure:
    down = [f"worker-{number}" for number in range(_REPAIRED)]
    cluster.each(lambda name: cluster.set_ready(name, "Unknown"), down)
    figure, result = _run(cluster, 0, "repair", "--down-for=0s", "--timeout=0", "--yes")
    assert [step["done"] for step in result["steps"]] == [True] * _REPAIRED, result
    cluster.each(lambda name: cluster.set_ready(name, "True"), down)
    return figure


def _commas(cluster: Kubernetes) -> Figure:
    (cluster.directory / "hashes").write_text("worker" + "," * _COMMAS + " two words")
    figure, result = _run(cluster, 1, "repair", "--hashes=hashes")
    assert result["findings"][0]["code"] == "corrupt-hash", result
    return figure


def _run(cluster: Kubernetes, status: int, *arguments: str) -> tuple[Figure, Any]:
    with tempfile.TemporaryFile() as output:
        before, started, peak = os.times(), time.perf_counter(), 0
        process = subprocess.Popen(
            [PROGRAM, "cluster", *arguments, "--json"],
            env=cluster.environment(),
            cwd=cluster.directory,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None:
            peak = max(peak, watch.peak_kib(process.pid))
            time.sleep(0.02)
        seconds, after = time.perf_counter() - started, os.times()
        output.seek(0)
        result = json.load(output)
    assert process.returncode == status, result["findings"]
    cpu_seconds = sum(after[2:4]) - sum(before[2:4])
    return Figure(seconds, cpu_seconds, peak / 1024), result
