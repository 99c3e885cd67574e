"""Real Ignition, and a loopback web server for it to fetch from."""

import subprocess
from contextlib import contextmanager

from tests.support.parts import (
    background,
    free_port,
    listening,
    need_programs,
    need_root,
    part,
    wait_until,
)


def validate(config):
    argv = [part("ignition") / "usr/bin/ignition-validate", config]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def apply(config, node):
    """Returns the files stage's result."""
    need_root()
    need_programs("setfiles")
    # Debian's build relabels what it writes, and fails without a policy.
    node.write("/etc/selinux/config", "SELINUXTYPE=none\n")
    node.write("/etc/selinux/none/contexts/files/file_contexts", "/.* <<none>>\n")
    program = part("ignition") / "usr/lib/dracut/modules.d/30ignition/ignition"
    state = [f"-{name}={config}.{name}" for name in ("config-cache", "state-file", "neednet")]
    for stage in ("fetch", "files"):
        argv = [*node.through, program, "-platform=file", f"-stage={stage}", f"-root={node.root}"]
        done = subprocess.run(
            [*map(str, argv), *state, "-log-to-stdout"],
            env={"IGNITION_CONFIG_FILE": str(config), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            capture_output=True,
            text=True,
            timeout=120,
        )
    node.remove("/etc/selinux/config")
    return done


@contextmanager
def serving(directory):
    need_programs("busybox")
    port = free_port()
    with background("busybox", "httpd", "-f", "-p", f"127.0.0.1:{port}", "-h", directory):
        wait_until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}"
