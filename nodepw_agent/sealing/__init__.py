"""Sealing through the host's own tools. Sealed data says by its format which one opens it."""

from nodepw_agent.config import Section
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Seal
from nodepw_agent.sealing import clevis, creds
from nodepw_agent.sealing.base import Sealer, SealError, Truncated, Unfinished

__all__ = ["SealError", "Unfinished", "seal", "seal_of", "sealer_from", "unseal"]


def sealer_from(section: Section) -> Sealer:
    if section.choice("with", (creds.TOOL, clevis.TOOL)) == clevis.TOOL:
        return clevis.ClevisSealer.from_settings(section)
    return creds.CredsSealer.from_settings(section)


def seal_of(data: bytes) -> Seal | None:
    """None for data that is not sealed."""
    text = _compact(data)
    return creds.inspect(text) or clevis.inspect(text)


def unseal(root: Root, data: bytes, name: str, deadline: Deadline) -> bytes:
    seal = seal_of(data)
    if seal is None:
        raise SealError("it is in no known sealed format")
    if seal.truncated:
        raise Truncated(f"it was sealed by {seal.tool}, but is truncated")
    tool = clevis if seal.tool == clevis.TOOL else creds
    opened: bytes = tool.unseal(root, _compact(data), seal, name, deadline)
    return opened


def seal(root: Root, sealer: Sealer, secret: bytes, name: str, deadline: Deadline) -> bytes:
    """The result has been opened once: some systemd releases seal what they cannot open."""
    failure = SealError("what was sealed opens to something else")
    allowed = deadline.remaining
    for sealed in sealer.attempts(root, secret, name, deadline):
        try:
            # A tool that has just answered is slow rather than stuck, so it gets the time again.
            if unseal(root, sealed, name, deadline.at_least(allowed)) == secret:
                return sealed
        except Unfinished:
            raise
        except SealError as unopened:
            failure = SealError(f"the test of the result failed: {unopened}")
    raise failure


def _compact(data: bytes) -> bytes:
    # clevis fails on a trailing newline, and editors add those, CRs and byte order marks.
    return b"".join(data.removeprefix(b"\xef\xbb\xbf").split())
