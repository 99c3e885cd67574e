"""`make dist`: its files, their repeatability, and the inputs that it refuses."""

import filecmp
import os
import re
import shutil
import subprocess
import sys

import pytest

from nodepw_agent import __version__
from tests.packaging.conftest import builder_of, copy_of_checkout
from tests.support.dist import BUILDER, BUILDER_ENV, bundle, release_directory, release_file
from tests.support.parts import sh

pytestmark = pytest.mark.slow

FORMATS = ("run", "deb", "rpm", "tar.gz", "raw")


@pytest.fixture
def checkout(tmp_path):
    bundle()
    return copy_of_checkout(tmp_path / "another checkout")


def refusal(checkout, extension):
    command = (*builder_of(checkout), "file", "x86_64", extension)
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_a_release_has_every_file_with_its_checksum(tmp_path):
    release_directory()
    out = tmp_path / "dist"
    out.mkdir()
    (out / "nodepw-agent-0.0.1-x86_64.run").touch()
    (out / "SHA256SUMS.sigstore.json").touch()
    image = "registry.example/tools/nodepw-agent"
    sh(*BUILDER, "--image", image, "dist", out, "x86_64", "aarch64", env=BUILDER_ENV, timeout=900)
    names = {f"nodepw_agent-{__version__}-py3-none-any.whl"} | {
        f"nodepw-agent-{__version__}-{architecture}.{extension}"
        for architecture in ("x86_64", "aarch64")
        for extension in (*FORMATS, "components.tsv", "cdx.json")
    }
    ends = (".tgz", "-manifests.yaml", "-helmchart.yaml", "-alerts.yaml", "-autorepair.yaml")
    names |= {
        f"nodepw-agent-{__version__}{end}" for end in (*ends, "-image.tar", "-image.cdx.json")
    }
    assert {path.name for path in out.iterdir()} == {*names, "SHA256SUMS"}
    checked = sh("sha256sum", "--check", "SHA256SUMS", cwd=out, env={"LC_ALL": "C"})
    assert set(checked.splitlines()) == {f"{name}: OK" for name in names}
    assert max(path.stat().st_size for path in out.glob("*.run")) <= 18_000_000
    manifests = (out / f"nodepw-agent-{__version__}-manifests.yaml").read_text()
    assert f"{image}:{__version__}" in manifests
    arm = out / f"nodepw-agent-{__version__}-aarch64"
    assert sh("dpkg-deb", "--field", f"{arm}.deb", "Architecture") == "arm64\n"
    assert sh("rpm", "--dbpath", out, "-qp", "--qf", "%{ARCH}", f"{arm}.rpm") == "aarch64"
    shutil.rmtree(out)


def test_another_directory_and_umask_give_the_same_bytes(checkout):
    release_directory()
    strict = ("sh", "-c", 'umask 077; exec "$@"', "sh", *builder_of(checkout, checkout / "build"))
    sh(*strict, "dist", "dist", "x86_64", cwd=checkout, timeout=900)
    sums = (checkout / "dist/SHA256SUMS").read_text()
    assert all(f".{extension}\n" in sums for extension in FORMATS)
    assert sums == (release_directory() / "SHA256SUMS").read_text()


def test_make_bundle_needs_only_make_and_python_for_either_processor(checkout, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in ("make", "sh", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "python3").symlink_to(os.path.realpath(sys.executable))
    (checkout / "dist").mkdir()
    (checkout / "dist/nodepw-agent-0.0.1-x86_64.run").touch()
    env = {**os.environ, "PATH": str(tools), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    make = (tools / "make", "--no-print-directory", "bundle")
    said = sh(*make, "ARCHITECTURES=aarch64", cwd=checkout, env=env, timeout=900)
    said += sh(*make, cwd=checkout, env=env, timeout=900)
    assert said.replace("dist/", "") == (checkout / "dist/SHA256SUMS").read_text()
    built = sorted((checkout / "dist").glob("*.run"))
    for made, expected in zip(built, (release_file("run", "aarch64"), bundle()), strict=True):
        assert made.name == expected.name and filecmp.cmp(made, expected, shallow=False)
    shutil.rmtree(tmp_path)


def test_a_python_with_another_hash_is_refused(checkout):
    lock = checkout / "packaging/locks/python-x86_64.lock"
    lock.write_text(re.sub(r"(?m)^(openssl\S+) \w+", rf"\1 {'0' * 64}", lock.read_text()))
    assert re.search(r"openssl\S+ does not have the hash in", refusal(checkout, "run"))


def test_a_wheel_with_another_hash_is_refused(checkout):
    (checkout / "requirements/runtime.lock").write_text(f"idna==3.10 --hash=sha256:{'0' * 64}\n")
    assert "DO NOT MATCH THE HASHES" in refusal(checkout, "run")


def test_a_binary_for_a_newer_glibc_is_refused(tmp_path):
    bundle()
    shutil.copy("/bin/ls", tmp_path)
    script = "import pathlib, sys; from builder import elf\nelf.check(pathlib.Path(sys.argv[1]))"
    command = (BUILDER[0], "-c", script, tmp_path)
    done = subprocess.run(command, env=BUILDER_ENV, capture_output=True, text=True)
    assert re.search(r"ls needs glibc \S+ Pin a build for 2.17", done.stderr)
