import base64
import shutil

import pytest

from tests.support.node import (
    AGENT_CONFIG,
    CONFIG,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    STORES,
    run,
)
from tests.support.parts import need_programs, need_root
from tests.support.supervisor import PRIVATE_BODY, TOKEN_SECRET
from tests.test_docs import command_paths

MARKED = "marked-password-"
SECRETS = [MARKED, SEED_TEXT[:40], SEED_PASSWORD, TOKEN_SECRET, PRIVATE_BODY]
SECRETS.append(base64.b64encode(f"node:{TOKEN_SECRET}".encode()).decode())


@pytest.mark.slow
def test_no_command_lets_a_secret_out(node, supervisor, tpm, tmp_path):
    need_root()
    need_programs("strace", "clevis")
    trace, ran = tmp_path / "trace", set()
    watched = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-s",
        "9999",
        "-v",
        "-o",
        trace,
        "-e",
        "trace=execve",
    )
    cluster = {"KUBECONFIG": str(tmp_path / "none"), "PATH": "/nonexistent"}

    def quiet(*arguments, on_node=True, stdout_is_the_secret=False, env=None):
        through = (shutil.which(watched[0]), *watched[1:])
        result = (node.run if on_node else run)(*arguments, through=through, env=env)
        seen = result.stderr + trace.read_text() + ("" if stdout_is_the_secret else result.stdout)
        assert not [secret for secret in SECRETS if secret in seen], arguments
        ran.update({arguments[:1], arguments[:2]})

    def every_node_command():
        for command in (
            "ensure",
            "status",
            "install",
            "check",
            "hash",
            "rotate",
            "doctor",
            "report",
        ):
            quiet(command, "--json")
        quiet("status", "--prometheus")
        quiet("check", "--heal")
        quiet("export", tmp_path / "export")
        quiet("import", tmp_path / "export")

    key = node.write(SEED, SEED_TEXT)
    node.configure(timeout=1, stores=[{"type": "dir", "path": STORES[0]}, {"type": "tpm-nv"}])
    supervisor.secrets["node-1"] = f"{MARKED}1"
    for number in (1, 2):
        node.write(PASSWORD, f"{MARKED}{number}")
        quiet("ensure")
    every_node_command()
    assert node.password == f"{MARKED}1"
    quiet("seed", "new", on_node=False)
    quiet("seed", "derive", "--fleet-key", key, "a", on_node=False)
    quiet("render", "butane", "--seed-file", key, on_node=False, stdout_is_the_secret=True)
    quiet("seed", "seal", key, "--pin", "tpm2", "-o", tmp_path / "sealed")
    quiet("cluster", "audit", "--fleet-key", key, on_node=False, env=cluster)
    quiet("cluster", "status", on_node=False, env=cluster)
    quiet("cluster", "repair", "a", "--fleet-key", key, on_node=False, env=cluster)

    # Failures: a server that echoes, files that are damaged, and files named by mistake.
    supervisor.script = [(500, f"bad {SECRETS[-1]} {TOKEN_SECRET} {MARKED}1")]
    quiet("check")
    for wrong in (key, node.path(PASSWORD), node.path(AGENT_CONFIG)):
        quiet("import", wrong)
        quiet("render", "butane", "--config", wrong, on_node=False)
        quiet("render", "ignition", "--base", wrong, on_node=False)
        quiet("doctor", "--log", wrong)
    quiet(
        "render",
        "butane",
        "--fleet-key",
        key,
        "--inventory",
        key,
        "--out",
        tmp_path / "out",
        on_node=False,
    )
    node.write(RECORDS[0], node.read(RECORDS[0])[:-9])
    node.write(AGENT_CONFIG, f"token: [{TOKEN_SECRET}")
    node.write(SEED, SEED_TEXT[:-1])
    node.write(PASSWORD, f"{MARKED}3\0")
    every_node_command()
    node.write(CONFIG, f"seed: {SEED_TEXT}")
    every_node_command()

    for path in [*node.root.rglob("*"), *tmp_path.glob("export"), *tmp_path.glob("out/*")]:
        if path.is_file() and path.stat().st_mode & 0o077:
            assert not [secret for secret in SECRETS if secret.encode() in path.read_bytes()], path
    node.remove(CONFIG)
    quiet("forget", "--yes")
    quiet("uninstall")
    assert ran >= set(command_paths())
