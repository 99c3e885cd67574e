"""Unpacking survives a kill, a failing disk and a power cut at any point."""

import errno
import gzip
import os
import re
from collections import Counter
from typing import NamedTuple

import pytest

from tests.packaging.unpacked import SMALL_TREE, VERSION_LINE, is_whole, split, tree_name
from tests.support.dist import bundle, put_unpacked
from tests.support.parts import background, need_programs, need_root, wait_until

pytestmark = pytest.mark.slow

OLD_TREE = "nodepw-agent-0.0.1-0000000000000000"
OLD_FILES = ("bin/python", "start.py", "first", "second")
RENAME = "rename,renameat,renameat2"


class Point(NamedTuple):
    """The nth of one process's calls that name this path below the place."""

    calls: str
    path: str
    nth: int = 1
    is_unpacked: bool = False
    full_size: bool = False


POINTS = {
    "make the lock": Point("openat", "lock"),
    "make the work directory": Point("mkdir,mkdirat", "new"),
    **{f"write {name}": Point("write", f"new/TREE/{name}") for name in SMALL_TREE},
    "write on in a file": Point("write", "new/TREE/bin/python", 20),
    "write on in the full tree": Point("write", "new/TREE/lib/libssl.so.3", 3, full_size=True),
    "sync the tree": Point("syncfs", "new"),
    "name the tree": Point(RENAME, "new/TREE"),
    "sync the name": Point("syncfs", "", is_unpacked=True),
    "retire the old tree": Point("unlinkat", f"{OLD_TREE}/bin/python", is_unpacked=True),
    "sync the retirement": Point("syncfs", OLD_TREE, is_unpacked=True),
    "delete the old tree": Point("unlinkat", OLD_TREE, 2, is_unpacked=True),
}


@pytest.fixture(params=POINTS)
def point(request):
    return POINTS[request.param]


@pytest.fixture
def file(point, small_bundle):
    return bundle() if point.full_size else small_bundle


@pytest.fixture
def upgrading(place):
    need_programs("strace")
    (place.path / OLD_TREE / "bin").mkdir(parents=True)
    for name in OLD_FILES:
        (place.path / OLD_TREE / name).write_text("old")
        (place.path / OLD_TREE / name).chmod(0o755)
    return place


def injecting(fault, point, place, trace):
    return (
        *("strace", "-f", "--seccomp-bpf", "-o", trace),
        *("-P", place.path / point.path.replace("TREE", tree_name())),
        *("-e", f"trace={point.calls}", "-e", f"inject={point.calls}:{fault}:when={point.nth}+"),
    )


def calls_by_process(trace):
    return Counter(re.findall(r"^(\d+) +\w+\(", trace.read_text(), re.MULTILINE))


def assert_recovers(place, file):
    old = place.path / OLD_TREE
    assert not (old / "bin/python").exists() or all((old / name).exists() for name in OLD_FILES)
    was_unpacked = place.tree.exists()
    assert was_unpacked or (old / "bin/python").exists()
    assert place.output(file, "--version") == VERSION_LINE
    assert is_whole(place.tree, file)
    assert was_unpacked or place.entries() == {tree_name()}


def test_the_start_after_a_kill_works(upgrading, point, file, tmp_path):
    trace = tmp_path / "trace"
    trace.touch()
    # The call is held back, until all of the start's processes are killed together.
    strace = injecting("delay_enter=600s", point, upgrading, trace)
    with background(*strace, file, "--version", env=upgrading.env):
        wait_until(lambda: point.nth in calls_by_process(trace).values(), 60)
    assert upgrading.tree.exists() == point.is_unpacked
    assert_recovers(upgrading, file)


def test_a_disk_error_is_named_and_the_next_start_works(upgrading, point, file, tmp_path):
    # The script treats all errors alike, so each point gets one that is likely there.
    error = "EIO" if point.calls in ("syncfs", "unlinkat", RENAME) else "ENOSPC"
    trace = tmp_path / "trace"
    strace = injecting(f"error={error}", point, upgrading, trace)
    done = upgrading.run(*strace, file, "--version", env={"LC_ALL": "C"})
    assert "(INJECTED)" in trace.read_text()
    if point.is_unpacked:
        assert (done.returncode, done.stdout) == (0, VERSION_LINE)
    else:
        assert (done.returncode, done.stdout) == (1, "")
        assert os.strerror(getattr(errno, error)) in done.stderr
        assert not upgrading.entries() - {OLD_TREE}
    assert_recovers(upgrading, file)


