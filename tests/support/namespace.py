"""A private mount namespace, so that tests can mount without touching the machine."""

import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.parts import background, missing, need_programs, need_root, sh, wait_until

# Completes the handshake, then takes every request and answers none. That is the worst case:
# the kernel will not let go of a process whose request has been taken, even for SIGKILL.
_SILENT_FUSE = """
import os, struct, subprocess, sys
device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
subprocess.run(["mount", "-i", "-t", "fuse", "-o", options, "silent", sys.argv[1]],
               pass_fds=[device], check=True)
unique = struct.unpack_from("Q", os.read(device, 1 << 20), 8)[0]
os.write(device, struct.pack("IiQIIIIHHI", 40, 0, unique, 7, 22, 0, 0, 0, 0, 4096))
while True:
    os.read(device, 1 << 20)
"""


class Namespace:
    def __init__(self, pid, cleanup):
        self._pid, self._cleanup = pid, cleanup
        self.prefix = ("nsenter", "--target", pid, "--mount")

    def adopt(self, node):
        node.through, node.files = self.prefix, Path(f"/proc/{self._pid}/root{node.root}")
        return node

    def sh(self, script):
        return sh(*self.prefix, "sh", "-euc", script)

    def tmpfs(self, point, options="mode=755"):
        self.sh(f"mkdir -p {point} && mount -t tmpfs -o {options} tmpfs {point}")

    def silent_fuse(self, point):
        if not Path("/dev/fuse").exists():
            missing("/dev/fuse")
        self.sh(f"mkdir -p {point}")
        self._cleanup.enter_context(
            background(*self.prefix, sys.executable, "-c", _SILENT_FUSE, point)
        )
        wait_until(lambda: " silent " in Path(f"/proc/{self._pid}/mountinfo").read_text())


@contextmanager
def mount_namespace():
    need_root()
    need_programs("unshare", "nsenter")
    with ExitStack() as cleanup:
        holder = cleanup.enter_context(background("unshare", "--mount", "sleep", "900"))
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        yield Namespace(holder.pid, cleanup)
