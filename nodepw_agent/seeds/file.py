"""A seed in a file."""

from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.host.root import Root
from nodepw_agent.seeds.base import Secret, SeedQuery, read_secret

SEED_FILE = f"{CONFIG_DIRECTORY}/seed"
FLEET_KEY_FILE = f"{CONFIG_DIRECTORY}/fleet-key"  # Where `render` puts a shared one.


class FileSource:
    in_hardware = takes_name = False

    def __init__(self, path: str = SEED_FILE) -> None:
        self.path = path

    def present(self, root: Root) -> bool:
        # A dangling symlink counts: its target may be on a disk that is yet to be mounted.
        return root.has_entry(self.path)

    def fetch(self, request: SeedQuery) -> Secret:
        return read_secret(request, self.path, "file")
