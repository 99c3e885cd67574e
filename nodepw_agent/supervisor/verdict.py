"""What the supervisor's answer to a probe means."""

from typing import Literal, NamedTuple

from nodepw_agent.findings import FINE, NEEDS_PERSON, TRY_LATER, Finding, warning
from nodepw_agent.host.root import Root
from nodepw_agent.supervisor import advice
from nodepw_agent.supervisor.client import Answer
from nodepw_agent.supervisor.server_errors import error_in_reply

_STATUSES = {"accepted": FINE, "rejected": NEEDS_PERSON, "unknown": TRY_LATER}


class Verdict(NamedTuple):
    word: Literal["accepted", "rejected", "unknown"]
    findings: tuple[Finding, ...] = ()
    healed_with: str | None = None
    # Why it was rejected, without the server's own words, so that it is safe to keep on disk.
    cause: Finding | None = None

    @property
    def status(self) -> int:
        return _STATUSES[self.word]

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings)


def is_ready(readiness: Answer) -> bool:
    return readiness.status in (200, 404)  # Old servers have no such endpoint.


def interpret(answer: Answer, name: str, ready: bool, root: Root | None = None) -> Verdict:
    if answer.status == 200 and ready:
        return Verdict("accepted")
    if answer.status == 200:
        message = "The server is still starting, and lets nodes in without checking them."
        return Verdict("unknown", (warning("server-not-ready", message, "Try again shortly."),))
    known = error_in_reply(answer.status, answer.message)
    cause = known.finding(name, root)._replace(code=known.code_in_check or known.code)
    if cause.code == "password-mismatch":
        # Whoever reads this has a shell on the node, so the agent need not be stopped.
        cause = cause._replace(fix=advice.fill(advice.replace_secret(try_healing=True), root, name))
    said = f"(HTTP {answer.status}: {answer.message or 'no message'}). {cause.message}"
    if answer.status == 403 and known.refuses:
        finding = cause._replace(message=f"The server refuses {name} {said}")
        return Verdict("rejected", (finding,), cause=cause)
    # What is routine in a server's log is more than that here, where it leaves no verdict.
    severity = "warning" if cause.severity == "info" else cause.severity
    message = f"The server did not judge the password {said}"
    return Verdict("unknown", (Finding(cause.code, severity, message, cause.fix),))
