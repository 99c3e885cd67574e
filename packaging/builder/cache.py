"""Results of build steps, kept under the digest of their inputs and shared between processes."""

import fcntl
import hashlib
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from builder.tools import EPOCH, PACKAGING, files_below, remove

# A test run may still be using a result that a newer one has replaced.
_KEPT_SECONDS = 3600


def digest(paths: Iterable[Path]) -> str:
    """Of the names and contents of files, and of all that is below directories."""
    total = hashlib.sha256()
    for top in paths:
        for path in files_below(top) if top.is_dir() else [top]:
            total.update(f"{path.relative_to(top)}\0".encode())
            total.update(hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:16]


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._recipe = f"{digest(sorted(PACKAGING.glob('builder/*.py')))} {EPOCH}"

    def step(self, name: str, inputs: Iterable[str], fill: Callable[[Path], object]) -> Path:
        """The directory that `fill` makes from these inputs. Its name identifies them."""
        key = hashlib.sha256(" ".join([self._recipe, *inputs]).encode()).hexdigest()[:16]
        result = self.directory / f"{name}.{key}"
        with open(self.directory / f"{name}-lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not result.exists():
                print(f"Building {name}", file=sys.stderr)
                self._drop_unused(name)
                partial = self.directory / f"{name}-partial"
                remove(partial)
                partial.mkdir()
                fill(partial)
                partial.rename(result)
            result.touch()
        return result

    def _drop_unused(self, name: str) -> None:
        for result in self.directory.glob(f"{name}.*"):
            if result.stat().st_mtime < time.time() - _KEPT_SECONDS:
                remove(result.rename(self.directory / f"{name}-dropped-{result.suffix[1:]}"))
