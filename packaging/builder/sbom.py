"""The software bill of materials, as CycloneDX 1.5 JSON."""

import json
import uuid
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from builder.components import Component
from builder.tools import EPOCH, LICENCE, BuildError
from nodepw_agent import __version__

# Vulnerability scanners know C libraries by CPE (vendor:product), not by package URL.
_CPE_NAMES = {
    "bzip2": "bzip:bzip2",
    "glibc": "gnu:glibc",
    "libexpat": "libexpat_project:libexpat",
    "libffi": "libffi_project:libffi",
    "liblzma": "tukaani:xz",
    "libuuid": "kernel:util-linux",
    "libzlib": "zlib:zlib",
    "openssl": "openssl:openssl",
    "python": "python:python",
}
_PROGRAM = "nodepw-agent"


def document(components: Iterable[Component], kind: str = "application") -> str:
    """`kind` is CycloneDX's type for the whole: application or container."""
    listed = sorted(set(components))
    needs: dict[str, list[str]] = {_PROGRAM: [], **{_reference(each): [] for each in listed}}
    for component in listed:
        holders = [each for each in listed if component.source == f"inside {each.name}"]
        for holder in [_reference(each) for each in holders] or [_PROGRAM]:
            needs[holder].append(_reference(component))
    program = {"type": kind, "bom-ref": _PROGRAM, "name": _PROGRAM, "version": __version__}
    content = {
        "metadata": {
            "timestamp": datetime.fromtimestamp(EPOCH, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "component": {**program, "licenses": [{"expression": LICENCE}]},
        },
        "components": [_entry(component) for component in listed],
        "dependencies": [{"ref": ref, "dependsOn": needed} for ref, needed in needs.items()],
    }
    # Made from the content, so that the same inputs give the same bytes.
    serial = uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(content)).urn
    header = {"bomFormat": "CycloneDX", "specVersion": "1.5", "serialNumber": serial, "version": 1}
    return json.dumps({**header, **content}, indent=2) + "\n"


def _reference(component: Component) -> str:
    words = (component.source, component.purl or f"{component.name}@{component.version}")
    return " ".join(words)


def _entry(component: Component) -> dict[str, Any]:
    # A Rust crate may have the name of the C library that it wraps.
    is_crate = component.purl.startswith("pkg:cargo/")
    cpe = _CPE_NAMES.get(component.name) if component.version and not is_crate else None
    entry = {
        "type": "library",
        "bom-ref": _reference(component),
        "name": component.name,
        "version": component.version,
        "licenses": [{"expression": _spdx_expression(component)}],
        "purl": component.purl,
        "cpe": cpe and f"cpe:2.3:a:{cpe}:{component.version}:*:*:*:*:*:*:*",
        "properties": [
            {"name": "nodepw-agent:source", "value": component.source},
            {"name": "nodepw-agent:licence-texts", "value": component.texts or "missing"},
        ],
    }
    return {key: value for key, value in entry.items() if value}


def _spdx_expression(component: Component) -> str:
    try:
        return canonicalize_license_expression(component.licence)
    except InvalidLicenseExpression:
        raise BuildError(
            f"The licence of {component.name} is {component.licence!r}, which is not an SPDX "
            "expression. Read its text, and add its SPDX name in components.py."
        ) from None
