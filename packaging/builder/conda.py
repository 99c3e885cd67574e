"""CPython and its libraries from conda-forge, held to packaging/locks."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from builder.architectures import Architecture
from builder.components import Component
from builder.tools import PACKAGING, PREFIX, BuildError, run, write

PYTHON_VERSION = "3.13"
_BUNDLED = (
    *("bzip2", "libexpat", "libffi", "liblzma", "libmpdec", "libuuid", "libzlib"),
    *("openssl", "python"),
)
_LOCKED = (*_BUNDLED, "pip")


def lock_file(architecture: Architecture) -> Path:
    return PACKAGING / "locks" / f"python-{architecture.name}.lock"


def update_lock(architecture: Architecture) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wanted = ("--dry-run", "--json", f"python={PYTHON_VERSION}", "pip")
        plan = json.loads(_create(architecture, Path(scratch, "env"), *wanted))
    lines = sorted(
        f"{package['name']}={package['version']}={package['build']} {package['sha256']}\n"
        for package in plan["actions"]["LINK"]
        if package["name"] in _LOCKED
    )
    write(lock_file(architecture), "".join(lines))


def install(architecture: Architecture, target: Path) -> None:
    """Fill `target` with the environment (env), its licence texts and its components."""
    pins = dict(line.split() for line in lock_file(architecture).read_text().splitlines())
    options = ("--no-deps", "--no-pyc", "--always-copy", "--skip-run-link-scripts")
    _create(architecture, target / "env", "--quiet", *options, "--relocate-prefix", PREFIX, *pins)
    components = []
    for record in sorted(target.glob("env/conda-meta/*.json")):
        package = json.loads(record.read_text())
        name, spec = package["name"], "{name}={version}={build}".format(**package)
        unpacked = Path(package["extracted_package_dir"])
        archive = unpacked.with_name(package["fn"])
        if hashlib.sha256(archive.read_bytes()).hexdigest() != pins.get(spec):
            raise BuildError(
                f"{archive} does not have the hash in {lock_file(architecture)}. Delete it and "
                "build again; if that does not help, find out why before you run: make lock-python"
            )
        if name in _BUNDLED:
            shutil.copytree(unpacked / "info/licenses", target / "licenses" / name)
            components.append(
                Component(name, package["version"], package["license"], "conda-forge")
            )
    write(target / "components.json", json.dumps(components))


def components(installed: Path) -> list[Component]:
    return [Component(*row) for row in json.loads((installed / "components.json").read_text())]


def _create(architecture: Architecture, prefix: Path, *arguments: str) -> str:
    return run(
        *("micromamba", "create", "--yes", "--prefix", prefix, "--platform", architecture.conda),
        *("--override-channels", "--channel", "conda-forge", *arguments),
        CONDA_OVERRIDE_GLIBC="2.17",
    )
