"""The DEB and the RPM, each made by its own distribution's tool."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from builder.architectures import Architecture
from builder.tools import LICENCE, files_below, kib_on_disk, run, template, write
from nodepw_agent import __version__


def deb(architecture: Architecture, root: Path, target: Path) -> None:
    sums = "".join(
        f"{hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()}  "
        f"{path.relative_to(root)}\n"
        for path in files_below(root)
    )
    control = template(
        "control", version=__version__, architecture=architecture.debian, kib=kib_on_disk(root)
    )
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        package = Path(scratch, "package")
        shutil.copytree(root, package, copy_function=os.link)
        write(package / "DEBIAN/control", control)
        write(package / "DEBIAN/md5sums", sums)
        write(package / "DEBIAN/postinst", template("after-install.sh"), 0o755)
        write(package / "DEBIAN/postrm", template("after-remove.sh"), 0o755)
        run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", package, target)


def rpm(architecture: Architecture, root: Path, target: Path) -> None:
    spec = template(
        "nodepw-agent.spec",
        version=__version__,
        licence=LICENCE,
        after_install=template("after-install.sh"),
        after_remove=template("after-remove.sh"),
    )
    # Not beside the target: rpmbuild cannot work in a directory whose path has a blank.
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch, "nodepw-agent.spec"), spec)
        macros = {
            "staged": root,
            "_topdir": scratch,
            "_tmppath": scratch,
            "_dbpath": f"{scratch}/database",
            "_buildhost": "nodepw-agent",
            "use_source_date_epoch_as_buildtime": 1,
            "clamp_mtime_to_source_date_epoch": 1,
        }
        run(
            *("rpmbuild", "-bb", "--quiet", "--target", f"{architecture.name}-linux"),
            *(f"--define={name} {value}" for name, value in macros.items()),
            Path(scratch, "nodepw-agent.spec"),
        )
        shutil.move(next(Path(scratch).glob("RPMS/*/*.rpm")), target)
