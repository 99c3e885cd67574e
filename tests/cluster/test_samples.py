"""The manual's commands for refused nodes, run as they are written."""

import os
import subprocess
import textwrap

from tests.cluster.samples import ON_KUBERNETES, join
from tests.support.manual import sample
from tests.support.node import PROGRAM, clean_environment

pytestmark = ON_KUBERNETES
_REFUSAL = "rke2[7]: unable to verify password for node {}: hash does not match"


def test_the_runbook_for_an_etcd_restore_frees_only_the_refused_names(cluster):
    for name in ("replaced-1", "replaced-2", "switched-off"):
        join(cluster, name)
    join(cluster, "cp-2", labels={"node-role.kubernetes.io/control-plane": "true"})
    join(cluster, "unwell")
    cluster.set_ready("unwell", "False")
    names = ("replaced-1", "replaced-2", "cp-2", "unwell", "switched-off")
    log = "\n".join(map(_REFUSAL.format, names[:4]))
    steps = [sample("docs/cluster.md", text) for text in ("> refused.json", "refused.json --yes")]
    env = {**clean_environment(), **cluster.environment(), "LOG": log}
    env["PATH"] = f"{os.path.dirname(PROGRAM)}:{env['PATH']}"
    script = 'journalctl() { echo "$LOG"; }\n' + "".join(map(textwrap.dedent, steps))
    done = subprocess.run(["sh", "-c", script], env=env, capture_output=True, text=True)
    assert [name for name in names if cluster.hash_of(name)] == ["cp-2", "unwell", "switched-off"]
    assert done.returncode == 1 and "cp-2 is a server" in done.stdout + done.stderr
    assert "replace the Secret" in cluster.run("audit", "cp-2").stdout
    assert cluster.run("repair", "cp-2", "--yes", "--json").codes == ["node-ready"]
    assert not cluster.hash_of("cp-2"), "a person's word is enough"
