"""Real systemd in nspawn: an image whose root is thrown away at each boot, and a lasting /var."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.support.dist import bundle, put_unpacked
from tests.support.node import Node
from tests.support.parts import need_programs, need_root, part, wait_until

PROGRAM_IN_GUEST = "/usr/local/bin/nodepw-agent"
# A guest's root shares this machine's kernel. It must not see its processes or power it off.
CONFINED = (
    *("setpriv", "--bounding-set=-sys_boot", "--inh-caps=-sys_boot"),
    *("unshare", "--mount", "--net", "--pid", "--mount-proc", "--kill-child"),
)
# RKE2's own settings, but for a shorter pause between restarts.
_AGENT_UNIT = """\
[Unit]
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0
[Service]
Type=notify
NotifyAccess=all
Environment=AGENT_LOG={log}
EnvironmentFile=-/etc/default/%N
KillMode=process
TimeoutStartSec=0
Restart=always
RestartSec=300ms
ExecStart={prefix}/bin/rke2 agent
[Install]
WantedBy=multi-user.target
"""
_SCENARIO_UNIT = """\
[Unit]
SuccessAction=exit-force
FailureAction=exit-force
FailureActionExitStatus=0
[Service]
Type=exec
RuntimeMaxSec=90
ExecStart=/bin/sh -c 'sh -eux /out/scenario >/out/stdout 2>/out/trace && touch /out/passed'
ExecStopPost=/bin/sh -c 'journalctl --sync; journalctl -b >/out/journal'
"""
SHELL_HELPERS = """
await() { set +x; until "$@"; do sleep 0.1; done; set -x; }
joined() { systemctl is-active -q rke2-agent; }
logged() { journalctl -b | grep -q "$1"; }
"""
_BOOT = """
mount -t tmpfs tmpfs /run
busybox ip link set lo up
for group in $GROUPS_TO_JOIN; do echo $$ >"$group/cgroup.procs"; done
mount -t overlay overlay -o "lowerdir=$IMAGE:$BASE" "$TOP/merged"
eval "$SERVERS"
SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 exec systemd-nspawn -q -D "$TOP/merged" --boot \
    --drop-capability=CAP_SYS_BOOT \
    --volatile=overlay --register=no --keep-unit --resolv-conf=off --link-journal=no \
    --timezone=off --console=passive --bind "$TOP/var:/var" --bind "$TOP/out:/out" "$@"
"""


class Try(NamedTuple):
    outcome: str
    name: str
    password: str


class Boot(NamedTuple):
    stdout: str
    journal: str
    tries: list[Try]

    @property
    def joined(self):
        assert self.tries[-1].outcome == "joined", self.journal
        return self.tries[-1]


def add_agent(image, log, enabled=True, prefix="/usr/local"):
    image.write(f"{prefix}/bin/rke2", Path(__file__).with_name("stand-in-agent").read_text(), 0o755)
    unit = f"{prefix}/lib/systemd/system/rke2-agent.service"
    image.write(unit, _AGENT_UNIT.format(log=log, prefix=prefix), 0o644)
    if enabled:
        enable(image, unit)


def enable(image, unit):
    link = image.path(f"/etc/systemd/system/multi-user.target.wants/{Path(unit).name}")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(unit)


def blank_image(directory):
    image = Node(directory)
    image.remove("/proc", "/sys")
    image.write("/etc/hostname", "node-1\n", 0o644)
    return image


class Guest:
    def __init__(self, top, base="guest-bare", agent_enabled=True):
        need_root()
        need_programs("systemd-nspawn", "busybox", "setpriv", "unshare")
        self.top, self._base = top, part(base)
        self.image = blank_image(top / "image")
        self.var = top / "var"
        self.servers = []  # Shell commands to run on the guest's own loopback.
        for name in ("merged", "var", "out"):
            (top / name).mkdir(parents=True)
        add_agent(self.image, "/out/agent.log", agent_enabled)
        self.image.write("/etc/systemd/system/scenario.service", _SCENARIO_UNIT, 0o644)
        enable(self.image, "/etc/systemd/system/scenario.service")

    def install(self):
        self.image.write(PROGRAM_IN_GUEST, bundle().read_bytes(), 0o755)
        self.image.ok("install", "--program", PROGRAM_IN_GUEST)
        self.image.remove("/run")
        put_unpacked(self.var / "lib")
        return self

    def boot(self, script="await joined", *options, hostname="node-1"):
        out = self.top / "out"
        shutil.rmtree(out)
        out.mkdir()
        (out / "scenario").write_text(SHELL_HELPERS + script)
        self.image.write("/etc/hostname", f"{hostname}\n", 0o644)
        env = {"PATH": os.environ["PATH"], "IMAGE": self.image.root, "BASE": self._base}
        env |= {"TOP": self.top, "SERVERS": "".join(f"{line} &\n" for line in self.servers)}
        with ExitStack() as cleanup:
            env["GROUPS_TO_JOIN"] = " ".join(map(str, scratch_cgroups(cleanup)))
            argv = [*CONFINED, "sh", "-euc", _BOOT, "sh", *options]
            done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=150)
        said = {
            path.name: path.read_text(errors="replace") for path in out.iterdir() if path.is_file()
        }
        assert "passed" in said, "\n".join([done.stderr, *said.values()])
        tries = [Try(*line.split(" ")) for line in said.get("agent.log", "").splitlines()]
        return Boot(said["stdout"], said.get("journal", ""), tries)


def scratch_cgroups(cleanup):
    """A child of this process's group in each hierarchy that systemd uses, removed afterwards."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    mounts = (("", ""), ("unified", ""), ("systemd", "name=systemd"))
    parents = (Path(f"/sys/fs/cgroup/{mount}{own[name]}") for mount, name in mounts if name in own)
    groups = [p / f"nodepw-test-{os.getpid()}" for p in parents if (p / "cgroup.procs").exists()]
    for group in groups:
        group.mkdir()
        cleanup.callback(_remove_cgroup, group)
    return groups


def _remove_cgroup(group):
    for directory, _, _ in os.walk(group, topdown=False):
        wait_until(lambda path=Path(directory, "cgroup.procs"): not path.read_text())
        os.rmdir(directory)
