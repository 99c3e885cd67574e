"""`render --inventory` for 10,000 nodes."""

import statistics
import tempfile
import time
from pathlib import Path

from tests.support.node import SEED_TEXT, run

_NODES = 10_000
_RUNS = 3


def measure(fraction: float) -> dict[str, float]:
    count, times = int(_NODES * fraction), []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        Path(directory, "key").write_text(SEED_TEXT)
        Path(directory, "nodes").write_text("".join(f"worker-{n}\n" for n in range(count)))
        for number in range(_RUNS):
            options = ("--fleet-key", "key", "--inventory", "nodes", "--out", f"out-{number}")
            started = time.perf_counter()
            run("render", "butane", *options, cwd=directory)
            times.append(time.perf_counter() - started)
            assert len(list(Path(directory, f"out-{number}").iterdir())) == count
    return {"seconds": statistics.median(times)}
