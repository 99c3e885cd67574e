"""`ensure` beside its yardsticks. Rounds are interleaved, so that drift hits all alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.support import node as support
from tests.support.dist import bundle
from tests.support.parts import sh
from tests.support.tpm import Swtpm

_ROUNDS = 40
_CLEVIS = "clevis decrypt, tpm2 pin"
_AGENT_CONFIG = f"""\
server: https://cp.example:9345
token: K10{"a" * 64}::server:{"b" * 32}
node-label:
  - topology.kubernetes.io/zone=a
"""
_UNIT = "[Service]\nType=notify\nEnvironmentFile=-/etc/default/%N\nExecStart=/usr/bin/rke2 agent\n"


class Case(NamedTuple):
    name: str
    argv: Sequence[object]
    yardstick: str = ""
    prepare: Callable[[], object] = lambda: None
    says: str = ""
    stdin: Path = Path(os.devnull)
    with_tpm: bool = False


class Figure(NamedTuple):
    case: Case
    milliseconds: float
    peak_mib: float


def measure() -> list[Figure]:
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as directory,
        Swtpm() as tpm,
        ExitStack() as mounts,
    ):
        top = Path(directory)
        plain = {**support.clean_environment(), "NODEPW_AGENT_UNPACK_DIR": directory}
        plain["SYSTEMD_CREDENTIAL_SECRET"] = f"{directory}/host-key"
        sealing = {**plain, **tpm.env}
        subprocess.run([bundle(), "--version"], env=plain, check=True, capture_output=True)
        cases = [
            *_yardsticks(top, sealing),
            *_boots(top / "installed", support.PROGRAM, "installed", mounts),
            *_boots(top / "bundle", str(bundle()), "bundle", mounts),
        ]
        times: dict[str, list[float]] = {case.name: [] for case in cases}
        for _ in range(_ROUNDS + 1):
            for case in cases:
                times[case.name].append(_time(case, sealing if case.with_tpm else plain))
                if case.with_tpm:
                    tpm.tool("tpm2_flushcontext", "-t")
        return [
            Figure(
                case,
                statistics.median(times[case.name][1:]) * 1000,
                _peak(case, sealing if case.with_tpm else plain),
            )
            for case in cases
        ]


def _yardsticks(top: Path, env: dict[str, str]) -> list[Case]:
    def sealed(name: str, *argv: str) -> Path:
        seed = support.SEED_TEXT.encode()
        done = subprocess.run(argv, input=seed, env=env, check=True, capture_output=True)
        (top / name).write_bytes(done.stdout)
        return top / name

    creds = sealed("creds", "systemd-creds", "encrypt", "--name=s", "--with-key=host", "-", "-")
    jwe = sealed("jwe", "clevis", "encrypt", "tpm2", "{}")
    copy = f"mkdir -p {top}/node && cp {creds} {top}/node/password && sync {top}/node/password"
    python = next(top.glob("*bundle/nodepw-agent-*/bin/python"))
    return [
        Case("bare interpreter, installed", [sys.executable, "-c", "pass"]),
        Case("bare interpreter, bundle", [python, "-I", "-S", "-c", "pass"]),
        Case("cp script, with sync", ["sh", "-c", copy]),
        Case(
            "systemd-creds decrypt, host key", ["systemd-creds", "decrypt", "--name=s", creds, "-"]
        ),
        Case(_CLEVIS, ["clevis", "decrypt"], stdin=jwe, with_tpm=True),
    ]


def _boots(top: Path, program: str, form: str, mounts: ExitStack) -> list[Case]:
    def boot(name: str, says: str, *lost: str) -> Case:
        node = support.Node(top / name)
        sh("mount", "--mkdir", "-t", "tmpfs", "tmpfs", node.path("/run"))  # As on every host.
        mounts.callback(sh, "umount", node.path("/run"))
        node.write(support.AGENT_CONFIG, _AGENT_CONFIG)
        node.write("/usr/lib/systemd/system/rke2-agent.service", _UNIT)
        node.write(f"{support.AGENT_CONFIG}.d/50-rancher.yaml", '{"node-label+": ["a=b"]}')
        node.ok("install")
        if name == "file seed":
            node.write(support.SEED, support.SEED_TEXT)
        if name == "TPM":
            node.configure(seed={"type": "tpm"})
        if "efi" in name:
            node.path(support.EFI_DIRECTORY).mkdir(parents=True)
            node.write(support.CONFIG, f"stores:\n  - path: {support.STORES[0]}\n  - type: efi\n")
        if says != "Derived":
            node.ok("ensure")
            node.has_joined_as("node-1")
            node.ok("ensure")
        if name == "name held":
            node.set_hostname("node-1.lan")
        argv = [program, "ensure", "--unit", "rke2-agent.service", "--root", node.root]
        # /run is empty at every boot.
        lost = (*lost, support.NAME_FILE, "/run/nodepw-agent.d")
        label = f"ensure, {name}, {form}"
        return Case(label, argv, _CLEVIS, lambda: node.remove(*lost), says, with_tpm=name == "TPM")

    everything = ("/etc/rancher/node", "/var")
    return [
        boot("unchanged", "unchanged"),
        boot("unchanged with efi", "unchanged"),
        boot("name held", "unchanged"),
        boot("restore", "Restored", "/etc/rancher/node"),
        boot("file seed", "Derived", *everything),
        boot("TPM", "Derived", *everything),
    ]


def _time(case: Case, env: dict[str, str], through: Sequence[str] = ()) -> float:
    case.prepare()
    with case.stdin.open() as stdin:
        argv, started = [*through, *map(str, case.argv)], time.perf_counter()
        done = subprocess.run(
            argv, env=env, stdin=stdin, capture_output=True, text=True, check=True
        )
    seconds = time.perf_counter() - started
    assert case.says in done.stdout, done
    return seconds


def _peak(case: Case, env: dict[str, str]) -> float:
    # A child inherits its parent's peak, so a small program has to be the parent.
    with tempfile.NamedTemporaryFile() as report:
        _time(case, env, ("time", "-f", "%M", "-o", report.name))
        return int(report.read()) / 1024
