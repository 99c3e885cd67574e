"""What `cluster repair --watch` costs in the cluster that bench/cluster.py has filled."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from tests.pod.artifacts import CHART, helm
from tests.pod.repair_pod import repair_pod
from tests.support.kubernetes import Kubernetes

_MINUTE = 60
_DOWN_FOR = 600  # The chart's default. Each lent name is looked at once in this time.
_LENT = 500
_STATUS_SECONDS = 300  # A kubelet posts its Node's status this often, if nothing changes.


def print_table(cluster: Kubernetes, nodes: int) -> None:
    print(f"| `--watch`, {nodes:,} Nodes | Seconds | % of a core | Peak MiB |\n|---|---|---|---|")
    names = [f"worker-{number}" for number in range(nodes)]
    lent, reporting = names[-_LENT:], itertools.cycle(names[:-_LENT])

    def print_row(title: str, pid: int, seconds: int, changes_each_second: int = 0) -> None:
        cpu, started = _cpu_seconds(pid), time.monotonic()
        for second in range(seconds):
            for name in itertools.islice(reporting, changes_each_second):
                cluster.set_ready(name, "True")
            time.sleep(max(0.0, started + second + 1 - time.monotonic()))
        share = (_cpu_seconds(pid) - cpu) / (time.monotonic() - started)
        print(
            f"| {title} | {seconds} | {share * 100:.2f} | {peak_kib(pid) / 1024:.0f} |", flush=True
        )

    with cluster.start("repair", "--watch", f"--down-for={_DOWN_FOR}s") as process:
        next(line for line in process.stderr if "Watching" in line)
        print_row("through kubectl, nothing changes", process.pid, _MINUTE)
    values = "--set=installHook=false,autoRepair.enabled=true"
    helm("install", "nodepw-agent", CHART, "--namespace=default", values, env=cluster.environment())
    with repair_pod(cluster, "default") as pod:
        pid, rate = pod.process.pid, nodes // _STATUS_SECONDS
        print_row("as the chart's pod, nothing changes", pid, _MINUTE)
        print_row(f"as the chart's pod, {rate} Nodes change each second", pid, _MINUTE, rate)
        cluster.each(cluster.backdate, lent)
        cluster.each(lambda name: cluster.set_ready(name, "Unknown", minutes_ago=60), lent)
        pod.wait_for("Deleted", _LENT, seconds=_DOWN_FOR)
        print_row(f"the same, in the minute after lending {_LENT} names", pid, _MINUTE, rate)
        print_row(f"the same, with {_LENT} names lent", pid, _DOWN_FOR, rate)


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
