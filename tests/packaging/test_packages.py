"""The DEB, the RPM, the tar.gz and the sysext image, with the tools that hosts install them by."""

import gzip
import json
import sys

import pytest

from nodepw_agent.agent.unit import DROP_IN
from nodepw_agent.node.units import HEAL_UNIT, PACKAGED_PROGRAM, unit_files
from tests.packaging.guest import PACKAGE_COMMANDS
from tests.packaging.unpacked import VERSION_LINE
from tests.support.dist import release_file
from tests.support.node import CONFIG, PASSWORD, RECORDS, STORES
from tests.support.parts import REPOSITORY, need_programs, sh

pytestmark = pytest.mark.slow

UNITS = "/usr/lib/systemd/system"
JOINED = "0123456789abcdef0123456789abcdef"
AGENT = "[Service]\nExecStart=/bin/sleep infinity\n"


@pytest.fixture(params=PACKAGE_COMMANDS)
def kind(request):
    return request.param


def install(guest, kind):
    guest.add(release_file(kind), "/package")
    return guest.beside(PACKAGE_COMMANDS[kind]["install"])


def stored_passwords(guest):
    return [json.loads(guest.path(path).read_text())["identity"]["password"] for path in RECORDS]


def test_a_joined_node_is_saved_on_install_and_stays_so_after_removal(guest, kind):
    guest.write(PASSWORD, f"{JOINED}\n", 0o600)
    install(guest, kind)
    assert stored_passwords(guest) == [JOINED] * 2

    guest.beside(PACKAGE_COMMANDS[kind]["remove"])
    assert guest.inside("find /usr /etc -name '*nodepw*'").stdout == ""
    assert stored_passwords(guest) == [JOINED] * 2
    assert guest.path(PASSWORD).read_text() == f"{JOINED}\n"


def test_an_image_build_gets_the_units_and_the_manual_but_no_identity(guest, kind):
    assert "not saved" not in install(guest, kind).stderr
    for name, text in unit_files(PACKAGED_PROGRAM).items():
        assert guest.path(f"{UNITS}/{name}").read_text() == text
    page = gzip.decompress(guest.path("/usr/share/man/man1/nodepw-agent.1.gz").read_bytes())
    assert page == (REPOSITORY / "docs/nodepw-agent.1").read_bytes()
    for directory in ("/etc/rancher", "/etc/systemd", *STORES):
        assert not [path for path in guest.path(directory).rglob("*") if path.is_file()]


def test_a_failure_to_save_is_reported_and_does_not_fail_the_package(guest, kind):
    guest.write(PASSWORD, f"{JOINED}\n", 0o600)
    guest.write(CONFIG, "no-such-key: 1\n")
    assert "the identity is not saved yet" in install(guest, kind).stderr


@pytest.mark.parametrize("path", ["PATH='$PATH:/x'", "PATH="])
def test_the_scripts_and_the_launcher_need_nothing_from_path(guest, path):
    install(guest, "deb")
    guest.write(PASSWORD, f"{JOINED}\n", 0o600)
    guest.write("/usr/bin/systemctl", '#!/bin/sh\necho "$@"\n', 0o755)
    done = guest.inside(f"""
        mkdir -p /run/systemd/system
        {path} /var/lib/dpkg/info/nodepw-agent.postrm upgrade
        {path} /var/lib/dpkg/info/nodepw-agent.postinst configure
        rm {PASSWORD}
        {path} {PACKAGED_PROGRAM} ensure
    """)
    assert done.stdout.startswith("daemon-reload\n" * 2)
    assert guest.path(PASSWORD).read_text().strip() == JOINED


