"""cloud-init's user data: a cloud-config is merged into, and anything else follows our boothook."""

import base64
import re

from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.findings import usage
from nodepw_agent.host.yamltree import Mapping
from nodepw_agent.provision import base, document, earlier, multipart, shell, templates, units
from nodepw_agent.provision.payload import Payload

_JINJA = re.compile(r"\s*##\s*template:\s*jinja.*\n?", re.IGNORECASE)
# The first lines by which cloud-init tells a cloud-config, and its other kinds of user data.
_CLOUD_CONFIG = re.compile(r"\s*#cloud-config", re.IGNORECASE)
_OTHER_KIND = re.compile(
    r"\s*#(!|include|cloud-boothook|part-handler|cloud-config-(archive|jsonp))", re.IGNORECASE
)
# What runs our part of a cloud-config. A base may list the modules, and leave one out.
_MODULES = {
    "cloud_init_modules": {"bootcmd", "write_files"},
    "cloud_config_modules": {"runcmd"},
    "cloud_final_modules": {"scripts_user"},
}
# Files that pass for a cloud-config, but whose node would never run our part of one.
_LOOK_ALIKES = (
    (r"^variant:", "a Butane config", "Use: nodepw-agent render butane"),
    (r'\A\s*\{[^\0]*"ignition"\s*:', "an Ignition config", "Use: nodepw-agent render ignition"),
    (
        r"^apiVersion:",
        "a Kubernetes manifest",
        "For Cluster API, use `nodepw-agent render capi`. Otherwise give --base the user data "
        "that is inside it.",
    ),
    (
        r"^autoinstall:",
        "an Ubuntu autoinstall file, whose cloud-config runs in the installer and not on the node",
        "Render without --base, and put the result under `autoinstall.user-data`.",
    ),
    (
        r"^(stages|install|k3s|k3s-agent|p2p|elemental|k3os|scheme_version):",
        "a Kairos, Elemental, Harvester or k3OS configuration, which cloud-init does not run",
        "Add the package to the image (docs/guides.md), or use the Helm chart (docs/fleet.md).",
    ),
    (
        r"\A#jinja2:",
        "an Ansible template, whose `#jinja2:` line must stay the first",
        "Render it without that line, then put the line back at the top of the output.",
    ),
    (
        r"\A[A-Za-z0-9+/]{40}[A-Za-z0-9+/=\s]*\Z",
        "user data in base64",
        "Decode it with `base64 -d`, and encode the output again.",
    ),
)


def render_cloud_init(payload: Payload, theirs: bytes | None) -> str:
    data = multipart.unpacked(theirs or b"")
    text = data.decode(errors="replace")
    jinja = _JINJA.match(text)
    body = text[jinja.end() :] if jinja else text
    if multipart.is_mime(data) or _OTHER_KIND.match(body):
        return _after_boothook(payload, data)
    for pattern, what, fix in _LOOK_ALIKES:
        if re.search(pattern, text, re.MULTILINE):
            raise base.base_invalid(f"it is {what}", fix)
    says_its_kind = _CLOUD_CONFIG.match(body) or templates.starts_with_tag(body)
    if payload.bundle and not payload.bundle.url:
        # cloud-init's YAML reader is far too slow for a file of the bundle's size.
        if not says_its_kind:
            _cloud_config(data)
            data = _with_header(text).encode()
        return _after_boothook(payload, data)
    try:
        config = _cloud_config(data)
        if says_its_kind and _leaves_out_a_module(config):
            return _after_boothook(payload, data)
        earlier.merge(config, document.mapping(_our_config(payload)), payload)
        return _with_header(base.print_yaml([config], data))
    except base.Unmergeable as refusal:
        if not says_its_kind:
            fix = "Start it with `#cloud-config` or `#!`, by which cloud-init tells what it is."
            raise base.base_invalid(refusal.cause, f"{refusal.finding.fix} {fix}") from None
        if not (jinja or templates.kind_of(text)):
            raise
    return _after_boothook(payload, data)


def render_boothook(payload: Payload, theirs: bytes | None) -> str:
    """Our part alone, for a tool that builds the multipart message itself."""
    if theirs is not None:
        raise usage("A boothook is merged with nothing.", "For --base, use: render cloud-init")
    return shell.boothook(payload)


def file_entries(files: dict[str, str]) -> list[object]:
    """For `write_files`, and for Cluster API's `files`, which become those."""
    entries: list[object] = []
    for path, text in files.items():
        if templates.would_be_expanded(path):
            raise usage(f"{path} looks like a template.", "Use another path.")
        mode = shell.file_mode(path)
        entry: dict[str, object] = {"path": path, "owner": "root:root", "permissions": mode}
        entry["content"] = document.shared(text) if path.startswith(LOCAL_UNITS) else text
        # Cluster API pastes a file's text into a YAML block, which a leading blank would shift.
        if templates.would_be_expanded(text) or not text.isascii() or text[:1].isspace():
            entry |= {"content": base64.b64encode(text.encode()).decode(), "encoding": "base64"}
        entries.append(entry)
    return entries


def _after_boothook(payload: Payload, theirs: bytes) -> str:
    boothook, text = shell.boothook(payload), theirs.decode(errors="replace")
    # cloud-init expands its own Jinja part by part; any other tool expands the whole message.
    is_one_part = not (_JINJA.match(text) or multipart.is_mime(theirs))
    if is_one_part and templates.strips_beyond_its_ends(text):
        raise base.base_invalid(
            "its first or last tag strips white space, and would join it to our MIME lines",
            "Remove the `-` or `~` that opens the first tag, or that closes the last.",
        )
    earlier.check_boothook_is_superseded(theirs, boothook, payload)
    return multipart.with_boothook(boothook, theirs)


def _leaves_out_a_module(config: Mapping) -> bool:
    return any(
        needed - {name.replace("-", "_").removeprefix("cc_") for name in base.texts(listed)}
        for key, needed in _MODULES.items()
        if (listed := base.get(config, key))
    )


def _with_header(text: str) -> str:
    start = jinja.end() if (jinja := _JINJA.match(text)) else 0
    has_it = _CLOUD_CONFIG.match(text, start)
    return text if has_it else f"{text[:start]}#cloud-config\n{text[start:]}"


def _cloud_config(data: bytes) -> Mapping:
    return base.only_mapping(base.parse_yaml(data))


def _our_config(payload: Payload) -> dict[str, object]:
    """The reload comes whatever the download did: a node then waits rather than invent."""
    ours: dict[str, object] = {}
    commands = []
    if payload.bundle:
        commands.append(shell.fetch_command(payload.bundle, payload.program, 10, "false"))
    if payload.agents:
        # An agent that the image enables starts before runcmd, and would invent a password.
        gates = " ".join(shell.word(f"/run/systemd/system/{unit}.d") for unit in payload.agents)
        lines = " ".join(map(shell.word, units.gate().splitlines()))
        write = f'mkdir -p "$d" && printf "%s\\n" {lines} >"$d/{shell.GATE_FILE}"'
        close = f"for d in {gates}; do {write}; done; {shell.RELOAD}"
        ours["bootcmd"] = [["cloud-init-per", "instance", shell.GATE_NAME, "sh", "-c", close]]
        commands.append(f'for d in {gates}; do rm -f "$d/{shell.GATE_FILE}"; done')
    commands += [shell.RELOAD, shell.install_command(payload)]
    return {**ours, "write_files": file_entries(payload.node_files), "runcmd": commands}
