import os
import stat

import pytest

from tests.support.node import (
    CONFIG,
    ID,
    MACHINE_B,
    PASSWORD,
    PROGRAM,
    RECORDS,
    SEED,
    SEED_TEXT,
    STORES,
    Node,
    run,
)
from tests.support.parts import REPOSITORY, sh

UNITS = "/etc/systemd/system"
DROP_IN = "90-nodepw-agent.conf"


def test_install_writes_the_shipped_drop_in_and_creates_no_identity(node):
    node.write("/opt/bin/nodepw-agent", "", 0o755)
    before = node.disk()
    assert node.ok("install").stdout.splitlines()[-1] == "This node would survive a reboot."
    units = ("rke2-agent", "rke2-server", "k3s", "k3s-agent")
    expected = {f"{UNITS}/{unit}.service.d/{DROP_IN}" for unit in units}
    ours = ("nodepw-agent-heal@.service", "nodepw-agent-firmware.service")
    others = {f"{UNITS}/{name}" for name in (*ours, f"sysinit.target.d/{DROP_IN}")}
    assert set(node.disk()) - set(before) == expected | others
    shipped = (REPOSITORY / "systemd/agent.conf").read_text().strip()
    assert {node.read(path) for path in expected} == {
        shipped.replace("/usr/bin/nodepw-agent", "/opt/bin/nodepw-agent")
    }


def test_install_saves_a_joined_node_and_can_be_repeated(node):
    node.write(PASSWORD, "joined")
    node.ok("install")
    assert node.record()["password"] == "joined"
    before = node.disk()
    node.ok("install")
    assert node.disk() == before
    status = node.status()
    assert (status.status, status.json["survives"]) == (0, {"reboot": True, "reimage": False})


def test_install_also_hooks_a_named_k3s_unit_and_no_other(node):
    node.unit("k3s-backup", "/usr/local/bin/k3s etcd-snapshot save")
    node.unit("k3s-edge", "/usr/local/bin/k3s agent")
    node.ok("install")
    assert node.path(f"{UNITS}/k3s-edge.service.d/{DROP_IN}").exists()
    assert not node.path(f"{UNITS}/k3s-backup.service.d").exists()


def test_install_warns_when_its_wiring_and_the_identity_are_in_ram(node, namespace):
    for place in ("/etc", "/var"):
        namespace.tmpfs(node.path(place))
    namespace.adopt(node).write(PASSWORD, "joined")
    node.configure(heal=True)
    result = node.ok("install")
    assert result.stdout.splitlines()[-1] == "This node would NOT survive a reboot."
    assert f"{CONFIG} would not survive a reboot" in result.stderr


def test_uninstall_removes_only_our_wiring(joined):
    joined.write(f"{UNITS}/k3s.service.d/theirs.conf", "[Service]\n")
    before = joined.disk()
    joined.ok("install")
    joined.ok("install", "--unit", "kubelet")
    joined.ok("uninstall", "--unit", "k3s")
    assert joined.status().json["installed"]
    assert len(joined.ok("uninstall", "--json").json["removed"]) == 7
    assert joined.disk() == before
    assert "not-installed" in joined.status().codes


def test_a_later_drop_in_that_cancels_the_hook_is_noticed(joined):
    joined.ok("install")
    joined.write(f"{UNITS}/rke2-agent.service.d/override.conf", "[Service]\nExecStartPre=\n")
    assert "not-installed" in joined.status().codes


def test_status_changes_nothing_and_reads_at_a_glance(joined):
    joined.ok("install")
    joined.remove("/run", PASSWORD)
    before = joined.disk()
    text = joined.ok("status").stdout
    assert (joined.disk(), joined.path("/run").exists()) == (before, False)
    assert "Password       stored" in text
    assert "Survives       reboot: yes, re-image: no" in text


