"""A board outlives its installations, and a disk its boards. Neither makes it another Node."""

import shlex
import shutil
import threading

import pytest

from nodepw_agent.identity import derive_identity, derive_node_seed
from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    CONFIG,
    EFI_DIRECTORY,
    MACHINE_A_SWAPPED,
    MACHINE_B,
    NAME_FILE,
    PASSWORD,
    PROGRAM,
    RECORDS,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    VARIABLE,
    Node,
)
from tests.support.parts import need_programs
from tests.support.pki import kubelet_certificate

NO_TOOLS = {"PATH": "/nonexistent"}


def live_as(node, name, **settings):
    """The board is given a new image, and joins."""
    node.path(EFI_DIRECTORY).mkdir(parents=True, exist_ok=True)
    reimage(node, name, keep_in_firmware=True, **settings)
    name = node.ensure().json["node_name"]
    node.has_joined_as(name)
    node.ensure()
    return name


def reimage(node, hostname, agent_config="", **settings):
    node.wipe()
    node.set_hostname(hostname)
    node.configure(**{"timeout": 1, **settings})
    node.write(AGENT_CONFIG, agent_config)


def test_a_late_name_is_waited_for_before_the_board_may_hold_its_old_one(node):
    live_as(node, "w1")
    reimage(node, "localhost", keep_in_firmware=True, timeout=30)
    node.write(SEED, SEED_TEXT)
    threading.Timer(1.5, node.set_hostname, ["w9"]).start()
    assert (node.ensure().json["node_name"], node.password) == ("w9", SEED_PASSWORD)


@pytest.mark.parametrize(
    ("hostname", "settings", "name"),
    [
        ("db7", {"name": "always"}, "db7"),
        ("w1.staging.example", {}, "w1.staging.example"),
        ("w1.staging.example", {"keep_in_firmware": True}, "w1.prod.example"),
    ],
)
def test_only_firmware_that_is_asked_for_holds_a_name(node, hostname, settings, name):
    live_as(node, "w1.prod.example")
    reimage(node, hostname, **settings)
    result = node.ensure()
    assert result.json["node_name"] == name and "renamed" not in result.codes


def test_a_former_w1_replaces_w2_with_the_fleet_keys_password_for_w2(node):
    live_as(node, "w1")
    reimage(node, "w2", keep_in_firmware=True, seed={"path": "/key", "scope": "fleet"})
    node.write("/key", SEED_TEXT)
    node.ensure()
    seed = derive_node_seed(bytes.fromhex(SEED_TEXT), "w2", 0)
    assert node.password == derive_identity(seed, "").password


def test_a_disk_in_another_nodes_old_chassis_never_becomes_that_node(node, supervisor, tmp_path):
    agent_config = node.read(AGENT_CONFIG)
    live_as(node, "w7")
    supervisor.secrets["w7"] = node.password
    donor = Node(tmp_path / "donor", machine=MACHINE_B)
    live_as(donor, "w1", agent_config=agent_config)
    supervisor.secrets["w1"] = donor.password
    node.wipe()
    for top in ("/etc", "/var"):
        shutil.copytree(donor.path(top), node.path(top))
    node.set_hostname("w1")
    node.ok("install")
    for hostname in ("w1", "localhost", "w1"):
        node.remove("/run")
        node.set_hostname(hostname)
        assert node.ensure().json["node_name"] == hostname
        assert "w7" not in node.status().stdout
        checked = node.run("check", "--heal")
        assert node.password == donor.password
    assert checked.status == 0, checked


def test_one_diskless_boot_without_the_tpm_does_not_double_a_node_with_an_id(node, tpm):
    settings = {"agent_config": "with-node-id: true", "keep_in_firmware": True}
    name = live_as(node, "w1", agent_config=settings["agent_config"])
    tpm.cut_power()
    reimage(node, "w1", **settings)
    assert node.ensure().json["node_name"] != name
    assert not node.path(VARIABLE).exists(), "a stopgap goes into no other firmware"
    tpm.start()
    assert "stopgap" in node.ensure().finding("tpm-skipped")["message"]
    reimage(node, "w1", **settings)
    assert node.ensure().json["node_name"] == name


