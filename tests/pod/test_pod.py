"""The chart's values, through the real image, to a host's disk."""

import json
import os
import re
import signal

import pytest
import yaml

from nodepw_agent.cluster.hashes import parse_hash
from nodepw_agent.config import CHART_FILE
from nodepw_agent.host import efi
from nodepw_agent.pod.place import UNPACKED
from tests.pod import guide
from tests.pod.artifacts import another_bundle
from tests.pod.host import JOINED_PASSWORD
from tests.support.dist import release_file
from tests.support.node import CONFIG, PASSWORD, RECORDS
from tests.support.parts import REPOSITORY, background, sh, wait_until
from tests.support.pki import kubelet_certificate

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fleet")]

PROGRAM = "/usr/local/bin/nodepw-agent"
UNITS = "/etc/systemd/system"
DROP_IN = f"{UNITS}/rke2-agent.service.d/90-nodepw-agent.conf"
TIMER = f"{UNITS}/nodepw-agent-report.timer"
READ_ONLY = "mount --bind {0} {0}; mount -o remount,bind,ro {0};"
IN_RAM = "mount -t tmpfs -o mode=755 ram {};"
ALL_IN_RAM = "".join(
    f"cp -a {top} run/{top[-3:]}; mount --bind run/{top[-3:]} {top};"
    for top in ("etc", "var", "opt", "usr/local")
)
UNMOUNTED_STORE = {"stores": [{"path": "/mnt/typo/store", "mount": "/mnt/typo"}]}


def contents(state):
    return {path: entry and entry[0] for path, entry in state.items()}


def test_a_joined_host_is_hooked_under_its_own_name_and_a_second_run_changes_nothing(host, image):
    host.disk.remove(UNPACKED[0])
    assert host.chart().stdout == guide.sample("logs daemonset")
    assert host.disk.path(PROGRAM).read_bytes() == image.bundle
    assert host.disk.record()["name"] == "node-1"
    assert PROGRAM in host.disk.read(f"{UNITS}/rke2-server.service.d/90-nodepw-agent.conf")
    assert host.disk.read(TIMER)
    assert not host.disk.path("/etc/rancher/nodepw-agent").exists()

    before = host.state()
    host.disk.write("/usr/local/bin/.nodepw-agent.new", "left by a pod that was killed")
    assert "Nothing has changed" in host.chart().stdout
    assert host.state() == before

    host.disk.remove("/etc/rancher/node")
    host.hook()
    assert host.disk.password == JOINED_PASSWORD

    host.chart(report={"enabled": False})
    assert host.disk.read(TIMER) is None


@pytest.mark.parametrize(
    ("mounts", "directory"),
    [
        pytest.param(READ_ONLY.format("usr/local"), "/opt/bin", id="flatcar"),
        pytest.param(
            READ_ONLY.format("usr/local") + IN_RAM.format("opt"),
            "/var/lib/rancher/nodepw-agent-bin",
            id="only-var-lasts",
        ),
        pytest.param(
            "mount -o remount,bind,noexec usr/local; chmod 777 opt",
            "/var/lib/rancher/nodepw-agent-bin",
            id="noexec-and-open-to-all",
        ),
    ],
)
def test_the_program_goes_where_it_lasts_and_only_root_can_change_it(
    stopped_host, mounts, directory
):
    with stopped_host.running(mounts) as host:
        assert f"at {directory}/nodepw-agent." in host.chart().stdout
        host.disk.remove(PASSWORD)
        host.hook()
        assert host.disk.password == JOINED_PASSWORD


def test_a_host_that_is_all_in_ram_is_hooked_with_a_warning(stopped_host):
    stopped_host.disk.remove(UNPACKED[0])
    with stopped_host.running(ALL_IN_RAM) as host:
        done = host.chart()
        assert f"at {PROGRAM}." in done.stdout
        assert "[wiring-not-durable]" in done.stderr


