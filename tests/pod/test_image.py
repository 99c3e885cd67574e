import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from nodepw_agent import __version__
from tests.pod.artifacts import (
    import_images,
    pod_spec,
    skopeo,
    unpack_image,
)
from tests.support.dist import image_archive, release_file
from tests.support.parts import REPOSITORY, background, need_programs, need_root, sh, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fleet")]
BOTH = ("x86_64", "aarch64")


def test_containerd_imports_it_under_the_name_that_the_chart_asks_for(tmp_path):
    archive = image_archive(*BOTH)
    assert archive.suffix == ".tar"  # RKE2 and K3s pass over files with an ending they do not know.
    assert import_images(tmp_path, archive) == [pod_spec()["containers"][0]["image"]]


def test_skopeo_copies_both_architectures_with_their_digests(tmp_path):
    source, copy = f"oci-archive:{image_archive(*BOTH)}", f"dir:{tmp_path}/copy"
    skopeo("copy", "--all", "--preserve-digests", source, copy)
    index = skopeo("inspect", "--raw", copy)
    assert index == skopeo("inspect", "--raw", source)
    platforms = [each["platform"] for each in json.loads(index)["manifests"]]
    assert platforms == [{"os": "linux", "architecture": name} for name in ("amd64", "arm64")]


def test_the_arm_image_runs_on_its_own_libraries_and_holds_the_arm_bundle(tmp_path):
    need_programs("qemu-aarch64")
    config = unpack_image(image_archive(*BOTH), tmp_path, "arm64")["config"]
    root = tmp_path / "root"
    argv = [f"{root}{word}" if word.startswith("/") else word for word in config["Entrypoint"]]
    assert __version__ in sh("qemu-aarch64", "-L", root, *argv, "--version")
    assert (root / "nodepw-agent.run").read_bytes() == release_file("run", "aarch64").read_bytes()


def test_it_has_its_licences(image):
    assert image.config["Labels"]["org.opencontainers.image.licenses"] == "Apache-2.0"
    ours = image.root / "licenses/nodepw-agent/LICENSE"
    assert ours.read_bytes() == (REPOSITORY / "LICENSE").read_bytes()
    assert "LESSER GENERAL PUBLIC" in (image.root / "licenses/glibc/COPYING.LIB").read_text()


def test_the_idle_container_needs_no_privilege_and_ends_when_it_is_told_to(image):
    need_root()
    (idle,) = pod_spec()["containers"]
    user = "{runAsUser}:{runAsGroup}".format(**idle["securityContext"])
    assert user == image.config["User"]
    script = 'mkdir -p "$0/proc"; mount -t proc proc "$0/proc"; exec chroot "$@"'
    chroot = (f"--userspec={user}", image.root, *image.config["Entrypoint"], *idle["args"])
    argv = ("unshare", "--mount", "sh", "-ec", script, image.root, *chroot)
    with background(*argv, stderr=subprocess.PIPE) as process:
        waiting_in = Path(f"/proc/{process.pid}/wchan")
        wait_until(lambda: process.poll() is not None or "pause" in waiting_in.read_text(), 120)
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(60) == 0, process.stderr.read()
