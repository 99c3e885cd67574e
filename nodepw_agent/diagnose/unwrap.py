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

MOST_LINES = 24  # The most lines that one wrapped message may take.
_OPENING_LINES = 5  # A message must be recognisable within this many lines.
# How a message starts: with a capital, or with the words of one that has none.
_SENTENCE = re.compile(
    rb"\s*(?:[A-Z]|unable to |(?:nodes?|pods) [\"']|can only |failed to get CA|etcd cluster join"
    rb"|starting kubernetes|this server is|the member has|rke2 |k3s )"
)


def messages_at(lines: list[bytes], hits: set[int], base: int) -> Iterator[tuple[int, Header]]:
    """The whole message around each line whose index is in `hits`, with its line number.

    `base` is the line number of lines[0].
    """
    lines = [*lines, b""]
    # Lines without a time stamp are slow to split, but they repeat exactly, so they are cached.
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
    if line.startswith(b"level=") and b"msg=" in previous:  # logrus, with its stamp cut off.
        return False
    # After syslog's own header, the program's header is still the same message.
    return previous.endswith(b"]:") or not starts_message(line)


def _is_another_message(before: bytes, lines: list[bytes], index: int) -> bool:
    """Whether lines[index] starts a new message. With no headers, only the wording can tell."""
    if b'msg="' in before and not before.endswith(b'"'):
        return False
    if not (first := match_message(squeeze(before))):
        return False
    end = index + 1
    while not (second := match_message(squeeze(b"".join(lines[index:end])))):
        if end == index + _OPENING_LINES or not _continues(lines, end):
            return False
        end += 1
    without = match_message(squeeze(b"".join(lines[index + 1 : end])))
    if without and without.signature is second.signature:  # It starts on a later line.
        return False
    if first.signature is second.signature:
        return True
    return not before.endswith(b":") and (first.is_final or bool(_SENTENCE.match(lines[index])))
