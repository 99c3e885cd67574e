"""The UEFI variable, `keep-in-firmware`, and reading firmware with no configuration."""

import re
import shutil
import stat

import pytest

from nodepw_agent.stores import nv_record
from tests.support.node import (
    CONFIG,
    EFI_DIRECTORY,
    ID,
    MACHINE_A,
    MACHINE_B,
    PASSWORD,
    RECORDS,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    STORES,
    VARIABLE,
)
from tests.support.parts import need_programs, need_root, sh

OTHER_VARIABLE = f"{EFI_DIRECTORY}/BootOrder-8be4df61-93ca-11d2-aa0d-00e098032b8c"
RAM_MARK = f"{EFI_DIRECTORY}/RTStorageVolatile-b2ac5fc9-92b7-4acd-aeac-11e818c3130c"
BOTH = {"reboot": True, "reimage": True}


@pytest.fixture
def uefi(joined):
    joined.write(OTHER_VARIABLE, b"\7\0\0\0\1\0", 0o644)
    before = joined.disk()[OTHER_VARIABLE]
    yield joined
    assert joined.disk().get(OTHER_VARIABLE, before) == before


@pytest.fixture
def kept(uefi):
    assert uefi.ok("install", "--keep-in-firmware", "--json").json["survives"] == BOTH
    return uefi


def in_variable(node):
    data = node.path(VARIABLE).read_bytes()
    assert (data[:4], len(data)) == (b"\7\0\0\0", 516)
    return nv_record.decode(data[4:])


def test_the_fix_for_a_reimage_is_one_command_and_a_fresh_image_needs_no_configuration(uefi):
    assert not uefi.path(VARIABLE).exists()
    uefi.follow(uefi.status().finding("reimage-unprotected")["fix"])
    assert stat.S_IMODE(uefi.path(VARIABLE).stat().st_mode) == 0o600
    status = uefi.status()
    assert (status.codes, status.json["survives"]) == ([], BOTH)
    assert status.json["stores"][2]["type"] == "efi"
    uefi.wipe()
    written = uefi.path(VARIABLE).stat().st_mtime_ns
    assert uefi.status().json["next_start"]["action"] == "restored"
    assert uefi.ensure().json == {"action": "restored", "node_name": "node-1", "findings": []}
    assert (uefi.password, uefi.read(ID)) == ("the-joined-password", "0a1b2c3d")
    assert uefi.status().json["survives"]["reimage"]
    uefi.configure(keep_in_firmware=False)
    uefi.write(PASSWORD, "another")
    uefi.ensure()
    assert uefi.path(VARIABLE).stat().st_mtime_ns == written, "false never writes"
    assert not uefi.status().json["survives"]["reimage"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["keep-in-firmware: true", "stores: [{type: efi}]"])
def test_it_is_written_in_one_call_and_a_second_boot_writes_and_starts_nothing(
    uefi, tmp_path, settings
):
    need_programs("strace")
    uefi.write(CONFIG, settings)
    trace = tmp_path / "trace"
    tracing = ("strace", "-f", "-y", "-o", trace, "-e", "trace=%process,write")
    uefi.ensure(through=tracing)
    assert len(re.findall(r"write\(\d+<[^>]*/efivars/", trace.read_text())) == 1
    before = uefi.disk()
    assert uefi.ensure(through=tracing).codes == []
    assert uefi.disk() == before
    assert not re.search(r"/efivars/|\b(clone3?|v?fork)\(", trace.read_text())


def test_the_tpm_is_preferred_and_its_record_beats_its_seed(uefi, tpm):
    uefi.ok("install", "--keep-in-firmware")
    assert [store["type"] for store in uefi.status().json["stores"]] == ["dir", "dir", "tpm-nv"]
    assert not uefi.path(VARIABLE).exists()
    uefi.wipe()
    assert (uefi.ensure().json["action"], uefi.password) == ("restored", "the-joined-password")


