"""The one way that every command reports, and the exit statuses."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

FINE = 0
NEEDS_PERSON = 1
USAGE = 2
TRY_LATER = 75

Severity = Literal["info", "warning", "error"]


class Command(NamedTuple):
    """A command line in a fix. The printer adds the flags that point it at the right target."""

    words: tuple[str, ...]
    target: Literal["node", "cluster"]


# Text, a command, or several of either in a row: ("Run: ", on_node("install")).
Fix: TypeAlias = str | Command | tuple["Fix", ...]


def on_node(*words: str) -> Command:
    return Command(("nodepw-agent", *words), "node")


def on_cluster(*words: str) -> Command:
    return Command(("nodepw-agent", "cluster", *words), "cluster")


def kubectl_command(*words: str) -> Command:
    return Command(("kubectl", *words), "cluster")


def parts_of(fix: Fix) -> Iterator[str | Command]:
    if isinstance(fix, str | Command):
        yield fix
    else:
        for part in fix:
            yield from parts_of(part)


class Aim(NamedTuple):
    """The flags that chose this run's node or cluster. The commands in its fixes repeat them."""

    unit: str | None = None
    root: str | None = None
    kubeconfig: str | None = None
    context: str | None = None

    def spell(self, fix: Fix) -> str:
        return "".join(p if isinstance(p, str) else self._line(p) for p in parts_of(fix))

    def _line(self, command: Command) -> str:
        words = list(command.words)
        if command.target == "node":
            words += ["--unit", self.unit] if self.unit and "--unit" not in words else []
            words += ["--root", self.root] if self.root else []
        else:
            words += [] if self.kubeconfig is None else [f"--kubeconfig={self.kubeconfig}"]
            words += [] if self.context is None else [f"--context={self.context}"]
        return shlex.join(words)


NO_AIM = Aim()


class Finding(NamedTuple):
    code: str
    severity: Severity
    message: str
    fix: Fix
    subject: str = ""  # The node, store or file that it is about, for code that must tell.

    def repeats(self, other: "Finding") -> bool:
        """Whether both are about one thing, however grave each makes it."""
        return (self.code, self.subject) == (other.code, other.subject)


def info(code: str, message: str, fix: Fix, subject: str = "") -> Finding:
    return Finding(code, "info", message, fix, subject)


def warning(code: str, message: str, fix: Fix, subject: str = "") -> Finding:
    return Finding(code, "warning", message, fix, subject)


def error(code: str, message: str, fix: Fix, subject: str = "") -> Finding:
    return Finding(code, "error", message, fix, subject)


def exit_status(findings: Iterable[Finding]) -> int:
    return FINE if all(finding.severity == "info" for finding in findings) else NEEDS_PERSON


class Problem(Exception):
    """Ends a command with a finding. Its text must hold no secret."""

    def __init__(
        self, code: str, message: str, fix: Fix, status: int = NEEDS_PERSON, subject: str = ""
    ) -> None:
        super().__init__(code, message, fix, status, subject)
        self.finding = error(code, message, fix, subject)
        self.status = status

    @staticmethod
    def of(finding: Finding, status: int = NEEDS_PERSON) -> "Problem":
        return Problem(finding.code, finding.message, finding.fix, status, finding.subject)

    def __str__(self) -> str:
        return self.finding.message


def usage(message: str, fix: Fix) -> Problem:
    return Problem("usage", message, fix, USAGE)
