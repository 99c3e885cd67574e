"""What a node is to be given, whatever the format that takes it there."""

import hashlib
import json
import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from nodepw_agent.agent.profiles import AGENT_UNITS, distro_by_name
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.config import CONFIG_FILE, FIRMWARE_FILE, parse_settings
from nodepw_agent.findings import Problem, usage
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import decode
from nodepw_agent.node.observe import setup_from
from nodepw_agent.node.units import checked_program, report_files, unit_files
from nodepw_agent.policy.facts import Setup
from nodepw_agent.stores import sealing
from nodepw_agent.stores.seeds import (
    CREDENTIAL_NAME,
    FLEET_KEY_FILE,
    SEED_FILE,
    FileSource,
    Seed,
    format_seed,
    invalid_seed,
    parse_seed,
    seed_from,
)

HEADER_SIZE = 4096
# Flatcar's /usr is read-only; on Fedora CoreOS, SELinux lets systemd run nothing from /opt.
_BUNDLE_PATHS = {"fcos": "/usr/local/bin/nodepw-agent", "flatcar": "/opt/bin/nodepw-agent"}
_NOT_BUNDLES = (".deb", ".rpm", ".raw", ".tar", ".tar.gz", ".tgz", ".whl", ".tsv")  # Also in dist/.
_HEADER = re.compile(rb"^nodepw_tree=nodepw-agent-(\S+)-\w+\nnodepw_architecture=(\w+)$", re.M)
_FILE_NAME = re.compile(r"nodepw-agent-(\d[^/-]*)-(x86_64|aarch64)\.run")
_WEB = ("https", "http")
_SEED_SETTING_FILE = f"{CONFIG_FILE}.d/50-seed.yaml"


class RenderOptions(NamedTuple):
    format: str
    variant: str
    bundle: str | None
    bundle_url: str | None
    program: str | None
    units: tuple[str, ...]
    config: str | None
    base: str | None
    node: str | None
    fleet_key: str | None
    share_fleet_key: bool
    generation: int | None
    seed_file: str | None
    inventory: str | None
    out: str | None
    keep_in_firmware: bool
    bundle_sha256: str | None
    report: bool

    @property
    def is_per_node(self) -> bool:
        return self.node is not None or self.inventory is not None

    @property
    def embedded_file(self) -> str | None:
        """The seed or key that every node gets as it is."""
        return self.fleet_key if self.share_fleet_key else self.seed_file


class Inputs(NamedTuple):
    """What is in the files that the options name."""

    config: bytes | None
    base: bytes | None
    bundle: bytes
    embedded: bytes
    fleet_key: bytes  # Opened, to derive each node's seed from.

    def __repr__(self) -> str:
        return "Inputs(...)"


class Bundle(NamedTuple):
    url: str  # Empty when the output carries the bundle itself.
    algorithm: str
    digest: str
    data: bytes = b""


class Build(NamedTuple):
    version: str
    architecture: str


class Payload(NamedTuple):
    files: dict[str, str]  # Configuration and seed, by path. All are 0600.
    units: tuple[str, ...]
    bundle: Bundle | None = None
    variant: str = "fcos"
    program_path: str | None = None
    report: bool = False

    def __repr__(self) -> str:
        return f"Payload({list(self.files)})"

    @property
    def program(self) -> str:
        # An installed one is looked up on the unit's PATH, wherever it was put.
        return self.program_path or (_BUNDLE_PATHS[self.variant] if self.bundle else "nodepw-agent")

    @property
    def agents(self) -> list[str]:
        """The units that need a password: a plain kubelet has none."""
        return [unit for unit in self.units if distro_by_name(unit) != "kubelet"]

    @property
    def chosen_units(self) -> tuple[str, ...]:
        """Empty when the usual ones are all among them."""
        return () if set(AGENT_UNITS) <= set(self.units) else self.units

    @property
    def unit_files(self) -> dict[str, str]:
        unit = self.units[0] if len(self.units) == 1 else None
        reporting = report_files(self.program, unit) if self.report else {}
        return unit_files(self.program, self.units) | reporting

    def for_flatcar(self) -> "Payload":
        if self.bundle and (self.program_path or "").startswith("/usr/"):
            message = f"The bundle cannot go to {self.program_path}: Flatcar's /usr is read-only."
            raise usage(message, "Leave --program out, and it goes to /opt/bin.")
        return self._replace(variant="flatcar")


class Prepared(NamedTuple):
    payload: Payload
    seed_path: str  # Where a node's own seed is to go.
    generation: int