@pytest.mark.parametrize("flaw", ["owner password", "silent", "no tools"])
def test_the_variable_serves_where_the_tpm_does_not(uefi, tpm, flaw):
    if flaw == "owner password":
        tpm.tool("tpm2_changeauth", "-c", "o", "secret")
    elif flaw == "silent":
        tpm.cut_power()
    else:
        uefi.env["PATH"] = "/nonexistent"
    uefi.configure(keep_in_firmware=True)
    assert uefi.ensure().codes == []
    assert in_variable(uefi).password == "the-joined-password"
    uefi.wipe()
    assert uefi.ensure().json["action"] == "restored"


def test_with_neither_a_new_node_starts_and_says_so(node):
    node.configure(keep_in_firmware=True)
    result = node.ensure()
    assert (result.json["action"], result.codes) == ("generated", ["no-firmware"])
    assert not node.status().json["survives"]["reimage"]
    assert not node.path("/sys/firmware").exists()


def test_a_configured_variable_is_waited_for_where_there_is_no_uefi(node):
    node.configure(stores=[{"type": "efi"}], timeout=1)
    assert "no UEFI" in node.ensure(status=75).finding("store-unavailable")["message"]


@pytest.mark.parametrize("is_configured", [False, True])
def test_a_provisioned_seed_beats_the_record_unless_that_is_configured(kept, is_configured):
    kept.wipe()
    kept.write(SEED, SEED_TEXT)
    kept.configure(keep_in_firmware=is_configured)
    kept.ensure()
    assert kept.password == ("the-joined-password" if is_configured else SEED_PASSWORD)
    assert "the-joined-password" in kept.ok("export", "-").stdout


@pytest.mark.parametrize("is_configured", [False, True])
def test_a_copy_under_another_uuid_is_another_node_until_it_is_claimed(kept, is_configured):
    kept.wipe()
    kept.set_machine(MACHINE_B)
    kept.configure(keep_in_firmware=is_configured)
    result = kept.ensure()
    assert result.json["action"] == "generated"
    assert "the-joined-password" not in kept.ok("export", "-").stdout
    assert (in_variable(kept).machine == MACHINE_B) == is_configured
    kept.follow(kept.status().finding("foreign-identity")["fix"])
    assert kept.password == "the-joined-password"


@pytest.mark.parametrize(
    ("value", "code", "cause"),
    [
        (b"\7\0\0\0someone else's", "store-unwritable", "not ours"),
        (b"\7\0\0\0NPWA\2" + bytes(600), "store-unavailable", "newer release"),
    ],
    ids=["theirs", "newer"],
)
def test_a_value_that_is_not_ours_or_is_newer_is_left_alone(uefi, value, code, cause):
    uefi.wipe()
    uefi.write(VARIABLE, value)
    uefi.configure(keep_in_firmware=True, timeout=1)
    assert cause in uefi.ensure().finding(code)["message"]
    assert not uefi.status().json["survives"]["reimage"]
    assert uefi.run("forget", "--yes").status == (cause == "newer release")
    assert uefi.path(VARIABLE).read_bytes() == value


def test_a_damaged_value_is_set_aside_and_written_anew(kept):
    damaged = kept.path(VARIABLE).read_bytes()[:100] + bytes(500)
    kept.write(VARIABLE, damaged)
    assert kept.ensure().codes == ["store-damaged"]
    assert kept.path("/var/lib/nodepw-agent/efi.aside-1").read_bytes() == damaged[4:]
    assert in_variable(kept).password == "the-joined-password"


