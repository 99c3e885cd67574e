"""The real process, killed or failed at each of its writes, syncs and renames."""

import os
import shutil
from itertools import pairwise

import pytest

from nodepw_agent.stores.record import decode
from tests.robustness.faults import calls_under, tracing
from tests.support.node import ID, PASSWORD, RECORDS, Node
from tests.support.parts import need_programs

OLD, NEW = "the-joined-password", "the-other-password"


def first_start(node, supervisor, tmp_path):
    return ("ensure",), None


def adoption(node, supervisor, tmp_path):
    node.write(PASSWORD, f"{OLD}\n")
    return ("ensure",), OLD


def restore(node, supervisor, tmp_path):
    node.write(PASSWORD, OLD)
    node.write(ID, "0a1b2c3d")
    node.ensure()
    node.remove("/etc/rancher/node", RECORDS[1])
    return ("ensure",), OLD


def heal(node, supervisor, tmp_path):
    for password in (NEW, OLD):
        node.write(PASSWORD, f"{password}\n")
        node.ensure()
    supervisor.secrets["node-1"] = NEW
    return ("check", "--heal"), NEW


def import_(node, supervisor, tmp_path):
    other = Node(tmp_path / "other")
    other.write(PASSWORD, NEW)
    other.ok("export", tmp_path / "export")
    node.write(PASSWORD, f"{OLD}\n")
    node.ensure()
    return ("import", "--force", tmp_path / "export"), NEW


@pytest.fixture(params=[first_start, adoption, restore, heal, import_])
def scenario(request, node, supervisor, tmp_path):
    need_programs("strace")
    node.env["PYTHONDONTWRITEBYTECODE"] = "1"  # Or the calls would be numbered differently.
    node.path("/run").mkdir()
    command, right = request.param(node, supervisor, tmp_path)
    shutil.copytree(node.root, tmp_path / "before")
    node.ok(*command, through=tracing(tmp_path / "trace"))
    return command, right, calls_under(node.root, tmp_path / "trace")


@pytest.mark.slow
def test_each_file_and_its_directory_are_synced_before_anything_depends_on_them(scenario):
    _, _, calls = scenario
    renames = [(index, call) for index, call in enumerate(calls) if call.name.startswith("rename")]
    for index, (_, _, (temporary, target)) in renames:
        around = [
            (call.name, call.paths[0]) for call in (*calls[index - 2 : index], calls[index + 1])
        ]
        assert around == [
            ("write", temporary),
            ("fsync", temporary),
            ("fsync", os.path.dirname(target)),
        ]
    for index, call in enumerate(calls):
        if call.name.startswith("mkdir"):
            assert calls[index + 1][::2] == ("fsync", [os.path.dirname(call.paths[0]).rstrip("/")])
    order = [call.paths[1] for _, call in renames if call.paths[1] in (*RECORDS, ID, PASSWORD)]
    assert order and order == sorted(
        order, key=lambda path: (path not in RECORDS, path == PASSWORD)
    )
    assert not [
        call for call in calls if call.name == "write" and "nodepw-tmp" not in call.paths[0]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "failing"])
def test_no_fault_tears_a_file_or_loses_the_password(scenario, node, tmp_path, fault):
    command, right, calls = scenario
    points = []
    for previous, call in pairwise([calls[0], *calls]):
        # A sync belongs to the file of the call before it, even when it is a directory's.
        file = (previous if call.name == "fsync" else call).paths[0]
        # The shared file of pinned names is written just as each unit's own is.
        is_repeat = file.startswith("/run/nodepw-agent/")
        # The verdict has two places, so it can do without one in silence.
        is_optional = fault == "failing" and "verdict" in file
        if not (call.name.startswith(("mkdir", "unlink")) or is_repeat or is_optional):
            points.append(call)
    assert len(points) >= 8
    for call in points:
        shutil.rmtree(node.root)
        shutil.copytree(tmp_path / "before", node.root)
        before = node.password
        result = node.run(*command, through=getattr(call, fault)())
        assert result.status == -9 if fault == "killed" else "fix: " in result.stderr, call

        stored = [
            decode(node.path(path).read_bytes()) for path in RECORDS if node.path(path).exists()
        ]
        live = node.password
        if right:
            assert live in (before, right), call
        elif live:
            assert len(node.path(PASSWORD).read_text()) == 33, call
        assert result.status != 0 or live == (right or live) is not None, call

        node.ensure()
        if command != ("ensure",):  # Interrupted, it leaves one of the two, and can be repeated.
            assert node.password == live and OLD in node.read(RECORDS[0]), call
            node.ok(*command)
        promised = right or live or (stored[0].password if stored else node.password)
        assert (
            [node.password] * 2 == [node.record(p)["password"] for p in RECORDS] == [promised] * 2
        ), call
        assert not [path for path in node.disk() if "nodepw-tmp" in path], call
