"""The guide that moves a joined fleet to seeds, run as it is written."""

import os
import re
import subprocess
from pathlib import Path

from nodepw_agent.cluster.secret_hash import parse_hash
from tests.cluster.samples import OLD, ON_KUBERNETES, derived, fleet_key_file
from tests.support.node import PASSWORD, PROGRAM, Node, clean_environment
from tests.support.parts import REPOSITORY

pytestmark = ON_KUBERNETES

# A host is a scratch root of its name. One that has none is down.
SSH = r"""
ssh() {
    host=$1; shift
    test -d "$host" || return 255
    sh -c "$(echo "$*" | sed -E "s|sudo ||; s| /etc/| $host/etc/|" |
        sed -E "s|nodepw-agent ([a-z]+)|nodepw-agent \1 --root $host|")"
}
"""


def test_a_node_that_is_down_keeps_its_secret(cluster):
    for name in ("up", "down"):
        cluster.add_node(name)
        cluster.add_password(name, OLD)
    node = Node("up", "up")
    node.write(PASSWORD, "the-joined-password")
    node.ok("install")
    fleet_key_file()
    Path("nodes.txt").write_text("down\nup\n")
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/guides.md").read_text(), re.S)
    [guide] = [block for block in blocks if "seeded.txt" in block]
    env = {**clean_environment(), **cluster.environment()}
    env["PATH"] = f"{os.path.dirname(PROGRAM)}:{env['PATH']}"

    done = subprocess.run(["sh", "-c", SSH + guide], env=env, capture_output=True, text=True)

    assert cluster.hash_of("down") == OLD
    assert parse_hash(cluster.hash_of("up")).matches(derived("up")), done.stderr
    assert node.record()["standby"] == derived("up")
    assert "derived password: down." in done.stdout
