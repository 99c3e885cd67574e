"""Only root may read a rendered seed, on the operator's machine and on the node."""

import stat

import pytest
import yaml

from tests.provision.rendering import FLEET, OWN_SEED, rendered
from tests.support import ignition
from tests.support.node import SEED, Node, run


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_ignition_makes_the_seed_and_its_directory_private(tmp_path):
    (tmp_path / "c.ign").write_text(rendered("ignition", **OWN_SEED))
    node = Node(tmp_path / "root")
    assert ignition.apply(tmp_path / "c.ign", node).returncode == 0
    assert (mode(node.path(SEED)), mode(node.path(SEED).parent)) == (0o600, 0o700)


def test_cloud_init_is_told_to_make_the_seed_private():
    """test_user_data.py shows that a boothook gives each file the same mode."""
    files = yaml.safe_load(rendered("cloud-init", **OWN_SEED))["write_files"]
    (seed,) = [each for each in files if each["path"] == SEED]
    assert (seed["owner"], seed["permissions"]) == ("root:root", "0600")


@pytest.mark.parametrize("format_", ["ignition", "cloud-init"])
def test_an_inventorys_files_and_their_directory_are_private(tmp_path, format_):
    (tmp_path / "key").write_text(FLEET["fleet_key"])
    options = ("--fleet-key", "key", "--inventory", "-", "--out", "out")
    assert run("render", format_, *options, stdin="worker-1\n", cwd=tmp_path).status == 0
    (file,) = (tmp_path / "out").iterdir()
    assert (mode(file), mode(file.parent)) == (0o600, 0o700)
