"""The part of the tree that is not ours: a pruned CPython and the locked dependencies."""

import re
import shutil
import tempfile
from pathlib import Path

from builder import components, conda, elf
from builder.architectures import Architecture
from builder.tools import PREFIX, REPOSITORY, remove, run, write

REQUIREMENTS = REPOSITORY / "requirements/runtime.lock"
_STANDARD_LIBRARY = f"lib/python{conda.PYTHON_VERSION}"
# Parts of the standard library: development tools, user interfaces, databases and servers.
_LEFT_OUT = (
    *("__pycache__", "*.orig", "config-*", "site-packages", "ensurepip", "venv", "pydoc_data"),
    *("test", "_test*", "_ctypes_test.*", "xx*", "_xx*", "_interp*", "_sysconfigdata_*_conda_*"),
    *("idlelib", "tkinter", "_tkinter.*", "turtle*", "curses", "_curses*", "readline.*", "_pyrepl"),
    *("sqlite3", "_sqlite3.*", "dbm"),
    *("unittest", "doctest.py", "pdb.py", "pydoc.py", "pickletools.py", "_pydecimal.py"),
    *("asyncio", "_asyncio.*", "xmlrpc", "wsgiref", "mailbox.py", "imaplib.py", "smtplib.py"),
)
# typer needs the first four only for coloured help, which we turn off. cffi needs pycparser only
# to read C declarations, and cryptography's are compiled already.
_UNUSED_WHEELS = ("rich", "pygments", "markdown-it-py", "mdurl", "pycparser")


def assemble(architecture: Architecture, installed: Path, python: Path, tree: Path) -> None:
    """`installed` is what conda.install made; `python` is the same Python for the build host."""
    _copy_interpreter(installed / "env", tree)
    _install_dependencies(architecture, python, tree / "site-packages")
    elf.copy_libraries(tree, installed / "env/lib")
    for binary in elf.binaries(tree):
        elf.strip(binary)
    elf.check(tree)

    licences = shutil.copytree(installed / "licenses", tree / "licenses")
    wheels = components.from_wheels(tree / "site-packages", licences)
    listed = components.with_undeclared([*conda.components(installed), *wheels])
    write(tree / components.LIST, components.table(listed))
    write(tree / components.MISSING, components.missing_texts(listed))
    # These are of no use at run time, and the records hold the build's own paths.
    for unused in ("bin", "*.dist-info/RECORD", "**/*.pyi"):
        for path in list(tree.glob(f"site-packages/{unused}")):
            remove(path)

    # Shipping only bytecode halves the files to unpack.
    compile_bytecode(python, tree, tree, "-b")
    for source in list(tree.rglob("*.py")):
        remove(source)


def compile_bytecode(python: Path, tree: Path, directory: Path, *options: str) -> None:
    command = ("-I", "-B", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash")
    run(python, *command, "-s", tree, "-p", PREFIX, *options, directory)


def _copy_interpreter(env: Path, tree: Path) -> None:
    ignore = shutil.ignore_patterns(*_LEFT_OUT)
    shutil.copytree(env / _STANDARD_LIBRARY, tree / _STANDARD_LIBRARY, ignore=ignore)
    (tree / "bin").mkdir()
    shutil.copy(env / f"bin/python{conda.PYTHON_VERSION}", tree / "bin/python")


def _install_dependencies(architecture: Architecture, python: Path, site: Path) -> None:
    entries = re.split(r"(?m)^(?=\w)", REQUIREMENTS.read_text())
    with tempfile.NamedTemporaryFile("w") as wanted:
        wanted.writelines(entry for entry in entries if entry.split("==")[0] not in _UNUSED_WHEELS)
        wanted.flush()
        # The bundled Python runs pip, so that the lock file's markers are judged for its version.
        run(
            *(python, "-I", "-B", "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps"),
            *("--require-hashes", "--requirement", wanted.name, "--target", site),
            *("--only-binary=:all:", f"--platform=manylinux2014_{architecture.name}"),
        )
