"""The command line behind `make dist` and `make lock-python`."""

import argparse
import os
import sys
from pathlib import Path

from builder import conda
from builder.architectures import ARCHITECTURES
from builder.cache import Cache, default_directory
from builder.release import FORMATS, Release
from builder.tools import BuildError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m builder")
    parser.add_argument("--cache", type=Path, default=default_directory())
    commands = parser.add_subparsers(dest="command", required=True)
    dist = commands.add_parser("dist", help="build every file of a release into a directory")
    dist.add_argument("out", type=Path)
    dist.add_argument("architectures", nargs="+", choices=ARCHITECTURES)
    files = commands.add_parser("files", help="build the same, and print its path in the cache")
    files.add_argument("architectures", nargs="+", choices=ARCHITECTURES)
    file = commands.add_parser("file", help="build one file, and print its path in the cache")
    file.add_argument("architecture", choices=ARCHITECTURES)
    file.add_argument("extension", choices=FORMATS)
    commands.add_parser("lock", help="pin the newest CPython and libraries")
    return parser


def main() -> int:
    options = _parser().parse_args()
    os.umask(0o022)
    try:
        if options.command == "lock":
            for architecture in ARCHITECTURES.values():
                conda.update_lock(architecture)
            return 0
        release = Release(Cache(options.cache))
        if options.command == "file":
            print(release.file(ARCHITECTURES[options.architecture], options.extension))
            return 0
        architectures = [ARCHITECTURES[name] for name in options.architectures]
        if options.command == "files":
            print(release.files(architectures))
        else:
            release.publish(architectures, options.out)
    except (BuildError, OSError) as failure:
        print(failure, file=sys.stderr)
        return 1
    return 0


sys.exit(main())
