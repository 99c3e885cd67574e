"""With no configuration: a diskless node keeps its password, and a disk borrows none."""

import shlex
import shutil

import pytest

from nodepw_agent.stores import nv_record
from tests.support.node import (
    AGENT_CONFIG,
    CONFIG,
    EFI_DIRECTORY,
    ID,
    MACHINE_B,
    NAME_FILE,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    STORES,
    VARIABLE,
    Node,
)
from tests.support.parts import sh

MACHINE_C = "33333333-2222-4333-8444-555555555555"
WITH_ID = "with-node-id: true\n"


def with_uefi(node):
    node.path(EFI_DIRECTORY).mkdir(parents=True, exist_ok=True)
    return node


def in_variable(node):
    return nv_record.decode(node.path(VARIABLE).read_bytes()[4:])


def reimage(node, hostname, agent_config=""):
    node.wipe()
    node.set_hostname(hostname)
    node.write(AGENT_CONFIG, agent_config)


def clone(template, directory, machine):
    copy = Node(shutil.copytree(template.root, directory), machine=machine)
    copy.remove("/run")
    return copy


# No disk


@pytest.mark.parametrize("had_joined", [False, True])
@pytest.mark.parametrize("firmware", ["uefi", "tpm"])
def test_a_diskless_node_keeps_its_password(diskless, request, firmware, had_joined):
    request.getfixturevalue("tpm") if firmware == "tpm" else with_uefi(diskless)
    if had_joined:
        diskless.write(PASSWORD, "joined")
    diskless.ok("install")
    diskless.came_with_the_image()
    assert diskless.ensure().codes == []
    assert diskless.status().json["survives"] == {"reboot": True, "reimage": True}
    password = diskless.password
    diskless.reboot()
    assert (diskless.ensure().json["action"], diskless.password) == ("restored", password)


def test_with_no_firmware_either_it_says_so_at_once_with_the_ways_that_work(diskless):
    finding = diskless.ensure().finding("not-durable")
    assert finding["severity"] == "warning" and "no TPM or UEFI" in finding["message"]
    assert all(way in finding["fix"] for way in ("`stores", "seed", "`autoRepair`"))


@pytest.mark.parametrize("settings", ["keep-in-firmware: false", "stores: [{path: /var/x}]"])
def test_a_diskless_node_writes_no_firmware_against_its_settings(diskless, settings):
    with_uefi(diskless).write(CONFIG, settings)
    assert "not-durable" in diskless.ensure().codes
    assert not diskless.path(VARIABLE).exists()


def test_a_disk_that_is_late_is_not_taken_for_none(diskless):
    with_uefi(diskless).write("/etc/fstab", "LABEL=state /var/lib xfs defaults\n")
    diskless.write(PASSWORD, "joined")
    assert "store-unavailable" in diskless.ensure().codes
    assert not diskless.path(VARIABLE).exists()


@pytest.mark.parametrize("evidence", [None, "certificate", "check"])
def test_a_diskless_node_holds_its_name_once_it_has_joined(diskless, supervisor, evidence):
    with_uefi(diskless).write(AGENT_CONFIG, f"server: {supervisor.url}\ntoken: {supervisor.token}")
    diskless.ensure()
    if evidence == "certificate":
        diskless.has_joined_as("node-1")
        diskless.configure(heal=False)
        diskless.ok("check", "--heal", "--unattended")
        assert supervisor.requests == []
    elif evidence == "check":
        diskless.ok("check")
    diskless.reboot()
    diskless.set_hostname("node-1.lan")
    assert diskless.ensure().json["node_name"] == ("node-1" if evidence else "node-1.lan")


def test_a_diskless_tpm_node_rotates_and_its_next_owner_gets_no_password_of_its(diskless, tpm):
    diskless.ensure()
    derived = diskless.password
    staged = diskless.ok("rotate").stdout.strip()
    assert diskless.ok("hash", "--verify", staged, "--json").json["matches"] == "standby"
    diskless.reboot()
    diskless.set_hostname("other-7")
    assert diskless.ensure().json["action"] == "generated" and diskless.password != derived


