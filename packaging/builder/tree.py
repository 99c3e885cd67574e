"""The tree (Python, the dependencies and our code) and the files that packages add to it."""

import gzip
import os
import shutil
import sys
import zipfile
from pathlib import Path

from builder import components, runtime, sbom
from builder.tools import EPOCH, PREFIX, REPOSITORY, BuildError, run, template, write
from nodepw_agent.node.units import PACKAGED_PROGRAM, unit_files

MAN_PAGE = REPOSITORY / "docs/nodepw-agent.1"
SBOM = "sbom.cdx.json"
_OUR_LICENCE = "licenses/nodepw-agent/LICENSE"


def build_wheel(directory: Path) -> Path:
    command = ("-m", "hatchling", "build", "--target", "wheel", "--directory")
    run(sys.executable, *command, directory, cwd=REPOSITORY)
    return next(directory.glob("*.whl"))


def assemble(dependencies: Path, wheel: Path, python: Path, tree: Path) -> None:
    shutil.copytree(dependencies, tree, dirs_exist_ok=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tree / "site-packages")
    runtime.compile_bytecode(python, tree, tree / "site-packages/nodepw_agent")
    write(tree / "start.py", template("start.py"))
    write(tree / _OUR_LICENCE, (REPOSITORY / "LICENSE").read_bytes())
    write(tree / SBOM, sbom.document(components.read_table(tree / components.LIST)))
    _normalise(tree)


def stage(tree: Path, root: Path) -> None:
    """Fill `root` with what a package installs."""
    shutil.copytree(tree, root / PREFIX.lstrip("/"))
    write(root / PACKAGED_PROGRAM.lstrip("/"), template("launcher.sh"), 0o755)
    for name, text in unit_files(PACKAGED_PROGRAM).items():
        write(root / "usr/lib/systemd/system" / name, text)
    # Debian's tools look for the first, and RPM's for the second.
    licence = (tree / _OUR_LICENCE).read_text()
    notice = template("copyright", prefix=PREFIX, licence_text=licence.rstrip())
    write(root / "usr/share/doc/nodepw-agent/copyright", notice)
    write(root / "usr/share" / _OUR_LICENCE, licence)
    page = gzip.compress(MAN_PAGE.read_bytes(), mtime=0)
    write(root / f"usr/share/man/man1/{MAN_PAGE.name}.gz", page)
    completion = run(sys.executable, "-m", "nodepw_agent", _NODEPW_AGENT_COMPLETE="source_bash")
    write(root / "usr/share/bash-completion/completions/nodepw-agent", completion)
    _normalise(root)


def _normalise(top: Path) -> None:
    """Set modes and dates, so that they depend on neither the builder's umask nor its clock."""
    for path in [top, *top.rglob("*")]:
        if path.is_symlink():
            raise BuildError(f"{path} is a symlink. The tree holds only files and directories.")
        path.chmod(0o755 if path.is_dir() or path.parent.name == "bin" else 0o644)
        os.utime(path, (EPOCH, EPOCH))
