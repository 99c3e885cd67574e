"""What `cluster repair --watch` costs in the cluster that bench/cluster.py has filled."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from tests.pod.artifacts import CHART, helm
from tests.pod.repair_pod import repair_pod
from tests.support.kubernetes import Kubernetes

_SECONDS = 60
_LENT = 500
_STATUS_SECONDS = 300  # A kubelet posts its Node's status this often, if nothing changes.


def print_table(cluster: Kubernetes, nodes: int) -> None:
    print(f"| `--watch`, {nodes:,} Nodes, {_SECONDS} s | % of a core | Peak MiB | Lists of Nodes |")
    print("|---|---|---|---|")
    values = "--set=installHook=false,autoRepair.enabled=true"
    helm("install", "nodepw-agent", CHART, "--namespace=default", values, env=cluster.environment())
    with repair_pod(cluster, "default") as pod:
        _print_row("as the chart's pod, nothing changes", cluster, pod.process.pid, 0)
        rate = nodes // _STATUS_SECONDS
        _print_row(
            f"as the chart's pod, {rate} Nodes change each second", cluster, pod.process.pid, rate
        )
        _lend(cluster, [f"worker-{number}" for number in range(nodes - _LENT, nodes)])
        pod.wait_for("Deleted", _LENT, seconds=600)
        _print_row(f"the same, with {_LENT} names lent", cluster, pod.process.pid, rate)
    with cluster.start("repair", "--watch", "--down-for=10m") as process:
        next(line for line in process.stderr if "Watching" in line)
        _print_row("through kubectl, nothing changes", cluster, process.pid, 0)


def _lend(cluster: Kubernetes, names: list[str]) -> None:
    cluster.each(cluster.backdate, names)
    cluster.each(lambda name: cluster.set_ready(name, "Unknown", minutes_ago=60), names)


def _print_row(name: str, cluster: Kubernetes, pid: int, changes_each_second: int) -> None:
    lists, cpu, started = _lists(cluster), _cpu_seconds(pid), time.monotonic()
    for second in range(_SECONDS):
        for number in range(changes_each_second):
            cluster.set_ready(f"worker-{second * changes_each_second + number}", "True")
        time.sleep(max(0.0, started + second + 1 - time.monotonic()))
    share = (_cpu_seconds(pid) - cpu) / (time.monotonic() - started)
    peak, again = peak_kib(pid) / 1024, _lists(cluster) - lists
    print(f"| {name} | {share * 100:.2f} | {peak:.0f} | {again} after the first |", flush=True)


def peak_kib(pid: int) -> int:
    """Of this process and its children together. `wait4` would give only the largest of them."""
    peaks = (re.findall(r"VmHWM:\s+(\d+)", text) for text in _family(pid, "status"))
    return sum(int(each) for found in peaks for each in found)


def _cpu_seconds(pid: int) -> float:
    stats = (text.rpartition(")")[2].split() for text in _family(pid, "stat"))
    return sum(int(each[11]) + int(each[12]) for each in stats) / os.sysconf("SC_CLK_TCK")


def _family(pid: int, file: str) -> Iterator[str]:
    """That file in /proc, for the process and all below it."""
    try:
        yield Path(f"/proc/{pid}/{file}").read_text()
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # It has just ended.
        return
    for child in " ".join(lists).split():
        yield from _family(int(child), file)


def _lists(cluster: Kubernetes) -> int:
    """By the API server's own count."""
    pattern = r'^apiserver_request_total\{.*resource="nodes".*verb="LIST".*\} (\d+)'
    counts = re.findall(pattern, cluster.request("GET", "/metrics").text, re.M)
    assert counts
    return sum(map(int, counts))
