import pytest

from tests.support.kubernetes import running_kubernetes


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    with running_kubernetes(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture
def cluster(api_server, tmp_path, monkeypatch):
    """An empty cluster, and a current directory for the Secrets that repair saves."""
    monkeypatch.chdir(tmp_path)
    api_server.clear()
    return api_server
