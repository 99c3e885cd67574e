"""What a seed's source is asked, and what it answers."""

from typing import NamedTuple, Protocol

from nodepw_agent import sealing
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import read_argument
from nodepw_agent.identity import Seal
from nodepw_agent.sealing.base import SealError, Truncated
from nodepw_agent.seeds.encoding import SEED_LIMIT, invalid_seed, parse_seed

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
        """Raises a Problem: seed-unavailable or seed-invalid."""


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
