"""The image and the chart as `make dist` builds them, and the tools that read them."""

import hashlib
import json
import subprocess
import tempfile
from pathlib import Path

import yaml

from nodepw_agent import __version__
from tests.support.dist import chart_files
from tests.support.parts import REPOSITORY, background, need_root, part, sh, wait_until

CHART = REPOSITORY / "deploy/chart"


def chart_file(ending):
    return chart_files() / f"nodepw-agent-{__version__}{ending}"


def helm(*arguments, **options):
    return sh(part("fleet/bin/helm"), *arguments, **options)


def skopeo(*arguments):
    return sh(part("fleet/bin/skopeo"), "--insecure-policy", *arguments)


def by_kind(manifests):
    found = [each for each in yaml.safe_load_all(manifests) if each]
    assert len({each["kind"] for each in found}) == len(found)
    return {each["kind"]: each for each in found}


def rendered(chart=CHART, **values):
    arguments = ("nodepw-agent", chart, "--namespace=kube-system", "--values=-")
    return by_kind(helm("template", *arguments, input=json.dumps(values)))


def pod_spec(**values):
    return rendered(**values)["DaemonSet"]["spec"]["template"]["spec"]


def unpack_image(archive, directory, architecture="amd64"):
    """Fills directory/root, and returns the image's configuration."""
    copy = directory / "copy"
    directory.mkdir(exist_ok=True)
    skopeo("--override-arch", architecture, "copy", f"oci-archive:{archive}", f"dir:{copy}")
    manifest = json.loads((copy / "manifest.json").read_text())
    (directory / "root").mkdir()
    for layer in manifest["layers"]:
        sh("tar", "-xf", copy / layer["digest"].partition(":")[2], "-C", directory / "root")
    return json.loads((copy / manifest["config"]["digest"].partition(":")[2]).read_text())


def another_bundle(bundle):
    """The same program in a different file, to stand for the next release."""
    changed = bundle.replace(b"# nodepw-agent with its own", b"# nodepw-agent WITH its own", 1)
    assert changed != bundle
    return changed


def import_images(root, *archives):
    """Import as RKE2 and K3s do, by a real containerd that keeps its data in `root`.

    Returns the names of the images. This containerd runs no container, and has its own mounts.
    """
    need_root()
    programs = part("containerd/usr/bin")
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "config.toml")
        config.write_text(
            'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", '
            '"io.containerd.internal.v1.opt", "io.containerd.monitor.v1.cgroups"]\n'
        )
        address = Path(scratch, "socket")
        options = ("--config", config, "--root", root, "--state", scratch, "--address", address)
        with background("unshare", "--mount", "--net", programs / "containerd", *options):
            wait_until(address.exists, 120)
            ctr = (programs / "ctr", "--address", address, "--connect-timeout=2m", "-n", "k8s.io")
            for archive in archives:
                sh(*ctr, "images", "import", "--all-platforms", archive)
            return sh(*ctr, "images", "list", "--quiet").split()


def with_bundle(archive, bundle, tag, target):
    """Write a copy of an x86-64 image, with another tag and a layer that replaces its bundle."""
    layout = target.with_suffix("")
    layout.mkdir()
    sh("tar", "-xf", archive, "-C", layout)

    def load(descriptor):
        return json.loads((layout / "blobs" / descriptor["digest"].replace(":", "/")).read_text())

    def store(descriptor, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        checksum = hashlib.sha256(content).hexdigest()
        (layout / "blobs/sha256" / checksum).write_bytes(content)
        return {**descriptor, "digest": f"sha256:{checksum}", "size": len(content)}

    index = json.loads((layout / "index.json").read_text())
    (entry,) = load(index["manifests"][0])["manifests"]
    manifest = load(entry)
    config = load(manifest["config"])
    (layout / "nodepw-agent.run").write_bytes(bundle)
    layer = subprocess.check_output(["tar", "-c", "--remove-files", "nodepw-agent.run"], cwd=layout)
    manifest["layers"].append(store({"mediaType": "application/vnd.oci.image.layer.v1.tar"}, layer))
    config["rootfs"]["diff_ids"].append(manifest["layers"][-1]["digest"])
    manifest["config"] = store(manifest["config"], config)
    name = {"io.containerd.image.name": f"localhost/nodepw-agent:{tag}"}
    index["manifests"] = [store({**entry, "annotations": name}, manifest)]
    (layout / "index.json").write_text(json.dumps(index))
    sh("tar", "-cf", target, "-C", layout, ".")
    return target
