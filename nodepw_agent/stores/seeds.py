"""The `seed` setting: where a node's seed comes from, and how seed files are read and sealed."""

import binascii
import json
import os
import re
from typing import NamedTuple, Protocol

from nodepw_agent.config import CONFIG_DIRECTORY, Section
from nodepw_agent.findings import TRY_LATER, Finding, Problem, info, usage
from nodepw_agent.host import files, process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.machine import is_container
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import decode, read_argument, write_argument
from nodepw_agent.host.tpm import TpmError, TpmUnusable, require_tpm, seems_to_have_tpm
from nodepw_agent.identity import (
    HIGHEST_GENERATION,
    SEED_SIZE,
    Seal,
    SeedKind,
    derive_node_seed,
    tpm_label,
)
from nodepw_agent.stores import sealing
from nodepw_agent.stores.sealing import Sealer, SealError, Truncated, pcr_finding

SEED_LIMIT = 64 << 10
_HEX_DIGITS = "0123456789abcdefABCDEF"


def format_seed(seed: bytes) -> bytes:
    return seed.hex().encode() + b"\n"


def parse_seed(data: bytes, where: str) -> bytes:
    try:
        text = "".join(decode(data).split())
    except ValueError:
        raise invalid_seed(where, "it is not text") from None
    if not text:
        raise invalid_seed(where, "it is empty")
    if not text.strip(_HEX_DIGITS):
        # Never read as base64: 43 digits of a cut-off seed would pass for another seed.
        if len(text) != 2 * SEED_SIZE:
            raise invalid_seed(where, f"it has {len(text)} hex digits, and a seed has 64")
        return bytes.fromhex(text)
    digits = text.removesuffix("=").replace("-", "+").replace("_", "/")
    if re.fullmatch(r"[A-Za-z0-9+/]{43}", digits):
        return binascii.a2b_base64(digits + "=")
    raise invalid_seed(where, "it is neither 64 hex digits nor 32 bytes in base64")


def invalid_seed(where: str, why: str) -> Problem:
    return Problem(
        "seed-invalid",
        f"There is no seed in {where}: {why}.",
        "Put back the seed that was there, with nothing around it. "
        "Only for a node or fleet that has never joined, make one with: nodepw-agent seed new",
    )


# What a source is asked, and what it answers

CREDENTIAL_NAME = "nodepw-agent.seed"
_ARGUMENT_SECONDS = 60  # For unsealing a seed that is named on the command line.


class SeedQuery(NamedTuple):
    root: Root
    deadline: Deadline
    machine: str
    base_name: str  # Empty when unknown.
    generation: int


class Secret(NamedTuple):
    """A node seed or a fleet key, and where it was found."""

    value: bytes
    type: str
    origin: str
    seal: Seal | None = None

    def __repr__(self) -> str:
        return f"Secret({self.origin!r})"


class Source(Protocol):
    in_hardware: bool  # It belongs to this machine, so no copy of the disk has it.
    takes_name: bool

    def present(self, root: Root) -> bool:
        """Whether there is anything to fetch. Starts no process and never waits."""

    def fetch(self, request: SeedQuery) -> Secret:
        """Raises a Problem: seed-unavailable, seed-invalid, or `Skipped`."""


class Skipped(Problem):
    """A source that can never serve. Under `auto`, the node goes on without a seed."""


def unavailable(message: str, fix: str) -> Problem:
    return Problem("seed-unavailable", message, fix, TRY_LATER)


def need_name(request: SeedQuery) -> str:
    if not request.base_name:
        raise unavailable(
            "The seed depends on the node's name, which is not known.",
            "Give the host a real name, or set `node-name` in the agent's configuration.",
        )
    return request.base_name


def open_secret(root: Root, data: bytes, kind: str, origin: str, deadline: Deadline) -> Secret:
    if seal := sealing.seal_of(data):
        try:
            data = sealing.unseal(root, data, CREDENTIAL_NAME, deadline)
        except Truncated as failure:
            raise invalid_seed(origin, str(failure)) from None
        except SealError as failure:
            raise unavailable(
                f"The sealed seed in {origin} does not open: {failure}.",
                "Bring back the TPM or Tang server that it needs, or seal the seed again here.",
            ) from None
    return Secret(parse_seed(data, origin), kind, origin, seal)


def read_secret(request: SeedQuery, path: str, kind: str) -> Secret:
    root, shown = request.root, request.root.shown(path)
    try:
        data = root.guarded(path, request.deadline, lambda: root.read(path, SEED_LIMIT))
        cause = "there is no such file"
    except files.TooLarge as failure:
        raise invalid_seed(shown, files.reason(failure)) from None
    except OSError as failure:
        data, cause = None, files.reason(failure)
    if data is None:
        fix = "Put the seed there, or mount what holds it."
        raise unavailable(f"Cannot read the seed in {shown}: {cause}.", fix)
    return open_secret(root, data, kind, shown, request.deadline)


