"""The course of `cluster repair`: show the plan, act on it, and say what is left to do."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from nodepw_agent import causes
from nodepw_agent.cli.cluster_arguments import open_cluster
from nodepw_agent.cli.output import Report, log
from nodepw_agent.cluster import advice, from_node, lending, model
from nodepw_agent.cluster.api import ApiClient, ServiceAccount, as_clause, is_in_pod
from nodepw_agent.cluster.from_node import PodTemplate
from nodepw_agent.cluster.kubectl import Kubectl, find_program
from nodepw_agent.cluster.plan import Choice, RepairOrder, Step, make_plan
from nodepw_agent.cluster.repair import Repair
from nodepw_agent.cluster.watch import MaxDown, Watcher
from nodepw_agent.findings import (
    FINE,
    NEEDS_PERSON,
    Aim,
    Finding,
    Fix,
    Problem,
    error,
    info,
    kubectl_command,
    on_cluster,
    on_node,
    warning,
)
from nodepw_agent.wording import MOST_NAMED, count, now, some_of, time_text

_HEAL = on_node("check", "--heal")


def run_watch(
    choice: Choice, max_down: MaxDown | None, yes: bool, ready_file: str | None, aim: Aim
) -> NoReturn:
    def log_with_time(message: str) -> None:
        log(f"{time_text(now())} {message}")

    def set_ready(is_ready: bool) -> None:
        if ready_file and is_ready:
            Path(ready_file).touch()
        elif ready_file:
            Path(ready_file).unlink(missing_ok=True)

    with ExitStack() as cleanup:
        cluster: ApiClient
        if is_in_pod() and (aim.context, aim.kubeconfig, find_program()) == (None, None, None):
            cluster = ServiceAccount()
        else:
            cluster = cleanup.enter_context(open_cluster(aim.context, aim.kubeconfig))
        verb = "Freeing the names of" if yes else "Without --yes, only naming"
        limit = f" --max-down is {max_down}." if max_down else ""
        log_with_time(f"{cluster}. {verb} these Secrets: {choice}.{limit}")
        Watcher(cluster, choice, max_down, yes, log_with_time, set_ready).run()


def run_repair(
    kubectl: Kubectl, request: RepairOrder, pod: PodTemplate | None, yes: bool
) -> Report:
    plan, findings = make_plan(kubectl, request, log)
    lines = _plan_lines(kubectl, request, pod, plan)
    repair = Repair(kubectl, log)
    next_steps: list[str] = []
    if yes:
        log("\n".join(lines))
        with repair.interruption.watching():
            if pod:
                plan = _with_own_hashes(kubectl, repair, plan, pod)
            if not repair.findings:
                repair.carry_out(_changes(plan), request.lend_for)
        next_steps = list(map(kubectl.aim.spell, _next_steps(plan, repair, bool(pod))))
        lines = [*_outcome_lines(plan, repair), *(f"Next: {step}" for step in next_steps)]
    else:
        repair.findings += _rehearse(kubectl, _changes(plan), pod)
        can_act = _changes(plan) and not repair.findings
        lines.append("Nothing was changed." + (" Add --yes to do this." if can_act else ""))
    findings = [*(step.finding for step in plan if step.finding), *repair.findings, *findings]
    changes = repair.done if yes else _changes(plan)
    findings += _inherited([step for step in changes if step.name.node not in repair.put_back])
    if not pod:  # With --from-node, the new hash is of the password that the node has.
        findings += _password_needed(changes)
    findings += _unfinished(repair, len(_changes(plan)))
    done = {step.name for step in repair.done}
    fields = {
        "context": kubectl.context,
        "steps": [
            {"node": name.node, "secret": str(name), "action": action, "done": name in done}
            for name, action, *_ in plan
        ],
        "saved": [repair.saved] if repair.saved else [],
        "got_in": sorted(repair.got_in),
        "put_back": sorted(repair.put_back),
        "next": next_steps,
    }
    failed = any(finding.severity == "error" for finding in findings)
    status = repair.interruption.status or (NEEDS_PERSON if failed else FINE)
    return Report("\n".join(lines), fields, findings, status)


def _changes(plan: Sequence[Step]) -> list[Step]:
    return [step for step in plan if step.is_change]


def _plan_lines(
    kubectl: Kubectl, request: RepairOrder, pod: PodTemplate | None, plan: Sequence[Step]
) -> list[str]:
    lines = [f"{kubectl}. The plan:", *(f"  {step}" for step in plan)]
    among = f", among {count(len(request.names), 'name')}" if request.names else ""
    if request.choice or request.put_back:
        which = request.choice or "those that are lent"
        lines.append(f"Selected {count(len(plan), 'Secret')}{among}: {which}.")
    if pod and _changes(plan):
        lines.append(f"Each pod is privileged, and runs {as_clause(pod.image)} in {pod.namespace}.")
    return lines


def _rehearse(kubectl: Kubectl, changes: Sequence[Step], pod: PodTemplate | None) -> list[Finding]:
    """What would stop the changes, if anything would."""
    if not changes:
        return []
    if failure := model.rehearse_create(kubectl, changes[0].name):
        return [advice.cannot_create(failure, kubectl)]
    if pod and (refusal := from_node.rehearse_pod(kubectl, pod, changes[0].name.node)):
        return [refusal]
    try:
        if any(step.is_loan for step in changes):
            lending.Ledger(kubectl).rehearse()
    except Problem as problem:
        return [problem.finding]
    return []


def _with_own_hashes(
    kubectl: Kubectl, repair: Repair, plan: list[Step], pod: PodTemplate
) -> list[Step]:
    repair.findings += _rehearse(kubectl, _changes(plan), pod)
    if repair.findings:
        return plan
    steps = from_node.fetch_hashes(kubectl, pod, _changes(plan), log, repair.interruption)
    fetched = {step.name: step for step in steps}
    return [fetched.get(step.name, step) for step in plan]


def _outcome_lines(plan: Sequence[Step], repair: Repair) -> Iterator[str]:
    yield f"Changed {len(repair.done)} of {len(plan)} Secrets."
    if repair.saved:
        yield f"Saved the old Secrets in {repair.saved}"
    if repair.got_in:
        yield f"Got in: {', '.join(sorted(repair.got_in))}."
    if repair.put_back:
        yield f"Put back, as nobody claimed the name: {', '.join(sorted(repair.put_back))}."


def _next_steps(plan: Sequence[Step], repair: Repair, is_from_node: bool) -> Iterator[Fix]:
    deleted = [step for step in repair.done if step.action == "delete" and not step.is_loan]
    running = [step.name.node for step in deleted if step.node and step.node.ready]
    waiting = [step.name.node for step in deleted if step.node and not step.node.ready]
    freed = [step.name.node for step in deleted if not step.node]
    written = [step.name.node for step in repair.done if step.wanted]
    lent = [step.node for step in repair.done if step.is_loan and step.old and step.node]
    unclaimed = [node.name for node in lent if node.name in repair.put_back]
    bare = [
        step.name.node
        for step in plan
        if step.action == "skip" and step.node and not (step.node.ready or step.old or step.finding)
    ]
    if running:
        yield (
            f"Restart the agent on {some_of(running)}. Until it registers its password, whoever "
            "has the token can take the name."
        )
    if waiting:
        yield (
            f"A refused agent tries again every few seconds, so {some_of(waiting)} should now get "
            "in. Start the agent if it is stopped, and watch: ",
            kubectl_command("get", "nodes", "--watch"),
        )
    if bare:
        yield (
            f"There was no Secret to delete for {some_of(bare)}, so a password is not the cause. "
            "Start the agent if it is stopped. If it is running, see why on the node: ",
            on_node("doctor"),
        )
    if unclaimed:
        yield (
            f"No agent asked for {some_of(unclaimed)} in that time. To leave a name free for a "
            "machine that starts later: ",
            on_cluster("repair", *(unclaimed if len(unclaimed) == 1 else ["NODE"]), "--yes"),
        )
    if waiting or repair.got_in:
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
    if written and is_from_node:
        status = on_cluster("status", *written[:MOST_NAMED])
        yield ("No restart is needed. After the node's next report, confirm it with: ", status)
    elif written:
        yield (f"On {some_of(written)}, confirm that it is accepted: ", _HEAL)


def _inherited(changes: Sequence[Step]) -> Iterator[Finding]:
    nodes = [advice.known_node(s.node) for s in changes if s.action == "delete" and s.node]
    nodes = [node for node in nodes if causes.inheritance(node)]
    for node in nodes[:MOST_NAMED]:
        message, fix = causes.inheritance(node), causes.avoid_inheritance(node)
        yield warning("node-inherited", message, fix, node.name)
    if rest := [node.name for node in nodes[MOST_NAMED:]]:
        message = f"These Nodes have a cordon or a cloud's providerID too: {some_of(rest)}."
        yield warning("node-inherited", message, "The same goes for them.")


def _password_needed(changes: Sequence[Step]) -> Iterator[Finding]:
    running = [step.node for step in changes if step.wanted and step.node and step.node.ready]
    if not running:
        if any(step.action == "replace" for step in changes):
            message = "A node needs the new password, or its seed, when its agent next starts."
            yield info("password-needed", message, ("On each node, run: ", _HEAL))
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
        (
            ("Before any restart, run on each node: ", _HEAL),
            "\nIf one is still refused, go back to the password that it has: ",
            on_cluster("repair", "NODE", "--from-node", "--yes"),
        ),
    )


def _unfinished(repair: Repair, planned: int) -> Iterator[Finding]:
    if repair.interruption.status:
        yield error(
            "interrupted",
            f"Interrupted after {len(repair.done)} of {count(planned, 'change')}.",
            "To do the rest, run the same command again." if len(repair.done) < planned else "",
        )
    if lent := [name.node for name in repair.still_lent]:
        yield error(
            "name-still-lent",
            f"These names may still be free for any holder of the token: {some_of(lent)}.",
            ("Put their Secrets back: ", on_cluster("repair", "--put-back", "--yes")),
        )
