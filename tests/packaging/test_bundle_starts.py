"""Starts of the bundle: together, across versions, and under any name or shell."""

import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.packaging.conftest import OLD_VERSION, WITH_OLD_RELEASE
from tests.packaging.unpacked import VERSION_LINE, is_whole, tree_name
from tests.support.dist import bundle, put_unpacked, release_file
from tests.support.node import CONFIG
from tests.support.parts import background, need_programs, wait_until

pytestmark = pytest.mark.slow

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def start_together(place, files, through=lambda number: ()):
    with ExitStack() as stack:
        starts = [
            stack.enter_context(background(*through(n), file, "--version", env=place.env, **PIPES))
            for n, file in enumerate(files)
        ]
        return [start.communicate(timeout=120)[0] for start in starts]


def programs_started(trace):
    return [Path(path).name for path in re.findall(r'execve\("([^"]+)"', trace.read_text())]


def tracing(trace):
    need_programs("strace")
    return ("strace", "-f", "--seccomp-bpf", "-z", "-e", "trace=execve", "-o", trace)


def test_first_starts_at_one_moment_unpack_once(place, tmp_path):
    said = start_together(place, [bundle()] * 6, lambda n: tracing(tmp_path / f"trace-{n}"))
    assert said == [VERSION_LINE] * 6
    assert sum(programs_started(trace).count("tar") for trace in tmp_path.glob("trace-*")) == 1
    assert place.entries() == {tree_name()}
    assert is_whole(place.tree)


@WITH_OLD_RELEASE
def test_two_versions_can_start_at_one_moment(place, old_release):
    said = start_together(place, [bundle(), old_release("run")] * 2)
    assert said == [VERSION_LINE, f"nodepw-agent {OLD_VERSION}\n"] * 2


def test_a_later_start_of_the_hook_only_checks_and_locks_its_tree(place, node, tmp_path):
    put_unpacked(place.directory)
    place.output(*tracing(tmp_path / "trace"), bundle(), "ensure", "--root", node.root)
    assert programs_started(tmp_path / "trace") == [bundle().name, "stat", "flock", "python"]


@WITH_OLD_RELEASE
def test_an_upgrade_clears_out_the_old_version(place, old_release):
    place.output(old_release("run"), "--version")
    assert place.output(bundle(), "--version") == VERSION_LINE
    assert place.entries() == {tree_name()}


@WITH_OLD_RELEASE
def test_an_upgrade_spares_a_version_that_is_running(place, old_release, node, tmp_path):
    started, go_on = tmp_path / "started", tmp_path / "go-on"
    slow_seed = f"touch {started}; until [ -e {go_on} ]; do sleep 0.05; done; echo {'ab' * 32}"
    node.configure(seed={"type": "command", "argv": ["sh", "-c", slow_seed]})
    command = (old_release("run"), "ensure", "--root", node.root)
    with background(*command, env=place.env, **PIPES) as old:
        wait_until(started.exists, 60)
        running = place.entries()
        assert place.output(bundle(), "--version") == VERSION_LINE
        assert place.entries() == {*running, tree_name()}
        go_on.touch()
        assert old.wait(60) == 0, old.stdout.read()
    assert node.password


def test_the_drop_in_names_the_file_as_it_was_run(place, node):
    put_unpacked(place.directory)
    # The file is in the image, so the drop-in must have its path as the booted image sees it.
    node.write("/opt/bin/-any name", bundle().read_bytes(), 0o755)
    programs = node.path("/opt/bin")
    for link in ("link", "on-path"):
        (programs / link).symlink_to("-any name")
    drop_in = "/etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf"
    env = {"PATH": str(programs)}
    for typed in ("./-any name", "../bin/link", "on-path"):
        place.output(typed, "install", "--root", node.root, cwd=programs, env=env)
        assert f"/opt/bin/{Path(typed).name}" in node.read(drop_in)
        assert str(node.root) not in node.read(drop_in)


@pytest.mark.parametrize("shell", [("dash",), ("bash", "--posix"), ("busybox", "sh")], ids=str)
def test_a_child_gets_the_environment_and_umask_of_the_caller(place, node, tmp_path, shell):
    need_programs(shell[0])
    report = f"env -0 >{tmp_path}/env; umask >{tmp_path}/umask; echo {'ab' * 32}"
    node.configure(seed={"type": "command", "argv": ["sh", "-c", report]})
    given = {
        "NODEPW_AGENT_UNPACK_DIR": str(place.directory),
        "PATH": "/bin",
        "LANG": "C.UTF-8",
        "OPENSSL_CONF": "/dev/null",
        "place": "mine",
        # None of these may have a say in the unpacking or in Python's start.
        "PYTHONHOME": "/nowhere",
        "TAR_OPTIONS": "--no-such-option",
        "CDPATH": "/usr",
    }
    place.env = given
    caller = ("sh", "-c", 'umask 027; exec "$@"', "sh", *shell)
    place.output(*caller, bundle(), "ensure", "--root", node.root)
    got = dict(pair.split("=", 1) for pair in (tmp_path / "env").read_text().split("\0") if pair)
    assert {name: got[name] for name in got.keys() - {"PWD", "SHLVL", "_"}} == given
    assert (tmp_path / "umask").read_text() == "0027\n"


def test_the_exit_status_comes_through(place, node):
    put_unpacked(place.directory)
    node.write(CONFIG, "no-such-key: 1\n")
    assert place.run(bundle(), "ensure", "--root", node.root).returncode == 1
    assert place.run(bundle(), "no-such-command").returncode == 2


def test_a_file_for_another_processor_says_so(guest):
    guest.add(release_file("run", "aarch64"), "/bundle")
    said = guest.inside("/bundle --version", 1).stderr
    assert "this file is for aarch64 Linux with glibc, and this x86_64 host has no" in said


def test_a_missing_tool_is_named(guest):
    guest.add(bundle(), "/bundle")
    assert "tar is not installed" in guest.inside("rm /usr/bin/tar; /bundle", 1).stderr


def test_it_does_not_run_from_a_pipe(place, tmp_path):
    done = place.run("sh", "-c", 'cat "$0" | sh -s -- --version', bundle(), cwd=tmp_path)
    assert done.returncode == 1
    assert "cannot run from a pipe" in done.stderr
