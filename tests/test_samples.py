"""The manual's samples are what the program prints, and the README's commands work."""

import hashlib
import os
import shutil

import pytest

from nodepw_agent import __version__
from tests.render.rendering import CASES
from tests.support.dist import bundle
from tests.support.manual import output_of, sample
from tests.support.node import EFI_DIRECTORY, Node, run
from tests.support.parts import sh

_REJECTED = "Node password rejected, duplicate hostname or contents of"


def test_status(joined):
    joined.unit("rke2-agent", "/usr/bin/rke2 agent")
    joined.set_hostname("worker-1")
    joined.ok("forget", "--name")
    joined.path(EFI_DIRECTORY).mkdir(parents=True)
    joined.ok("install", "--keep-in-firmware")
    printed = joined.ok("status").stdout.replace(str(joined.root), "")
    assert printed == output_of("README.md", "sudo nodepw-agent status")


def test_doctor_knows_the_error_that_the_readme_starts_with(tmp_path):
    result = run("doctor", "-", "--json", "--root", tmp_path, stdin=sample("README.md", _REJECTED))
    assert result.codes == ["rejected-cause-unknown"]


@pytest.mark.slow
def test_the_readmes_command_for_new_machines(tmp_path):
    Node(tmp_path).write(
        f"dist/nodepw-agent-{__version__}-x86_64.run", bundle().read_bytes(), 0o755
    )
    shutil.copy(CASES / "bases/k3s-node.bu", tmp_path / "node.bu")
    env = {"PATH": os.defpath, "NODEPW_AGENT_UNPACK_DIR": str(tmp_path)}
    sh("sh", "-ec", sample("README.md", "render butane"), cwd=tmp_path, env=env)
    hooked = (tmp_path / "hooked.bu").read_text()
    assert "nodepw-agent-firmware.service" in hooked and "keep-in-firmware" not in hooked
    assert hashlib.sha512(bundle().read_bytes()).hexdigest() in hooked
