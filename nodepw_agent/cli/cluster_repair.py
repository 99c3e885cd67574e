"""The course of `cluster repair`: show the plan, act on it, and say what is left to do."""

from collections.abc import Iterator, Sequence

from nodepw_agent.cli.output import Report, log
from nodepw_agent.cluster import advice, hash_pod
from nodepw_agent.cluster.api import one_line
from nodepw_agent.cluster.choice import why_none
from nodepw_agent.cluster.hash_pod import PodTemplate
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.plan import RepairOrder, Step, make_plan
from nodepw_agent.cluster.repair import RepairResult, rehearse, repair, signal_status
from nodepw_agent.cluster.wording import MOST_NAMED, count, some_of
from nodepw_agent.findings import FINE, NEEDS_PERSON, Finding, error, info, warning


def run_repair(
    kubectl: Kubectl, request: RepairOrder, pod: PodTemplate | None, yes: bool
) -> Report:
    plan = make_plan(kubectl, request, log)
    lines = [f"{kubectl}. The plan:", *(f"  {step}" for step in plan)]
    if request.choice:
        among = f", among {count(len(request.names), 'name')}" if request.names else ""
        lines.append(f"Selected {count(len(plan), 'Secret')}{among}: {request.choice}.")
    if pod and _changes(plan):
        lines.append(f"Each pod is privileged, and runs {one_line(pod.image)} in {pod.namespace}.")
    next_steps: list[str] = []
    if yes:
        log("\n".join(lines))
        plan, outcome = _act(kubectl, plan, pod)
        next_steps = list(_next_steps(kubectl, plan, outcome.done, from_node=bool(pod)))
        lines = [f"Changed {len(outcome.done)} of {len(plan)} Secrets."]
        lines += [f"Saved the old Secret as {path}" for path in outcome.saved]
        lines += [f"Next: {step}" for step in next_steps]
    else:
        outcome = _rehearse(kubectl, _changes(plan), pod)
        can_act = _changes(plan) and not outcome.failure
        lines.append("Nothing was changed." + (" Add --yes to do this." if can_act else ""))
    findings = [each for each in (*(step.finding for step in plan), outcome.failure) if each]
    findings += outcome.passed_over
    if request.choice and not plan:
        findings += why_none(kubectl, request.choice, request.names)
    if not pod:  # With --from-node, the new hash is of the password that the node has.
        findings += _password_needed(kubectl, outcome.done if yes else _changes(plan))
    if outcome.interrupted:
        findings.append(_interrupted(len(outcome.done), len(_changes(plan))))
    done = {step.name for step in outcome.done}
    steps = [
        {"node": name.node, "secret": str(name), "action": action, "done": name in done}
        for name, action, *_ in plan
    ]
    failed = any(finding.severity == "error" for finding in findings)
    fields = {
        "context": kubectl.context,
        "steps": steps,
        "saved": outcome.saved,
        "next": next_steps,
    }
    status = outcome.interrupted or (NEEDS_PERSON if failed else FINE)
    return Report("\n".join(lines), fields, findings, status)


def _changes(plan: Sequence[Step]) -> list[Step]:
    return [step for step in plan if step.is_change]


def _rehearse(kubectl: Kubectl, changes: Sequence[Step], pod: PodTemplate | None) -> RepairResult:
    outcome = rehearse(kubectl, changes)
    if pod and changes and not outcome.failure:
        return outcome._replace(failure=hash_pod.rehearse_pod(kubectl, pod, changes[0].name.node))
    return outcome


def _act(
    kubectl: Kubectl, plan: list[Step], pod: PodTemplate | None
) -> tuple[list[Step], RepairResult]:
    if pod:
        if (rehearsal := _rehearse(kubectl, _changes(plan), pod)).failure:
            return plan, rehearsal
        try:
            fetched = {s.name: s for s in hash_pod.fetch_hashes(kubectl, pod, _changes(plan), log)}
        except (KeyboardInterrupt, SystemExit) as ending:
            return plan, RepairResult([], [], interrupted=signal_status(ending))
        plan = [fetched.get(step.name, step) for step in plan]
    return plan, repair(kubectl, _changes(plan), log)


def _next_steps(
    kubectl: Kubectl, plan: Sequence[Step], done: Sequence[Step], *, from_node: bool
) -> Iterator[str]:
    deleted = [step for step in done if step.action == "delete"]
    running = [step.name.node for step in deleted if step.node and step.node.ready]
    # An earlier run may have deleted a Secret already. Its node needs the same next steps.
    bare = [
        step
        for step in plan
        if step.action == "skip" and step.node and not (step.old or step.finding)
    ]
    waiting = [step.name.node for step in (*deleted, *bare) if step.node and not step.node.ready]
    freed = [step.name.node for step in deleted if not step.node]
    written = [step.name.node for step in done if step.action != "delete"]
    if running:
        yield (
            f"Restart the agent on {some_of(running)}. Until it registers its password, whoever "
            "has the token can take the name."
        )
    if waiting:
        watch = kubectl.command("kubectl", "get", "nodes", "--watch")
        yield (
            f"A refused agent tries again every few seconds, so {some_of(waiting)} should now get "
            f"in. Start the agent if it is stopped, and watch: {watch}"
        )
        yield (
            "To keep this from happening again, install nodepw-agent on the nodes: its Helm chart "
            "does that with no SSH. If you re-image them, set the chart's keepInFirmware. If "
            "new machines take old names, set its autoRepair.enabled."
        )
    if freed:
        yield (
            f"The cluster now has no Node and no Secret for {some_of(freed)}. The next agent to "
            "use such a name registers its own password. For a retired node, nothing is left to do."
        )
    if written and from_node:
        status = kubectl.command("nodepw-agent", "cluster", "status", *written[:MOST_NAMED])
        yield f"No restart is needed. After the node's next report, confirm it with: {status}"
    elif written:
        yield f"On {some_of(written)}, confirm that it is accepted: nodepw-agent check --heal"


def _password_needed(kubectl: Kubectl, changes: Sequence[Step]) -> Iterator[Finding]:
    running = [step.node for step in changes if step.wanted and step.node and step.node.ready]
    if not running:
        if any(step.action == "replace" for step in changes):
            message = "A node needs the new password, or its seed, when its agent next starts."
            yield info("password-needed", message, "On each node, run: nodepw-agent check --heal")
        return
    message = (
        "These Nodes are Ready, and may not have the new password: "
        f"{some_of([node.name for node in running])}. Their agents keep running, but one that has "
        "neither that password nor its seed is locked out at its next start."
    )
    if accepted := [node.name for node in running if node.report and node.report.accepted]:
        message += f" These report that the old Secret fits their password: {some_of(accepted)}."
    if unhooked := [node.name for node in running if node.report and node.report.hooked is False]:
        message += f" These report that they have no hook to switch over: {some_of(unhooked)}."
    yield warning(
        "password-needed",
        message,
        "Before any restart, run on each node: nodepw-agent check --heal\n"
        "If one is still refused, go back to the password that it has: "
        + advice.repair_command(kubectl, "NODE", "--from-node"),
    )


def _interrupted(done: int, planned: int) -> Finding:
    return error(
        "interrupted",
        f"Interrupted after {done} of {count(planned, 'change')}.",
        "To do the rest, run the same command again." if done < planned else "",
    )
