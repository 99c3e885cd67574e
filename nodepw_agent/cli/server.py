"""The commands that are about what the server makes of this node."""

import sys
from typing import Annotated

import typer

from nodepw_agent.agent.unit import aim_at
from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, finish
from nodepw_agent.cli.output import Report, print_findings
from nodepw_agent.findings import FINE, NEEDS_PERSON, error, info, on_cluster, on_node, usage
from nodepw_agent.host.root import Root

_VERDICTS = {
    "accepted": "The server accepts this node.",
    "rejected": "The server rejects this node.",
    "unknown": "It is not known whether the server accepts this node.",
}


def check(
    heal: Annotated[
        bool, typer.Option("--heal", help="If refused, try the node's other passwords.")
    ] = False,
    unattended: Annotated[
        bool,
        typer.Option("--unattended", help="For the healing unit: wait for the hook, heal, retry."),
    ] = False,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Ask the supervisor whether it accepts this node.

    Exits 0 if accepted, 1 if rejected, 75 if unknown. `status` shows a refusal from then on. If the
    cluster has no Secret for the node's name, asking registers the live password, just as starting
    the agent would.
    """

    aim = aim_at(root, unit)

    def command() -> Report:
        from nodepw_agent.server import unattended as loop

        node = Root(root)
        if not unattended:
            from nodepw_agent.server.check import check as ask

            verdict = ask(node, unit, heal)
        elif last := loop.run_unit(node, unit, lambda new: print_findings(new, sys.stderr, aim)):
            verdict = last
        else:
            return Report(
                "There is no need to ask the server.", {"verdict": "unknown", "healed_with": None}
            )
        fields = {"verdict": verdict.word, "healed_with": verdict.healed_with}
        # Only a refusal fails the healing unit.
        status = FINE if unattended and verdict.word == "unknown" else verdict.status
        return Report(_VERDICTS[verdict.word], fields, verdict.findings, status)

    finish(command, as_json, {"verdict": "unknown", "healed_with": None}, aim)


def hash_(
    verify: Annotated[
        str | None,
        typer.Option(
            metavar="HASH",
            help="Say which known password HASH is for. The Secret's base64 will do too.",
        ),
    ] = None,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the password's hash, as the node's Secret holds it."""
    from nodepw_agent.cluster.hashes import make_hash, parse_given_hash
    from nodepw_agent.node.messages import require_record
    from nodepw_agent.node.node import Node
    from nodepw_agent.node.rotate import which_password
    from nodepw_agent.server.check import when_no_password_fits

    def command() -> Report:
        place, wanted = Root(root), None if verify is None else parse_given_hash(verify)
        node = Node.read(place, unit)
        if wanted is None:
            made = make_hash(require_record(node).password)
            return Report(made, {"hash": made})
        label, findings = which_password(node, wanted.matches)
        if label:
            return Report(f"It is the hash of the {label} password.", {"matches": label})
        message = "The hash is for none of the passwords that this node knows."
        findings.append(error("password-mismatch", message, when_no_password_fits(node, node.name)))
        return Report("", {"matches": None}, findings, NEEDS_PERSON)

    finish(command, as_json, aim=aim_at(root, unit))


def rotate(
    force: Annotated[
        bool,
        typer.Option("--force", help="Derive from a fleet key even though the node was renamed."),
    ] = False,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stage a standby password, and print its hash.

    The live password stays in use until the server refuses it and accepts the standby.
    """
    from nodepw_agent.agent.names import is_valid
    from nodepw_agent.cluster.hashes import make_hash
    from nodepw_agent.node.rotate import stage_standby

    def command() -> Report:
        standby, name, findings = stage_standby(Root(root), unit, force)
        made, name = make_hash(standby), name if name and is_valid(name) else "NODE"
        staged = info(
            "standby-staged",
            "A standby password is staged. It goes live once the node's Secret has its hash.",
            (
                ("On a server: ", on_cluster("repair", name, "--yes", "--hash", made)),
                ("\nThen here: ", on_node("check", "--heal")),
            ),
        )
        return Report(made, {"hash": made}, [*findings, staged])

    finish(command, as_json, aim=aim_at(root, unit))


_WORDS = {True: "yes", False: "NO", None: "not known"}


def report(
    check: Annotated[
        bool, typer.Option("--check", help="Ask the supervisor now, even if that is not due.")
    ] = False,
    withdraw: Annotated[
        bool, typer.Option("--withdraw", help="Take the report off the Node.")
    ] = False,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write this node's status to its Node object.

    `cluster status` and the alerts read it there. It logs in as the kubelet, and writes only when
    something has changed or an hour has passed.
    `install --report` sets up a timer that runs it. Exits 0 if the Node has the report, whatever
    that says, and 75 if the API server cannot be reached.
    """

    def command() -> Report:
        from nodepw_agent.server.report import send_report, withdraw_report

        if check and withdraw:
            raise usage("--check and --withdraw do not go together.", "Give one of them.")
        if withdraw:
            removed = withdraw_report(Root(root), unit)
            text = "The report is off the Node." if removed else "The Node has no report."
            return Report(text, {"written": removed})
        name, sent, written, findings = send_report(Root(root), unit, check)
        rows = {
            "Node": f"{name} ({'report written' if written else 'nothing new to write'})",
            "Hooked": _WORDS[sent.hooked],
            "Accepted": _WORDS[sent.accepted],
            "Survives": f"reboot: {_WORDS[sent.survives_reboot]}, "
            f"re-image: {_WORDS[sent.survives_reimage].lower()}",
        }
        fields = {
            "node_name": name,
            "written": written,
            "hooked": sent.hooked,
            "accepted": sent.accepted,
            "survives": {"reboot": sent.survives_reboot, "reimage": sent.survives_reimage},
        }
        text = "\n".join(f"{label:<10}{value}" for label, value in rows.items())
        return Report(text, fields, findings)

    finish(command, as_json, {"written": False}, aim_at(root, unit))
