"""A guest like Fedora CoreOS: UEFI, Ignition in the initramfs, ostree, and SELinux enforcing."""

import re
import shutil
import socket
from contextlib import contextmanager

from tests.support.guest import SHELL_HELPERS, Try, add_agent
from tests.support.node import MACHINE_A, Node, Run
from tests.support.parts import background, need_programs, need_root, part, sh, wait_until
from tests.support.qemu import QEMU, SPEED_OPTIONS, blank_variables, uefi, without_escapes

HOST = "10.0.2.100"  # Where the guest finds the test's servers. It can reach nothing else.
AGENT_UNIT = "/usr/lib/systemd/system/rke2-agent.service"
_STATEROOT = "ostree/deploy/os"
# What Fedora CoreOS's own initramfs does around Ignition. It leaves /var unmounted again.
_INITRAMFS_UNITS = {
    "address": """\
Before=ignition-fetch.service
After=systemd-modules-load.service
[Service]
Type=oneshot
ExecStart=/bin/sh -ec 'ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up'
""",
    "var": f"""\
ConditionKernelCommandLine=ignition.firstboot
After=ostree-prepare-root.service
Before=ignition-mount.service initrd-switch-root.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/mount -o bind,rw /sysroot/sysroot/{_STATEROOT}/var /sysroot/var
ExecStop=/bin/umount /sysroot/var
""",
}
_DRIVERS = "virtio_pci virtio_blk virtio_net qemu_fw_cfg overlay efivarfs"
# Debian's policy denies parts of Debian's own early boot, so it is enforced from here on.
_ENFORCE_UNIT = """\
[Unit]
DefaultDependencies=no
After=local-fs.target systemd-journald.service
Before=sysinit.target nodepw-agent-firmware.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -c 'echo 1 >/sys/fs/selinux/enforce'
"""
# An operator's root shell: it runs each line that comes from the third serial port.
_SHELL_UNIT = """\
[Unit]
DefaultDependencies=no
After=basic.target
[Service]
SELinuxContext=unconfined_u:unconfined_r:unconfined_t:s0
ExecStart=/bin/sh /usr/bin/serial-shell
"""
_SHELL = """\
exec <>/dev/ttyS2 >&0 2>&0
unset INVOCATION_ID JOURNAL_STREAM
stty raw -echo
echo "exit 0"
while read -r line; do
    (set -e; eval "$(printf %b "$line")") </dev/null 2>/run/stderr
    status=$?
    echo "stderr:"; [ ! -s /run/stderr ] || cat /run/stderr
    echo "exit $status"
done
"""
_NEW_SYSROOT = f"""
mkdir sysroot
ostree admin init-fs --modern sysroot
ostree admin os-init --sysroot=sysroot os
ostree --repo=sysroot/ostree/repo config set sysroot.bootloader none
ostree --repo=sysroot/ostree/repo config set core.fsync false
cd sysroot/{_STATEROOT}/var
mkdir -p usrlocal/bin lib log tmp home opt roothome
"""