def test_an_earlier_lifes_record_in_the_tpm_does_not_double_it_when_the_tools_arrive(node, tpm):
    settings = {"agent_config": "with-node-id: true", "keep_in_firmware": True}
    live_as(node, "w1", agent_config=settings["agent_config"])
    reimage(node, "w9", **settings)
    name = node.ensure(env=NO_TOOLS).json["node_name"]
    for _ in range(2):
        reimage(node, "w9", **settings)
        assert node.ensure().json["node_name"] == name


@pytest.mark.parametrize("firmware", [pytest.param("tpm", marks=pytest.mark.slow), "efi"])
def test_two_containers_on_one_host_share_no_password(tmp_path, request, node, firmware):
    if firmware == "tpm":
        request.getfixturevalue("tpm")
    node.path(EFI_DIRECTORY).mkdir(parents=True)
    passwords = set()
    for _ in range(2):
        reimage(node, "elm", keep_in_firmware=True)
        node.write("/run/systemd/container", "lxc")
        assert "container" in node.ensure().finding("no-firmware")["message"]
        passwords.add(node.password)
    assert len(passwords) == 2 and not node.path(VARIABLE).exists()
    node.configure(stores=[{"type": "efi"}])
    node.ensure()
    assert node.path(VARIABLE).exists(), "it is used where it is named"


def test_a_refused_duplicate_that_is_renamed_hears_nothing_of_the_old_node(node):
    node.ok("install")
    node.ensure()
    node.set_hostname("board-2")
    said = node.status().stdout + node.ensure().stdout + node.ok("forget", "--name").stderr
    assert "renamed" not in said


@pytest.mark.slow
@pytest.mark.parametrize("hostname", ["localhost", "w1.lan"])
def test_a_store_that_takes_five_seconds_does_not_cost_the_name(node, hostname):
    need_programs("strace")
    live_as(node, "w1")
    node.remove("/run", VARIABLE)
    node.configure()
    node.set_hostname(hostname)
    delay = ("-P", node.path(RECORDS[0]), "-e", "inject=openat:delay_enter=5000000")
    result = node.ensure(through=("strace", "-f", "-o", "/dev/null", *delay))
    assert (result.json["node_name"], node.read(NAME_FILE)) == ("w1", "RKE2_NODE_NAME=w1")


def test_a_hypervisor_that_discards_firmware_gets_no_promise_and_another_way(node):
    node.write("/sys/class/dmi/id/sys_vendor", "KubeVirt\n")
    live_as(node, "w1")
    node.ok("install")
    status = node.status()
    assert status.json["survives"] == {"reboot": True, "reimage": False}
    finding = status.finding("reimage-unprotected")
    assert "KubeVirt" in finding["message"] and "autoRepair" in finding["fix"]
    assert "keep-in-firmware" not in finding["fix"]
    node.write(SEED, SEED_TEXT)
    node.write(PASSWORD, SEED_PASSWORD)
    assert node.status().json["survives"]["reimage"]


def test_in_mid_rotation_only_firmware_with_the_standby_survives_a_reimage(node):
    live_as(node, "w1")
    node.configure(keep_in_firmware=False)
    node.ok("rotate")
    status = node.status()
    assert not status.json["survives"]["reimage"]
    assert "mid-rotation" in status.finding("reimage-unprotected")["message"]
    node.follow(status.finding("reimage-unprotected")["fix"])
    assert node.status().json["survives"]["reimage"]


@pytest.mark.parametrize("agent_config", ["", "with-node-id: true"])
def test_a_record_in_the_tpm_needs_its_tools_and_comes_back_with_them(
    node, tpm, supervisor, agent_config
):
    agent_config = f"{node.read(AGENT_CONFIG)}\n{agent_config}"
    node.write(AGENT_CONFIG, agent_config)
    node.write(PASSWORD, "joined")
    node.ok("install", "--keep-in-firmware")
    name = node.ensure().json["node_name"]
    supervisor.secrets[name] = "joined"
    assert node.status().json["reimage_needs"] == ["the next image has tpm2-tools"]
    assert "re-image: yes, if the next image has tpm2-tools" in node.ok("status").stdout
    reimage(node, "node-1", agent_config)
    warning = node.ensure(env=NO_TOOLS).finding("tpm-skipped")
    assert "kept its password there" in warning["message"]
    command = warning["fix"].partition("then: ")[2].replace("nodepw-agent", shlex.quote(PROGRAM), 1)
    tpm.tool("sh", "-c", command)
    assert (node.password, node.ensure().json["node_name"]) == ("joined", name)


