"""The one way that every command reports, and the exit statuses."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

FINE = 0
NEEDS_PERSON = 1
USAGE = 2
TRY_LATER = 75

Severity = Literal["info", "warning", "error"]


class Finding(NamedTuple):
    code: str
    severity: Severity
    message: str
    fix: str


def info(code: str, message: str, fix: str) -> Finding:
    return Finding(code, "info", message, fix)


def warning(code: str, message: str, fix: str) -> Finding:
    return Finding(code, "warning", message, fix)


def error(code: str, message: str, fix: str) -> Finding:
    return Finding(code, "error", message, fix)


def exit_status(findings: Iterable[Finding]) -> int:
    return FINE if all(finding.severity == "info" for finding in findings) else NEEDS_PERSON


class Problem(Exception):
    """Ends a command with a finding. Its text must hold no secret."""

    def __init__(self, code: str, message: str, fix: str, status: int = NEEDS_PERSON) -> None:
        super().__init__(code, message, fix, status)
        self.finding = error(code, message, fix)
        self.status = status

    @staticmethod
    def of(finding: Finding, status: int = NEEDS_PERSON) -> "Problem":
        return Problem(finding.code, finding.message, finding.fix, status)

    def __str__(self) -> str:
        return self.finding.message


def usage(message: str, fix: str) -> Problem:
    return Problem("usage", message, fix, USAGE)
