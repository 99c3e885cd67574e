"""The commands, each with its examples."""

from collections.abc import Callable

import typer

from nodepw_agent.cli import cluster, doctor, identity, node, render, report, seed, server
from nodepw_agent.cli.options import SeedsLast, examples

_COMMANDS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "install": (
        node.install,
        ["", "--keep-in-firmware", "--report", "--root /mnt/image"],
    ),
    "status": (node.status, ["", "--json", "--prometheus > nodepw.prom"]),
    "ensure": (node.ensure, ["", "--unit k3s-agent.service --json"]),
    "uninstall": (node.uninstall, [""]),
    "check": (server.check, ["", "--heal"]),
    "report": (report.report, ["", "--check", "--withdraw"]),
    "hash": (server.hash_, ["", "--verify '$1:...'"]),
    "rotate": (server.rotate, [""]),
    "export": (identity.export, ["worker-1.json"]),
    "import": (identity.import_, ["worker-1.json", "--force worker-1.json"]),
    "forget": (identity.forget, ["", "--name", "--saved", "--store /var/lib/nodepw-agent --yes"]),
}


def register(app: typer.Typer) -> None:
    for name, (command, uses) in _COMMANDS.items():
        lines = (f"sudo nodepw-agent {name} {use}".rstrip() for use in uses)
        app.command(name, epilog=examples(*lines))(command)
    app.command(epilog=render.EXAMPLES, cls=SeedsLast)(render.render)
    app.command(epilog=doctor.EXAMPLES)(doctor.doctor)
    app.add_typer(seed.app, name="seed")
    app.add_typer(cluster.app, name="cluster")
