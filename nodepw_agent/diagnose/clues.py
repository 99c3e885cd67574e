"""What each message of a log says, and about whom."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from nodepw_agent.diagnose.headers import Header, described_name, event_subject
from nodepw_agent.diagnose.matching import match_message, squeeze
from nodepw_agent.findings import Finding

_LONGEST_REMEMBERED = 2048
_ADDRESS = re.compile(rb"(?:responseto|requestfrom)(\d{1,3}(?:\.\d{1,3}){3}|\[[0-9a-f:]{2,39}\]):")
_CLIENT_PORT = re.compile(rb":\d{4,5}: ")


class Clue(NamedTuple):
    cause: Finding
    evidence: str
    node: str = ""
    # A server often knows no more of a client than this.
    address: str = ""
    # Whose log it is in, or whose event it is.
    witness: str = ""
    kind: Literal["node", "server", "event"] = "node"
    # Whether `node` may be only a host name, without the Node's domain or id.
    is_host_name: bool = False


def read_clues(
    messages: Iterable[tuple[int, Header]], own_name: str = ""
) -> Iterator[tuple[Clue, int, bytes, int]]:
    """Each with its line, stamp and repeats. `own_name` is the node whose log it is, if known."""
    described, own = b"", own_name.encode(errors="replace")
    for line, (host, stamp, message, repeats) in messages:
        if message.startswith(b"Name:") and (name := described_name(message)):
            described = name
            continue
        # A failing node says the same thing for days, from a new port each time.
        if b" response to " in message:
            message = _CLIENT_PORT.sub(b":0: ", message)
        read = _remembered_clue if len(message) < _LONGEST_REMEMBERED else _clue
        if clue := read(own or host or described, bool(host and not own), message):
            yield clue, line, stamp, repeats


def _clue(host: bytes, is_host_name: bool, message: bytes) -> Clue | None:
    squeezed = squeeze(message)
    match = match_message(squeezed)
    if not match:
        return None
    cause, speaker, _ = match.signature
    if b"passwordsecretvalidation" in squeezed or b"nodepasswordvalidationcom" in squeezed:
        subject = event_subject(message)
        witness = (subject or host).decode().lower()
        is_host_name = is_host_name and not (match.node or subject)
        return Clue(
            cause, match.evidence, match.node or witness, "", witness, "event", is_host_name
        )
    witness = host.decode().lower()
    if speaker == "node":
        return Clue(
            cause,
            match.evidence,
            match.node or witness,
            "",
            witness,
            "node",
            is_host_name and not match.node,
        )
    address = None if match.node else _ADDRESS.search(squeezed)
    return Clue(
        cause, match.evidence, match.node, address[1].decode() if address else "", witness, "server"
    )


_remembered_clue = lru_cache(4096)(_clue)
