import hashlib
import hmac
import shutil
import threading

import pytest

from tests.support.node import (
    CONFIG,
    ID,
    MACHINE_A,
    MACHINE_A_SWAPPED,
    MACHINE_B,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    STORES,
)
from tests.support.tpm import Swtpm

INDEX = "0x18e7077"
NV = [{"type": "dir", "path": STORES[0]}, {"type": "tpm-nv"}]
ANNOUNCEMENT = "/sys/firmware/acpi/tables/TPM2"


def identity(node):
    return node.password, node.read(ID)


def logging_tools(node, tmp_path, *tools):
    """Put the real tools behind wrappers that note each call."""
    log, directory = tmp_path / "calls", tmp_path / "bin"
    directory.mkdir()
    log.touch()
    for tool in tools:
        (directory / tool).write_text(
            f'#!/bin/sh\necho {tool} >>{log}\nexec {shutil.which(tool)} "$@"\n'
        )
        (directory / tool).chmod(0o755)
    node.env["PATH"] = f"{directory}:/usr/bin:/bin"
    return log


def test_a_wiped_node_comes_back_with_the_tpm_as_its_seed(node, tpm):
    node.configure(seed={"type": "tpm"})
    assert node.ensure().json["action"] == "derived"
    first = identity(node)
    node.ok("install")
    assert node.status().json["survives"] == {"reboot": True, "reimage": True}
    assert tpm.handles() == ""
    node.wipe()
    tpm.restart()
    tpm.tool("tpm2_clear", "-c", "p")
    node.configure(seed={"type": "tpm"})
    node.ensure()
    assert identity(node) == first


@pytest.mark.parametrize("other", ["tpm", "machine", "generation"])
def test_anything_else_gives_another_identity(node, tpm, other):
    node.configure(seed={"type": "tpm"})
    node.ensure()
    first = identity(node)
    node.wipe()
    with Swtpm() as second:
        node.env.update(second.env if other == "tpm" else {})
        node.set_machine(MACHINE_B if other == "machine" else MACHINE_A)
        node.configure(seed={"type": "tpm", "generation": int(other == "generation")})
        assert node.ensure().json["action"] == "derived"
    assert not set(identity(node)) & set(first)


def test_the_derivation_is_that_of_plain_tpm2_tools(node, tpm, tmp_path):
    attributes = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|sign"
    key = ("-g", "sha256", "-c", tmp_path / "key")
    tpm.tool("tpm2_createprimary", "-C", "e", "-G", "hmac", "-a", attributes, *key)
    seed = tpm.tool("tpm2_hmac", *key, "--hex", input=f"nodepw-agent/v1/tpm\0{MACHINE_A}\0" + "7")
    tpm.tool("tpm2_flushcontext", "-t")

    def hkdf(label):
        extracted = hmac.digest(bytes(32), bytes.fromhex(seed), hashlib.sha256)
        return hmac.digest(extracted, label.encode() + b"\1", hashlib.sha256).hex()

    node.configure(seed={"type": "tpm", "generation": 7})
    node.ensure()
    assert node.password == hkdf("nodepw-agent/v1/password")[:32]
    assert node.read(ID) == hkdf(f"nodepw-agent/v1/id\0{MACHINE_A}")[:8]


def test_later_boots_do_not_touch_the_seed(node, tpm, tmp_path):
    log = logging_tools(node, tmp_path, "tpm2_createprimary")
    node.configure(seed={"type": "tpm"})
    node.ensure()
    node.ensure()
    node.remove("/etc/rancher/node")
    assert node.ensure().json["action"] == "restored"
    assert log.read_text() == "tpm2_createprimary\n"


def test_a_seed_file_comes_before_the_tpm(node, tpm):
    node.write(SEED, SEED_TEXT)
    node.ensure()
    assert node.password == SEED_PASSWORD


