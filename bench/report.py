"""What one report costs the API server, and one check a supervisor."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from pathlib import Path

from nodepw_agent.agent.settings import read_agent
from nodepw_agent.host.root import Root
from nodepw_agent.server.report import OwnNode
from nodepw_agent.server.report_format import NodeReport, annotation_text, conditions
from tests.support.kubernetes import NODES, running_kubernetes
from tests.support.node import Node

_REQUESTS = 300
_IMAGES = [
    {"names": [f"registry.example/team/app-{n}@sha256:{n:064x}", f"registry.example/app-{n}:1.0"]}
    for n in range(50)
]


def _servers_cpu() -> float:
    """The seconds that this process's children, etcd and the API server, have used."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in children)
    return sum(int(each[11]) + int(each[12]) for each in stats) / os.sysconf("SC_CLK_TCK")


def _milliseconds_each(request: Callable[[int], object]) -> float:
    before = _servers_cpu()
    for number in range(_REQUESTS):
        request(number)
    return (_servers_cpu() - before) * 1000 / _REQUESTS


def main() -> None:
    with tempfile.TemporaryDirectory() as top, running_kubernetes(top) as cluster:
        cluster.add_node("node-1", ready=True, images=_IMAGES)
        node = Node(Path(top, "root"))
        login = Path(cluster.node_kubeconfig("node-1")).read_text()
        node.write("/var/lib/rancher/rke2/agent/kubelet.kubeconfig", login)
        root, now = Root(str(node.root)), datetime.now(timezone.utc)
        agent = read_agent(root, "rke2-agent.service")
        own = OwnNode(root, agent)

        def size() -> int:
            return len(json.dumps(cluster.call("GET", f"{NODES}/node-1"), separators=(",", ":")))

        def write(number: int) -> None:
            moment = now + timedelta(hours=number)
            report = NodeReport(moment, True, True, True, False, now, "", ("reimage-unprotected",))
            times = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), f"{moment:%FT%TZ}")
            own.write(annotation_text(report), [c._asdict() | times for c in conditions(report)])

        bare = size()
        print(f"write: {_milliseconds_each(write):.1f} ms of API server and etcd CPU")
        print(f"read: {_milliseconds_each(lambda _: OwnNode(root, agent)):.1f} ms")
        print(f"the Node's JSON: {bare} bytes, and {size()} with a report")
    before = time.process_time()
    for _ in range(10):
        hashlib.scrypt(b"password", salt=bytes(8), n=1 << 15, r=8, p=1, maxmem=64 << 20)
    print(f"a supervisor's scrypt for one check: {(time.process_time() - before) * 100:.0f} ms")
