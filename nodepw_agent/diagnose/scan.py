"""Finding the few messages that matter in a stream of any size.

Whole blocks are searched for the anchors, with everything but letters removed, so that a word
broken over two lines is found too. Only the lines that hold an anchor are looked at one by one.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from nodepw_agent.diagnose.headers import Header, starts_message
from nodepw_agent.diagnose.signatures import ANCHORS
from nodepw_agent.diagnose.unwrap import MOST_LINES, messages_at

_BLOCK = 256 << 10
_RECOUNT_EVERY = 16
_LOWER = bytes(range(256)).lower()
_NOT_LETTERS = bytes(byte for byte in range(256) if byte != 10 and not bytes([byte]).isalpha())
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,20}[mK]")
# Lines that matter without an anchor: `kubectl describe`'s heading, and journal messages in bytes.
_MARKS = (re.compile(rb"Name:  "), re.compile(rb'"MESSAGE" ?: ?\['))


class Scanner:
    def __init__(self) -> None:
        self.lines = 0

    def messages(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, Header]]:
        """Each message that may match a signature, unwrapped, with its line number."""
        block, crowded = b"", False
        for number, block in enumerate(_blocks(chunks)):
            if b"\x1b" in block or b"\r" in block:
                block = _COLOUR.sub(b"", block.replace(b"\r", b""))
            count = block.count(b"\n")
            # A refused agent logs little else, and a search that spares no line only costs time.
            if crowded and number % _RECOUNT_EVERY:
                hits = set(range(count + 1))
            else:
                hits = _anchored_lines(block).union(_marked_lines(block))
                crowded = len(hits) > count * 3 / 4 > 0
            if hits:
                yield from messages_at(block.split(b"\n"), hits, self.lines + 1)
            self.lines += count
        self.lines += block[-1:] not in (b"", b"\n")


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) > _BLOCK:
            window = bytes(pending[:_BLOCK])
            end = _boundary(window)
            yield window[:end]
            del pending[:end]
    if pending:
        yield bytes(pending)


def _boundary(window: bytes) -> int:
    """Where to end a block so that no message is divided."""
    start = len(window)
    for _ in range(MOST_LINES):
        if (start := window.rfind(b"\n", 0, start - 1) + 1) <= 1:
            break
        if starts_message(window[start : start + 200]):
            return start
    # Nothing marks where messages begin, so go back to a stretch with no anchor in it.
    for end in range(len(window) - 1024, len(window) // 2, -8192):
        end = window.rfind(b"\n", end - 1024, end) + 1 or end
        near = window[end - 1024 : end + 1024].translate(_LOWER, _NOT_LETTERS + b"\n")
        if not any(anchor in near for anchor in ANCHORS):
            return end
    return window.rfind(b"\n") + 1 or len(window)


def _anchored_lines(block: bytes) -> set[int]:
    letters = block.translate(_LOWER, _NOT_LETTERS).split(b"\n")
    stream = b"".join(letters)
    places = []
    for anchor in ANCHORS:
        place = stream.find(anchor)
        while place >= 0:
            places.append(place)
            place = stream.find(anchor, place + 1)
    ends = list(accumulate(map(len, letters))) if places else []
    return {bisect_right(ends, place) for place in places}


def _marked_lines(block: bytes) -> Iterator[int]:
    for pattern in _MARKS:
        line = counted = 0
        for mark in pattern.finditer(block):
            line += block.count(b"\n", counted, mark.start())
            counted = mark.start()
            yield line
