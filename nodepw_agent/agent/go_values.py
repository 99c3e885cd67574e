"""What a YAML value becomes in the agent, which parses it with go-yaml v2 and prints it with %v."""

import re

from nodepw_agent.agent.unit_syntax import UNKNOWN
from nodepw_agent.host.yamltree import Mapping, Node, Scalar, Sequence
from nodepw_agent.identity import trim

_SPELLINGS = {
    "true": "y Y yes Yes YES true True TRUE on On ON",
    "false": "n N no No NO false False FALSE off Off OFF",
    "NaN": ".nan .NaN .NAN",
    "+Inf": ".inf .Inf .INF +.inf +.Inf +.INF",
    "-Inf": "-.inf -.Inf -.INF",
}
_WORDS = {word: value for value, words in _SPELLINGS.items() for word in words.split()}
_INTEGER = r"([-+]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO]?[0-7]+|0|[1-9][0-9]{0,19})"
_FLOAT = r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"


def as_argument(node: Node) -> str:
    return "" if isinstance(node, Scalar) and node.is_null else trim(_printed(node))


def _printed(node: Node) -> str:
    if isinstance(node, Sequence):
        return "[" + " ".join(map(_printed, node.items)) + "]"
    if isinstance(node, Mapping):
        return "[" + " ".join(f"{{{_printed(k)} {_printed(v)}}}" for k, v in node.pairs) + "]"
    if node.tag == "tag:yaml.org,2002:str" or (node.style and not node.tag):
        return node.text
    if node.tag:
        return UNKNOWN
    return "<nil>" if node.is_null else _WORDS.get(node.text) or _number(node.text) or node.text


def _number(text: str) -> str | None:
    if text[0] not in "0123456789+-.":
        return None
    if text[0] == "." and "_" in text:
        return UNKNOWN  # Go releases differ on this.
    digits = text.replace("_", "")
    if match := re.fullmatch(_INTEGER, digits):
        sign, body = match.groups()
        value = int(sign + body, 8 if body[0] == "0" and body.isdigit() else 0)
        if -(1 << 63) <= value < 1 << (63 if sign else 64):
            return str(value)
    if re.fullmatch(_FLOAT, digits) and abs(number := float(digits)) != float("inf"):
        return _shortest(number)
    return None


def _shortest(number: float) -> str:
    from decimal import Decimal

    exact = Decimal(repr(number)).normalize()
    if number == 0 or -4 <= exact.adjusted() < 6:
        return f"{exact:f}"
    mantissa, _, exponent = f"{exact:e}".partition("e")
    return f"{mantissa}e{int(exponent):+03d}"
