import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.node import Node

os.umask(0o022)
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("repeatable")


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "root")
