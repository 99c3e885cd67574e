"""Where the bundle unpacks, in a root that has no Python."""

import re

import pytest

from nodepw_agent.node.units import HEAL_UNIT, unit_files
from tests.packaging.unpacked import VERSION_LINE, tree_name
from tests.support.dist import bundle
from tests.support.parts import REPOSITORY, need_programs

pytestmark = pytest.mark.slow

PROGRAM = "/usr/local/bin/nodepw-agent"
FIRST = "/var/lib/nodepw-agent-bundle"
PLACES = (
    FIRST,
    "/usr/local/lib/nodepw-agent-bundle",
    "/opt/nodepw-agent-bundle",
    "/run/nodepw-agent-bundle",
)
LIST_TREES = (
    "find /var /usr/local /opt /run /home -path /var/tmp -prune -o -name start.py -printf '%h\\n'"
)
AS_USER = "setpriv --reuid 1000 --regid 1000 --clear-groups env"


@pytest.fixture(autouse=True)
def installed(guest, small_bundle):
    guest.add(small_bundle, PROGRAM)


def mount(directory, options):
    return f"mkdir -p {directory}; mount -t tmpfs -o mode=755,{options} tmpfs {directory}\n"


def assert_runs_from(place, guest, setup, through=""):
    done = guest.inside(f"{setup}\n{through} {PROGRAM} --version\n{LIST_TREES}")
    assert (done.stdout, done.stderr) == (f"{VERSION_LINE}{place}/{tree_name()}\n", "")


def test_it_makes_a_private_place_and_leaves_the_stores_alone(guest):
    guest.add(bundle(), PROGRAM)
    assert_runs_from(FIRST, guest, "command -v python3 && exit 9; rm -rf /var/lib; umask 0")
    listing = guest.inside("find /var/lib -maxdepth 1 -printf '%m %p\\n'").stdout
    assert listing.splitlines() == ["755 /var/lib", f"700 {FIRST}"]


@pytest.mark.parametrize(
    ("setup", "place"),
    [
        pytest.param(mount(FIRST, "noexec"), 1, id="noexec"),
        pytest.param(mount(FIRST, "size=50m"), 1, id="nearly full"),
        pytest.param(mount(FIRST, "nr_inodes=8"), 1, id="out of inodes"),
        pytest.param(mount("/var", "ro") + mount("/usr/local/lib", "ro"), 2, id="read-only"),
        pytest.param("chmod 777 /var; chown 1000 /usr/local; chmod g+w /opt", 3, id="untrusted"),
        pytest.param(f"mkdir {FIRST}; mount -t ramfs ramfs {FIRST}", 0, id="no size"),
    ],
)
def test_it_takes_the_first_place_that_serves(guest, setup, place):
    assert_runs_from(PLACES[place], guest, setup)


@pytest.mark.parametrize("path", ["PATH='$PATH:/x'", "-i"])
def test_it_needs_nothing_from_path(guest, path):
    assert_runs_from(FIRST, guest, "", f"env {path}")


@pytest.mark.parametrize(
    ("var_lib", "local_options", "place"),
    [
        pytest.param("mount -t tmpfs -o mode=755 tmpfs", "exec", 1, id="tmpfs"),
        pytest.param("true", "exec", 1, id="overlay"),
        pytest.param("mount -o loop $ROOT/run/disk", "exec", 1, id="loop device in RAM"),
        pytest.param("mount --bind $TOP/var-lib", "exec", 0, id="both on disk"),
        pytest.param("true", "noexec", 0, id="the disk does not serve"),
    ],
)
def test_it_prefers_a_place_that_outlives_a_reboot(guest, var_lib, local_options, place):
    # As on Elemental, where /usr/local is on the disk and most of /var is an overlay in RAM.
    need_programs("mkfs.ext4")
    done = guest.beside(f"""
        mkdir -p $TOP/local/bin $TOP/var-lib && cp "$ROOT{PROGRAM}" $TOP/local/bin
        mount --bind -o {local_options} $TOP/local $ROOT/usr/local
        mount --bind /sys $ROOT/sys
        truncate -s 100M $ROOT/run/disk && mkfs.ext4 -q $ROOT/run/disk
        {var_lib} $ROOT/var/lib
        chroot $ROOT sh {PROGRAM} --version
        chroot $ROOT {LIST_TREES}
        chroot $ROOT find /var/lib -maxdepth 1 -name '*nodepw*'
    """)
    in_var_lib = [FIRST] if place == 0 else []
    trees = [f"{PLACES[place]}/{tree_name()}", *in_var_lib]
    assert (done.stdout.splitlines(), done.stderr) == ([VERSION_LINE.strip(), *trees], "")


