"""`doctor`."""

from typing import Annotated

import typer

from nodepw_agent.cli.options import JsonOption, RootOption, UnitOption, examples, finish
from nodepw_agent.cli.output import Report
from nodepw_agent.findings import exit_status
from nodepw_agent.host.root import Root

EXAMPLES = examples(
    "sudo nodepw-agent doctor",
    "nodepw-agent doctor --log agent.log --log server.log.gz",
    "kubectl describe nodes | nodepw-agent doctor --log -",
)


def doctor(
    logs: Annotated[
        list[str] | None,
        typer.Option(
            "--log",
            metavar="FILE",
            help="Read this log instead of the journal: text or gzip, - for stdin. Repeatable.",
        ),
    ] = None,
    root: RootOption = None,
    unit: UnitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explain why a node is not joining. Changes nothing, and asks no server.

    Reads the node's files and its unit's journal since boot. With --log it needs no node.
    """

    def command() -> Report:
        from nodepw_agent.diagnose.doctor import diagnose

        result = diagnose(Root(root), unit, logs or ())
        name = result.node.name if result.node else ""
        lines = [f"Node {name or '(name unknown)'}."] if result.node else []
        lines += [f"Read {log} (lines: {count})." for log, count in result.lines_read.items()]
        if not result.lines_read:
            lines.append(
                "The journal was not read, as it never is under --root. Name a log with --log FILE."
            )
        if not result.findings:
            lines.append("Found no known cause of a failure to join.")
        fields = {
            "node_name": name or None,
            "lines_read": result.lines_read,
            "causes": [
                {"code": finding.code, "node": node, "count": count, "evidence": evidence}
                for finding, node, count, evidence in result.verdicts
            ],
        }
        status = exit_status(result.findings)
        return Report("\n".join(lines), fields, result.findings, status, findings_on_stdout=True)

    finish(command, as_json, {"node_name": None, "lines_read": {}, "causes": []})
