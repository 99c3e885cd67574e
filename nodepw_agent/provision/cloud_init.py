"""cloud-config, and Cluster API's template that becomes one."""

import base64
import os
import re
import shlex

from nodepw_agent.agent.profiles import distro_by_name
from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.findings import usage
from nodepw_agent.host.text import decode
from nodepw_agent.host.yaml_nodes import Mapping
from nodepw_agent.provision import base, document, units
from nodepw_agent.provision.payload import Bundle, Payload

_HEADER, _JINJA_HEADER = "#cloud-config\n", "## template: jinja\n"
# What Jinja, or clusterctl's variables, would act on.
_TEMPLATE_SYNTAX = re.compile(r"\{[{%#]|\$[{$]")
_GATE = "10-nodepw-agent-gate.conf"
_TEMPLATE = "RKE2ConfigTemplate"
_SPEC_PATHS = {
    _TEMPLATE: ("spec", "template", "spec"),
    "RKE2ControlPlaneTemplate": ("spec", "template", "spec"),
    "RKE2Config": ("spec",),
    "RKE2ControlPlane": ("spec",),
}


def render_cloud_init(payload: Payload, theirs: bytes | None) -> str:
    config = base.only_mapping(base.parse_yaml(theirs or b""))
    is_jinja = re.match(r"\s*##\s*template:\s*jinja", decode(theirs or b""), re.IGNORECASE)
    gated = [unit for unit in payload.units if distro_by_name(unit) != "kubelet"]
    gates = " ".join(_word(f"/run/systemd/system/{unit}.d") for unit in gated)
    ours: dict[str, object] = {}
    commands = _commands(payload)
    if gated:
        # An agent that the image enables starts before runcmd, and would invent a password.
        lines = " ".join(map(_word, units.gate().splitlines()))
        write = f'mkdir -p "$d" && printf "%s\\n" {lines} >"$d/{_GATE}"'
        close = f"for d in {gates}; do {write}; done; systemctl daemon-reload"
        ours["bootcmd"] = [["cloud-init-per", "instance", "nodepw-agent-gate", "sh", "-c", close]]
        commands.insert(-2, f'for d in {gates}; do rm -f "$d/{_GATE}"; done')
    base.merge(
        config, document.mapping({**ours, "write_files": _files(payload), "runcmd": commands})
    )
    return (_JINJA_HEADER if is_jinja else "") + _HEADER + document.to_yaml([config])


def render_capi(payload: Payload, theirs: bytes | None) -> str:
    blank = {"apiVersion": "bootstrap.cluster.x-k8s.io/v1beta1", "kind": _TEMPLATE}
    resources = base.parse_yaml(theirs or b"") or [
        document.mapping({**blank, "metadata": {"name": "nodepw-agent"}})
    ]
    targets = [
        (resource, _SPEC_PATHS.get(base.text_at(resource, "kind"), ()))
        for resource in resources
        if isinstance(resource, Mapping) and base.text_at(resource, "kind") in _SPEC_PATHS
    ]
    if not targets:
        raise base.base_invalid(f"it has none of {', '.join(_SPEC_PATHS)}")
    for resource, path in targets:
        ours: dict[str, object] = {"files": _files(payload), "preRKE2Commands": _commands(payload)}
        for key in reversed(path):
            ours = {key: ours}
        base.merge(resource, document.mapping(ours))
    return document.to_yaml(resources)


def _files(payload: Payload) -> list[object]:
    entries = [(path, "0600", text) for path, text in payload.files.items()]
    entries += [
        (f"{LOCAL_UNITS}/{path}", "0644", text) for path, text in payload.unit_files.items()
    ]
    files: list[object] = []
    for path, permissions, text in entries:
        if _TEMPLATE_SYNTAX.search(path):
            raise usage(f"{path} looks like a template.", "Use another path.")
        entry = {"path": path, "owner": "root:root", "permissions": permissions, "content": text}
        # Cluster API pastes a file's text into a YAML block, which a leading blank would shift.
        if _TEMPLATE_SYNTAX.search(text) or not text.isascii() or text[:1].isspace():
            entry |= {"content": base64.b64encode(text.encode()).decode(), "encoding": "base64"}
        files.append(entry)
    return files


def _commands(payload: Payload) -> list[str]:
    """The reload comes whatever the download did: a node then waits rather than invent."""
    fetch = [_fetch(payload.bundle, payload.program)] if payload.bundle else []
    unit = f" --unit {_word(payload.units[0])}" if len(payload.units) == 1 else ""
    return [
        *fetch,
        "systemctl daemon-reload",
        f"{_word(payload.program)} install --save-only{unit}",
    ]


def _fetch(bundle: Bundle, program: str) -> str:
    url, part = _word(bundle.url.replace(" ", "%20")), _word(f"{program}.part")
    steps = (
        f"mkdir -p {_word(os.path.dirname(program))}",
        f"rm -f {part}",
        f"(curl -fsSLg --retry 10 --retry-connrefused -o {part} {url} || wget -q -O {part} {url})",
        f'test "$(sha512sum <{part} | cut -c1-128)" = {bundle.sha512}',
        f"chmod 755 {part}",
        "sync",
        f"mv -f {part} {_word(program)}",
    )
    complaint = "echo 'nodepw-agent: the bundle was not fetched, or has the wrong hash' >&2"
    return f"{' && '.join(steps)} || (rm -f {part}; {complaint}; false)"


def _word(text: str) -> str:
    """Text for the shell; the empty quotes break up anything that a template would act on."""
    return shlex.quote(text).replace("{", "{''").replace("$", "$''")
