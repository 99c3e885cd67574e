import pytest

from tests.support import ignition
from tests.support.dist import bundle
from tests.support.guest import PROGRAM_IN_GUEST
from tests.support.node import PASSWORD, RECORDS, Node, run
from tests.support.parts import need_programs, sh
from tests.support.qemu import Machine

pytestmark = pytest.mark.slow


def provision(node, tmp_path, pinned):
    with ignition.serving(bundle().parent) as url:
        rendered = run(
            "render", "ignition", "--bundle", pinned, "--bundle-url", f"{url}/{bundle().name}"
        )
        (tmp_path / "config.ign").write_text(rendered.stdout)
        ignition.validate(tmp_path / "config.ign")
        return ignition.apply(tmp_path / "config.ign", node)


def test_ignition_never_installs_a_bundle_with_the_wrong_hash(node, tmp_path):
    done = provision(node, tmp_path, node.write("/other", "another bundle"))
    assert done.returncode != 0 and "hash verification failed" in done.stdout
    assert not node.path(PROGRAM_IN_GUEST).exists()


@pytest.mark.parametrize(("fstype", "hook"), [("ext4", True), ("xfs", True), ("ext4", False)])
def test_the_password_is_on_disk_when_the_power_is_cut_as_the_agent_starts(
    tmp_path, namespace, fstype, hook
):
    need_programs(f"mkfs.{fstype}")
    machine, disk = Machine(tmp_path, namespace), tmp_path / "disk"
    sh("truncate", "-s", "400M", disk)
    sh(f"mkfs.{fstype}", "-q", disk)
    machine.image.write("/etc/fstab", f"/dev/vdb /state {fstype} defaults\n", 0o644)
    machine.image.path("/etc/rancher").symlink_to("/state")
    if hook:
        machine.image.write(PROGRAM_IN_GUEST, bundle().read_bytes(), 0o755)
        machine.image.ok("install", "--program", PROGRAM_IN_GUEST)
        machine.image.path("/var/lib/rancher").symlink_to("/state/lib")
    machine.pack(fstype)
    password = machine.boot(disk=disk).password

    after = Node(tmp_path / "after")
    namespace.sh(
        f"mkdir -p {after.root}/etc/rancher; mount -o loop {disk} {after.root}/etc/rancher"
    )
    namespace.adopt(after)
    # Without the hook the same cut loses it, which shows that the cut is a real one.
    assert (after.read(PASSWORD) == password) is hook
    if hook:
        assert (
            after.record(RECORDS[0].replace("/var/lib/rancher", "/etc/rancher/lib"))["password"]
            == password
        )
