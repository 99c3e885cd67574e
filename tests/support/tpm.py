"""A real software TPM, and a real Tang server."""

import json
import os
import shutil
import signal
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.parts import background, free_port, listening, need_programs, sh, wait_until


class Swtpm:
    def __init__(self):
        need_programs("swtpm", "tpm2_hmac")
        self.state = Path(tempfile.mkdtemp(prefix="swtpm-"))  # A socket's path must be short.
        self.socket = self.state / "socket"
        self.env = {"TPM2TOOLS_TCTI": f"swtpm:path={self.socket}"}
        self._running = ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.cut_power()
        shutil.rmtree(self.state)

    def start(self):
        channels = ("--server", f"type=unixio,path={self.socket}")
        channels += ("--ctrl", f"type=unixio,path={self.socket}.ctrl")
        self._run(*channels, "--flags", "not-need-init,startup-clear")
        wait_until(self._answers)

    def start_for_qemu(self):
        self.cut_power()
        self._run("--ctrl", f"type=unixio,path={self.socket}")
        wait_until(self.socket.exists)

    def cut_power(self):
        self._running.close()
        self.socket.unlink(missing_ok=True)

    def stall(self):
        self._process.send_signal(signal.SIGSTOP)

    def restart(self):
        self.cut_power()
        self.start()

    def tool(self, *argv, **options):
        return sh(*argv, env={**os.environ, **self.env}, **options)

    def handles(self):
        kinds = ("transient", "loaded-session", "saved-session", "persistent")
        return "".join(self.tool("tpm2_getcap", f"handles-{kind}") for kind in kinds)

    def _run(self, *options):
        state = ("--tpm2", "--tpmstate", f"dir={self.state}")
        self._process = self._running.enter_context(background("swtpm", "socket", *state, *options))

    def _answers(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0


class Tang:
    def __init__(self, keys):
        need_programs("clevis", "socat", "/usr/libexec/tangd")
        keys.mkdir()
        sh("/usr/libexec/tangd-keygen", keys)
        self.port, self._keys = free_port(), keys
        signing = next(key for key in keys.iterdir() if "sign" in key.read_text())
        thumbprint = sh("jose", "jwk", "thp", "-a", "S256", "-i", signing).strip()
        self.config = {"url": f"http://127.0.0.1:{self.port}", "thp": thumbprint}
        self.options = ("--with", "clevis", "--pin", "tang", "--config", json.dumps(self.config))

    def up(self):
        return self._serve(f"/usr/libexec/tangd {self._keys}")

    def stalled(self):
        return self._serve("sleep 600")

    @contextmanager
    def _serve(self, command):
        address = f"TCP-LISTEN:{self.port},bind=127.0.0.1,reuseaddr,fork"
        with background("socat", address, f"EXEC:{command}"):
            wait_until(lambda: listening(self.port))
            yield
        wait_until(lambda: not listening(self.port))


def processes_with(marker):
    """Those whose environment has this text, as all children of a marked command do."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / "environ").read_bytes():
                found.append((entry / "cmdline").read_bytes())
        except OSError:
            continue
    return found