def test_each_step_is_synced_before_the_next_depends_on_it(upgrading, small_bundle, tmp_path):
    trace = tmp_path / "trace"
    calls = f"trace=write,unlinkat,syncfs,execve,{RENAME}"
    strace = ("strace", "-f", "--seccomp-bpf", "-y", "-s0", "-o", trace, "-e", calls)
    upgrading.output(*strace, small_bundle, "--version")
    place = re.escape(str(upgrading.path))
    steps = {
        "retire": rf'unlinkat\(.*"{place}/{OLD_TREE}/bin/python"',
        "delete": rf"unlinkat\(\d+<{place}/{OLD_TREE}",
        "write": rf"write\(\d+<{place}/",
        "sync": rf"syncfs\(\d+<{place}",
        "name": rf'rename\w*\(.*"{place}/new/',
        "try": rf'execve\("{place}/new/',
        "run": rf'execve\("{place}/nodepw-agent-',
    }
    seen = []
    for line in trace.read_text().splitlines():
        for step, pattern in steps.items():
            if re.search(pattern, line) and seen[-1:] != [step]:
                seen.append(step)
    assert " ".join(seen) == "write try sync name sync retire sync delete run"


def test_the_tree_is_whole_on_a_disk_that_loses_power_right_after_the_start(place, tmp_path):
    need_root()
    need_programs("mkfs.ext4", "unshare")
    # A copy of the disk, taken while it is mounted, has nothing that was only in memory.
    script = """
        truncate -s 200M disk && mkfs.ext4 -q disk && mkdir unpack after-cut
        mount -o loop disk unpack
        "$0" --version
        cp disk cut && umount unpack && mount -o loop cut after-cut
        cp -a after-cut/nodepw-agent-bundle unpack/ && rm disk cut
    """
    place.output("unshare", "--mount", "sh", "-euc", script, bundle(), cwd=tmp_path)
    assert is_whole(place.tree)


@pytest.mark.parametrize("damage", ["cut short", "one byte changed"])
def test_a_damaged_file_is_refused(place, tmp_path, damage):
    content = bytearray(bundle().read_bytes())
    if damage == "cut short":
        del content[-4:]
    else:
        content[len(content) // 2] ^= 1
    (tmp_path / "damaged").write_bytes(content)
    done = place.run("sh", tmp_path / "damaged", "--version")
    assert done.returncode == 1
    assert "is damaged or cut short. Fetch it again" in done.stderr
    assert not place.entries()


def test_the_old_version_stays_when_the_new_one_does_not_fit(upgrading, small_bundle):
    """There would be room, if the old one went first."""
    need_root()
    script = f"""
        cp -a {upgrading.path} kept
        mount -t tmpfs -o size=80m,mode=755 disk {upgrading.directory}
        cp -a kept {upgrading.path} && cd {upgrading.path}
        head -c 45M /dev/zero >{OLD_TREE}/first
        "$0" --version || ls {OLD_TREE}/bin
    """
    argv = ("unshare", "--mount", "sh", "-euc", script, small_bundle)
    done = upgrading.run(*argv, cwd=upgrading.directory.parent)
    assert f"MiB is free beside {OLD_TREE}, which stays until this version has run" in done.stderr
    assert done.stdout == "python\n"


def test_the_old_version_stays_when_the_new_one_does_not_run(upgrading, small_bundle, tmp_path):
    script, payload = split(small_bundle)
    broken = gzip.decompress(payload).replace(b"print('nodepw", b"typo_('nodepw")
    (tmp_path / "broken").write_bytes(script + gzip.compress(broken, 1))
    done = upgrading.run("sh", tmp_path / "broken", "--version")
    assert "the program does not run: NameError" in done.stderr
    assert upgrading.entries() == {OLD_TREE}
    assert (upgrading.path / OLD_TREE / "bin/python").exists()


DAMAGE = {
    "lost": lambda content: None,
    "emptied": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
}


def damage(file, how):
    content, mode = DAMAGE[how](file.read_bytes()), file.stat().st_mode
    file.unlink()  # Other tests may have a hard link to it.
    if content is not None:
        file.write_bytes(content)
        file.chmod(mode)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", ["bin/python", "lib/python3.13/os.pyc", "start.py"])
def test_a_damaged_tree_is_unpacked_again(place, small_bundle, name, how):
    place.output(small_bundle, "--version")
    damage(place.tree / name, how)
    assert place.output(small_bundle, "--version") == VERSION_LINE
    assert is_whole(place.tree, small_bundle)


@pytest.mark.parametrize("pattern", ["bin/python", "**/nodepw_agent/**/identity.*"])
def test_the_hook_does_its_work_in_spite_of_a_damaged_tree(place, joined, pattern):
    put_unpacked(place.directory)
    for file in list(place.tree.glob(pattern)):
        damage(file, "zeroed")
    assert not is_whole(place.tree)
    joined.remove("/etc/rancher/node")
    place.output(bundle(), "ensure", "--root", joined.root)
    assert joined.password == "the-joined-password"
    assert is_whole(place.tree)
