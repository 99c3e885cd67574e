"""The `seed` setting: its sources, scope and generation."""

from typing import NamedTuple

from nodepw_agent.config import Section
from nodepw_agent.host.root import Root
from nodepw_agent.identity import HIGHEST_GENERATION, SeedKind, derive_node_seed
from nodepw_agent.seeds.base import Secret, SeedQuery, Source, need_name
from nodepw_agent.seeds.sources import (
    FLEET_KEY_FILE,
    SEED_FILE,
    CommandSource,
    CredentialSource,
    FileSource,
    TpmSource,
)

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
