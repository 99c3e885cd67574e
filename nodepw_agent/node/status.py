"""Who this node is, what its next start does, and what it would survive. Nothing here writes."""

from collections.abc import Mapping
from typing import NamedTuple

from nodepw_agent.boot.apply import readable_variable
from nodepw_agent.boot.observe import COMMAND_SECONDS, observe_node
from nodepw_agent.boot.store_findings import failed_writes, store_findings
from nodepw_agent.boot.wording import Wording, one_about_the_tpm
from nodepw_agent.findings import Finding, error, info, warning
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.node.current import claim_command, name_in_use
from nodepw_agent.node.forecast import Forecast
from nodepw_agent.node.last_verdict import LastVerdict, last_verdict, refusal_findings
from nodepw_agent.node.other_hosts import etcd_member
from nodepw_agent.node.survival import SeedState, Survival, examine_seed, judge
from nodepw_agent.node.wiring import examine_wiring
from nodepw_agent.policy.decision import current_plan
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.outcomes import Action, Outcome, Refuse, Wait

_SUMMARIES = {
    "unchanged": "The next start keeps the password.",
    "adopted": "The next start keeps the password, and saves it.",
    "restored": "The next start restores the identity from a store.",
    "derived": "The next start derives the password.",
    "generated": "The next start makes a new password.",
}


class NextStart(NamedTuple):
    """`action` and `node_name` are as `ensure` would give them."""

    action: Action = "failed"
    node_name: str | None = None
    can_start: bool = False
    summary: str = "The agent could not start."


class Status(NamedTuple):
    observation: Observation
    plan: Outcome
    node_name: str | None
    seed: SeedState
    survival: Survival
    findings: list[Finding]
    next_start: NextStart
    verdict: LastVerdict | None
    kept_aside: Mapping[str, int]  # How many records, by the store's location.

    @property
    def installed(self) -> bool:
        return bool(self.observation.agent.unit.hook)


def assess(root: Root, unit: str | None) -> Status:
    observation = observe_node(root, unit)
    plan, forecast = current_plan(observation), Forecast(root, observation)
    seed = examine_seed(root, observation, plan, forecast)
    agent = observation.agent
    wiring = examine_wiring(root, agent)
    survival = judge(root, observation, plan, seed, wiring.runs_after_boot, forecast)
    if wiring.is_out_of_reach:  # Only the agent's own file counts, and no store or seed would help.
        survival = Survival(survival.reboot and agent.launcher.reads_host_files, False, [])
    claim = claim_command(root, observation, plan) or root.command("forget", "--name")
    words = Wording(root, observation, plan.node_id, claim, is_hooked=bool(agent.unit.hook))
    start, blocker = forecast.next_start, _broken_hook(observation, wiring.broken)
    if isinstance(start, Wait | Refuse):
        blocker, start = blocker or words.reason(start), start._replace(notes=())
    findings = [
        *refusal_findings(root, observation),
        *observation.findings,
        *wiring.findings,
        *_live_flaws(root, observation, plan, can_start=not blocker),
        *_about_name(words, observation, plan, start),
        *_staged_standby(root, observation, plan),
        *store_findings(root, observation),
        # Until the agent starts, firmware that would be passed over has done no harm.
        *(
            f._replace(severity="info") if f.code in ("tpm-skipped", "no-firmware") else f
            for f in words.of(start.notes)
        ),
        *failed_writes(root),
        *readable_variable(root),
        *seed.findings,
        *survival.findings,
        *(etcd_member(root, agent) if survival.reimage and not blocker else []),
    ]
    next_start = _next_start(observation, forecast.next_start)
    if blocker:
        hooked = "" if observation.agent.unit.hook else " with the hook installed"
        summary = f"The agent could not start{hooked}."
        findings = [each for each in findings if each.message != blocker.message]
        findings.insert(0, error(blocker.code, f"{summary} {blocker.message}", blocker.fix))
        next_start = next_start._replace(can_start=False, summary=summary)
        survival = Survival(False, False, [])
    deadline = Deadline(COMMAND_SECONDS / 2)
    readable = (each for each in observation.readings if each.state != "unavailable")
    return Status(
        observation,
        plan,
        name_in_use(observation, plan),
        seed,
        survival,
        one_about_the_tpm(findings),
        next_start,
        last_verdict(root, observation),
        kept_aside={r.store.location: r.store.count_asides(deadline) for r in readable},
    )


def _next_start(observation: Observation, plan: Outcome) -> NextStart:
    if isinstance(plan, Wait | Refuse):
        return NextStart()
    agent = observation.agent
    is_id_known = plan.action == "derived" or plan.node_id == current_plan(observation).node_id
    name = agent.full_name(plan.naming.chosen, plan.node_id if is_id_known else "")
    summary = _SUMMARIES[plan.action]
    if not agent.profile.has_password:
        summary = "The next start needs no password."
    elif not (agent.unit.hook or agent.launcher.takes_drop_in):
        summary = "The next start is without the hook."
    return NextStart(plan.action, name or None, True, summary)


def _broken_hook(observation: Observation, broken: Finding | None) -> Finding | None:
    """The drop-in lets the agent start without the hook only if it has a password."""
    agent = observation.agent
    is_needed = agent.unit.hook and agent.profile.has_password and not observation.live.password
    return broken if is_needed else None


def _live_flaws(
    root: Root, observation: Observation, plan: Outcome, can_start: bool
) -> list[Finding]:
    agent, live = observation.agent, observation.live
    findings: list[Finding] = []
    if not (agent.profile.has_password and agent.launcher.reads_host_files):
        return findings
    fix = root.command("ensure") if can_start else ""
    if can_start and agent.unit.hook:
        fix = f"The hook mends this at the agent's next start, or now: {fix}"
    for file in (live.file, live.leftover):
        if file.data is not None and not file.value and not live.leftover.value:
            message = f"{root.shown(file.path)} is {'damaged' if file.is_damaged else 'empty'}."
            findings.append(warning("empty-password", message, fix))
    if live.file.data is None and not live.password:
        absent = "in no store that can be read" if observation.unavailable else "yet to be made"
        where = "only in a store" if plan.action == "restored" else absent
        findings.append(info("no-password", f"The node's password is {where}.", fix))
    if agent.with_node_id and not name_in_use(observation, plan) and plan.naming.present:
        message = "The node's name is unknown: `with-node-id` is on, and there is no id yet."
        findings.append(info("no-id", message, fix))
    if agent.name_source == "cloud":
        message = "The node's name comes from the cloud provider, which is not asked."
        findings.append(info("name-from-cloud", message, ""))
    return findings


def _about_name(
    words: Wording, observation: Observation, plan: Outcome, start: Outcome
) -> list[Finding]:
    findings = words.of(plan.naming.notes)
    old = start.naming.renamed_from
    if old and all(each.code != "renamed" for each in findings):
        findings.append(words.renamed(old, name_in_use(observation, plan) or "another name"))
    return findings


def _staged_standby(root: Root, observation: Observation, plan: Outcome) -> list[Finding]:
    if not (plan.record and plan.record.standby):
        return []
    name = name_in_use(observation, plan) or "NODE"
    return [
        info(
            "standby-staged",
            "A rotation is not finished: the new password is staged, but not yet in use.",
            f"If the node's Secret has the new hash already: {root.command('check', '--heal')}\n"
            f"Else first, with the hash that `{root.command('rotate')}` prints again: "
            f"nodepw-agent cluster repair {name} --yes --hash HASH",
        )
    ]
