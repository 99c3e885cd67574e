"""Warnings about output that is well formed, and yet would not protect its nodes."""

import gzip
import os
import re
from collections.abc import Iterator

from nodepw_agent.agent.launcher import shares_node_directory
from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host.yamltree import Mapping, Node, Scalar, Sequence
from nodepw_agent.render import base, capi, cloud_init
from nodepw_agent.render.payload import Inputs, RenderOptions, build_in, build_named, setup_of
from nodepw_agent.stores.seeds import seed_from

_USER_DATA_LIMIT = 16 << 10
_OPENRC = re.compile(r"\b(rc-update|rc-service|openrc-run|apk_repos)\b|^(- )?apk add\b", re.M)
_INSTALLER = re.compile(
    r"\b(flatcar|coreos)-install(er)?\b|\bcoreos\.inst\.install_dev\b|/etc/coreos/installer\.d\b"
)
_AGENT_IN_CONTAINER = r"\b(?:docker|podman|nerdctl) run\b.*(?:k3s|rke2)\S* +(?:agent|server)\b"
_ARCHITECTURES = {
    # K3s's file for this one has no suffix.
    "x86_64": r"amd64|x86[_-]64|https?://\S+/v\d[^/\s]*/k3s(?![^\s\"'])",
    "aarch64": r"arm64|aarch64",
    "32-bit ARM": r"armhf|armv7l?",
    "s390x": r"s390x",
}
_NAME = r"""["']?([a-zA-Z0-9][a-zA-Z0-9.-]*)["']?(?![^\s;&|])"""
_FIXED_NAMES = (
    rf"^(?:hostname|fqdn|[ \t]*node-name): +{_NAME}[ \t]*$",
    rf"hostnamectl (?:--\S+ )*(?:set-)?hostname {_NAME}",
    rf"(?:--node-name[= ]|(?:K3S|RKE2)_NODE_NAME=){_NAME}",
    rf"echo {_NAME} *(?:>|\| *(?:sudo )?tee) */etc/hostname\b",
    rf"^/etc/hostname has: {_NAME}$",
)


def about_output(options: RenderOptions, inputs: Inputs, output: str) -> list[Finding]:
    text = base.without_comments("\n".join(_texts(inputs.base or b"")).replace("\r\n", "\n"))
    text = re.sub(r"[ \t]*\\\n[ \t]*", " ", text)  # A command that goes on in the next line.
    return [
        *_about_address(options.bundle_url or "", inputs.bundle),
        *_about_architecture(options, inputs, text),
        *_about_format(options, inputs),
        *_about_system(text),
        *_about_names(options, text),
        *_about_size(options, output),
        *_about_reimaging(options, inputs),
    ]


def _texts(theirs: bytes) -> Iterator[str]:
    """The base as it is written, and then its commands and files as the node gets them."""
    for part in base.part_contents(theirs):
        yield part.decode(errors="replace")
        yield from map(_on_the_node, base.nodes_if_yaml(part))


def _on_the_node(node: Node) -> str:
    if isinstance(node, Mapping):
        text, is_host_name = (
            base.file_text(node) or "",
            base.text_at(node, "path") == "/etc/hostname",
        )
        return f"/etc/hostname has: {text.strip()}" if is_host_name else text
    words = node.items if isinstance(node, Sequence) else [node]
    return " ".join(each.text for each in words if isinstance(each, Scalar))


def _about_address(url: str, data: bytes) -> list[Finding]:
    """Whether the address, by its name, serves another file than the one whose hash is pinned."""
    served, pinned = build_named(url), build_in(data)
    if not served or not pinned or served == pinned:
        return []
    message = (
        f"The output pins the bundle of {pinned.version} for {pinned.architecture}, but "
        f"--bundle-url names that of {served.version} for {served.architecture}. "
        "Nodes would refuse the download."
    )
    fix = "Pin the file that is served, with --bundle FILE or --bundle-sha256 HEX."
    return [warning("bundle-differs", message, fix)]


def _about_architecture(options: RenderOptions, inputs: Inputs, text: str) -> Iterator[Finding]:
    build = build_in(inputs.bundle) or build_named(options.bundle or "")
    build = build or build_named(options.bundle_url or "")
    if re.search(r"uname -m|--print-architecture|\$\(arch\)", text):  # It serves any processor.
        return
    words = [word for word in text.split() if "nodepw-agent" not in word]
    # What the agent's own files are for counts for more than any other download or setting.
    named = _architectures_in([word for word in words if re.search("k3s|rke2", word)])
    named = named or _architectures_in([w for w in words if re.search(r"://|ARCH\w*=", w)])
    if build and named and build.architecture not in named:
        yield warning(
            "bundle-architecture",
            f"The bundle is for {build.architecture}, but the base seems to be for {named[0]}. "
            "There the hook cannot run, and a new node's agent would never start.",
            f"Use the bundle that this builds: make bundle ARCHITECTURES={named[0]}"
            if named[0] in ("x86_64", "aarch64")
            else "There is no bundle for that. Put the wheel in the image, and leave it out here.",
        )