# A disk


def test_a_host_with_a_disk_takes_nothing_from_its_board_and_writes_nothing_there(node, tpm):
    passwords = set()
    for _ in range(2):
        reimage(with_uefi(node), "node-1")
        node.ok("install")
        assert node.ensure().json["action"] == "generated"
        passwords.add(node.password)
    assert node.status().json["survives"] == {"reboot": True, "reimage": False}
    assert len(passwords) == 2 and not node.path(VARIABLE).exists()
    assert tpm.tool("tpm2_getcap", "handles-nv-index") == ""
    assert "seed-remains" not in node.ok("forget", "--yes", "--json").codes


def test_the_tpm_derives_where_keep_in_firmware_can_write_nothing(node, tpm):
    tpm.tool("tpm2_changeauth", "-c", "o", "secret")
    node.configure(keep_in_firmware=True)
    assert node.ensure().json["action"] == "derived"
    with_uefi(node).wipe()
    node.configure(keep_in_firmware=True)
    assert node.ensure().json["action"] == "generated"


def test_firmware_gives_no_password_for_another_name_until_the_server_says_so(joined, supervisor):
    agent_config = joined.read(AGENT_CONFIG)
    with_uefi(joined).ok("install", "--keep-in-firmware")
    reimage(joined, "other-7", agent_config)
    assert joined.ensure().json["action"] == "generated"
    on_disk = [path for path, (data, _) in joined.disk().items() if b"the-joined-password" in data]
    assert on_disk == [VARIABLE]
    supervisor.secrets["other-7"] = "the-joined-password"
    joined.ok("check", "--heal")
    assert joined.password == "the-joined-password"


def test_firmware_that_a_node_restored_from_is_kept_up(joined, supervisor):
    agent_config = f"{joined.read(AGENT_CONFIG)}\n{WITH_ID}"
    joined.write(AGENT_CONFIG, agent_config)
    with_uefi(joined).ok("install", "--keep-in-firmware")
    reimage(joined, "node-1", agent_config)
    name = joined.ensure().json["node_name"]
    supervisor.secrets[name] = joined.ok("rotate").stdout.strip()
    joined.ok("check", "--heal")
    assert joined.status().json["stores"][2]["configured"] is False
    reimage(joined, "node-1", agent_config)
    assert joined.ensure().json["node_name"] == name == "node-1-0a1b2c3d"
    assert supervisor.accepts(name, joined.password)
    joined.write(PASSWORD, "by-hand")
    joined.ensure()
    assert in_variable(joined).password == "by-hand"


def test_rotate_never_goes_back_to_a_password_that_the_node_has_had(node, supervisor):
    node.write(SEED, SEED_TEXT)
    node.ok("install")
    node.ensure()
    had = [node.password]
    for _ in range(2):
        staged = node.ok("rotate", "--json")
        assert "random" in staged.finding("seed-not-in-use")["message"]
        supervisor.secrets["node-1"] = staged.json["hash"]
        node.ok("check", "--heal")
        had.append(node.password)
    assert had[0] == SEED_PASSWORD and len(set(had)) == 3
    assert "replace the seed" in node.status().finding("seed-not-in-use")["fix"]


def test_with_no_lasting_store_rotate_needs_a_new_seed(node):
    node.write(SEED, SEED_TEXT)
    node.configure(stores=[])
    node.ensure()
    assert "generation" in node.run("rotate", "--json").finding("seed-already-live")["fix"]


# An identity that has not joined


@pytest.mark.parametrize("first", ["ensure", "install"])
def test_the_clones_of_a_template_that_never_joined_are_new_nodes(node, tmp_path, first):
    node.write(AGENT_CONFIG, WITH_ID)
    names, passwords = {node.ensure().json["node_name"]}, {node.password}
    for machine in (MACHINE_B, MACHINE_C):
        copy = clone(node, tmp_path / machine, machine)
        assert copy.status().json["next_start"]["action"] == "generated"
        copy.ok(first)
        names.add(copy.ensure().json["node_name"])
        passwords.add(copy.password)
        assert copy.ensure().json["action"] == "unchanged"
        assert copy.record(f"{RECORDS[0]}.aside-1")["password"] == node.password
    assert len(names) == len(passwords) == 3