def prepared_from(options: RenderOptions, inputs: Inputs) -> Prepared:
    settings = setup_of(options, inputs).settings
    files = {} if inputs.config is None else {CONFIG_FILE: decode(inputs.config)}
    seed = seed_from(settings.seed) if settings.seed else None
    generation = seed.generation if seed else 0
    if seed and not options.is_per_node and options.generation not in (None, generation):
        raise usage("--generation differs from that in --config.", "Set it in one place.")
    generation = generation if options.generation is None else options.generation
    path = _seed_path(options, seed) if options.embedded_file or options.is_per_node else SEED_FILE
    if options.share_fleet_key:
        files[_SEED_SETTING_FILE] = _fleet_key_setting(path, generation)
    elif seed is None and generation and not options.is_per_node:
        files[_SEED_SETTING_FILE] = f"seed:\n  type: auto\n  generation: {generation}\n"
    if options.keep_in_firmware:
        files[FIRMWARE_FILE] = "keep-in-firmware: true\n"
    if options.embedded_file:
        files[path] = _embeddable(inputs.embedded, options.embedded_file)
    bundle = _bundle(options, inputs)
    units = tuple(dict.fromkeys(unit_name(Root(), unit) for unit in options.units)) or AGENT_UNITS
    program = checked_program(options.program)
    payload = Payload(files, units, bundle, program_path=program, report=options.report)
    payload = payload.for_flatcar() if options.variant == "flatcar" else payload
    return Prepared(payload, path, generation)


def setup_of(options: RenderOptions, inputs: Inputs) -> Setup:
    """Only to check --config and see what it names: no store of this machine is read."""
    sources = [] if inputs.config is None else [(options.config or CONFIG_FILE, inputs.config)]
    return setup_from(Root(), parse_settings(sources))


def _seed_path(options: RenderOptions, seed: Seed | None) -> str:
    path = SEED_FILE
    if seed is not None:
        paths = [source.path for source in seed.sources if isinstance(source, FileSource)]
        if not paths:
            message = (
                f"The node would not read the embedded seed: --config has `type: {seed.type}`."
            )
            raise usage(message, "Make it `file` or `auto`.")
        if (seed.scope == "fleet") != options.share_fleet_key:
            fix = "`scope: fleet` goes with --fleet-key FILE --share-fleet-key, and only with that."
            raise usage(f"--config has `scope: {seed.scope}`, which is not what is embedded.", fix)
        path = paths[0]
    # A node that has lost its configuration takes what it finds there for a seed of its own.
    # With the fleet key there, all such nodes would have one password.
    is_read_by_default = path == SEED_FILE or os.path.basename(path) == CREDENTIAL_NAME
    return FLEET_KEY_FILE if options.share_fleet_key and is_read_by_default else path


def _fleet_key_setting(path: str, generation: int) -> str:
    """The path and the scope are one setting, so whatever replaces one replaces both."""
    return (
        "# This replaces any `seed` in config.yaml. Without `scope`, all nodes get one password.\n"
        f"seed:\n  type: file\n  path: {json.dumps(path, ensure_ascii=False)}\n"
        f"  scope: fleet\n  generation: {generation}\n"
    )


def _embeddable(data: bytes, path: str) -> str:
    """A sealed one goes as it is: only the node can open it."""
    seal = sealing.seal_of(data)
    if seal and (seal.truncated or not data.removeprefix(b"\xef\xbb\xbf").isascii()):
        raise invalid_seed(path, f"it was sealed by {seal.tool}, but is truncated or damaged")
    return "".join(decode(data).split()) if seal else format_seed(parse_seed(data, path)).decode()


def build_in(data: bytes) -> Build | None:
    """What a bundle's first lines say of it. None for any other file."""
    found = _HEADER.search(data[:HEADER_SIZE])
    return found and Build(found[1].decode(errors="replace"), found[2].decode())


def build_named(path_or_url: str) -> Build | None:
    found = _FILE_NAME.search(os.path.basename(path_or_url.partition("?")[0]))
    return found and Build(found[1], found[2])


def _bundle(options: RenderOptions, inputs: Inputs) -> Bundle | None:
    url, path = options.bundle_url or "", options.bundle
    if url:
        is_ignition = options.format in ("butane", "ignition")
        _check_url(url, (*_WEB, "s3", "gs", "tftp") if is_ignition else _WEB)
    if options.bundle_sha256:
        digest = options.bundle_sha256.strip().lower().removeprefix("sha256:")
        if not re.fullmatch("[0-9a-f]{64}", digest):
            fix = "Give only the first word of the bundle's line in SHA256SUMS."
            raise usage("--bundle-sha256 is not 64 hex digits.", fix)
        if path and hashlib.sha256(inputs.bundle).hexdigest() != digest:
            message = "--bundle-sha256 is not the hash of the --bundle file."
            raise usage(message, "Give one of the two.")
        return Bundle(url, "sha256", digest)
    if not path:
        return None
    if path.endswith(_NOT_BUNDLES):
        raise usage(f"A node could not run {path}.", "Name the .run file.")
    if not inputs.bundle:
        raise Problem("file-unreadable", f"{path} is empty.", "Build the bundle: make bundle")
    digest = hashlib.sha512(inputs.bundle).hexdigest()
    return Bundle(url, "sha512", digest, b"" if url else inputs.bundle)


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
