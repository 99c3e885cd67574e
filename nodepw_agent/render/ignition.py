"""Ignition, and Butane, which says the same in YAML."""

import base64
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import quote

from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.host.mounts import is_within
from nodepw_agent.host.yamltree import Mapping, Node, Scalar
from nodepw_agent.node.units import REPORT_TIMER
from nodepw_agent.render import base, edit
from nodepw_agent.render.payload import Bundle, Payload
from nodepw_agent.stores.seeds import FLEET_KEY_FILE, SEED_FILE

# The newest that Cluster API's RKE2 provider and Debian's Ignition take.
_IGNITION_VERSION = "3.3.0"
_BUTANE_VERSIONS = {"fcos": "1.4.0", "flatcar": "1.0.0"}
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
    repeated: Callable[[str], object]  # JSON has no way to say a text only once.


def _data_url(text: str) -> object:
    return {"source": f"data:,{quote(text, safe='')}"}


_IGNITION = _Spelling(int, _data_url, str)
_BUTANE = _Spelling(
    lambda mode: Scalar(f"{mode:04o}"), lambda text: {"inline": text}, edit.repeated
)


def render_ignition(payload: Payload, theirs: bytes | None) -> str:
    with base.reading_as("ignition", theirs or b"", _TEMPLATE_FIX):
        config = edit.mapping({"ignition": {"version": _IGNITION_VERSION}})
        if theirs is not None:
            config = base.only_mapping(edit.parse_json(theirs))
        if not base.text_at(base.get(config, "ignition"), "version").startswith("3."):
            fix = "Convert a version 2 config with ign-converter, or write it again in Butane."
            raise base.base_invalid("it is not an Ignition config of version 3", fix)
        if not payload.program_path and any(map(_FLATCAR_ONLY.match, base.texts(config))):
            payload = payload.for_flatcar()
        _add_ours(config, payload, _IGNITION)
        return _with_bundle(edit.to_json(config), payload.bundle)


def render_butane(payload: Payload, theirs: bytes | None) -> str:
    with base.reading_as("butane", theirs or b"", _TEMPLATE_FIX):
        config = base.only_mapping(base.parse_yaml(theirs or b""))
        variant = base.text_at(config, "variant")
        if config.pairs and not (variant and base.text_at(config, "version")):
            raise base.base_invalid(
                "a Butane config needs `variant` and `version`",
                "Add them. A Container Linux Config needs converting to Butane first.",
            )
        if payload.variant == "flatcar" and variant not in ("", "flatcar"):
            raise base.base_invalid(f"its variant is {variant}", "Leave --variant out.")
        if not variant:
            version = _BUTANE_VERSIONS[payload.variant]
            config = edit.mapping({"variant": payload.variant, "version": Scalar(version)})
        elif variant == "flatcar":
            payload = payload.for_flatcar()
        elif variant == "openshift":
            payload = _for_openshift(payload)
        _add_ours(config, payload, _BUTANE)
        return _with_bundle(edit.print_yaml([config], theirs or b""), payload.bundle)


def _for_openshift(payload: Payload) -> Payload:
    if payload.bundle:
        cause = "the `openshift` variant makes a MachineConfig, which cannot carry the bundle"
        fix = "Install the Helm chart in that cluster, which hooks every node: see docs/fleet.md."
        raise base.base_invalid(cause, fix)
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
    if is_oldest and payload.bundle and payload.bundle.algorithm == "sha256":
        fix = "Raise its version, or give the file itself with --bundle."
        raise base.base_invalid(f"its version, {version}, cannot check a SHA-256 hash", fix)
    if any(base.text_at(each, "name") == REPORT_TIMER for each in base.walk(config)):
        payload = payload._replace(report=True)  # Those entries stay, so they must be renewed.
    ours = _our_entries(config, payload, spelling)
    _renew(config, ours, payload)
    edit.merge(config, ours)


