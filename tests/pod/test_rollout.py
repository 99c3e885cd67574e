"""What the pod decides, on a scratch root. test_pod.py takes the real image to a host."""

import itertools
import json
import os
import shutil
from functools import partial

import pytest

from nodepw_agent.agent.unit import CURRENT_CONFIG
from nodepw_agent.config import CHART_FILE
from nodepw_agent.findings import NO_AIM, Problem
from nodepw_agent.host import process
from nodepw_agent.host.root import Root
from nodepw_agent.pod.host import Program, why_untrusted
from nodepw_agent.pod.settings import file_content
from tests.pod.quick_host import (
    BUNDLE,
    JOINED_PASSWORD,
    NEXT_BUNDLE,
    QuickHost,
    is_killed_at,
    run_bundle_in_process,
)
from tests.support.node import AGENT_CONFIG, CONFIG, EFI_DIRECTORY, ID, PASSWORD, RECORDS, VARIABLE
from tests.support.parts import need_root

PROGRAM = "/usr/local/bin/nodepw-agent"
DROP_IN = "/etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf"
TIMER = "nodepw-agent-report.timer"
GOOD = {"stores": [{"path": "/var/lib/store"}]}
UNMOUNTED = {"stores": [{"path": "/mnt/typo/store", "mount": "/mnt/typo"}]}
UNWRITABLE = {"stores": [{"path": f"{PASSWORD}/store"}]}  # Shows only in a save.
PLANTED = '#!/bin/sh\ntouch "$0.ran"\nnodepw_payload_start=\n'
NOBODY = 65534


@pytest.fixture
def host(tmp_path, monkeypatch):
    need_root()
    monkeypatch.setattr(process, "run", partial(run_bundle_in_process, tmp_path / "host"))
    return QuickHost(tmp_path / "host")


def refusal(action):
    with pytest.raises(Problem) as raised:
        action()
    return raised.value.finding


def codes(log):
    return [finding.code for finding in log.findings]


def ours(host):
    return {path for path in host.state() if "nodepw" in path.lower() or "identity" in path}


OPENINGS = {
    "/opt/bin/nodepw-agent belongs to another user": lambda file: os.chown(file, NOBODY, 0),
    "/opt/bin/nodepw-agent can be written by other": lambda file: file.chmod(0o757),
    "/opt/bin belongs to another user": lambda file: os.chown(file.parent, NOBODY, 0),
    "/opt/bin can be written by other": lambda file: file.parent.chmod(0o775),
    "/opt can be written by other": lambda file: file.parents[1].chmod(0o1777),
}


@pytest.mark.parametrize("why", OPENINGS)
def test_a_file_that_another_user_could_have_put_there_is_neither_run_nor_hooked(host, why):
    planted = host.write("/opt/bin/nodepw-agent", PLANTED, 0o755)
    OPENINGS[why](planted)
    assert why in refusal(Program(Root(str(host.root)), "/opt/bin/nodepw-agent").run).message
    assert why in refusal(partial(host.install, directory="/opt/bin")).message
    host.ok("install", "--program", "/opt/bin/nodepw-agent")

    log = host.install()
    assert (log.findings[0].code, why in log.findings[0].message) == ("program-not-roots", True)
    assert f" {PROGRAM} ensure" in host.read(DROP_IN)
    host.take_off(purge=True)
    assert os.listdir(planted.parent) == ["nodepw-agent"]
    assert planted.read_text() == PLANTED


def test_each_link_on_the_way_to_a_program_is_checked(host):
    host.write("/srv/real/program", PLANTED, 0o755)
    host.path("/home/user").mkdir(parents=True)
    host.path("/home/user/link").symlink_to("../../srv/real")
    host.path(PROGRAM).symlink_to("/home/user/link/program")
    root = Root(str(host.root))
    assert why_untrusted(root, PROGRAM) is None
    os.chown(host.path("/home/user"), NOBODY, 0)
    assert why_untrusted(root, PROGRAM) == "/home/user belongs to another user than root"


def test_a_directory_of_links_that_form_a_loop_is_passed_over(host):
    host.path("/opt").symlink_to("/opt")
    assert f"at {PROGRAM}." in host.install().lines[0]


def test_another_users_directory_is_not_on_the_programs_path(host):
    host.write("/usr/bin/show", '#!/bin/sh\necho "$PATH"', 0o755)
    host.path("/usr/local/bin").chmod(0o777)
    path = Program(Root(str(host.root)), "/usr/bin/show").run().stdout.decode()
    assert "/usr/bin" in path
    assert "/usr/local/bin" not in path


def new_host(_host):
    pass


def hooked_host(host):
    host.install(config=GOOD, report=False)


def host_with_firmware(host):
    host.path(EFI_DIRECTORY).mkdir(parents=True)
    host.install(config={**GOOD, "keep-in-firmware": True})


