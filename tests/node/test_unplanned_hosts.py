"""Ordinary hosts on which the hook must not keep a node out, double it, or lose its password."""

import json
import shutil

import pytest

from nodepw_agent.identity import Record
from nodepw_agent.stores.record import encode
from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    CONFIG,
    ID,
    MACHINE_A,
    MACHINE_A_SWAPPED,
    MACHINE_B,
    PASSWORD,
    PROGRAM,
    RECORDS,
    STORES,
    Node,
)
from tests.support.parts import need_programs, need_root, wait_until
from tests.support.pki import kubelet_certificate

UNITS = "/etc/systemd/system"
DROP_IN = f"{UNITS}/rke2-agent.service.d/90-nodepw-agent.conf"
NO_UUID = "00000000-0000-0000-0000-000000000000"


def pinned(node, unit):
    return node.read(f"/run/nodepw-agent.d/{unit}/node.env")


@pytest.mark.parametrize(
    ("line", "waits"),
    [
        ("LABEL=x /var/lib xfs defaults,noauto", False),
        ("LABEL=x /etc/rancher xfs noauto 0 0", False),
        ("LABEL=x /var/lib ignore defaults", False),
        ("/dev/x /var swap sw", False),
        ("LABEL=x /var/lib xfs noauto,x-systemd.automount", True),
        ("LABEL=x /var/lib xfs noauto,auto", True),
    ],
)
def test_only_what_fstab_mounts_by_itself_is_waited_for(node, line, waits):
    node.write("/etc/fstab", line)
    node.configure(timeout=1)
    result = node.ensure(status=75 if waits else 0)
    assert set(result.codes) == ({"store-unavailable"} if waits else set())


@pytest.mark.parametrize("in_image", ["/usr/local/bin", "/opt/bin", None])
def test_an_image_never_gets_the_build_hosts_path(node, in_image):
    if in_image:
        node.write(f"{in_image}/nodepw-agent", "", 0o755)
    result = node.ok("install", "--json")
    program = f"{in_image}/nodepw-agent" if in_image else "nodepw-agent"
    assert f" 300 {program} ensure" in node.read(DROP_IN)
    assert not [path for path, (data, _) in node.disk().items() if PROGRAM.encode() in data]
    assert ("program-missing" in result.codes) == (in_image is None)


def test_a_drop_in_of_the_first_release_is_noticed_and_renewed(joined):
    old = (
        "[Service]\nRuntimeDirectory=nodepw-agent\nEnvironmentFile=-/run/nodepw-agent/node.env\n"
        "ExecStartPre=/bin/sh -c 'timeout -k 5 300 /usr/bin/nodepw-agent ensure --unit %n'\n"
    )
    kubelet = DROP_IN.replace("rke2-agent", "kubelet")
    for path in (DROP_IN, kubelet):
        joined.write(path, old)
    joined.follow(joined.status().finding("hook-outdated")["fix"].splitlines()[0])
    assert joined.status().status == 0
    assert "export PATH" in joined.read(kubelet)


def test_the_drop_in_knows_an_unusual_data_directory(node):
    node.write(AGENT_CONFIG, "data-dir: /data")
    node.ok("install")
    assert " /data/agent/node-password.txt " in node.read(DROP_IN)


@pytest.mark.parametrize("uuid", [NO_UUID, "00020003-0004-0005-0006-000700080009"])
@pytest.mark.parametrize("command", ["ensure", "install"])
def test_clones_of_a_template_with_no_uuid_are_new_nodes(tmp_path, uuid, command):
    template = Node(tmp_path / "template", machine=uuid)
    template.write(PASSWORD, "the-templates")
    template.ok(command)
    assert template.status().json["machine"] is None
    template.remove("/etc/rancher")
    passwords = {"the-templates"}
    for machine in (MACHINE_A, MACHINE_B):
        clone = Node(shutil.copytree(template.root, tmp_path / machine), machine=machine)
        assert "foreign-identity" in clone.ensure().codes
        passwords.add(clone.password)
    assert len(passwords) == 3
    assert (template.ensure().json["action"], template.password) == ("restored", "the-templates")


def test_an_identity_imported_into_an_image_is_restored_on_its_first_machine(joined, tmp_path):
    joined.ok("export", tmp_path / "export")
    image = Node(tmp_path / "image")
    image.remove("/proc", "/sys")
    image.write("/etc/hostname", "localhost")
    image.ok("import", tmp_path / "export")
    image.ok("install")
    image.remove("/etc/rancher")
    booted = Node(image.root, "localhost", MACHINE_B)
    assert booted.ensure().json["node_name"] == "node-1"
    assert (booted.password, booted.record()["machine"]) == ("the-joined-password", MACHINE_B)


