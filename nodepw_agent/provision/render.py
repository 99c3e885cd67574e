"""Provisioning for one node, or a file for each node of an inventory."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import files
from nodepw_agent.identity import SEED_SIZE, derive_node_seed
from nodepw_agent.provision import earlier, pitfalls
from nodepw_agent.provision.base_units import units_to_hook
from nodepw_agent.provision.capi import how_to_apply, render_capi
from nodepw_agent.provision.cloud_init import render_boothook, render_cloud_init
from nodepw_agent.provision.ignition import render_butane, render_ignition
from nodepw_agent.provision.request import Inputs, RenderOptions, prepared_from, unprotected_hosts

_FORMATS = {
    "butane": (render_butane, ".bu"),
    "ignition": (render_ignition, ".ign"),
    "cloud-init": (render_cloud_init, ".yaml"),
    "boothook": (render_boothook, ".sh"),
    "capi": (render_capi, ".yaml"),
}
_PROGRESS_STEP = 1000


class Rendered(NamedTuple):
    text_for: Callable[[str], str]  # By node name, which matters only for a seed of its own.
    findings: list[Finding]


def render(options: RenderOptions, inputs: Inputs) -> Rendered:
    """Renders once: nodes differ only in their seed, whose digits every format keeps intact."""
    prepared = prepared_from(options, inputs)
    payload = prepared.payload
    pitfalls.refuse_combustion(inputs.base or b"")
    units, findings = units_to_hook(inputs.base or b"", payload.units if options.units else ())
    marker = os.urandom(SEED_SIZE).hex()
    own_seed = {prepared.seed_path: f"{marker}\n"} if options.is_per_node else {}
    report = payload.report or earlier.has_reporting(inputs.base or b"")
    payload = payload._replace(files=payload.files | own_seed, units=units, report=report)
    text = _FORMATS[options.format][0](payload, inputs.base)
    findings += pitfalls.warnings(options, inputs, text) + unprotected_hosts(options, inputs)
    if options.format == "capi":
        findings += how_to_apply(inputs.base)
    if not options.is_per_node:
        return Rendered(lambda _name: text, findings)
    before, after = text.split(marker)

    def text_for(name: str) -> str:
        return before + derive_node_seed(inputs.fleet_key, name, prepared.generation).hex() + after

    return Rendered(text_for, findings)


def single_text(options: RenderOptions, rendered: Rendered) -> str:
    return rendered.text_for("" if options.node is None else names.checked(options.node))


def write_for_nodes(
    options: RenderOptions, rendered: Rendered, nodes: list[str], progress: Callable[[str], None]
) -> None:
    assert options.out

    def contents() -> Iterator[tuple[str, bytes]]:
        for done, name in enumerate(nodes, 1):
            yield name + _FORMATS[options.format][1], rendered.text_for(name).encode()
            if done % _PROGRESS_STEP == 0 or done == len(nodes):
                progress(f"Rendered {done}/{len(nodes)}")

    try:
        files.make_directory(os.path.abspath(options.out), 0o700)
        files.write_many(options.out, contents())
    except OSError as failure:
        message = f"Cannot write to {options.out}: {files.reason(failure)}."
        raise Problem("file-unwritable", message, "Name a writable directory with room.") from None