def test_a_relative_place_below_an_unreadable_directory_is_refused(guest):
    script = f"mkdir -m 700 /shut; cd /shut; {AS_USER} NODEPW_AGENT_UNPACK_DIR=here {PROGRAM}"
    assert "the working directory cannot be read" in guest.inside(script, 1).stderr


def test_it_follows_the_symlinks_of_an_ostree_host(guest):
    setup = "mv /usr/local /var/usrlocal; ln -s ../var/usrlocal /usr/local\n"
    assert_runs_from("/var/usrlocal/lib/nodepw-agent-bundle", guest, setup + mount(FIRST, "ro"))


def test_it_moves_on_when_its_place_turns_noexec(guest):
    setup = (
        mount(FIRST, "exec") + f"{PROGRAM} --version >/dev/null; mount -o remount,noexec {FIRST}"
    )
    assert_runs_from(PLACES[1], guest, setup)


@pytest.mark.parametrize("opening", ["chmod o+w /var/lib", f"chown 1000 {FIRST}/*/"])
def test_it_never_runs_a_tree_that_another_user_could_have_changed(guest, opening):
    guest.write(f"{FIRST}/{tree_name()}/bin/python", "#!/bin/sh\necho planted\n", 0o755)
    guest.write(f"{FIRST}/{tree_name()}/start.py", "pass")
    assert guest.inside(f"{PROGRAM} ensure").stdout == "planted\n"
    assert guest.inside(f"{opening}; {PROGRAM} ensure").stdout == VERSION_LINE


def test_it_says_what_is_wrong_with_each_place(guest):
    setup = mount("/var", "noexec") + mount("/usr/local/lib", "size=1m") + mount("/opt", "ro")
    lines = guest.inside(f"{setup}chmod 777 /run; {PROGRAM} --version", 1).stderr.splitlines()
    causes = ("not allow execution", "MiB is free", "Read-only", "/run can be written by other")
    for line, place, cause in zip(lines[1:-1], PLACES, causes, strict=True):
        assert line.startswith(f"  {place}: ")
        assert cause in line
    sample = re.search(
        r"```text\n(.*?)```", (REPOSITORY / "docs/reference/packaging.md").read_text(), re.S
    )
    assert re.sub(r"\d+ MiB", "", sample[1]) == re.sub(r"\d+ MiB", "", "\n".join([*lines, ""]))


@pytest.mark.parametrize(
    ("variables", "place"),
    [("HOME=/home/u", "/home/u/.cache"), ("HOME=/nowhere XDG_RUNTIME_DIR=/home/u", "/home/u")],
)
def test_another_user_gets_a_place_of_their_own(guest, variables, place):
    setup = "mkdir /home/u; chown 1000 /home/u"
    assert_runs_from(f"{place}/nodepw-agent-bundle", guest, setup, f"{AS_USER} {variables}")


def test_it_unpacks_inside_the_healing_units_sandbox(guest):
    guest.add(bundle(), PROGRAM)
    guest.write(f"/etc/systemd/system/{HEAL_UNIT}", unit_files(PROGRAM)[HEAL_UNIT])
    guest.write(
        f"/etc/systemd/system/{HEAL_UNIT}.d/version.conf",
        f"[Service]\nType=oneshot\nExecStart=\nExecStart={PROGRAM} --version\n"
        "StandardOutput=append:/scenario.said\n",
    )
    start = f"systemctl start nodepw-agent-heal@rke2-agent; {LIST_TREES}\n"
    trees = guest.boot(start + mount(FIRST, "noexec") + start)
    assert trees.split() == [f"{place}/{tree_name()}" for place in PLACES[:2]]
    assert guest.path("/scenario.said").read_text() == VERSION_LINE * 2
