"""Real systemd, the shipped drop-in and the bundle, with a root that is thrown away each time."""

import pytest

from tests.support.dist import bundle
from tests.support.guest import PROGRAM_IN_GUEST, Guest
from tests.support.node import CONFIG, LEFTOVER, PASSWORD, SEED_PASSWORD, SEED_TEXT
from tests.support.parts import sh

pytestmark = pytest.mark.slow


@pytest.fixture
def guest(tmp_path):
    return Guest(tmp_path).install()


def test_three_boots_give_one_password(guest):
    assert len({guest.boot().joined.password for _ in range(3)}) == 1


def test_without_the_hook_they_give_three(tmp_path):
    guest = Guest(tmp_path)
    assert len({guest.boot().joined.password for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("path", "content", "sign"),
    [
        (PROGRAM_IN_GUEST, None, "No such file"),
        (PROGRAM_IN_GUEST, "#!/bin/sh\necho crashing; kill -SEGV $$", "crashing"),
        (CONFIG, "stores: [", "config-invalid"),
    ],
    ids=["missing", "crashing", "misconfigured"],
)
def test_a_healthy_node_starts_whatever_is_wrong_with_the_tool(guest, path, content, sign):
    guest.image.write(PASSWORD, "healthy")
    guest.image.remove(path)
    if content:
        guest.image.write(path, content, 0o755)
    boot = guest.boot()
    assert boot.tries == [("joined", "node-1", "healthy")]
    assert sign in boot.journal


@pytest.mark.parametrize("content", [None, b"", bytes(33)], ids=["absent", "empty", "zeros"])
def test_a_node_waits_for_its_store_and_then_starts_by_itself(guest, content):
    password = guest.boot().joined.password
    store = {"type": "dir", "path": "/mnt/nodepw-agent", "mount": "/mnt"}
    guest.image.configure(timeout=1, stores=[store])
    if content is not None:
        guest.image.write(PASSWORD, content)
    boot = guest.boot("""
        await logged 'Scheduled restart job'
        test ! -e /out/agent.log
        mount --bind /var/lib /mnt
        await joined
    """)
    assert boot.tries == [("joined", "node-1", password)]


@pytest.mark.parametrize(("had_joined", "name"), [(True, "app-1"), (False, "elsewhere")])
def test_a_joined_name_is_held_when_the_host_name_changes_after_the_hook(guest, had_joined, name):
    if had_joined:
        guest.image.write(PASSWORD, "joined")
    rename = "[Service]\nExecStartPre=/bin/hostname elsewhere\n"
    guest.image.write("/etc/systemd/system/rke2-agent.service.d/99-dhcp.conf", rename, 0o644)
    boot = guest.boot("await joined; hostname", hostname="app-1")
    assert (boot.joined.name, boot.stdout) == (name, "elsewhere\n")


def test_the_operators_name_wins_at_once_and_nothing_goes_stale(guest):
    boot = guest.boot("""
        await joined
        again() { systemctl daemon-reload; systemctl restart rke2-agent; }
        unit=/etc/systemd/system/rke2-agent.service.d/name.conf
        echo RKE2_NODE_NAME=by-file >/etc/default/rke2-agent; again
        rm /etc/default/rke2-agent; again
        printf '[Service]\\nEnvironment=RKE2_NODE_NAME=by-unit\\n' >$unit; again
        printf '[Service]\\nExecStart=\\nExecStart=/usr/local/bin/rke2 agent ' >$unit
        echo --node-name by-flag >>$unit; again
        rm $unit; mkdir /etc/rancher/rke2
        echo 'node-name: by-config' >/etc/rancher/rke2/config.yaml; again
        test ! -e /run/nodepw-agent.d/rke2-agent/node.env
        rm /etc/rancher/rke2/config.yaml; hostname new-host; again
        systemctl stop rke2-agent; test ! -e /run/nodepw-agent.d/rke2-agent
    """)
    names = ["node-1", "by-file", "node-1", "by-unit", "by-flag", "by-config", "new-host"]
    assert [each.name for each in boot.tries] == names


def test_a_seed_passed_as_a_credential_is_used(guest):
    boot = guest.boot("await joined", f"--set-credential=nodepw-agent.seed:{SEED_TEXT}")
    assert boot.joined.password == SEED_PASSWORD


def test_a_credential_that_does_not_decrypt_does_not_stop_a_healthy_node(guest, tmp_path):
    key = {"SYSTEMD_CREDENTIAL_SECRET": str(tmp_path / "key"), "PATH": "/usr/bin"}
    encrypt = ("systemd-creds", "encrypt", "--with-key=host", "--name=nodepw-agent.seed", "-", "-")
    sealed = "".join(sh(*encrypt, input=SEED_TEXT, env=key).split())
    guest.image.write(PASSWORD, "healthy")
    boot = guest.boot(
        "await joined; nodepw-agent status || true", f"--set-credential=nodepw-agent.seed:{sealed}"
    )
    assert boot.joined.password == "healthy"
    assert "another host's key" in boot.stdout


def test_install_on_a_running_node_restarts_nothing_and_takes_any_path(tmp_path):
    guest = Guest(tmp_path).install()
    guest.image.ok("uninstall")
    boot = guest.boot(r"""
        await joined
        odd="/var/it's 100% \$HOME \\n;x"; mkdir "$odd"; mv /usr/local/bin/nodepw-agent "$odd"
        "$odd/nodepw-agent" install; "$odd/nodepw-agent" status
        test "$(wc -l </out/agent.log)" = 1
        rm -r /etc/rancher; systemctl restart rke2-agent
        chown 12345 "$odd/nodepw-agent"; "$odd/nodepw-agent" install --json | grep program-not-roots
        PATH=/nowhere "$odd/nodepw-agent" install --unit k3s-x --json | grep reload-failed
        mv "$odd/nodepw-agent" /var; /var/nodepw-agent status | grep program-missing
        rm /etc/rancher/node/password
        /var/nodepw-agent status | grep 'could not start. The hook runs'
    """)
    assert boot.tries == [boot.joined] * 2


def test_a_unit_whose_path_lacks_the_usual_directories_still_starts(guest):
    guest.image.write("/etc/default/rke2-agent", "PATH=$PATH:/x\n")
    # The real agent is one static program. Its stand-in is a script, and needs its tools.
    start = (
        "[Service]\nExecStart=\nExecStart=/usr/bin/env PATH=/usr/bin /usr/local/bin/rke2 agent\n"
    )
    guest.image.write("/etc/systemd/system/rke2-agent.service.d/10-start.conf", start, 0o644)
    boot = guest.boot(f"""
        await joined
        rm -r /etc/rancher; systemctl restart rke2-agent
        rm {PROGRAM_IN_GUEST}; systemctl restart rke2-agent
        mkdir -p $(dirname {LEFTOVER}); mv {PASSWORD} {LEFTOVER}; systemctl restart rke2-agent
    """)
    assert boot.tries == [boot.joined] * 4


def test_an_image_made_before_it_had_the_program_boots_with_odd_fstab_lines(tmp_path):
    guest = Guest(tmp_path)
    guest.image.ok("install")
    guest.image.write(PROGRAM_IN_GUEST, bundle().read_bytes(), 0o755)
    guest.image.write("/etc/fstab", "LABEL=old /var/lib/rancher xfs noauto\n", 0o644)
    assert "Generated a new identity" in guest.boot().journal


def test_another_hooked_unit_and_a_typo_leave_the_name_held(guest):
    guest.image.write(PASSWORD, "joined")
    guest.image.unit("k3s-other", "/bin/sleep infinity", "Environment=RKE2_NODE_NAME=other")
    guest.image.ok("install", "--unit", "k3s-other", "--program", PROGRAM_IN_GUEST)
    # It starts and stops between the agent's hook and the agent.
    meddle = (
        "[Service]\nExecStartPre=/bin/sh -c 'systemctl start k3s-other; systemctl stop k3s-other'\n"
    )
    guest.image.write("/etc/systemd/system/rke2-agent.service.d/99-meddle.conf", meddle, 0o644)
    boot = guest.boot(f"""
        await joined
        hostname node-1.lan; systemctl restart rke2-agent
        mkdir $(dirname {CONFIG}); echo 'nmae: always' >{CONFIG}
        hostname elsewhere; systemctl restart rke2-agent
    """)
    assert [each.name for each in boot.tries] == ["node-1"] * 3
