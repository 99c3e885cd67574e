"""A node that an earlier release set up is the same node under this one, and after a rollback."""

import json
import sys

import pytest

from tests.support.dist import RELEASES, source_of
from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    EFI_DIRECTORY,
    PASSWORD,
    SEED,
    SEED_TEXT,
    clean_environment,
)
from tests.support.parts import sh
from tests.support.pki import kubelet_certificate

LOSSES = [(), ("/etc/rancher/node",), ("/etc/rancher/node", "/var")]


@pytest.fixture(scope="module")
def earlier_hook(request, tmp_path_factory):
    source = source_of(request.param, tmp_path_factory.mktemp("earlier"))
    program = (sys.executable, "-m", "nodepw_agent")
    assert sh(*program, "--version", cwd=source).split()[-1] == request.param

    def ensure(node):
        command = (*node.through, *program, "ensure", "--json", "--root", node.root)
        env = {**clean_environment(), **node.env, "PYTHONPATH": str(source)}
        return json.loads(sh(*command, cwd=source, env=env))

    return ensure


@pytest.mark.slow
@pytest.mark.parametrize("agent_config", ["", "with-node-id: true"])
@pytest.mark.parametrize(
    ("earlier_hook", "has", "settings"),
    [
        ("0.1.0", "tpm", {"stores": [{"path": "/var/state"}, {"type": "tpm-nv"}]}),
        ("0.2.0", "uefi", {"keep_in_firmware": True}),
        ("0.2.0", "tpm", {"keep_in_firmware": True}),
        ("0.2.0", "seed", {"keep_in_firmware": True}),
        ("0.3.0", "uefi", {"keep_in_firmware": True}),
        ("0.3.0", "tpm", {"keep_in_firmware": True}),
    ],
    indirect=["earlier_hook"],
)
def test_through_every_loss_and_a_change_of_domain(
    node, request, earlier_hook, has, settings, agent_config
):
    if has == "tpm":
        request.getfixturevalue("tpm")
    node.path(EFI_DIRECTORY).mkdir(parents=True)
    node.write(*((SEED, SEED_TEXT) if has == "seed" else (PASSWORD, "joined")))
    node.write(AGENT_CONFIG, agent_config)
    node.configure(**settings)
    name, password = earlier_hook(node)["node_name"], node.password
    node.set_hostname("node-1.lan")
    for lost in LOSSES:
        for ensure in (lambda node: node.ensure().json, earlier_hook):
            node.write(CERTIFICATE, kubelet_certificate(name).pem)
            node.remove("/run", *lost)
            assert (ensure(node)["node_name"], node.password) == (name, password), lost


@pytest.mark.parametrize("earlier_hook", RELEASES, indirect=True)
def test_an_earlier_release_opens_a_stopgap(node, tpm, earlier_hook):
    node.configure(keep_in_firmware=True, timeout=1)
    tpm.cut_power()
    node.ensure()
    password = node.password
    assert node.record()["stopgap"]
    node.remove(PASSWORD)
    node.configure()
    assert (earlier_hook(node)["action"], node.password) == ("restored", password)


@pytest.mark.parametrize("agent_config", ["", "with-node-id: true"])
@pytest.mark.parametrize("earlier_hook", RELEASES, indirect=True)
def test_a_diskless_tpm_node_is_the_same_with_no_server_to_ask(
    diskless, tpm, earlier_hook, agent_config
):
    def upgraded(node):
        return node.ensure().json

    starts = []
    for ensure in (earlier_hook, upgraded, upgraded, earlier_hook):
        diskless.reboot()
        diskless.write(AGENT_CONFIG, agent_config)
        starts.append((ensure(diskless)["node_name"], diskless.password))
    assert len(set(starts)) == 1


@pytest.mark.parametrize("earlier_hook", RELEASES, indirect=True)
def test_a_node_whose_password_was_derived_heals_after_a_reimage(
    node, tpm, supervisor, earlier_hook
):
    assert earlier_hook(node)["action"] == "derived"
    supervisor.secrets["node-1"] = derived = node.password
    assert (node.ensure().json["action"], node.password) == ("unchanged", derived)
    node.remove("/etc/rancher/node", "/var", "/run")
    assert node.ensure().json["action"] == "generated"
    assert node.ok("check", "--heal", "--unattended", "--json").json["healed_with"] == "seed"
    node.remove(PASSWORD)
    assert (earlier_hook(node)["action"], node.password) == ("restored", derived)


@pytest.mark.parametrize("earlier_hook", RELEASES, indirect=True)
def test_an_earlier_release_restores_what_this_one_made(node, tpm, earlier_hook):
    stores = [{"path": "/var/state"}, {"type": "tpm-nv"}]
    node.configure(stores=stores)
    node.ensure()
    password = node.password
    assert node.record("/var/state/identity.json")["provisional"]
    for lost in ([PASSWORD], [PASSWORD, "/var"]):
        node.remove(*lost)
        assert (earlier_hook(node)["action"], node.password) == ("restored", password)
