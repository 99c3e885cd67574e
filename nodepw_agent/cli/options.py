"""What the typer commands share."""

from collections.abc import Callable, Mapping
from typing import Annotated, NoReturn

import typer

from nodepw_agent.cli.output import Report, conclude

RootOption = Annotated[
    str | None,
    typer.Option("--root", metavar="DIR", help="Treat DIR as the node's /. Needs no privileges."),
]
UnitOption = Annotated[
    str | None,
    typer.Option(
        "--unit",
        metavar="NAME",
        help="The agent's unit. Default: the one found, else rke2-agent.service.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
NodesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="NODE", help="Node names. Default: all.")
]
KubeconfigOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="The kubeconfig. Default: kubectl's own.")
]
ContextOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The kubeconfig context. Default: the current.")
]
SelectorOption = Annotated[
    str | None,
    typer.Option(
        "--selector", "-l", metavar="LABELS", help="Only Nodes with these labels, as in kubectl."
    ),
]


def examples(*lines: str) -> str:
    """A help epilog. The backspace keeps the lines from being re-wrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def finish(
    command: Callable[[], Report], as_json: bool = False, on_failure: Mapping[str, object] = {}
) -> NoReturn:
    raise typer.Exit(conclude(command, as_json, on_failure))
