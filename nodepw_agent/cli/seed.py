"""seed new, seed derive and seed seal."""

import os
from typing import Annotated

import typer

from nodepw_agent.agent import names
from nodepw_agent.cli.options import RootOption, examples, finish
from nodepw_agent.cli.output import Report
from nodepw_agent.host.root import Root
from nodepw_agent.identity import HIGHEST_GENERATION, SEED_SIZE, derive_node_seed

app = typer.Typer(help="Make the secrets that passwords can be derived from.", no_args_is_help=True)


@app.command(epilog=examples("(umask 077; set -C; nodepw-agent seed new > fleet.key)"))
def new() -> None:
    """Print a new seed or fleet key."""
    finish(lambda: Report(os.urandom(SEED_SIZE).hex()))


@app.command(epilog=examples("nodepw-agent seed derive --fleet-key fleet.key worker-1"))
def derive(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Without any with-node-id suffix.")],
    fleet_key: Annotated[str, typer.Option(metavar="FILE", help="Plain or sealed; - is stdin.")],
    generation: Annotated[
        int, typer.Option(min=0, max=HIGHEST_GENERATION, help="Raising it revokes the seed.")
    ] = 0,
) -> None:
    """Print one node's seed, derived from a fleet key."""
    from nodepw_agent.stores.seeds import read_seed_argument

    def command() -> Report:
        base_name = names.checked(name)
        return Report(derive_node_seed(read_seed_argument(fleet_key), base_name, generation).hex())

    finish(command)


@app.command(
    epilog=examples(
        "sudo nodepw-agent seed seal /etc/rancher/nodepw-agent/seed --with clevis --pin tpm2",
        """nodepw-agent seed seal seed --pin tang --config '{"url":"...","thp":"..."}' -o sealed""",
    )
)
def seal(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A seed or fleet key; - is stdin.")],
    tool: Annotated[
        str | None,
        typer.Option("--with", metavar="TOOL", help="systemd-creds (default) or clevis."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(
            "--key",
            metavar="KEY",
            help="For systemd-creds: tpm2, host or host+tpm2. Default: tpm2 if there is one.",
        ),
    ] = None,
    pin: Annotated[
        str | None, typer.Option("--pin", metavar="PIN", help="For clevis: tpm2, tang or sss.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="JSON", help="For clevis: the pin's configuration.")
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write here; - is stdout.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace what --output holds.")] = False,
    root: RootOption = None,
) -> None:
    """Seal a seed file in place. The result is opened once, as a test, before it is written."""
    from nodepw_agent.stores.seeds import choose_sealer, seal_file

    def command() -> Report:
        sealer, target = choose_sealer(tool, key, pin, config), output or file
        findings = seal_file(Root(root), file, sealer, target, force)
        where = "in place" if target == file else f"to {target}"
        text = "" if target == "-" else f"Sealed {file} {where} with {sealer.tool}."
        return Report(text, {}, findings)

    finish(command)
