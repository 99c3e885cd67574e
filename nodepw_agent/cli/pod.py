"""The container image's entry point. The chart and `cluster repair --from-node` call it."""

import argparse
import json
import signal
import sys
from typing import TYPE_CHECKING

from nodepw_agent import __version__
from nodepw_agent.cli.output import Report, conclude
from nodepw_agent.findings import usage
from nodepw_agent.host.root import Root

if TYPE_CHECKING:  # The idle container stays for good, so it loads as little as it can.
    from nodepw_agent.pod.rollout import Wanted

IMAGE_TREE = "/nodepw-agent"
IMAGE_BUNDLE = "/nodepw-agent.run"
_HOST_MOUNT = "/host"
_TERMINATION_MESSAGE = "/dev/termination-log"


def main() -> int:
    options = _parser().parse_args()
    # As an exception, so that a pod that is deleted halfway ends its trials.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    return conclude(lambda: options.command(options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nodepw-agent's image", description=__doc__)
    parser.add_argument("--version", action="version", version=f"nodepw-agent {__version__}")
    commands = parser.add_subparsers(required=True)
    made = {}
    for command in (_install, _remove, _hash, _idle):
        name = command.__name__.lstrip("_")
        made[name] = commands.add_parser(name, help=command.__doc__)
        made[name].set_defaults(command=command)
    for each in (made["install"], made["remove"]):
        each.add_argument("--unit", help="the unit to hook; default: those of RKE2 and K3s")
        each.add_argument("--directory", help="the host's directory for the program")
        each.add_argument("--config", default="{}", help="the configuration, as JSON")
    made["install"].add_argument("--report", action=argparse.BooleanOptionalAction, default=True)
    made["remove"].add_argument("--purge", action="store_true", help="delete the saved copies too")
    return parser


def _install(options: argparse.Namespace) -> Report:
    """put the program on the host, and hook the agent"""
    from nodepw_agent.pod import host, rollout

    wanted = _wanted(options)
    with host.visit_host():
        log = rollout.install(Root(), wanted, options.report)
    return Report("\n".join(log.lines), findings=log.findings)


def _remove(options: argparse.Namespace) -> Report:
    """take the hook and the program off the host"""
    from nodepw_agent.pod import host, removal

    wanted = _wanted(options)
    with host.visit_host():
        log = removal.remove(Root(), wanted, options.purge)
    return Report("\n".join(log.lines), findings=log.findings)


def _wanted(options: argparse.Namespace) -> "Wanted":
    from nodepw_agent.pod.rollout import Wanted

    try:
        config = json.loads(options.config)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise usage("--config is not a JSON object.", 'Write it like {"name": "always"}.')
    if options.directory and not options.directory.startswith("/"):
        raise usage("--directory must be an absolute path.", "Start it with /.")
    with open(IMAGE_BUNDLE, "rb") as stream:
        return Wanted(stream.read(), config, options.unit, options.directory)


def _hash(_options: argparse.Namespace) -> Report:
    """write the hash of the node's password as the container's termination message"""
    from nodepw_agent.agent.unit import read_unit, unit_name
    from nodepw_agent.pod import host
    from nodepw_agent.pod.place import Places

    # Not to the log, which log collectors keep long after the pod is gone.
    with open(_TERMINATION_MESSAGE, "w", encoding="utf-8") as message:
        with host.visit_host():
            root = Root()
            places = Places(root, read_unit(root, unit_name(root, None), None).hook_program)
            program, findings = places.installed(), places.passed_over()
            answer = program.order("hash") if program else None
        if answer is None:
            # The host has no copy of the program, so the image's reads the host's files from here.
            start = ("-I", "-S", "-B", f"{IMAGE_TREE}/start.py", "nodepw-agent")
            python = host.Program(Root(IMAGE_TREE), "/bin/python")
            answer = python.order(*start, "hash", "--root", _HOST_MOUNT)
        message.write(answer.fields["hash"])
    return Report("The hash is in the termination message.", findings=findings)


def _idle(_options: argparse.Namespace) -> Report:
    """sleep until the pod is deleted"""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        signal.pause()
