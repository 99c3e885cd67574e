"""Finding the few messages that matter in a stream of any size.

Whole blocks are searched for the anchors, with everything but letters removed, so that a word
broken over two lines is found too. Only the lines that hold an anchor are looked at one by one.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from nodepw_agent.diagnose.headers import (
    Header,
    described_name,
    split_header,
    split_plain_header,
    starts_message,
)
from nodepw_agent.diagnose.matching import match_message, squeeze
from nodepw_agent.diagnose.signatures import ANCHORS

_BLOCK = 256 << 10
_MOST_LINES = 24  # That one wrapped message may take.
_LOWER = bytes(range(256)).lower()
_NOT_LETTERS = bytes(byte for byte in range(256) if byte != 10 and not bytes([byte]).isalpha())
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,20}[mK]")
# Lines that matter without an anchor: `kubectl describe`'s heading, and journal messages in bytes.
_MARKS = re.compile(rb'\nName:  |\n(?=\{)[^\n]*?"MESSAGE" ?: ?\[')
_SENTENCE = re.compile(rb"\s*(?:[A-Z]|unable to |nodes? [\"']|can only )")


class Scanner:
    def __init__(self) -> None:
        self.lines = 0

    def messages(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, Header]]:
        """Each message that may match a signature, unwrapped, with its line number."""
        block = b""
        for block in _blocks(chunks):
            if b"\x1b" in block:
                block = _COLOUR.sub(b"", block)
            letters = block.translate(_LOWER, _NOT_LETTERS).split(b"\n")
            if hits := _anchored_lines(letters) | _marked_lines(block):
                lines = (block.replace(b"\r", b"") if b"\r" in block else block).split(b"\n")
                yield from _messages_at(lines, hits, self.lines + 1)
            self.lines += len(letters) - 1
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
    for _ in range(_MOST_LINES):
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


def _anchored_lines(letters: list[bytes]) -> set[int]:
    stream = b"".join(letters)
    places = []
    for anchor in ANCHORS:
        place = stream.find(anchor)
        while place >= 0:
            places.append(place)
            place = stream.find(anchor, place + 1)
    ends = list(accumulate(map(len, letters))) if places else []
    return {bisect_right(ends, place) for place in places}


def _marked_lines(block: bytes) -> set[int]:
    marked, line, counted = set(), 0, 0
    for mark in _MARKS.finditer(b"\n" + block):
        line += block.count(b"\n", counted, mark.start())
        counted = mark.start()
        marked.add(line)
    return marked


def _messages_at(lines: list[bytes], hits: set[int], base: int) -> Iterator[tuple[int, Header]]:
    lines.append(b"")
    end = 0
    for index in sorted(hits):
        if index < end:
            continue
        line = lines[index]
        # The usual case: a header, and a next line that starts with the same date.
        if line[:6] == lines[index + 1][:6] and (header := split_plain_header(line)):
            end = index + 1
        else:
            start = _first_line(lines, index, end)
            end = _end_of_message(lines, start, index, hits)
            header = split_header(lines[start:end])
        yield base + index, header


def _first_line(lines: list[bytes], index: int, floor: int) -> int:
    floor = max(floor, index - _MOST_LINES)
    while index > floor and _continues(lines[index - 1], lines[index]):
        index -= 1
    return index


def _end_of_message(lines: list[bytes], start: int, index: int, hits: set[int]) -> int:
    last = index + 1
    while last < index + _MOST_LINES and _continues(lines[last - 1], lines[last]):
        last += 1
    for end in range(index + 1, last):
        if end in hits and _is_another_message(lines[start:end], lines[end:last]):
            return end
    return last


def _continues(previous: bytes, line: bytes) -> bool:
    previous = previous.rstrip()
    if not previous or not line.strip() or described_name(previous):
        return False
    if previous.endswith(b">"):  # A pager has cut the line.
        return False
    # After syslog's own header, the program's header is still the same message.
    return previous.endswith(b"]:") or not starts_message(line)


def _is_another_message(before: list[bytes], after: list[bytes]) -> bool:
    """For messages pasted without their headers, where only the words tell."""
    text = b"".join(before).rstrip()
    if b'msg="' in text and not text.endswith(b'"'):
        return False
    first = match_message(squeeze(text))
    second = first and match_message(squeeze(b"".join(after)))
    if not (first and second):
        return False
    if first.signature is second.signature:
        return True
    return not text.endswith(b":") and (first.is_final or bool(_SENTENCE.match(after[0])))
