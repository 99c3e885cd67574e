"""Released names of provision/ that the program no longer calls, or has elsewhere."""

from collections.abc import Callable

from nodepw_agent.cli.render import BUNDLE_LIMIT, read_inputs, read_inventory
from nodepw_agent.host.text import read_argument
from nodepw_agent.provision.bundle import Bundle, checked_bundle
from nodepw_agent.provision.capi import render_capi
from nodepw_agent.provision.render import render, single_text, write_for_nodes
from nodepw_agent.provision.request import Prepared, RenderOptions, prepared_from

__all__ = [
    "pinned_bundle",
    "prepare",
    "read_inventory",
    "render_capi",
    "render_inventory",
    "render_one",
]


def pinned_bundle(path: str, url: str, schemes: tuple[str, ...]) -> Bundle:
    return checked_bundle(read_argument(path, BUNDLE_LIMIT), path, url, schemes)


def prepare(request: RenderOptions) -> Prepared:
    return prepared_from(request, read_inputs(request))


def render_one(request: RenderOptions) -> str:
    return single_text(request, render(request, read_inputs(request)))


def render_inventory(request: RenderOptions, progress: Callable[[str], None]) -> int:
    assert request.inventory
    rendered, nodes = render(request, read_inputs(request)), read_inventory(request.inventory)
    write_for_nodes(request, rendered, nodes, progress)
    return len(nodes)