def read_seed_argument(path: str, root: Root | None = None) -> bytes:
    data = read_argument(path, SEED_LIMIT)
    return open_secret(root or Root(), data, "file", path, Deadline(_ARGUMENT_SECONDS)).value


# The sources

SEED_FILE = f"{CONFIG_DIRECTORY}/seed"
FLEET_KEY_FILE = f"{CONFIG_DIRECTORY}/fleet-key"  # Where `render` puts a shared one.
_CREDENTIAL_DIRECTORIES = (
    "/run/credentials/@system",
    "/run/credentials/@encrypted",
    *(
        f"{top}/{store}"
        for store in ("credstore", "credstore.encrypted")
        for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib")
    ),
)
_NAME = "{node}"


class FileSource:
    in_hardware = takes_name = False

    def __init__(self, path: str = SEED_FILE) -> None:
        self.path = path

    def present(self, root: Root) -> bool:
        # A dangling symlink counts: its target may be on a disk that is yet to be mounted.
        return root.has_entry(self.path)

    def fetch(self, request: SeedQuery) -> Secret:
        return read_secret(request, self.path, "file")


class CredentialSource:
    """Read here and not through the unit, where one that does not decrypt would fail the start."""

    in_hardware = takes_name = False

    def present(self, root: Root) -> bool:
        return self._find(root) is not None

    def fetch(self, request: SeedQuery) -> Secret:
        if path := self._find(request.root):
            return read_secret(request, path, "credential")
        raise unavailable(
            f"There is no systemd credential {CREDENTIAL_NAME}.",
            "Pass it through SMBIOS or fw_cfg, or put it in /etc/credstore.",
        )

    def _find(self, root: Root) -> str | None:
        paths = (f"{directory}/{CREDENTIAL_NAME}" for directory in _CREDENTIAL_DIRECTORIES)
        return next((path for path in paths if root.exists(path)), None)


class CommandSource:
    """Its arguments and its stderr are never shown: either may hold a token, or the seed."""

    in_hardware = False

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self.takes_name = any(_NAME in word for word in argv)

    def present(self, root: Root) -> bool:
        return True

    def fetch(self, request: SeedQuery) -> Secret:
        argv = [w.replace(_NAME, need_name(request)) if _NAME in w else w for w in self._argv]
        origin, fix = f"the output of {argv[0]}", "Run `seed.argv` by hand to see why."
        try:
            result = process.run(argv, request.deadline, limit=SEED_LIMIT)
        except process.TooMuchOutput:
            raise invalid_seed(origin, "it is larger than 64 KiB") from None
        except process.ProgramError as failure:
            raise unavailable(f"The seed's command failed: {failure}.", fix) from None
        if result.status:
            raise unavailable(f"The seed's command {argv[0]} exited with {result.status}.", fix)
        return open_secret(request.root, result.stdout, "command", origin, request.deadline)


class TpmSource:
    in_hardware, takes_name = True, False

    def __init__(self, required: bool) -> None:
        self._required = required

    def present(self, root: Root) -> bool:
        return seems_to_have_tpm(root) and not is_container(root)

    def fetch(self, request: SeedQuery) -> Secret:
        label = tpm_label(request.machine, request.generation)
        try:
            seed = require_tpm(request.root).hmac(label, request.deadline)
            if len(seed) != SEED_SIZE:
                raise TpmError(f"tpm2_hmac printed {len(seed)} bytes")
        except TpmError as failure:
            message = f"The TPM gave no seed: {failure}."
            if isinstance(failure, TpmUnusable) and not self._required:
                fix = "Mend that to survive re-imaging, or set `seed: {type: none}`."
                raise Skipped("tpm-skipped", message, fix, TRY_LATER) from None
            raise unavailable(message, "Check the TPM with: tpm2_getrandom --hex 8") from None
        return Secret(seed, "tpm", "the TPM")


# The setting: its sources, scope and generation

TYPES = ("auto", "file", "credential", "tpm", "command", "none")


class Seed(NamedTuple):
    type: str = "none"
    sources: tuple[Source, ...] = ()
    scope: str = "node"
    generation: int = 0

    @property
    def depends_on_name(self) -> bool:
        return self.scope == "fleet" or any(source.takes_name for source in self.sources)

    def kind(self, root: Root) -> SeedKind:
        """Starts no process, and reads no seed."""
        source = self.source(root)
        if source is None:
            return "none"
        if not source.in_hardware:
            return "provisioned"
        return "auto-tpm" if self.type == "auto" else "tpm"

    def how_to_renew(self, root: Root) -> str:
        if self.scope == "fleet" or self.kind(root) in ("tpm", "auto-tpm"):
            return f"raise `seed.generation` to {self.generation + 1}"
        return "replace the seed, which `seed.generation` does not change"

    def source(self, root: Root) -> Source | None:
        if self.type != "auto":
            return self.sources[0] if self.sources else None
        # A fleet's node must not get a random password because its key is late.
        fallback = self.sources[-1] if self.scope == "fleet" else None
        return next((source for source in self.sources if source.present(root)), fallback)

    def fetch(self, request: SeedQuery) -> Secret | None:
        """The node seed, or None where there is none. Raises a Problem, or Skipped."""
        source = self.source(request.root)
        if source is None:
            return None
        if self.scope == "node":
            return source.fetch(request)
        name, key = need_name(request), source.fetch(request)
        return key._replace(value=derive_node_seed(key.value, name, request.generation))


