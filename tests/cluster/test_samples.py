"""The manual's samples of the cluster commands are what they print."""

from tests.cluster.samples import ON_KUBERNETES, join, report
from tests.support.manual import output_of, wording

pytestmark = ON_KUBERNETES


def test_the_two_commands_for_a_refused_node(cluster):
    join(cluster, "worker-1")
    for arguments in ("audit worker-1", "repair worker-1 --yes"):
        result = cluster.run(*arguments.split())
        printed = {wording(line) for line in (result.stdout + result.stderr).splitlines()}
        shown = output_of("docs/cluster.md", f"nodepw-agent cluster {arguments}")
        assert printed == {wording(line) for line in shown.splitlines()}


def test_status(cluster):
    cluster.add_node("worker-1", True, annotations=report())
    cluster.add_node("worker-2", True, annotations=report(accepted=False))
    lost = report(survives_reboot=False, survives_reimage=False)
    cluster.add_node("worker-3", True, annotations=lost)
    command = "nodepw-agent cluster status"
    assert wording(cluster.run("status").stdout).startswith(
        wording(output_of("README.md", command))
    )
    cluster.add_node("cp-1", True, annotations=report())
    assert wording(cluster.run("status").stdout) == wording(output_of("docs/cluster.md", command))