def test_under_systemd_a_running_agent_is_hooked_and_never_restarted(guest):
    guest.add(release_file("deb"), "/package")
    guest.write(PASSWORD, f"{JOINED}\n", 0o600)
    guest.write("/etc/systemd/system/rke2-agent.service", AGENT)
    said = guest.boot(f"""
        show() {{ systemctl show --value -p "$1" rke2-agent; }}
        systemctl start rke2-agent
        before=$(show InvocationID)
        dpkg -i /package >&2
        test "$(show InvocationID)" = "$before"
        show DropInPaths

        rm -r /etc/rancher
        systemctl restart rke2-agent
        cat {PASSWORD}

        before=$(show InvocationID)
        dpkg --purge nodepw-agent >&2
        test "$(show InvocationID)" = "$before"
        test -z "$(show DropInPaths)"
        show ActiveState
    """)
    drop_in, password, state = said.split()
    assert drop_in.endswith(f"/lib/systemd/system/rke2-agent.service.d/{DROP_IN}")
    assert (password, state) == (JOINED, "active")


def test_the_tarball_unpacks_over_a_root_and_systemd_finds_no_fault_in_its_units(guest):
    guest.add(release_file("tar.gz"), "/package")
    names = list(unit_files(PACKAGED_PROGRAM))
    agents = [name.split(".d/")[0] for name in names if ".service.d/" in name]
    for agent in agents:
        guest.write(f"/etc/systemd/system/{agent}", AGENT)
    assert guest.inside("tar -xf /package -C /; nodepw-agent --version").stdout == VERSION_LINE
    ours = [name.replace("@", "@rke2-agent") for name in names if "/" not in name]
    done = guest.inside(f"systemd-analyze verify --man=no {' '.join(agents + ours)}")
    assert done.stdout + done.stderr == ""


def test_bash_completes_a_command(guest):
    guest.add(release_file("tar.gz"), "/package")
    script = """
        . /usr/share/bash-completion/completions/nodepw-agent
        COMP_WORDS=(nodepw-agent ens) COMP_CWORD=1
        _nodepw_agent_completion nodepw-agent
        echo "${COMPREPLY[@]}"
    """
    assert guest.inside(f"tar -xf /package -C /; bash -c '{script}'").stdout == "ensure\n"


def test_the_sysext_merges_runs_and_unmerges(guest):
    need_programs("systemd-sysext")
    guest.add(release_file("raw"), "/var/lib/extensions/nodepw-agent.raw")
    done = guest.beside(f"""
        mount -t tmpfs tmpfs /run
        mount --make-shared "$ROOT"
        systemd-sysext --root="$ROOT" merge
        chroot "$ROOT" nodepw-agent --version
        cat "$ROOT{UNITS}/{HEAL_UNIT}"
        systemd-sysext --root="$ROOT" unmerge
        test ! -e "$ROOT{PACKAGED_PROGRAM}"
    """)
    assert done.stdout == VERSION_LINE + unit_files(PACKAGED_PROGRAM)[HEAL_UNIT]


def test_after_install_the_sysext_protects_the_first_start_of_a_boot(guest):
    # As a directory, since a container has no loop devices.
    extension = "/var/lib/extensions/nodepw-agent"
    guest.path(extension).parent.mkdir(parents=True)
    sh("unsquashfs", "-no-xattrs", "-dest", guest.path(extension), release_file("raw"))
    guest.boot("systemd-sysext refresh; nodepw-agent install")
    guest.write("/etc/systemd/system/rke2-agent.service", AGENT)
    guest.write(
        "/etc/systemd/system/scenario.service.d/agent.conf",
        "[Unit]\nWants=systemd-sysext.service rke2-agent.service\nAfter=rke2-agent.service\n",
    )
    password = guest.boot(f"cat {PASSWORD}").strip()
    assert stored_passwords(guest) == [password] * 2


def test_everything_in_the_sysext_has_an_selinux_label(guest):
    script = """import os, pathlib
for path in pathlib.Path().rglob("*"):
    print(path, os.getxattr(path, "security.selinux").decode().split(":")[2])"""
    mount = f'mount -o loop,ro {release_file("raw")} "$ROOT/mnt"; cd "$ROOT/mnt"'
    listing = guest.beside(f"{mount}; {sys.executable} -c '{script}'").stdout
    labels = dict(line.rsplit(" ", 1) for line in listing.splitlines())
    assert labels["usr"] == "usr_t"
    assert labels["usr/bin/nodepw-agent"] == "bin_t"
    assert labels[f"{UNITS[1:]}/{HEAL_UNIT}"] == "systemd_unit_file_t"