@pytest.mark.parametrize("settings", ["keep-in-firmware: true", "stores: [{type: efi}]"])
@pytest.mark.parametrize(
    ("flaw", "cause"), [("read-only", "read-only"), ("full", "no room"), ("ram", "only in RAM")]
)
def test_useless_firmware_holds_no_start_back_and_promises_nothing(
    node, namespace, flaw, cause, settings
):
    namespace.tmpfs(node.path(EFI_DIRECTORY), "ro" if flaw == "read-only" else "size=4k")
    namespace.adopt(node).write(CONFIG, settings)
    if flaw != "read-only":
        node.write(RAM_MARK if flaw == "ram" else OTHER_VARIABLE, "\6\0\0\0ubootefi.var")
    result = node.ensure()
    assert result.json["action"] == "generated"
    assert cause in result.finding("store-unwritable")["message"]
    status = node.status()
    assert not status.json["survives"]["reimage"]
    assert cause in status.finding("store-unwritable")["message"]
    assert "--keep-in-firmware" not in status.stdout and "nodepw-agent ensure" not in status.stdout


@pytest.mark.slow
def test_the_hook_hides_the_variable_again_although_it_is_immutable(kept):
    need_root()
    variable = kept.path(VARIABLE)
    variable.chmod(0o644)
    sh("chattr", "+i", variable)
    try:
        assert "firmware-readable" in kept.status().codes
        kept.write(PASSWORD, "another")
        assert kept.ensure().codes == ["password-changed"]
        assert stat.S_IMODE(variable.stat().st_mode) == 0o600
        assert in_variable(kept).password == "another"
        assert "i" in sh("lsattr", variable).split()[0]
    finally:
        sh("chattr", "-i", variable)


def test_a_rotation_outlasts_a_reimage_on_a_node_with_only_the_variable(kept, supervisor):
    agent_settings = kept.read("/etc/rancher/rke2/config.yaml")
    kept.write(CONFIG, "stores: []")
    kept.ok("rotate")
    supervisor.secrets["node-1"] = standby = in_variable(kept).standby
    kept.wipe()
    kept.write("/etc/rancher/rke2/config.yaml", agent_settings)
    kept.configure(keep_in_firmware=True)
    kept.ensure()
    assert kept.ok("check", "--heal", "--json").json["healed_with"] == "standby"
    assert kept.password == in_variable(kept).password == standby
    assert in_variable(kept).earlier[0].password == "the-joined-password"


def test_healing_finds_the_password_in_firmware_that_is_not_configured(kept, supervisor):
    kept.remove("/var", "/etc/rancher/nodepw-agent")
    kept.write(PASSWORD, "made-by-the-agent-before-the-hook")
    supervisor.secrets["node-1"] = "the-joined-password"
    kept.ok("check", "--heal")
    assert kept.password == "the-joined-password"


def test_a_stray_that_leaves_no_room_for_the_real_password_is_not_written(kept):
    kept.write(PASSWORD, "x" * 420)
    assert "would not fit" in kept.ensure().finding("store-unwritable")["message"]
    assert in_variable(kept).password == "the-joined-password"


def test_forget_clears_both_kinds_although_neither_is_configured(uefi, tpm):
    uefi.configure(stores=[{"type": "efi"}, {"type": "tpm-nv"}])
    uefi.ensure()
    assert tpm.tool("sh", "-c", "tpm2_nvread -C 0x18e7077 0x18e7077 | sha256sum") == sh(
        "sh", "-c", f"tail -c 512 {uefi.path(VARIABLE)} | sha256sum"
    )
    uefi.remove(CONFIG)
    uefi.ok("forget", "--yes")
    assert not uefi.path(VARIABLE).exists()
    assert tpm.tool("tpm2_getcap", "handles-nv-index") == ""


@pytest.mark.parametrize("flags", [(), ("--saved",)])
def test_forget_clears_all_else_but_fails_while_a_silent_tpm_may_keep_the_password(
    joined, tpm, flags
):
    joined.ok("install", "--keep-in-firmware")
    joined.remove("/etc/rancher/nodepw-agent")
    tpm.cut_power()
    result = joined.run("forget", *flags, "--yes", "--json")
    assert result.status == 1 and "still there" in result.finding("store-unavailable")["message"]
    assert (joined.password is None) == (not flags) and not joined.read(RECORDS[0])
    tpm.start()
    joined.follow(result.finding("store-unavailable")["fix"], stdin="y\n")
    assert tpm.tool("tpm2_getcap", "handles-nv-index") == ""


