"""Unpacking survives a kill, a failing disk and a power cut at any point."""

import errno
import os
import re
from collections import Counter
from typing import NamedTuple

import pytest

from tests.packaging.unpacked import SMALL_TREE, VERSION_LINE, is_whole, tree_name
from tests.support.dist import bundle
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
    can_do_without: bool = False
    full_size: bool = False


POINTS = {
    "make the lock": Point("openat", "lock"),
    "retire the old tree": Point("unlinkat", f"{OLD_TREE}/bin/python", can_do_without=True),
    "sync the retirement": Point("syncfs", OLD_TREE, can_do_without=True),
    "delete the old tree": Point("unlinkat", OLD_TREE, 2, can_do_without=True),
    "make the work directory": Point("mkdir,mkdirat", "new"),
    **{f"write {name}": Point("write", f"new/TREE/{name}") for name in SMALL_TREE},
    "write on in a file": Point("write", "new/TREE/bin/python", 20),
    "write on in the full tree": Point("write", "new/TREE/lib/libssl.so.3", 3, full_size=True),
    "sync the tree": Point("syncfs", "new"),
    "name the tree": Point(RENAME, "new/TREE"),
    "sync the name": Point("syncfs", "", can_do_without=True),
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
        (place.path / OLD_TREE / name).touch()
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
    assert upgrading.tree.exists() == (point == POINTS["sync the name"])
    assert_recovers(upgrading, file)


def test_a_disk_error_is_named_and_the_next_start_works(upgrading, point, file, tmp_path):
    # The script treats all errors alike, so each point gets one that is likely there.
    error = "EIO" if point.calls in ("syncfs", "unlinkat", RENAME) else "ENOSPC"
    trace = tmp_path / "trace"
    strace = injecting(f"error={error}", point, upgrading, trace)
    done = upgrading.run(*strace, file, "--version", env={"LC_ALL": "C"})
    assert "(INJECTED)" in trace.read_text()
    if point.can_do_without:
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
        "run": rf'execve\("{place}/nodepw-agent-',
    }
    seen = []
    for line in trace.read_text().splitlines():
        for step, pattern in steps.items():
            if re.search(pattern, line) and seen[-1:] != [step]:
                seen.append(step)
    assert seen == ["retire", "sync", "delete", "write", "sync", "name", "sync", "run"]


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


def test_a_tree_that_lost_its_interpreter_is_unpacked_again(place, small_bundle):
    place.output(small_bundle, "--version")
    (place.tree / "bin/python").unlink()
    assert place.output(small_bundle, "--version") == VERSION_LINE
    assert is_whole(place.tree, small_bundle)
