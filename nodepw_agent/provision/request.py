"""`render`'s options, checked against each other and turned into a payload."""

import json
import os
from typing import NamedTuple

from nodepw_agent import sealing
from nodepw_agent.agent.profiles import AGENT_UNITS
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.config import CONFIG_FILE, FIRMWARE_FILE, parse_settings
from nodepw_agent.findings import Finding, info, usage
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import decode
from nodepw_agent.node.observe import setup_from
from nodepw_agent.policy.facts import Setup
from nodepw_agent.provision.bundle import Bundle, bundle_by_hash, checked_bundle
from nodepw_agent.provision.payload import Payload
from nodepw_agent.provision.units import checked_program
from nodepw_agent.seeds.base import CREDENTIAL_NAME
from nodepw_agent.seeds.encoding import format_seed, invalid_seed, parse_seed
from nodepw_agent.seeds.seed import Seed, seed_from
from nodepw_agent.seeds.sources import FLEET_KEY_FILE, SEED_FILE, FileSource

_WEB = ("https", "http")
_SEED_SETTING_FILE = f"{CONFIG_FILE}.d/50-seed.yaml"


class RenderOptions(NamedTuple):
    format: str
    variant: str = "fcos"
    bundle: str | None = None
    bundle_url: str | None = None
    program: str | None = None
    units: tuple[str, ...] = ()
    config: str | None = None
    base: str | None = None
    node: str | None = None
    fleet_key: str | None = None
    share_fleet_key: bool = False
    generation: int | None = None
    seed_file: str | None = None
    inventory: str | None = None
    out: str | None = None
    keep_in_firmware: bool = False
    bundle_sha256: str | None = None
    report: bool = False

    @property
    def is_per_node(self) -> bool:
        return self.node is not None or self.inventory is not None

    @property
    def embedded_file(self) -> str | None:
        """The seed or key that every node gets as it is."""
        return self.fleet_key if self.share_fleet_key else self.seed_file


class Inputs(NamedTuple):
    """What is in the files that the options name."""

    config: bytes | None = None
    base: bytes | None = None
    bundle: bytes = b""
    embedded: bytes = b""
    fleet_key: bytes = b""  # Opened, to derive each node's seed from.

    def __repr__(self) -> str:
        return "Inputs(...)"


class Prepared(NamedTuple):
    payload: Payload
    seed_path: str  # Where a node's own seed is to go.
    generation: int


def check_options(options: RenderOptions) -> None:
    for name, value in options._asdict().items():
        if value == "" and name != "program":  # That has its own rule, shared with `install`.
            raise usage(f"--{name.replace('_', '-')} is empty.", "Check the variable behind it.")
    if [value for name, value in options._asdict().items() if name != "out"].count("-") > 1:
        raise usage("Only one file can come from standard input.", "Name the others.")
    seeds = (options.node, options.inventory, options.seed_file, options.share_fleet_key or None)
    if options.format == "capi" and (options.is_per_node or options.seed_file is not None):
        fix = "Use --keep-in-firmware, or for a seed on each Metal3 host: docs/reference/seeds.md"
        raise usage("A capi template serves many machines, so it embeds no node seed.", fix)
    if sum(option is not None for option in seeds) > 1:
        fix = "Use one of --node, --inventory, --seed-file and --share-fleet-key."
        raise usage("The seed is given in more than one way.", fix)
    if (options.is_per_node or options.share_fleet_key) and not options.fleet_key:
        raise usage("That needs a fleet key.", "Add --fleet-key FILE.")
    if options.fleet_key and not (options.is_per_node or options.share_fleet_key):
        raise usage(
            "The fleet key would let every node compute every other node's password.",
            "Add --node NAME or --inventory FILE, or accept that with --share-fleet-key.",
        )
    if options.generation is not None and not (options.fleet_key or options.format == "capi"):
        raise usage("--generation has no effect without a fleet key.", "Add --fleet-key FILE.")
    if options.bundle_url and not (options.bundle or options.bundle_sha256):
        fix = "Add --bundle FILE or --bundle-sha256 HEX, or run this command from the bundle."
        raise usage("--bundle-url needs the bundle's hash, so that nodes can check it.", fix)
    if options.bundle_sha256 and not options.bundle_url:
        raise usage("--bundle-sha256 pins a download.", "Add --bundle-url URL.")
    if options.bundle and not options.bundle_url and options.format == "capi":
        message = "Cluster API keeps a machine's data in a Secret, which the bundle does not fit."
        raise usage(message, "Add --bundle-url, or put the package in the image.")
    if bool(options.inventory) != bool(options.out):
        raise usage("--inventory and --out go together.", "Give the list and a directory.")


def prepared_from(options: RenderOptions, inputs: Inputs) -> Prepared:
    settings = _setup(options, inputs).settings
    files = {} if inputs.config is None else {CONFIG_FILE: decode(inputs.config)}
    seed = seed_from(settings.seed) if settings.seed else None
    generation = seed.generation if seed else 0
    if seed and not options.is_per_node and options.generation not in (None, generation):
        raise usage("--generation differs from that in --config.", "Set it in one place.")
    generation = generation if options.generation is None else options.generation
    path = _seed_path(options, seed) if options.embedded_file or options.is_per_node else SEED_FILE
    if options.share_fleet_key:
        files[_SEED_SETTING_FILE] = _fleet_key_setting(path, generation)
    elif seed is None and options.format == "capi":
        setting = "seed:\n  type: auto\n" + (f"  generation: {generation}\n" if generation else "")
        files[_SEED_SETTING_FILE if files else CONFIG_FILE] = setting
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


def unprotected_hosts(options: RenderOptions, inputs: Inputs) -> list[Finding]:
    """One line on the hosts that would still lose their password."""
    setup = _setup(options, inputs)
    settings, seed = setup.settings, seed_from(setup.settings.seed)
    has_seed = options.embedded_file or options.is_per_node or seed.scope == "fleet"
    in_firmware = bool(options.keep_in_firmware or settings.keep_in_firmware)
    in_firmware |= any(store.in_firmware for store in setup.stores)
    if has_seed or in_firmware or seed.type not in ("auto", "none"):
        return []
    hosts = "hosts with no usable TPM" if seed.type == "auto" else "hosts"
    event = "lose the stores in --config" if settings.stores else "are re-imaged or have no disk"
    message = f"This does not protect {hosts} that {event}; for those, add --keep-in-firmware."
    return [info("hosts-unprotected", message, "")]


def _setup(options: RenderOptions, inputs: Inputs) -> Setup:
    """Only to check --config and see what it names: no store of this machine is read."""
    sources = [] if inputs.config is None else [(options.config or CONFIG_FILE, inputs.config)]
    return setup_from(Root(), parse_settings(sources))


def _bundle(options: RenderOptions, inputs: Inputs) -> Bundle | None:
    schemes = (*_WEB, "s3", "gs", "tftp") if options.format in ("butane", "ignition") else _WEB
    if options.bundle_sha256 and options.bundle_url:
        data = inputs.bundle if options.bundle else None
        return bundle_by_hash(options.bundle_sha256, options.bundle_url, schemes, data)
    if options.bundle:
        return checked_bundle(inputs.bundle, options.bundle, options.bundle_url, schemes)
    return None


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
