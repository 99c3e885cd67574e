from types import SimpleNamespace

import pytest

from tests.pod.artifacts import unpack_image
from tests.pod.host import Host
from tests.support.dist import image_archive


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    top = tmp_path_factory.mktemp("image")
    config = unpack_image(image_archive(), top)["config"]
    bundle = (top / "root/nodepw-agent.run").read_bytes()
    return SimpleNamespace(root=top / "root", config=config, bundle=bundle)


@pytest.fixture
def stopped_host(tmp_path, image):
    return Host(tmp_path, image)


@pytest.fixture
def host(stopped_host):
    with stopped_host.running() as running:
        yield running
