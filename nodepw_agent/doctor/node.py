"""What the node's own files show: its status, the server's last verdict, and damaged keys."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from nodepw_agent import causes
from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.profiles import PROFILES
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.causes import KnownNode
from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.doctor.read import Clue
from nodepw_agent.doctor.signatures import DAMAGED_KEYS
from nodepw_agent.findings import Finding, Problem, warning
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.node.outlook import NextStart
from nodepw_agent.node.status import assess
from nodepw_agent.node.verdict import known_node
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES

_PEM_LIMIT = 1 << 20
_OUR_PLACES = (CONFIG_DIRECTORY, *DEFAULT_DIRECTORIES)


class NodeState(NamedTuple):
    name: str
    known: KnownNode
    # Faults that a log can show too. As clues, they share one finding with the log's lines.
    clues: list[Clue]
    findings: list[Finding]
    # Set if the server's last verdict was to accept the password that the node has now.
    accepted_at: datetime | None = None
    next_start: NextStart | None = None  # None if it is not known.


def examine_node(root: Root, unit: str | None) -> NodeState | None:
    """None if there is no node here. An unreadable one gives a finding, so logs are still read."""
    try:
        agent = read_agent(root, unit_name(root, unit))
        return _examine(root, agent) if _is_node(root, agent) else None
    except OSError as failure:
        finding = warning(
            "node-unreadable",
            f"The node was not examined: {failure.filename}: {files.reason(failure)}.",
            "Run it as root, and check that file.",
        )
        return NodeState("", KnownNode(), [], [finding])


def _is_node(root: Root, agent: Agent) -> bool:
    traces = (PASSWORD_FILE, agent.certificate_file, agent.profile.config_file, *_OUR_PLACES)
    installed = agent.unit.found or bool(agent.unit.hook)
    return installed or any(map(root.exists, (*traces, *_data_directories(agent))))


def _examine(root: Root, agent: Agent) -> NodeState:
    try:
        status = assess(root, agent.unit.name)
        name, findings = status.node.name or "", status.findings
        verdict = status.verdict
        next_start: NextStart | None = status.outlook.next_start
    except Problem as problem:  # The keys and the logs may still say why it does not join.
        name, findings, verdict = "", [problem.finding], None
        # The hook reads the same files, but as root, which we may not be.
        blocked = NextStart("failed", None, "The agent could not start", problem.finding)
        next_start = blocked if _may_read_password(root) else None
        if next_start:
            findings = [problem.finding._replace(message=f"{next_start.summary} {problem}")]
    clues = [Clue(DAMAGED_KEYS, why, name) for why in _damaged_files(root, agent)]
    clues += [
        Clue(causes.EMPTY_PASSWORD, finding.message, name)
        for finding in findings
        if finding.code == causes.EMPTY_PASSWORD.code
    ]
    if verdict and verdict.refusal:
        evidence = f"The server refused this node when it was asked at {verdict.time_text}."
        cause = causes.cause_with_code(verdict.refusal.code) or causes.UNEXPLAINED_REFUSAL
        if cause is causes.MISMATCH and agent.is_server:
            cause = causes.SERVER_MISMATCH
        clues.append(Clue(cause, evidence, verdict.node_name))
    covered = {clue.cause.code for clue in clues}
    covered |= {verdict.refusal.code} if verdict and verdict.refusal else set()
    # The finding that holds the agent back comes first, and is always shown as the hook words it.
    kept = 1 if next_start and not next_start.can_start else 0
    others = [*findings[:kept], *(each for each in findings[kept:] if each.code not in covered)]
    accepted_at = verdict.time if verdict and verdict.accepted else None
    known = known_node(root, agent, None)
    if not (agent.unit.found and agent.profile.has_password):
        known = known._replace(distros=())  # With no unit, RKE2 is only a guess.
    return NodeState(name, known, clues, others, accepted_at, next_start)


def _may_read_password(root: Root) -> bool:
    return os.geteuid() == 0 or os.access(root.path(PASSWORD_FILE), os.R_OK)


def _data_directories(agent: Agent) -> list[str]:
    if not agent.profile.has_password:
        return []
    # With no unit to say which product it is, it may be either.
    others = [profile.data_dir for profile in PROFILES.values() if profile.has_password]
    return list(dict.fromkeys([agent.data_dir, *([] if agent.unit.found else others)]))


def _damaged_files(root: Root, agent: Agent) -> Iterator[str]:
    for directory in _data_directories(agent):
        names: list[str] = []
        # If we may not read them, the node's status already has a finding that says so.
        with suppress(OSError):
            names = root.names_in(f"{directory}/agent")
        for path in (f"{directory}/agent/{name}" for name in names):
            if path.endswith((".key", ".crt")) and (why := _damage(root, path)):
                yield f"{root.shown(path)} is {why}."


def _damage(root: Root, path: str) -> str:
    try:
        pem = root.read(path, _PEM_LIMIT)
    except OSError:
        return ""
    if pem is None or 0 < pem.count(b"-----BEGIN ") == pem.count(b"-----END "):
        return ""
    # A power cut can leave a file its length, but only zeros in it.
    return "cut short or not PEM" if pem.strip(b"\0 \t\r\n") else "empty"
