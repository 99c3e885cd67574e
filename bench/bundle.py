"""The bundle's size, and the time of its first start, which unpacks it."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.dist import release_file
from tests.support.node import clean_environment
from tests.support.parts import sh

_RUNS = 7


class FirstStart(NamedTuple):
    seconds: float
    unpacked_mib: float


def first_start(bundle: Path) -> FirstStart:
    """`ensure` on a new node, with nothing unpacked yet. On a disk, so that the syncs count."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        root, place = Path(directory, "root"), Path(directory, "unpacked")
        root.mkdir()
        env = {**clean_environment(), "NODEPW_AGENT_UNPACK_DIR": str(place)}
        started = time.perf_counter()
        sh(bundle, "ensure", "--root", root, env=env)
        seconds = time.perf_counter() - started
        return FirstStart(seconds, int(sh("du", "-sk", place).split()[0]) / 1024)


def print_table() -> None:
    native, other = release_file("run"), release_file("run", "aarch64")
    starts = [first_start(native) for _ in range(_RUNS)]
    seconds = statistics.median(start.seconds for start in starts)
    print("| Bundle | File | Unpacked | First `ensure` |\n|---|---|---|---|")
    print(f"| x86-64 | {_size(native)} | {starts[0].unpacked_mib:.0f} MiB | {seconds:.2f} s |")
    print(f"| aarch64 | {_size(other)} | | |")


def _size(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:.1f} MB"