def test_a_hook_that_came_with_the_boot_still_counts_after_the_pod_has_renewed_it(
    stopped_host, image
):
    with stopped_host.running(ALL_IN_RAM) as host:
        host.disk.write(PROGRAM, image.bundle, 0o755)
        host.sh(f"{PROGRAM} install --program /opt/old; touch /etc/.ignition-result.json")
        host.image_changes.write("/nodepw-agent.run", another_bundle(image.bundle))
        done = host.chart()
        assert f"at {PROGRAM}." in done.stdout and PROGRAM in host.disk.read(DROP_IN)
        assert "wiring-not-durable" not in done.stderr + host.sh(f"{PROGRAM} status --json || true")


def test_a_named_directory_is_used_or_refused(host):
    before = host.state()
    said = host.chart(status=1, programDirectory="/usr/share/mine").stderr
    assert "/usr/share/mine is read-only. [no-program-directory]" in said
    assert host.state() == before
    host.chart(programDirectory="/srv/it's $(HOME)")
    assert host.disk.path("/srv/it's $(HOME)/nodepw-agent").exists()
    host.chart(removeHook=True)
    assert not host.disk.path("/srv/it's $(HOME)/nodepw-agent").exists()


def test_an_upgrade_and_a_rollback_swap_the_file_whole_and_a_broken_image_does_not(host, image):
    host.chart()
    for bundle in (another_bundle(image.bundle), image.bundle):
        host.image_changes.write("/nodepw-agent.run", bundle)
        with host.disk.path(PROGRAM).open("rb") as in_use:
            host.chart()
            assert in_use.read() != bundle
        assert host.disk.path(PROGRAM).read_bytes() == bundle

    before, trees = host.state(), host.sh(f"ls {UNPACKED[0]}")
    tree = re.search(rb"nodepw_tree=(\S+)", image.bundle)[1]
    cut_short = image.bundle.replace(tree, tree[:-4] + b"next", 1)[:1_000_000]
    host.image_changes.write("/nodepw-agent.run", cut_short)
    said = host.chart(status=1, config={"name": "always"}).stderr
    assert "cut short" in said
    assert "[program-failed]" in said
    assert host.disk.path(PROGRAM).read_bytes() == image.bundle
    assert {path: host.state()[path] for path in before} == before
    assert host.sh(f"ls {UNPACKED[0]}") == trees
    assert host.sh("ls -A /usr/local/bin").split() == ["nodepw-agent", "rke2"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"config": {"nmae": "always"}}, "The chart's value `config`, line 1: unknown key `nmae`"),
        ({"config": {"seed": {"type": "file", "path": "seed"}}}, "must be an absolute path"),
        ({"config": UNMOUNTED_STORE}, "/mnt/typo is not mounted"),
        ({"programDirectory": "/run/mine"}, "/run/mine is in RAM"),
        ({"unit": "kubelet"}, "This host has no kubelet.service"),
    ],
)
def test_a_bad_value_fails_the_pod_and_leaves_a_new_host_as_it_was(host, values, cause):
    host.disk.remove(UNPACKED[0])
    before = host.state()
    assert cause in host.chart(status=1, **values).stderr
    assert host.state() == before


def test_naming_the_unit_that_this_host_does_not_run_fails_the_pod(host):
    host.disk.unit("rke2-server", "/usr/local/bin/rke2 server")
    said = host.chart(status=1, unit="rke2-server.service").stderr
    assert "This host runs rke2-agent.service, and not rke2-server.service" in said


def test_a_bad_value_in_an_upgrade_leaves_the_old_program_and_configuration(host, image):
    host.chart(config={"name": "always"}, report={"enabled": False})
    before = host.state()
    host.image_changes.write("/nodepw-agent.run", another_bundle(image.bundle))
    no_such_tool = {"stores": [{"path": "/var/lib/x", "seal": {"with": "clevis", "pin": "tpm2"}}]}
    for config in (UNMOUNTED_STORE, no_such_tool, {"seed": {"path": "/etc/no-seed"}}):
        assert "[config-unworkable]" in host.chart(status=1, config=config).stderr
        assert contents(host.state()) == contents(before)


