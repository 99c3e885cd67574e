"""The formats that are made from a tar file: the bundle, the tar.gz and the sysext image."""

import gzip
import io
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from builder.architectures import Architecture
from builder.cache import digest
from builder.tools import EPOCH, BuildError, kib_on_disk, run, template, write
from nodepw_agent import __version__

MAX_BUNDLE_BYTES = 18_000_000
_KIB_LEFT_FREE = 16 * 1024
_RELEASE_FILE = "usr/lib/extension-release.d/extension-release.nodepw-agent"
# Once the image is merged, /usr has the image's SELinux label. With none, other services break.
_SELINUX_TYPES = (
    ("usr/bin", "bin_t"),
    ("usr/lib/systemd/system", "systemd_unit_file_t"),
    ("usr/lib", "lib_t"),
    ("usr/share/man", "man_t"),
    ("usr", "usr_t"),
)


def bundle(architecture: Architecture, tree: Path, target: Path) -> None:
    # The payload's top directory has the version in its name. So if an upgrade replaces the file
    # during a start, the old script cannot mistake the new payload for its own.
    name = f"nodepw-agent-{__version__}-{digest([tree])}"
    settings = {
        "tree": name,
        "architecture": architecture.name,
        "loader": architecture.loader,
        "kib_needed": kib_on_disk(tree) + _KIB_LEFT_FREE,
    }
    # The script holds its own length, so it is filled in again until that stops changing.
    header = b""
    while header != (
        longer := template("bundle.sh", **settings, payload_start=len(header) + 1).encode()
    ):
        header = longer
    content = header + gzipped(_tar(tree, name))
    if len(content) > MAX_BUNDLE_BYTES:
        raise BuildError(
            f"The bundle has {len(content):,} bytes, and the limit is {MAX_BUNDLE_BYTES:,}. "
            "Leave more out in runtime.py."
        )
    write(target, content, 0o755)


def tarball(_architecture: Architecture, root: Path, target: Path) -> None:
    write(target, gzipped(_tar(root / "usr", "usr")))


def sysext(architecture: Architecture, root: Path, target: Path) -> None:
    release = f"ID=_any\nARCHITECTURE={architecture.systemd}\nEXTENSION_RELOAD_MANAGER=1\n"
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        usr = shutil.copytree(root / "usr", Path(scratch, "usr"), copy_function=os.link)
        write(Path(scratch, _RELEASE_FILE), release)
        # From a tar file, because only root could put the labels on real files.
        options = ("-tar", "-comp", "gzip", "-Xcompression-level", "6", "-quiet", "-no-progress")
        top = ("-root-mode", "755", "-root-uid", "0", "-root-gid", "0", "-root-time", str(EPOCH))
        run("mksquashfs", "-", target, *options, *top, stdin=_tar(usr, "usr", labelled=True))


def _tar(top: Path, name: str, labelled: bool = False) -> bytes:
    def impersonal(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "root", "root", EPOCH
        if labelled:
            entry.pax_headers = {"SCHILY.xattr.security.selinux": _label(entry.name)}
        return entry

    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", dereference=True) as archive:
        archive.add(top, name, filter=impersonal)
    return content.getvalue()


def _label(path: str) -> str:
    kind = next(kind for top, kind in _SELINUX_TYPES if Path(path).is_relative_to(top))
    return f"system_u:object_r:{kind}:s0"


def gzipped(content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=6, mtime=0)
