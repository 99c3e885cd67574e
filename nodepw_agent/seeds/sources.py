"""Where a seed can come from."""

from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.findings import TRY_LATER
from nodepw_agent.host import process
from nodepw_agent.host.machine import is_container
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import TpmError, TpmUnusable, require_tpm, seems_to_have_tpm
from nodepw_agent.identity import SEED_SIZE, tpm_label
from nodepw_agent.seeds.base import (
    CREDENTIAL_NAME,
    Secret,
    SeedQuery,
    Skipped,
    need_name,
    open_secret,
    read_secret,
    unavailable,
)
from nodepw_agent.seeds.encoding import SEED_LIMIT, invalid_seed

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