def test_uninstall_keeps_hiding_a_variable_that_remains(kept):
    unit = kept.path("/etc/systemd/system/nodepw-agent-firmware.service")
    kept.ok("uninstall")
    assert unit.exists()
    kept.ok("forget", "--store", "efi", "--yes")
    kept.ok("uninstall")
    assert not unit.exists()


def test_the_flag_does_not_pretend_when_a_later_file_turns_it_off(uefi):
    uefi.write(f"{CONFIG}.d/90-theirs.yaml", "keep-in-firmware: false")
    before = uefi.disk()
    result = uefi.run("install", "--keep-in-firmware", "--json")
    assert "turns `keep-in-firmware` off" in result.finding("config-invalid")["message"]
    assert (result.status, uefi.disk()) == (1, before)


def test_the_flag_loses_no_setting_that_was_added_to_its_file(uefi):
    path = f"{CONFIG}.d/50-keep-in-firmware.yaml"
    uefi.write(path, "keep-in-firmware: false\nname: always\n")
    before = uefi.disk()
    result = uefi.run("install", "--keep-in-firmware", "--json")
    assert "has other settings" in result.finding("config-invalid")["message"]
    assert (result.status, uefi.disk()) == (1, before)
    uefi.write(path, "keep-in-firmware: false\n")
    uefi.ok("install", "--keep-in-firmware")
    assert uefi.path(VARIABLE).exists()


def test_the_hosts_own_setting_overrides_the_charts_at_once(uefi):
    uefi.write(f"{CONFIG}.d/00-chart.yaml", "keep-in-firmware: true\n")
    uefi.write(CONFIG, "keep-in-firmware: false\n")
    uefi.ensure()
    assert not uefi.path(VARIABLE).exists()
    uefi.remove(CONFIG)
    uefi.ensure()
    assert uefi.path(VARIABLE).exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [True, False])
def test_a_kill_at_each_step_loses_nothing(uefi, tmp_path, is_first):
    from tests.robustness.faults import calls_under, tracing

    need_programs("strace")
    uefi.env["PYTHONDONTWRITEBYTECODE"] = "1"
    uefi.configure(keep_in_firmware=True)
    if not is_first:
        uefi.ensure()
        uefi.write(PASSWORD, "stray")
    shutil.copytree(uefi.root, tmp_path / "before")
    uefi.ensure(through=tracing(tmp_path / "trace"))
    calls = calls_under(uefi.root, tmp_path / "trace")
    assert [call for call in calls if call.paths[0] == VARIABLE]
    for call in calls:
        for path in ("/etc", "/var", "/run", VARIABLE):
            uefi.remove(path)
        shutil.copytree(tmp_path / "before", uefi.root, dirs_exist_ok=True)
        assert uefi.run("ensure", through=call.killed()).status == -9
        if is_first:
            uefi.ensure()
        held = [identity.password for identity in in_variable(uefi).identities()]
        assert "the-joined-password" in held, call


def test_a_diskless_node_whose_uuid_changes_keeps_the_old_password_in_firmware(uefi, namespace):
    def boot(machine):
        for place in ("/etc", "/var"):
            namespace.tmpfs(uefi.root / place[1:])
        uefi.set_machine(machine)
        uefi.configure(keep_in_firmware=True)
        return uefi.ensure()

    namespace.adopt(uefi)
    boot(MACHINE_A)
    uefi.has_joined_as("node-1")
    uefi.ensure()
    first = uefi.password
    boot(MACHINE_B)
    second, written = uefi.password, uefi.path(VARIABLE).stat().st_mtime_ns
    assert boot(MACHINE_B).json["action"] == "restored"
    assert uefi.path(VARIABLE).stat().st_mtime_ns == written
    assert first not in uefi.ok("export", "-").stdout, "healing never tries it"
    boot(MACHINE_A)
    assert uefi.password == first
    boot(MACHINE_B)
    assert uefi.password == second
    boot(MACHINE_B)
    uefi.follow(uefi.status().finding("foreign-identity")["fix"])
    assert uefi.password == first


