"""Telling where a message begins and ends, when a terminal or an editor may have wrapped it."""

import re
from collections.abc import Iterator

from nodepw_agent.diagnose.headers import (
    Header,
    described_name,
    split_header,
    split_plain_header,
    starts_message,
)
from nodepw_agent.diagnose.matching import match_message, squeeze

MOST_LINES = 24  # That one message may take.
_OPENING_LINES = 5  # That it may take to say which message it is.
_SENTENCE = re.compile(rb"\s*(?:[A-Z]|unable to |nodes? [\"']|can only )")


def messages_at(lines: list[bytes], hits: set[int], base: int) -> Iterator[tuple[int, Header]]:
    """The messages that these lines are part of. `base` is the number of the first line."""
    lines = [*lines, b""]
    # Without a stamp to set them apart, a log repeats its lines, and they are slow to judge.
    standing_alone: dict[tuple[bytes, ...], Header] = {}
    end = 0
    for index in sorted(hits):
        if index < end:
            continue
        line, floor, end = lines[index], end, index + 1
        # The usual case: a header, and a next line that starts with the same date.
        header = split_plain_header(line) if line[:6] == lines[end][:6] else None
        if not header:
            setting = tuple(lines[max(floor, index - 1) : end + 1])
            if not (header := standing_alone.get(setting)):
                start = _start_of_message(lines, index, floor)
                end = _end_of_message(lines, start, index, hits)
                header = split_header(lines[start:end])
                if end - start == 1:
                    standing_alone[setting] = header
        yield base + index, header


def _start_of_message(lines: list[bytes], index: int, floor: int) -> int:
    floor = max(floor, index - MOST_LINES)
    while index > floor and _continues(lines, index):
        index -= 1
    return index


def _end_of_message(lines: list[bytes], start: int, index: int, hits: set[int]) -> int:
    end = index + 1
    while end < index + MOST_LINES and _continues(lines, end):
        if end in hits and _is_another_message(b"".join(lines[start:end]).rstrip(), lines, end):
            break
        end += 1
    return end


def _continues(lines: list[bytes], index: int) -> bool:
    previous, line = lines[index - 1].rstrip(), lines[index]
    if not previous or not line.strip() or described_name(previous):
        return False
    if previous.endswith(b">"):  # A pager has cut the line.
        return False
    # After syslog's own header, the program's header is still the same message.
    return previous.endswith(b"]:") or not starts_message(line)


def _is_another_message(before: bytes, lines: list[bytes], index: int) -> bool:
    """For messages pasted without their headers, where only the words tell."""
    if b'msg="' in before and not before.endswith(b'"'):
        return False
    if not (first := match_message(squeeze(before))):
        return False
    end = index + 1
    while not (second := match_message(squeeze(b"".join(lines[index:end])))):
        if end == index + _OPENING_LINES or not _continues(lines, end):
            return False
        end += 1
    if first.signature is second.signature:
        return True
    return not before.endswith(b":") and (first.is_final or bool(_SENTENCE.match(lines[index])))
