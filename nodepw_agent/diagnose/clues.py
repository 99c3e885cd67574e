"""Turning each message of a log into a clue: what went wrong, and on which node."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from nodepw_agent.diagnose import causes
from nodepw_agent.diagnose.headers import Header, described_name, event_subject
from nodepw_agent.diagnose.matching import Match, match_message, squeeze
from nodepw_agent.diagnose.moments import Place
from nodepw_agent.findings import Finding

_LONGEST_CACHED = 2048
_ADDRESS = re.compile(rb"(?:responseto|requestfrom)(\d{1,3}(?:\.\d{1,3}){3}|\[[0-9a-f:]{2,39}\]):")
_CLIENT_PORT = re.compile(rb":\d{4,5}: ")
# Go itself, logrus, and the JSON of the etcd that is built into K3s.
_LEVEL = re.compile(rb'\Apanic:|level=([a-z]+?)msg=|\A\{"level":"(fatal|panic)"')
# How the agent ends on `systemctl stop`.
_ASKED_TO_STOP = re.compile(rb'(?:\A|level=fatalmsg="?)(?:error:)?contextcanceled"?\Z')
_WORD_WITH_DIGIT = re.compile(rb"\b[a-z]*\d\w*")
_AGENT_PROGRAMS = (b"k3s", b"rke2")
_OUR_PROGRAM = b"nodepw-agent"
# Any other program may run in a pod or a container, whose host name is not the node's.
_HOST_PROGRAMS = (
    *_AGENT_PROGRAMS,
    *(b"kubelet", b"kubenswrapper", b"hyperkube"),
    *(b"systemd", _OUR_PROGRAM, b"rancher-system-agent"),
)
# The units of releases up to 0.2.0 had no identifier, so the journal calls our findings sh's.
_OUR_FINDING = re.compile(rb"(?:info|warning|error): ")
# As in ip-10-0-0-1.eu-west-3.compute.internal, and the names that Google Cloud gives.
_CLOUD_DOMAIN = ".internal"


class Clue(NamedTuple):
    cause: Finding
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


@dataclass(eq=False)
class Tally:
    """How often one clue was seen, and where last."""

    clue: Clue
    latest: Place
    count: int = 0
    # Why the failure is over; empty while it is not.
    resolution: str = ""


def read_clues(
    messages: Iterable[tuple[int, Header]], own_name: str = ""
) -> Iterator[tuple[Clue, int, bytes, int]]:
    """Yield each clue with its line number, its time stamp, and how many times it stands for.

    `own_name` is the name of the node whose log this is, if that is known.
    """
    described, own = b"", own_name.encode(errors="replace")
    for line, (host, stamp, message, repeats, program) in messages:
        if message.startswith(b"Name:") and (name := described_name(message)):
            described = name
            continue
        if message.startswith(b"Namespace:"):  # So `kubectl describe` is not showing a Node.
            described = b""
        # A server repeats a refusal for days, and only the client's port changes.
        if b" response to " in message:
            message = _CLIENT_PORT.sub(b":0: ", message)
        read = _cached_clue if len(message) < _LONGEST_CACHED else _clue
        if clue := read(own or host or described, bool(host and not own), program, message):
            yield clue, line, stamp, repeats


def _clue(host: bytes, is_host_name: bool, program: bytes, message: bytes) -> Clue | None:
    squeezed = squeeze(message)
    program = program.lower().rpartition(b"/")[2].strip(b"()")
    if program == b"sh" and _OUR_FINDING.match(message):
        program = _OUR_PROGRAM
    match = match_message(squeezed, message)
    clue = _known(match, squeezed) if match else None
    if clue and program == _OUR_PROGRAM:
        clue = clue._replace(kind="node")  # We only quote what a server said of this node.
    if not clue or clue.cause.severity == "info":
        # Words that are harmless as a rule are not when the agent dies of them.
        unknown = _unknown_error(program, squeezed, message)
        if not clue or (unknown and unknown.cause is causes.FATAL_ERROR):
            clue = unknown
    if not clue:
        return None
    witness = host.decode().lower()
    is_a_node = not (is_host_name and program) or program.startswith(_HOST_PROGRAMS)
    if clue.kind == "event" and (subject := event_subject(message)):
        witness, is_host_name, is_a_node = subject.decode().lower(), False, True
    clue = clue._replace(witness=witness, distro=_distro(program, squeezed))
    if clue.node or clue.kind == "server" or not is_a_node:
        return clue
    return clue._replace(node=witness, is_host_name=is_host_name)


_cached_clue = lru_cache(4096)(_clue)


def _known(match: Match, squeezed: bytes) -> Clue:
    cause, speaker, _ = match.signature
    clue = Clue(cause, match.evidence, match.node, kind=speaker)
    if b"passwordsecretvalidation" in squeezed or b"nodepasswordvalidationcom" in squeezed:
        return clue._replace(kind="event")
    if cause in (causes.KUBELET_NAME, causes.RENAMED):
        old, new = match.node, match.other_name
        is_cloud_name = new.endswith(_CLOUD_DOMAIN) and not old.endswith(_CLOUD_DOMAIN)
        if cause is causes.KUBELET_NAME and is_cloud_name:
            cause = causes.CLOUD_NAME
        return clue._replace(cause=cause, old_name=old, new_name=new)
    if speaker == "server" and not match.node and (address := _ADDRESS.search(squeezed)):
        return clue._replace(address=address[1].decode())
    return clue


def _unknown_error(program: bytes, squeezed: bytes, message: bytes) -> Clue | None:
    """A fatal error or an error from the agent itself, which no signature fits."""
    is_the_agent = program.startswith(_AGENT_PROGRAMS)
    if (program and not is_the_agent) or _ASKED_TO_STOP.search(squeezed):
        return None
    if is_the_agent and message.startswith(b"Error: "):
        return Clue(causes.FATAL_ERROR, "Error: ...")
    if not (found := _LEVEL.search(squeezed)):
        return None
    level = (found[1] or found[2] or b"panic").decode()
    if level in ("fatal", "panic"):
        return Clue(causes.FATAL_ERROR, f"level={level} ..." if found.lastindex else "panic: ...")
    if level != "error":
        return None
    if squeezed.startswith(b'"shutdownrequestreceived:', found.end()):
        return Clue(causes.FATAL_ERROR, "Shutdown request received: ...")
    # Ports, times and ids differ from one repeat to the next.
    words = _WORD_WITH_DIGIT.sub(b"", message[:300].lower())
    return Clue(causes.REPEATED_ERROR, "level=error ...", fingerprint=hash(squeeze(words)[:80]))


def _distro(program: bytes, squeezed: bytes) -> str:
    for name in _AGENT_PROGRAMS:
        signs = (b"/v1-" + name, b"/rancher/" + name, b".node-password." + name)
        if program.startswith(name) or any(sign in squeezed for sign in signs):
            return name.decode()
    return ""