def test_an_id_that_is_only_derived_is_said_to_depend_on_the_byte_order(node):
    def start(**settings):
        reimage(node, "w1", "with-node-id: true", **settings)
        node.write(SEED, SEED_TEXT)
        return node.ensure().json["node_name"]

    node.path(EFI_DIRECTORY).mkdir(parents=True)
    name = start()
    assert "byte order" in node.status().json["reimage_needs"][0]
    assert start(keep_in_firmware=True) == name and node.status().json["reimage_needs"] == []
    node.set_machine(MACHINE_A_SWAPPED)
    assert start() == name


def test_after_a_board_swap_the_hook_and_status_give_one_command(joined):
    joined.ok("install")
    joined.set_machine(MACHINE_B)
    said = [each["fix"] for each in joined.ensure().json["findings"] if "import" in each["fix"]]
    fix = joined.status().finding("foreign-identity")["fix"]
    assert [each.rpartition(": ")[2] for each in said] == [fix.rpartition(": ")[2]]
    joined.follow(fix)
    assert "foreign-identity" not in joined.status().codes


@pytest.mark.slow
def test_a_uefi_write_that_the_firmware_drops_is_not_a_save(joined):
    need_programs("strace")
    joined.path(EFI_DIRECTORY).mkdir(parents=True)
    joined.configure(keep_in_firmware=True)
    dropping = ("-P", joined.path(VARIABLE), "-e", "inject=write:retval=516")
    result = joined.ensure(through=("strace", "-o", "/dev/null", *dropping))
    assert "did not keep" in result.finding("store-unwritable")["message"]


def test_forget_zeroes_an_index_that_it_may_not_remove(joined, tpm):
    joined.ok("install", "--keep-in-firmware")
    tpm.tool("tpm2_changeauth", "-c", "o", "an-owner-password")
    joined.ok("forget", "--yes")
    assert tpm.tool("tpm2_nvread", "0x18e7077", "-C", "0x18e7077") == "\0" * 512


def test_a_container_that_would_have_used_the_tpm_is_told_how_to_get_that_back(
    node, tpm, supervisor
):
    node.configure(stores=[])
    node.ensure()
    supervisor.secrets["node-1"] = derived = node.password
    node.remove("/etc/rancher/node", CONFIG)
    node.write("/run/systemd/container", "lxc")
    assert node.status().finding("no-firmware")["severity"] == "info"
    fix = node.ensure().finding("no-firmware")["fix"]
    node.write(CONFIG, fix.split("`")[1])
    node.follow(fix)
    assert node.password == derived


def test_a_kubelet_claims_its_name_after_a_board_swap_as_printed(node):
    kubelet = ("--unit", "kubelet.service")
    node.ok("install", *kubelet)
    node.ensure(*kubelet)
    node.set_machine(MACHINE_B)
    fixes = [each["fix"] for each in node.ensure(*kubelet).json["findings"]]
    fix = node.status(*kubelet).finding("foreign-identity")["fix"]
    assert fixes[-1].rpartition(": ")[2] == fix.rpartition(": ")[2]
    node.follow(fix)
    node.set_hostname("localhost")
    assert node.ensure(*kubelet).json["node_name"] == "node-1"


def test_with_only_firmware_a_clone_in_another_domain_keeps_its_own_name(node):
    live_as(node, "w1.prod", stores=[{"type": "efi"}])
    node.set_hostname("w1.staging")
    assert node.ensure().json["node_name"] == "w1.prod", "the original"
    node.remove(VARIABLE)
    node.set_machine(MACHINE_B)
    assert [node.ensure().json["node_name"] for _ in range(2)] == ["w1.staging"] * 2


def test_no_way_back_leads_to_a_placeholder(node):
    node.write(PASSWORD, "joined")
    node.write(CERTIFICATE, kubelet_certificate("localhost").pem)
    assert "node-name" not in node.ensure().finding("renamed")["fix"]
