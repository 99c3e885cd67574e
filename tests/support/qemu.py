"""A real kernel and systemd in QEMU, with a read-only root under an overlay in RAM."""

import re
import shutil
from contextlib import contextmanager

from tests.support.guest import Try, add_agent, blank_image
from tests.support.node import MACHINE_A
from tests.support.parts import background, need_programs, part, sh, wait_until

_MODULES = ("virtio_pci", "virtio_blk", "squashfs", "overlay", "crc32c_generic", "xfs")
_INIT = """#!/busybox sh
/busybox mkdir -p /bin /dev /lower /ram /root && /busybox --install /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
mount -t squashfs /dev/vda /lower && mount -t tmpfs -o mode=755 ram /ram && mkdir /ram/up /ram/work
mount -t overlay -o lowerdir=/lower,upperdir=/ram/up,workdir=/ram/work root /root
exec switch_root /root /sbin/init
"""


class Machine:
    def __init__(self, top, namespace):
        need_programs("qemu-system-x86_64", "mksquashfs", "busybox", "cpio")
        self._top, self._namespace = top, namespace
        self.image = blank_image(top / "image")
        add_agent(self.image, "/dev/ttyS1")
        self.root = top / "merged"
        layers = f"lowerdir={part('guest-bare')},upperdir={self.image.root},workdir={top}/work"
        namespace.sh(
            f"mkdir {top}/work {self.root}; mount -t overlay overlay -o {layers} {self.root}"
        )
        self.image.root = self.root  # From here on, changes go through the overlay.
        namespace.adopt(self.image)

    def pack(self):
        self._namespace.sh(f"mksquashfs {self.root} {self._top}/root.sq -quiet -comp lz4 -noappend")
        initrd = self._top / "initrd.d"
        (initrd / "modules").mkdir(parents=True)
        for number, module in enumerate(_in_load_order(_MODULES)):
            shutil.copy(module, initrd / f"modules/{number:02}-{module.name}")
        shutil.copy(shutil.which("busybox"), initrd)
        (initrd / "init").write_text(_INIT)
        (initrd / "init").chmod(0o755)
        sh("sh", "-c", "find . | cpio --quiet -o -H newc >../initrd", cwd=initrd)

    @contextmanager
    def running(self, tpm=None, disk=None):
        """Yields the agent's first try. The power is cut when the block ends."""
        console, log = self._top / "console", self._top / "agent.log"
        log.write_text("")
        # Emulated: inside a VM, /dev/kvm may be there and yet run nothing.
        argv = ["qemu-system-x86_64", "-accel", "tcg", "-M", "q35", "-m", "768"]
        argv += [
            "-nodefaults",
            "-display",
            "none",
            "-no-reboot",
            "-nic",
            "none",
            "-uuid",
            MACHINE_A,
        ]
        argv += ["-serial", f"file:{console}", "-serial", f"file:{log}"]
        argv += [
            "-kernel",
            next(part("kernel").glob("boot/vmlinuz-*")),
            "-initrd",
            self._top / "initrd",
        ]
        argv += ["-append", "console=ttyS0 quiet panic=-1 systemd.journald.forward_to_console"]
        argv += ["-drive", f"file={self._top}/root.sq,format=raw,if=virtio,readonly=on"]
        if disk:
            argv += ["-drive", f"file={disk},format=raw,if=virtio"]
        if tpm:
            tpm.start_for_qemu()
            argv += [
                "-chardev",
                f"socket,id=c,path={tpm.socket}",
                "-tpmdev",
                "emulator,id=t,chardev=c",
            ]
            argv += ["-device", "tpm-tis,tpmdev=t"]
        with background(*argv) as qemu:
            try:
                wait_until(lambda: qemu.poll() is not None or log.read_text().endswith("\n"), 180)
                assert qemu.poll() is None
            except AssertionError:
                raise AssertionError(console.read_text(errors="replace")) from None
            yield Try(*log.read_text().split()[:3])

    def boot(self, **devices):
        with self.running(**devices) as first_try:
            return first_try


def _in_load_order(names, found=None):
    found = [] if found is None else found
    for name in names:
        for module in part("kernel").glob(
            f"lib/modules/*/kernel/**/{name.replace('_', '[-_]')}.ko"
        ):
            needed = re.search(rb"depends=([\w,-]*)\0", module.read_bytes())[1].decode()
            _in_load_order(filter(None, needed.split(",")), found)
            found += [] if module in found else [module]
    return found
