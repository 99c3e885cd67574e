"""A seed or fleet key named on the command line."""

from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import read_argument
from nodepw_agent.seeds.base import open_secret
from nodepw_agent.seeds.encoding import SEED_LIMIT

_UNSEAL_SECONDS = 60


def read_seed_argument(path: str, root: Root | None = None) -> bytes:
    data = read_argument(path, SEED_LIMIT)
    return open_secret(root or Root(), data, "file", path, Deadline(_UNSEAL_SECONDS)).value