RUNS = {
    "install": (new_host, lambda host: host.install(config=GOOD), None),
    "upgrade": (hooked_host, lambda host: host.install(NEXT_BUNDLE), None),
    "bad value": (hooked_host, lambda host: host.install(NEXT_BUNDLE, UNMOUNTED), "not mounted"),
    "bad save": (hooked_host, lambda host: host.install(config=UNWRITABLE), "not a directory"),
    "purge": (host_with_firmware, lambda host: host.take_off(purge=True, config=GOOD), None),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("prepare", "action", "fault"), RUNS.values(), ids=RUNS)
def test_after_a_kill_at_any_step_the_next_run_ends_as_an_undisturbed_one(
    host, tmp_path, prepare, action, fault
):
    def finish():
        if fault:
            assert fault in refusal(partial(action, host)).message.lower()
        else:
            action(host)
        # A record has the time of its writing.
        return {p: "identity" in p or content for p, content in host.state().items()}

    prepare(host)
    start = shutil.copytree(host.root, tmp_path / "start", symlinks=True)
    expected = finish()
    for step in itertools.count():
        shutil.rmtree(host.root)
        shutil.copytree(start, host.root, symlinks=True)
        if not is_killed_at(step, partial(action, host)):
            break
        assert host.password == JOINED_PASSWORD
        assert not host.read(DROP_IN) or host.path(PROGRAM).read_bytes().startswith(BUNDLE)
        assert finish() == expected, f"after a kill at step {step}"
    assert step > 5


def test_systemd_is_reloaded_only_if_it_is_behind_and_a_stopped_timer_is_started(host):
    host.install()
    assert host.read("/run/started") == TIMER
    host.remove("/run/started", "/run/reloads")
    assert "Nothing has changed." in host.install().lines
    assert (host.read("/run/started"), host.read("/run/reloads")) == (TIMER, None)


def test_a_timer_that_does_not_start_fails_the_pod_unless_it_is_masked(host):
    host.write("/usr/bin/systemctl", '#!/bin/sh\n[ "$1" != start ] || ! echo no >&2', 0o755)
    assert refusal(host.install).message == "systemctl start failed: no."
    host.remove(f"/etc/systemd/system/{TIMER}")
    host.path(f"/etc/systemd/system/{TIMER}").symlink_to("/dev/null")
    assert "unit-masked" in codes(host.install())


@pytest.mark.parametrize("config", [UNMOUNTED, UNWRITABLE, {"seed": {"path": "/etc/no-seed"}}])
def test_a_bad_value_is_refused_even_if_its_file_is_there_already(host, config):
    host.install()
    host.write(CHART_FILE, file_content(config))
    assert refusal(partial(host.install, config=config)).code == "config-unworkable"
    host.install(config=GOOD)
    assert host.record("/var/lib/store/identity.json")["password"] == JOINED_PASSWORD


def test_a_store_that_is_away_for_a_while_stays_configured(host):
    host.install(config=GOOD)
    host.path("/var/lib/store").rename(host.path("/var/lib/away"))
    host.write("/var/lib/store", "in the way")
    assert refusal(partial(host.install, config=GOOD)).code == "config-unworkable"
    assert "/var/lib/store" in host.read(CHART_FILE)


def test_firmware_that_does_not_work_is_no_fault_of_the_stores(host):
    host.write(VARIABLE, "another program's")
    assert "store-unwritable" in codes(host.install(config={**GOOD, "keep-in-firmware": True}))


def test_a_program_that_lost_its_mode_is_put_there_again(host):
    host.install()
    host.path(PROGRAM).chmod(0o644)
    host.install()
    assert os.access(host.path(PROGRAM), os.X_OK)


def give_to_machine_config(host, *files):
    host.ok("install", "--program", PROGRAM)
    host.write(DROP_IN, f"# As rendered by another release.\n{host.read(DROP_IN)}\n")
    unit = {"name": "rke2-agent.service", "dropins": [{"name": "90-nodepw-agent.conf"}]}
    config = {"systemd": {"units": [unit]}, "storage": {"files": [{"path": p} for p in files]}}
    host.write(CURRENT_CONFIG, json.dumps({"spec": {"config": config}}))


@pytest.mark.parametrize(
    ("owned", "program"), [((), NEXT_BUNDLE), ((PROGRAM,), BUNDLE)], ids=["drop-in", "both"]
)
def test_what_a_machine_config_owns_is_left_and_the_rest_is_done(host, owned, program):
    host.write(PROGRAM, BUNDLE, 0o755)
    give_to_machine_config(host, *owned)
    drop_in = host.disk()[DROP_IN]
    assert "belongs to a MachineConfig" in host.install(NEXT_BUNDLE, GOOD).lines[0]
    assert host.read("/run/started") == TIMER
    assert "not-purged" in codes(host.take_off(purge=True))
    assert (host.disk()[DROP_IN], host.path(PROGRAM).read_bytes()) == (drop_in, program)
    assert host.read(f"/etc/systemd/system/{TIMER}") is None
    assert host.record("/var/lib/store/identity.json")["password"] == JOINED_PASSWORD


