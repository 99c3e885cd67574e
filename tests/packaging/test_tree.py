"""What the bundled Python can do, on each processor and on the oldest C library."""

import ast
import shutil
import subprocess

import pytest

from tests.packaging.unpacked import split
from tests.support.dist import release_file
from tests.support.node import SEED, Node
from tests.support.parts import REPOSITORY, need_programs, part, sh

pytestmark = pytest.mark.slow

IMPORT_ALL = """
import importlib, sys
sys.path.append(sys.prefix + "/site-packages")
for name in sys.argv[1:]:
    importlib.import_module(name)
"""


@pytest.fixture(scope="module", params=["x86_64", "aarch64"])
def python(request, tmp_path_factory):
    """The command line of the bundle's Python on glibc 2.17, and its tree."""
    architecture, scratch = request.param, tmp_path_factory.mktemp("tree")
    subprocess.run(
        ["tar", "-xz"], input=split(release_file("run", architecture))[1], cwd=scratch, check=True
    )
    tree = next(scratch.iterdir())
    glibc = part(f"glibc-{architecture}")
    system = glibc / f"{architecture}-conda-linux-gnu/sysroot"
    # For x86-64 too: it is how a program gets another loader without a chroot.
    need_programs(f"qemu-{architecture}")
    libraries = f"LD_LIBRARY_PATH={system}/lib64:{glibc}/lib"
    emulator = (f"qemu-{architecture}", "-L", system, "-E", libraries)
    yield (*emulator, tree / "bin/python", "-I", "-S", "-B"), tree
    shutil.rmtree(scratch)


def imported_anywhere():
    """Our own modules, and all that they import, inside functions too."""
    for source in (REPOSITORY / "nodepw_agent").rglob("*.py"):
        yield ".".join(source.relative_to(REPOSITORY).with_suffix("").parts)
        for statement in ast.walk(ast.parse(source.read_text())):
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and not statement.level:
                yield statement.module


def test_every_module_that_any_command_needs_loads(python):
    command, _ = python
    report = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    modules = sorted({*imported_anywhere(), "yaml.cyaml"})
    assert sh(*command, "-c", IMPORT_ALL + report, *modules) == "glibc 2.17\n"


def test_it_derives_the_password_that_the_checkout_derives(python, tmp_path):
    command, tree = python
    bundled, reference = Node(tmp_path / "bundled"), Node(tmp_path / "reference")
    for node in (bundled, reference):
        node.write(SEED, "ab" * 32)
    reference.ensure()
    sh(*command, tree / "start.py", "nodepw-agent", "ensure", "--root", bundled.root)
    assert bundled.password == reference.password is not None


def test_openssl_looks_for_its_configuration_where_only_root_can_write(python):
    command, _ = python
    script = "import ssl; print(ssl.get_default_verify_paths().openssl_cafile)"
    assert sh(*command, "-c", script) == "/usr/lib/nodepw-agent/ssl/cert.pem\n"
