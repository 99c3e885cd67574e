import json
import uuid

import pytest

from tests.support.node import PASSWORD, RECORDS, SEED, SEED_PASSWORD, SEED_TEXT, STORES
from tests.support.parts import need_programs, need_root
from tests.support.tpm import Swtpm, processes_with

CREDS_TPM = ("--with", "systemd-creds", "--key", "tpm2")
CLEVIS_TPM = ("--with", "clevis", "--pin", "tpm2")


@pytest.fixture(autouse=True)
def tools():
    need_root()
    need_programs("systemd-creds", "clevis")


def seal(node, *options):
    path = node.write(SEED, SEED_TEXT)
    node.ok("seed", "seal", path, *options)
    assert SEED_TEXT not in node.read(SEED)
    return path.read_bytes()


def derives(node):
    node.remove(PASSWORD, *STORES)
    node.ensure()
    return node.password == SEED_PASSWORD


@pytest.mark.parametrize("options", [CREDS_TPM, CLEVIS_TPM], ids=["creds", "clevis"])
def test_a_seed_sealed_to_the_tpm_outlasts_power_cuts_and_line_ends(node, tpm, options):
    sealed = seal(node, *options).strip()
    # swtpm locks out after three power cuts that follow the use of a guarded object.
    for ending in (b"", b"\n", b"\r\n", b"\n\n", b""):
        node.write(SEED, sealed + ending)
        assert derives(node)
        assert tpm.handles() == ""
        tpm.restart()
    assert "TPM2_PT_LOCKOUT_COUNTER: 0x0" in tpm.tool("tpm2_getcap", "properties-variable")


