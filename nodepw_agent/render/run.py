"""One run of `render`: its options and files, the units to hook, and the output."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nodepw_agent.agent.profiles import AGENT_UNITS, distro_by_name
from nodepw_agent.agent.unit import DROP_IN
from nodepw_agent.agent.unit_syntax import service_settings
from nodepw_agent.findings import Finding, Problem, usage, warning
from nodepw_agent.host import files
from nodepw_agent.host.text import read_argument
from nodepw_agent.host.yamltree import YAML_LIMIT
from nodepw_agent.identity import SEED_SIZE, derive_node_seed
from nodepw_agent.render import base, script, warnings
from nodepw_agent.render.capi import how_to_apply, render_capi
from nodepw_agent.render.cloud_init import render_boothook, render_cloud_init
from nodepw_agent.render.ignition import render_butane, render_ignition
from nodepw_agent.render.payload import Inputs, Payload, RenderOptions, prepared_from
from nodepw_agent.stores.seeds import SEED_LIMIT, read_seed_argument

_FORMATS = {
    "butane": (render_butane, ".bu"),
    "ignition": (render_ignition, ".ign"),
    "cloud-init": (render_cloud_init, ".yaml"),
    "boothook": (render_boothook, ".sh"),
    "capi": (render_capi, ".yaml"),
}
_PROGRESS_STEP = 1000
_BUNDLE_LIMIT = 256 << 20

_PROGRAM = r"""(k3s|rke2)(-v?\d[\w.+]*)?(-arm64|-armhf)?["']?\s+([-/]\S+\s+)*["']?"""
_COMMAND_START = r"""(^[-@:+!]*|(-\w*c|exec|env( +\w+=\S*)*|[;&]) +)["']?"""
# `k3s-install.sh agent` and `k3s kubectl` are not the agent. The role may be a variable, but only
# after a command: in `curl -o /opt/bin/k3s $URL`, the program is an argument.
_RUNS_AGENT = re.compile(
    rf"({_COMMAND_START}|/){_PROGRAM}(agent|server)\b|{_COMMAND_START}(\S*/)?{_PROGRAM}(\$|\{{\{{)"
)
_INSTALLER_NAME = re.compile(r"""\bINSTALL_K3S_NAME=\\?["']?([^\s"'\\;]+)""")
_PLAIN_NAME = re.compile(r"\w[\w.@:-]*", re.ASCII)
_HOOK_PROGRAM = re.compile(r"(/\S+) ensure --unit %n")


class Rendered(NamedTuple):
    text_for: Callable[[str], str]  # By node name, which matters only for a seed of its own.
    findings: list[Finding]


def render(options: RenderOptions) -> Rendered:
    """Renders once: nodes differ only in their seed, whose digits every format keeps intact."""
    _check_options(options)  # First, so that a mistake in them is not reported as a missing file.
    inputs = _read_inputs(options)
    prepared, theirs = prepared_from(options, inputs), inputs.base or b""
    payload = prepared.payload
    units, findings = _units_to_hook(options, theirs, payload.units)
    marker = os.urandom(SEED_SIZE).hex()
    own_seed = {prepared.seed_path: f"{marker}\n"} if options.is_per_node else {}
    payload = payload._replace(files=payload.files | own_seed, units=units)
    text = _FORMATS[options.format][0](payload, inputs.base)
    assert marker in text or not own_seed, "a format that encoded it would give all nodes one seed"
    _refuse_losing_program(theirs, payload)
    findings += script.what_is_dropped(theirs, payload)
    findings += warnings.about_output(options, inputs, text)
    if options.format == "capi":
        findings += how_to_apply(theirs)

    def text_for(name: str) -> str:
        if not options.is_per_node:
            return text
        seed = derive_node_seed(inputs.fleet_key, name, prepared.generation)
        return text.replace(marker, seed.hex())

    return Rendered(text_for, findings)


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


def _check_options(options: RenderOptions) -> None:
    for name, value in options._asdict().items():
        if value == "" and name != "program":  # That has its own rule, shared with `install`.
            raise usage(f"--{name.replace('_', '-')} is empty.", "Check the variable behind it.")
    if [value for name, value in options._asdict().items() if name != "out"].count("-") > 1:
        raise usage("Only one file can come from standard input.", "Name the others.")
    seeds = (options.node, options.inventory, options.seed_file, options.share_fleet_key or None)
    if options.format == "capi" and (options.is_per_node or options.seed_file is not None):
        fix = "Use --keep-in-firmware, or for a seed on each Metal3 host: docs/reference/seeds.md"
        raise usage("A capi template serves many machines, so it embeds no node seed.", fix)
    if sum(option is not None for option in seeds) > 1:
        fix = "Use one of --node, --inventory, --seed-file and --share-fleet-key."
        raise usage("The seed is given in more than one way.", fix)
    if (options.is_per_node or options.share_fleet_key) and not options.fleet_key:
        raise usage("That needs a fleet key.", "Add --fleet-key FILE.")
    if options.fleet_key and not (options.is_per_node or options.share_fleet_key):
        raise usage(
            "The fleet key would let every node compute every other node's password.",
            "Add --node NAME or --inventory FILE, or accept that with --share-fleet-key.",
        )
    if options.generation is not None and not (options.fleet_key or options.format == "capi"):
        raise usage("--generation has no effect without a fleet key.", "Add --fleet-key FILE.")
    if options.bundle_url and not (options.bundle or options.bundle_sha256):
        fix = "Add --bundle FILE or --bundle-sha256 HEX, or run this command from the bundle."
        raise usage("--bundle-url needs the bundle's hash, so that nodes can check it.", fix)
    if options.bundle_sha256 and not options.bundle_url:
        raise usage("--bundle-sha256 pins a download.", "Add --bundle-url URL.")
    if options.bundle and not options.bundle_url and options.format == "capi":
        message = "Cluster API keeps a machine's data in a Secret, which the bundle does not fit."
        raise usage(message, "Add --bundle-url, or put the package in the image.")
    if bool(options.inventory) != bool(options.out):
        raise usage("--inventory and --out go together.", "Give the list and a directory.")


def _read_inputs(options: RenderOptions) -> Inputs:
    key = options.fleet_key if options.is_per_node else None
    return Inputs(
        config=read_argument(options.config, YAML_LIMIT) if options.config else None,
        base=read_argument(options.base, YAML_LIMIT) if options.base else None,
        bundle=read_argument(options.bundle, _BUNDLE_LIMIT) if options.bundle else b"",
        embedded=read_argument(options.embedded_file, SEED_LIMIT) if options.embedded_file else b"",
        fleet_key=read_seed_argument(key) if key else b"",
    )


def _refuse_losing_program(theirs: bytes, payload: Payload) -> None:
    """If an earlier output brought the program, the image has none for the new hook to find."""
    text = b"\n".join(base.part_contents(theirs)).decode(errors="replace")
    if (earlier := _HOOK_PROGRAM.search(text)) and not (payload.bundle or payload.program_path):
        cause = f"it is an earlier output of render, whose {earlier[1]} would be lost"
        raise base.base_invalid(cause, base.SAME_OPTIONS)


def _units_to_hook(
    options: RenderOptions, theirs: bytes, given: tuple[str, ...]
) -> tuple[tuple[str, ...], list[Finding]]:
    """The units that --unit chose; or else the usual ones, and the base's own."""
    texts = list(base.units_in(theirs))
    found = [each.unit for each in texts if _runs_agent(each.text or "")]
    for part in base.part_contents(theirs):
        code = base.without_comments(part.decode(errors="replace"))
        found += [f"k3s-{name}.service" for name in _INSTALLER_NAME.findall(code)]
    wanted = [*given] if options.units else [*AGENT_UNITS, *filter(_PLAIN_NAME.fullmatch, found)]
    if options.format in ("butane", "ignition"):  # An earlier output's drop-ins stay there.
        wanted += filter(_PLAIN_NAME.fullmatch, base.hooked_in(texts))
    hooked = tuple(dict.fromkeys(wanted))
    for each in texts:
        clears = ("ExecStartPre", "") in service_settings(each.text or "")
        if clears and each.unit in hooked and each.drop_in > DROP_IN:
            raise base.base_invalid(
                f"its drop-in {each.drop_in} for {each.unit} would remove the hook, with an empty "
                "`ExecStartPre=`",
                f"Name it so that it sorts before {DROP_IN}, such as 10-{each.drop_in}.",
            )
    suspects = [each.unit for each in texts if not each.drop_in and _may_run_agent(each)]
    # With --unit, a name that we cannot work out is taken to be among those given.
    doubtful = filter(_PLAIN_NAME.fullmatch, found) if options.units else [*found, *suspects]
    left_out = (unit for unit in dict.fromkeys(doubtful) if unit not in hooked)
    return hooked, [_not_hooked(unit, hooked) for unit in left_out]


def _not_hooked(unit: str, hooked: tuple[str, ...]) -> Finding:
    message = f"The base has {unit}, which may run the agent, and the output does not hook it."
    if _PLAIN_NAME.fullmatch(unit):
        # Naming one unit leaves the usual ones out, so those are named too.
        flags = shlex.join(word for each in (unit, *hooked) for word in ("--unit", each))
        fix = f"If it does, render again with these: {flags}"
    else:
        fix = (
            "Its name has a variable, so fill that in first, and give the result to --base. "
            "Or give the name that it has on the node to the option `--unit`."
        )
    return warning("unit-not-hooked", message, fix)


def _runs_agent(text: str) -> bool:
    settings = service_settings(text)
    return any(key == "ExecStart" and _RUNS_AGENT.search(value) for key, value in settings)


def _may_run_agent(unit: base.UnitText) -> bool:
    """Such as through a wrapper script. Installers and backups run once, and end."""
    settings = list(service_settings(unit.text or ""))
    commands = " ".join(value for key, value in settings if key == "ExecStart")
    is_named_so = distro_by_name(unit.unit) or re.search("k3s|rke2", commands)
    is_service = unit.unit.endswith(".service")
    ends = {("Type", "oneshot"), ("RemainAfterExit", "yes"), ("RemainAfterExit", "true")}
    return is_service and bool(is_named_so) and ends.isdisjoint(settings)
