"""The part of the tree that is not ours: a pruned CPython and the locked dependencies."""

import shutil
from pathlib import Path

from builder import components, conda, elf
from builder.architectures import Architecture
from builder.tools import PREFIX, REPOSITORY, remove, run, write

REQUIREMENTS = REPOSITORY / "requirements/runtime.lock"
_STANDARD_LIBRARY = f"lib/python{conda.PYTHON_VERSION}"
# Development tools, user interfaces and databases.
_LEFT_OUT = (
    *("__pycache__", "*.orig", "config-*", "site-packages", "ensurepip", "venv", "pydoc_data"),
    *("test", "_test*", "_ctypes_test.*", "xx*", "_xx*", "_interp*", "_sysconfigdata_*_conda_*"),
    *("idlelib", "tkinter", "_tkinter.*", "turtle*", "curses", "_curses*", "readline.*", "_pyrepl"),
    *("sqlite3", "_sqlite3.*", "dbm"),
)


def assemble(architecture: Architecture, installed: Path, python: Path, tree: Path) -> None:
    """`installed` is what conda.install made; `python` is the same Python for the build host."""
    _copy_interpreter(architecture, installed / "env", tree)
    _install_dependencies(architecture, python, tree / "site-packages")
    elf.copy_libraries(architecture, tree, installed / "env/lib")
    elf.check(architecture, tree)

    licences = shutil.copytree(installed / "licenses", tree / "licenses")
    listed = [
        *conda.components(installed),
        *components.from_wheels(tree / "site-packages", licences),
    ]
    write(tree / components.LIST, components.table(listed))

    # Bytecode alone halves the files to unpack. certifi's licence asks for its source.
    compile_bytecode(python, tree, tree, "-b")
    for source in list(tree.rglob("*.py")):
        remove(source.with_suffix(".pyc") if source.parent.name == "certifi" else source)
    compile_bytecode(python, tree, tree / "site-packages/certifi")


def compile_bytecode(python: Path, tree: Path, directory: Path, *options: str) -> None:
    command = ("-I", "-B", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash")
    run(python, *command, "-s", tree, "-p", PREFIX, *options, directory)


def _copy_interpreter(architecture: Architecture, env: Path, tree: Path) -> None:
    ignore = shutil.ignore_patterns(*_LEFT_OUT)
    shutil.copytree(env / _STANDARD_LIBRARY, tree / _STANDARD_LIBRARY, ignore=ignore)
    (tree / "bin").mkdir()
    shutil.copy(env / f"bin/python{conda.PYTHON_VERSION}", tree / "bin/python")
    elf.copy_libraries(architecture, tree, env / "lib")
    run(architecture.binutil("strip"), "--strip-unneeded", *elf.binaries(tree))


def _install_dependencies(architecture: Architecture, python: Path, site: Path) -> None:
    # The bundled Python runs pip, so that the lock file's markers are judged for its version.
    run(
        *(python, "-I", "-B", "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps"),
        *("--require-hashes", "--requirement", REQUIREMENTS, "--target", site),
        *("--only-binary=:all:", f"--platform=manylinux2014_{architecture.name}"),
    )
    # Scripts and records carry the build's own paths.
    for path in (site / "bin", *site.glob("*.dist-info/RECORD"), *site.rglob("*.pyi")):
        remove(path)