@pytest.mark.parametrize("options", [CREDS_TPM, CLEVIS_TPM], ids=["creds", "clevis"])
def test_a_truncated_or_foreign_seal_never_gives_a_random_password(node, tpm, options):
    sealed = seal(node, *options).strip()
    node.configure(timeout=1)
    for length in (43, len(sealed) // 2, len(sealed) - 5):
        node.write(SEED, sealed[:length])
        assert "truncated" in node.ensure(status=1).finding("seed-invalid")["message"]
    node.write(SEED, sealed)
    node.configure(timeout=3)
    with Swtpm() as other:
        result = node.ensure(status=75, env=other.env)
        assert other.handles() == ""
    assert "another TPM" in result.finding("seed-unavailable")["message"]
    assert node.password is None


@pytest.mark.slow
def test_a_seed_sealed_to_the_host_key_does_not_survive_a_reimage(node):
    seal(node)
    assert node.path("/var/lib/systemd/credential.secret").exists()
    assert derives(node)
    assert "key on this disk" in node.status().finding("reimage-unprotected")["fix"]


def test_status_warns_when_the_only_copy_is_bound_to_pcrs(node, tpm):
    seal(node, *CLEVIS_TPM, "--config", '{"pcr_ids": "7"}')
    node.ensure()
    assert node.status().finding("pcr-bound")["severity"] == "info"
    node.configure(stores=[])
    node.remove(*STORES)
    assert node.status().finding("pcr-bound")["severity"] == "warning"
    seal(node, *CLEVIS_TPM)
    assert "pcr-bound" not in node.status().codes


def test_sss_opens_with_the_tpm_while_tang_is_down(node, tpm, tang):
    config = json.dumps({"t": 1, "pins": {"tpm2": {}, "tang": [tang.config]}})
    with tang.up():
        seal(node, "--pin", "sss", "--config", config)
    assert derives(node)


def test_a_failed_seal_leaves_the_file_as_it_was(node, tang):
    result = node.run("seed", "seal", node.write(SEED, SEED_TEXT), *tang.options)
    assert result.status == 1 and "unchanged" in result.stderr
    assert node.read(SEED) == SEED_TEXT


@pytest.mark.parametrize("stalled", [False, True])
def test_without_tang_a_new_node_exits_75_and_leaves_nothing(node, tang, stalled):
    with tang.up():
        seal(node, *tang.options)
        assert derives(node)
    node.remove("/etc/rancher/node", "/var")
    node.configure(timeout=2)
    before, marker = node.disk(), uuid.uuid4().hex
    with tang.stalled() if stalled else Swtpm():
        result = node.ensure(status=75, env={"MARKER": marker}, through=("timeout", "6"))
        assert processes_with(marker) == []
    assert "Tang" in result.finding("seed-unavailable")["message"]
    assert node.disk() == before


def test_a_sealed_store_hides_the_password_and_never_holds_up_a_healthy_node(joined, tang):
    sealing = {"with": "clevis", "pin": "tang", "config": tang.config}
    joined.remove(STORES[1])
    joined.configure(timeout=2, stores=[{"type": "dir", "path": STORES[0], "seal": sealing}])
    with tang.up():
        assert joined.ensure().codes == []
        before = joined.disk()
        assert [path for path, (data, _) in before.items() if b"the-joined" in data] == [PASSWORD]
        joined.ensure()
        assert joined.disk() == before
    marker = uuid.uuid4().hex
    with tang.stalled():
        result = joined.ensure(env={"MARKER": marker}, through=("timeout", "5"))
        assert (result.codes, processes_with(marker)) == (["store-unavailable"], [])
    joined.remove(PASSWORD)
    assert "seal does not open" in joined.ensure(status=75).finding("store-unavailable")["message"]
    assert joined.disk()[RECORDS[0]] == before[RECORDS[0]]
    with tang.up():
        joined.configure()  # The record says how to open it, whatever is configured now.
        joined.ensure()
    assert joined.password == "the-joined-password"


def test_a_store_sealed_by_systemd_creds_restores(joined, tpm):
    joined.configure(stores=[{"type": "dir", "path": "/state", "seal": {"with": "systemd-creds"}}])
    joined.ensure()
    joined.remove(PASSWORD, "/var")
    assert joined.ensure().json["action"] == "restored"
    assert joined.status().json["stores"][0]["sealed_with"] == "systemd-creds"


@pytest.mark.parametrize("source", ["credential", "command"])
def test_a_sealed_seed_opens_from_any_source(node, tpm, source):
    path = node.write("/run/credentials/@encrypted/nodepw-agent.seed", seal(node, *CREDS_TPM))
    node.remove(SEED)
    node.configure(
        seed={"type": source, **({"argv": ["cat", str(path)]} if source == "command" else {})}
    )
    assert derives(node)


def test_a_changed_seal_setting_is_applied(joined, tpm, tang):
    joined.remove("/var")
    with tang.up():
        for pin, config in (("tang", tang.config), ("tpm2", {})):
            seal = {"with": "clevis", "pin": pin, "config": config}
            joined.configure(timeout=5, stores=[{"path": "/state", "seal": seal}])
            joined.ensure()
    joined.remove(PASSWORD)
    assert joined.ensure().json["action"] == "restored"


def test_a_stalled_tpm_costs_a_healthy_node_neither_time_nor_its_name(joined, tpm):
    sealed = [{"path": path, "seal": {"with": "clevis", "pin": "tpm2"}} for path in ("/a", "/b")]
    joined.configure(stores=[*sealed, {"path": STORES[0]}])
    joined.ok("install")
    joined.set_hostname("node-1.lan")
    tpm.stall()
    result = joined.ensure(through=("timeout", "5"))
    assert result.codes == ["name-held", "store-unavailable", "store-unavailable"]


def test_sealing_to_another_file_overwrites_it_only_when_forced(node, tpm):
    seed, other = node.write(SEED, SEED_TEXT), node.write("/fleet.key", "ab" * 32)
    arguments = ("seed", "seal", seed, *CLEVIS_TPM, "--output", other)
    refused = node.run(*arguments)
    assert refused.status == 1 and "may hold another seed" in refused.stderr
    assert node.read("/fleet.key") == "ab" * 32
    assert f"Sealed {seed} to {other}" in node.ok(*arguments, "--force").stdout
    assert node.read(SEED) == SEED_TEXT


@pytest.mark.slow
def test_a_seed_that_cannot_be_sealed_is_left_as_it_was(node):
    result = node.run("seed", "seal", node.write(SEED, SEED_TEXT), *CLEVIS_TPM)
    assert (
        result.status == 1 and "needs a TPM" in result.stderr and "[seal-failed]" in result.stderr
    )
    assert node.read(SEED) == SEED_TEXT