def test_a_value_that_leaves_no_lasting_copy_is_refused(stopped_host):
    with stopped_host.running(IN_RAM.format("etc/rancher/node")) as host:
        host.disk.write(PASSWORD, JOINED_PASSWORD)
        host.chart(config={"stores": [{"path": "/var/lib/store"}]})
        said = host.chart(status=1, config={"stores": [{"path": "/run/store"}]}).stderr
        assert "would no longer survive a reboot" in said
        assert "/var/lib/store" in host.disk.read(CHART_FILE)


def test_a_failed_install_takes_the_program_and_the_units_back(host):
    host.disk.write(f"{UNITS}/k3s.service.d", "a file, where a directory is needed")
    assert "k3s.service.d" in host.chart(status=1).stderr
    assert not host.disk.path(PROGRAM).exists()
    assert host.disk.read(DROP_IN) is None


def test_a_pod_that_is_deleted_halfway_takes_its_changes_back(host):
    hang = b"#!/bin/sh\nnodepw_payload_start=\ntouch /run/tried; exec sleep 600\n"
    host.image_changes.write("/nodepw-agent.run", hang)
    host.disk.remove(UNPACKED[0])
    before = host.state()
    with background(*host.pod_command("install")) as nsenter:
        wait_until(host.disk.path("/run/tried").exists, 120)
        # By a handle that is checked once it is open: a bare id could pass to another process.
        pod = sh("pgrep", "-P", nsenter.pid)
        with open(os.pidfd_open(int(pod))) as handle:
            assert sh("pgrep", "-P", nsenter.pid) == pod
            signal.pidfd_send_signal(handle.fileno(), signal.SIGTERM)
        assert nsenter.wait(120) == 128 + signal.SIGTERM
    assert host.state() == before


def test_the_hosts_own_configuration_wins_and_is_never_written(host):
    own = host.disk.write(CONFIG, "stores: [{path: /var/lib/own}]  # mine\n")
    inode = own.stat().st_ino
    argv = ["echo", "$(HOME) $$ 'é' \"<x>\" #: 010", "ab" * 32]
    seed = {"argv": ["sh", "-c", 'echo "$2"', *argv]}
    done = host.chart(config={"stores": [{"path": "/var/lib/chart"}], "seed": seed})
    assert f"`stores` keeps the value that it has in {CONFIG}" in done.stdout
    assert yaml.safe_load(host.disk.read(CHART_FILE)) == {"seed": seed}
    assert host.disk.record("/var/lib/own/identity.json")["password"] == JOINED_PASSWORD

    assert "[no-firmware]" in host.chart(keepInFirmware=True).stderr
    assert yaml.safe_load(host.disk.read(CHART_FILE)) == {"keep-in-firmware": True}
    host.chart()
    assert host.disk.read(CHART_FILE) is None
    host.chart(removeHook=True)
    assert own.stat().st_ino == inode


def test_firmware_that_cannot_be_used_is_a_warning_and_holds_up_no_roll_out(host):
    host.disk.write(efi.FILE, "another program's")
    assert "[store-unwritable]" in host.chart(keepInFirmware=True).stderr
    assert host.disk.record()["password"] == JOINED_PASSWORD


def test_a_masked_hook_stays_masked_and_the_log_says_so(host):
    host.disk.path(DROP_IN).parent.mkdir()
    host.disk.path(DROP_IN).symlink_to("/dev/null")
    assert "rke2-agent.service is NOT hooked" in host.chart().stdout
    assert host.disk.path(DROP_IN).is_symlink()


def test_a_host_whose_own_configuration_is_broken_is_left_as_it_was(host):
    host.disk.remove(UNPACKED[0])
    host.disk.write(CONFIG, "name: [unclosed\n")
    before = host.state()
    assert f"{CONFIG}, line" in host.chart(status=1).stderr
    assert host.state() == before


def test_a_packaged_host_keeps_its_program_and_units_and_gains_reports(stopped_host):
    sh("tar", "-xf", release_file("tar.gz"), "-C", stopped_host.disk.root)
    with stopped_host.running() as host:
        assert "/usr/bin/nodepw-agent was installed in another way" in host.chart().stdout
        assert not host.disk.path(PROGRAM).exists()
        assert host.disk.read(DROP_IN) is None
        assert "/usr/bin/nodepw-agent report" in host.disk.read(TIMER.replace("timer", "service"))
        host.chart(removeHook=True)
        assert host.disk.read(TIMER) is None
        assert json.loads(host.sh("nodepw-agent status --json || true"))["installed"]