def test_uninstall_by_hand_leaves_a_machine_configs_drop_in_and_what_that_needs(host):
    give_to_machine_config(host)
    assert "owned-by-machine-config" in host.run("uninstall", "--json").codes
    assert "another release" in host.read(DROP_IN)
    assert host.read("/etc/systemd/system/nodepw-agent-heal@.service")


def older(version):
    """A bundle that tells its version, and leaves a trace if it is asked for more."""
    script = f'echo nodepw-agent {version}; [ "$1" = --version ] || touch "$0.ran"'
    return f"#!/bin/sh\nnodepw_payload_start=\n{script}"


def test_a_release_that_would_rewrite_a_machine_configs_file_is_not_asked_to_install(host):
    host.write(PROGRAM, older("0.2.0"), 0o755)
    give_to_machine_config(host, PROGRAM)
    before = host.state()
    assert codes(host.install()) == ["program-too-old"]
    host.take_off()
    assert {**host.state(), "loaded": ""} == before


@pytest.mark.parametrize("program", [None, "#!/bin/sh\nnodepw_payload_start=\nexit 1"])
def test_the_hook_is_removed_even_if_its_program_is_gone_or_broken(host, program):
    host.install()
    host.remove(PROGRAM)
    if program:
        host.write(PROGRAM, program, 0o755)
    host.take_off()
    assert ours(host) == {*RECORDS, *map(os.path.dirname, RECORDS)}


@pytest.mark.parametrize("removed_before", [False, True])
def test_a_purge_leaves_nothing_of_ours_but_the_live_password(host, removed_before):
    host.install()
    host_with_firmware(host)
    assert {VARIABLE, "/var/lib/store/identity.json", *RECORDS} < ours(host)
    if removed_before:
        host.take_off()
    host.take_off(purge=True, config=GOOD)
    assert (ours(host), host.password) == (set(), JOINED_PASSWORD)


def test_a_purge_needs_no_help_from_an_older_bundle(host):
    host.install()
    host.write(PROGRAM, older("0.2.9"), 0o755)
    host.take_off(purge=True)
    assert ours(host) == set()


def lose_the_password(host):
    host.remove(PASSWORD)


def lose_the_id(host):
    host.write(AGENT_CONFIG, "with-node-id: true\n")
    host.write(ID, "0a1b2c3d\n")
    host.ensure()
    host.remove(ID)


def overwrite_the_password(host):
    host.write(PASSWORD, "made-by-the-agent")
    host.ensure()


def break_the_firmware(host):
    host.remove(VARIABLE)
    host.path(VARIABLE).mkdir()  # Reading it fails.


NEEDS = {
    "no-password": lose_the_password,
    "no-id": lose_the_id,
    "standby-staged": lambda host: host.ok("rotate"),
    "password-changed": overwrite_the_password,
    "config-invalid": lambda host: host.write(CONFIG, "timeuot: 5\n"),
    "store-unavailable": break_the_firmware,
}


@pytest.mark.parametrize("code", NEEDS)
def test_a_purge_takes_neither_a_copy_that_may_be_needed_nor_the_hook(host, code):
    host_with_firmware(host)
    NEEDS[code](host)
    before = host.state()
    assert refusal(partial(host.take_off, purge=True, config=GOOD)).code == code
    assert host.state() == before


def test_a_purge_that_could_not_read_the_firmware_succeeds_once_it_can(host):
    host_with_firmware(host)
    break_the_firmware(host)
    assert refusal(partial(host.take_off, purge=True, config=GOOD)).code == "store-unavailable"
    assert PROGRAM in ours(host)
    host.remove(VARIABLE)
    host.take_off(purge=True, config=GOOD)
    assert ours(host) == set()


def test_firmware_that_nobody_asked_for_does_not_hold_up_a_purge(host):
    host.write("/sys/firmware/acpi/tables/TPM2", "announced, but it has no device")
    host.install()
    assert codes(host.take_off(purge=True)) == ["store-unavailable"]
    assert ours(host) == set()


def test_a_fix_that_needs_the_removed_program_says_how_to_get_it_back(host):
    host.install(config=GOOD)
    host.take_off()
    host.remove(PASSWORD)
    fix = NO_AIM.spell(refusal(partial(host.take_off, purge=True, config=GOOD)).fix)
    assert "removeHook=false" in fix.splitlines()[0]
    host.install(config=GOOD)
    host.follow(fix)
    host.take_off(purge=True, config=GOOD)
    assert (ours(host), host.password) == (set(), JOINED_PASSWORD)


@pytest.mark.parametrize("purge", [False, True])
def test_a_removal_warns_of_a_name_that_only_the_hook_held(host, purge):
    host.install()
    host.ensure()
    host.set_hostname("node-1.example.com")
    assert codes(host.take_off(purge=purge)) == ["name-not-held"]


def test_a_hook_that_stays_keeps_its_copies(host):
    own = f"[Service]\nExecStartPre={PROGRAM} ensure --unit %n\n"
    host.write(DROP_IN.replace("90-nodepw-agent", "50-own"), own)
    host.install()
    assert "not-purged" in codes(host.take_off(purge=True))
    assert {PROGRAM, *RECORDS} < ours(host)
