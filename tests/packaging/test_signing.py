"""Signing as the workflow does it, with a throw-away key, and verifying as the manual says."""

import os
import shutil

import pytest
import yaml

from nodepw_agent import __version__
from tests.packaging.offline import NO_NETWORK, documented, run_offline
from tests.support.dist import release_directory
from tests.support.parts import REPOSITORY, background, need_programs, part, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("signing")]

SIGN = REPOSITORY / "scripts/sign-release"
PORT = 5000
IMAGE = f"127.0.0.1:{PORT}/tools/nodepw-agent"
ARCHIVE = f"nodepw-agent-{__version__}-image.tar"
BUNDLE = f"nodepw-agent-{__version__}-x86_64.run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a script on a private network that has an empty image registry and nothing else."""
    need_programs("busybox", "nsenter", "unshare")
    home = tmp_path_factory.mktemp("home")
    settings = {
        "registry.yaml": f"version: 0.1\nhttp: {{addr: '127.0.0.1:{PORT}'}}\n"
        f"storage: {{filesystem: {{rootdirectory: {home}/images}}}}\n",
        ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
        ".config/containers/registries.conf": f'[[registry]]\nlocation = "127.0.0.1:{PORT}"\n'
        "insecure = true\n",
    }
    (home / ".config/containers").mkdir(parents=True)
    for name, text in settings.items():
        (home / name).write_text(text)
    program = part("registry") / "usr/bin/docker-registry"
    serve = f"busybox ip link set lo up; exec {program} serve {home}/registry.yaml 2>{home}/log"
    (home / "log").touch()
    with background(*NO_NETWORK, "sh", "-ec", serve) as registry:
        wait_until(lambda: "listening on" in (home / "log").read_text())
        network = (shutil.which("nsenter"), "--target", registry.pid, "--net")

        def run(script, cwd, **env):
            env = {"COSIGN_PASSWORD": "throw-away", "IMAGE": IMAGE, **env}
            return run_offline(script, home, env, network, PORT, cwd)

        yield run
    shutil.rmtree(home)


def new_key(run, directory):
    directory.mkdir()
    assert run("cosign generate-key-pair", directory).returncode == 0
    return (directory / "cosign.key").read_text()


def linked_copy(source, target):
    return shutil.copytree(source, target, copy_function=os.symlink)


def replace(path, text):
    path.unlink()  # It is a link into a directory that other tests use.
    path.write_text(text)


@pytest.fixture(scope="module")
def signed(run, tmp_path_factory):
    top = tmp_path_factory.mktemp("signed")
    dist = linked_copy(release_directory(), top / "dist")
    done = run(f'{SIGN} dist "$IMAGE"', top, COSIGN_PRIVATE_KEY=new_key(run, top / "key"))
    assert done.returncode == 0, done.stderr
    assert (dist / "cosign.pub").read_text() == (top / "key/cosign.pub").read_text()
    return dist


@pytest.fixture
def download(signed, tmp_path):
    return linked_copy(signed, tmp_path / "download")


def test_the_files_and_the_image_verify(run, download):
    (download / f"nodepw-agent-{__version__}-x86_64.rpm").unlink()  # Nobody downloads them all.
    done = run(documented("cosign verify-blob"), download)
    assert done.returncode == 0, done.stderr
    assert f"{BUNDLE}: OK\n" in done.stdout
    done = run(
        documented("cosign verify-blob").split("&&")[0].replace("SHA256SUMS", ARCHIVE), download
    )
    assert (done.returncode, "Verified OK" in done.stderr) == (0, True), done.stderr
    done = run(documented("cosign verify"), download)
    assert done.returncode == 0, done.stderr
    assert "verified against the specified public key" in done.stderr
    # The trace does show cosign's connections, so it would show one to another host.
    assert any(f"htons({PORT})" in each for each in done.connections)


def test_a_changed_file_fails_even_with_checksums_to_match(run, download):
    replace(download / BUNDLE, "changed")
    done = run(documented("cosign verify-blob"), download)
    assert (done.returncode, f"{BUNDLE}: FAILED" in done.stdout) == (1, True)

    replace(download / "SHA256SUMS", run(f"sha256sum {BUNDLE}", download).stdout)
    done = run(documented("cosign verify-blob"), download)
    assert (done.returncode, done.stdout) == (1, "")
    assert "failed to verify signature" in done.stderr


def test_another_key_verifies_nothing(run, download, tmp_path):
    new_key(run, tmp_path / "other")
    replace(download / "cosign.pub", (tmp_path / "other/cosign.pub").read_text())
    for command in ("cosign verify-blob", "cosign verify"):
        done = run(documented(command), download)
        assert done.returncode != 0
        assert "failed to verify signature" in done.stderr


def test_nothing_is_signed_without_a_key_or_with_wrong_checksums(run, tmp_path):
    dist = linked_copy(release_directory(), tmp_path / "dist")
    done = run(f"{SIGN} dist", tmp_path)
    assert (done.returncode, "COSIGN_PRIVATE_KEY is empty" in done.stderr) == (1, True)
    replace(dist / BUNDLE, "changed")
    done = run(f"{SIGN} dist", tmp_path, COSIGN_PRIVATE_KEY="unused")
    assert (done.returncode, "do not match SHA256SUMS" in done.stderr) == (1, True)
    assert not list(dist.glob("*.sigstore.json"))


def test_the_workflow_signs_before_it_publishes_with_the_cosign_that_is_tested():
    jobs = yaml.safe_load((REPOSITORY / ".github/workflows/ci.yaml").read_text())["jobs"]
    steps = jobs["release"]["steps"]
    scripts = "".join(step.get("run", "") for step in steps)
    assert scripts.index('scripts/sign-release dist "$IMAGE"') < scripts.index("gh release")
    (version,) = (
        step["with"]["cosign-release"] for step in steps if "cosign" in step.get("uses", "")
    )
    assert list(part("signing").glob(f"conda-meta/cosign-{version[1:]}-*"))
    assert "secrets." not in yaml.dump(jobs["test"])
