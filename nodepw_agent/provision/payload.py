"""What a node is to be given, whatever the format that takes it there."""

import hashlib
from typing import NamedTuple
from urllib.parse import urlsplit

from nodepw_agent.findings import Problem, usage
from nodepw_agent.host.text import read_argument
from nodepw_agent.provision.units import unit_files

_BUNDLE_LIMIT = 256 << 20
_NOT_BUNDLES = (".deb", ".rpm", ".raw", ".tar.gz", ".whl", ".tsv")  # What else is in dist/.
# Flatcar's /usr is read-only; on Fedora CoreOS, SELinux lets systemd run nothing from /opt.
_BUNDLE_PATHS = {"fcos": "/usr/local/bin/nodepw-agent", "flatcar": "/opt/bin/nodepw-agent"}


class Bundle(NamedTuple):
    url: str
    sha512: str


class Payload(NamedTuple):
    files: dict[str, str]  # Configuration and seed, by path. All are 0600.
    units: tuple[str, ...]
    bundle: Bundle | None = None
    variant: str = "fcos"
    program_path: str | None = None

    def __repr__(self) -> str:
        return f"Payload({list(self.files)})"

    @property
    def program(self) -> str:
        # An installed one is looked up on the unit's PATH, wherever it was put.
        return self.program_path or (_BUNDLE_PATHS[self.variant] if self.bundle else "nodepw-agent")

    @property
    def unit_files(self) -> dict[str, str]:
        return unit_files(self.program, self.units)


def pinned_bundle(path: str, url: str, schemes: tuple[str, ...]) -> Bundle:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in schemes and bool(parts.hostname) and url.isprintable()
    except ValueError:
        is_sound = False
    if not is_sound or url != url.strip():
        fix = f"Give one line that starts with {' or '.join(f'{each}://' for each in schemes)}."
        raise usage("--bundle-url is not a URL that the node could fetch.", fix)
    if path.endswith(_NOT_BUNDLES):
        raise usage(f"A node could not run {path}.", "Name the .run file.")
    if not (data := read_argument(path, _BUNDLE_LIMIT)):
        raise Problem("file-unreadable", f"{path} is empty.", "Build the bundle: make dist")
    return Bundle(url, hashlib.sha512(data).hexdigest())
