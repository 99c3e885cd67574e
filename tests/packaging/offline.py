"""Running the manual's commands with no network, and proving that they did not look for one."""

import re
import subprocess

from tests.support.parts import REPOSITORY, need_programs, need_root, part

NO_NETWORK = ("unshare", "--net")


def documented(command):
    """The block of the manual that has this command."""
    blocks = re.findall(
        r"```sh\n(.*?)```", (REPOSITORY / "docs/reference/releases.md").read_text(), re.S
    )
    (block,) = (block for block in blocks if f"{command} " in block)
    return block


def run_offline(script, scratch, env=None, through=NO_NETWORK, port=None, cwd=None):
    """Run a shell script. It may connect only to `port` on its own network's loopback."""
    need_root()
    need_programs("strace", "unshare")
    trace = scratch / "connections"
    strace = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", trace)
    path = f"{part('signing')}/bin:{part('fleet')}/bin:/usr/bin:/bin"
    settings = {"PATH": path, "HOME": str(scratch), "SYFT_CHECK_FOR_APP_UPDATE": "false"}
    done = subprocess.run(
        [str(word) for word in (*through, *strace, "sh", "-euc", script)],
        env={**settings, **(env or {})},
        cwd=cwd or scratch,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    allowed = (
        f'sa_family=AF_INET, sin_port=htons({port}), sin_addr=inet_addr("127.0.0.1")',
        'sa_family=AF_UNIX, sun_path="/var/run/nscd/socket"',  # glibc, when it looks up a user.
    )
    done.connections = set(re.findall(r"connect\(\d+, \{(.*?)\}", trace.read_text()))
    assert done.connections <= set(allowed)
    return done
