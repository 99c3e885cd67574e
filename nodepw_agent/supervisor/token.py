"""Join tokens, in every form that the agent takes."""

import base64
import re
from typing import NamedTuple

from nodepw_agent.identity import to_bytes

_PREFIX = "K10"
_BOOTSTRAP = re.compile(r"[a-z0-9]{6}\.[a-z0-9]{16}")


class Token(NamedTuple):
    ca_hash: str  # Empty when the token pins no CA.
    secret: str
    is_bootstrap: bool

    def __repr__(self) -> str:
        return "Token()"

    @property
    def authorization(self) -> bytes:
        if self.is_bootstrap:
            return b"Bearer " + self.secret.encode()
        # Whichever user the token names, the agent logs in as `node`.
        return b"Basic " + base64.b64encode(b"node:" + to_bytes(self.secret))


def parse_token(text: str) -> Token:
    """Raises ValueError with a cause that does not quote the token."""
    if not text:
        raise ValueError("it is empty")
    if not text.startswith(_PREFIX):
        return Token("", text, bool(_BOOTSTRAP.fullmatch(text)))
    ca_hash, separator, rest = text.removeprefix(_PREFIX).partition("::")
    if not separator:
        ca_hash, rest = "", ca_hash
    if len(ca_hash) not in (0, 64):
        raise ValueError("its CA hash is not 64 digits long")
    if _BOOTSTRAP.fullmatch(rest):
        return Token(ca_hash, rest, True)
    if not (password := rest.partition(":")[2]):
        raise ValueError("it starts with K10 but does not end in user:password")
    return Token(ca_hash, password, False)
