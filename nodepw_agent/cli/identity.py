"""export, import and forget."""

import sys
from typing import Annotated

import typer

from nodepw_agent.agent.unit import aim_at
from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, finish
from nodepw_agent.cli.output import Report
from nodepw_agent.findings import FINE, NEEDS_PERSON, Problem, usage
from nodepw_agent.host.root import Root


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Written 0600; - is stdout.")],
    force: Annotated[bool, typer.Option("--force", help="Replace what FILE holds.")] = False,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write this node's identity, password included, to a file."""
    from nodepw_agent.node.transfer import export_identity

    def command() -> Report:
        if file == "-" and as_json:
            raise usage("--json needs stdout for itself.", "Name a file.")
        record = export_identity(Root(root), unit, file, force)
        text = f"Exported {record.name or 'this node'} to {file}. Guard it like the password it is."
        return Report("" if file == "-" else text, {"file": file})

    finish(command, as_json, aim=aim_at(root, unit))


def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An export or a record; - is stdin.")],
    force: Annotated[
        bool, typer.Option("--force", help="Take another node's identity, or replace a live one.")
    ] = False,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give this node the identity in a file. A displaced password is kept."""
    from nodepw_agent.node.transfer import import_identity

    def command() -> Report:
        record, findings = import_identity(Root(root), unit, file, force)
        return Report(f"Imported the identity of {record.name or 'a node'}.", {}, findings)

    finish(command, as_json, aim=aim_at(root, unit))


def forget(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    name: Annotated[
        bool,
        typer.Option("--name", help="Delete nothing, but confirm that the node has a new name."),
    ] = False,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Only clear this store: a directory, efi, tpm-nv or an index."
        ),
    ] = None,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
    saved: Annotated[
        bool,
        typer.Option("--saved", help="Delete the saved copies, and leave the password and id."),
    ] = False,
) -> None:
    """Delete this node's password and every saved copy.

    That includes its id, the copies in firmware, and the files that were set aside.
    """
    from nodepw_agent.node import forget as forgetting
    from nodepw_agent.node.node import Node

    def command() -> Report:
        node = Root(root)
        if name + saved + (store is not None) > 1:
            raise usage("--name, --saved and --store exclude each other.", "Give only one.")
        if name:
            accepted, findings = forgetting.forget_name(node, unit)
            return Report(f"From its next start, this node is {accepted}.", {}, findings)
        if store is not None:
            _confirm(f"Delete all that {store} holds?", yes)
            cleared, findings = forgetting.forget_store(node, unit, store), []
        elif saved:
            if not yes:  # A refusal comes before the question. The chart's pod relies on that.
                forgetting.require_spare_copies(Node.read(node, unit))
            _confirm("Delete every saved copy of this node's identity?", yes)
            cleared, findings = forgetting.forget_saved(node, unit)
        else:
            _confirm("Delete this node's identity? The cluster will refuse it under its name.", yes)
            cleared, findings = forgetting.forget_identity(node, unit)
        lines = [f"Cleared {place}" for place in cleared] or ["There was nothing to delete."]
        is_incomplete = any(each.severity == "error" for each in findings)
        status = NEEDS_PERSON if is_incomplete else FINE
        return Report("\n".join(lines), {"cleared": cleared}, findings, status)

    finish(command, as_json, aim=aim_at(root, unit))


def _confirm(question: str, yes: bool) -> None:
    if yes:
        return
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer.endswith("\n") or not sys.stdin.isatty():
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise Problem("not-confirmed", "Nothing was deleted.", "Answer y, or add --yes.")
