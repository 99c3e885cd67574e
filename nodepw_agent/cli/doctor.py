"""`doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, examples, finish
from nodepw_agent.cli.output import Report, finding_text
from nodepw_agent.findings import exit_status
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import one_line

if TYPE_CHECKING:
    from nodepw_agent.diagnose.doctor import Diagnosis

EXAMPLES = examples(
    "sudo nodepw-agent doctor",
    "nodepw-agent doctor agent.log server.log.gz",
    "kubectl describe nodes | nodepw-agent doctor -",
    "nodepw-agent doctor server.log --json | nodepw-agent cluster repair --inventory -",
)


def doctor(
    logs: Annotated[
        list[str] | None,
        typer.Option("--log", metavar="FILE", help="The same as naming FILE. Repeatable."),
    ] = None,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="Logs to read instead of the journal: text or gzip, - for stdin.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Explain why a node is not joining. Changes nothing, and asks no server.

    Reads the node's files and its unit's journal since boot. Given logs, it needs no node.
    Exits 1 if it finds an error or a warning.
    """

    def command() -> Report:
        from nodepw_agent.diagnose.doctor import diagnose

        result = diagnose(Root(root), unit, [*(logs or ()), *(files or ())])
        status = exit_status(result.findings)
        if as_json:
            return Report("", _fields(result), result.findings, status)
        shown = (finding_text(*each) for each in result.explained)
        return Report("\n\n".join([_heading(result), *shown]), status=status)

    nothing: dict[str, object] = {"lines_read": {}, "causes": [], "stale_secrets": []}
    finish(command, as_json, {"node_name": None, "next_start": None, **nothing})


def _heading(result: "Diagnosis") -> str:
    lines = []
    if node := result.node:
        lines.append(f"Node {node.name or '(name unknown)'}.")
        if node.next_start:
            lines.append(node.next_start.summary)
        if node.acceptance:
            lines.append(f"The server accepted its password at {node.acceptance.time_text}.")
    lines += [f"Read {log} (lines: {count})." for log, count in result.lines_read.items()]
    if not result.lines_read:
        lines.append("The journal was not read. To read a log: nodepw-agent doctor FILE")
    if not result.findings:
        lines.append("Found no known cause of a failure to join.")
    return "\n".join(map(one_line, lines))


def _fields(result: "Diagnosis") -> dict[str, object]:
    from nodepw_agent.diagnose.verdicts import stale_secrets

    start = result.node.next_start if result.node else None
    return {
        "node_name": (result.node.name or None) if result.node else None,
        "next_start": start
        and {"action": start.action, "node_name": start.node_name, "can_start": start.can_start},
        "lines_read": result.lines_read,
        "causes": [
            {
                "code": each.finding.code,
                "severity": each.finding.severity,
                "node": each.node,
                "address": (each.lead.clue.address or None) if each.lead else None,
                "count": each.times,
                "evidence": each.evidence,
            }
            for each in result.verdicts
        ],
        "stale_secrets": stale_secrets(result.verdicts),
    }
