"""The entry point. The hook's own call never loads the command-line library."""

import gc
import os
import signal
import sys


def main() -> int:
    # As an exception, so that child processes and temporary files are cleaned up.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    return status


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
