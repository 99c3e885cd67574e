"""Reading a log of any size: from bytes to lines, from lines to messages, from messages to clues.

A clue's evidence is a signature's own words, with the names that it found. No other part of a line
is ever shown, so neither is a token or a password in it, whatever form that has.
"""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple

from nodepw_agent.causes import FIELD, Cause, squeeze, wording_pattern
from nodepw_agent.doctor import signatures
from nodepw_agent.doctor.signatures import SIGNATURES, Signature
from nodepw_agent.findings import Finding, error, warning
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.process import Child, ProgramError, Result


class Clue(NamedTuple):
    """What one message shows, and of which node."""

    cause: Cause
    evidence: str
    node: str = ""
    # The client's address, where a server's line names no node.
    address: str = ""
    # The host whose log this is, or the Node that the event is attached to.
    witness: str = ""
    # Who says so: the node about itself, a server about a client, or a Kubernetes event.
    kind: Literal["node", "server", "event"] = "node"
    # Whether `node` is the host name from the line's header. The Node's may have a domain or an id.
    is_host_name: bool = False
    distro: str = ""  # rke2 or k3s, where the line shows which.
    old_name: str = ""  # These two are set for a node whose name has changed.
    new_name: str = ""
    # Tells one unknown error from another without keeping its text, which could hold a secret.
    fingerprint: int = 0


class Sighting(NamedTuple):
    clue: Clue
    line: int = 0  # 0 for a clue from the node's files.
    stamp: str = ""
    repeats: int = 1


# Bytes

_CHUNK = 256 << 10
_JOURNAL_SECONDS = 300
_UNPACKERS = {
    b"\xfd7zXZ\0": "xzcat FILE",
    b"\x28\xb5\x2f\xfd": "zstdcat FILE",
    b"BZh9": "bzcat FILE",
    b"PK\x03\x04": "unzip -p FILE",
    b"LPKSHHRH": "journalctl --file FILE",
}


def file_chunks(path: str, troubles: list[Finding]) -> Iterator[bytes]:
    """As much of the log as can be read. Any failure is added to `troubles`."""
    try:
        with open(0 if path == "-" else path, "rb", _CHUNK, closefd=path != "-") as file:
            start = file.peek()  # type: ignore[attr-defined]
            for magic, unpacker in _UNPACKERS.items():
                if start.startswith(magic):
                    fix = f"Run: {unpacker} | nodepw-agent doctor -"
                    troubles.append(error("log-unreadable", f"{path} is not text or gzip.", fix))
                    return
            # read1, because read would lose what it has unpacked when it meets a cut.
            read = gzip.GzipFile(fileobj=file).read1 if start.startswith(b"\x1f\x8b") else file.read
            yield from iter(lambda: read(_CHUNK), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error):
        message = f"{path} is a damaged or cut-off gzip file. Only its start was judged."
        troubles.append(warning("log-incomplete", message, "Copy the file again."))
    except OSError as failure:
        message = f"Cannot read {path}: {files.reason(failure)}."
        troubles.append(error("log-unreadable", message, "Name a log file that you may read."))


def journal_chunks(unit: str, troubles: list[Finding]) -> Iterator[bytes]:
    """The unit's journal since boot. Failures in earlier boots do not keep the node out now."""
    argv = ["journalctl", f"--unit={unit}", "--boot", "--output=short-iso", "--all", "--no-pager"]
    try:
        child = Child(argv, Deadline(_JOURNAL_SECONDS), env={"LC_ALL": "C", "SYSTEMD_COLORS": "0"})
        yield from child.output()
        # Without the right to read the journal, journalctl exits 0 and only hints at it on stderr.
        if not child.status and not re.search(b"not seeing|No journal files", child.stderr):
            return
        why = Result(child.status, b"", child.stderr).complaint()
    except ProgramError as failure:
        why = str(failure)
    message = f"The journal of {unit} could not be read: {why}."
    fix = "Run it as root, or name a log: nodepw-agent doctor FILE"
    troubles.append(warning("log-incomplete", message, fix))


# Lines

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
# What Windows, chat programs and web pages do to a log.
_PASTED = {"\r": "", "\0": "", "\u00a0": " ", "\u2026": "..."}
_PASTED |= dict.fromkeys("\u201c\u201d\u2018\u2019", '"')


