"""The files of a release, and the cached steps that lead to each."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from builder import archives, chart, components, conda, image, packages, runtime, sbom, tree
from builder.architectures import Architecture, native
from builder.cache import Cache, digest
from builder.tools import PACKAGING, REPOSITORY, files_below, write
from nodepw_agent import __version__

_STEM = f"nodepw-agent-{__version__}"
_OURS, _SUMS = "nodepw[-_]agent-*", "SHA256SUMS"
FORMATS: dict[str, Callable[[Architecture, Path, Path], None]] = {
    "run": archives.bundle,
    "deb": packages.deb,
    "rpm": packages.rpm,
    "tar.gz": archives.tarball,
    "raw": archives.sysext,
}


class Release:
    def __init__(self, cache: Cache, image_repository: str) -> None:
        self._cache = cache
        self._image_repository = image_repository
        self._files = digest([PACKAGING / "files"])
        with tempfile.TemporaryDirectory() as scratch:
            wheel = tree.build_wheel(Path(scratch))
            copy = partial(shutil.copy, wheel)
            self.wheel = cache.step("wheel", [digest([wheel])], copy) / wheel.name

    def file(self, architecture: Architecture, extension: str) -> Path:
        source = self._tree(architecture) if extension == "run" else self._root(architecture)
        name = f"{_STEM}-{architecture.name}.{extension}"
        directory = self._cache.step(
            f"{extension.replace('.', '-')}-{architecture.name}",
            [source.name],
            lambda target: FORMATS[extension](architecture, source, target / name),
        )
        return directory / name

    def files(self, architectures: Sequence[Architecture]) -> Path:
        """A directory in the cache with every file of the release, and their checksums."""
        # The chart comes first, because it checks the name of the image's repository.
        shared = [
            self.wheel,
            *files_below(self.chart_files()),
            *files_below(self.image_files(architectures)),
        ]
        files = {path.name: path for path in shared}
        for architecture in architectures:
            built = [self.file(architecture, extension) for extension in FORMATS]
            files.update({path.name: path for path in built})
            source, stem = self._tree(architecture), f"{_STEM}-{architecture.name}"
            files[f"{stem}.components.tsv"] = source / components.LIST
            files[f"{stem}.cdx.json"] = source / tree.SBOM
        inputs = [str(path.relative_to(self._cache.directory)) for path in files.values()]
        return self._cache.step("release", inputs, partial(_gather, files))

    def publish(self, architectures: Sequence[Architecture], out: Path) -> None:
        """Put every file in `out`, in place of an earlier release and its signatures."""
        source = self.files(architectures)
        out.mkdir(parents=True, exist_ok=True)
        for pattern in (_OURS, f"{_SUMS}*"):
            for earlier in out.glob(pattern):
                earlier.unlink()
        for path in source.iterdir():
            shutil.copy(path, out)

    def publish_bundle(self, architecture: Architecture, out: Path) -> str:
        """Put it in `out`, in place of any other version's. Returns its hash and its path."""
        source = self.file(architecture, "run")
        out.mkdir(parents=True, exist_ok=True)
        for earlier in out.glob(f"{_OURS}-{architecture.name}.run"):
            earlier.unlink()
        shutil.copy(source, out)
        _write_sums(out)
        return f"{_sha256(source)}  {out / source.name}"

    def publish_image(self, architectures: Sequence[Architecture], out: Path) -> list[Path]:
        """Put the chart's files and the image in `out`. Returns their paths."""
        sources = [*files_below(self.chart_files()), *files_below(self.image_files(architectures))]
        out.mkdir(parents=True, exist_ok=True)
        published = [Path(shutil.copy(source, out)) for source in sources]
        _write_sums(out)
        return published

    def chart_files(self) -> Path:
        inputs = [digest([chart.CHART, REPOSITORY / "LICENSE"]), _STEM, self._image_repository]
        fill = partial(chart.build, repository=self._image_repository)
        return self._cache.step("chart", inputs, fill)

    def image_files(self, architectures: Sequence[Architecture]) -> Path:
        """A directory with the image archive and its SBOM."""
        programs = {
            each: image.Program(self._tree(each), self.file(each, "run")) for each in architectures
        }

        def fill(target: Path) -> None:
            archive = target / f"{_STEM}-image.tar"
            image.build(self._cache, programs, archive, self._image_repository)
            listed = []
            for architecture, program in programs.items():
                listed += components.read_table(program.tree / components.LIST)
                listed += image.components(self._cache, architecture)
            write(target / f"{_STEM}-image.cdx.json", sbom.document(listed, "container"))

        inputs = [
            *(program.bundle.parent.name for program in programs.values()),
            digest([REPOSITORY / "deploy", PACKAGING / "locks"]),
            self._image_repository,
        ]
        return self._cache.step("image", inputs, fill)

    def _conda(self, architecture: Architecture) -> Path:
        inputs = [digest([conda.lock_file(architecture)])]
        fill = partial(conda.install, architecture)
        return self._cache.step(f"conda-{architecture.name}", inputs, fill)

    def _tree(self, architecture: Architecture) -> Path:
        installed, host = self._conda(architecture), self._conda(native())
        python = host / f"env/bin/python{conda.PYTHON_VERSION}"
        dependencies = self._cache.step(
            f"runtime-{architecture.name}",
            [installed.name, host.name, digest([runtime.REQUIREMENTS])],
            partial(runtime.assemble, architecture, installed, python),
        )
        return self._cache.step(
            f"tree-{architecture.name}",
            [dependencies.name, self.wheel.parent.name, self._files],
            partial(tree.assemble, dependencies, self.wheel, python),
        )

    def _root(self, architecture: Architecture) -> Path:
        source = self._tree(architecture)
        inputs = [source.name, digest([tree.MAN_PAGE])]
        return self._cache.step(f"root-{architecture.name}", inputs, partial(tree.stage, source))


def _gather(files: Mapping[str, Path], target: Path) -> None:
    for name, path in files.items():
        os.link(path, target / name)
    _write_sums(target)


def _write_sums(directory: Path) -> None:
    names = sorted(path.name for path in directory.glob(_OURS))
    write(directory / _SUMS, "".join(f"{_sha256(directory / name)}  {name}\n" for name in names))


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
