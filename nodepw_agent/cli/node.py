"""The commands that look after a node's hook and identity."""

import sys
from functools import partial
from typing import Annotated

import typer

from nodepw_agent.agent.unit import aim_at, unit_name
from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, finish
from nodepw_agent.cli.output import Report, as_problem
from nodepw_agent.findings import FINE, NEEDS_PERSON, Problem, exit_status, on_node, usage
from nodepw_agent.host.root import Root

_INSTALL_FIELDS = ("node_name", "installed", "survives", "next_start")


def ensure(root: RootOption = None, unit: UnitOption = None, as_json: JsonOption = False) -> None:
    """The hook: keep, restore or make the node's password.

    It never changes a usable password. If the real one may be on a disk that is not there yet, it
    does not make a new one: it waits, and exits 75.
    """
    from nodepw_agent.cli import hook

    raise typer.Exit(hook.run(root, unit, as_json))


def status(
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print metrics for node_exporter's textfiles.")
    ] = False,
) -> None:
    """Say whether this node would survive a reboot.

    It also says so for a re-image, and what the next start does. It changes nothing.
    """
    from nodepw_agent.cli import views
    from nodepw_agent.node.status import assess

    def command() -> Report:
        if prometheus and as_json:
            raise usage("--json and --prometheus exclude each other.", "Drop one.")
        try:
            found = assess(Root(root), unit)
        except Exception as failure:
            if not prometheus:
                raise
            problem = as_problem(failure)
            metrics = views.metrics(None, [problem.finding])
            return Report(metrics, findings=[problem.finding], status=problem.status)
        code = exit_status(found.findings)
        if prometheus:
            return Report(views.metrics(found, found.findings), status=code)
        text, fields = views.text(found), views.fields(found)
        return Report(text, fields, found.findings, code, findings_on_stdout=True)

    unknown: dict[str, object] = {"node_name": None, "distro": None, "stores": [], "seed": None}
    unknown["next_start"] = {"action": "failed", "node_name": None, "can_start": False}
    finish(
        command,
        as_json,
        {**unknown, "survives": {"reboot": False, "reimage": False}},
        aim_at(root, unit),
    )


def install(
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
    program: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Where the node has this program. Default: as it was run."
        ),
    ] = None,
    save_only: Annotated[
        bool, typer.Option("--save-only", help="Save an existing identity, and write no unit.")
    ] = False,
    keep_in_firmware: Annotated[
        bool,
        typer.Option(
            "--keep-in-firmware",
            help="Also keep the identity in the TPM or a UEFI variable, to survive a re-image.",
        ),
    ] = False,
    report: Annotated[
        bool | None,
        typer.Option(
            "--report/--no-report",
            help="Report this node's status to its Node object, for `cluster status`. "
            "Default: leave that as it is.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Add the hook, and save the node's password.

    The hook runs before each start of the agent, and puts a lost password back. This command
    restarts nothing and creates no password, so it is safe on a running node, before the agent is
    installed, and in an image build. Run it again after an upgrade, to renew the units.
    """
    from nodepw_agent.agent.settings import read_agent
    from nodepw_agent.cli import views
    from nodepw_agent.node import install as wiring
    from nodepw_agent.node.observe import load_setup
    from nodepw_agent.node.save import save_current
    from nodepw_agent.node.status import assess
    from nodepw_agent.node.units import checked_program

    def command() -> Report:
        if save_only and report is not None:
            raise usage("--save-only writes no unit, so it cannot change reporting.", "Drop one.")
        given, node = checked_program(program), Root(root)
        load_setup(node).require_valid()
        units, change = wiring.units_to_hook(node, unit), wiring.Change([], [])
        turned_on = keep_in_firmware and wiring.keep_in_firmware(node)
        agent = read_agent(node, unit_name(node, unit))
        wires = agent.launcher.takes_drop_in and not save_only
        if wires:
            change = wiring.wire(
                node,
                units,
                wiring.locate(node, given),
                report,
                unit,
                partial(_withdraw, node, unit),
            )
        saved, findings = save_current(node, unit)
        found = assess(node, unit)
        lines, code = [], FINE
        if wires:
            lines.append(f"Hooked {', '.join(units)}. Nothing was restarted.")
        elif not save_only:
            lines.append(
                f"No unit was written: a drop-in would not work here ({agent.launcher.name})."
            )
            # An image with no agent yet is built on, whatever it will start the agent with.
            code = NEEDS_PERSON if agent.unit.found and not found.installed else FINE
        lines += views.outlook(found)
        fields = {key: views.fields(found)[key] for key in _INSTALL_FIELDS}
        fields["changed"] = turned_on or bool(change.files) or saved
        said = {"no-password", *(["wiring-not-durable"] if wires else [])}
        relevant = [each for each in found.findings if each.code not in said]
        return Report("\n".join(lines), fields, [*change.findings, *findings, *relevant], code)

    finish(command, as_json, aim=aim_at(root, unit))


def uninstall(
    root: RootOption = None, unit: UnitOption = None, as_json: JsonOption = False
) -> None:
    """Remove the hook, from one unit or from all. The saved password stays."""
    from nodepw_agent.node.install import remove_wiring
    from nodepw_agent.node.status import name_let_go

    def command() -> Report:
        node = Root(root)
        removed, findings = remove_wiring(node, unit, partial(_withdraw, node, unit))
        findings += name_let_go(node, unit) if removed else []
        lines = [f"Removed {path}" for path in removed] or ["There was nothing to remove."]
        last = ("To delete the saved copies too: ", on_node("forget", "--saved"))
        lines.append(aim_at(root, unit).spell(last))
        return Report("\n".join(lines), {"removed": removed}, findings)

    finish(command, as_json, aim=aim_at(root, unit))


def _withdraw(root: Root, unit: str | None) -> None:
    from nodepw_agent.server.report import withdraw_report  # It loads the HTTP library.

    withdraw_report(root, unit)


# Moving or deleting an identity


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