def test_status_as_prometheus_metrics(joined):
    joined.write("/etc/rancher/rke2/config.yaml", 'node-name: a"b\\c')
    lines = joined.run("status", "--prometheus").stdout.splitlines()
    assert 'nodepw_agent_survives{event="reboot"} 1' in lines
    assert 'nodepw_agent_findings{code="not-installed",severity="warning"} 1' in lines
    assert any(line.endswith('node_name="a\\"b\\\\c"} 1') for line in lines)
    joined.remove(PASSWORD)
    joined.path(PASSWORD).mkdir()
    assert "nodepw_agent_up 0" in joined.run("status", "--prometheus").stdout.splitlines()


def test_export_and_import_move_an_identity(joined, tmp_path):
    file = tmp_path / "identity.json"
    joined.ok("export", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    joined.wipe()
    joined.ok("import", file)
    assert (joined.password, joined.read(ID)) == ("the-joined-password", "0a1b2c3d")
    assert joined.ensure().json["action"] == "unchanged"
    joined.ok("import", "-", stdin=joined.ok("export", "-").stdout)


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        (lambda node: node.set_machine(MACHINE_B), "foreign-identity", "another machine"),
        (lambda node: node.set_hostname("node-2"), "foreign-identity", "another node, node-1"),
        (lambda node: node.write(PASSWORD, "its-own"), "password-exists", "would replace"),
    ],
)
def test_import_refuses_without_force(joined, tmp_path, change, code, cause):
    joined.ok("export", tmp_path / "export")
    other = Node(tmp_path / "other")
    change(other)
    before = other.disk()
    refused = other.run("import", tmp_path / "export", "--json")
    assert refused.status == 1 and cause in refused.finding(code)["message"]
    assert other.disk() == before
    displaced = other.password
    other.ok("import", tmp_path / "export", "--force")
    assert other.password == "the-joined-password"
    assert [each["password"] for each in other.record()["earlier"]] == (
        [displaced] if displaced else []
    )


def test_import_with_no_store_keeps_the_displaced_password_aside(joined, tmp_path):
    joined.ok("export", tmp_path / "export")
    joined.configure(stores=[])
    joined.write(PASSWORD, "displaced")
    joined.ok("import", tmp_path / "export", "--force")
    assert joined.read(f"{PASSWORD}.aside-1") == "displaced"


def test_bad_files_are_refused_with_their_cause(joined, tmp_path):
    file = tmp_path / "file"
    assert (
        "No such file" in joined.run("import", file, "--json").finding("file-unreadable")["message"]
    )
    file.write_text("notes")
    assert "not JSON" in joined.run("import", file, "--json").finding("export-invalid")["message"]
    assert joined.run("export", file, "--json").codes == ["file-exists"]
    assert file.read_text() == "notes"
    assert joined.run("export", tmp_path / "no/dir", "--json").codes == ["file-unwritable"]
    joined.wipe()
    assert joined.run("export", tmp_path / "new", "--json").codes == ["no-password"]


@pytest.mark.parametrize("answer", ["", "n\n", "\n"])
def test_forget_asks_first(joined, answer):
    before = joined.disk()
    result = joined.run("forget", stdin=answer)
    assert result.status == 1 and "Nothing was deleted" in result.stderr
    assert joined.disk() == before


def test_forget_deletes_every_copy_and_says_that_a_seed_remains(joined):
    joined.write(RECORDS[0], "the-joined-password, damaged")
    joined.ensure()
    joined.write(SEED, SEED_TEXT)
    assert "seed-remains" in joined.ok("forget", stdin="y\n").stderr
    assert not [path for path, (data, _) in joined.disk().items() if b"the-joined" in data]
    assert joined.ensure().json["action"] == "derived"


def test_forget_deletes_nothing_while_a_store_could_bring_the_identity_back(joined):
    joined.write("/etc/fstab", "LABEL=state /var/lib/nodepw-agent xfs nofail")
    before = joined.disk()
    assert (
        "not mounted"
        in joined.run("forget", "--yes", "--json").finding("store-unavailable")["message"]
    )
    assert joined.disk() == before


