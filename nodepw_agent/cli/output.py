"""How every command ends: one JSON object or text on stdout, findings on stderr."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TextIO

from nodepw_agent.findings import FINE, NEEDS_PERSON, NO_AIM, Aim, Finding, Problem
from nodepw_agent.host.files import reason
from nodepw_agent.host.text import one_line, printable


class Report(NamedTuple):
    text: str = ""
    fields: Mapping[str, object] = {}
    findings: Sequence[Finding] = ()
    status: int = FINE
    # For commands whose findings are their answer, and so belong on stdout.
    findings_on_stdout: bool = False
    # For the hook: its work is done, and its status stands, even if it cannot say so.
    outlasts_output: bool = False


def conclude(
    command: Callable[[], Report],
    as_json: bool = False,
    on_failure: Mapping[str, object] = {},
    aim: Aim = NO_AIM,
) -> int:
    """Run a command, print its report or its failure, and return the exit status."""
    try:
        report = command()
    except Exception as failure:
        problem = as_problem(failure)
        report = Report(fields=on_failure, findings=[problem.finding], status=problem.status)
    try:
        _print(report, as_json, aim)
    except OSError as failure:
        status = lost_output(failure)
        return report.status if report.outlasts_output else report.status or status
    return report.status


def lost_output(failure: OSError) -> int:
    """For a stdout or stderr that is closed or full. Returns the exit status."""
    is_unwanted = isinstance(failure, BrokenPipeError)  # The reader has all that it wants.
    if not is_unwanted:
        log(f"error: Cannot write the output: {reason(failure)}. [io-error]")
    # Python would try again as it exits, and complain.
    _discard(sys.stdout)
    _discard(sys.stderr)
    return 128 + signal.SIGPIPE if is_unwanted else NEEDS_PERSON


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _print(report: Report, as_json: bool, aim: Aim) -> None:
    findings = list(dict.fromkeys(report.findings))
    if as_json:
        listed = [finding_fields(each, aim) for each in findings]
        print(json.dumps({**report.fields, "findings": listed}))
    else:
        if not report.findings_on_stdout:
            print_findings(findings, sys.stderr, aim)
        if report.text:
            print(printable(report.text))
        if report.findings_on_stdout and findings:
            print(end="\n" if report.text else "")
            print_findings(findings, sys.stdout, aim)
    sys.stdout.flush()


def finding_fields(finding: Finding, aim: Aim) -> dict[str, str]:
    code, severity, message, fix, _subject = finding
    return {"code": code, "severity": severity, "message": message, "fix": aim.spell(fix)}


def print_findings(findings: Iterable[Finding], stream: TextIO, aim: Aim = NO_AIM) -> None:
    for finding in findings:
        print(finding_text(finding, aim=aim), file=stream)


def finding_text(finding: Finding, evidence: Iterable[str] = (), aim: Aim = NO_AIM) -> str:
    """A message or evidence may quote anyone, so each is one line. Only a fix has several."""
    lines = [f"{finding.severity}: {finding.message} [{finding.code}]"]
    lines += [f"evidence: {each}" for each in evidence]
    lines += f"fix: {aim.spell(finding.fix)}".split("\n") if finding.fix else []
    return "\n  ".join(map(one_line, lines))


def log(message: str) -> None:
    try:
        print(printable(message), file=sys.stderr, flush=True)
    except OSError:  # A full log is no reason to stop working.
        _discard(sys.stderr)


def as_problem(failure: Exception) -> Problem:
    if isinstance(failure, Problem):
        return failure
    if isinstance(failure, OSError):
        denied = isinstance(failure, PermissionError)
        return Problem(
            "io-error",
            f"{failure.filename or 'A system call failed'}: {reason(failure)}.",
            "Run it as root." if denied else "Check that file and its disk, then try again.",
        )
    # The exception's own text could hold a secret, so only its type and place are shown.
    trace = failure.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    place = f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else "no known place"
    return Problem(
        "internal-error",
        f"nodepw-agent has a bug: {type(failure).__name__} at {place}.",
        "Please report this line, with the command that you ran.",
    )