def _architectures_in(words: list[str]) -> list[str]:
    text = " ".join(words)
    return [
        name
        for name, spellings in _ARCHITECTURES.items()
        if re.search(rf"(?<![a-zA-Z0-9+])({spellings})(?![a-zA-Z0-9+])", text)
    ]


def _about_system(text: str) -> Iterator[Finding]:
    if found := _OPENRC.search(text):
        yield warning(
            "no-systemd",
            f"The base has `{found[0].removeprefix('- ')}`, so its hosts may use OpenRC. Only "
            "systemd runs the hook that this output adds.",
            "There, use the base as it is, and keep /etc/rancher/node on a disk that lasts. Or "
            f"have each node's own user data write a password to {PASSWORD_FILE}.",
        )
    for line in re.findall(_AGENT_IN_CONTAINER, text):
        if not shares_node_directory(line):
            directory = os.path.dirname(PASSWORD_FILE)
            yield warning(
                "cannot-hook",
                "The base seems to run the agent in a container, with no volume for "
                f"{directory}. It would never read what the hook writes.",
                f"Give it a fixed --hostname, and the volume: -v {directory}:{directory}",
            )
            break
    if found := _INSTALLER.search(text):
        yield warning(
            "base-is-installer",
            f"The base has `{found[0]}`, so it may only install another system. The hook would "
            "then be in the installer's RAM, and not on the node.",
            "Render into the config that it installs, and use this base as it is.",
        )


def _about_names(options: RenderOptions, text: str) -> Iterator[Finding]:
    fixed = next(filter(None, (re.search(each, text, re.MULTILINE) for each in _FIXED_NAMES)), None)
    if re.search(r"--with-node-id(?!=false)|with-node-id: *[\"']?true", text):
        fixed = None  # Each node adds an id of its own.
    if options.inventory and fixed:
        yield warning(
            "one-name-for-all",
            f"The base sets the name {fixed[1]}, so all the nodes would take that one name, and "
            "the server would let only the first in.",
            "Remove it from the base, and let DHCP or each machine's metadata give the host name.",
        )
    if options.seed_file and not fixed:
        yield warning(
            "seed-shared",
            "Every node that boots from this output gets the same password, from --seed-file.",
            "That is right for one node only. For more, use --fleet-key FILE with --inventory, "
            "or use --keep-in-firmware and no seed.",
        )


def _about_size(options: RenderOptions, output: str) -> Iterator[Finding]:
    is_capi = options.format == "capi"
    data = (capi.largest_user_data(output) if is_capi else output).encode()
    if len(data) <= _USER_DATA_LIMIT:
        return
    # No text of a megabyte that is worth booting from packs into the limit.
    packs = len(data) < 1 << 20 and len(gzip.compress(data, 6)) <= _USER_DATA_LIMIT
    if options.bundle and not options.bundle_url:
        fix = "Serve the bundle, and give its address with --bundle-url."
    elif is_capi and packs:
        fix = "With the RKE2 provider, set `gzipUserData: true`. Else move files into the image."
    elif is_capi:
        fix = "Move the largest files into the image, or have a command download them."
    elif options.format in ("butane", "ignition"):
        fix = "Serve the Ignition config, and give its URL in the user data's `config.replace`."
    elif packs:
        fix = "Pipe it through gzip, which makes it fit; in Terraform, use base64gzip()."
    else:
        fix = "Put it on a NoCloud disk, or serve it and make the user data `#include` and its URL."
    what = "One resource's part of the user data" if is_capi else "The output"
    message = f"{what} has {len(data)} bytes, over the 16 KiB of user data that many clouds take."
    yield warning("user-data-large", message, fix)


def _about_reimaging(options: RenderOptions, inputs: Inputs) -> Iterator[Finding]:
    """One line on the hosts that would still lose their password."""
    setup = setup_of(options, inputs)
    settings, seed = setup.settings, seed_from(setup.settings.seed)
    has_seed = options.embedded_file or options.is_per_node or seed.scope == "fleet"
    in_firmware = (
        options.keep_in_firmware
        or settings.keep_in_firmware
        or any(store.in_firmware for store in setup.stores)
    )
    if has_seed or in_firmware or seed.type not in ("auto", "none"):
        return
    hosts = "that lose the stores in --config" if settings.stores else "whose disk is re-imaged"
    message = f"This does not protect hosts {hosts}; for those, add --keep-in-firmware."
    yield info("hosts-unprotected", message, "")


def _about_format(options: RenderOptions, inputs: Inputs) -> Iterator[Finding]:
    text = base.unpacked(inputs.base or b"").decode(errors="replace")
    if options.format == "cloud-init" and not cloud_init.is_user_data(text):
        yield warning(
            "base-invalid",
            "The base is taken for a cloud-config, but has neither its first line nor a usual key.",
            "If it is one, start it with `#cloud-config`. If another program reads it, "
            "do not use this output: have that program install the package.",
        )