class OstreeMachine:
    def __init__(self, top, transient_etc=False):
        need_root()
        need_programs("qemu-system-x86_64", "ostree", "setfiles", "cpio", "debugfs", "socat")
        self._top, self._disk = top, top / "disk"
        self._variables = blank_variables(top / "variables")
        self.ports = []  # Of servers on this machine's loopback, which the guest finds at HOST.
        sh("cp", "-a", part("guest-ostree"), top / "tree")
        # Its /etc becomes /usr/etc only as it is committed, as in a container build.
        self.image = _files(top / "tree")
        add_agent(self.image, "/dev/ttyS1", enabled=False, prefix="/usr")
        self.image.write("/usr/bin/serial-shell", _SHELL, 0o755)
        _add_unit(self.image, "serial-shell.service", _SHELL_UNIT, "basic.target")
        _add_unit(self.image, "enforce.service", _ENFORCE_UNIT, "sysinit.target")
        self._finish_initramfs(transient_etc)
        self._sh(_NEW_SYSROOT)

    def commit(self, version):
        """Make the image, as it is now, a branch of that name."""
        self.image.write("/usr/lib/version", version, 0o644)
        self._sh(f"""
            mv tree/etc tree/usr/etc
            ostree --repo=sysroot/ostree/repo commit -b {version} --selinux-policy=tree tree
            mv tree/usr/etc tree/etc""")

    def make_disk(self, *versions):
        """With a deployment of each version. The last is the default. It uses up the image."""
        contexts = "$PWD/tree/etc/selinux/default/contexts/files/file_contexts"
        for version in versions:
            self._sh(
                "ostree admin deploy --sysroot=sysroot --os=os --retain --no-merge "
                f"--karg=root=/dev/vda --karg=rw {version}"
            )
        self._sh(f"""
            setfiles -r $PWD/sysroot/{_STATEROOT} {contexts} $PWD/sysroot/{_STATEROOT}/var
            for root in $PWD/sysroot/{_STATEROOT}/deploy/*.0; do
                setfiles -r $root {contexts} $root/etc
            done
            mkfs.ext4 -q -d sysroot disk 2G
            rm -r tree sysroot""")

    @contextmanager
    def running(self, entry=0, ignition=None, hostname="node-1"):
        """Yields a root shell, and shuts down cleanly when the block ends.

        `entry` counts from the top of the boot menu. `ignition` makes it a first boot.
        """
        top = self._top
        options = f"{self._load(entry)} {SPEED_OPTIONS} systemd.hostname={hostname} "
        options += "lsm=selinux enforcing=0 systemd.journald.forward_to_console"
        forwards = "".join(
            f",guestfwd=tcp:{HOST}:{port}-cmd:socat - TCP:127.0.0.1:{port}" for port in self.ports
        )
        argv = [*QEMU, "-m", "1024", "-uuid", MACHINE_A, "-display", "none", "-no-reboot"]
        argv += ["-nic", f"user,model=virtio-net-pci,restrict=on,ipv6=off{forwards}"]
        argv += ["-drive", f"file={self._disk},format=raw,if=virtio,cache=unsafe"]
        argv += [*uefi(self._variables), "-kernel", top / "linux", "-initrd", top / "initrd"]
        argv += ["-serial", f"file:{top}/console", "-serial", f"file:{top}/agent.log"]
        if ignition:
            options += " ignition.firstboot ignition.platform.id=qemu"
            argv += ["-fw_cfg", f"name=opt/com.coreos/config,file={ignition}"]
        ours, theirs = socket.socketpair()
        argv += ["-chardev", f"socket,id=shell,fd={theirs.fileno()}", "-serial", "chardev:shell"]
        with ours, background(*argv, "-append", options, pass_fds=[theirs.fileno()]) as qemu:
            theirs.close()
            try:
                shell = Shell(ours, top / "agent.log")
                yield shell
                shell.send("systemctl poweroff")
                qemu.wait(600)
            except BaseException:
                print(without_escapes((top / "console").read_text(errors="replace"))[-20_000:])
                raise

    def _load(self, entry):
        """Do the boot loader's work: take out a kernel and an initramfs, and return the options."""
        directory = "/boot/loader/entries"
        names = re.findall(r"ostree-[\w-]+\.conf", self._debugfs(f"ls {directory}"))
        texts = (self._debugfs(f"cat {directory}/{name}") for name in names)
        entries = [dict(re.findall(r"(?m)^(\w+) (.*)", text)) for text in texts]
        chosen = sorted(entries, key=lambda each: -int(each["version"]))[entry]
        for key in ("linux", "initrd"):
            self._debugfs(f"dump /boot{chosen[key].removeprefix('/boot')} {self._top / key}")
        return chosen["options"]

    def _debugfs(self, command):
        return sh("debugfs", "-R", command, self._disk)

    def _finish_initramfs(self, transient_etc):
        extra = _files(self._top / "initramfs.d")
        settings = f"[sysroot]\nreadonly=true\n[etc]\ntransient={str(transient_etc).lower()}\n"
        for files in (extra, self.image):
            files.write("/usr/lib/ostree/prepare-root.conf", settings, 0o644)
        extra.write("/etc/modules-load.d/drivers.conf", _DRIVERS.replace(" ", "\n"), 0o644)
        for name, text in _INITRAMFS_UNITS.items():
            unit = f"[Unit]\nDefaultDependencies=no\n{text}"
            _add_unit(extra, f"{name}.service", unit, "initrd.target")
        (initramfs,) = self.image.root.glob("usr/lib/modules/*/initramfs.img")
        self._sh(f"cd initramfs.d; find . | cpio --quiet -o -H newc >>{initramfs}")

    def _sh(self, script):
        # Otherwise ostree marks each deployment immutable, and pytest could not delete it.
        mutable = "export OSTREE_SYSROOT_DEBUG=mutable-deployments"
        return sh("unshare", "--mount", "sh", "-euc", f"{mutable}\n{script}", cwd=self._top)


class Shell:
    def __init__(self, connection, agent_log):
        self._connection, self._agent_log = connection, agent_log
        connection.settimeout(900)
        self._answer()

    def send(self, script):
        line = (SHELL_HELPERS + script).replace("\\", "\\\\").replace("\n", "\\n")
        self._connection.sendall(f"{line}\n".encode())

    def run(self, script):
        self.send(script)
        return self._answer()

    def ok(self, script):
        done = self.run(script)
        assert done.status == 0, done
        return done.stdout.strip()

    def tries(self):
        """The agent's tries in this boot, once there is one."""
        wait_until(lambda: self._agent_log.read_text().endswith("\n"), 900)
        lines = without_escapes(self._agent_log.read_text()).strip().split("\n")
        return [Try(*line.split()) for line in lines]

    def _answer(self):
        said = b""
        while not (end := re.search(rb"exit (\d+)\n$", said)):
            said += (more := self._connection.recv(1 << 16))
            assert more, f"the guest has stopped: {said}"
        stdout, _, stderr = said[: end.start()].decode(errors="replace").rpartition("stderr:\n")
        return Run(int(end[1]), stdout, stderr)


def _files(directory):
    """A directory to write files into, without the imitation of /proc and /sys that a node has."""
    files = Node(directory)
    for name in ("/proc", "/sys"):
        shutil.rmtree(files.path(name))
        files.path(name).mkdir()
    return files


def _add_unit(files, name, text, target):
    files.write(f"/usr/lib/systemd/system/{name}", text, 0o644)
    files.write(f"/usr/lib/systemd/system/{target}.d/{name}.conf", f"[Unit]\nWants={name}\n", 0o644)