def test_a_uuid_in_the_other_byte_order_is_the_same_machine(joined, tmp_path):
    joined.ok("export", tmp_path / "export")
    joined.remove("/etc")
    joined.set_machine(MACHINE_A_SWAPPED)
    assert joined.ensure().json == {"action": "restored", "node_name": "node-1", "findings": []}
    joined.ok("import", tmp_path / "export")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("name: always\ntimeuot: 5", "node-1"),
        ("nmae: always", "node-1"),
        ("name: alwys", "node-1"),
        ("name: always\nstores: [", "node-1"),
        ("name: always\nstores: [{path: /state}]\nheel: true", "node-1"),
        ("name: always\nstores: [{path: /state, mont: /}]", "node-1"),
        ("name: never\ntimeuot: 5", "elsewhere"),
    ],
)
def test_a_typo_in_our_configuration_renames_no_node(joined, text, name):
    if "/state" in text:
        joined.configure(stores=[{"path": "/state"}])
        joined.ensure()
        joined.remove("/var")
    joined.write(CONFIG, text)
    joined.set_hostname("elsewhere")
    assert joined.ensure(status=1).json["node_name"] == name
    assert pinned(joined, "rke2-agent") == ("RKE2_NODE_NAME=node-1" if name == "node-1" else None)


@pytest.mark.parametrize("text", ["hael: true", "stores: ["])
def test_a_typo_that_is_not_about_the_name_gives_no_clone_its_templates(node, text):
    node.write(PASSWORD, "the-templates")
    node.write(CERTIFICATE, kubelet_certificate("golden").pem)
    node.write(CONFIG, text)
    assert node.ensure(status=1).json["node_name"] == "node-1"


def test_a_second_unit_leaves_the_first_ones_name_alone(joined):
    joined.set_hostname("node-1.lan")
    joined.unit("rke2-server", "/usr/bin/rke2 server --node-name other")
    joined.ensure("--unit", "rke2-agent")
    for unit in ("kubelet", "rke2-server"):
        joined.ensure("--unit", unit)
    assert (pinned(joined, "rke2-agent"), pinned(joined, "rke2-server")) == (
        "RKE2_NODE_NAME=node-1",
        None,
    )
    assert pinned(joined, "kubelet") == "KUBELET_NODE_NAME=node-1"


@pytest.fixture
def renamed(joined):
    joined.ok("install")
    for name in ("node-1", "oops", "oops", "oops-2"):
        joined.set_hostname(name)
        joined.ensure()
        joined.write(CERTIFICATE, kubelet_certificate(name).pem)
    return joined


def test_status_remembers_a_rename_until_it_is_confirmed(renamed):
    assert renamed.ensure().codes == []
    status = renamed.status()
    assert status.status == 1 and "was node-1" in status.finding("renamed")["message"]
    renamed.follow(status.finding("renamed")["fix"].splitlines()[1])
    renamed.ensure()
    assert renamed.status().status == 0


def test_the_way_back_comes_first_and_works(renamed):
    way_back = renamed.status().finding("renamed")["fix"].splitlines()[0]
    renamed.write(AGENT_CONFIG, way_back.split("`")[1])
    assert renamed.ensure().json["node_name"] == "node-1"
    assert renamed.status().status == 0


def test_a_server_is_never_told_to_delete_its_old_node(joined):
    joined.unit("rke2-server", "/usr/bin/rke2 server")
    joined.write(CERTIFICATE, kubelet_certificate("node-1").pem)
    joined.set_hostname("oops")
    said = joined.ensure().stdout + joined.status().stdout + joined.ok("forget", "--name").stderr
    assert said.count("etcd member") == 3 and "kubectl delete" not in said


def test_a_pods_host_name_is_not_the_nodes(joined, namespace):
    need_root()
    joined.write("/etc/hostname", "localhost")
    namespace.sh(f"mount --bind /proc {joined.path('/proc')}")
    in_pod = ("unshare", "--uts", "sh", "-c", 'hostname pod-x7k2p && exec "$@"', "sh")
    namespace.adopt(joined).through += in_pod
    joined.configure(name="never")
    for command in ("install", "ensure", "status"):
        result = joined.run(command, "--json")
        assert result.json["node_name"] == "node-1" and "renamed" not in result.codes
    assert joined.record()["name"] == "node-1"


def test_two_machines_that_share_a_store_each_find_their_own_record(node):
    passwords = {}
    for machine, name in [(MACHINE_A, "a"), (MACHINE_B, "b")] * 3:
        node.remove("/etc", "/var/lib/rancher/rke2")
        node.set_machine(machine)
        node.set_hostname(f"{name}.lan" if name in passwords else name)
        assert node.ensure().json["node_name"] == name
        assert passwords.setdefault(name, node.password) == node.password
        node.has_joined_as(name)
        node.ok("rotate")  # The record changes, so the next copy is not the same bytes.
    assert passwords["a"] != passwords["b"]
    asides = [json.loads(p.read_text()) for p in node.path(STORES[0]).glob("*.aside-*")]
    assert sorted(each["identity"]["name"] for each in asides) == ["a", "b"]
    assert [store["set_aside"] for store in node.status().json["stores"]] == [2, 2]
    assert "2 set aside" in node.run("status").stdout


