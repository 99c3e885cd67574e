"""Who this node is, where that is kept, and what it would survive. Nothing here writes."""

import os
from typing import NamedTuple

from nodepw_agent.agent.unit import Unit
from nodepw_agent.boot.observe import observe_node
from nodepw_agent.boot.save import store_findings
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host.durability import why_path_volatile
from nodepw_agent.host.root import Root
from nodepw_agent.node.board_swap import claim_command
from nodepw_agent.node.survival import SeedState, Survival, examine_seed, judge
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import Plan, current_plan, name_in_use


class Status(NamedTuple):
    observation: Observation
    plan: Plan
    node_name: str | None
    seed: SeedState
    survival: Survival
    findings: list[Finding]

    @property
    def installed(self) -> bool:
        return bool(self.observation.agent.unit.hook)


def assess(root: Root, unit: str | None) -> Status:
    observation = observe_node(root, unit)
    plan = current_plan(observation)
    seed = examine_seed(root, observation, plan)
    flaws = _hook_flaws(root, observation.agent.unit)
    survival = judge(root, observation, plan, seed, all(each.severity == "info" for each in flaws))
    findings = [
        *observation.findings,
        *flaws,
        *_live_flaws(root, observation, plan),
        *plan.findings,
        *(_with_claim(root, observation, plan, each) for each in plan.naming.findings),
        *store_findings(root, observation),
        *seed.findings,
        *survival.findings,
    ]
    if not observation.agent.unit.hook:
        findings = [_unheld(root) if each.code == "name-held" else each for each in findings]
    return Status(observation, plan, name_in_use(observation, plan), seed, survival, findings)


def _hook_flaws(root: Root, unit: Unit) -> list[Finding]:
    install = root.command("install", "--unit", unit.name)
    if not unit.hook:
        return [warning("not-installed", f"The hook is not installed on {unit.name}.", install)]
    if (
        root.is_host
        and unit.hook_program.startswith("/")
        and not os.access(unit.hook_program, os.X_OK)
    ):
        message = f"The hook runs {unit.hook_program}, which is missing or not executable."
        return [warning("program-missing", message, f"Put it back, or: {install}")]
    if why := why_path_volatile(root, unit.hook_file):
        message = f"The hook's drop-in is {why}. It is taken to be supplied again at each boot."
        return [info("wiring-not-durable", message, "See that the provisioning does so.")]
    return []


def _live_flaws(root: Root, observation: Observation, plan: Plan) -> list[Finding]:
    agent, live = observation.agent, observation.live
    findings: list[Finding] = []
    if not agent.profile.has_password:
        return findings
    ensure = f"The hook mends this at the agent's next start, or now: {root.command('ensure')}"
    for file in (live.file, live.leftover):
        if file.data is not None and not file.value and not live.leftover.value:
            message = f"{root.shown(file.path)} is {'damaged' if file.is_damaged else 'empty'}."
            findings.append(warning("empty-password", message, ensure))
    if live.file.data is None and not live.password:
        absent = "in no store that can be read" if observation.unavailable else "yet to be made"
        where = "only in a store" if plan.action == "restored" else absent
        findings.append(info("no-password", f"The node's password is {where}.", ensure))
    if agent.with_node_id and not name_in_use(observation, plan) and plan.naming.present:
        message = "The node's name is unknown: `with-node-id` is on, and there is no id yet."
        findings.append(info("no-id", message, ensure))
    if agent.name_source == "cloud":
        message = "The node's name comes from the cloud provider, which is not asked."
        findings.append(info("name-from-cloud", message, "None needed."))
    return findings


def _with_claim(root: Root, observation: Observation, plan: Plan, finding: Finding) -> Finding:
    if finding.code != "foreign-identity":
        return finding
    claim = claim_command(root, observation, plan) or root.command("forget", "--name")
    return finding._replace(
        fix=f"Rename a clone. Only if this is that node, on a new board: {claim}"
    )


def _unheld(root: Root) -> Finding:
    message = "The host name has drifted, and without the hook the node would register again."
    return warning("name-not-held", message, root.command("install"))
