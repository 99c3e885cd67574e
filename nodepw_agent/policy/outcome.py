"""What a decision can come to. The outcome is the action: nothing decides again after it."""

from typing import Literal, NamedTuple

from nodepw_agent.findings import Finding
from nodepw_agent.identity import Record
from nodepw_agent.stores.base import Reading

Action = Literal["unchanged", "adopted", "restored", "derived", "generated", "failed"]


class Note(NamedTuple):
    """Something to tell the operator. node/messages.py has the words for each code."""

    code: Literal[
        "container",
        "machine-unknown",
        "name-awaited",
        "name-foreign",
        "name-held",
        "name-invalid",
        "name-not-holdable",
        "name-placeholder",
        "name-unconfirmed",
        "not-started",
        "password-changed",
        "password-lost",
        "renamed",
        "stopgap",
        "token-file",
        "too-large",
    ]
    name: str = ""
    new_name: str = ""


class UnreadStore(NamedTuple):
    """A store that is waited for, or that the node has gone on without."""

    code: Literal["unavailable", "passed-over"]
    reading: Reading


class SkippedSeed(NamedTuple):
    """The TPM would have given the password, and the node has gone on without it."""

    failure: Finding
    code: Literal["tpm-skipped"] = "tpm-skipped"


Remark = Note | UnreadStore | SkippedSeed | Finding


class Naming(NamedTuple):
    """Base names, without the id. An empty one is unknown."""

    present: str  # What the agent would use without us.
    chosen: str  # What it will use with the hook.
    registered: str
    registered_in_full: str  # With its id.
    registered_from: str
    own: str  # The name to record. Never a placeholder, nor a name that came with a clone.
    to_pin: str
    is_awaited: bool  # The host has no real name yet, and the choice depends on it.
    renamed_from: str = ""  # In full. Kept until an operator confirms the rename or undoes it.
    notes: tuple[Note, ...] = ()

    def noting(self, note: Note) -> "Naming":
        return self._replace(notes=(*self.notes, note))


class Outcome(NamedTuple):
    naming: Naming
    node_id: str
    action: Action = "failed"
    record: Record | None = None  # What to save, and to fill the agent's files from.
    notes: tuple[Remark, ...] = ()


class Keep(Outcome):
    """The node has a usable password, or is a plain kubelet and needs none."""


class Restore(Outcome):
    """A store has this machine's password."""


class Derive(Outcome):
    """The password comes from a seed or the TPM."""


class Generate(Outcome):
    """No password exists anywhere, so a random one is made."""


class Wait(Outcome):
    """The real password may still turn up. The only note says what is awaited."""


class BoundedWait(Wait):
    """What is awaited is passed over at the timeout."""


class Refuse(Outcome):
    """Only a person can mend this. The only note says what."""
