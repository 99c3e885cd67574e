"""A kubeconfig whose login plugin has to ask the operator, with the real kubectl."""

import json
import os
import select
from pathlib import Path

import pytest

from tests.cluster.samples import ON_KUBERNETES, join
from tests.support.node import PROGRAM
from tests.support.parts import background

pytestmark = ON_KUBERNETES
VERSION = "client.authentication.k8s.io/v1"
PROMPTS = {
    "stdin": "echo Code? >&2; read -r code",
    # As plugins that ask for a password do. They keep the login for the next time.
    "tty": "[ -e cache ] || { echo Code? >/dev/tty; read -r code </dev/tty; echo $code >cache; }\n"
    "read -r code <cache",
}


def with_plugin(cluster, asks):
    status = {"token": cluster.tokens["admin"]}
    answer = json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": status})
    plugin = Path("login").absolute()
    plugin.write_text(f"#!/bin/sh -e\n{asks}\n[ $code = 1234 ]\necho '{answer}'\n")
    plugin.chmod(0o755)
    config = json.loads(Path(cluster.kubeconfig()).read_text())
    login = {"apiVersion": VERSION, "command": str(plugin), "interactiveMode": "IfAvailable"}
    config["users"][0]["user"] = {"exec": login}
    Path("kubeconfig").write_text(json.dumps(config))
    return "--kubeconfig=kubeconfig"


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_plugin_can_prompt_on_the_terminal_and_asks_once(cluster, prompt):
    join(cluster, "worker")
    repair = (
        PROGRAM,
        "cluster",
        "repair",
        "worker",
        "--yes",
        with_plugin(cluster, PROMPTS[prompt]),
    )
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    # A session's leader that opens a terminal gets it as its /dev/tty.
    shell = ("sh", "-c", f'exec "$@" <{os.ttyname(theirs)}', "sh")
    with background(*shell, *repair, env=cluster.environment(), **streams) as process:
        shown = b""
        for expected, typed in ((b"Code?", b"1234\n"), (b"Changed 1 of 1", b"")):
            while expected not in shown:
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 4096)
            os.write(ours, typed)
        assert (process.wait(60), shown.count(b"Code?")) == (0, 1)
    os.close(ours)
    os.close(theirs)


def test_a_plugin_that_fails_is_heard_and_the_api_server_is_not_blamed(cluster):
    done = cluster.run("status", with_plugin(cluster, "echo Your session expired. >&2; exit 1"))
    assert done.status == 1 and "Your session expired." in done.stderr
    assert "login plugin" in done.stderr and "API server" not in done.stderr
