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
# In the order of unpacking: the least that the interpreter starts with, and a start.py.
SMALL_TREE = (
    "bin/python",
    *(f"lib/python3.13/encodings/{name}.pyc" for name in ("__init__", "aliases", "utf_8")),
    "lib/python3.13/lib-dynload/fcntl.cpython-313-x86_64-linux-gnu.so",
    "lib/python3.13/linecache.pyc",
    "lib/python3.13/os.pyc",
    "start.py",
)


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


def write_small_bundle(file):
    """The real script and interpreter with few other files. It only prints its version."""
    content = io.BytesIO()
    with open_payload(bundle()) as full, tarfile.open(fileobj=content, mode="w") as small:
        for name in SMALL_TREE:
            entry = full.getmember(f"{tree_name()}/{name}")
            data = full.extractfile(entry).read()
            if name == "start.py":
                data = f"print({VERSION_LINE!r}, end='')".encode()
                entry.size = len(data)
            small.addfile(entry, io.BytesIO(data))
    file.write_bytes(split(bundle())[0] + gzip.compress(content.getvalue(), 1))
    file.chmod(0o755)
    return file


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
