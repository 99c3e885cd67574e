"""Ignition, and Butane, which says the same in YAML."""

import base64
import os
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.host.mounts import is_within
from nodepw_agent.host.yamltree import Mapping, Scalar
from nodepw_agent.provision import base, base_units, document, earlier, templates
from nodepw_agent.provision.bundle import Bundle
from nodepw_agent.provision.payload import CHART, Payload

# The newest that Cluster API's RKE2 provider and Debian's Ignition take.
_IGNITION_VERSION = "3.3.0"
BUTANE_VERSIONS = {"fcos": "1.4.0", "flatcar": "1.0.0"}
# An Ignition config names no variant, but only one for Flatcar has these units and paths.
_FLATCAR_ONLY = re.compile(r"(locksmithd|update-engine)\.service$|/etc/flatcar/")
_MOST_LINKS = 40
_TEMPLATE_FIX = (
    "Fill it in first, and give the result to --base. Or run `render ignition` without --base, "
    "serve the output, and add its address to the template's `ignition.config.merge`."
)


class _Spelling(NamedTuple):
    mode: Callable[[int], object]
    contents: Callable[[str], object]


def _data_url(text: str) -> object:
    return {"source": f"data:,{quote(text, safe='')}"}


_IGNITION = _Spelling(int, _data_url)
_BUTANE = _Spelling(lambda mode: Scalar(f"{mode:04o}"), lambda text: {"inline": text})


def render_ignition(payload: Payload, theirs: bytes | None) -> str:
    config = document.mapping({"ignition": {"version": _IGNITION_VERSION}})
    if theirs is not None:
        if re.search(rb"(?m)^variant:", theirs):
            raise base.base_invalid("it is a Butane config", "Use: nodepw-agent render butane")
        if re.match(rb"\s*(#cloud-config|#!|## template:|Content-Type:)", theirs):
            fix = "Use: nodepw-agent render cloud-init"
            raise base.base_invalid("it is user data for cloud-init", fix)
        with base.refusing_templates(theirs, _TEMPLATE_FIX):
            config = base.only_mapping(base.parse_json(theirs))
        if not base.text_at(base.get(config, "ignition"), "version").startswith("3."):
            fix = "Convert a version 2 config with ign-converter, or write it again in Butane."
            raise base.base_invalid("it is not an Ignition config of version 3", fix)
    if not payload.program_path and any(map(_FLATCAR_ONLY.match, base.texts(config))):
        payload = payload.for_flatcar()
    _add_ours(config, payload, _IGNITION)
    return _with_bundle(document.to_json(config), payload.bundle)


def render_butane(payload: Payload, theirs: bytes | None) -> str:
    with base.refusing_templates(theirs, _TEMPLATE_FIX):
        config = base.only_mapping(base.parse_yaml(theirs or b""))
        variant = base.text_at(config, "variant")
        if config.pairs and not (variant and base.text_at(config, "version")):
            raise base.base_invalid(
                "a Butane config needs `variant` and `version`",
                "Add them. A Container Linux Config needs converting to Butane first. For "
                "Ignition's JSON use `render ignition`; for a cloud-config, `render cloud-init`.",
            )
        if payload.variant == "flatcar" and variant not in ("", "flatcar"):
            raise base.base_invalid(f"its variant is {variant}", "Leave --variant out.")
        if not variant:
            version = BUTANE_VERSIONS[payload.variant]
            config = document.mapping({"variant": payload.variant, "version": Scalar(version)})
        elif variant == "flatcar":
            payload = payload.for_flatcar()
        elif variant == "openshift":
            payload = _for_openshift(payload)
        _add_ours(config, payload, _BUTANE)
        return _with_bundle(base.print_yaml([config], theirs), payload.bundle)


def _for_openshift(payload: Payload) -> Payload:
    if payload.bundle:
        cause = "the `openshift` variant makes a MachineConfig, which cannot carry the bundle"
        raise base.base_invalid(cause, CHART)
    units = dict.fromkeys([*payload.units, *([] if payload.chosen_units else ["kubelet.service"])])
    return payload._replace(units=tuple(units))


