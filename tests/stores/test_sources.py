import re
import uuid

import pytest

from tests.support.node import (
    AGENT_CONFIG,
    ID,
    PASSWORD,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    run,
    vectors,
)
from tests.support.tpm import processes_with

FLEET = vectors("derivation")["fleet_keys"]


def test_seed_new_prints_a_fresh_seed():
    first, second = (run("seed", "new").stdout for _ in range(2))
    assert re.fullmatch("[0-9a-f]{64}\n", first) and first != second


@pytest.mark.parametrize("case", FLEET)
def test_a_fleet_key_gives_the_same_on_a_laptop_and_on_the_node(node, case):
    key, generation = node.write(SEED, case["fleet_key"]), case["generation"]
    derived = run("seed", "derive", "--fleet-key", key, case["name"], "--generation", generation)
    assert derived.stdout == case["seed"] + "\n"
    node.set_hostname(case["name"])
    node.write(AGENT_CONFIG, "with-node-id: true")
    node.configure(seed={"type": "file", "scope": "fleet", "generation": generation})
    assert node.ensure().json["node_name"] == f"{case['name'].lower()}-{node.read(ID)}"
    assert node.password == case["password"]


def test_seed_derive_refuses_what_is_no_name(node):
    result = run("seed", "derive", "--fleet-key", node.write(SEED, SEED_TEXT), "worker 1")
    assert (result.status, result.stdout) == (2, "") and "not a valid node name" in result.stderr


def test_a_fleet_node_waits_for_its_key_and_for_its_name(node):
    node.configure(timeout=1, seed={"scope": "fleet"})
    assert "no such file" in node.ensure(status=75).finding("seed-unavailable")["message"]
    node.write(SEED, SEED_TEXT)
    node.write(AGENT_CONFIG, "node-name: [")
    assert node.ensure(status=75).codes == ["agent-config", "seed-unavailable"]


@pytest.mark.parametrize(
    "directory", ["/run/credentials/@system", "/etc/credstore", "/usr/lib/credstore.encrypted"]
)
def test_a_credential_comes_before_the_file(node, directory):
    node.write(f"{directory}/nodepw-agent.seed", SEED_TEXT)
    node.write(SEED, "f" * 64)
    node.ensure()
    assert (node.password, node.status().json["seed"]["type"]) == (SEED_PASSWORD, "credential")


def test_type_none_ignores_a_seed_and_type_credential_insists(node):
    node.write(SEED, SEED_TEXT)
    node.configure(timeout=1, seed={"type": "credential"})
    assert "no systemd credential" in node.ensure(status=75).finding("seed-unavailable")["message"]
    node.configure(seed={"type": "none"})
    assert node.ensure().json["action"] == "generated"


def test_a_command_is_given_the_base_name(node):
    node.write("/seeds/node-1.key", SEED_TEXT)
    node.configure(seed={"type": "command", "argv": ["cat", f"{node.root}/seeds/{{node}}.key"]})
    node.ensure()
    assert node.password == SEED_PASSWORD


@pytest.mark.parametrize(
    ("script", "status", "cause"),
    [
        ("exit 3", 75, "exited with 3"),
        ("sleep 600 & trap '' TERM; wait", 75, "in time"),
        ("echo nope", 1, "neither"),
        ("yes", 1, "64 KiB"),
    ],
)
def test_a_command_that_fails_leaves_nothing_behind(node, script, status, cause):
    node.configure(timeout=1, seed={"type": "command", "argv": ["sh", "-c", script]})
    before, marker = node.disk(), uuid.uuid4().hex
    result = node.ensure(status=status, env={"MARKER": marker}, through=("timeout", "5"))
    assert cause in result.json["findings"][0]["message"]
    assert (node.disk(), processes_with(marker)) == (before, [])
    node.write(PASSWORD, "joined")
    assert node.ensure(through=("timeout", "5")).codes == []


def test_a_seed_does_not_protect_an_adopted_password(joined):
    joined.write(SEED, SEED_TEXT)
    joined.ok("install")
    status = joined.status()
    assert (status.status, status.json["survives"]["reimage"]) == (0, False)
    assert "rotate" in status.finding("seed-not-in-use")["fix"]
    joined.write(PASSWORD, SEED_PASSWORD)
    assert joined.status().json["survives"]["reimage"]
    joined.write(AGENT_CONFIG, "with-node-id: true")
    assert "id is not the one" in joined.status().finding("seed-not-in-use")["message"]
