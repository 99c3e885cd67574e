"""The `render` command."""

import sys
from contextlib import suppress
from enum import Enum
from typing import Annotated

import typer

from nodepw_agent.cli.options import examples, finish
from nodepw_agent.cli.output import Report, log
from nodepw_agent.host.text import read_argument, write_argument
from nodepw_agent.identity import HIGHEST_GENERATION

EXAMPLES = examples(
    "nodepw-agent render butane --base node.bu --bundle-url https://boot.example/nodepw-agent.run",
    "nodepw-agent render cloud-init --base user-data.sh --keep-in-firmware",
    "nodepw-agent render capi --base cluster.yaml",
    "nodepw-agent render ignition --fleet-key fleet.key --inventory nodes.txt --out configs",
)


class Format(str, Enum):
    BUTANE = "butane"
    IGNITION = "ignition"
    CLOUD_INIT = "cloud-init"
    CAPI = "capi"
    BOOTHOOK = "boothook"


class Variant(str, Enum):
    FCOS = "fcos"
    FLATCAR = "flatcar"


def render(
    format_: Annotated[
        Format,
        typer.Argument(metavar="FORMAT", help="butane, ignition, cloud-init, capi or boothook."),
    ],
    variant: Annotated[
        Variant,
        typer.Option(help="The hosts' system. Flatcar needs it said, as its /usr is read-only."),
    ] = Variant.FCOS,
    bundle: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="The .run file. Without --bundle-url, the output carries it."
        ),
    ] = None,
    bundle_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where nodes fetch the bundle.")
    ] = None,
    program: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the program is, or is to go.")
    ] = None,
    unit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Hook only this unit. Repeatable."),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="nodepw-agent's config.yaml, to embed.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your own provisioning, to add the hook to.")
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
        typer.Option(
            min=0, max=HIGHEST_GENERATION, metavar="N", help="Raise it to derive new seeds."
        ),
    ] = None,
    seed_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Embed this plain or sealed seed.")
    ] = None,
    inventory: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Node names: a list, a CSV, or kubectl's or Ansible's output."
        ),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the inventory's files go.")
    ] = None,
    keep_in_firmware: Annotated[
        bool,
        typer.Option(
            "--keep-in-firmware",
            help="Keep the password in the TPM or a UEFI variable, for hosts that are re-imaged.",
        ),
    ] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Have the node report, for `cluster status`.")
    ] = False,
    bundle_sha256: Annotated[
        str | None,
        typer.Option(
            metavar="HEX", help="The hash of the file at --bundle-url, in place of --bundle."
        ),
    ] = None,
) -> None:
    """Add the hook to Butane, Ignition, cloud-init or Cluster API.

    Run from a bundle, --bundle-url pins that bundle. With neither --bundle-url nor --bundle, the
    program is taken to be installed on the node.
    """
    from nodepw_agent.agent import names
    from nodepw_agent.render import run
    from nodepw_agent.render.payload import RenderOptions

    def command() -> Report:
        options = RenderOptions(
            format=format_.value,
            variant=variant.value,
            bundle=_own_bundle() if bundle_url and bundle is bundle_sha256 is None else bundle,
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
            bundle_sha256=bundle_sha256,
            report=report,
        )
        rendered = run.render(options)
        if not inventory:
            name = "" if node is None else names.checked(node)
            write_argument("-", rendered.text_for(name).encode())
            return Report(findings=rendered.findings)
        nodes = read_inventory(inventory)
        run.write_for_nodes(options, rendered, nodes, log)
        return Report(f"Wrote {len(nodes)} files to {out}.", findings=rendered.findings)

    finish(command)


def _own_bundle() -> str | None:
    """The file that the user ran, if it is a bundle."""
    from nodepw_agent.render.payload import HEADER_SIZE, build_in

    with suppress(OSError), open(sys.argv[0], "rb") as program:
        return sys.argv[0] if build_in(program.read(HEADER_SIZE)) else None
    return None


def read_inventory(path: str) -> list[str]:
    from nodepw_agent.tables import INVENTORY_LIMIT, parse_inventory

    return parse_inventory(read_argument(path, INVENTORY_LIMIT), path)
