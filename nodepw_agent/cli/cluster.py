"""`cluster audit` and `cluster repair`."""

from typing import TYPE_CHECKING, Annotated

import typer

from nodepw_agent.cli.options import JsonOption, examples, finish
from nodepw_agent.cli.output import Report, log
from nodepw_agent.findings import FINE, NEEDS_PERSON, exit_status, info

if TYPE_CHECKING:
    from nodepw_agent.cluster.request import RepairOrder

app = typer.Typer(
    help="Inspect and mend the cluster's side, through kubectl.",
    epilog=examples("nodepw-agent cluster audit", "nodepw-agent cluster repair worker-1"),
    no_args_is_help=True,
)

ContextOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The kubeconfig context. Default: the current.")
]
FleetKeyOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="The fleet key, plain or sealed; - is stdin.")
]
GenerationOption = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="The generation of the seeds. Default: 0.")
]


@app.command(
    epilog=examples(
        "nodepw-agent cluster audit", "nodepw-agent cluster audit --fleet-key fleet.key"
    )
)
def audit(
    fleet_key: FleetKeyOption = None,
    generation: GenerationOption = None,
    context: ContextOption = None,
    as_json: JsonOption = False,
) -> None:
    """Look for stale, missing, corrupt and blocked Secrets.

    Changes nothing. With --fleet-key, also lists the nodes that a re-image would lock out.
    """

    def command() -> Report:
        from nodepw_agent.cluster.audit import audit as run_audit
        from nodepw_agent.cluster.kubectl import Kubectl
        from nodepw_agent.cluster.request import read_fleet

        fleet = read_fleet(fleet_key, generation)
        kubectl = Kubectl(context)
        result = run_audit(kubectl, fleet, log)
        text = f"{kubectl}: {result.nodes} Nodes, {result.secrets} node password Secrets."
        return Report(
            text if result.findings else f"{text} Nothing is wrong.",
            {"context": kubectl.context, **result._asdict()},
            result.findings,
            exit_status(result.findings),
            findings_on_stdout=True,
        )

    finish(command, as_json)


@app.command(
    epilog=examples(
        "nodepw-agent cluster repair worker-1",
        "nodepw-agent cluster repair worker-1 --hash '$1:...' --yes",
        "nodepw-agent cluster repair --inventory nodes.txt --fleet-key fleet.key --yes",
    )
)
def repair(
    nodes: Annotated[list[str] | None, typer.Argument(metavar="NODE", help="Node names.")] = None,
    inventory: Annotated[
        str | None, typer.Option(metavar="FILE", help="More nodes, one name to a line.")
    ] = None,
    one_hash: Annotated[
        str | None,
        typer.Option("--hash", metavar="HASH", help="What `hash` or `rotate` printed on the node."),
    ] = None,
    hashes: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Lines of NAME HASH. With no node named, all of them."),
    ] = None,
    fleet_key: FleetKeyOption = None,
    generation: GenerationOption = None,
    with_node_id: Annotated[
        bool | None,
        typer.Option(help="Whether 8 hex digits that end a name are an id, if no Node says."),
    ] = None,
    distro: Annotated[
        str | None, typer.Option(metavar="rke2|k3s", help="Default: the Secrets' suffix.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Delete for a Ready node too.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Carry out the plan.")] = False,
    context: ContextOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete or replace a node's Secret. --hash, --hashes and --fleet-key replace it.

    Shows its plan, and acts only with --yes. Old Secrets are saved in the current directory.
    """

    def command() -> Report:
        from nodepw_agent.cluster.request import read_request

        request = read_request(
            nodes or (),
            inventory=inventory,
            one_hash=one_hash,
            hashes_file=hashes,
            fleet_key=fleet_key,
            generation=generation,
            force=force,
            distro=distro,
            with_node_id=with_node_id,
        )
        return _repair(request, context, yes)

    finish(command, as_json, {"steps": [], "saved": []})


def _repair(request: "RepairOrder", context: str | None, yes: bool) -> Report:
    from nodepw_agent.cluster import repair as repairs
    from nodepw_agent.cluster.kubectl import Kubectl
    from nodepw_agent.cluster.plan import make_plan

    kubectl = Kubectl(context)
    plan = make_plan(kubectl, request, log)
    changes = [step for step in plan if step.is_change]
    lines = [f"{kubectl}. The plan:", *(f"  {step}" for step in plan)]
    if yes:
        log("\n".join(lines))
        outcome = repairs.repair(kubectl, changes, log)
        lines = [f"Changed {len(outcome.done)} of {len(plan)} Secrets."]
        lines += [f"Saved {path}" for path in outcome.saved]
    else:
        outcome = repairs.rehearse(kubectl, changes)
        can_act = changes and not outcome.failure
        lines.append("Nothing was changed." + (" Add --yes to do this." if can_act else ""))
    findings = [each for each in (*(step.finding for step in plan), outcome.failure) if each]
    if any(step.action == "replace" for step in (outcome.done if yes else changes)):
        findings.append(
            info(
                "password-needed",
                "A running agent goes on after its Secret is replaced, but needs the new "
                "password at its next start.",
                "Make sure that each node has it, or the seed: nodepw-agent check --heal",
            )
        )
    done = {step.name for step in outcome.done}
    steps = [
        {"node": name.node, "secret": str(name), "action": action, "done": name in done}
        for name, action, *_ in plan
    ]
    failed = any(finding.severity == "error" for finding in findings)
    fields = {"context": kubectl.context, "steps": steps, "saved": outcome.saved}
    return Report("\n".join(lines), fields, findings, NEEDS_PERSON if failed else FINE)
