"""A shared fleet key never passes for a node's own seed, and what has no seed is said."""

import pytest

from tests.render.rendering import FLEET, OWN_SEED, rendered, with_findings, written
from tests.support.node import CONFIG, Node, run

SHARED = {"fleet_key": "key", "share_fleet_key": True}
CONFIGS = [None, "seed: {scope: fleet}", "seed: {path: /var/key, scope: fleet}"]
MISHAPS = {
    "config.yaml is replaced": lambda node: node.write(CONFIG, "seed: {type: auto}"),
    "a drop-in replaces seed": lambda node: node.write(
        f"{CONFIG}.d/90.yaml", "seed: {generation: 1}"
    ),
    "all configuration is lost": lambda node: node.remove(CONFIG, f"{CONFIG}.d"),
    "a file is invalid": lambda node: node.write(CONFIG, "sede: {"),
}


def provisioned(root, name, config):
    node, text = Node(root / name, name), rendered("cloud-init", config=config, **SHARED)
    for path, content in written(text).items():
        node.write(path, content)
    return node


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("config", CONFIGS[:2])
def test_two_nodes_never_get_one_password(tmp_path, config, mishap):
    one, other = (provisioned(tmp_path, name, config) for name in ("one", "other"))
    for node in (one, other):
        MISHAPS[mishap](node)
        node.run("ensure")
    assert one.password != other.password or (mishap, one.password) == ("a file is invalid", None)


@pytest.mark.parametrize("config", CONFIGS)
def test_the_derived_password_outlasts_a_config_yaml_that_has_lost_its_scope(tmp_path, config):
    node = provisioned(tmp_path, FLEET["name"], config)
    node.write(CONFIG, (config or "").replace("scope: fleet", "generation: 0"))
    node.ensure()
    assert node.password == FLEET["password"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "hosts whose disk is re-imaged;"),
        ({"config": "seed: {type: none}"}, "hosts whose disk is re-imaged;"),
        ({"config": "stores: [{path: /state}]"}, "that lose the stores in --config"),
        ({"config": "stores: [{type: tpm-nv}]"}, None),
        ({"config": "seed: {type: tpm}"}, None),
        ({"config": "keep-in-firmware: true"}, None),
        ({"keep_in_firmware": True}, None),
        (OWN_SEED, None),
        (SHARED, None),
    ],
)
def test_the_hosts_that_are_left_unprotected_are_named(options, said):
    finding = with_findings("butane", **options)[1].get("hosts-unprotected")
    assert said in finding.message if said else finding is None


def test_that_is_one_line_on_stderr():
    result = run("render", "cloud-init")
    (line,) = result.stderr.splitlines()
    assert result.status == 0 and "--keep-in-firmware" in line and "seed" not in line
    assert "no disk" not in line and "diskless" not in line
