"""Ignition, and Butane, which says the same in YAML."""

from collections.abc import Callable
from urllib.parse import quote

from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.host.yaml_nodes import Mapping, Scalar
from nodepw_agent.provision import base, document
from nodepw_agent.provision.payload import Payload

# The newest that Cluster API's RKE2 provider and Debian's Ignition take.
_IGNITION_VERSION = "3.3.0"
BUTANE_VERSIONS = {"fcos": "1.4.0", "flatcar": "1.0.0"}


def render_ignition(payload: Payload, theirs: bytes | None) -> str:
    config = document.mapping({"ignition": {"version": _IGNITION_VERSION}})
    if theirs is not None:
        config = base.only_mapping(base.parse_json(theirs))
        if not base.text_at(base.get(config, "ignition"), "version").startswith("3."):
            raise base.base_invalid("it is not an Ignition config of version 3")
    base.merge(
        config, _ours(payload, int, lambda text: {"source": f"data:,{quote(text, safe='')}"})
    )
    return document.to_json(config)


def render_butane(payload: Payload, theirs: bytes | None) -> str:
    config = base.only_mapping(base.parse_yaml(theirs or b""))
    variant = base.text_at(config, "variant")
    if config.pairs and not (variant and base.text_at(config, "version")):
        raise base.base_invalid("a Butane config needs `variant` and `version`")
    if payload.variant == "flatcar" and variant not in ("", "flatcar"):
        raise base.base_invalid(f"its variant is {variant}", "Leave --variant out.")
    if not variant:
        version = BUTANE_VERSIONS[payload.variant]
        config = document.mapping({"variant": payload.variant, "version": Scalar(version)})
    payload = payload._replace(variant="flatcar") if variant == "flatcar" else payload
    base.merge(config, _ours(payload, lambda m: Scalar(f"{m:04o}"), lambda text: {"inline": text}))
    return document.to_yaml([config])


def _ours(
    payload: Payload, mode: Callable[[int], object], contents: Callable[[str], object]
) -> Mapping:
    files = [
        {"path": path, "mode": mode(0o600), "overwrite": True, "contents": contents(text)}
        for path, text in payload.files.items()
    ]
    if payload.bundle:
        pinned = {"hash": f"sha512-{payload.bundle.sha512}"}
        fetched = {"source": payload.bundle.url, "verification": pinned}
        entry = {"path": payload.program, "mode": mode(0o755), "overwrite": True}
        files.insert(0, {**entry, "contents": fetched})
    storage: dict[str, object] = {"files": files}
    if payload.files:
        storage = {"directories": [{"path": CONFIG_DIRECTORY, "mode": mode(0o700)}], **storage}
    units: list[object] = []
    for path, text in payload.unit_files.items():
        unit, _, drop_in = path.partition(".d/")
        part = {"dropins": [{"name": drop_in, "contents": text}]} if drop_in else {"contents": text}
        units.append({"name": unit, **part})
    return document.mapping(
        {**({"storage": storage} if files else {}), "systemd": {"units": units}}
    )
