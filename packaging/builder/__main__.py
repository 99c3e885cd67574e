"""The command line behind `make bundle`, `make image`, `make dist` and `make lock-python`."""

import argparse
import os
import sys
from pathlib import Path

from builder import conda, image
from builder.architectures import ARCHITECTURES, Architecture, native
from builder.cache import Cache, default_directory
from builder.release import FORMATS, Release
from builder.tools import BuildError


def _architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise argparse.ArgumentTypeError(f"{name} is not {' or '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m builder")
    parser.add_argument("--cache", type=Path, default=default_directory())
    parser.add_argument(
        "--image",
        default=image.DEFAULT_REPOSITORY,
        help="the repository that the chart pulls the image from, as HOST/PATH",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    dist = commands.add_parser("dist", help="build every file of a release into a directory")
    dist.add_argument("out", type=Path)
    bundle = commands.add_parser("bundle", help="build only the .run file into a directory")
    bundle.add_argument("out", type=Path)
    bundle.add_argument("architectures", nargs="*", type=_architecture, help="default: this one")
    files = commands.add_parser("files", help="build the same, and print its path in the cache")
    images = commands.add_parser(
        "image", help="build only the image and the chart into a directory"
    )
    images.add_argument("out", type=Path)
    cached = commands.add_parser("image-files", help="build the image, and print its directory")
    for command in (dist, files, images, cached):
        command.add_argument("architectures", nargs="+", type=_architecture)
    commands.add_parser("chart", help="build the chart's files, and print their directory")
    file = commands.add_parser("file", help="build one file, and print its path in the cache")
    file.add_argument("architecture", type=_architecture)
    file.add_argument("extension", choices=FORMATS)
    commands.add_parser("lock", help="pin the newest CPython, its libraries and glibc")
    return parser


def _build(options: argparse.Namespace) -> None:
    release = Release(Cache(options.cache), options.image)
    architectures = getattr(options, "architectures", [])
    match options.command:
        case "dist":
            release.publish(architectures, options.out)
        case "bundle":
            for architecture in architectures or [native()]:
                print(release.publish_bundle(architecture, options.out))
        case "files":
            print(release.files(architectures))
        case "image":
            print(*release.publish_image(architectures, options.out), sep="\n")
        case "image-files":
            print(release.image_files(architectures))
        case "chart":
            print(release.chart_files())
        case "file":
            print(release.file(options.architecture, options.extension))


def main() -> int:
    options = _parser().parse_args()
    os.umask(0o022)
    try:
        if options.command == "lock":
            for architecture in ARCHITECTURES.values():
                conda.update_lock(architecture)
                image.update_lock(architecture)
        else:
            _build(options)
    except (BuildError, OSError) as failure:
        print(failure, file=sys.stderr)
        return 1
    return 0


sys.exit(main())
