"""A scratch copy of the guest that has no Python, to enter by chroot or to boot."""

import shutil
import subprocess
from contextlib import ExitStack

from tests.support.guest import CONFINED, scratch_cgroups
from tests.support.parts import need_programs, need_root, part

# The guest has no RPM database to meet the dependencies from.
_RPM = 'rpm --root "$ROOT" --dbpath /var/lib/rpm --nodeps'
PACKAGE_COMMANDS = {
    "deb": {
        # The guest is set up to leave out /usr/share/doc.
        "install": 'chroot "$ROOT" dpkg --path-include="/usr/share/doc/*" -i /package',
        "verify": 'chroot "$ROOT" dpkg --verify nodepw-agent',
        "remove": 'chroot "$ROOT" dpkg --purge nodepw-agent',
    },
    "rpm": {
        "install": f'{_RPM} -U --force "$ROOT/package"',
        "verify": f"{_RPM} -V nodepw-agent",
        "remove": f"{_RPM} -e nodepw-agent",
    },
}
_MOUNT_ROOT = """
mount -t overlay overlay -o "lowerdir=$LOWER,upperdir=$TOP/upper,workdir=$TOP/work" "$ROOT"
"""
_MOUNT_API = """
mount -t proc proc "$ROOT/proc"
mount -t tmpfs -o mode=755 tmpfs "$ROOT/run"
"""
_BOOT = """
mount -t tmpfs tmpfs /run
for group in $GROUPS_TO_JOIN; do echo $$ >"$group/cgroup.procs"; done
SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 exec systemd-nspawn -q -D "$ROOT" --boot --private-network \
    --register=no --keep-unit --resolv-conf=off --link-journal=no --console=passive \
    --drop-capability=CAP_SYS_BOOT systemd.unit=scenario.service
"""
_SCENARIO_UNIT = """
[Unit]
SuccessAction=exit-force
FailureAction=exit-force
FailureActionExitStatus=0
[Service]
Type=oneshot
ExecStart=/bin/sh -c 'sh -eux /scenario >/scenario.out 2>/scenario.log && touch /scenario.passed'
"""


class Guest:
    """Its changes last from one call to the next; its mounts and processes do not."""

    def __init__(self, top):
        need_root()
        need_programs("setpriv", "unshare")
        self._env = {
            "PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "LOWER": str(part("guest-bare")),
            "TOP": str(top),
            "ROOT": str(top / "root"),
        }
        self._upper = top / "upper"
        for name in ("upper", "work", "root"):
            (top / name).mkdir(parents=True)

    def path(self, path):
        """Where the host sees a file that the guest has added."""
        return self._upper / path.lstrip("/")

    def write(self, path, text, mode=0o644):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)

    def add(self, source, path):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, self.path(path))

    def beside(self, script, status=0):
        """Run the host's programs, with the guest mounted at $ROOT."""
        return self._unshared(_MOUNT_ROOT + _MOUNT_API + script, status)

    def inside(self, script, status=0):
        self.write("/scenario", script)
        return self.beside('chroot "$ROOT" sh -eu /scenario', status)

    def boot(self, script):
        """Run the script under the guest's own systemd, and return what it printed."""
        need_programs("systemd-nspawn")
        self.write("/scenario", script)
        self.write("/etc/systemd/system/scenario.service", _SCENARIO_UNIT)
        with ExitStack() as cleanup:
            groups = scratch_cgroups(cleanup)
            self._unshared(_MOUNT_ROOT + _BOOT, 0, GROUPS_TO_JOIN=" ".join(map(str, groups)))
        assert self.path("/scenario.passed").exists(), self.path("/scenario.log").read_text()
        return self.path("/scenario.out").read_text()

    def _unshared(self, script, status, **env):
        done = subprocess.run(
            [*CONFINED, "sh", "-euc", script],
            env={**self._env, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done
