"""Splitting a message from the host, program and time that a logger puts in front of it.

The loggers are syslog, logrus (the agent), klog (the kubelet), the journal's JSON, and kubectl's
tables of events.
"""

import json
import re
from functools import lru_cache
from typing import NamedTuple

_ISO = rb"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG = rb"[^\s\d]{3,6} +\d\d? \d\d:\d\d:\d\d(?:\.\d{1,9})?"
_HOST = rb"(?!(?i:error|warn|warning|info|debug|fatal) )(?P<host>[\w.-]{1,253})"
# What grep and a syslog relay put first.
_PREFIX = rb"(?:[\w./-]{1,200}:(?:\d{1,12}:)?)??(?:<\d{1,3}>(?:1 )?)?"
_PROGRAM = rb"(?P<program>[\w.@/()-]+)(?:(?:\[\d+\])?:| (?:\d+|-) [\w-]+ (?:-|(?:\[[^]]*\])+))"
_AGE = rb"(?:\d{1,4}[smhdy]){1,2}"
_REPEATS = rb"(?: \(x(?P<repeats>\d{1,9}) over \w+\))?"

_HEADER = re.compile(
    # A line can have two stamps: syslog's, then the program's own, which has a year and a zone.
    rb"(?=\S)(?:%s" % _PREFIX
    + rb"(?P<outer>%s|%s|\[ *\d+\.\d{6}\]|\w{3} %s \w+)" % (_SYSLOG, _ISO, _ISO)
    + rb"(?: +%s +%s)?(?:\s+|$))?" % (_HOST, _PROGRAM)
    + rb'(?:time="(?P<logrus>%s)"' % _ISO
    + rb"|(?P<klog_level>[IWEF])(?P<klog>\d{4} \d\d:\d\d:\d\d\.\d{6})"
    + rb"|(?P<level>INFO|WARN|ERRO|FATA|DEBU)\[(?P<terminal>%s|\d+)\])?" % _ISO
)
_JSON_START = re.compile(rb'\s*\{\s*(?:"\w+" ?:|$)')
_EVENT_ROW = re.compile(
    rb"(?:[\w-]+ +)??(?:%s%s)?\s*(?:Normal|Warning) +[A-Z]\w+" % (_AGE, _REPEATS)
)
_EVENT_AGE = re.compile(rb"(?:^|\s)(?P<age>%s)%s\s" % (_AGE, _REPEATS))
_EVENT_SUBJECT = re.compile(
    rb'(?:\s[Nn]ode/|object="|[Kk]ind"?: ?"Node",\s*(?:Namespace:"", )?"?[Nn]ame"?: ?")'
    rb'([\w.-]{1,253})["\s]'
)
# On a terminal, logrus writes FATA[0003] where it otherwise writes level=fatal. klog writes F.
# klog's E is left out: a healthy kubelet logs many errors about pods.
_LEVELS = {b"FATA": b"level=fatal msg=", b"F": b"level=fatal msg=", b"ERRO": b"level=error msg="}
_DESCRIBED = re.compile(rb"Name: {2,}([\w.-]{1,253})\s*")
_LONGEST_HEADER = 1024
_SAME_DIGITS = bytes.maketrans(b"0123456789", b"1" * 10)


class Header(NamedTuple):
    host: bytes
    stamp: bytes
    message: bytes
    repeats: int = 1  # From an event's "(x3 over 2m)".
    program: bytes = b""


def starts_message(line: bytes) -> bool:
    # With every digit the same, most lines are repeats, and their answer is cached.
    return _starts_message(line[:_LONGEST_HEADER].translate(_SAME_DIGITS))


@lru_cache(4096)
def _starts_message(line: bytes) -> bool:
    found = _HEADER.match(line)
    return bool(
        (found and found.lastgroup)
        or _JSON_START.match(line)
        or _EVENT_ROW.match(line)
        or _DESCRIBED.fullmatch(line)
    )


def split_plain_header(line: bytes) -> Header | None:
    """For a line that starts with a whole syslog, logrus or klog header; otherwise None."""
    found = _HEADER.match(line)
    if not (found and found.lastgroup):
        return None
    outer, host, program, logrus, klog_level, klog, level, terminal = found.groups(b"")
    message = _LEVELS.get(level or klog_level, b"") + line[found.end() :]
    return Header(host, logrus or terminal or outer or klog, message, 1, program)


def split_header(lines: list[bytes]) -> Header:
    """For any message, given as the lines that it was wrapped into."""
    # A terminal wraps anywhere and drops nothing; an editor wraps at a blank and drops it.
    joined, spaced = b"".join(lines), b" ".join(lines)
    if _JSON_START.match(joined) and (entry := _journal_entry(joined)):
        return entry
    if header := split_plain_header(joined):
        other = None if header.host else split_plain_header(spaced)
        return other if other and other.host else header
    if _EVENT_ROW.match(joined) or _EVENT_ROW.match(spaced):
        ages = filter(None, map(_EVENT_AGE.search, (joined, spaced)))
        if age := max(ages, key=lambda found: found["repeats"] is not None, default=None):
            return Header(b"", age["age"], joined, int(age["repeats"] or 1))
    return Header(b"", b"", joined)


def event_subject(message: bytes) -> bytes:
    """The Node that an event is attached to, where the line says."""
    found = _EVENT_SUBJECT.search(message.replace(b"\\", b""))
    return found[1] if found else b""


def described_name(line: bytes) -> bytes | None:
    """The name in a `Name:` line of `kubectl describe`. The events below it are that object's."""
    found = _DESCRIBED.fullmatch(line)
    return found[1] if found else None


def _journal_entry(line: bytes) -> Header | None:
    try:
        entry = json.loads(line.decode(errors="replace"))
        message = entry["MESSAGE"]
        # The journal writes a message that holds a control character as a list of its bytes.
        text = bytes(message) if isinstance(message, list) else message.encode(errors="replace")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    inner = split_plain_header(text) or Header(b"", b"", text)
    host = re.fullmatch(r"[\w.-]{1,253}", str(entry.get("_HOSTNAME", "")), re.ASCII)
    microseconds = re.fullmatch(r"[0-9]{16}", str(entry.get("__REALTIME_TIMESTAMP", "")))
    return Header(
        host[0].encode() if host else b"",
        microseconds[0].encode() if microseconds else inner.stamp,
        inner.message,
        program=str(entry.get("SYSLOG_IDENTIFIER", "")).encode(errors="replace"),
    )
