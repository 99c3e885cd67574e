"""A host and a pod made of namespaces alone. The image is the real one; there is no systemd."""

import hashlib
import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.pod.artifacts import pod_spec
from tests.support.dist import put_unpacked
from tests.support.guest import add_agent
from tests.support.node import PASSWORD, Node, Run
from tests.support.parts import background, need_programs, need_root, part, sh, wait_until

JOINED_PASSWORD = "the-joined-password"
# /usr is a read-only image, as on ostree hosts; /usr/local and the rest are on a disk.
_HOST = """
cd "$ROOT"; mount --bind . .; cd "$ROOT"
mount --bind usr/local mnt
mount -t overlay overlay -o "lowerdir=$ROOT/usr:$BASE/usr" usr
mount --move mnt usr/local
mount -t proc proc proc; mount -t tmpfs -o mode=755 run run; mount -t tmpfs -o mode=755 dev dev
touch dev/null; mount --bind /dev/null dev/null
eval "$MOUNTS"
echo node-1 >/proc/sys/kernel/hostname
pivot_root . mnt; umount -l /mnt
echo ready
exec sleep infinity
"""
_POD = """
mount -t overlay overlay -o "lowerdir=$TOP/changes:$IMAGE" "$TOP/pod"; cd "$TOP/pod"
mount -t proc proc proc
mount --bind "$TOP/termination-log" dev/termination-log
mount --bind "$TOP/host" host
echo the-pod >/proc/sys/kernel/hostname
pivot_root . mnt
exec "$@"
"""


class Host:
    def __init__(self, top, image):
        need_root()
        need_programs("unshare", "nsenter", "pivot_root")
        self._top, self._image = top, image
        self.disk = Node(top / "host")
        self.disk.remove("/proc", "/sys")
        for name in ("usr/local/bin", "opt", "var/lib", "proc", "run", "dev", "mnt"):
            self.disk.path(name).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            self.disk.path(name).symlink_to(f"usr/{name}")
        put_unpacked(self.disk.path("/var/lib"))
        add_agent(self.disk, "/run/agent.log")
        self.disk.write(PASSWORD, f"{JOINED_PASSWORD}\n")
        self.image_changes = Node(top / "changes")
        self.image_changes.remove("/sys", "/proc/sys")
        self.image_changes.write("/dev/termination-log", "")
        for directory in (top / "pod", top / "changes/mnt", top / "changes/host"):
            directory.mkdir()

    @contextmanager
    def running(self, mounts=""):
        """`mounts` are shell commands, run in the host's root directory."""
        env = {"PATH": os.environ["PATH"], "ROOT": self.disk.root, "BASE": part("guest-bare")}
        namespaces = ("--mount", "--uts", "--net", "--ipc", "--pid", "--kill-child")
        argv = ("unshare", *namespaces, "sh", "-euc", _HOST)
        env["MOUNTS"] = mounts
        with background(*argv, env=env, stdout=subprocess.PIPE, stderr=None) as holder:
            assert holder.stdout.readline() == b"ready\n"
            # The way in is through `unshare`, whose id is ours until the block ends. Its child's
            # id could pass to a process of this machine, and a script would then run there.
            self._holder = Path(f"/proc/{holder.pid}")
            self.disk.files = self._holder / "root"
            wait_until(lambda: self.disk.read("/proc/1/comm") == "sleep")
            try:
                yield self
            finally:
                del self._holder
                self.disk.files = self.disk.root

    def _enter(self, *others):
        """A command prefix that joins the host's PID namespace, and these others."""
        processes = f"--pid={self._holder}/ns/pid_for_children"
        return ("nsenter", "--target", self._holder.name, processes, *others, "--")

    def sh(self, script):
        return sh(*self._enter("--mount", "--uts", "--net", "--ipc"), "/bin/sh", "-euc", script)

    def pod_command(self, *arguments, host_pid=True, through=()):
        """The pod has its own mounts, host name and network, and an agent's variable set."""
        (self._top / "termination-log").write_text("")
        settings = {"TOP": self._top, "IMAGE": self._image.root, "RKE2_NODE_NAME": "from-the-pod"}
        return [
            *self._enter(),
            *("env", *(f"{name}={value}" for name, value in settings.items())),
            *("unshare", "--mount", "--uts", "--net", "--ipc"),
            *(() if host_pid else ("--pid", "--fork")),
            *("sh", "-euc", _POD, "sh", *through, *self._image.config["Entrypoint"], *arguments),
        ]

    def pod(self, *arguments, **options):
        argv = self.pod_command(*arguments, **options)
        done = subprocess.run(argv, capture_output=True, text=True, timeout=600)
        assert "Traceback" not in done.stderr, done.stderr
        assert "internal-error" not in done.stderr, done.stderr
        assert JOINED_PASSWORD not in done.stdout + done.stderr
        return Run(done.returncode, done.stdout, done.stderr)

    def chart(self, status=0, **values):
        """Run the init container that the chart makes from these values."""
        (container,) = pod_spec(**values)["initContainers"]
        done = self.pod(*(word.replace("$$", "$") for word in container["args"]))
        assert done.status == status, done
        return done

    @property
    def termination_message(self):
        return (self._top / "termination-log").read_text()

    def hook(self, unit="rke2-agent.service"):
        """Run the unit's ExecStartPre line, as systemd would at the agent's next start."""
        text = self.disk.read(f"/etc/systemd/system/{unit}.d/90-nodepw-agent.conf")
        (line,) = [each for each in text.splitlines() if each.startswith("ExecStartPre=")]
        return self.sh(shlex.split(line)[-1].replace("%n", unit))

    def state(self):
        """Each lasting entry, with enough to tell if it was written again."""
        found = {}
        for directory, subdirectories, names in os.walk(self.disk.root):
            if directory.endswith("/nodepw-agent-bundle"):  # A cache, and a large one.
                subdirectories[:], names = [], []
            found[directory] = None
            for path in (Path(directory, name) for name in names):
                if path.is_file():
                    found[str(path)] = (
                        hashlib.sha256(path.read_bytes()).digest(),
                        path.stat().st_ino,
                    )
        return found
