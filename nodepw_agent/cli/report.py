"""`report`."""

from typing import Annotated

import typer

from nodepw_agent.agent.unit import aim_at
from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, finish
from nodepw_agent.cli.output import Report
from nodepw_agent.findings import usage
from nodepw_agent.host.root import Root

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