def test_it_keeps_more_earlier_passwords_than_a_file_does(kept):
    for number in range(6):
        kept.write(PASSWORD, f"{number}" * 32)
        kept.ensure()
    before = kept.disk()
    kept.ensure()
    assert (len(kept.record()["earlier"]), kept.disk()) == (4, before)
    assert in_variable(kept).earlier[5].password == "the-joined-password"


@pytest.mark.parametrize(
    ("settings", "status"), [("stores: [{path: /data/s, mount: /data}]", 75), ("stoers: []", 1)]
)
def test_an_unconfigured_record_does_not_beat_a_store_that_is_out_of_sight(kept, settings, status):
    kept.wipe()
    kept.write(CONFIG, f"timeout: 1\n{settings}")
    kept.ensure(status=status)
    assert kept.password is None


def test_a_record_that_a_seed_has_beaten_stays_beaten_once_it_is_configured(kept):
    kept.write(PASSWORD, "raises-the-serial")
    kept.ensure()
    kept.wipe()
    kept.write(SEED, SEED_TEXT)
    kept.ensure()
    kept.remove(PASSWORD)
    kept.configure(keep_in_firmware=True)
    kept.ensure()
    assert kept.password == SEED_PASSWORD


def test_a_tpm_whose_owner_has_a_password_promises_nothing(node, tpm):
    tpm.tool("tpm2_changeauth", "-c", "o", "secret")
    node.configure(keep_in_firmware=True, seed={"type": "none"})
    status = node.status()
    assert "owner has a password" in status.finding("store-unwritable")["message"]
    assert not status.json["survives"]["reimage"]


def test_a_kubelet_finds_its_name_in_firmware_that_is_asked_for(node):
    node.path(EFI_DIRECTORY).mkdir(parents=True)
    node.ok("install", "--unit", "kubelet")
    node.ensure("--unit", "kubelet")
    fix = node.status("--unit", "kubelet").finding("reimage-unprotected")["fix"]
    assert "--unit kubelet" in fix
    node.follow(fix)
    node.wipe()
    node.set_hostname("localhost")
    assert node.ensure("--unit", "kubelet").json["node_name"] == "localhost"
    node.wipe()
    node.configure(keep_in_firmware=True, timeout=1)
    assert node.ensure("--unit", "kubelet").json["node_name"] == "node-1"


def test_forget_saved_leaves_the_live_files_and_no_other_copy(kept, tpm):
    kept.configure(stores=[{"type": "tpm-nv"}, {"path": "/var/lib/nodepw-agent"}])
    kept.ensure()
    kept.remove("/etc/rancher/nodepw-agent")
    kept.write(f"{PASSWORD}.aside-1", "the-joined-password")
    live = {path: kept.disk()[path] for path in (PASSWORD, ID)}
    assert kept.run("forget", "--saved", "--json").codes == ["not-confirmed"]
    assert kept.ok("forget", "--saved", "--yes", "--json").codes == []
    disk = kept.disk()
    assert [path for path in disk if b"the-joined-password" in disk[path][0]] == [PASSWORD]
    assert {path: disk[path] for path in live} == live
    assert tpm.tool("tpm2_getcap", "handles-nv-index") == ""


def test_forget_saved_does_not_take_the_only_copy(kept):
    kept.remove(PASSWORD)
    before = kept.disk()
    result = kept.run("forget", "--saved", "--yes", "--json")
    assert (result.status, kept.disk()) == (1, before)
    kept.follow(result.finding("no-password")["fix"])
    kept.ok("forget", "--saved", "--yes")
    assert kept.password == "the-joined-password"


