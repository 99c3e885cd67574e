"""A seed in a systemd credential.

It is read here and not through the unit, where one that does not decrypt would fail the start.
"""

from nodepw_agent.host.root import Root
from nodepw_agent.seeds.base import (
    CREDENTIAL_NAME,
    Secret,
    SeedQuery,
    read_secret,
    unavailable,
)

_DIRECTORIES = (
    "/run/credentials/@system",
    "/run/credentials/@encrypted",
    *(
        f"{top}/{store}"
        for store in ("credstore", "credstore.encrypted")
        for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib")
    ),
)


class CredentialSource:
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
        paths = (f"{directory}/{CREDENTIAL_NAME}" for directory in _DIRECTORIES)
        return next((path for path in paths if root.exists(path)), None)