def _our_entries(config: Mapping, payload: Payload, spelling: _Spelling) -> Mapping:
    """A text that a template would act on goes as a data URL, which has no such characters."""

    def file(path: str, mode: int, contents: object) -> object:
        place = _real_place(config, path)
        return {"path": place, "mode": spelling.mode(mode), "overwrite": True, "contents": contents}

    files = [file(payload.program, 0o755, _source(payload.bundle))] if payload.bundle else []
    for path, text in payload.files.items():
        contents = _data_url(text) if base.EXPANDABLE.search(text) else spelling.contents(text)
        files.append(file(path, 0o600, contents))
    units: list[object] = []
    uses = Counter(payload.unit_files.values())
    for path, text in payload.unit_files.items():
        unit, _, drop_in = path.partition(".d/")
        if base.EXPANDABLE.search(text):  # Only a file's text can be encoded.
            files.append(file(f"{LOCAL_UNITS}/{path}", 0o644, _data_url(text)))
        elif drop_in:
            contents = spelling.repeated(text) if uses[text] > 1 else text
            units.append({"name": unit, "dropins": [{"name": drop_in, "contents": contents}]})
        else:
            units.append({"name": unit, "contents": text})
    storage: dict[str, object] = {"files": files}
    # A MachineConfig can have no directories.
    if payload.files and base.text_at(config, "variant") != "openshift":
        directory = {"path": _real_place(config, CONFIG_DIRECTORY), "mode": spelling.mode(0o700)}
        storage = {"directories": [directory], **storage}
    return edit.mapping({**({"storage": storage} if files else {}), "systemd": {"units": units}})


def _renew(config: Mapping, ours: Mapping, payload: Payload) -> None:
    """Give an earlier output's entries today's contents, so that merging finds them in place.

    Configuration and seeds are not replaced: one that differs may be the user's own.
    """
    earlier = dict(_entries(config))
    if FLEET_KEY_FILE in payload.files and _real_place(config, SEED_FILE) in earlier:
        # A node that lost its configuration would take a fleet key there for a seed of its own.
        cause = f"it writes {SEED_FILE}, where release 0.1.0 put the shared fleet key"
        raise base.base_invalid(cause, "Remove that entry, or use the file that it was made from.")
    private = {_real_place(config, path) for path in payload.files}
    for place, entry in _entries(ours):
        old, contents = earlier.get(place), base.get(entry, "contents")
        if not (isinstance(old, Mapping) and contents):
            continue
        if place not in private or base.file_text(old) == base.file_text(entry):
            edit.set_value(old, "contents", contents)


def _entries(config: Node) -> Iterator[tuple[str, Node]]:
    """Each file by its path, each unit by its name, and each drop-in by its unit's and its own."""
    for file in base.items_at(base.get(config, "storage"), "files"):
        yield base.text_at(file, "path"), file
    for unit in base.items_at(base.get(config, "systemd"), "units"):
        name = base.text_at(unit, "name")
        yield name, unit
        for drop_in in base.items_at(unit, "dropins"):
            yield f"{name}.d/{base.text_at(drop_in, 'name')}", drop_in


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
        if base.TAG.match(links[link].lstrip()):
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
    mounts = (each.text or "" for each in base.units_in_document(config))
    points = (point for text in mounts for point in re.findall(r"(?m)^[ \t]*Where=(/\S+)", text))
    return ["/run", "/tmp", *(each for each in map(os.path.normpath, points) if each not in early)]


def _source(bundle: Bundle) -> object:
    url = bundle.url or _stand_in_url(bundle)
    if base.EXPANDABLE.search(url):  # Encoded, it is the same address, and no template's business.
        url = re.sub(r"[${}]|%(?![0-9A-Fa-f]{2})", lambda found: quote(found[0]), url)
    return {"source": url, "verification": {"hash": f"{bundle.algorithm}-{bundle.digest}"}}


def _stand_in_url(bundle: Bundle) -> str:
    return f"data:;base64,{bundle.digest}"


def _with_bundle(text: str, bundle: Bundle | None) -> str:
    """Put in last, since the YAML printer takes minutes over so long a value."""
    if not bundle or bundle.url:
        return text
    url = f"data:;base64,{base64.b64encode(bundle.data).decode()}"
    return text.replace(_stand_in_url(bundle), url)
