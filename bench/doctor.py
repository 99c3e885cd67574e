"""`doctor` on 1 GB of a busy server's log, and on the logs of 2,500 nodes with one base name."""

import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.support.node import run

_BYTES = 10**9
_RUNS = 3
_NODES = 50
_NAMESAKES = 2500
_ROUTINE = (
    'I0708 22:24:21.{n:06} 1273 reconciler_common.go:258] "operationExecutor.MountVolume started '
    'for volume \\"kube-api-access-{n:x}\\"" pod="kube-system/coredns-{n:x}"',
    'E0708 22:24:21.{n:06} 1273 pod_workers.go:1298] "Error syncing pod, skipping" err="network '
    'is not ready: container runtime network not ready" pod="default/web-{n:x}"',
    'time="2024-07-08T22:24:21Z" level=info msg="Tunnel authorizer set Kubelet Port {n}"',
)
_FAILURE = (
    'time="2024-07-08T22:24:21Z" level=error msg="Sending HTTP 403 response to 192.0.2.{node}:'
    '{port}: unable to verify password for node worker-{node}: hash does not match"'
)
_REJECTED = (
    'time="2024-07-08T22:24:21Z" level=info msg="Waiting to retrieve agent configuration; server '
    'is not ready: Node password rejected, duplicate hostname"'
)
_STARTED = 'time="2024-07-08T22:25:21Z" level=info msg="Running kubelet --address=0.0.0.0"'
# A child inherits its parent's peak memory, so a small parent has to stand in between.
_REPORT_PEAK = (
    sys.executable,
    "-c",
    "import os, sys; child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ); "
    "used = os.wait4(child, 0)[2]; "
    "print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)",
)


def measure(fraction: float) -> dict[str, float]:
    """One line in 20 is a failure. The seconds are CPU time."""
    return _measure(lambda log: _write_log(log, int(_BYTES * fraction)))


def measure_namesakes(fraction: float) -> dict[str, float]:
    """Nodes named worker-ID, as `with-node-id` gives. Each is refused, and half then recover."""
    return _measure(lambda log: _write_namesakes(log, int(_NAMESAKES * fraction)))


def _measure(write_log: Callable[[Path], int]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        root, log = Path(directory, "root"), Path(directory, "server.log")
        root.mkdir()
        failures = write_log(log)
        runs = [_run_doctor(root, log, failures) for _ in range(_RUNS)]
    seconds, peak_mib = map(statistics.median, zip(*runs, strict=True))
    return {"seconds": seconds, "peak_mib": peak_mib}


def _write_log(path: Path, size: int) -> int:
    chance = random.Random(0)
    lines = [
        (chance.choice(_ROUTINE) if number % 20 else _FAILURE).format(
            n=chance.randrange(10**6), node=chance.randrange(_NODES), port=32768 + number // 20
        )
        for number in range(20_000)
    ]
    stretch = "".join(f"Jul  8 22:24:21 cp-1 rke2[1273]: {line}\n" for line in lines).encode()
    repeats = -(-size // len(stretch))
    with path.open("wb") as log:
        for _ in range(repeats):
            log.write(stretch)
    return repeats * len(lines) // 20


def _write_namesakes(path: Path, nodes: int) -> int:
    lines = []
    for number in range(nodes):
        host = f"worker-{number:08x}"
        failure = _FAILURE.replace("worker-{node}", host).format(node=number % 250, port=32768)
        lines += [("cp-1", failure), (host, _REJECTED), *[(host, _STARTED)] * (number % 2)]
    path.write_text("".join(f"Jul  8 22:24:21 {host} rke2[1]: {line}\n" for host, line in lines))
    return nodes


def _run_doctor(root: Path, log: Path, failures: int) -> tuple[float, float]:
    result = run("doctor", "--json", "--root", root, "--log", log, through=_REPORT_PEAK)
    counted = sum(cause["count"] for cause in result.json["causes"])
    assert counted == failures, f"doctor counted {counted} of {failures} failures"
    seconds, peak_kib = result.stderr.split()[-2:]
    return float(seconds), int(peak_kib) / 1024
