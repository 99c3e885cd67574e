"""The pod's logic on a scratch root, with no image and no namespace.

The "bundle" is a few bytes that stand for this checkout's program, which runs in this process.
"""

import io
import os
import signal
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from nodepw_agent.cli import app
from nodepw_agent.findings import Problem
from nodepw_agent.host import process
from nodepw_agent.host.root import Root
from nodepw_agent.pod import removal, rollout
from tests.support.guest import add_agent
from tests.support.node import PASSWORD, Node

BUNDLE = b"#!/bin/false\nnodepw_payload_start=\n"
NEXT_BUNDLE = BUNDLE + b"# the next release\n"
JOINED_PASSWORD = "the-joined-password"
_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "subprocess.Popen")
_SYSTEMCTL = """#!/bin/sh
cd "${0%/usr/bin/*}"
on_disk=$(find etc/systemd -type f -exec cksum {} + | sort)
case $1 in
show) [ "$on_disk" = "$(cat run/loaded)" ] || echo NeedDaemonReload=yes ;;
daemon-reload) echo "$on_disk" >run/loaded; echo >>run/reloads ;;
start) grep -q "/$2" run/loaded && echo "$2" >run/started ;;
esac
"""
_run_process = process.run


def run_bundle_in_process(root, argv, *others, **options):
    if not Path(argv[0]).is_absolute() or not Path(argv[0]).read_bytes().startswith(BUNDLE):
        return _run_process(argv, *others, **options)
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), patch("sys.stdin", io.StringIO()):
        aim = () if "--version" in argv else ("--root", str(root))
        status = app.run([*argv[1:], *aim])
    return process.Result(status, stdout.getvalue().encode(), stderr.getvalue().encode())


class QuickHost(Node):
    def __init__(self, root):
        super().__init__(root)
        add_agent(self, "/run/agent.log")
        self.write(PASSWORD, f"{JOINED_PASSWORD}\n")
        self.write("/usr/bin/systemctl", _SYSTEMCTL, 0o755)
        self.write("/run/loaded", "")
        for directory in ("/run/systemd/system", "/var/lib/rancher"):
            self.path(directory).mkdir(parents=True)

    def install(self, bundle=BUNDLE, config=None, report=True, **options):
        wanted = rollout.Wanted(bundle, config or {}, **options)
        return rollout.install(Root(str(self.root)), wanted, report)

    def take_off(self, purge=False, config=None, **options):
        wanted = rollout.Wanted(BUNDLE, config or {}, **options)
        return removal.remove(Root(str(self.root)), wanted, purge)

    def state(self):
        """Each lasting entry, and what systemd has made of them."""
        found = {name: self.read(f"/run/{name}") for name in ("loaded", "started")}
        for path in self.root.rglob("*"):
            if not path.is_relative_to(self.root / "run"):
                content = path.read_bytes() if path.is_file() else None
                found[f"/{path.relative_to(self.root)}"] = content
        return found


def is_killed_at(step, action):
    """Run `action` in a child that gets SIGKILL just before its nth change, if it makes so many."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    changes = []

    def count(event, _arguments):
        changes.extend([event] if event in _CHANGES else [])
        if len(changes) > step and event != "os.kill":
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count)
        with suppress(Problem):
            action()
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
