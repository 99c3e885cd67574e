import json
import re
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.node import (
    CONFIG,
    ID,
    LEFTOVER,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    STORES,
    vectors,
)
from tests.support.parts import need_programs

UNMOUNTED = {"type": "dir", "path": "/mnt/state/nodepw-agent", "mount": "/mnt/state"}


def mode(node, path):
    return stat.S_IMODE(node.path(path).stat().st_mode)


def test_a_first_start_generates_and_saves(node):
    result = node.ensure(through=("sh", "-c", 'umask 077; exec "$@"', "sh"))
    assert (result.json["action"], result.json["node_name"]) == ("generated", "node-1")
    assert re.fullmatch("[0-9a-f]{32}\n", node.path(PASSWORD).read_text())
    assert re.fullmatch("[0-9a-f]{8}", node.read(ID))
    assert [node.record(path)["password"] for path in RECORDS] == [node.password] * 2
    assert {mode(node, path) for path in (PASSWORD, ID, *RECORDS)} == {0o600}
    assert {mode(node, path) for path in STORES} == {0o700}
    assert {mode(node, path) for path in ("/var/lib/rancher", "/etc/rancher")} == {0o755}


@pytest.mark.parametrize(
    "content", [b"x", b"  two words \r\n", "pässwörd\n".encode(), b"\xff\xfe", b"a" * 4096 + b"\n"]
)
def test_any_usable_password_is_adopted_as_it_is_and_comes_back(node, content):
    node.write(PASSWORD, content, 0o644)
    before = node.disk()[PASSWORD]
    assert node.ensure().json["action"] == "adopted"
    assert node.disk()[PASSWORD] == before
    assert node.read(ID) is None
    node.remove("/etc")
    assert node.ensure().json["action"] == "restored"
    assert node.path(PASSWORD).read_bytes() == content.strip() + b"\n"


def test_an_unchanged_boot_writes_nothing(joined):
    before = joined.disk()
    assert joined.ensure().json == {"action": "unchanged", "node_name": "node-1", "findings": []}
    assert joined.disk() == before


@pytest.mark.slow
def test_an_unchanged_boot_starts_no_process_and_imports_nothing_heavy(joined, tmp_path):
    need_programs("strace")
    joined.write("/etc/rancher/rke2/config.yaml", "server: https://127.0.0.1:1\ntoken: t\n")
    trace = tmp_path / "trace"
    joined.ensure(through=("strace", "-f", "-o", trace, "-e", "trace=%process,%network,openat"))
    calls = trace.read_text()
    assert "identity.json" in calls
    assert calls.count("execve(") == 1
    assert not re.search(r"\b(clone3?|v?fork|socket)\(|/(typer|requests|cryptography)/", calls)


def test_a_changed_password_is_kept_and_the_stored_one_becomes_earlier(joined):
    joined.write(PASSWORD, "another\n")
    assert joined.ensure().codes == ["password-changed"]
    assert joined.password == "another"
    assert joined.record()["earlier"] == [{"password": "the-joined-password", "id": "0a1b2c3d"}]


def test_a_password_that_falls_off_the_earlier_list_is_kept_aside(joined):
    for number in range(5):
        joined.write(PASSWORD, f"password-{number}")
        joined.ensure()
    assert [each["password"] for each in joined.record()["earlier"]] == [
        f"password-{n}" for n in (3, 2, 1, 0)
    ]
    assert "the-joined-password" in joined.read(f"{RECORDS[0]}.aside-1")


@pytest.mark.parametrize("content", [None, b"", b"\n", b"\0" * 33, b"the-joi\0\0\0"])
def test_a_lost_or_unusable_password_is_restored(joined, content):
    joined.remove(PASSWORD, ID)
    if content is not None:
        joined.write(PASSWORD, content)
    assert joined.ensure().json["action"] == "restored"
    assert (joined.password, joined.read(ID)) == ("the-joined-password", "0a1b2c3d")
    kept = [path.read_bytes() for path in joined.path("/etc/rancher/node").glob("*.aside-*")]
    assert kept == ([content] if content and b"joi" in content else [])


def test_it_comes_back_after_everything_of_ranchers_is_removed(joined):
    joined.remove("/etc/rancher", "/var/lib/rancher")
    joined.ensure()
    assert joined.password == joined.record()["password"] == "the-joined-password"


def test_a_store_beats_the_seed(joined):
    joined.remove("/etc")
    joined.write(SEED, SEED_TEXT)
    joined.ensure()
    assert joined.password == "the-joined-password"


def test_one_record_is_enough_although_another_store_is_unavailable(joined):
    joined.remove("/etc")
    joined.configure(stores=[UNMOUNTED, {"type": "dir", "path": STORES[1]}])
    result = joined.ensure()
    assert (result.json["action"], result.codes) == ("restored", ["store-unavailable"])
    assert not joined.path("/mnt").exists()


@pytest.mark.parametrize("by_fstab", [False, True])
def test_nothing_is_invented_while_a_store_is_unavailable(node, by_fstab):
    node.write(SEED, SEED_TEXT)
    if by_fstab:
        node.write(
            "/etc/fstab", "# disks\nLABEL=root / xfs\nLABEL=data /var/lib/rancher xfs nofail\n"
        )
        node.configure(timeout=1)
    else:
        node.configure(timeout=1, stores=[{"type": "dir", "path": STORES[0]}, UNMOUNTED])
    before = node.disk()
    result = node.ensure(status=75)
    assert (result.json["action"], result.codes) == ("failed", ["store-unavailable"])
    assert "is not mounted" in result.finding("store-unavailable")["message"]
    assert node.disk() == before