def test_a_clone_keeps_what_the_operator_put_in_the_template(node, tmp_path):
    node.write(AGENT_CONFIG, WITH_ID)
    node.write(PASSWORD, "provisioned")
    node.ensure()
    copy = clone(node, tmp_path / "with a password", MACHINE_B)
    copy.ensure()
    assert copy.password == "provisioned" and copy.read(ID) not in (None, node.read(ID))

    reimage(node, "node-1", WITH_ID)
    node.write(ID, "rack4")
    node.ensure()
    copy = clone(node, tmp_path / "with an id", MACHINE_B)
    assert copy.ensure().json["node_name"] == "node-1-rack4" and copy.password != node.password


@pytest.mark.parametrize("evidence", ["certificate", "check"])
def test_a_disk_that_has_joined_keeps_its_password_in_another_machine(
    node, supervisor, tmp_path, evidence
):
    node.ensure()
    node.has_joined_as("node-1") if evidence == "certificate" else node.ok("check")
    moved = clone(node, tmp_path / "moved", MACHINE_B)
    assert (moved.ensure().json["action"], moved.password) == ("adopted", node.password)


@pytest.mark.parametrize("is_adopted", [False, True])
def test_a_refused_machine_that_is_renamed_asks_under_its_new_name(node, supervisor, is_adopted):
    supervisor.secrets["node-1"] = "the-first-machines"
    node.ok("install")
    if is_adopted:
        node.write(PASSWORD, "its-own")
    node.ensure()
    assert (node.read(NAME_FILE) is not None) == is_adopted, "a running agent follows a rename"
    assert node.run("check").status == 1
    node.remove("/run")
    node.set_hostname("node-1.site-b")
    assert node.ensure().json["node_name"] == "node-1.site-b"
    node.ok("check")
    node.set_hostname("localhost")
    assert node.ensure().json["node_name"] == "node-1.site-b"


def test_a_refused_node_that_has_a_certificate_keeps_its_name(joined, supervisor):
    supervisor.secrets["node-1"] = "another"
    joined.has_joined_as("node-1")
    assert joined.run("check").status == 1
    joined.set_hostname("node-1.lan")
    assert joined.ensure().json["node_name"] == "node-1"


# Deleting


@pytest.mark.parametrize("has_started", [False, True])
def test_after_a_board_swap_forget_saved_keeps_the_password_that_the_server_knows(
    joined, supervisor, has_started
):
    supervisor.secrets["node-1"] = "the-joined-password"
    joined.remove("/etc/rancher/node")
    joined.set_machine(MACHINE_B)
    if has_started:
        joined.ensure()
    before = joined.disk()
    refused = joined.run("forget", "--saved", "--yes", "--json")
    assert (refused.status, joined.disk()) == (1, before)
    joined.follow(refused.finding("foreign-identity")["fix"].splitlines()[0])
    joined.ok("check")
    joined.ok("forget", "--saved", "--yes")
    assert joined.password == "the-joined-password"


@pytest.mark.parametrize("is_that_node", [True, False])
def test_being_accepted_under_a_new_id_does_not_let_forget_saved_delete_the_old_one(
    joined, supervisor, is_that_node
):
    joined.write(AGENT_CONFIG, f"{joined.read(AGENT_CONFIG)}\n{WITH_ID}")
    joined.ensure()
    joined.ok("check")
    joined.remove("/etc/rancher/node")
    joined.set_machine(MACHINE_B)
    joined.ensure()
    joined.ok("check")
    assert len(supervisor.secrets) == 2
    before = joined.disk()
    refused = joined.run("forget", "--saved", "--yes", "--json")
    assert (refused.status, joined.disk()) == (1, before)
    claim, give_up = refused.finding("foreign-identity")["fix"].splitlines()
    if is_that_node:
        joined.follow(claim)
        joined.ok("check")
    else:
        for store in STORES:
            joined.follow(give_up.replace("PLACE", f"{store}/"), stdin="y\n")
    joined.ok("forget", "--saved", "--yes")
    assert (joined.password == "the-joined-password") == is_that_node