def test_a_tpm_that_does_not_answer_is_waited_for(node, tpm):
    tpm.cut_power()
    node.configure(timeout=1, seed={"type": "tpm"})
    before = node.disk()
    assert "does not answer" in node.ensure(status=75).finding("seed-unavailable")["message"]
    assert node.disk() == before
    node.configure(timeout=30, stores=[])
    threading.Timer(1, tpm.start).start()
    assert node.ensure().json["action"] == "derived"


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ("password", "has a password"),
        ("tools", "tpm2-tools is not installed"),
        ("old", "1.2"),
        ("absent", "announces one"),
    ],
)
def test_a_tpm_that_can_never_serve_is_skipped_only_under_auto(node, tpm, flaw, cause):
    if flaw == "password":
        tpm.tool("tpm2_changeauth", "-c", "e", "secret")
    elif flaw == "tools":
        node.env["PATH"] = "/nonexistent"
    else:
        node.env.clear()
        node.write(
            *(
                ("/sys/class/tpm/tpm0/tpm_version_major", "1\n")
                if flaw == "old"
                else (ANNOUNCEMENT, "")
            )
        )
    node.configure(timeout=1, seed={"type": "tpm"})
    assert node.ensure(status=75).codes == ["seed-unavailable"]
    node.configure(timeout=1, stores=[])
    result = node.ensure()
    assert result.json["action"] == "generated"
    assert cause in result.finding("tpm-skipped")["message"]


def test_a_joined_diskless_node_is_told_that_the_tpm_does_not_protect_it(node, tpm, namespace):
    for place in ("/etc", "/var"):
        namespace.tmpfs(node.path(place))
    namespace.adopt(node).write(PASSWORD, "joined")
    node.configure(keep_in_firmware=False)
    node.ok("install")
    node.came_with_the_image()
    status = node.status()
    assert (status.status, status.json["survives"]) == (1, {"reboot": False, "reimage": False})
    assert status.finding("seed-not-in-use")["fix"] == status.finding("not-durable")["fix"]
    node.follow(status.finding("not-durable")["fix"])
    status = node.status()
    assert (status.status, status.json["survives"]) == (0, {"reboot": True, "reimage": True})


def test_a_derived_diskless_node_has_nothing_to_warn_of(node, tpm, namespace):
    for place in ("/etc", "/var"):
        namespace.tmpfs(node.path(place))
    namespace.adopt(node).ok("install")
    assert node.ensure().codes == []
    assert (node.status().status, node.status().codes) == (0, ["wiring-not-durable"])


def test_nv_brings_a_joined_nodes_password_back_and_is_written_once(joined, tpm, tmp_path):
    log = logging_tools(joined, tmp_path, "tpm2_nvwrite")
    joined.configure(stores=NV)
    assert joined.ensure().codes == joined.ensure().codes == []
    tpm.tool("tpm2_changeauth", "-c", "o", "an-owner-password")
    joined.wipe()
    tpm.restart()
    joined.configure(stores=NV)
    assert joined.ensure().json["action"] == "restored"
    assert identity(joined) == ("the-joined-password", "0a1b2c3d")
    assert log.read_text() == "tpm2_nvwrite\n"
    assert tpm.handles() == ""


@pytest.mark.parametrize("written", [True, False])
def test_an_index_that_is_not_ours_is_left_alone(joined, tpm, written):
    tpm.tool(
        "tpm2_nvdefine", INDEX, "-s", "512", "-a", "ownerread|ownerwrite|authread|authwrite|no_da"
    )
    if written:
        tpm.tool("tpm2_nvwrite", INDEX, "-i", "-", input="theirs".ljust(512))
    before = tpm.tool("tpm2_nvreadpublic", INDEX)
    joined.configure(stores=NV)
    assert "not ours" in joined.ensure().finding("store-unwritable")["message"]
    assert "store-unwritable" in joined.status().codes
    joined.ok("forget", "--yes")
    assert tpm.tool("tpm2_nvreadpublic", INDEX) == before
    assert not written or tpm.tool("tpm2_nvread", INDEX).strip() == "theirs"


def test_nv_alone_keeps_earlier_passwords_and_sets_aside_what_no_longer_fits(joined, tpm):
    joined.configure(stores=[{"type": "tpm-nv", "index": "0x1800100"}])
    joined.ensure()
    aside = joined.path(f"{STORES[1]}/tpm-nv.aside-1")
    for number in range(3):
        assert not aside.exists()
        joined.write(PASSWORD, f"{number}" * 150)
        joined.ensure()
    assert b"0" * 150 in aside.read_bytes()
    joined.ok("import", "--force", aside)
    assert joined.password == "1" * 150
    joined.ok("forget", "--store", "tpm-nv", "--yes")
    assert tpm.tool("tpm2_getcap", "handles-nv-index") == ""


def test_nv_that_cannot_be_read_blocks_a_new_password(node, tpm):
    node.configure(stores=NV, timeout=1, seed={"type": "none"})
    tpm.cut_power()
    assert node.ensure(status=75).codes == ["store-unavailable"]
    assert node.read(RECORDS[0]) is None