def test_it_restores_as_soon_as_the_store_is_mounted(joined, namespace, tmp_path):
    joined.remove("/etc")
    joined.configure(timeout=60, stores=[UNMOUNTED])
    joined.path("/mnt/state").mkdir(parents=True)
    mount = f"mount --bind {joined.path('/var/lib')} {joined.path('/mnt/state')}"
    threading.Timer(1, namespace.sh, [mount]).start()
    result = namespace.adopt(joined).ensure()
    assert (result.json["action"], result.codes) == ("restored", [])
    assert joined.password == "the-joined-password"


@pytest.mark.parametrize("case", vectors("derivation")["node_seeds"])
def test_empty_stores_and_a_seed_derive(node, case):
    node.set_machine(case["machine"].upper())
    node.write(SEED, case["seed"])
    assert node.ensure().json["action"] == "derived"
    assert (node.password, node.read(ID)) == (case["password"], case["id"])


def test_a_seed_that_cannot_be_read_gives_75_and_a_malformed_one_1(node):
    node.configure(timeout=1, seed={"type": "file", "path": "/seed"})
    assert node.ensure(status=75).codes == ["seed-unavailable"]
    node.write("/seed", SEED_TEXT[:43])
    before = node.disk()
    assert "43 hex digits" in node.ensure(status=1).finding("seed-invalid")["message"]
    assert node.disk() == before


def test_an_existing_id_is_kept_and_one_is_made_only_when_needed(node):
    node.write(PASSWORD, "p")
    node.write("/etc/rancher/rke2/config.yaml", "with-node-id: true")
    node.configure(stores=[UNMOUNTED, {"type": "dir", "path": STORES[0]}])
    assert node.ensure().json["node_name"] is None
    assert node.read(ID) is None
    node.remove(CONFIG)
    assert node.ensure().json["node_name"] == f"node-1-{node.read(ID)}"
    node.remove(PASSWORD)
    node.write(ID, "theirs")
    assert node.ensure().json["node_name"] == "node-1-theirs"


def test_an_empty_id_comes_from_a_store(joined):
    joined.write(ID, "")
    assert joined.ensure().json["action"] == "restored"
    assert joined.read(ID) == "0a1b2c3d"


@pytest.mark.parametrize("link", ["/etc/rancher/node", PASSWORD])
def test_symlinks_are_followed_inside_the_root_and_not_replaced(joined, link):
    joined.remove(link)
    joined.path(link).symlink_to("/var/nodepw-test/target")
    joined.ensure()
    assert joined.path(link).is_symlink()
    target = "/var/nodepw-test/target" + ("" if link == PASSWORD else "/password")
    assert joined.read(target) == "the-joined-password"


def test_a_leftover_wins_over_the_file_and_neither_is_lost(node):
    node.write(PASSWORD, "in-the-file")
    node.write(LEFTOVER, "left-over\n")
    node.ensure()
    record = node.record()
    assert (record["password"], record["earlier"][0]["password"]) == ("left-over", "in-the-file")
    assert (node.password, node.read(LEFTOVER)) == ("in-the-file", "left-over")


def test_an_empty_leftover_is_removed_wherever_the_data_directory_is(joined):
    joined.write("/etc/rancher/rke2/config.yaml", "data-dir: /data")
    joined.write("/data/agent/node-password.txt", "")
    assert joined.ensure().codes == ["leftover-removed"]
    assert not joined.path("/data/agent/node-password.txt").exists()
    assert joined.password == "the-joined-password"


@pytest.mark.parametrize(
    ("content", "status"),
    [(b"a" * 5000, 0), (b"\0" * 5000, 1), (b"a" * (2 << 20), 1)],
    ids=["usable", "zeros", "huge"],
)
def test_a_password_over_the_limit_is_left_alone(joined, content, status):
    joined.write(PASSWORD, content)
    before = joined.disk()
    assert joined.ensure(status=status).codes == ["password-too-large"]
    assert joined.disk() == before


def test_eight_runs_at_once_agree_on_one_password(node):
    with ThreadPoolExecutor(8) as pool:
        actions = [result.json["action"] for result in pool.map(lambda _: node.ensure(), range(8))]
    assert sorted(actions) == ["generated"] + ["unchanged"] * 7
    assert [json.loads(node.read(path))["identity"]["earlier"] for path in RECORDS] == [[], []]
    assert node.record()["password"] == node.password


def test_an_invalid_configuration_still_restores_but_never_creates(joined):
    joined.remove("/etc")
    joined.write(CONFIG, "timeout: 5\nstoers: []\n")
    joined.write(SEED, SEED_TEXT)
    result = joined.ensure(status=1)
    assert result.json["action"] == "restored"
    assert "config.yaml, line 2" in result.finding("config-invalid")["message"]
    assert result.finding("config-invalid")["fix"] == "Did you mean `stores`?"
    joined.remove(PASSWORD, "/var")
    assert joined.ensure(status=1).codes == ["config-invalid"]
    assert joined.password is None
    joined.remove(CONFIG)
    joined.ensure()
    assert joined.password == SEED_PASSWORD


def test_the_password_is_handled_although_the_agents_configuration_is_broken(joined):
    joined.remove("/etc")
    joined.write("/etc/rancher/rke2/config.yaml", "node-name: [a")
    result = joined.ensure()
    assert (result.json["node_name"], result.codes) == (None, ["agent-config"])
    assert joined.password == "the-joined-password"