def test_a_disk_that_comes_back_with_another_password_heals(joined, supervisor):
    supervisor.secrets["node-1"] = "the-joined-password"
    joined.remove(PASSWORD, ID)
    for machine, name in ((MACHINE_B, "other"), (MACHINE_A, "node-1")):
        joined.set_machine(machine)
        joined.set_hostname(name)
        result = joined.ensure()
    assert "import" not in result.finding("foreign-identity")["fix"]
    joined.ok("check", "--heal")
    assert joined.password == "the-joined-password"


def seal_slowly(node, directory, seal, seconds):
    need_programs(tool := seal["with"])
    slow = directory / tool
    slow.write_text(f'#!/bin/sh\nsleep {seconds}\nPATH=/usr/bin:/bin exec {tool} "$@"\n')
    slow.chmod(0o755)
    node.env["PATH"] = f"{directory}:/usr/bin:/bin"
    node.configure(stores=[{"path": "/state", "seal": seal}])
    node.remove("/var")


@pytest.mark.slow
def test_the_fix_for_a_tool_that_is_too_slow_for_the_hook_writes_the_store(joined, tmp_path):
    seal_slowly(joined, tmp_path, {"with": "systemd-creds", "key": "host"}, 3.8)
    fix = joined.ensure().finding("store-unwritable")["fix"]
    assert fix.startswith("First give the tool more time: nodepw-agent install --save-only")
    joined.ok("install", "--save-only")
    assert joined.read("/state/identity.json")


@pytest.mark.slow
@pytest.mark.parametrize("seal", [{"with": "clevis", "pin": "tpm2"}, {"with": "systemd-creds"}])
def test_a_sealed_store_whose_tool_is_slow_is_written(joined, tpm, tmp_path, seal):
    seal_slowly(joined, tmp_path, seal, 1.3)
    for password in ("first", "second"):
        joined.write(PASSWORD, password)
        # On a busy machine a step can outlast the hook's limit, which the next start makes good.
        wait_until(
            lambda: not {"store-unwritable", "store-unavailable"} & {*joined.ensure().codes}, 60
        )
        joined.remove(PASSWORD)
        joined.ensure()
        assert joined.password == password


@pytest.mark.parametrize(
    ("hostname", "action"),
    [
        ("node-1", "restored"),
        ("localhost", "restored"),
        ("node-1.b.example", "restored"),
        ("node-2", "generated"),
    ],
)
def test_the_name_vouches_for_a_first_release_record_with_no_machine(node, hostname, action):
    node.write(
        RECORDS[0], encode(Record("imported-or-a-templates", "0a1b2c3d", "node-1", serial=1))
    )
    node.configure(timeout=1)
    node.set_hostname(hostname)
    result = node.ensure().json
    assert (result["action"], result["node_name"]) == (
        action,
        "node-1" if action == "restored" else hostname,
    )


def test_a_second_unit_does_not_change_the_recorded_name(joined):
    joined.configure(name="always")
    joined.unit("k3s-b", "/usr/bin/k3s agent --node-name other")
    joined.unit("rke2-agent", "/usr/bin/rke2 agent")
    before = joined.disk()
    assert joined.ensure("--unit", "k3s-b").json["node_name"] == "other"
    assert joined.ensure("--unit", "rke2-agent").json["node_name"] == "node-1"
    assert joined.disk() == before


def test_an_id_that_cannot_be_written_stops_only_a_node_that_uses_it(node):
    node.path(ID).mkdir(parents=True)
    assert node.ensure().finding("live-unwritable")["severity"] == "warning"
    node.remove(PASSWORD)
    node.write(AGENT_CONFIG, "with-node-id: true")
    assert ID in node.ensure(status=1).finding("live-unwritable")["message"]


def test_a_password_with_a_tab_in_it_is_usable(node):
    node.write(PASSWORD, "pass\tword")
    assert (node.ensure().json["action"], node.record()["password"]) == ("adopted", "pass\tword")


def test_a_shared_fleet_key_that_has_lost_its_scope_is_refused(node):
    node.write("/etc/rancher/nodepw-agent/fleet-key", "ab" * 32)
    node.configure(seed={"path": "/etc/rancher/nodepw-agent/fleet-key", "generation": 1})
    assert "scope: fleet" in node.ensure(status=1).finding("config-invalid")["fix"]
    assert node.password is None
