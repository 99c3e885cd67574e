import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support.namespace import mount_namespace
from tests.support.node import AGENT_CONFIG, ID, PASSWORD, Node
from tests.support.parts import sh
from tests.support.supervisor import Supervisor
from tests.support.tpm import Swtpm, Tang

pytest_plugins = ["tests.support.tiers"]

os.umask(0o022)
# The program can tell a disk from RAM, and a scratch root stands for a disk.
if sh("stat", "--file-system", "--format=%T", tempfile.gettempdir()).strip() in ("tmpfs", "ramfs"):
    os.environ["TMPDIR"] = tempfile.tempdir = "/var/tmp"
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("repeatable")


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "root")


@pytest.fixture
def joined(node):
    """A node whose agent made its own password, which the hook has since adopted."""
    node.write(PASSWORD, "the-joined-password\n")
    node.write(ID, "0a1b2c3d\n")
    assert node.ensure().json["action"] == "adopted"
    return node


@pytest.fixture
def namespace():
    with mount_namespace() as made:
        yield made


@pytest.fixture
def diskless(node, namespace):
    """A node whose /etc and /var are in RAM. `reboot` empties them."""

    def reboot():
        for place in ("/etc", "/var", "/run"):
            namespace.tmpfs(node.root / place[1:])

    reboot()
    node.reboot = reboot
    return namespace.adopt(node)


@pytest.fixture
def tpm(node):
    with Swtpm() as started:
        node.env.update(started.env)
        yield started


@pytest.fixture
def tang(tmp_path):
    return Tang(tmp_path / "tang")


@pytest.fixture
def supervisor(node, tmp_path):
    with Supervisor(tmp_path).serving() as started:
        node.write(AGENT_CONFIG, f"server: {started.url}\ntoken: {started.token}\n")
        yield started
