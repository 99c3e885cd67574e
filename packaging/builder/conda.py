"""CPython and its libraries from conda-forge, held to packaging/locks."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from builder.architectures import Architecture
from builder.components import Component
from builder.tools import PACKAGING, PREFIX, BuildError, run, write

PYTHON_VERSION = "3.13"
_OLDEST_GLIBC = "2.17"
_BUNDLED = (
    *("bzip2", "libexpat", "libffi", "liblzma", "libmpdec", "libuuid", "libzlib"),
    *("openssl", "python"),
)
_LOCKED = (*_BUNDLED, "pip")


def lock_file(architecture: Architecture) -> Path:
    return PACKAGING / "locks" / f"python-{architecture.name}.lock"


def update_lock(architecture: Architecture) -> None:
    pin(architecture, lock_file(architecture), [f"python={PYTHON_VERSION}", "pip"], _LOCKED)


def pin(
    architecture: Architecture,
    lock: Path,
    wanted: Sequence[str],
    names: Collection[str],
    glibc: str = _OLDEST_GLIBC,
) -> None:
    """Resolve `wanted`, and write the builds and hashes of the packages in `names` to `lock`."""
    with tempfile.TemporaryDirectory() as scratch:
        said = _create(architecture, Path(scratch, "env"), glibc, "--dry-run", "--json", *wanted)
    lines = sorted(
        f"{package['name']}={package['version']}={package['build']} {package['sha256']}\n"
        for package in json.loads(said)["actions"]["LINK"]
        if package["name"] in names
    )
    write(lock, "".join(lines))


def install_pinned(
    architecture: Architecture, lock: Path, prefix: Path, glibc: str = _OLDEST_GLIBC
) -> list[dict[str, Any]]:
    """Install the packages in `lock`, check their hashes, and return conda's record of each."""
    pins = dict(line.split() for line in lock.read_text().splitlines())
    options = ("--quiet", "--no-deps", "--no-pyc", "--always-copy", "--skip-run-link-scripts")
    _create(architecture, prefix, glibc, *options, "--relocate-prefix", PREFIX, *pins)
    packages = [json.loads(path.read_text()) for path in sorted(prefix.glob("conda-meta/*.json"))]
    for package in packages:
        archive = Path(package["extracted_package_dir"]).with_name(package["fn"])
        expected = pins.get("{name}={version}={build}".format(**package))
        if hashlib.sha256(archive.read_bytes()).hexdigest() != expected:
            raise BuildError(
                f"{archive} does not have the hash in {lock}. Delete it and build again; "
                "if that does not help, find out why before you run: make lock-python"
            )
    return packages


def as_component(package: dict[str, Any], top: Path, name: str | None = None) -> Component:
    """Describe an installed package, and copy any licence texts that it has to `top`/licenses."""
    name, version = name or package["name"], package["version"]
    source, texts = Path(package["extracted_package_dir"], "info/licenses"), ""
    if source.is_dir():
        texts = f"licenses/{name}"
        shutil.copytree(source, top / texts)
    purl = f"pkg:conda/{package['name']}@{version}?channel=conda-forge"
    return Component(name, version, package["license"], "conda-forge", purl, texts)


def install(architecture: Architecture, target: Path) -> None:
    """Fill `target` with the environment (env), its licence texts and its components."""
    packages = install_pinned(architecture, lock_file(architecture), target / "env")
    bundled = [as_component(each, target) for each in packages if each["name"] in _BUNDLED]
    write(target / "components.json", json.dumps(bundled))


def components(installed: Path) -> list[Component]:
    return [Component(*row) for row in json.loads((installed / "components.json").read_text())]


def _create(architecture: Architecture, prefix: Path, glibc: str, *arguments: str) -> str:
    return run(
        *("micromamba", "create", "--yes", "--prefix", prefix, "--platform", architecture.conda),
        *("--override-channels", "--channel", "conda-forge", *arguments),
        CONDA_OVERRIDE_GLIBC=glibc,
    )