def test_forget_saved_keeps_a_staged_password_and_warns_of_a_live_one_in_ram(node, namespace):
    namespace.tmpfs(node.path("/etc"))
    namespace.adopt(node).ensure()
    assert (
        "after a reboot"
        in node.ok("forget", "--saved", "--yes", "--json").finding("not-durable")["message"]
    )
    node.ensure()
    node.ok("rotate")
    refused = node.run("forget", "--saved", "--yes", "--json")
    assert (refused.status, refused.codes) == (1, ["standby-staged"]) and node.record()["standby"]


def test_forget_saved_keeps_the_password_that_would_heal_a_refused_node(joined, supervisor):
    supervisor.secrets["node-1"] = "the-joined-password"
    joined.write(PASSWORD, "overwritten")
    joined.ensure()
    assert joined.run("check").status == 1
    refused = joined.run("forget", "--saved", "--yes", "--json")
    assert (refused.status, refused.codes) == (1, ["password-changed"])
    joined.follow(refused.finding("password-changed")["fix"].splitlines()[0])
    joined.ok("forget", "--saved", "--yes")
    assert joined.password == "the-joined-password"


def test_forget_saved_keeps_a_standby_that_only_unconfigured_firmware_has(kept):
    kept.ok("rotate")
    kept.remove("/etc/rancher/nodepw-agent", *STORES)
    refused = kept.run("forget", "--saved", "--yes", "--json")
    assert refused.codes == ["standby-staged"] and in_variable(kept).standby
    kept.follow(refused.finding("standby-staged")["fix"], stdin="y\n")
    kept.ok("forget", "--saved", "--yes")


def test_forget_saved_can_be_undone_where_only_firmware_lasts(node, namespace):
    for directory in ("/etc/rancher", "/var"):
        namespace.tmpfs(node.path(directory))
    namespace.adopt(node).write(OTHER_VARIABLE, b"\7\0\0\0\1\0", 0o644)
    node.write(PASSWORD, "the-joined-password")
    node.ok("install", "--keep-in-firmware")
    node.remove("/etc/rancher/nodepw-agent")
    node.follow(node.ok("forget", "--saved", "--yes", "--json").finding("not-durable")["fix"])
    assert in_variable(node).password == "the-joined-password"


@pytest.mark.parametrize(
    ("expected", "codes"), [("the-joined-password", ["password-changed"]), ("overwritten", [])]
)
def test_forget_saved_goes_by_the_verdict_on_a_name_that_uninstall_let_go(
    joined, supervisor, expected, codes
):
    supervisor.secrets["node-1"] = expected
    joined.ok("install")
    joined.set_hostname("node-1.example.com")
    joined.write(PASSWORD, "overwritten")
    joined.ensure()
    joined.run("check")
    assert "node-1 would be" in joined.ok("uninstall", "--json").finding("name-not-held")["message"]
    assert joined.run("forget", "--saved", "--yes", "--json").codes == codes


def test_with_no_server_to_ask_each_store_can_be_cleared(joined):
    joined.write(PASSWORD, "overwritten")
    joined.ensure()
    fix = joined.run("forget", "--saved", "--yes", "--json").finding("password-changed")["fix"]
    for place in STORES:
        joined.follow(fix.replace("PLACE", f"{place}/"), stdin="y\n")
    joined.ok("forget", "--saved", "--yes")
    assert joined.password == "overwritten"


def test_forget_saved_does_not_go_by_an_acceptance_under_a_stray_name(joined, supervisor):
    supervisor.secrets["node-1"] = "the-joined-password"
    joined.write(PASSWORD, "overwritten")
    joined.set_hostname("dhcp-7")
    joined.ok("check")
    joined.set_hostname("node-1")
    assert joined.run("forget", "--saved", "--yes", "--json").codes == ["password-changed"]
