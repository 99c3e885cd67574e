"""All that there is to say about a node. Nothing here writes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.findings import (
    Finding,
    Fix,
    Problem,
    error,
    info,
    on_cluster,
    on_node,
    warning,
)
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.node.messages import HEAL, Wording, about_stores, one_about_the_tpm
from nodepw_agent.node.node import COMMAND_SECONDS, Node
from nodepw_agent.node.outlook import Outlook, outlook_of
from nodepw_agent.node.save import failed_writes, readable_variable
from nodepw_agent.node.verdict import LastVerdict, last_verdict, refusal_findings
from nodepw_agent.node.wiring import examine_wiring


class Status(NamedTuple):
    node: Node
    outlook: Outlook
    findings: list[Finding]
    verdict: LastVerdict | None
    kept_aside: Mapping[str, int]  # How many records, by the store's location.

    @property
    def installed(self) -> bool:
        return bool(self.node.agent.unit.hook)


def assess(root: Root, unit: str | None) -> Status:
    node = Node.read(root, unit)
    wiring, verdict = examine_wiring(root, node.agent), last_verdict(node)
    outlook = outlook_of(node, wiring)
    blocker = outlook.next_start.blocker
    findings = [
        *refusal_findings(verdict),
        *node.facts.findings,
        *wiring.findings,
        *_live_flaws(node, can_start=not blocker),
        *_about_name(node, outlook),
        *_staged_standby(node),
        *about_stores(node),
        *_about_start(node, outlook),
        *failed_writes(root),
        *readable_variable(root),
        *outlook.seed.findings,
        *outlook.survives.findings,
    ]
    if blocker:
        message = f"{outlook.next_start.summary} {blocker.message}"
        others = (each for each in findings if not each.repeats(blocker))
        findings = [error(blocker.code, message, blocker.fix), *others]
    deadline = Deadline(COMMAND_SECONDS / 2)
    readable = (each.store for each in node.facts.readings if each.state != "unavailable")
    kept_aside = {store.location: store.count_asides(deadline) for store in readable}
    return Status(node, outlook, one_about_the_tpm(findings), verdict, kept_aside)


def name_let_go(root: Root, unit: str | None) -> list[Finding]:
    """A warning if the node needs the hook to keep its name, and no longer has it."""
    with suppress(Problem, OSError):  # A host that cannot be read can still be unhooked.
        node = Node.read(root, unit)
        held = (each for each in node.plan.naming.notes if each.code == "name-held")
        return [] if node.agent.unit.hook else Wording(node, node.plan, is_hooked=False).of(held)
    return []


def _live_flaws(node: Node, can_start: bool) -> list[Finding]:
    agent, live, plan = node.agent, node.live, node.plan
    findings: list[Finding] = []
    if not (agent.profile.has_password and agent.launcher.reads_host_files):
        return findings
    fix: Fix = on_node("ensure") if can_start else ""
    if can_start and agent.unit.hook:
        fix = ("The hook mends this at the agent's next start, or now: ", fix)
    for file in (live.file, live.leftover):
        if file.data is not None and not file.value and not live.leftover.value:
            message = (
                f"{node.root.shown(file.path)} is {'damaged' if file.is_damaged else 'empty'}."
            )
            findings.append(warning("empty-password", message, fix))
    if live.file.data is None and not live.password and not node.facts.token_file_setting:
        absent = "in no store that can be read" if node.facts.unavailable else "yet to be made"
        where = "only in a store" if plan.action == "restored" else absent
        findings.append(info("no-password", f"The node's password is {where}.", fix))
    if agent.with_node_id and not node.name and plan.naming.present:
        message = "The node's name is unknown: `with-node-id` is on, and there is no id yet."
        findings.append(info("no-id", message, fix))
    if agent.name_source == "cloud":
        message = "The node's name comes from the cloud provider, which is not asked."
        findings.append(info("name-from-cloud", message, ""))
    return findings


def _about_name(node: Node, outlook: Outlook) -> list[Finding]:
    claim = node.claim_command() or on_node("forget", "--name")
    words = Wording(node, node.plan, claim, is_hooked=bool(node.agent.unit.hook))
    findings = words.of(node.plan.naming.notes)
    old = outlook.start.naming.renamed_from
    if old and all(each.code != "renamed" for each in findings):
        findings.append(words.renamed(old, node.name or "another name"))
    return findings


def _about_start(node: Node, outlook: Outlook) -> list[Finding]:
    if outlook.start.action == "failed":
        return []  # Its only note is the blocker.
    # Until the agent starts, firmware that would be passed over has done no harm.
    return [
        each._replace(severity="info") if each.code in ("tpm-skipped", "no-firmware") else each
        for each in Wording(node, outlook.start).of(outlook.start.notes)
    ]


def _staged_standby(node: Node) -> list[Finding]:
    if not (node.plan.record and node.plan.record.standby):
        return []
    fix = (
        ("If the node's Secret has the new hash already: ", HEAL),
        ("\nElse first, with the hash that `", on_node("rotate"), "` prints again: "),
        on_cluster("repair", node.name or "NODE", "--yes", "--hash", "HASH"),
    )
    message = "A rotation is not finished: the new password is staged, but not yet in use."
    return [info("standby-staged", message, fix)]
