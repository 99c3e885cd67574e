"""The child-process runner, the YAML reader and the certificate reader, at their edges."""

import os
import signal
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from nodepw_agent.agent.live import node_name_in
from nodepw_agent.host import process, yamltree
from nodepw_agent.host.deadline import Deadline
from tests.support.parts import wait_until
from tests.support.pki import issue, kubelet_certificate


def shell(script, seconds=60, **options):
    return process.run(["sh", "-c", script], Deadline(seconds), **options)


def has_ended(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def test_a_slow_reader_gets_more_input_than_a_pipe_holds():
    data = bytes(range(256)) * 2000
    assert shell("sleep 0.1; cat; echo said >&2; exit 3", stdin=data) == (3, data, b"said\n")
    assert shell("echo deaf", stdin=data).stdout == b"deaf\n"


def test_what_a_program_leaves_running_is_not_waited_for_and_is_ended():
    result = shell("sleep 600 & echo $!", seconds=600)
    assert result.status == 0
    wait_until(lambda: has_ended(result.stdout))


def test_a_daemon_that_keeps_the_pipes_is_not_waited_for():
    result = shell("setsid sleep 600 & echo $!; sleep 0.3", seconds=600)
    if not has_ended(result.stdout):
        os.kill(int(result.stdout), signal.SIGKILL)
    assert result.status == 0


@pytest.mark.parametrize(
    ("script", "seconds", "said"),
    [
        ("yes", 60, "more than 1024 KiB"),
        ("yes >&2", 60, "MiB of errors"),
        ("exec >&- 2>&-; sleep 600", 0.1, "in time"),
    ],
)
def test_a_program_that_never_ends_is_refused(script, seconds, said):
    with pytest.raises(process.ProgramError, match=said):
        shell(script, seconds)


def test_a_stream_ends_with_its_status_or_at_the_deadline():
    child = process.Child(["sh", "-c", "echo a; echo b >&2; exit 4"], Deadline(60))
    assert (b"".join(child.output()), child.status, child.stderr) == (b"a\n", 4, b"b\n")
    for endless in (["yes"], ["sleep", "600"]):
        with pytest.raises(process.TooSlow):
            all(process.Child(endless, Deadline(0.1)).output())


@pytest.fixture(params=["libyaml", "python"])
def read(request, monkeypatch):
    if request.param == "python":
        monkeypatch.delattr(yaml, "CBaseLoader", raising=False)
    yamltree._loader.cache_clear()
    yield lambda text: list(yamltree.parsed_documents(text))
    yamltree._loader.cache_clear()


def test_an_alias_means_the_latest_anchor_and_only_a_typed_tag_is_kept(read):
    [document] = read("- &a 1\n- &a !t '2'\n- *a")
    second = yamltree.Scalar("2", 2, "'", "!t")
    assert document == yamltree.Sequence([yamltree.Scalar("1", 1), second, second], 1)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("token: *secret", "^line 1: a value that starts with \\* needs quotes$"),
        ("&a [*a]", "deeper than 64"),
        ("[" * 65 + "]" * 65, "deeper than 64"),
    ],
)
def test_yaml_refusals(read, text, said):
    with pytest.raises(yamltree.YamlError, match=said):
        read(text)


@pytest.mark.filterwarnings("error")
def test_a_name_is_read_whatever_its_length_and_whatever_is_beside_it(monkeypatch):
    issued = kubelet_certificate("a")
    assert node_name_in(issued.key_pem + issued.pem + issue("ca").pem) == "a"
    # Go has no limit on a common name. cryptography makes one over 64 characters only unchecked.
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="length"):
        checked = x509.NameAttribute
        patch.setattr(x509, "NameAttribute", lambda *pair: checked(*pair, _validate=False))
        long = kubelet_certificate("n" * 200)
    assert node_name_in(long.pem) == "n" * 200
