"""CPython and its libraries from conda-forge, held to packaging/locks."""

import asyncio
import hashlib
import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import rattler
from rattler.package_streaming import download_to_path

from builder.architectures import Architecture
from builder.components import Component
from builder.tools import PACKAGING, PREFIX, BuildError, remove, write

PYTHON_VERSION = "3.13"
_OLDEST_GLIBC = "2.17"
_BUNDLED = (
    *("bzip2", "libexpat", "libffi", "liblzma", "libmpdec", "libuuid", "libzlib"),
    *("openssl", "python"),
)
_LOCKED = (*_BUNDLED, "pip")
# The locked packages that conda-forge builds once for all processors.
_NOARCH = ("pip", "sysroot_")
_CHANNEL = "conda-forge"
# Beside an environment: its packages' archives, and their unpacked files.
_PACKAGES = "packages"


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
    host = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in {"__glibc": glibc, "__linux": "3.10", "__unix": "0"}.items()
    ]
    subdirs = [rattler.Subdir(architecture.conda), rattler.Subdir("noarch")]
    solving = rattler.solve(
        [_CHANNEL], wanted, rattler.Gateway(client=_client()), subdirs, virtual_packages=host
    )
    lines = sorted(
        f"{each.name.source}={each.version}={each.build} {(each.sha256 or b'').hex()}\n"
        for each in asyncio.run(solving)
        if each.name.source in names
    )
    write(lock, "".join(lines))


def install_pinned(architecture: Architecture, lock: Path, prefix: Path) -> list[dict[str, Any]]:
    """Install the packages in `lock`, check their hashes, and return conda's record of each."""
    packages = prefix.with_name(_PACKAGES)
    packages.mkdir()

    async def install_all() -> None:
        pins = (line.split() for line in lock.read_text().splitlines())
        records = []
        for name, expected in pins:
            archive = await _download(architecture, name, packages)
            if hashlib.sha256(archive.read_bytes()).hexdigest() != expected:
                raise BuildError(
                    f"{archive.name} does not have the hash in {lock}. Build again; "
                    "if that does not help, find out why before you run: make lock-python"
                )
            records.append(await rattler.RepoDataRecord.from_package_archive(archive))
        await rattler.install(
            records,
            prefix,
            cache_dir=packages,
            platform=rattler.Subdir(architecture.conda),
            show_progress=False,
            alternative_target_prefix=PREFIX,
        )

    asyncio.run(install_all())
    return [json.loads(path.read_text()) for path in sorted(prefix.glob("conda-meta/*.json"))]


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
    remove(target / _PACKAGES)


def components(installed: Path) -> list[Component]:
    return [Component(*row) for row in json.loads((installed / "components.json").read_text())]


async def _download(architecture: Architecture, pin: str, directory: Path) -> Path:
    archive = directory / f"{pin.replace('=', '-')}.conda"
    subdir = "noarch" if pin.startswith(_NOARCH) else architecture.conda
    url = f"{rattler.Channel(_CHANNEL).base_url}{subdir}/{archive.name}"
    try:
        await download_to_path(_client(), url, archive)
    except Exception as failure:  # rattler's errors have no base class of their own.
        raise BuildError(
            f"Cannot download {url}: {failure}\n"
            "Check the network and HTTPS_PROXY, or name a mirror in ~/.pixi/config.toml."
        ) from None
    return archive


def _client() -> rattler.Client:
    """With the machine's mirrors, proxies and certificates, which pixi's settings name."""
    return rattler.Client.from_config(rattler.Config.load_from_default_locations("pixi"))
