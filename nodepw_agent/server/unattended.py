"""What the healing unit does: finish the hook's saves, ask the server if there is need, and stay
until the stores know that the node has joined.
"""

import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.durability import why_path_volatile
from nodepw_agent.host.root import Root
from nodepw_agent.node.node import Node
from nodepw_agent.node.rotate import knows_several
from nodepw_agent.node.save import save_current, save_joining
from nodepw_agent.node.verdict import last_verdict
from nodepw_agent.policy.record import stale_stores

if TYPE_CHECKING:
    from nodepw_agent.server.client import Verdict

Reporter = Callable[[list[Finding]], None]

_HOOK_IS_OVER = ("start", "start-post", "running", "reload", "exited")
# With one of these, a refusal is not final: the right password may yet come within reach.
_MAY_PASS = ("seed-unavailable", "tpm-skipped", "store-unavailable", "rejected-cause-unknown")
_JOIN_SECONDS = 15
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


def run_unit(root: Root, unit: str | None, report: Reporter) -> "Verdict | None":
    """Returns the server's last verdict, or None if there was no need for one."""
    pause = 0.1
    while not agent_is_started(root, unit):  # Until then, it may have no password or no name.
        time.sleep(pause)
        pause = min(1.5 * pause, 2.0)
    node = Node.read(root, unit)
    if node.setup.problem:
        return None
    if _is_behind(node):
        try:
            report(save_current(root, unit)[1])
        except Problem as problem:
            report([problem.finding._replace(severity="warning")])
        node = node.again()
    verdict = heal_until_verdict(root, unit, report) if needs_asking(node) else None
    return _await_joining(node, verdict, report) if _has_yet_to_join(node) else verdict


def _is_behind(node: Node) -> bool:
    """A sealing tool or a TPM may need longer than the hook, which holds up the agent, can give."""
    if not (node.plan.record and node.live.password):
        return False
    stale = stale_stores(node.facts, node.plan.record)
    return any(store.is_sealed or store.in_firmware for store in stale)


def needs_asking(node: Node) -> bool:
    record = node.plan.record
    if not (node.setup.settings.heal and record and node.live.password):
        return False
    # A store that is late may hold the password that the server knows.
    if node.facts.unavailable or knows_several(node, record):
        return True
    # The Secret may have been repaired since, and only a new verdict takes that out of `status`.
    if (verdict := last_verdict(node)) and not verdict.accepted:
        return True
    if not node.root.is_host:  # There is no running agent to watch, but the seed may be a new one.
        return node.setup.seed.source(node.root) is not None
    if node.agent.name_source == "cloud":
        return False
    # Even with no other password to try, `status` should show a refusal.
    if not _joins(node.agent, _JOIN_SECONDS):
        return True
    # A wrapper may have moved the certificate. Then only a verdict shows that the node has joined.
    return _has_yet_to_join(node) and not node.root.exists(node.agent.certificate_file)


def heal_until_verdict(root: Root, unit: str | None, report: Reporter) -> "Verdict":
    # Imported here: most starts have nothing to heal with, and need no HTTP library.
    from nodepw_agent.server.check import check

    pause, reported = _FIRST_PAUSE, set[Finding]()
    while True:
        verdict = check(root, unit, heal=True)
        may_learn_more = any(map(verdict.has, _MAY_PASS))
        is_final = verdict.word == "accepted" or (verdict.word == "rejected" and not may_learn_more)
        if is_final or verdict.has("name-unknown") or _joined_anyway(root, unit, verdict):
            return verdict
        save_joining(root, unit)  # The agent may get a certificate although we get no verdict.
        report([finding for finding in verdict.findings if finding not in reported])
        reported = set(verdict.findings)
        # Spread out, so that a fleet that lost power does not ask all at once.
        time.sleep(pause * random.uniform(0.5, 1.0))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _has_yet_to_join(node: Node) -> bool:
    """As far as a store that lasts knows."""
    lasting = [each for each in node.facts.writable if not each.store.why_volatile()]
    return any(held != held.as_joined() for held in node.facts.own_records(lasting))


def _await_joining(node: Node, verdict: "Verdict | None", report: Reporter) -> "Verdict | None":
    """The kubelet's certificate shows it. Returns the verdict, unless that is out of date then."""
    root, certificate = node.root, node.agent.certificate_file
    is_refused = verdict is not None and verdict.word == "rejected"
    # A certificate that lasts tells the next start. So this unit may fail, and show the refusal.
    may_end = not root.is_host or (is_refused and why_path_volatile(root, certificate) is None)
    while True:
        before = root.read_setting(certificate)
        save_joining(root, node.unit)
        if may_end or not _has_yet_to_join(node.again()):
            return verdict
        if verdict and is_refused:
            report(list(verdict.findings))
            verdict = None
        while root.read_setting(certificate) == before:
            time.sleep(1)


def agent_is_started(root: Root, unit: str | None) -> bool:
    """Whether it runs, or is trying to join. True where there is no systemd to ask."""
    return not root.is_host or _shown(unit_name(root, unit), "SubState") in (None, *_HOOK_IS_OVER)


def _joined_anyway(root: Root, unit: str | None, verdict: "Verdict") -> bool:
    """Whether the agent has got in although we get no verdict, which leaves nothing to heal."""
    if not root.is_host or verdict.word != "unknown" or verdict.has("server-not-ready"):
        return False
    return _joins(read_agent(root, unit_name(root, unit)), within_seconds=0)


def _joins(agent: Agent, within_seconds: float) -> bool:
    """Whether systemd shows that the server has accepted the agent.

    It cannot for a server, which starts whether or not its password is right. Nor for a unit that
    does not wait for the agent's signal: older K3s installers wrote Type=exec.
    """
    unit, patience = agent.unit.name, Deadline(within_seconds)
    if agent.is_server or _shown(unit, "Type") != "notify":
        return False
    while _shown(unit, "SubState") != "running":
        if not patience.pause(1):
            return False
    return True


def _shown(unit: str, name: str) -> str | None:
    """One property of the unit. None on a host without systemd."""
    try:
        argv = ["systemctl", "show", f"--property={name}", "--value", "--", unit]
        return process.run(argv, Deadline(30)).stdout.decode().strip()
    except process.ProgramMissing:
        return None
    except process.ProgramError:
        return "unknown"
