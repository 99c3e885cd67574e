"""How a server words a failure to verify a password, in a reply, an event or its log."""

import re

# Each follows "unable to verify password for node NAME:" at once.
UNREADABLE_HASH = (
    "input does not match format",
    "unexpected EOF",
    "expected integer",
    "no hex data",
    "illegal hex digit",
    "illegal base64",
    "hash version",
    "scrypt:",
)


def blames_stored_hash(said: str) -> bool:
    """Else the server may only have failed to fetch the Secret, which must then be left alone."""
    text = said.lower()
    reason = re.sub(r"^.*?unable to verify \w+ for node \S+: ", "", text)
    is_missing = "hash not found" in text or "locate hash data" in text
    return is_missing or reason.startswith(tuple(each.lower() for each in UNREADABLE_HASH))
