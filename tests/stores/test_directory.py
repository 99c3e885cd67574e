import json
import os
import shlex

import pytest

from tests.support.node import (
    ID,
    MACHINE_B,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    STORES,
    run,
)
from tests.support.parts import need_programs, need_root

DAMAGE = {
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "cut": lambda data: data[:-20],
    "flipped": lambda data: data.replace(b"joined", b"joiNed"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_is_set_aside_and_the_other_restores(joined, damage):
    damaged = DAMAGE[damage](joined.path(RECORDS[0]).read_bytes())
    joined.write(RECORDS[0], damaged)
    joined.remove("/etc")
    assert joined.status().json["stores"][0]["state"] == "damaged"
    assert joined.ensure().codes == ["store-damaged"]
    assert joined.password == joined.record()["password"] == "the-joined-password"
    assert joined.path(f"{RECORDS[0]}.aside-1").read_bytes() == damaged


def test_with_both_damaged_the_stores_count_as_empty(joined):
    for path in RECORDS:
        joined.write(path, DAMAGE["cut"](joined.path(path).read_bytes()))
    joined.remove("/etc")
    result = joined.ensure()
    assert (result.json["action"], result.codes) == ("generated", ["store-damaged"] * 2)
    assert all("the-joined-password" in joined.read(f"{path}.aside-1") for path in RECORDS)


def test_a_record_from_a_newer_release_is_never_overwritten(joined):
    newer = json.dumps({"format": "nodepw-agent-record", "version": 2, "anything": "else"})
    for path in RECORDS:
        joined.write(path, newer)
    joined.configure(timeout=1)
    assert "newer release" in joined.ensure().finding("store-unavailable")["message"]
    joined.remove(PASSWORD)
    assert set(joined.ensure(status=75).codes) == {"store-unavailable"}
    assert [joined.read(path) for path in RECORDS] == [newer] * 2


def test_the_highest_serial_wins_and_the_other_password_is_kept(joined):
    old = joined.path(RECORDS[0]).read_bytes()
    joined.remove("/var")
    joined.write(PASSWORD, "second")
    joined.ensure()
    joined.write(PASSWORD, "third")
    joined.ensure()
    joined.write(RECORDS[0], old)
    joined.remove("/etc")
    joined.ensure()
    assert joined.password == "third"
    assert [each["password"] for each in joined.record()["earlier"]] == [
        "second",
        "the-joined-password",
    ]
    assert joined.record(RECORDS[0]) == joined.record(RECORDS[1])


def test_what_was_saved_while_a_store_was_away_beats_that_store(joined):
    for password in ("second", "third"):
        joined.write(PASSWORD, password)
        joined.ensure()
    joined.remove(STORES[1])
    joined.write("/etc/fstab", "LABEL=data /var/lib/rancher xfs nofail\n")
    joined.write(PASSWORD, "newest")
    joined.ensure()
    joined.remove("/etc")
    joined.ensure()
    assert joined.password == "newest"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [("mount -o remount,ro {}", "Read-only"), ("cat /dev/zero >{}/fill || true", "No space")],
)
def test_a_read_only_or_full_store_does_not_stop_the_live_file(node, namespace, spoil, cause):
    namespace.tmpfs(node.path(STORES[0]), "mode=700,size=64k")
    namespace.sh(spoil.format(node.path(STORES[0])))
    result = namespace.adopt(node).ensure()
    assert cause in result.finding("store-unwritable")["message"]
    assert node.password == node.record(RECORDS[1])["password"]
    assert {path.name for path in node.path(STORES[0]).iterdir()} <= {"fill"}


def test_a_read_only_etc_is_an_error_that_names_the_file(joined, namespace):
    joined.remove("/etc")
    namespace.tmpfs(joined.path("/etc"), "ro")
    message = namespace.adopt(joined).ensure(status=1).finding("live-unwritable")["message"]
    assert "/etc/rancher/node/" in message and "Read-only" in message


MOUNTS = {
    "tmpfs": ("mount --bind {ram} {var}", "in RAM (tmpfs"),
    "overlay": (
        "mkdir {ram}/up {ram}/work; mount -t overlay overlay "
        "-o lowerdir={var},upperdir={ram}/up,workdir={ram}/work {var}",
        "on an overlay that is in RAM",
    ),
    "loop": (
        "truncate -s 8M {ram}/disk; mkfs.ext4 -q {ram}/disk; mount -o loop {ram}/disk {var}",
        "on a loop file that is in RAM",
    ),
}


@pytest.mark.parametrize("kind", MOUNTS)
@pytest.mark.parametrize("in_ram", [True, False])
def test_a_store_is_followed_down_to_what_holds_it(node, namespace, tmp_path, kind, in_ram):
    need_programs("mkfs.ext4")
    script, reason = MOUNTS[kind]
    backing, var, disk = tmp_path / "backing", node.path("/var"), node.path("/mnt/disk")
    namespace.sh(f"mkdir -p {backing} {var} {disk} && mount --bind {disk} {disk}")
    if in_ram:
        namespace.tmpfs(backing)
    namespace.tmpfs(node.path("/etc"))
    namespace.sh(script.format(ram=backing, var=var))
    result = namespace.adopt(node).ensure()
    node.ok("install")
    node.came_with_the_image()
    status = node.status()
    assert [store["durable"] for store in status.json["stores"]] == [not in_ram] * 2
    assert status.json["survives"]["reboot"] is not in_ram
    assert status.status == int(in_ram)
    assert result.codes == (["not-durable"] if in_ram else [])
    if in_ram:
        assert reason in status.finding("not-durable")["message"]
        assert status.finding("not-durable")["fix"].startswith("/mnt/disk would do")


def test_a_template_that_kept_its_store_starts_as_a_new_node(joined):
    joined.remove("/etc")
    joined.set_machine(MACHINE_B)
    joined.set_hostname("clone")
    result = joined.ensure()
    assert result.json["action"] == "generated"
    assert joined.read(ID) != "0a1b2c3d"
    assert "the-joined-password" not in joined.read(PASSWORD) + joined.read(RECORDS[0])
    assert joined.ensure().codes == []

    claim = result.finding("foreign-identity")["fix"].partition("nodepw-agent ")[2]
    assert run(*shlex.split(claim)).status == 0
    assert (joined.password, joined.read(ID)) == ("the-joined-password", "0a1b2c3d")
    assert joined.record()["machine"] == MACHINE_B


def test_a_live_password_stays_on_another_machine_and_is_recorded_for_it(joined):
    joined.set_machine(MACHINE_B)
    assert joined.status().json["stores"][0]["state"] == "foreign"
    assert "foreign-identity" in joined.ensure().codes
    assert joined.password == joined.record()["password"] == "the-joined-password"
    assert joined.record()["machine"] == MACHINE_B


def test_binding_can_be_turned_off(joined):
    joined.remove("/etc")
    joined.set_machine(MACHINE_B)
    joined.configure(bind_to_machine=False)
    assert joined.ensure().codes == []
    assert joined.password == "the-joined-password"


@pytest.mark.parametrize(
    "uuid",
    [
        "00000000-0000-0000-0000-000000000000",
        "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF",
        "03000200-0400-0500-0006-000700080009",
    ],
)
def test_a_placeholder_uuid_is_no_machine(joined, uuid):
    joined.set_machine(uuid)
    joined.remove("/etc")
    assert joined.ensure().codes == ["machine-unknown"]
    joined.write("/sys/firmware/devicetree/base/serial-number", b"10000000ABCDEF\0")
    assert joined.status().json["machine"] == "10000000abcdef"


@pytest.mark.parametrize(
    "how", ["group", "others", pytest.param("owner", marks=pytest.mark.slow), "symlink"]
)
def test_a_store_that_another_user_could_have_written_is_refused(joined, how):
    joined.remove("/etc", STORES[1])
    joined.configure(timeout=1)
    if how == "owner":
        need_root()
        os.chown(joined.path(STORES[0]), 12345, 0)
    elif how == "symlink":
        joined.path(RECORDS[0]).rename(joined.path("/elsewhere"))
        joined.path(RECORDS[0]).symlink_to("/elsewhere")
    else:
        joined.path(STORES[0]).chmod(0o770 if how == "group" else 0o1777)
    before = joined.disk()
    message = joined.ensure(status=75).finding("store-unavailable")["message"]
    assert ("is a symlink" if how == "symlink" else "another user can write") in message
    assert joined.disk() == before


def test_a_default_store_is_the_last_resort_after_stores_has_changed(joined):
    joined.remove("/etc")
    joined.configure(stores=[{"type": "dir", "path": "/state"}])
    assert joined.ensure().codes == ["store-retired"] * 2
    assert (
        joined.password
        == joined.record("/state/identity.json")["password"]
        == "the-joined-password"
    )
    assert joined.ensure().codes == []
    joined.ok("forget", "--yes")
    assert joined.ensure().json["action"] == "generated"


@pytest.mark.parametrize(
    ("link", "status", "code"), [("node", 75, "not-mounted"), ("nodepw-agent", 1, "config-invalid")]
)
def test_nothing_is_invented_while_a_link_leads_to_a_missing_disk(node, link, status, code):
    node.write("/etc/fstab", "LABEL=state /mnt/state xfs nofail")
    node.path("/etc/rancher").mkdir()
    node.path(f"/etc/rancher/{link}").symlink_to("/mnt/state/files")
    if link == "node":
        node.configure(timeout=1)
    assert node.ensure(status=status).codes == [code]
    assert not node.path("/mnt").exists()


def test_status_promises_nothing_while_the_identity_is_out_of_sight(joined):
    joined.ok("install")
    joined.remove(PASSWORD)
    joined.write("/etc/fstab", "LABEL=var /var xfs nofail")
    status = joined.status()
    assert status.json["survives"] == {"reboot": False, "reimage": False}
    assert "in no store that can be read" in status.finding("no-password")["message"]


def test_status_warns_of_a_retired_record_that_would_beat_the_seed(joined):
    joined.configure(stores=[])
    joined.write(SEED, SEED_TEXT)
    joined.write(PASSWORD, SEED_PASSWORD)
    joined.ok("install")
    finding = joined.status().finding("store-retired")
    assert finding["severity"] == "warning" and "would be restored" in finding["message"]
    for store in STORES:
        joined.ok("forget", "--store", store, "--yes")
    joined.remove(PASSWORD)
    assert (joined.ensure().json["action"], joined.password) == ("derived", SEED_PASSWORD)


def test_a_seed_promises_no_reboot_while_a_stale_retired_record_would_beat_it(joined, namespace):
    namespace.tmpfs(joined.path("/etc"))
    namespace.adopt(joined).configure(stores=[])
    joined.write(SEED, SEED_TEXT)
    joined.write(PASSWORD, SEED_PASSWORD)
    joined.came_with_the_image()
    assert not joined.ok("install", "--json").json["survives"]["reboot"]
    joined.remove(*STORES)
    assert joined.status().json["survives"]["reboot"]


def test_a_node_in_ram_with_a_lasting_store_is_told_to_install(node, namespace):
    namespace.tmpfs(node.path("/etc"))
    namespace.adopt(node).write(PASSWORD, "joined")
    assert node.status().finding("not-durable")["fix"].startswith("nodepw-agent install")
