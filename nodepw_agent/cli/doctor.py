"""`doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from nodepw_agent.agent.unit import aim_at
from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, examples, finish
from nodepw_agent.cli.output import Report, finding_text
from nodepw_agent.findings import exit_status
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import one_line
from nodepw_agent.wording import time_text

if TYPE_CHECKING:
    from nodepw_agent.doctor.conclude import Diagnosis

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
    aim = aim_at(root, unit)

    def command() -> Report:
        from nodepw_agent.doctor.conclude import diagnose

        result = diagnose(Root(root), unit, [*(logs or ()), *(files or ())])
        status = exit_status(each.finding for each in result.explained)
        if as_json:
            findings = [
                finding._replace(message="\nevidence: ".join([finding.message, *evidence]))
                for finding, evidence, _ in result.explained
            ]
            return Report("", _fields(result), findings, status)
        # The command for all the refused agents is what the reader came for, so it comes last.
        in_order = sorted(result.explained, key=lambda each: each.lets_many_in)
        shown = (finding_text(each.finding, each.evidence, aim) for each in in_order)
        return Report("\n\n".join([_heading(result), *shown]), status=status)

    nothing: dict[str, object] = {"lines_read": {}, "causes": [], "stale_secrets": []}
    finish(command, as_json, {"node_name": None, "next_start": None, **nothing}, aim)


def _heading(result: "Diagnosis") -> str:
    lines = []
    if node := result.node:
        lines.append(f"Node {node.name or '(name unknown)'}.")
        if node.next_start:
            lines.append(node.next_start.summary)
        if node.accepted_at:
            lines.append(f"The server accepted its password at {time_text(node.accepted_at)}.")
    lines += [f"Read {log} (lines: {count})." for log, count in result.lines_read.items()]
    if not result.lines_read:
        lines.append("The journal was not read. To read a log: nodepw-agent doctor FILE")
    if not result.explained:
        lines.append("Found no known cause of a failure to join.")
    return "\n".join(map(one_line, lines))


def _fields(result: "Diagnosis") -> dict[str, object]:
    from nodepw_agent.doctor.conclude import stale_secrets

    start = result.node.next_start if result.node else None
    return {
        "node_name": (result.node.name or None) if result.node else None,
        "next_start": start
        and {"action": start.action, "node_name": start.node_name, "can_start": start.can_start},
        "lines_read": result.lines_read,
        "causes": [
            {
                "code": each.clue.cause.code,
                "severity": each.severity,
                "node": each.clue.node or None,
                "address": each.clue.address or None,
                "count": each.times,
                "evidence": each.evidence,
            }
            for each in result.conclusions
        ],
        "stale_secrets": stale_secrets(result.conclusions),
    }
