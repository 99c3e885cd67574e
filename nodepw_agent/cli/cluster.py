"""The `cluster` commands."""

import os
from typing import Annotated

import typer

from nodepw_agent.cli.options import (
    ContextOption,
    JsonOption,
    KubeconfigOption,
    NodesArgument,
    SelectorOption,
    examples,
    finish,
)
from nodepw_agent.cli.output import Report, log
from nodepw_agent.findings import Aim, usage
from nodepw_agent.server.report_format import Disruption

app = typer.Typer(
    help="Inspect and mend the cluster's side, through kubectl.",
    epilog=examples(
        "nodepw-agent cluster status",
        "nodepw-agent cluster audit worker-1",
        "nodepw-agent cluster repair worker-1",
    ),
    no_args_is_help=True,
)

FleetKeyOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="The fleet key, plain or sealed; - is stdin.")
]
GenerationOption = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="The generation of the seeds. Default: 0.")
]


@app.command(
    epilog=examples(
        "nodepw-agent cluster status",
        "nodepw-agent cluster status worker-1 --json",
        "nodepw-agent cluster status --require reboot -l pool=edge",
    )
)
def status(
    nodes: NodesArgument = None,
    require: Annotated[
        Disruption | None,
        typer.Option(
            help="Exit 1 unless every node but a Windows one is hooked, is accepted, and would "
            "survive this."
        ),
    ] = None,
    selector: SelectorOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what each node last reported about itself, worst first.

    Exits 1 when a node is rejected, is silent, or would be lost by a reboot. Nodes report once the
    chart is installed, or after `install --report`.
    """

    def command() -> Report:
        from nodepw_agent.cli.cluster_arguments import label_selector, node_names, open_cluster
        from nodepw_agent.cli.cluster_views import status_report
        from nodepw_agent.cluster.status import fleet_status

        names = node_names(nodes or (), or_secrets=True)
        labels = label_selector(selector)
        if names and labels:
            raise usage("NODE and --selector do not go together.", "Give one of them.")
        with open_cluster(context, kubeconfig) as kubectl:
            return status_report(kubectl, *fleet_status(kubectl, names, labels, require), require)

    finish(command, as_json, {"nodes": []}, _aim(kubeconfig, context))


@app.command(
    epilog=examples(
        "nodepw-agent cluster audit worker-1",
        "nodepw-agent cluster audit",
        "nodepw-agent cluster audit --fleet-key fleet.key",
    )
)
def audit(
    fleet_key: FleetKeyOption = None,
    generation: GenerationOption = None,
    context: ContextOption = None,
    as_json: JsonOption = False,
    nodes: NodesArgument = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Find out why a node is refused, or look for bad Secrets.

    With NODE, shows what the cluster knows of that name, the likely cause and the command to run.
    Without, looks for stale, missing, corrupt and blocked Secrets. With --fleet-key, also lists the
    nodes whose Secret is not for their derived password. Changes nothing.
    """

    def command() -> Report:
        from nodepw_agent.cli.cluster_arguments import node_names, open_cluster, read_fleet
        from nodepw_agent.cli.cluster_views import audit_report
        from nodepw_agent.cluster.audit import audit as run_audit

        names = node_names(nodes or (), or_secrets=True)
        fleet = read_fleet(fleet_key, generation)
        with open_cluster(context, kubeconfig) as kubectl:
            return audit_report(kubectl, run_audit(kubectl, fleet, log, names))

    finish(command, as_json, aim=_aim(kubeconfig, context))


@app.command(
    epilog=examples(
        "nodepw-agent cluster repair worker-1",
        "nodepw-agent cluster repair --down-for 10m --orphans --yes",
        "nodepw-agent cluster repair --down-for 10m -l pool=vms --watch --yes",
        "nodepw-agent cluster repair worker-1 --from-node --yes",
        "nodepw-agent cluster repair worker-1 --hash '$1:...' --yes",
        "nodepw-agent cluster repair --inventory nodes.txt --fleet-key fleet.key --yes",
    )
)
def repair(
    nodes: Annotated[list[str] | None, typer.Argument(metavar="NODE", help="Node names.")] = None,
    inventory: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="More nodes: a list, an inventory, or doctor --json."),
    ] = None,
    one_hash: Annotated[
        str | None,
        typer.Option(
            "--hash",
            metavar="HASH",
            help="What `hash` or `rotate` printed on the node, or its base64.",
        ),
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
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Carry out the plan.")] = False,
    context: ContextOption = None,
    as_json: JsonOption = False,
    kubeconfig: KubeconfigOption = None,
    from_node: Annotated[
        bool,
        typer.Option("--from-node", help="Get the hash from a Ready node, by a privileged pod."),
    ] = False,
    image: Annotated[
        str | None, typer.Option(metavar="REF", help="That pod's image. Default: the chart's.")
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Where the chart is. Default: kube-system."),
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=86400,
            help="How long --down-for lends the names (default 60; 0 leaves them free), or to wait "
            "for that pod (default 300).",
        ),
    ] = None,
    down_for: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Lend the names of agents down for this long."),
    ] = None,
    orphans: Annotated[
        bool,
        typer.Option("--orphans", help="Select Secrets with no Node, as old as --down-for or 10m."),
    ] = False,
    selector: SelectorOption = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep lending names and taking them back.")
    ] = False,
    max_down: Annotated[
        str | None,
        typer.Option(metavar="N|N%", help="--watch lends no name while more Nodes are down."),
    ] = None,
    ready_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Exists while --watch can do its work.")
    ] = None,
    put_back: Annotated[
        bool, typer.Option("--put-back", help="Put back the Secrets that are still lent.")
    ] = False,
) -> None:
    """Delete or replace nodes' Secrets.

    Deleting one lets in a node that has lost its password. --from-node, --hash, --hashes and
    --fleet-key replace it instead. --down-for and --orphans select among the named nodes, or among
    all if none is named. --down-for puts back each Secret that no agent claims.

    Shows its plan, and acts only with --yes. The old Secrets are saved in a file in the current
    directory, except by --watch.
    """
    aim = _aim(kubeconfig, context)

    def command() -> Report:
        from nodepw_agent.cli import cluster_arguments as arguments
        from nodepw_agent.cli.cluster_repair import run_repair, run_watch
        from nodepw_agent.cluster.from_node import find_template

        arguments.check_pod_options(from_node, image, namespace)
        choice = arguments.read_choice(down_for, orphans, selector)
        if watch:
            others = {inventory, one_hash, hashes, fleet_key, generation, distro, with_node_id}
            if nodes or force or from_node or put_back or as_json or {*others, timeout} != {None}:
                raise usage(
                    "--watch selects its own nodes, lends their names, and prints no JSON.",
                    "Give it only --down-for, --selector, --orphans, --max-down and --yes.",
                )
            choice = arguments.check_watched_choice(choice)
            run_watch(choice, arguments.read_max_down(max_down), yes, ready_file, aim)
        for flag, value in (("--max-down", max_down), ("--ready-file", ready_file)):
            if value is not None:
                raise usage(f"{flag} is for --watch.", "Add --watch, or leave it out.")
        request = arguments.read_request(
            nodes or (),
            inventory=inventory,
            one_hash=one_hash,
            hashes_file=hashes,
            fleet_key=fleet_key,
            generation=generation,
            force=force,
            distro=distro,
            with_node_id=with_node_id,
            from_node=from_node,
            choice=choice,
            timeout=timeout,
            put_back=put_back,
        )
        with arguments.open_cluster(context, kubeconfig) as kubectl:
            pod = find_template(kubectl, namespace, image, timeout) if from_node else None
            return run_repair(kubectl, request, pod, yes)

    finish(command, as_json, {"steps": [], "saved": []}, aim)


def _aim(kubeconfig: str | None, context: str | None) -> Aim:
    return Aim(kubeconfig=kubeconfig and os.path.expanduser(kubeconfig), context=context)
