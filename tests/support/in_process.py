"""Call the program's entry point in this process, with what a new process would have."""

import gc
import io
import os
import signal
import stat
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from unittest.mock import patch

import pytest
import typer.main

from nodepw_agent.__main__ import main

_TEXT = {"encoding": "utf-8", "errors": "surrogateescape"}
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_set_aside = {}
_fsync = os.fsync
_parser_of = cache(typer.main.get_command)


def own_environment():
    """The test's environment, also for a thread that asks while a call has replaced it."""
    return dict(_set_aside.copy() or os.environ)


def call(argv, env, stdin, cwd, timeout):
    """The exit status, stdout and stderr. Only for the main thread, which gets the signals."""
    with ThreadPoolExecutor(3) as pumps, ExitStack() as undo:
        stdout, stderr = _replace_descriptors(undo, pumps, stdin)
        undo.enter_context(_signals(timeout))
        _replace_streams(undo)
        _replace_surroundings(undo, argv, env, cwd)
        _save_time(undo)
        try:
            status = main()
        except SystemExit as ending:
            status = ending.code or 0
    return status, stdout.result(), stderr.result()


def _replace_descriptors(undo, pumps, stdin):
    """Pipes, so that /dev/stdin, /dev/stdout and the program's children see what they would."""

    def feed(pipe):
        with suppress(BrokenPipeError), open(pipe, "w", **_TEXT) as stream:
            stream.write(stdin or "")

    def drain(pipe):
        with open(pipe, **_TEXT) as stream:
            return stream.read()

    def replace(number, pipe):
        saved = os.dup(number)
        undo.callback(os.close, saved)
        undo.callback(os.dup2, saved, number)
        os.dup2(pipe, number)
        os.close(pipe)

    reader, writer = os.pipe()
    replace(0, reader)
    pumps.submit(feed, writer)
    outputs = []
    for number in (1, 2):
        reader, writer = os.pipe()
        replace(number, writer)
        outputs.append(pumps.submit(drain, reader))
    return outputs


def _replace_streams(undo):
    """What a test's own threads print, such as a server's complaint, is not the program's."""
    of_the_program = {threading.current_thread()}
    start_thread = threading.Thread.start

    def start(thread):
        if threading.current_thread() in of_the_program:
            of_the_program.add(thread)
        start_thread(thread)

    class Output(io.TextIOWrapper):
        def write(self, text):
            if threading.current_thread() in of_the_program:
                return super().write(text)
            return self.of_the_test.write(text)

    def output(number, of_the_test, **options):
        stream = Output(open(number, "wb", closefd=False), "utf-8", **options)  # noqa: SIM115
        stream.of_the_test = of_the_test
        return stream

    streams = {
        "stdin": open(0, closefd=False, **_TEXT),  # noqa: SIM115
        "stdout": output(1, sys.stdout, errors="surrogateescape"),
        "stderr": output(2, sys.stderr, errors="backslashreplace", line_buffering=True),
    }
    undo.enter_context(patch.object(threading.Thread, "start", start))
    for name, stream in streams.items():
        undo.enter_context(stream)
        undo.enter_context(patch.object(sys, name, stream))


@contextmanager
def _signals(timeout):
    def end_the_test(_number, _frame):
        pytest.fail(f"The program was still running after {timeout} s.")

    def interrupt(_number, _frame):
        interrupts.append(KeyboardInterrupt())
        raise interrupts[-1]

    interrupts = []
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.signal(signal.SIGUSR1, end_the_test)
    signal.signal(signal.SIGINT, interrupt)
    # The program has its own use for SIGALRM.
    timer = threading.Timer(timeout, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
    if interrupts:  # The program made an exit status of Ctrl-C, but it was meant for the tests.
        raise interrupts[0]


def _replace_surroundings(undo, argv, env, cwd):
    _set_aside.update(os.environ)
    undo.callback(_set_aside.clear)
    undo.callback(_set_environment, dict(os.environ))
    _set_environment({name: os.fsdecode(value) for name, value in env.items()})
    undo.enter_context(patch.object(sys, "argv", argv))
    undo.enter_context(patch.object(tempfile, "tempdir", None))
    undo.callback(os.chdir, os.getcwd())
    os.chdir(cwd or ".")
    umask = os.umask(0o022)
    os.umask(umask)
    undo.callback(os.umask, umask)
    undo.callback(gc.enable if gc.isenabled() else gc.disable)
    undo.callback(gc.unfreeze)
    _clear_caches()
    undo.callback(_clear_caches)


def _save_time(undo):
    """Half of a call would go on building the same parser, and on syncing scratch files.

    Only strace can see a sync, and it gets a real child.
    """

    def fsync(file):
        mode = os.stat(file if isinstance(file, int) else file.fileno()).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            _fsync(file)

    undo.enter_context(patch.object(typer.main, "get_command", _parser_of))
    if os.fsync is _fsync:  # Else the test has put in its own.
        undo.enter_context(patch.object(os, "fsync", fsync))


def _set_environment(wanted):
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())


_caches = {}  # By the name of the module.


def _clear_caches():
    for name in [name for name in list(sys.modules) if name.startswith("nodepw_agent")]:
        if name not in _caches:
            members = list(vars(sys.modules[name]).values())
            classes = [member for member in members if isinstance(member, type)]
            members += [method for each in classes for method in vars(each).values()]
            _caches[name] = [member for member in members if hasattr(member, "cache_clear")]
        for cached in _caches[name]:
            cached.cache_clear()
