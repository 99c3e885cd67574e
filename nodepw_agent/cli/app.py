"""The typer application. Command modules import what they need only when they run."""

from typing import Annotated

import typer

from nodepw_agent import __version__
from nodepw_agent.cli import commands
from nodepw_agent.cli.options import EverydayFirst, examples
from nodepw_agent.cli.output import Report, conclude
from nodepw_agent.findings import USAGE, error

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
commands.register(app)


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
