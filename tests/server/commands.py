"""Running `check` and `report`, whose libraries take far longer to import than they take to run."""

import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from nodepw_agent.cli import app
from tests.support.node import Run
from tests.support.supervisor import PRIVATE_BODY

_STATUSES = {"accepted": 0, "rejected": 1, "unknown": 75}


def run_json(node, *arguments):
    """In this process, unless the node needs a namespace or an environment of its own."""
    if node.through or node.env:
        return node.run(*arguments, "--json")
    out, err = StringIO(), StringIO()
    with redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        # A library's warning today is its error tomorrow.
        warnings.filterwarnings("error", module="nodepw_agent")
        status = app.run([*arguments, "--json", "--root", str(node.root)])
    assert "internal-error" not in out.getvalue(), out.getvalue()
    return Run(status, out.getvalue(), err.getvalue())


def check(node, verdict, *options):
    result = run_json(node, "check", *options)
    assert (result.json["verdict"], result.status) == (verdict, _STATUSES[verdict]), result
    assert PRIVATE_BODY not in result.stdout + result.stderr
    return result
