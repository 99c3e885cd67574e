"""`doctor` on 1 GB of a busy server's log, in which one line in 20 is a failure."""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.node import run

_BYTES = 10**9
_RUNS = 3
_NODES = 50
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
# A child inherits its parent's peak memory, so a small parent has to stand in between.
_REPORT_PEAK = (
    sys.executable,
    "-c",
    "import os, sys; child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ); "
    "print(os.wait4(child, 0)[2].ru_maxrss, file=sys.stderr)",
)


def measure(fraction: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        root, log = Path(directory, "root"), Path(directory, "server.log")
        root.mkdir()
        failures = _write_log(log, int(_BYTES * fraction))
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


def _run_doctor(root: Path, log: Path, failures: int) -> tuple[float, float]:
    started = time.perf_counter()
    result = run("doctor", "--json", "--root", root, "--log", log, through=_REPORT_PEAK)
    seconds = time.perf_counter() - started
    counted = sum(cause["count"] for cause in result.json["causes"])
    assert counted == failures, f"doctor counted {counted} of {failures} failures"
    return seconds, int(result.stderr.split()[-1]) / 1024
