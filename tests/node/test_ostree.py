import pytest

from tests.support.node import Node
from tests.support.parts import need_programs

_SYSROOT = """
mkdir -p tree/usr/etc tree/usr/lib/modules/1 sysroot
printf 'ID=test\\nPRETTY_NAME=Test\\n' >tree/usr/lib/os-release
echo node-1 >tree/usr/etc/hostname
for file in vmlinuz initramfs.img; do echo $file >tree/usr/lib/modules/1/$file; done
ostree admin init-fs --modern sysroot
ostree admin os-init --sysroot=sysroot os
ostree --repo=sysroot/ostree/repo config set sysroot.bootloader none
"""
_DEPLOY = """
echo {version} >tree/usr/lib/version
ostree --repo=sysroot/ostree/repo commit -b os/main --tree=dir=tree
ostree admin deploy --sysroot=sysroot --os=os --retain os/main
"""


@pytest.mark.slow
def test_a_rollback_loses_the_password_and_ensure_restores_it(namespace, tmp_path):
    need_programs("ostree")

    def ostree(script):
        mutable = "export OSTREE_SYSROOT_DEBUG=mutable-deployments"
        return namespace.sh(f"{mutable}; cd {tmp_path}\n{script}").strip()

    def default_deployment():
        """With the shared /var mounted, as at boot."""
        root = ostree("ostree admin --sysroot=sysroot --print-current-dir")
        node = Node(tmp_path / root)
        ostree(f"mkdir -p {root}/var; mount --bind sysroot/ostree/deploy/os/var {root}/var")
        return namespace.adopt(node)

    ostree(_SYSROOT + _DEPLOY.format(version=1) + _DEPLOY.format(version=2))
    newer = default_deployment()
    newer.ensure()
    password = newer.password
    ostree(f"umount {newer.root}/var; ostree admin undeploy --sysroot=sysroot 0")
    older = default_deployment()
    assert (older.read("/usr/lib/version"), older.password) == ("1", None)
    assert older.ensure().json["action"] == "restored"
    assert older.password == password
