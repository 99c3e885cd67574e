"""The entry point. The hook's own call never loads the command-line library."""

import gc
import io
import os
import signal
import sys


def main() -> int:
    # As an exception, so that child processes and temporary files are cleaned up.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    _prepare_streams()
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
        sys.stderr.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as failure:  # Commands catch their own, so this one came from printing.
        from nodepw_agent.cli.output import lost_output

        return lost_output(failure)
    return status


def _prepare_streams() -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # Else the next file that we open would take its place. Writing to stdout still fails.
            os.open(os.devnull, os.O_WRONLY if name == "stderr" else os.O_RDONLY)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["ensure"]:
        # The hook is brief: collecting garbage, and taking the interpreter apart at the end,
        # would be a sixth of its time.
        gc.disable()
        from nodepw_agent.cli import hook

        if call := hook.parse(arguments[1:]):
            status = hook.run(*call)
            gc.freeze()
            return status
        gc.enable()
    from nodepw_agent.cli import app

    return app.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