def _add_ours(config: Mapping, payload: Payload, spelling: _Spelling) -> None:
    replace = base.get(base.get(base.get(config, "ignition"), "config"), "replace")
    if any(base.text_at(replace, key) for key in ("source", "inline", "local")):
        raise base.base_invalid(
            "it has `ignition.config.replace`, so Ignition would drop all the rest, and the hook",
            "Render into the config that it points to, and update its hash here if it has one.",
        )
    version = base.text_at(base.get(config, "ignition"), "version") or base.text_at(
        config, "version"
    )
    is_oldest = (base.text_at(config, "variant"), version) in (("", "3.0.0"), ("fcos", "1.0.0"))
    if is_oldest and payload.bundle and payload.bundle.sha256:
        fix = "Raise its version, or give the file itself with --bundle."
        raise base.base_invalid(f"its version, {version}, cannot check a SHA-256 hash", fix)
    is_template = any(map(templates.kind_of, base.texts(config)))

    def needs_hiding(text: str) -> bool:
        return is_template and templates.would_be_expanded(text)

    def file(path: str, mode: int, contents: object) -> object:
        place = _real_place(config, path)
        return {"path": place, "mode": spelling.mode(mode), "overwrite": True, "contents": contents}

    files = [file(payload.program, 0o755, _source(payload.bundle))] if payload.bundle else []
    for path, text in payload.files.items():
        files.append(
            file(path, 0o600, (_data_url if needs_hiding(text) else spelling.contents)(text))
        )
    units: list[object] = []
    for path, text in payload.unit_files.items():
        unit, _, drop_in = path.partition(".d/")
        if needs_hiding(text):  # Only a file's text can be encoded.
            files.append(file(f"{LOCAL_UNITS}/{path}", 0o644, _data_url(text)))
        elif drop_in:
            units.append({"name": unit, "dropins": [{"name": drop_in, "contents": text}]})
        else:
            units.append({"name": unit, "contents": text})
    storage: dict[str, object] = {"files": files}
    # A MachineConfig can have no directories.
    if payload.files and base.text_at(config, "variant") != "openshift":
        directory = {"path": _real_place(config, CONFIG_DIRECTORY), "mode": spelling.mode(0o700)}
        storage = {"directories": [directory], **storage}
    ours = {**({"storage": storage} if files else {}), "systemd": {"units": units}}
    earlier.merge(config, document.mapping(ours), payload)


def _real_place(config: Mapping, path: str) -> str:
    """Ignition rejects a path that goes through one of the config's own links."""
    storage, wanted = base.get(config, "storage"), path
    links = {
        os.path.normpath(base.text_at(link, "path")): base.text_at(link, "target")
        for link in base.items_at(storage, "links")
        if base.text_at(link, "hard") != "true"
    }
    for _ in range(_MOST_LINKS):
        if not (link := next((each for each in sorted(links) if is_within(path, each)), "")):
            break
        if templates.starts_with_tag(links[link]):
            raise base.base_invalid(
                f"the target of its link {link} starts with a template's tag, so it is not known "
                "where our files must go",
                "Write the target's first `/` outside the tag, or fill the template in first.",
            )
        target = os.path.join(os.path.dirname(link), links[link])
        path = os.path.normpath(target + path[len(link) :])
    else:
        raise base.base_invalid(f"its links lead {wanted} round in a circle")
    for point in _mounted_after_ignition(config):
        if is_within(path, point) and (path != wanted or point not in ("/run", "/tmp")):
            raise base.base_invalid(
                f"Ignition would write {path}, and the mount on {point} would then hide it",
                "Declare that file system in `storage.filesystems` with its `path`, or have the "
                "mount or link cover only /etc/rancher/node.",
            )
    return path


def _mounted_after_ignition(config: Mapping) -> list[str]:
    filesystems = base.items_at(base.get(config, "storage"), "filesystems")
    early = {os.path.normpath(base.text_at(each, "path")) for each in filesystems}
    mounts = (each.text or "" for each in base_units.in_document(config))
    points = (point for text in mounts for point in re.findall(r"(?m)^[ \t]*Where=(/\S+)", text))
    return ["/run", "/tmp", *(each for each in map(os.path.normpath, points) if each not in early)]


def _source(bundle: Bundle) -> object:
    url = bundle.url or _stand_in_url(bundle)
    return {"source": url, "verification": {"hash": f"{bundle.algorithm}-{bundle.digest}"}}


def _stand_in_url(bundle: Bundle) -> str:
    return f"data:;base64,{bundle.sha512}"


def _with_bundle(text: str, bundle: Bundle | None) -> str:
    """Put in last, since the YAML printer takes minutes over so long a value."""
    if not bundle or bundle.url:
        return text
    url = f"data:;base64,{base64.b64encode(bundle.data).decode()}"
    return text.replace(_stand_in_url(bundle), url)
