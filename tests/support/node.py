"""A scratch root, and the real program run against it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import in_process
from tests.support.parts import need_programs
from tests.support.pki import kubelet_certificate

PROGRAM = os.environ.get("NODEPW_TEST_PROGRAM", str(Path(sys.executable).with_name("nodepw-agent")))
VECTORS = Path(__file__).parents[1] / "vectors"

PASSWORD = "/etc/rancher/node/password"
ID = "/etc/rancher/node/id"
CONFIG = "/etc/rancher/nodepw-agent/config.yaml"
SEED = "/etc/rancher/nodepw-agent/seed"
STORES = ("/var/lib/rancher/nodepw-agent", "/var/lib/nodepw-agent")
RECORDS = tuple(f"{store}/identity.json" for store in STORES)
NAME_FILE = "/run/nodepw-agent.d/rke2-agent/node.env"
AGENT_CONFIG = "/etc/rancher/rke2/config.yaml"
CERTIFICATE = "/var/lib/rancher/rke2/agent/client-kubelet.crt"
LEFTOVER = "/var/lib/rancher/rke2/agent/node-password.txt"
MACHINE_A = "6f1c2a3b-0d4e-4f50-8a61-72839405a6b7"
MACHINE_A_SWAPPED = "3b2a1c6f-4e0d-504f-8a61-72839405a6b7"
EFI_DIRECTORY = "/sys/firmware/efi/efivars"
VARIABLE = f"{EFI_DIRECTORY}/NodepwAgent-7c1f3a52-9b0e-4d6a-8f21-5e0c6b9d4a17"
MACHINE_B = "11111111-2222-4333-8444-555555555555"

_TIMEOUT = 180
_READ_AT_STARTUP = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "OPENSSL_")

# A command of ours that a fix ends a line with, and that acts on the node.
_NODE_COMMAND = re.compile(
    r"(?<!Usage): nodepw-agent "
    r"(?:ensure|status|install|uninstall|forget|import|export|rotate|check)\b.*"
)

SEED_TEXT = bytes(range(32)).hex()
SEED_PASSWORD = "efceeccfd6d29e7c59e5c556a51e3d65"


def vectors(name):
    return json.loads((VECTORS / f"{name}.json").read_text())


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]

    def finding(self, code):
        found = [finding for finding in self.json["findings"] if finding["code"] == code]
        assert found, f"no {code} in {self.stdout}"
        return found[0]


def clean_environment():
    ambient = ("RKE2_", "K3S_", "KUBE", "TPM2TOOLS_", "SYSTEMD_", "CREDENTIALS_")
    ambient += ("PYTHONDONTWRITEBYTECODE",)  # Or each run would compile the program anew.
    own = in_process.own_environment()
    return {key: value for key, value in own.items() if not key.startswith(ambient)}


def run(*arguments, env=None, stdin="", cwd=None, through=(), child=False):
    """Run nodepw-agent as a user would. It must never end in a traceback.

    It is called in this process where that comes to the same. `child` asks for one of its own,
    as does a test of what the program imports, or of what it leaves behind when it exits.
    """
    argv = [*map(str, through), PROGRAM, *map(str, arguments)]
    if "strace" in through:
        need_programs("strace")
    whole_env = {**clean_environment(), **(env or {})}
    if child or through or _needs_a_process(arguments, env or {}):
        done = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=whole_env,
            cwd=cwd,
            timeout=_TIMEOUT,
        )
        result = Run(done.returncode, done.stdout, done.stderr)
    else:
        result = Run(*in_process.call(argv, whole_env, stdin, cwd, _TIMEOUT))
    assert "Traceback" not in result.stderr, result.stderr
    assert "internal-error" not in result.stdout + result.stderr, result.stdout + result.stderr
    return result


def _needs_a_process(arguments, env):
    return (
        "NODEPW_TEST_PROGRAM" in os.environ
        or threading.current_thread() is not threading.main_thread()
        or any(name.startswith(_READ_AT_STARTUP) for name in env)
        # One changes its namespaces. The other has threads and a kubectl that end when it exits.
        or arguments[:1] in (("pod",), ("cluster",))
    )


class Node:
    def __init__(self, root, hostname="node-1", machine=MACHINE_A):
        self.root = Path(root)
        self.files = self.root  # Where the test itself sees the root.
        self.env, self.through = {}, ()
        self.root.mkdir(parents=True, exist_ok=True)
        self.set_hostname(hostname)
        self.set_machine(machine)

    def path(self, path):
        return self.files / path.lstrip("/")

    def write(self, path, content, mode=0o600):
        target = self.path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content if isinstance(content, bytes) else content.encode())
        target.chmod(mode)
        return target

    def read(self, path):
        """The file's trimmed text, or None."""
        return self.path(path).read_text().strip() if self.path(path).exists() else None

    def remove(self, *paths):
        for target in map(self.path, paths):
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            else:
                target.unlink(missing_ok=True)

    def set_hostname(self, name):
        self.write("/proc/sys/kernel/hostname", f"{name}\n")

    def set_machine(self, machine):
        self.write("/sys/class/dmi/id/product_uuid", f"{machine}\n")

    def configure(self, **settings):
        self.write(CONFIG, json.dumps({k.replace("_", "-"): v for k, v in settings.items()}))

    @property
    def password(self):
        return self.read(PASSWORD)

    def record(self, path=RECORDS[0]):
        return json.loads(self.read(path))["identity"]

    def disk(self):
        """Every file outside /run, with enough to tell if it was written again."""
        files = (path for path in self.files.rglob("*") if path.is_file())
        return {
            "/" + str(path.relative_to(self.files)): (path.read_bytes(), path.stat().st_ino)
            for path in files
            if path.relative_to(self.files).parts[0] != "run"
        }

    def has_joined_as(self, name):
        """What the agent leaves once the server has accepted it."""
        self.write(CERTIFICATE, kubelet_certificate(name).pem)

    def came_with_the_image(self):
        """What is in RAM is older than the boot, so the next boot supplies it again."""
        self.write("/proc/stat", f"btime {int(time.time()) + 3600}")

    def wipe(self):
        """What a re-image does."""
        self.remove("/etc", "/var", "/run")

    def unit(self, name, command, *settings):
        lines = ["[Service]", f"EnvironmentFile=-/etc/default/{name}", *settings]
        self.write(
            f"/etc/systemd/system/{name}.service", "\n".join([*lines, f"ExecStart={command}"])
        )

    def run(self, *arguments, env=None, through=(), **options):
        env, through = {**self.env, **(env or {})}, (*self.through, *through)
        result = run(*arguments, "--root", self.root, env=env, through=through, **options)
        for command in _NODE_COMMAND.findall(result.stdout + result.stderr):
            assert "--root" in command, f"As printed, this would act on the build host: {command}"
        return result

    def ok(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.status == 0, result
        return result

    def follow(self, fix, **options):
        """Run the command that a fix ends with, as it is printed."""
        words = shlex.split(fix.rpartition("nodepw-agent ")[2])
        assert words[-2:] == ["--root", str(self.root)], fix
        return self.ok(*words[:-2], **options)

    def ensure(self, *arguments, status=0, **options):
        result = self.run("ensure", "--json", *arguments, **options)
        assert result.status == status, result
        return result

    def status(self, *arguments, **options):
        return self.run("status", "--json", *arguments, **options)
