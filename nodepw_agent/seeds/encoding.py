"""Seeds and fleet keys as text."""

import binascii

from nodepw_agent.findings import Problem
from nodepw_agent.host.text import decode
from nodepw_agent.identity import SEED_SIZE

SEED_LIMIT = 64 << 10
_HEX_DIGITS = "0123456789abcdefABCDEF"


def format_seed(seed: bytes) -> bytes:
    return seed.hex().encode() + b"\n"


def parse_seed(data: bytes, where: str) -> bytes:
    try:
        text = "".join(decode(data).split())
    except ValueError:
        raise invalid_seed(where, "it is not text") from None
    if not text:
        raise invalid_seed(where, "it is empty")
    if not text.strip(_HEX_DIGITS):
        # Never read as base64: 43 digits of a cut-off seed would pass for another seed.
        if len(text) != 2 * SEED_SIZE:
            raise invalid_seed(where, f"it has {len(text)} hex digits, and a seed has 64")
        return bytes.fromhex(text)
    digits = text.removesuffix("=").replace("-", "+").replace("_", "/")
    if len(digits) == 43 and digits.isascii() and digits.translate({43: 48, 47: 48}).isalnum():
        return binascii.a2b_base64(digits + "=")
    raise invalid_seed(where, "it is neither 64 hex digits nor 32 bytes in base64")


def invalid_seed(where: str, why: str) -> Problem:
    return Problem(
        "seed-invalid",
        f"There is no seed in {where}: {why}.",
        "Put back the seed that was there, with nothing around it. "
        "Only for a node or fleet that has never joined, make one with: nodepw-agent seed new",
    )
