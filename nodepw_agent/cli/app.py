"""The typer application. Command modules import what they need only when they run."""

from collections.abc import Callable
from typing import Annotated

import typer

from nodepw_agent import __version__
from nodepw_agent.cli import cluster, doctor, node, render, seed, server
from nodepw_agent.cli.options import EverydayFirst, SeedsLast, examples
from nodepw_agent.cli.output import Report, conclude
from nodepw_agent.findings import USAGE, error

_COMMANDS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "install": (
        node.install,
        ["", "--keep-in-firmware", "--report", "--root /mnt/image"],
    ),
    "status": (node.status, ["", "--json", "--prometheus > nodepw.prom"]),
    "ensure": (node.ensure, ["", "--unit k3s-agent.service --json"]),
    "uninstall": (node.uninstall, [""]),
    "check": (server.check, ["", "--heal"]),
    "report": (server.report, ["", "--check", "--withdraw"]),
    "hash": (server.hash_, ["", "--verify '$1:...'"]),
    "rotate": (server.rotate, [""]),
    "export": (node.export, ["worker-1.json"]),
    "import": (node.import_, ["worker-1.json", "--force worker-1.json"]),
    "forget": (node.forget, ["", "--name", "--saved", "--store /var/lib/nodepw-agent --yes"]),
}


def _register(app: typer.Typer) -> None:
    for name, (command, uses) in _COMMANDS.items():
        lines = (f"sudo nodepw-agent {name} {use}".rstrip() for use in uses)
        app.command(name, epilog=examples(*lines))(command)
    app.command(epilog=render.EXAMPLES, cls=SeedsLast)(render.render)
    app.command(epilog=doctor.EXAMPLES)(doctor.doctor)
    app.add_typer(seed.app, name="seed")
    app.add_typer(cluster.app, name="cluster")


app = typer.Typer(
    name="nodepw-agent",
    cls=EverydayFirst,
    help="Keep an RKE2 or K3s node's password, id and name the same through reboots and "
    "re-imaging.\n\nExit status: 0 fine, 1 needs a person, 2 usage, 75 try again later.",
    epilog=examples("sudo nodepw-agent install", "sudo nodepw-agent status"),
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # They would print local variables, passwords among them.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_register(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nodepw-agent {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def run(arguments: list[str]) -> int:
    try:
        app(arguments, prog_name="nodepw-agent")
    except SystemExit as ending:
        cause = ending.__context__
        if ending.code == USAGE and "--json" in arguments and not isinstance(cause, typer.Exit):
            finding = error("usage", "The command line is not valid.", "See stderr, and --help.")
            conclude(lambda: Report(findings=[finding]), as_json=True)
        return int(ending.code or 0)
    return 0
