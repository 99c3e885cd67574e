"""A call in this process gives what a child would, and leaves nothing behind."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest

from tests.support import in_process
from tests.support.node import clean_environment, run


def call(monkeypatch, main, timeout=30, cwd=None):
    monkeypatch.setattr(in_process, "main", main)
    return in_process.call(["program"], {"ONLY": "this"}, "", cwd, timeout)


@pytest.mark.parametrize("words", ["--version", "no-such-command", "ensure --json", "import -"])
def test_it_gives_what_a_child_gives(joined, words):
    options = {"stdin": "not an export \udcff\n" * 10_000}
    assert joined.run(*words.split(), **options) == joined.run(
        *words.split(), child=True, **options
    )


def test_what_a_call_changes_is_put_back(monkeypatch, tmp_path):
    def state():
        handler, mask = (
            signal.getsignal(signal.SIGHUP),
            signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        )
        descriptors = [os.fstat(number).st_ino for number in range(3)]
        return dict(os.environ), os.getcwd(), handler, mask, gc.isenabled(), descriptors, sys.argv

    def main():
        print(dict(os.environ), os.getcwd())
        os.environ["LEFT"] = "behind"
        signal.signal(signal.SIGHUP, print)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGQUIT])
        gc.disable()
        sys.exit(3)

    before = state()
    assert call(monkeypatch, main, cwd=tmp_path) == (3, f"{{'ONLY': 'this'}} {tmp_path}\n", "")
    assert state() == before


def test_each_call_starts_with_empty_caches(monkeypatch):
    answers = iter([1, 2])
    module = SimpleNamespace(answer=cache(lambda: next(answers)))
    monkeypatch.setitem(sys.modules, "nodepw_agent.made_up", module)
    assert [call(monkeypatch, module.answer)[0] for _ in range(2)] == [1, 2]


def test_a_thread_of_the_test_keeps_its_own_output_and_environment(monkeypatch):
    def main():
        seen.append(of_the_test.submit(clean_environment).result())
        of_the_test.submit(print, "the test's").result()
        own = threading.Thread(target=print, args=["the program's"])
        own.start()
        own.join()

    seen = []
    with ThreadPoolExecutor(1) as of_the_test:
        assert of_the_test.submit(run, "--version").result().status == 0
        assert call(monkeypatch, main)[1] == "the program's\n"
    assert seen == [clean_environment()]


def test_a_call_that_hangs_fails_its_test(monkeypatch):
    with pytest.raises(pytest.fail.Exception, match="still running"):
        call(monkeypatch, lambda: time.sleep(30), timeout=0.05)