def test_a_password_too_long_for_nv_is_reported(node, tpm):
    node.configure(stores=NV)
    node.write(PASSWORD, "a" * 600)
    assert "too long" in node.ensure().finding("store-unwritable")["message"]
    assert not node.status().json["survives"]["reimage"]


def failing_tools(node, tmp_path, code, *tools):
    """As a TPM that is broken for good makes tpm2-tools behave. swtpm cannot be made to."""
    (directory := tmp_path / "broken").mkdir()
    for tool in tools:
        (directory / tool).write_text(f'#!/bin/sh\necho "Esys_Call({code}) - no" >&2; exit 1\n')
        (directory / tool).chmod(0o755)
    node.env["PATH"] = f"{directory}:/usr/bin:/bin"


@pytest.mark.parametrize(
    ("code", "tool"), [("0x70001", "tpm2_createprimary"), ("0x101", "tpm2_getcap"), ("hang", "")]
)
def test_a_tpm_that_has_not_served_by_the_deadline_is_skipped(node, tpm, tmp_path, code, tool):
    failing_tools(node, tmp_path, code, tool, "tpm2_hmac") if tool else tpm.stall()
    node.configure(timeout=1, stores=[])  # With no store, it would derive.
    result = node.ensure()
    assert (result.json["action"], result.codes) == ("generated", ["tpm-skipped"])
    assert result.finding("tpm-skipped")["severity"] == "warning"
    assert "Waiting up to 1 s" in result.stderr or not tool


def test_healing_goes_back_to_a_tpm_that_was_skipped(node, tpm, supervisor, tmp_path):
    node.configure(stores=[])
    node.ensure()
    supervisor.secrets["node-1"] = derived = node.password
    node.remove("/etc/rancher/node", "/var")
    failing_tools(node, tmp_path, "0x2CA", "tpm2_createprimary")
    node.configure(timeout=1)
    assert node.status().json["next_start"]["action"] == node.ensure().json["action"] == "generated"
    assert "seed-unavailable" in node.run("check", "--heal", "--json").codes
    del node.env["PATH"]
    assert node.ok("check", "--heal", "--json").json["healed_with"] == "seed"
    assert node.password == derived


def test_healing_tries_the_other_byte_order_of_the_uuid(node, tpm, supervisor):
    node.configure(seed={"type": "tpm"})
    node.ensure()
    supervisor.secrets["node-1"] = derived = node.password
    node.remove("/etc/rancher/node", "/var")
    node.set_machine(MACHINE_A_SWAPPED)
    node.ensure()
    assert node.password != derived
    node.ok("check", "--heal")
    assert node.password == derived


def test_one_stray_password_does_not_cost_a_diskless_node_its_real_one(node, tpm, supervisor):
    supervisor.secrets["node-1"] = "the-real-one"
    for password in ("the-real-one", "stray", None):
        node.remove("/etc/rancher/node", "/var", "/run")
        node.configure(stores=[{"type": "tpm-nv"}])
        if password:
            node.write(PASSWORD, password)
        node.ensure()
    assert node.password == "stray"
    assert node.ok("check", "--heal", "--json").json["healed_with"] == "earlier"
    assert node.password == "the-real-one"


@pytest.mark.parametrize(("index", "named"), [(INDEX, "tpm-nv"), ("0x1800100", "0x01800100")])
def test_forget_store_clears_an_index_that_is_no_longer_configured(joined, tpm, index, named):
    joined.configure(stores=[{"type": "tpm-nv", "index": index}])
    joined.ensure()
    joined.remove(CONFIG)
    assert joined.ok("forget", "--store", named, "--yes", "--json").json["cleared"]
    assert tpm.tool("tpm2_getcap", "handles-nv-index") == ""
    assert joined.password == "the-joined-password"


def test_the_index_is_made_without_the_option_that_old_tools_lack(joined, tpm, tmp_path):
    old = tmp_path / "tpm2_nvdefine"
    old.write_text(
        f'#!/bin/sh\ncase " $* " in *" -g "*) exit 2;; esac\nexec {shutil.which(old.name)} "$@"\n'
    )
    old.chmod(0o755)
    joined.configure(stores=NV)
    assert joined.ensure(env={"PATH": f"{tmp_path}:/usr/bin:/bin"}).codes == []
    assert "sha256" in tpm.tool("tpm2_nvreadpublic", INDEX)
