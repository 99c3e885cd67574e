"""What the typer commands share."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from nodepw_agent.cli.output import Report, conclude
from nodepw_agent.findings import NO_AIM, Aim

_EVERYDAY = ("install", "status", "doctor", "cluster", "render", "check", "uninstall", "forget")
_FOR_SEEDS = ("node", "fleet_key", "share_fleet_key", "generation", "seed_file", "inventory", "out")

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


class EverydayFirst(TyperGroup):
    """`--help` lists what most people need first, whatever order things are declared in."""

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands, key=lambda name: (*_EVERYDAY, name).index(name))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """`repair` is `cluster repair` without its group, and not a misspelt `report`."""
        for name, group in self.commands.items():
            if args[0] not in self.commands and args[0] in getattr(group, "commands", ()):
                ctx.fail(f"No such command '{args[0]}'. Did you mean '{name} {args[0]}'?")
        return super().resolve_command(ctx, args)


class SeedsLast(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return sorted(super().get_params(ctx), key=lambda each: each.name in _FOR_SEEDS)


def examples(*lines: str) -> str:
    """A help epilog. The backspace keeps the lines from being re-wrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def finish(
    command: Callable[[], Report],
    as_json: bool = False,
    on_failure: Mapping[str, object] = {},
    aim: Aim = NO_AIM,
) -> NoReturn:
    raise typer.Exit(conclude(command, as_json, on_failure, aim))