def test_an_older_program_from_elsewhere_is_left_alone_with_a_warning(host):
    host.disk.write(PROGRAM, "#!/bin/sh\necho nodepw-agent 0.2.0\n", 0o755)
    before = host.state()
    assert "[program-too-old]" in host.chart(config={"name": "always"}).stderr
    host.chart(removeHook=True)
    assert host.state() == before


def test_okds_kubelet_is_hooked_when_it_is_named(host):
    host.disk.remove("/usr/local/lib/systemd", PASSWORD, f"{UNITS}/multi-user.target.wants")
    host.disk.unit("kubelet", "/usr/bin/kubelet --hostname-override=${KUBELET_NODE_NAME}")
    certificate = kubelet_certificate("node-1").pem
    host.disk.write("/var/lib/kubelet/pki/kubelet-client-current.pem", certificate)
    assert "on OKD, kubelet.service" in host.chart(status=1).stderr
    host.chart(unit="kubelet.service")
    assert host.disk.read(DROP_IN) is None
    host.sh("echo node-1.example.com >/proc/sys/kernel/hostname")
    host.hook("kubelet.service")
    assert host.disk.read("/run/nodepw-agent.d/kubelet/node.env") == "KUBELET_NODE_NAME=node-1"


def test_removing_the_hook_leaves_only_the_password_and_its_copies(host):
    before = host.state()
    host.chart(config={"name": "always"})
    host.chart(removeHook=True)
    left = {path for path, entry in host.state().items() if entry and path not in before}
    assert left == {f"{host.disk.root}{path}" for path in RECORDS}
    assert not host.disk.path(UNPACKED[0]).exists()
    assert host.disk.password == JOINED_PASSWORD
    assert "nothing to remove" in host.chart(removeHook=True).stdout


def test_removing_the_hook_leaves_a_program_that_the_hosts_own_unit_file_runs(host):
    own = f"[Service]\nExecStartPre={PROGRAM} ensure --unit %n\n"
    host.disk.write(f"{UNITS}/rke2-agent.service.d/50-own.conf", own)
    host.chart()
    assert "50-own.conf is not ours" in host.chart(removeHook=True).stdout
    assert host.disk.read(DROP_IN) is None
    host.sh(f"{PROGRAM} ensure --unit rke2-agent.service")


def test_the_places_that_are_cleared_are_the_bundles():
    script = (REPOSITORY / "packaging/files/bundle.sh").read_text()
    assert set(re.findall(r"[ =](/[\w/]+/nodepw-agent-bundle)\b", script)) == set(UNPACKED)


def test_the_hash_goes_to_the_termination_message_alone_with_or_without_the_hook(host):
    for _ in ("from the image's program", "from the host's"):
        before = host.state()
        done = host.pod("hash")
        assert done.status == 0, done
        assert parse_hash(host.termination_message).matches(JOINED_PASSWORD)
        assert "$1:" not in done.stdout + done.stderr
        assert host.state() == before
        host.chart()
    host.disk.remove(PASSWORD, *RECORDS)
    assert "[no-password]" in host.pod("hash").stderr
    assert host.termination_message == ""


def test_the_hash_is_not_asked_of_a_program_that_another_user_put_there(host):
    os.chown(host.disk.write(PROGRAM, "#!/bin/sh\ntouch /run/ran\n", 0o755), 65534, 0)
    assert f"{PROGRAM} is not used" in host.pod("hash").stderr
    assert parse_hash(host.termination_message).matches(JOINED_PASSWORD)
    assert not host.disk.path("/run/ran").exists()


def test_a_pod_that_cannot_see_the_host_says_so(host):
    done = host.pod("install", host_pid=False)
    assert done.status == 1
    assert "does not see the host's processes. [pod-not-privileged]" in done.stderr