def test_forget_saved_guards_a_password_that_was_set_aside(joined):
    joined.write(f"{PASSWORD}.aside-1", "the-one-before")
    assert joined.run("forget", "--saved", "--yes", "--json").codes == ["password-changed"]


@pytest.mark.slow
def test_forget_killed_at_any_step_leaves_no_old_id_with_a_new_password(joined, tmp_path):
    from tests.robustness.faults import calls_under, tracing

    joined.write(AGENT_CONFIG, WITH_ID)
    shutil.copytree(joined.root, tmp_path / "before")
    joined.ok("forget", "--yes", through=tracing(tmp_path / "trace"))
    calls = calls_under(joined.root, tmp_path / "trace")
    assert [call for call in calls if call.paths[0] == ID]
    for call in calls:
        joined.wipe()
        shutil.copytree(tmp_path / "before", joined.root, dirs_exist_ok=True)
        assert joined.run("forget", "--yes", through=call.killed()).status == -9
        joined.ensure()
        assert joined.read(ID) != "0a1b2c3d" or joined.password == "the-joined-password", call


# The join token


def holding(node, text):
    return sorted(path for path, (data, _) in node.disk().items() if text.encode() in data)


@pytest.mark.parametrize("linked", [False, True])
def test_a_password_file_that_is_the_token_file_is_neither_saved_nor_changed(
    node, supervisor, linked
):
    token_file = "/etc/token" if linked else PASSWORD
    with_uefi(node).write(PASSWORD, supervisor.token)
    node.path("/etc/token").symlink_to(PASSWORD)
    node.write(AGENT_CONFIG, f"server: {supervisor.url}\ntoken-file: {token_file}\n")
    export = Node(node.root.parent / "other")
    export.ensure()
    before = node.disk()[PASSWORD]
    node.ok("install", "--keep-in-firmware")
    assert node.ensure().codes == ["password-is-token"]
    for words in (["rotate"], ["import", "--force", export.path(RECORDS[0])]):
        refused = node.run(*words, "--json")
        assert (refused.status, refused.codes) == (1, ["password-is-token"])
    node.ok("forget", "--yes")
    assert node.disk()[PASSWORD] == before and holding(node, supervisor.token) == [PASSWORD]

    copy, setting, rotate = node.status().finding("password-is-token")["fix"].splitlines()
    sh(*shlex.split(copy.partition(": ")[2]))
    node.write(AGENT_CONFIG, f"server: {supervisor.url}\n{setting.split('`')[1]}\n")
    node.ensure()
    assert not node.path(VARIABLE).exists()
    supervisor.secrets["node-1"] = node.follow(rotate).stdout.strip()
    node.ok("check", "--heal")
    assert in_variable(node).password == node.password != supervisor.token
    assert VARIABLE not in holding(node, supervisor.token)


def test_no_password_is_made_up_for_a_token_file_that_is_yet_to_come(node):
    node.write(AGENT_CONFIG, f"token-file: {PASSWORD}")
    assert node.ensure().codes == ["password-is-token"]
    assert node.password is None and not node.path(STORES[0]).exists()


# "Re-image: yes"


@pytest.mark.parametrize("product", ["OpenShift Virtualization", "OpenShift virtualization"])
def test_openshift_virtualization_may_discard_firmware(joined, product):
    joined.write("/sys/class/dmi/id/sys_vendor", "Red Hat\n")
    joined.write("/sys/class/dmi/id/product_name", f"{product}\n")
    result = with_uefi(joined).ok("install", "--keep-in-firmware", "--json")
    assert not result.json["survives"]["reimage"]
    assert "OpenShift Virtualization discards" in result.finding("reimage-unprotected")["message"]


