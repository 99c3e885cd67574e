"""What the tree holds from other projects, and where the text of each licence is."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from builder.tools import BuildError

LIST = "COMPONENTS.tsv"
MISSING = "licenses/MISSING.txt"
_LICENCE_FILES = ("LICEN", "COPYING", "NOTICE", "AUTHORS")
# Wheels from before licence expressions name their licence loosely. These were read from the texts.
_SPDX_NAMES = {"pysocks": "BSD-3-Clause", "shellingham": "ISC"}
# cryptography's bill of materials names its own OpenSSL without a licence.
_UNSTATED = {"openssl": "Apache-2.0"}
_MISSING_HEADING = """\
The code below is built into other components, whose packages do not include its licence text.
Each line gives the name, the version if known, the licence, and the component that holds it.

"""


class Component(NamedTuple):
    name: str
    version: str
    licence: str
    source: str
    purl: str = ""
    texts: str = ""  # The directory that has its licence texts. Empty if they are missing.


# Code that a package builds in without listing it. Found by looking into the binaries.
_UNDECLARED = (
    Component("click", "", "BSD-3-Clause", "inside typer", texts="licenses/typer/_click"),
    Component("hacl-star", "", "MIT", "inside python"),
    Component("libffi", "", "MIT", "inside cffi"),
    Component("libyaml", "", "MIT", "inside pyyaml"),
    Component("mimalloc", "", "MIT", "inside python"),
)


def with_undeclared(declared: Iterable[Component]) -> list[Component]:
    found = set(declared)
    holders = {f"inside {component.name}" for component in found}
    return sorted(found | {each for each in _UNDECLARED if each.source in holders})


def table(components: Iterable[Component]) -> str:
    return "".join("\t".join(row) + "\n" for row in [Component._fields, *components])


def read_table(path: Path) -> list[Component]:
    return [Component(*line.split("\t")) for line in path.read_text().splitlines()[1:]]


def missing_texts(components: Iterable[Component]) -> str:
    return _MISSING_HEADING + "".join(
        f"{f'{each.name} {each.version}'.strip()}: {each.licence} ({each.source})\n"
        for each in components
        if not each.texts
    )


def from_wheels(site: Path, licences: Path) -> Iterator[Component]:
    """Each installed wheel and what is compiled into it. Its texts are copied to `licences`."""
    for info in sorted(site.glob("*.dist-info")):
        wheel = PathDistribution(info)
        name = re.sub(r"[-_.]+", "-", wheel.name).lower()
        stated = _stated_licences(wheel)
        texts = [Path(path) for path in wheel.files or [] if path.name.startswith(_LICENCE_FILES)]
        if not stated or not texts:
            raise BuildError(f"{name} names no licence or ships no text. Pin a release that does.")
        for text in texts:
            # A vendored library's text keeps its directory, so that it replaces no other.
            below = [text.name] if text.parts[0] == info.name else text.parts[1:]
            target = licences.joinpath(name, *below)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(site / text, target)
        licence = _SPDX_NAMES.get(name, stated[0])
        purl = f"pkg:pypi/{name}@{wheel.version}"
        yield Component(name, wheel.version, licence, "PyPI", purl, f"licenses/{name}")
        for bill in sorted(info.glob("sboms/*.json")):
            yield from _compiled_in(name, bill)


def _stated_licences(wheel: PathDistribution) -> list[str]:
    """The most exact statement first."""
    metadata = wheel.metadata
    classifiers = [c for c in metadata.get_all("Classifier", []) if c.startswith("License ::")]
    return [
        *metadata.get_all("License-Expression", []),
        *(text.splitlines()[0] for text in metadata.get_all("License", []) if text),
        *(classifier.split(" :: ")[-1] for classifier in classifiers),
    ]


def _compiled_in(wheel: str, bill: Path) -> Iterator[Component]:
    """From a CycloneDX bill of materials."""
    for entry in json.loads(bill.read_text()).get("components", []):
        if entry.get("scope") == "excluded":  # Only used to build the wheel.
            continue
        stated = [
            choice.get("expression") or choice["license"].get("id") or choice["license"]["name"]
            for choice in entry.get("licenses", [])
        ]
        licence = " AND ".join(stated) or _UNSTATED.get(entry["name"], "not stated")
        purl, _, qualifiers = entry.get("purl", "").partition("?")
        # A crate from the wheel's own source tree is covered by the wheel's texts.
        texts = f"licenses/{wheel}" if "download_url=file:" in qualifiers else ""
        version = entry.get("version", "")
        yield Component(entry["name"], version, licence, f"inside {wheel}", purl, texts)
