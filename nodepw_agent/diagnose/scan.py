"""Finding the few messages that matter in a stream of any size.

Whole blocks are searched for the anchors: short runs of letters, one of which is in every message
that doctor knows. Everything but letters is removed first, so that a word broken over two lines is
found too. Only the lines that hold an anchor are looked at one by one.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, compress, pairwise

from nodepw_agent.diagnose.headers import Header, split_header, starts_message
from nodepw_agent.diagnose.signatures import ANCHORS
from nodepw_agent.diagnose.unwrap import MOST_LINES, messages_at

_BLOCK = 256 << 10
_RECOUNT_EVERY = 16
_LOWER = bytes(range(256)).lower()
_NOT_LETTERS = bytes(
    byte for byte in range(256) if byte not in b"\n[" and not bytes([byte]).isalpha()
)
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,20}[mK]")
# Besides the signatures' anchors: errors as a terminal shows them, a Go panic, and a message that
# the journal's JSON gives as a list of bytes. For these, "[" is kept along with the letters.
_ANCHORS = (*ANCHORS, b"erro[", b"fata[", b"panic", b"message[")
_OVERLAP = max(map(len, _ANCHORS)) - 1
# `kubectl describe` says in these lines whose events follow.
_HEADING = re.compile(rb"Name(?:space)?:  ")
# Fatal errors whose letters are too few or too common for an anchor: the kubelet's, such as
# F0303 09:11:03, and the one that the agent prints with no level. One search for each is faster.
_FATAL = (re.compile(rb"F\d{4} \d\d:"), re.compile(rb'Error: (?:(?<=: Error: )|(?<="Error: ))'))
_TYPOGRAPHY = {"\u00a0": b" ", "\u201c": b'"', "\u201d": b'"', "\u2018": b"'", "\u2019": b"'"}
_EDGE_BYTES = 8 << 10


class Scanner:
    def __init__(self) -> None:
        self.lines = 0
        # The time stamps near the log's start and end, once it has been read.
        self.edge_stamps: list[bytes] = []

    def messages(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, Header]]:
        """Each message that may match a signature, unwrapped, with its line number."""
        block, crowded = b"", False
        for number, block in enumerate(_blocks(chunks)):
            block = _undecorated(block)
            if not number:
                self.edge_stamps += _stamps(block[:_EDGE_BYTES])[:1]
            lines = block.split(b"\n")
            count = len(lines) - 1
            # When nearly every line is a failure, searching saves no work, so mostly skip it.
            if crowded and number % _RECOUNT_EVERY:
                hits = set(range(count + 1))
            else:
                found = (_lines_with(pattern, block) for pattern in (_HEADING, *_FATAL))
                hits = _anchored_lines(block).union(*found)
                crowded = len(hits) > count * 3 / 4 > 0
            if hits:
                yield from messages_at(lines, hits, self.lines + 1)
            self.lines += count
        self.lines += block[-1:] not in (b"", b"\n")
        self.edge_stamps += _stamps(block[-_EDGE_BYTES:])[-1:]


def _undecorated(block: bytes) -> bytes:
    """Undo what terminals, Windows, chat programs and web pages do to a log."""
    if b"\x1b" in block or b"\r" in block:
        block = _COLOUR.sub(b"", block.replace(b"\r", b""))
    if not block.isascii():
        for pasted, plain in _TYPOGRAPHY.items():
            block = block.replace(pasted.encode(), plain)
    return block


def _stamps(text: bytes) -> list[bytes]:
    return [stamp for line in text.split(b"\n") if (stamp := split_header([line]).stamp)]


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
        if not any(anchor in near for anchor in _ANCHORS):
            return end
    return window.rfind(b"\n") + 1 or len(window)


def _anchored_lines(block: bytes) -> set[int]:
    """The index of each line in which an anchor starts."""
    lines = block.translate(_LOWER, _NOT_LETTERS).split(b"\n")
    # Without their digits, most lines of a large log are repeats, and need searching only once.
    if len(set(lines)) > len(lines) / 2:
        return _search(lines)
    pieces, overlap = lines, 0
    if not _is_one_message_a_line(block, len(lines)):
        # Each line, and enough of what follows it to complete an anchor that was wrapped.
        overlap, stream = _OVERLAP, b"".join(lines) + b"\n" * _OVERLAP
        bounds = pairwise(accumulate(map(len, lines), initial=0))
        pieces = [stream[start : end + overlap] for start, end in bounds]
    different = list(set(pieces))
    apart = [piece + b"\n" for piece in different]
    found = {different[index] for index in _search(apart, overlap + 1)}
    return set(compress(range(len(pieces)), map(found.__contains__, pieces)))


def _is_one_message_a_line(block: bytes, lines: int) -> bool:
    """Whether every line starts as the first one does, with a header. Then none is wrapped."""
    # The last of the lines is the empty one after the final line break.
    return (
        starts_message(block[:200])
        and block.count(b"\n" + block[:3]) == lines - 2
        and block.endswith(b"\n")
    )


def _search(pieces: list[bytes], tail: int = 0) -> set[int]:
    """The index of each piece in which an anchor starts, other than in its last `tail` bytes."""
    stream, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
    found = set()
    for anchor in _ANCHORS:
        place = -1
        while (place := stream.find(anchor, place + 1)) >= 0:
            if place < ends[index := bisect_right(ends, place)] - tail:
                found.add(index)
    return found


def _lines_with(pattern: re.Pattern[bytes], block: bytes) -> Iterator[int]:
    line = counted = 0
    for found in pattern.finditer(block):
        line += block.count(b"\n", counted, found.start())
        counted = found.start()
        yield line