@pytest.mark.parametrize(
    ("setting", "survives"),
    [("", False), ("server: https://first:9345", True), ("datastore-endpoint: https://db", True)],
)
def test_a_first_server_would_found_a_new_cluster(joined, setting, survives):
    joined.unit("rke2-server", "/usr/bin/rke2 server")
    joined.write(AGENT_CONFIG, setting)
    result = with_uefi(joined).ok("install", "--keep-in-firmware", "--json")
    assert result.json["survives"]["reimage"] is survives
    assert ("found a new cluster" in result.stdout) is not survives


def test_a_diskless_node_can_move_away_from_the_token(diskless, supervisor):
    node = with_uefi(diskless)
    node.write(AGENT_CONFIG, f"server: {supervisor.url}\ntoken: {supervisor.token}")
    node.write(PASSWORD, supervisor.token)
    node.ensure()
    supervisor.secrets["node-1"] = node.ok("rotate").stdout.strip()
    assert supervisor.token.encode() not in node.path(VARIABLE).read_bytes()
    node.ok("check", "--heal")
    password = node.password
    node.reboot()
    node.ensure()
    assert node.password == password != supervisor.token
    assert supervisor.token.encode() not in node.path(VARIABLE).read_bytes()


def test_a_stopgap_that_the_server_accepts_goes_into_the_other_firmware(diskless, supervisor, tpm):
    def boot():
        with_uefi(diskless).reboot()
        diskless.configure(timeout=1)
        diskless.write(AGENT_CONFIG, f"server: {supervisor.url}\ntoken: {supervisor.token}")
        return diskless.ensure()

    tpm.cut_power()
    assert "forget --name" in boot().finding("not-durable")["fix"]
    assert not diskless.path(VARIABLE).exists()
    diskless.ok("check", "--unattended")
    password = diskless.password
    assert boot().json["action"] == "restored" and diskless.password == password


def test_a_renamed_template_is_still_one(node, tmp_path):
    node.ensure()
    node.set_hostname("template-2")
    node.ok("forget", "--name")
    copy = clone(node, tmp_path / "clone", MACHINE_B)
    assert copy.ensure().json["action"] == "generated" and copy.password != node.password


def test_a_template_without_its_records_is_told_to_forget_the_rest(node):
    node.ensure()
    node.follow(
        node.ok("forget", "--saved", "-y", "--json").finding("machine-unknown")["fix"], stdin="y"
    )
    assert node.password is None


def test_a_node_that_its_cloud_names_cannot_heal_and_so_still_derives(node, tpm):
    passwords = set()
    for _ in range(2):
        reimage(node, "ip-10-0-0-1", "cloud-provider-name: aws\n")
        assert node.ensure().json["action"] == "derived"
        passwords.add(node.password)
    assert len(passwords) == 1


def test_no_rotation_leaves_an_id_with_its_old_password_in_firmware(joined):
    with_uefi(joined).write(AGENT_CONFIG, WITH_ID)
    joined.ok("install", "--keep-in-firmware")
    reimage(joined, "node-1", WITH_ID)
    joined.configure(keep_in_firmware=False)
    assert joined.ensure().json["action"] == "restored"
    refusal = joined.run("rotate", "--json").finding("store-retired")
    assert "locked out" in refusal["message"] and not joined.record()["standby"]
    joined.follow(refusal["fix"], stdin="y")
    joined.ok("rotate")


def test_a_first_server_with_its_datastore_in_ram_survives_no_reboot(diskless):
    with_uefi(diskless).unit("rke2-server", "/usr/bin/rke2 server")
    diskless.write(PASSWORD, "joined")
    installed = diskless.ok("install", "--json")
    assert installed.json["survives"] == {"reboot": False, "reimage": False}
    assert "would found a new cluster" in installed.finding("not-durable")["message"]


def test_forget_takes_a_silent_tpm_for_no_seed(joined, tpm):
    joined.ok("install", "--keep-in-firmware")
    tpm.cut_power()
    assert joined.run("forget", "-y", "--json").codes == ["store-unavailable"]
