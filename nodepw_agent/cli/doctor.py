"""`doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, examples, finish
from nodepw_agent.cli.output import Report
from nodepw_agent.findings import Finding, exit_status
from nodepw_agent.host.root import Root

if TYPE_CHECKING:
    from nodepw_agent.diagnose.doctor import Diagnosis

EXAMPLES = examples(
    "sudo nodepw-agent doctor",
    "nodepw-agent doctor agent.log server.log.gz",
    "kubectl describe nodes | nodepw-agent doctor -",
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
        return Report("\n\n".join([_heading(result), *map(_shown, result.findings)]), status=status)

    finish(
        command, as_json, {"node_name": None, "next_start": None, "lines_read": {}, "causes": []}
    )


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
    return "\n".join(lines)


def _shown(finding: Finding) -> str:
    """As other commands show it, but with the code ahead of the evidence, which is a quotation."""
    from nodepw_agent.diagnose.verdicts import EVIDENCE

    message, mark, evidence = finding.message.partition(EVIDENCE)
    text = f"{finding.severity}: {message} [{finding.code}]{mark}{evidence}"
    return (f"{text}\nfix: {finding.fix}" if finding.fix else text).replace("\n", "\n  ")


def _fields(result: "Diagnosis") -> dict[str, object]:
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
    }