def _lines(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(chunks, b"")
    is_utf16 = first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding, unfinished = "utf-16" if is_utf16 else "utf-8-sig", ""
    for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"):
        text = _COLOUR.sub("", unfinished + text)
        for pasted, plain in _PASTED.items():
            text = text.replace(pasted, plain)
        *finished, unfinished = text.split("\n")
        yield from finished
        if len(unfinished) > _CHUNK:  # A file with no line ends must not fill the memory.
            yield unfinished
            unfinished = ""
    if unfinished:
        yield unfinished


# Headers: what syslog, logrus (the agent), klog (the kubelet) and kubectl put before a message

_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG = r"[^\s\d]{3,6} +\d\d? \d\d:\d\d:\d\d(?:\.\d{1,9})?"
_HOST = r"(?!(?i:error|warn|warning|info|debug|fatal) )(?P<host>[\w.-]{1,253})"
_GREP_OR_RELAY = r"(?:[\w./-]{1,200}:(?:\d{1,12}:)?)??(?:<\d{1,3}>(?:1 )?)?"
_PROGRAM = r"(?P<program>[\w.@/()-]+)(?:(?:\[\d+\])?:| (?:\d+|-) [\w-]+ (?:-|(?:\[[^]]*\])+))"
# A line can have two stamps: syslog's, then the program's own, which has a year and a zone.
_HEADER = re.compile(
    rf"(?=\S)(?:{_GREP_OR_RELAY}(?P<outer>{_SYSLOG}|{_ISO}|\[ *\d+\.\d{{6}}\]|\w{{3}} {_ISO} \w+)"
    rf"(?: +{_HOST} +{_PROGRAM})?(?:\s+|$))?"
    rf'(?:time="(?P<logrus>{_ISO})"'
    r"|(?P<klog_level>[IWEF])(?P<klog>\d{4} \d\d:\d\d:\d\d\.\d{6})"
    rf"|(?P<level>INFO|WARN|ERRO|FATA|DEBU)\[(?P<terminal>{_ISO}|\d+)\])?",
    re.ASCII,
)
_AGE = r"(?P<age>(?:\d{1,4}[smhdy]){1,2})(?: \(x(?P<repeats>\d{1,9}) over \w+\))?"
_EVENT_ROW = re.compile(rf"(?:[\w-]+ +)??(?:{_AGE})?\s*(?:Normal|Warning) +[A-Z]\w+")
_EVENT_AGE = re.compile(rf"(?:^|\s){_AGE}\s")
_JSON_START = re.compile(r'\s*\{\s*(?:"\w+" ?:|$)')
# `kubectl describe` says in these lines whose events follow.
_DESCRIBED = re.compile(r"Name(?P<space>space)?: {2,}(?P<name>[\w.-]{1,253})\s*$", re.ASCII)
_OTHER_HEADERS = (_JSON_START, _EVENT_ROW, _DESCRIBED, re.compile(r"level=\w+ msg="))
_LONGEST_HEADER = 512
# On a terminal, logrus writes FATA[0003] where it otherwise writes level=fatal. klog writes F.
# klog's E is left out: a healthy kubelet logs many errors about pods.
_LEVELS = {"FATA": "level=fatal msg=", "F": "level=fatal msg=", "ERRO": "level=error msg="}


class Message(NamedTuple):
    text: str
    stamp: str = ""
    host: str = ""
    program: str = ""
    repeats: int = 1  # From an event's "(x3 over 2m)".


def _has_header(line: str) -> bool:
    if (found := _HEADER.match(line)) and found.lastgroup:
        return True
    return any(pattern.match(line[:_LONGEST_HEADER]) for pattern in _OTHER_HEADERS)


def _message(text: str) -> Message:
    if (found := _HEADER.match(text)) and found.lastgroup:
        outer, host, program, logrus, klog_level, klog, level, terminal = found.groups("")
        said = _LEVELS.get(level or klog_level, "") + text[found.end() :]
        return Message(said, logrus or terminal or outer or klog, host, program)
    if _EVENT_ROW.match(text[:_LONGEST_HEADER]) and (age := _EVENT_AGE.search(text)):
        return Message(text, age["age"], repeats=int(age["repeats"] or 1))
    if _JSON_START.match(text):
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return _journal_entry(json.loads(text.replace("\n", "")))
    return Message(text)


def _journal_entry(entry: dict[str, str | list[int]]) -> Message:
    said = entry["MESSAGE"]
    # The journal writes a message that holds a control character as a list of its bytes.
    text = bytes(said).decode(errors="replace") if isinstance(said, list) else said
    inner = _message(_COLOUR.sub("", text))
    host, stamp = str(entry.get("_HOSTNAME", "")), str(entry.get("__REALTIME_TIMESTAMP", ""))
    if re.fullmatch(r"[0-9]{16}", stamp):
        moment = datetime.fromtimestamp(int(stamp) // 10**6, timezone.utc)
        inner = inner._replace(stamp=f"{moment:%Y-%m-%dT%H:%M:%SZ}")
    host = host if re.fullmatch(r"[\w.-]{1,253}", host, re.ASCII) else ""
    return inner._replace(host=host, program=str(entry.get("SYSLOG_IDENTIFIER", "")))


_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}


def is_age(stamp: str) -> bool:
    """Whether it is an event's age, such as 2m6s."""
    return stamp[:1].isdigit() and stamp[-1] in _SECONDS_IN


def time_of(stamp: str) -> datetime | None:
    """The latest time that a stamp can mean, to the second. It has a zone only if the stamp has."""
    now = datetime.now().replace(microsecond=0)
    if is_age(stamp):
        parts = re.findall(r"(\d+)(\w)", stamp)
        with suppress(OverflowError):
            return now - timedelta(seconds=sum(int(n) * _SECONDS_IN[unit] for n, unit in parts))
    stamp = re.sub(r"[.,]\d+", "", stamp).replace("T", " ")
    for form in ("%Y-%m-%d %H:%M:%S%z", "%Y-%m-%d %H:%M:%S"):
        with suppress(ValueError):
            return datetime.strptime(stamp, form)
    for year in (now.year + 1, now.year, now.year - 1):
        for form in ("%Y %b %d %H:%M:%S", "%Y %m%d %H:%M:%S"):
            with suppress(ValueError):
                moment = datetime.strptime(f"{year} {stamp}", form)
                if moment < now + timedelta(days=1):  # The log's zone may be ahead of ours.
                    return moment
    return None


# Messages

_MOST_LINES = 40  # In one message.
_MOST_REMEMBERED = 100_000
_LONGEST_CACHED = 2048
# Of numbers, of hashes, and of the random endings that Kubernetes gives to names.
_LETTERS_OF_IDS = b"0123456789abcdefghjklmnpqrstvwxz"
_BYTE_LIST = re.compile(r'"MESSAGE" ?: ?\[')
_CLIENT_PORT = re.compile(r":\d{4,5}: ")


class Log:
    def __init__(self, chunks: Iterator[bytes], own_name: str = "") -> None:
        """`own_name` is the name of the node whose log this is, if that is known."""
        self._chunks, self._own_name = chunks, own_name
        self._looks: dict[int, tuple[bool, bool]] = {}
        # These two are set once the log has been read.
        self.lines = 0
        self.first_and_last_stamp: list[str] = []

    def sightings(self) -> Iterator[Sighting]:
        described = ""
        for line, text in self._messages():
            if heading := _DESCRIBED.match(text):
                described = "" if heading["space"] else heading["name"]  # No Node has a namespace.
                continue
            said, stamp, host, program, repeats = _message(text)
            # A server repeats a refusal for days, and only the client's port changes.
            said = _CLIENT_PORT.sub(":0: ", said) if " response to " in said else said
            is_host_name = bool(host and not self._own_name)
            witness = (self._own_name or host or described).lower()
            clue_in = _cached_clue if len(said) < _LONGEST_CACHED else _clue
            if clue := clue_in(said, witness, is_host_name, program):
                yield Sighting(clue, line, stamp, repeats)

    def _messages(self) -> Iterator[tuple[int, str]]:
        """Those that may matter, by line number. A line with no header continues the one before."""
        text, start, length, matters = "", 0, 0, False
        first = last = ""
        for number, line in enumerate(chain(_lines(self._chunks), [""]), 1):
            has_header, line_matters = self._look_at(line)
            if has_header:
                first, last = first or line, line
            # After syslog's header, the program's own is still the same message.
            may_continue = not has_header or text.endswith("]:")
            if may_continue and length < _MOST_LINES and _continues(text, line, line_matters):
                if line_matters and not matters:
                    start, matters = number, True
                text, length = f"{text}\n{line}", length + 1
                continue
            if matters or (length > 1 and self._look_at(text)[1]):
                yield start, text
            text, start, length, matters = line, number, 1, line_matters
        self.lines = number - 1  # Less the empty line that ended the last message.
        self.first_and_last_stamp = [_message(first).stamp, _message(last).stamp]

    def _look_at(self, line: str) -> tuple[bool, bool]:
        """Whether it has a header, and whether it may matter.

        Most lines of a large log differ from an earlier one only in numbers and ids. Neither answer
        depends on those, so it is remembered, by what is left of the line without them. That is
        what makes a gigabyte take seconds.
        """
        key = hash(line.encode().translate(None, _LETTERS_OF_IDS))
        if not (look := self._looks.get(key)):
            if len(self._looks) >= _MOST_REMEMBERED:
                self._looks.clear()
            look = self._looks[key] = _has_header(line), _may_matter(line)
        return look


def _continues(text: str, line: str, line_matters: bool) -> bool:
    if not text.strip() or not line.strip() or text.endswith(">") or _DESCRIBED.match(text):
        return False  # The > is where a pager has cut a line.
    if not line_matters or ('msg="' in text and not text.rstrip().endswith('"')):
        return True
    # Some logs have no headers at all. There, a known message after a whole one is a new one.
    before, now = _match(text), _match(line)
    if not (before and now):
        return True
    return before[0] in signatures.WITHOUT_A_REASON and before[0] != now[0]


# The matcher

# Go itself, logrus, and the JSON of the etcd that is built into K3s.
_LEVEL = re.compile(r'\Apanic:|level=([a-z]+?)msg=|\A\{"level":"(fatal|panic)"')
# How the agent ends on `systemctl stop`.
_ASKED_TO_STOP = re.compile(r'(?:\A|level=fatalmsg="?)(?:error:)?contextcanceled"?\Z')
_ADDRESS = re.compile(r"(?:responseto|requestfrom)(\d{1,3}(?:\.\d{1,3}){3}|\[[0-9a-f:]{2,39}\]):")
_EVENT_SUBJECT = re.compile(
    r'(?:\s[Nn]ode/|object="|[Kk]ind"?: ?"Node",\s*(?:Namespace:"", )?"?[Nn]ame"?: ?")'
    r'([\w.-]{1,253})["\s]',
    re.ASCII,
)
_AGENTS = ("k3s", "rke2")
# Any other program may run in a pod or a container, whose host name is not the node's.
_HOST_PROGRAMS = (
    *(*_AGENTS, "kubelet", "kubenswrapper", "hyperkube"),
    *("systemd", "nodepw-agent", "rancher-system-agent"),
)
# As in ip-10-0-0-1.eu-west-3.compute.internal, and the names that Google Cloud gives.
_CLOUD_DOMAIN = ".internal"


def _longest_words(wording: str) -> str:
    """Looking for these first is far cheaper than the whole pattern. They hold no digit."""
    return max(re.split(r"\d|\0", squeeze(FIELD.sub("\0", wording))), key=len)


_WORDS_AND_SIGNATURES = [(_longest_words(each.wording), each) for each in SIGNATURES]
_ALL_WORDS = {words for words, _ in _WORDS_AND_SIGNATURES}
_ALL_WORDS |= {"level=error", "level=fatal", "level=panic", '"level":"fatal"', '"level":"panic"'}


def _may_matter(line: str) -> bool:
    """Whether it has the words of a signature or of an unknown error, or must be read anyway."""
    squeezed = squeeze(_message(line).text)
    return (
        any(map(squeezed.__contains__, _ALL_WORDS))
        or squeezed.startswith(("panic:", "error:"))
        or bool(_DESCRIBED.match(line) or _BYTE_LIST.search(line))
    )


def _match(text: str) -> tuple[Signature, re.Match[str]] | None:
    squeezed = squeeze(text).rstrip(">$")  # How pagers and editors mark a line that goes on.
    for words, signature in _WORDS_AND_SIGNATURES:
        if words in squeezed and (found := wording_pattern(signature.wording).search(squeezed)):
            return signature, found
    return None


def _clue(text: str, witness: str, is_host_name: bool, program: str) -> Clue | None:
    squeezed, program = squeeze(text), program.lower().rpartition("/")[2].strip("()")
    clue = _known_clue(text, *match) if (match := _match(text)) else None
    if clue and program == "nodepw-agent":
        clue = clue._replace(kind="node")  # We only quote what a server said of this node.
    if not clue or clue.cause.severity == "info":
        # Words that are harmless as a rule are not when the agent dies of them.
        unknown = _unknown_error(text, squeezed, program)
        if not clue or (unknown and unknown.cause is signatures.FATAL_ERROR):
            clue = unknown
    if not clue:
        return None
    is_a_node = not (is_host_name and program) or program.startswith(_HOST_PROGRAMS)
    if clue.kind == "event" and (subject := _EVENT_SUBJECT.search(re.sub(r"[\\\n]", "", text))):
        witness, is_host_name, is_a_node = subject[1].lower(), False, True
    clue = clue._replace(witness=witness, distro=_distro(program, squeezed))
    if clue.node or clue.kind == "server" or not is_a_node:
        return clue
    return clue._replace(node=witness, is_host_name=is_host_name)


_cached_clue = lru_cache(4096)(_clue)


def _known_clue(text: str, signature: Signature, found: re.Match[str]) -> Clue:
    cause, speaker, wording = signature
    node, other = _whole_name(text, found, "node"), _whole_name(text, found, "name")
    shown = {"{node}": node, "{name}": other}
    evidence = FIELD.sub(lambda field: shown.get(field[0]) or "...", wording)
    clue = Clue(cause, evidence.replace("... ...", "..."), node, kind=speaker)
    if "passwordsecretvalidation" in found.string or "nodepasswordvalidationcom" in found.string:
        return clue._replace(kind="event")
    if cause in (signatures.KUBELET_NAME, signatures.RENAMED):
        is_cloud_name = other.endswith(_CLOUD_DOMAIN) and not node.endswith(_CLOUD_DOMAIN)
        if cause is signatures.KUBELET_NAME and is_cloud_name:
            cause = signatures.CLOUD_NAME
        return clue._replace(cause=cause, old_name=node, new_name=other)
    if speaker == "server" and not node and (address := _ADDRESS.search(found.string)):
        return clue._replace(address=address[1])
    return clue


def _whole_name(text: str, found: re.Match[str], field: str) -> str:
    """Empty for a name that is cut short: it could be another node's, and go into a command."""
    name = found.groupdict().get(field)
    if not name or "..." in name:
        return ""
    if found.string.startswith(('"', ":", "]", ",", ".node-p"), found.end(field), found.end()):
        return name
    # Nothing marks its end, and squeezing may have glued the next word to it.
    is_one_word = re.search(rf"""\s{re.escape(name)}(?:[\\"',`)]|\s+[a-z]|\s*\Z)""", text.lower())
    return name if is_one_word else ""


def _unknown_error(text: str, squeezed: str, program: str) -> Clue | None:
    """A fatal error or an error from the agent itself, which no signature fits."""
    is_the_agent = program.startswith(_AGENTS)
    if (program and not is_the_agent) or _ASKED_TO_STOP.search(squeezed):
        return None
    if is_the_agent and text.startswith("Error: "):
        return Clue(signatures.FATAL_ERROR, "Error: ...")
    if not (found := _LEVEL.search(squeezed)):
        return None
    level = found[1] or found[2]
    if level in ("fatal", "panic", None):
        return Clue(signatures.FATAL_ERROR, f"level={level} ..." if level else "panic: ...")
    if level != "error":
        return None
    if squeezed.startswith('"shutdownrequestreceived:', found.end()):
        return Clue(signatures.FATAL_ERROR, "Shutdown request received: ...")
    # Ports, times and ids differ from one repeat to the next.
    words = squeeze(re.sub(r"\b[a-z]*\d\w*", "", text.replace("\n", "")[:300].lower()))
    return Clue(signatures.REPEATED_ERROR, "level=error ...", fingerprint=hash(words[:80]))


def _distro(program: str, squeezed: str) -> str:
    for name in _AGENTS:
        signs = (f"/v1-{name}", f"/rancher/{name}", f".node-password.{name}")
        if program.startswith(name) or any(sign in squeezed for sign in signs):
            return name
    return ""