def seed_from(section: Section | None) -> Seed:
    section = section or Section({}, "")
    implied = "file" if "path" in section else "command" if "argv" in section else "auto"
    kind = section.choice("type", TYPES, implied)
    own_keys = {"file": ["path"], "command": ["argv"]}.get(kind, [])
    section.allow("type", "scope", "generation", *own_keys)
    scope = section.choice("scope", ("node", "fleet"), "node")
    if scope == "fleet" and kind == "tpm":
        raise section.invalid("scope", "a TPM cannot give a fleet key", "Remove `scope`.")
    if "scope" not in section and "path" in section and section.path("path") == FLEET_KEY_FILE:
        cause = "this is a fleet key, from which every node would derive the same password"
        raise section.invalid("path", cause, "Add `scope: fleet`.")
    generation = section.integer("generation", 0, 0, HIGHEST_GENERATION)
    return Seed(kind, _sources(kind, scope, section), scope, generation)


def _sources(kind: str, scope: str, section: Section) -> tuple[Source, ...]:
    if kind == "file":
        return (FileSource(section.path("path") if "path" in section else SEED_FILE),)
    if kind == "command":
        argv = section.texts("argv")
        if " " in argv[0]:  # It is shown in messages, and a whole command line may hold a token.
            raise section.invalid(
                "argv", "the program has a blank in it", "Make each word an item."
            )
        return (CommandSource(argv),)
    if kind == "credential":
        return (CredentialSource(),)
    if kind == "tpm":
        return (TpmSource(required=True),)
    if kind == "auto":
        tpm = (TpmSource(required=False),) if scope == "node" else ()
        return (CredentialSource(), FileSource(), *tpm)
    return ()


# `seed seal`

_SEAL_SECONDS = 120


def choose_sealer(tool: str | None, key: str | None, pin: str | None, config: str | None) -> Sealer:
    for_clevis = pin is not None or config is not None
    tool = tool or (sealing.CLEVIS if for_clevis else sealing.CREDS)
    try:
        if tool == sealing.CREDS and not for_clevis and (key or "auto") in sealing.CREDS_KEYS:
            return sealing.CredsSealer(key or "auto")
        if tool == sealing.CLEVIS and key is None and (pin or "tpm2") in sealing.CLEVIS_PINS:
            settings = json.loads(config or "{}")
            if not isinstance(settings, dict):
                raise ValueError("--config must be a JSON object")
            return sealing.ClevisSealer(pin or "tpm2", settings)
        cause = "these options do not go together"
    except (json.JSONDecodeError, RecursionError):
        cause = "--config is not JSON"
    except ValueError as failure:
        cause = str(failure)
    fix = (
        f"Use --with systemd-creds [--key {'|'.join(sealing.CREDS_KEYS)}], "
        f"or --with clevis [--pin {'|'.join(sealing.CLEVIS_PINS)}] [--config JSON]."
    )
    raise usage(f"Cannot seal: {cause}.", fix)


def seal_file(root: Root, path: str, sealer: Sealer, output: str, force: bool) -> list[Finding]:
    is_other_file = output != "-" and os.path.realpath(output) != os.path.realpath(path)
    if is_other_file and not force and os.path.isfile(output) and os.path.getsize(output):
        fix = "Name another file, or replace it with --force."
        raise Problem("file-exists", f"{output} exists, and may hold another seed.", fix)
    secret = format_seed(read_seed_argument(path, root))
    try:
        sealed = sealing.seal(root, sealer, secret, CREDENTIAL_NAME, Deadline(_SEAL_SECONDS))
    except sealing.SealError as failure:
        message = f"{path} was not sealed, and is unchanged: {failure}."
        raise Problem("seal-failed", message, "Check the tool, and its TPM or server.") from None
    write_argument(output, sealed)
    seal = sealing.seal_of(sealed)
    if seal and seal.bound_to_pcrs:
        return [pcr_finding("The result")]
    if seal and seal.uses_host_key:
        message = "The result needs a key on this host's disk, which a re-image would destroy."
        return [info("reimage-unprotected", message, "To outlast that, seal to a TPM or to Tang.")]
    return []
