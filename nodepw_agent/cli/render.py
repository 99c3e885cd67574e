"""render."""

from enum import Enum
from typing import Annotated

import typer

from nodepw_agent.cli.options import examples, finish
from nodepw_agent.cli.output import Report, log
from nodepw_agent.host.text import write_argument
from nodepw_agent.identity import HIGHEST_GENERATION

EXAMPLES = examples(
    "nodepw-agent render butane --bundle dist/B.run --bundle-url https://boot.example/B.run",
    "nodepw-agent render cloud-init --base yours.yaml --node worker-1 --fleet-key fleet.key",
    "nodepw-agent render ignition --fleet-key fleet.key --inventory nodes.txt --out configs",
    "nodepw-agent render capi --base cluster.yaml",
)


class Format(str, Enum):
    BUTANE = "butane"
    IGNITION = "ignition"
    CLOUD_INIT = "cloud-init"
    CAPI = "capi"


class Variant(str, Enum):
    FCOS = "fcos"
    FLATCAR = "flatcar"


def render(
    format_: Annotated[Format, typer.Argument(metavar="FORMAT", help="What to print.")],
    variant: Annotated[Variant, typer.Option(help="Flatcar runs it from /opt/bin.")] = Variant.FCOS,
    bundle: Annotated[
        str | None, typer.Option(metavar="FILE", help="The bundle, whose hash is pinned.")
    ] = None,
    bundle_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where nodes fetch the bundle.")
    ] = None,
    program: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the program is, or is to go.")
    ] = None,
    unit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Hook this unit, not the four usual ones. Repeatable."),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Our config.yaml, to validate and embed.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your own configuration, to merge into.")
    ] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="Embed this node's seed.")
    ] = None,
    fleet_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The key that node seeds are derived from.")
    ] = None,
    share_fleet_key: Annotated[
        bool, typer.Option("--share-fleet-key", help="Embed the fleet key itself.")
    ] = False,
    generation: Annotated[
        int | None,
        typer.Option(min=0, max=HIGHEST_GENERATION, metavar="N", help="Of the derived seeds."),
    ] = None,
    seed_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Embed this plain or sealed seed.")
    ] = None,
    inventory: Annotated[
        str | None, typer.Option(metavar="FILE", help="Node names, one to a line.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the inventory's files go.")
    ] = None,
    keep_in_firmware: Annotated[
        bool,
        typer.Option(
            "--keep-in-firmware",
            help="Also keep the password in the TPM or a UEFI variable, which outlast a re-image.",
        ),
    ] = False,
) -> None:
    """Print provisioning for a node, or write it for an inventory.

    Without --bundle, the program is taken to be installed on the node.
    """
    from nodepw_agent.provision.render import render_inventory, render_one
    from nodepw_agent.provision.request import RenderOptions

    def command() -> Report:
        request = RenderOptions(
            format=format_.value,
            variant=variant.value,
            bundle=bundle,
            bundle_url=bundle_url,
            program=program,
            units=tuple(unit or ()),
            config=config,
            base=base,
            node=node,
            fleet_key=fleet_key,
            share_fleet_key=share_fleet_key,
            generation=generation,
            seed_file=seed_file,
            inventory=inventory,
            out=out,
            keep_in_firmware=keep_in_firmware,
        )
        if inventory and out:
            return Report(f"Wrote {render_inventory(request, log)} files to {out}.")
        write_argument("-", render_one(request).encode())
        return Report()

    finish(command)
