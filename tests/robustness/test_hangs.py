"""`timeout` ends a run that hangs, which then fails on its exit status."""

import fcntl

import pytest

from tests.support.node import NAME_FILE, PASSWORD, STORES
from tests.support.parts import need_programs

WITHIN_5_S = ("timeout", "-s", "KILL", "5")


@pytest.mark.parametrize("point", [STORES[0], "/var/lib/rancher", "/var/lib"])
def test_a_mount_that_never_answers_does_not_hold_up_a_healthy_node(joined, namespace, point):
    namespace.silent_fuse(joined.path(point))
    result = namespace.adopt(joined).ensure(through=WITHIN_5_S)
    assert "does not answer" in result.finding("store-unavailable")["message"]
    assert result.json["node_name"] == "node-1"


def test_without_a_password_it_restores_from_the_other_store_or_gives_up_in_time(joined, namespace):
    namespace.silent_fuse(joined.path(STORES[0]))
    namespace.adopt(joined).configure(timeout=1)
    joined.remove(PASSWORD)
    assert joined.ensure(through=WITHIN_5_S).json["action"] == "restored"
    joined.remove(PASSWORD, STORES[1])
    assert joined.ensure(status=75, through=WITHIN_5_S).codes == ["store-unavailable"]


def test_a_held_lock_costs_a_healthy_node_neither_its_start_nor_its_name(joined):
    joined.remove(NAME_FILE)
    joined.set_hostname("node-1.lan")
    joined.configure(timeout=1)
    with joined.path("/run/nodepw-agent.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert joined.ensure(through=WITHIN_5_S).codes == ["name-held", "lock-busy"]
        assert joined.read(NAME_FILE) == "RKE2_NODE_NAME=node-1"
        joined.remove(PASSWORD)
        assert joined.ensure(status=75, through=WITHIN_5_S).codes == ["lock-busy"]


@pytest.mark.slow
def test_a_disk_that_is_merely_slow_does_not_hold_up_a_healthy_node(node):
    need_programs("strace")
    node.write(PASSWORD, "joined")
    slow = (
        "strace",
        "-o",
        "/dev/null",
        "-e",
        "trace=fsync",
        "-e",
        "inject=fsync:delay_exit=500000",
    )
    assert node.ensure(through=slow).codes == ["timed-out"]
    assert node.password == "joined"


@pytest.mark.parametrize("point", ["/usr/local", "/etc/rancher/rke2"])
def test_nor_does_one_under_the_units_or_the_agents_configuration(joined, namespace, point):
    namespace.silent_fuse(joined.path(point))
    assert namespace.adopt(joined).ensure(through=WITHIN_5_S).json["action"] == "unchanged"
