"""Provisioning for one node, or a file for each node of an inventory."""

import os
from collections.abc import Callable, Iterator

from nodepw_agent.agent import names
from nodepw_agent.agent.inventory import read_inventory
from nodepw_agent.findings import Problem
from nodepw_agent.host import files
from nodepw_agent.host.text import read_argument
from nodepw_agent.host.yamltree import YAML_LIMIT
from nodepw_agent.identity import SEED_SIZE, derive_node_seed
from nodepw_agent.provision.cloud_init import render_capi, render_cloud_init
from nodepw_agent.provision.ignition import render_butane, render_ignition
from nodepw_agent.provision.request import RenderOptions, prepare
from nodepw_agent.seeds.argument import read_seed_argument

_FORMATS = {
    "butane": (render_butane, ".bu"),
    "ignition": (render_ignition, ".ign"),
    "cloud-init": (render_cloud_init, ".yaml"),
    "capi": (render_capi, ".yaml"),
}
_PROGRESS_STEP = 1000


def render_one(request: RenderOptions) -> str:
    return _renderer(request)(names.checked(request.node) if request.node is not None else "")


def render_inventory(request: RenderOptions, progress: Callable[[str], None]) -> int:
    assert request.inventory and request.out
    text_for, nodes = _renderer(request), read_inventory(request.inventory)

    def contents() -> Iterator[tuple[str, bytes]]:
        for done, name in enumerate(nodes, 1):
            yield name + _FORMATS[request.format][1], text_for(name).encode()
            if done % _PROGRESS_STEP == 0 or done == len(nodes):
                progress(f"Rendered {done}/{len(nodes)}")

    try:
        files.make_directory(os.path.abspath(request.out), 0o700)
        files.write_many(request.out, contents())
    except OSError as failure:
        message = f"Cannot write to {request.out}: {files.reason(failure)}."
        raise Problem("file-unwritable", message, "Name a writable directory with room.") from None
    return len(nodes)


def _renderer(request: RenderOptions) -> Callable[[str], str]:
    """Renders once: nodes differ only in their seed, whose digits every format keeps intact."""
    payload, seed_path, generation = prepare(request)
    theirs = None if request.base is None else read_argument(request.base, YAML_LIMIT)
    render = _FORMATS[request.format][0]
    if not request.is_per_node:
        return lambda _name: render(payload, theirs)
    assert request.fleet_key
    key, marker = read_seed_argument(request.fleet_key), os.urandom(SEED_SIZE).hex()
    text = render(payload._replace(files={**payload.files, seed_path: f"{marker}\n"}), theirs)
    before, after = text.split(marker)
    return lambda name: before + derive_node_seed(key, name, generation).hex() + after
