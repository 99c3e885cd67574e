"""The list of what the tree holds from other projects, and their licences."""

import json
import shutil
from collections.abc import Iterable, Iterator
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from builder.tools import BuildError, files_below

LIST = "COMPONENTS.tsv"
_LICENCE_FILES = ("LICEN", "COPYING", "NOTICE", "AUTHORS")
# cryptography's bill of materials names its own OpenSSL without a licence.
_UNSTATED = {"openssl": "Apache-2.0"}


class Component(NamedTuple):
    name: str
    version: str
    licence: str
    source: str


def table(components: Iterable[Component]) -> str:
    rows = [Component._fields, *sorted(set(components))]
    return "".join("\t".join(row) + "\n" for row in rows)


def from_wheels(site: Path, licences: Path) -> Iterator[Component]:
    """Each installed wheel and what is compiled into it. Its texts are copied to `licences`."""
    for info in sorted(site.glob("*.dist-info")):
        metadata = PathDistribution(info).metadata
        name = metadata["Name"].lower().replace("_", "-")
        stated = [
            *metadata.get_all("License-Expression", []),
            *metadata.get_all("License", []),
            *(
                classifier.split(" :: ")[-1]
                for classifier in metadata.get_all("Classifier", [])
                if classifier.startswith("License ::")
            ),
        ]
        texts = [path for path in files_below(info) if path.name.startswith(_LICENCE_FILES)]
        if not stated or not texts:
            raise BuildError(f"{name} names no licence or ships no text. Pin a release that does.")
        (licences / name).mkdir()
        for text in texts:
            shutil.copyfile(text, licences / name / text.name)
        yield Component(name, metadata["Version"], stated[0].splitlines()[0], "PyPI")
        for bill in sorted(info.glob("sboms/*.json")):
            yield from _compiled_in(name, bill)


def _compiled_in(wheel: str, bill: Path) -> Iterator[Component]:
    """From a CycloneDX bill of materials."""
    for entry in json.loads(bill.read_text()).get("components", []):
        stated = [
            choice.get("expression") or choice["license"].get("id") or choice["license"]["name"]
            for choice in entry.get("licenses", [])
        ]
        licence = " AND ".join(stated) or _UNSTATED.get(entry["name"], "not stated")
        yield Component(entry["name"], entry.get("version", ""), licence, f"inside {wheel}")
