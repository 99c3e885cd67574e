"""The bundle that nodes are to run: how it is pinned, and what is known about it."""

import hashlib
import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from nodepw_agent.findings import Finding, Problem, usage, warning

HEADER_SIZE = 4096
_NOT_BUNDLES = (".deb", ".rpm", ".raw", ".tar", ".tar.gz", ".tgz", ".whl", ".tsv")  # Also in dist/.
_HEADER = re.compile(rb"^nodepw_tree=nodepw-agent-(\S+)-\w+\nnodepw_architecture=(\w+)$", re.M)
_FILE_NAME = re.compile(r"nodepw-agent-(\d[^/-]*)-(x86_64|aarch64)\.run")


class Bundle(NamedTuple):
    url: str  # Empty when the output carries the bundle itself.
    sha512: str  # Empty when only the SHA-256 is known.
    data: bytes = b""
    sha256: str = ""

    @property
    def algorithm(self) -> str:
        return "sha512" if self.sha512 else "sha256"

    @property
    def digest(self) -> str:
        return self.sha512 or self.sha256


class Build(NamedTuple):
    version: str
    architecture: str


def build_in(data: bytes) -> Build | None:
    """What a bundle's first lines say of it. None for any other file."""
    found = _HEADER.search(data[:HEADER_SIZE])
    return found and Build(found[1].decode(errors="replace"), found[2].decode())


def build_named(path_or_url: str) -> Build | None:
    found = _FILE_NAME.search(os.path.basename(path_or_url.partition("?")[0]))
    return found and Build(found[1], found[2])


def checked_bundle(data: bytes, path: str, url: str | None, schemes: tuple[str, ...]) -> Bundle:
    if url is not None:
        _check_url(url, schemes)
    if path.endswith(_NOT_BUNDLES):
        raise usage(f"A node could not run {path}.", "Name the .run file.")
    if not data:
        raise Problem("file-unreadable", f"{path} is empty.", "Build the bundle: make bundle")
    return Bundle(url or "", hashlib.sha512(data).hexdigest(), b"" if url else data)


def bundle_by_hash(sha256: str, url: str, schemes: tuple[str, ...], data: bytes | None) -> Bundle:
    """`data` is the file, if that was given too."""
    _check_url(url, schemes)
    if not re.fullmatch("[0-9a-f]{64}", digest := sha256.strip().lower().removeprefix("sha256:")):
        fix = "Give only the first word of the bundle's line in SHA256SUMS."
        raise usage("--bundle-sha256 is not 64 hex digits.", fix)
    if data is not None and hashlib.sha256(data).hexdigest() != digest:
        raise usage("--bundle-sha256 is not the hash of the --bundle file.", "Give one of the two.")
    return Bundle(url, "", sha256=digest)


def other_file_at(url: str, data: bytes) -> list[Finding]:
    """Whether the address, by its name, serves another file than the one whose hash is pinned."""
    served, pinned = build_named(url), build_in(data)
    if not served or not pinned or served == pinned:
        return []
    message = (
        f"The output pins the bundle of {pinned.version} for {pinned.architecture}, but "
        f"--bundle-url names that of {served.version} for {served.architecture}. "
        "Nodes would refuse the download."
    )
    fix = "Pin the file that is served, with --bundle FILE or --bundle-sha256 HEX."
    return [warning("bundle-differs", message, fix)]


def _check_url(url: str, schemes: tuple[str, ...]) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if not (
        parts.scheme in schemes and parts.hostname and url.isprintable() and url == url.strip()
    ):
        fix = f"Give one line that starts with {' or '.join(f'{each}://' for each in schemes)}."
        raise usage("--bundle-url is not a URL that the node could fetch.", fix)
