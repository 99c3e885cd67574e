"""A scratch place for the bundle to unpack into, and what a whole tree looks like."""

import gzip
import io
import re
import subprocess
import tarfile
import zlib
from functools import cache

from nodepw_agent import __version__
from tests.support.dist import bundle
from tests.support.node import clean_environment

VERSION_LINE = f"nodepw-agent {__version__}\n"


def split(file):
    """A bundle's script and its payload."""
    content = file.read_bytes()
    length = int(re.search(rb"nodepw_payload_start=(\d+)", content)[1]) - 1
    return content[:length], content[length:]


def open_payload(file):
    return tarfile.open(fileobj=io.BytesIO(gzip.decompress(split(file)[1])))


@cache
def shipped(file):
    """The checksum of each file in a bundle, by its path below a place."""
    with open_payload(file) as archive:
        files = (entry for entry in archive if entry.isfile())
        return {entry.name: zlib.crc32(archive.extractfile(entry).read()) for entry in files}


def tree_name():
    return next(iter(shipped(bundle()))).split("/")[0]


def is_whole(tree, file=None):
    files = (path for path in tree.rglob("*") if path.is_file())
    found = {str(path.relative_to(tree.parent)): zlib.crc32(path.read_bytes()) for path in files}
    return found == shipped(file or bundle())


class Place:
    def __init__(self, directory):
        self.directory = directory
        self.path = directory / "nodepw-agent-bundle"
        self.tree = self.path / tree_name()
        self.env = {**clean_environment(), "NODEPW_AGENT_UNPACK_DIR": str(directory)}

    def run(self, *argv, env=None, stdin="", cwd=None):
        return subprocess.run(
            [str(word) for word in argv],
            env={**self.env, **(env or {})},
            input=stdin,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def output(self, *argv, **options):
        done = self.run(*argv, **options)
        assert done.returncode == 0, done
        return done.stdout

    def entries(self):
        return {path.name for path in self.path.iterdir()} - {"lock"}
