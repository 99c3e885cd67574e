"""Results of build steps, kept under the digest of their inputs and shared between processes."""

import ast
import fcntl
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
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


def default_directory() -> Path:
    """Outside the checkout, so that all of a user's clones and worktrees share it."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nodepw-agent-build")


def _sources(module: str) -> list[Path]:
    """The file of one of the builder's modules, and of those that it imports, at any depth."""
    found, waiting = set(), [module]
    while waiting:
        path = PACKAGING / f"{waiting.pop().replace('.', '/')}.py"
        if path in found or not path.is_file():
            continue
        found.add(path)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                waiting += [str(node.module), *(f"{node.module}.{n.name}" for n in node.names)]
    return sorted(found)


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)

    def step(self, name: str, inputs: Iterable[str], fill: Callable[[Path], object]) -> Path:
        """The directory that `fill` makes. It is made again when `inputs` or fill's code change."""
        function = fill.func if isinstance(fill, partial) else fill
        recipe = [digest(_sources(function.__module__)), str(EPOCH), *inputs]
        key = hashlib.sha256(" ".join(recipe).encode()).hexdigest()[:16]
        result = self.directory / f"{name}.{key}"
        with open(self.directory / f"{name}-lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not result.exists():
                print(f"Building {name}", file=sys.stderr)
                self._drop_unused(name)
                unfinished = self.directory / f"{name}-partial"
                remove(unfinished)
                unfinished.mkdir()
                fill(unfinished)
                unfinished.rename(result)
            result.touch()
        return result

    def _drop_unused(self, name: str) -> None:
        for result in self.directory.glob(f"{name}.*"):
            if result.stat().st_mtime < time.time() - _KEPT_SECONDS:
                remove(result.rename(self.directory / f"{name}-dropped-{result.suffix[1:]}"))
