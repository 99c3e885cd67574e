"""The program as pip installs it, away from the checkout."""

import shutil
import sys

import pytest

from tests.packaging.conftest import copy_of_checkout
from tests.support.node import RECORDS, clean_environment
from tests.support.parts import REPOSITORY, need_programs, sh

pytestmark = pytest.mark.slow


def from_wheel(checkout):
    out = checkout.parent / "wheel"
    sh(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out, cwd=checkout)
    return next(out.glob("*.whl"))


def from_git(checkout):
    need_programs("git")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        sh("git", *author, *command, cwd=checkout)
    return f"git+file://{checkout}"


# The lock file holds typer back for the bundle's sake, but pip gives users a later one.
@pytest.mark.parametrize(("source", "typer"), [(from_wheel, None), (from_git, "typer==0.29.1")])
def test_a_fresh_environment_installs_the_hook_and_runs_it(source, typer, node, tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    sh(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    # The dependencies are resolved from the package's own list, at the versions that are locked.
    lock = (REPOSITORY / "requirements/runtime.lock").read_text().splitlines()
    pins = [line.rstrip("\\") for line in lock if "==" in line and not line.startswith(" ")]
    pins = [typer if typer and pin.startswith("typer==") else pin for pin in pins]
    (tmp_path / "pins").write_text("\n".join(pins))
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python")
    sh(*pip, "install", "--no-compile", "--constraint", tmp_path / "pins", source(checkout))
    shutil.rmtree(checkout)

    program = tmp_path / "venv/bin/nodepw-agent"
    for command in (("install", "--program", program), ("ensure",)):
        sh(program, *command, "--root", node.root, cwd=tmp_path, env=clean_environment())
    drop_in = node.read("/etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf")
    assert f"{program} ensure --unit %n" in drop_in
    assert node.record(RECORDS[0])["password"] == node.password
