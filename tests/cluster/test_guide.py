"""The guide that moves joined nodes to seeds, run as it is written."""

import os
import re
import subprocess
from pathlib import Path

from nodepw_agent.cluster.hashes import parse_hash
from tests.cluster.samples import OLD, ON_KUBERNETES, derived, fleet_key_file
from tests.support.node import PASSWORD, PROGRAM, SEED, Node, clean_environment, run
from tests.support.parts import REPOSITORY

pytestmark = ON_KUBERNETES


def test_a_node_that_took_no_seed_keeps_its_secret(cluster):
    for name in ("up", "down"):
        cluster.add_node(name)
        cluster.add_password(name, OLD)
    node = Node("up", "up")
    node.write(PASSWORD, "the-joined-password")
    node.ok("install")
    fleet_key_file()
    node.write(SEED, run("seed", "derive", "--fleet-key", "fleet.key", "up").stdout)
    node.ok("rotate")
    Path("seeded.txt").write_text("up\n")
    blocks = re.findall(
        r"```sh\n(.*?)```", (REPOSITORY / "docs/reference/seeds.md").read_text(), re.S
    )
    [guide] = [block for block in blocks if "seeded.txt" in block]
    env = {**clean_environment(), **cluster.environment()}
    env["PATH"] = f"{os.path.dirname(PROGRAM)}:{env['PATH']}"

    done = subprocess.run(["sh", "-c", guide], env=env, capture_output=True, text=True)

    assert cluster.hash_of("down") == OLD
    assert parse_hash(cluster.hash_of("up")).matches(derived("up")), done.stderr
    assert node.record()["standby"] == derived("up")
    assert "derived password: down." in done.stdout
