"""The container image, as one OCI archive for all architectures. It has no base and no shell."""

import gzip
import hashlib
import io
import json
import tarfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from builder import archives, conda, image_libc
from builder.architectures import Architecture
from builder.cache import Cache, digest
from builder.components import Component
from builder.tools import EPOCH, LICENCE, REPOSITORY, files_below, write
from nodepw_agent import __version__
from nodepw_agent.cli.pod import IMAGE_BUNDLE, IMAGE_TREE

# A name with no registry would be looked up on a public one, where a stranger could claim it.
DEFAULT_REPOSITORY = "localhost/nodepw-agent"
_ENTRY = REPOSITORY / "deploy/image/pod.py"
_LICENCE_TEXT = REPOSITORY / "LICENSE"
_TYPE = "application/vnd.oci.image."
_CREATED = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(EPOCH))
_LABELS = {
    "org.opencontainers.image.title": "nodepw-agent",
    "org.opencontainers.image.description": "Installs nodepw-agent on the node that it runs on",
    "org.opencontainers.image.version": __version__,
    "org.opencontainers.image.licenses": LICENCE,
    "org.opencontainers.image.created": _CREATED,
}

Descriptor = dict[str, object]


class Program(NamedTuple):
    tree: Path  # Runs in the container.
    bundle: Path  # Is copied to the host.


def build(
    cache: Cache,
    programs: Mapping[Architecture, Program],
    target: Path,
    repository: str = DEFAULT_REPOSITORY,
) -> None:
    contents = {"oci-layout": _json({"imageLayoutVersion": "1.0.0"})}

    def add(kind: str, content: bytes) -> Descriptor:
        checksum = hashlib.sha256(content).hexdigest()
        contents[f"blobs/sha256/{checksum}"] = content
        return {"mediaType": _TYPE + kind, "digest": f"sha256:{checksum}", "size": len(content)}

    manifests = []
    for architecture, program in programs.items():
        layer = _layer(cache, architecture, program).read_bytes()
        platform = {"os": "linux", "architecture": architecture.debian}
        manifest = _document(
            "manifest",
            config=add("config.v1+json", _config(platform, layer)),
            layers=[add("layer.v1.tar+gzip", layer)],
        )
        manifests.append({**add("manifest.v1+json", manifest), "platform": platform})
    # One entry for the whole image: skopeo then needs no name, and containerd takes this one.
    image = add("index.v1+json", _document("index", manifests=manifests, annotations=_LABELS))
    image["annotations"] = {
        "io.containerd.image.name": f"{repository}:{__version__}",
        "org.opencontainers.image.ref.name": __version__,
    }
    contents["index.json"] = _document("index", manifests=[image])
    write(target, tar_of({name: (content, 0o644) for name, content in contents.items()}))


def components(cache: Cache, architecture: Architecture) -> list[Component]:
    """What the image holds beyond the bundle's own components."""
    return conda.components(_libc(cache, architecture))


def update_lock(architecture: Architecture) -> None:
    image_libc.update_lock(architecture)


def tar_of(files: Mapping[str, tuple[bytes, int]]) -> bytes:
    """From each file's content and mode. The same files always give the same bytes."""
    directories = {str(parent) for name in files for parent in Path(name).parents} - {"."}
    made = io.BytesIO()
    with tarfile.open(fileobj=made, mode="w") as archive:
        for name in sorted({*files, *directories}):
            entry = tarfile.TarInfo(name)
            content, entry.mode = files.get(name, (b"", 0o755))
            entry.type = tarfile.REGTYPE if name in files else tarfile.DIRTYPE
            entry.size, entry.mtime = len(content), EPOCH
            archive.addfile(entry, io.BytesIO(content))
    return made.getvalue()


def _libc(cache: Cache, architecture: Architecture) -> Path:
    inputs = [digest([image_libc.lock_file(architecture)])]
    fill = partial(image_libc.assemble, architecture)
    return cache.step(f"image-libc-{architecture.name}", inputs, fill)


def _layer(cache: Cache, architecture: Architecture, program: Program) -> Path:
    sources = {
        "": _libc(cache, architecture) / "root",
        IMAGE_TREE: program.tree,
        f"{IMAGE_TREE}/pod.py": _ENTRY,
        IMAGE_BUNDLE: program.bundle,
        "/licenses/nodepw-agent/LICENSE": _LICENCE_TEXT,
    }

    def fill(directory: Path) -> None:
        files = {
            str(Path(top.lstrip("/"), path.relative_to(source))): (
                path.read_bytes(),
                0o755 if path.stat().st_mode & 0o100 else 0o644,
            )
            for top, source in sources.items()
            for path in (files_below(source) if source.is_dir() else [source])
        }
        write(directory / "layer.tar.gz", archives.gzipped(tar_of(files)))

    inputs = [*sources, digest(sources.values())]
    return cache.step(f"image-layer-{architecture.name}", inputs, fill) / "layer.tar.gz"


def _config(platform: Mapping[str, str], layer: bytes) -> bytes:
    unpacked = hashlib.sha256(gzip.decompress(layer)).hexdigest()
    run = {
        "Entrypoint": [f"{IMAGE_TREE}/bin/python", "-I", "-S", "-B", f"{IMAGE_TREE}/pod.py"],
        "Cmd": ["idle"],
        "User": "60917:60917",
        "Labels": _LABELS,
    }
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{unpacked}"]}
    return _json({**platform, "created": _CREATED, "config": run, "rootfs": rootfs})


def _document(kind: str, **fields: object) -> bytes:
    return _json({"schemaVersion": 2, "mediaType": f"{_TYPE}{kind}.v1+json", **fields})


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
