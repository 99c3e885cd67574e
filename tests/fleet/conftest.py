from types import SimpleNamespace

import pytest

from tests.fleet.artifacts import unpack_image
from tests.fleet.host import Host
from tests.support.dist import image_archive
from tests.support.parts import sh


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    top = tmp_path_factory.mktemp("image")
    config = unpack_image(image_archive(), top)["config"]
    bundle = (top / "root/nodepw-agent.run").read_bytes()
    # Once for all hosts, which then need not each wait for the disk.
    sh("sh", top / "root/nodepw-agent.run", "--version", env={"NODEPW_AGENT_UNPACK_DIR": top})
    unpacked = top / "nodepw-agent-bundle"
    return SimpleNamespace(root=top / "root", config=config, bundle=bundle, unpacked=unpacked)


@pytest.fixture
def stopped_host(tmp_path, image):
    return Host(tmp_path, image)


@pytest.fixture
def host(stopped_host):
    with stopped_host.running() as running:
        yield running
