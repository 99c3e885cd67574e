"""A real kernel and systemd in QEMU, with a read-only root under an overlay in RAM."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from tests.support.dist import put_unpacked
from tests.support.guest import Try, add_agent, blank_image, enable
from tests.support.node import MACHINE_A, Node
from tests.support.parts import background, missing, need_programs, part, sh, wait_until

_MODULES = ("virtio_pci", "virtio_blk", "squashfs", "overlay", "crc32c_generic", "efivarfs")
_OVMF = Path("/usr/share/OVMF")
# Emulated: inside a VM, /dev/kvm may be there and yet run nothing. RDRAND gives entropy at once.
QEMU = ("qemu-system-x86_64", "-accel", "tcg", "-M", "q35", "-cpu", "qemu64,+rdrand", "-nodefaults")
SPEED_OPTIONS = (
    "console=ttyS0 quiet panic=-1 "
    "norandmaps "  # At fixed addresses, QEMU need not translate a program anew at each start.
    "tsc=reliable "  # On a busy machine, the kernel would change to a clock that is slow to read.
    "mitigations=off preempt=none init_on_alloc=0 cryptomgr.notests"
)
KERNEL_OPTIONS = f"{SPEED_OPTIONS} apparmor=0 selinux=0 audit=0"
# An emulated processor needs about a second for each program, so the boot starts few besides ours.
_TRIM = """
rm -r etc/systemd/system/getty.target.wants etc/systemd/system/timers.target.wants
cd usr/lib/systemd
find system-generators -mindepth 1 ! -name systemd-fstab-generator -delete
rm -r system/multi-user.target.wants/* system/graphical.target.wants system/timers.target.wants
find system/sysinit.target.wants -mindepth 1 ! -name systemd-journald.service \\
    ! -name systemd-udevd.service ! -name systemd-udev-trigger.service -delete
sed -i 's/^ExecStart=.*trigger.*/ExecStart=udevadm trigger -c add -s block/' \\
    system/systemd-udev-trigger.service
find ../udev/rules.d -mindepth 1 ! -name 99-systemd.rules -delete
"""
_INIT = """#!/busybox sh
/busybox mkdir -p /bin /dev /lower /ram /root && /busybox --install /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
mount -t squashfs /dev/vda /lower && mount -t tmpfs -o mode=755 ram /ram && mkdir /ram/up /ram/work
[ ! -d /extra ] || cp -a /extra/. /ram/up
mount -t overlay -o lowerdir=/lower,upperdir=/ram/up,workdir=/ram/work root /root
exec switch_root /root /sbin/init
"""
_SCRIPT_UNIT = """\
[Unit]
After=rke2-agent.service
[Service]
ExecStart=/bin/sh -c 'sh -eux /script >/dev/ttyS2 2>&1; echo "exit $$?" >/dev/ttyS2'
"""


def blank_variables(file):
    """A new machine's UEFI variables, which last from one boot to the next."""
    if not _OVMF.exists():
        missing("ovmf")
    return shutil.copy(_OVMF / "OVMF_VARS_4M.fd", file)


def uefi(variables):
    code = f"file={_OVMF}/OVMF_CODE_4M.fd,format=raw,if=pflash,readonly=on"
    return ["-drive", code, "-drive", f"file={variables},format=raw,if=pflash"]


def without_escapes(text):
    """The firmware clears the screen on every serial port."""
    return re.sub(r"\x1b\[[\d;=]*[A-Za-z]", "", text)


class Machine:
    def __init__(self, top, namespace, unpacked=True):
        """With `unpacked`, the image is as if the bundle had been run in it once."""
        need_programs("qemu-system-x86_64", "mksquashfs", "busybox", "cpio")
        self._top, self._namespace = top, namespace
        self.image = blank_image(top / "image")
        add_agent(self.image, "/dev/ttyS1")
        if unpacked:
            put_unpacked(self.image.path("/var/lib"))
        self.root = top / "merged"
        layers = f"lowerdir={part('guest-bare')},upperdir={self.image.root},workdir={top}/work"
        namespace.sh(
            f"mkdir {top}/work {self.root}; mount -t overlay overlay -o {layers} {self.root}"
        )
        namespace.sh(f"cd {self.root}; {_TRIM}")
        self.image.root = self.root  # From here on, changes go through the overlay.
        namespace.adopt(self.image)

    def pack(self, *modules):
        self._namespace.sh(f"mksquashfs {self.root} {self._top}/root.sq -quiet -comp lz4 -noappend")
        initrd = self._top / "initrd.d"
        (initrd / "modules").mkdir(parents=True)
        for number, module in enumerate(_in_load_order([*_MODULES, *modules])):
            shutil.copy(module, initrd / f"modules/{number:02}-{module.name}")
        shutil.copy(shutil.which("busybox"), initrd)
        (initrd / "init").write_text(_INIT)
        (initrd / "init").chmod(0o755)

    @contextmanager
    def running(self, tpm=None, disk=None, variables=None, uuid=MACHINE_A, extra=None, script=None):
        """Yields the agent's first try. The power is cut when the block ends.

        `variables` boots it through UEFI. `extra` is a directory to lay over the image. `script`
        runs once the agent has joined, must succeed, and leaves its output in `self.said`.
        """
        console, log, said = (self._top / name for name in ("console", "agent.log", "said"))
        log.write_text("")
        said.write_text("")
        self._make_initrd(extra, script)
        argv = [*QEMU, "-m", "768", "-uuid", uuid, "-display", "none", "-no-reboot", "-nic", "none"]
        argv += [word for file in (console, log, said) for word in ("-serial", f"file:{file}")]
        argv += ["-kernel", next(part("kernel").glob("boot/vmlinuz-*"))]
        argv += ["-initrd", self._top / "initrd"]
        argv += ["-append", f"{KERNEL_OPTIONS} systemd.journald.forward_to_console"]
        argv += ["-drive", f"file={self._top}/root.sq,format=raw,if=virtio,readonly=on"]
        if variables:
            argv += uefi(variables)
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
                wait_until(lambda: qemu.poll() is not None or log.read_text().endswith("\n"), 600)
                assert qemu.poll() is None
                if script:
                    wait_until(lambda: re.search(r"^exit \d+\n", said.read_text(), re.M), 600)
                    self.said = said.read_text()
                    assert self.said.endswith("exit 0\n")
            except AssertionError:
                raise AssertionError(
                    console.read_text(errors="replace") + said.read_text()
                ) from None
            yield Try(*without_escapes(log.read_text()).split()[:3])

    def boot(self, **devices):
        with self.running(**devices) as first_try:
            return first_try

    def _make_initrd(self, extra, script):
        initrd = self._top / "initrd.d"
        shutil.rmtree(initrd / "extra", ignore_errors=True)
        if extra:
            shutil.copytree(extra, initrd / "extra", symlinks=True)
        if script:
            files = Node(initrd / "extra")
            files.remove("/proc", "/sys")
            files.write("/script", script)
            files.write("/etc/systemd/system/script.service", _SCRIPT_UNIT, 0o644)
            enable(files, "/etc/systemd/system/script.service")
        sh("sh", "-c", "find . | cpio --quiet -o -H newc >../initrd", cwd=initrd)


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
