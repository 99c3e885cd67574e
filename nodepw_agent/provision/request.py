"""`render`'s options, checked against each other and turned into a payload."""

from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names, sealing
from nodepw_agent.agent.profiles import AGENT_UNITS
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.boot.setup import setup_from
from nodepw_agent.config import CONFIG_FILE, parse_settings
from nodepw_agent.findings import usage
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import decode, read_argument
from nodepw_agent.host.yamltree import YAML_LIMIT
from nodepw_agent.provision.payload import Payload, pinned_bundle
from nodepw_agent.seeds.encoding import SEED_LIMIT, format_seed, invalid_seed, parse_seed
from nodepw_agent.seeds.file import SEED_FILE, FileSource
from nodepw_agent.seeds.seed import Seed

_WEB = ("https", "http")
_FIRMWARE_FILE = f"{CONFIG_FILE}.d/50-keep-in-firmware.yaml"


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

    @property
    def is_per_node(self) -> bool:
        return self.node is not None or self.inventory is not None


class Prepared(NamedTuple):
    payload: Payload
    seed_path: str  # Where a node's own seed is to go.
    generation: int


def prepare(request: RenderOptions) -> Prepared:
    _check_options(request)
    files: dict[str, str] = {}
    seed = None
    if request.config is not None:
        data = read_argument(request.config, YAML_LIMIT)
        setup = setup_from(Root(), parse_settings([(request.config, data)]))
        files[CONFIG_FILE], seed = decode(data), setup.seed if setup.settings.seed else None
    generation = seed.generation if seed else 0
    if seed and not request.is_per_node and request.generation not in (None, generation):
        raise usage("--generation differs from that in --config.", "Set it in one place.")
    generation = generation if request.generation is None else request.generation
    embedded = request.fleet_key if request.share_fleet_key else request.seed_file
    path = _seed_path(request, seed) if embedded or request.is_per_node else SEED_FILE
    if seed is None and (request.share_fleet_key or request.format == "capi"):
        shared = f"  type: file\n  scope: fleet\n  generation: {generation}\n"
        by_tpm = "  type: auto\n" + (f"  generation: {generation}\n" if generation else "")
        place = f"{CONFIG_FILE}.d/50-seed.yaml" if files else CONFIG_FILE
        files[place] = "seed:\n" + (shared if request.share_fleet_key else by_tpm)
    if request.keep_in_firmware:
        files[_FIRMWARE_FILE] = "keep-in-firmware: true\n"
    if embedded:
        files[path] = _embeddable(embedded)
    bundle = None
    if request.bundle and request.bundle_url:
        schemes = (*_WEB, "s3", "gs", "tftp") if request.format in ("butane", "ignition") else _WEB
        bundle = pinned_bundle(request.bundle, request.bundle_url, schemes)
    units = tuple(dict.fromkeys(unit_name(Root(), unit) for unit in request.units)) or AGENT_UNITS
    return Prepared(
        Payload(files, units, bundle, request.variant, request.program), path, generation
    )


def _check_options(request: RenderOptions) -> None:
    for name, value in request._asdict().items():
        if value == "":
            raise usage(f"--{name.replace('_', '-')} is empty.", "Check the variable behind it.")
    seeds = (request.node, request.inventory, request.seed_file, request.share_fleet_key or None)
    if request.format == "capi" and (request.is_per_node or request.seed_file is not None):
        fix = "Leave the seed to the TPM, or see docs/guides.md for the per-host route."
        raise usage("A capi template serves many machines, so it embeds no node seed.", fix)
    if sum(option is not None for option in seeds) > 1:
        fix = "Use one of --node, --inventory, --seed-file and --share-fleet-key."
        raise usage("The seed is given in more than one way.", fix)
    if (request.is_per_node or request.share_fleet_key) and not request.fleet_key:
        raise usage("That needs a fleet key.", "Add --fleet-key FILE.")
    if request.fleet_key and not (request.is_per_node or request.share_fleet_key):
        raise usage(
            "The fleet key would let every node compute every other node's password.",
            "Add --node NAME or --inventory FILE, or accept that with --share-fleet-key.",
        )
    if request.generation is not None and not (request.fleet_key or request.format == "capi"):
        raise usage("--generation has no effect without a fleet key.", "Add --fleet-key FILE.")
    if bool(request.bundle) != bool(request.bundle_url):
        raise usage("--bundle and --bundle-url go together.", "Give the file and its address.")
    if bool(request.inventory) != bool(request.out):
        raise usage("--inventory and --out go together.", "Give the list and a directory.")
    program = request.program
    if program is not None and not (program.startswith("/") and program.isprintable()):
        raise usage("--program must be an absolute path.", "Start it with /.")


def _seed_path(request: RenderOptions, seed: Seed | None) -> str:
    if seed is None:
        return SEED_FILE
    paths = [source.path for source in seed.sources if isinstance(source, FileSource)]
    if not paths:
        message = f"The node would not read the embedded seed: --config has `type: {seed.type}`."
        raise usage(message, "Make it `file` or `auto`.")
    if (seed.scope == "fleet") != request.share_fleet_key:
        fix = "`scope: fleet` goes with --fleet-key FILE --share-fleet-key, and only with that."
        raise usage(f"--config has `scope: {seed.scope}`, which is not what is embedded.", fix)
    return paths[0]


def _embeddable(path: str) -> str:
    """A sealed one goes as it is: only the node can open it."""
    data = read_argument(path, SEED_LIMIT)
    seal = sealing.seal_of(data)
    if seal and (seal.truncated or not data.removeprefix(b"\xef\xbb\xbf").isascii()):
        raise invalid_seed(path, f"it was sealed by {seal.tool}, but is truncated or damaged")
    return "".join(decode(data).split()) if seal else format_seed(parse_seed(data, path)).decode()


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
