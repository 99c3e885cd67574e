"""Every command works from the bundle as it does from the checkout."""

import gzip
import json

import pytest
from typer.main import get_command

from nodepw_agent.cli.app import app
from tests.support.dist import bundle
from tests.support.node import PASSWORD, run, vectors

pytestmark = pytest.mark.slow

FLEET_KEY = "ab" * 32


def test_the_laptop_commands_print_what_the_checkout_prints(place, tmp_path):
    key, log = tmp_path / "key", tmp_path / "log.gz"
    key.write_text(FLEET_KEY)
    log.write_bytes(gzip.compress(json.dumps(vectors("log-lines"), indent=1).encode()))
    no_kubectl = {"PATH": "/nowhere"}
    for command in (
        # The very first start, so the unpacking must leave stdin alone.
        ("seed", "derive", "--fleet-key", "-", "worker-1"),
        *(
            ("render", form, "--node", "worker-1", "--fleet-key", key)
            for form in ("butane", "ignition", "cloud-init")
        ),
        ("render", "capi"),
        ("doctor", "--json", "--log", log),
        ("cluster", "audit", "--json"),
    ):
        done = place.run(bundle(), *command, stdin=FLEET_KEY, env=no_kubectl)
        expected = run(*command, stdin=FLEET_KEY, env=no_kubectl)
        assert expected.stdout
        assert (done.returncode, done.stdout) == (expected.status, expected.stdout), done.stderr


def command_lines(command, words=()):
    yield words
    for name, below in getattr(command, "commands", {}).items():
        yield from command_lines(below, (*words, name))


def test_each_command_has_its_help_and_its_usage_errors(place):
    # typer would load rich for these, which the bundle leaves out.
    commands = list(command_lines(get_command(app)))
    assert ("cluster", "repair") in commands
    for words in commands:
        usage = " ".join(("Usage: nodepw-agent", *words))
        assert place.output(bundle(), *words, "--help").startswith(usage)
    for words in ((), ("cluster",), ("statsu",), ("seed", "derive"), ("status", "--no-such-flag")):
        done = place.run(bundle(), *words)
        assert (done.returncode, done.stderr[:19]) == (2, "Usage: nodepw-agent"), done.stderr
    completing = {"_NODEPW_AGENT_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": "x ens"}
    assert '"ensure":' in place.output(bundle(), env=completing)


def test_the_node_commands_take_a_node_through_its_life(place, node, supervisor, tmp_path):
    def command(*words):
        return place.output(bundle(), *words, "--root", node.root)

    def report(*words):
        return json.loads(command(*words, "--json"))

    command("install")
    assert report("ensure")["action"] == "generated"
    password = node.password
    assert report("check")["verdict"] == "accepted"
    assert report("status")["node_name"] == "node-1"
    command("hash", "--verify", command("hash").strip())
    assert command("rotate").startswith("$")
    command("export", tmp_path / "export")
    command("forget", "--yes")
    assert node.password is None
    command("import", tmp_path / "export")
    node.remove(PASSWORD)
    assert (report("ensure")["action"], node.password) == ("restored", password)
    command("uninstall")
    assert not list(node.path("/etc/systemd").rglob("*nodepw*"))
