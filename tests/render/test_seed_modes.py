"""Only root may read a rendered seed, on the operator's machine and on the node."""

import stat

import pytest

from tests.render.rendering import FLEET, OWN_SEED, ScriptHost, rendered, script_in
from tests.support import ignition
from tests.support.node import SEED, Node, run


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.slow
def test_ignition_makes_the_seed_and_its_directory_private(tmp_path):
    (tmp_path / "c.ign").write_text(rendered("ignition", **OWN_SEED))
    node = Node(tmp_path / "root")
    assert ignition.apply(tmp_path / "c.ign", node).returncode == 0
    assert (mode(node.path(SEED)), mode(node.path(SEED).parent)) == (0o600, 0o700)


def test_the_script_makes_the_seed_private_also_over_a_file_that_was_not(tmp_path):
    host = ScriptHost(tmp_path)
    host.write(SEED, "the image's", 0o644)
    host.shell(script_in(rendered("cloud-init", **OWN_SEED)))
    assert (host.read(SEED), mode(host.path(SEED))) == (FLEET["seed"], 0o600)


def test_cluster_api_is_told_to_make_the_script_private():
    assert "permissions: '0600'" in rendered("capi", fleet_key="key", share_fleet_key=True)


@pytest.mark.parametrize("format_", ["ignition", "cloud-init"])
def test_an_inventorys_files_and_their_directory_are_private(tmp_path, format_):
    (tmp_path / "key").write_text(FLEET["fleet_key"])
    options = ("--fleet-key", "key", "--inventory", "-", "--out", "out")
    assert run("render", format_, *options, stdin="worker-1\n", cwd=tmp_path).status == 0
    (file,) = (tmp_path / "out").iterdir()
    assert (mode(file), mode(file.parent)) == (0o600, 0o700)