def test_forget_store_clears_only_that_one(joined):
    before = joined.disk()
    joined.ok("forget", "--store", STORES[0], "--yes")
    assert set(before) - set(joined.disk()) == {RECORDS[0]}
    assert joined.run("forget", "--store", "/nowhere", "--yes", "--json").codes == ["no-such-store"]
    joined.configure(stores=[])
    joined.ok("forget", "--store", STORES[1], "--yes")
    assert joined.read(RECORDS[1]) is None


@pytest.mark.parametrize(
    "arguments",
    [
        ["ensure", "--bogus"],
        ["ensure", "--root", "/no/such"],
        ["status", "--unit", "../x"],
        ["status", "extra"],
    ],
)
def test_usage_errors_exit_2_with_one_json_object(arguments, tmp_path):
    result = run(*arguments, "--json", *([] if "--root" in arguments else ["--root", tmp_path]))
    assert (result.status, result.codes) == (2, ["usage"])


def test_version_and_completion():
    assert run("--version").stdout.startswith("nodepw-agent 0.")
    words = {
        "_NODEPW_AGENT_COMPLETE": "complete_bash",
        "COMP_WORDS": "nodepw-agent en",
        "COMP_CWORD": "1",
    }
    assert run(env=words).stdout.split() == ["ensure"]


def test_the_demo_shows_the_identity_coming_back():
    path = f"{os.path.dirname(PROGRAM)}:{os.environ['PATH']}"
    assert "The same password and id came back." in sh(
        "sh", REPOSITORY / "scripts/demo", env={"PATH": path}
    )


def test_root_needs_no_privileges(node):
    drop = ()
    if os.geteuid() == 0:
        drop = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    assert node.ensure(through=drop).json["action"] == "generated"


def test_install_leaves_a_masked_unit_alone(node):
    node.path(UNITS).mkdir(parents=True)
    node.path(f"{UNITS}/nodepw-agent-heal@.service").symlink_to("/dev/null")
    assert "unit-masked" in node.ok("install", "--json").codes
    assert not node.path("/dev").exists()


def test_forget_store_spares_another_programs_file(joined):
    joined.write("/opt/app/identity.json", "{}")
    assert joined.run("forget", "--store", "/opt/app", "--yes", "--json").codes == ["no-such-store"]
    assert joined.read("/opt/app/identity.json") == "{}"


def test_import_says_when_the_node_will_not_have_that_name(joined, tmp_path):
    joined.ok("export", tmp_path / "export")
    other = Node(tmp_path / "other", "node-2")
    assert other.ok("import", "--force", tmp_path / "export", "--json").codes == ["renamed"]


def test_install_warns_of_a_misspelt_unit(node):
    result = node.ok("install", "--unit", "rke2-agnet", "--json")
    assert "no rke2-agnet.service" in result.finding("unit-not-found")["message"]
    assert "unit-not-found" not in node.ok("install", "--unit", "rke2-agent", "--json").codes


def test_uninstall_of_one_unit_ignores_what_a_package_gives_another(node):
    node.write("/usr/lib/systemd/system/k3s.service.d/90-nodepw-agent.conf", "[Service]")
    assert node.ok("uninstall", "--unit", "kubelet", "--json").codes == []
    assert node.ok("uninstall", "--unit", "k3s", "--json").codes == ["still-packaged"]


def test_rotate_names_the_node_in_its_next_step(joined):
    assert "repair node-1 --yes" in joined.ok("rotate", "--json").finding("standby-staged")["fix"]


@pytest.mark.parametrize(("typed", "meant"), [("repair", "cluster repair"), ("seal", "seed seal")])
def test_a_command_typed_without_its_group_is_pointed_to_it(typed, meant):
    result = run(typed, "worker-1")
    assert result.status == 2
    assert f"Did you mean '{meant}'?" in result.stderr
