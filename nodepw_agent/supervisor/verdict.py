"""What the supervisor's answer to a probe means."""

from typing import Literal, NamedTuple

from nodepw_agent.findings import FINE, NEEDS_PERSON, TRY_LATER, Finding, error, warning
from nodepw_agent.supervisor import advice
from nodepw_agent.supervisor.client import Answer
from nodepw_agent.supervisor.server_errors import blames_stored_hash

_STATUSES = {"accepted": FINE, "rejected": NEEDS_PERSON, "unknown": TRY_LATER}


class Verdict(NamedTuple):
    word: Literal["accepted", "rejected", "unknown"]
    findings: tuple[Finding, ...] = ()
    healed_with: str | None = None

    @property
    def status(self) -> int:
        return _STATUSES[self.word]

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings)


def is_ready(readiness: Answer) -> bool:
    return readiness.status in (200, 404)  # Old servers have no such endpoint.


def interpret(answer: Answer, name: str, ready: bool) -> Verdict:
    if answer.status == 200 and ready:
        return Verdict("accepted")
    if answer.status == 200:
        message = "The server is still starting, and lets nodes in without checking them."
        return Verdict("unknown", (warning("server-not-ready", message, "Try again shortly."),))
    said = f"HTTP {answer.status}: {answer.message or 'no message'}"
    if answer.status == 403 and answer.message.lower() != "forbidden":
        return Verdict("rejected", (_refusal(answer.message.lower(), said, name),))
    return Verdict("unknown", (_no_verdict(answer, said),))


def _refusal(text: str, said: str, name: str) -> Finding:
    message = f"The server refuses {name} ({said})."
    repair = advice.stop_and_repair(name)
    if "local node password" in text:
        return error("duplicate-name", message, "The server itself has this name. Rename one.")
    if "hash does not match" in text:
        fix = f"Try `nodepw-agent check --heal`. Else, if no other machine has this name, {repair}"
        return error("password-mismatch", message, fix)
    if "webhook" in text:
        return error("webhook-blocks-secret", message, "Mend or remove that admission webhook.")
    if blames_stored_hash(text):
        return error("corrupt-hash", message, f"The Secret is damaged: {repair}")
    return error("rejected-cause-unknown", message, "On a server, run: nodepw-agent doctor")


def _no_verdict(answer: Answer, said: str) -> Finding:
    text, message = answer.message.lower(), f"The server did not judge the password ({said})."
    if "unable to verify node identity" in text:
        return error("node-deleted", message, "Give the agent a valid token, and restart it.")
    if answer.status in (401, 403):
        return error("bad-token", message, "Set `token` to a server's node-token.")
    if "does not match auth node name" in text:
        fix = (
            "The kubelet's certificate is for another name. Restore that name, or renew the token."
        )
        return error("name-mismatch", message, fix)
    if answer.status in (429, 503):
        return warning("server-not-ready", message, "Try again shortly.")
    return warning("server-error", message, "Check that `server` is the supervisor, and its log.")
