"""A seed that a command prints."""

from nodepw_agent.host import process
from nodepw_agent.host.root import Root
from nodepw_agent.seeds.base import Secret, SeedQuery, need_name, open_secret, unavailable
from nodepw_agent.seeds.encoding import SEED_LIMIT, invalid_seed

_NAME = "{node}"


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
