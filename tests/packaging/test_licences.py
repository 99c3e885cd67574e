"""Our licence in each format, the bundled licences, and the SBOM as syft reads it."""

import json
import re
import tarfile
import zipfile
from pathlib import Path

import pytest

from nodepw_agent import __version__
from tests.packaging.offline import documented, run_offline
from tests.packaging.unpacked import open_payload
from tests.support.dist import release_directory, release_file
from tests.support.parts import REPOSITORY, sh

pytestmark = pytest.mark.slow

LICENCE = (REPOSITORY / "LICENSE").read_text()


@pytest.fixture(scope="module", params=["x86_64", "aarch64"])
def bundled(request):
    """The licences, lists and metadata in a bundle, by their paths in the tree."""
    with open_payload(release_file("run", request.param)) as archive:
        return {
            entry.name.split("/", 1)[1]: archive.extractfile(entry).read().decode()
            for entry in archive
            if entry.isfile()
            and ("/licenses/" in entry.name or entry.name.endswith((".tsv", ".json", "METADATA")))
        }


def rows_of(bundled):
    header, *rows = (line.split("\t") for line in bundled["COMPONENTS.tsv"].splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_by_syft(sbom, scratch):
    done = run_offline(f"syft convert {sbom} -o syft-json", scratch)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["artifacts"]


def test_the_wheel_and_the_packages_carry_our_licence(tmp_path):
    assert "Apache License\n                           Version 2.0" in LICENCE
    with zipfile.ZipFile(next(release_directory().glob("*.whl"))) as wheel:
        info = f"nodepw_agent-{__version__}.dist-info"
        assert wheel.read(f"{info}/licenses/LICENSE").decode() == LICENCE
        assert "License-Expression: Apache-2.0\n" in wheel.read(f"{info}/METADATA").decode()
    query = ("rpm", "--dbpath", tmp_path, "-qp", release_file("rpm"))
    assert sh(*query, "--qf", "%{LICENSE}") == "Apache-2.0"
    assert "/usr/share/licenses/nodepw-agent/LICENSE\n" in sh(*query, "--licensefiles")
    notice = "./usr/share/doc/nodepw-agent/copyright"
    said = sh(
        "sh", "-c", 'dpkg-deb --fsys-tarfile "$0" | tar -xO "$1"', release_file("deb"), notice
    )
    assert said.endswith(LICENCE)


def test_each_component_has_its_text_or_is_listed_as_missing(bundled):
    assert bundled["licenses/nodepw-agent/LICENSE"] == LICENCE
    missing = bundled["licenses/MISSING.txt"].split("\n\n")[1].splitlines()
    for row in rows_of(bundled):
        if row["texts"]:
            texts = [text for path, text in bundled.items() if path.startswith(f"{row['texts']}/")]
            assert max(map(len, texts)) > 500, row
        else:
            assert row["source"].startswith("inside "), row
            name = f"{row['name']} {row['version']}".strip()
            missing.remove(f"{name}: {row['licence']} ({row['source']})")
    assert not missing
    assert "Pallets" in bundled["licenses/typer/_click/LICENSE.txt"]


def test_the_list_names_exactly_the_wheels_that_are_bundled(bundled):
    wheels = {
        tuple(path.split("/")[1].removesuffix(".dist-info").lower().split("-"))
        for path in bundled
        if path.endswith(".dist-info/METADATA")
    }
    listed = {
        (row["name"].replace("-", "_"), row["version"])
        for row in rows_of(bundled)
        if row["source"] == "PyPI"
    }
    assert wheels == {*listed, ("nodepw_agent", __version__)}
    assert not {"rich", "pygments", "pydantic"} & {name for name, _ in wheels}


def test_syft_reads_every_component_from_the_sbom(bundled, tmp_path):
    sbom = tmp_path / "sbom.cdx.json"
    sbom.write_text(bundled["sbom.cdx.json"])
    packages = read_by_syft(sbom, tmp_path)
    found = {
        (
            each["name"],
            each["version"].replace("UNKNOWN", ""),
            each["licenses"][0]["spdxExpression"],
        )
        for each in packages
    }
    listed = {(row["name"], row["version"], row["licence"]) for row in rows_of(bundled)}
    assert found - {("nodepw-agent", __version__, "Apache-2.0")} == listed
    kinds = {each["name"]: each["type"] for each in packages}
    assert (kinds["urllib3"], kinds["pyo3"]) == ("python", "rust-crate")
    # Both copies of OpenSSL can be matched against its advisories. The Rust crate is not one.
    cpes = [cpe["cpe"] for each in packages for cpe in each["cpes"] if cpe["source"] == "declared"]
    assert sum(cpe.startswith("cpe:2.3:a:openssl:openssl:") for cpe in cpes) == 2


def test_the_image_has_the_texts_of_all_in_its_sbom_and_the_chart_has_ours(tmp_path):
    stem = release_directory() / f"nodepw-agent-{__version__}"
    with tarfile.open(f"{stem}.tgz") as chart:
        assert chart.extractfile("nodepw-agent/LICENSE").read().decode() == LICENCE
    with tarfile.open(f"{stem}-image.tar") as image:
        largest = image.extractfile(max(image, key=lambda entry: entry.size))
        with tarfile.open(fileobj=largest) as layer:
            with_texts = {
                Path(name).parent.name for name in layer.getnames() if "licenses/" in name
            }
            assert layer.extractfile("licenses/nodepw-agent/LICENSE").read().decode() == LICENCE
    listed = json.loads(Path(f"{stem}-image.cdx.json").read_text())["components"]
    packages = {each["name"] for each in listed if not each["bom-ref"].startswith("inside ")}
    assert {"glibc", "libgcc", "python", "urllib3"} < packages <= with_texts
    assert packages < {each["name"] for each in read_by_syft(f"{stem}-image.cdx.json", tmp_path)}


def test_the_manual_turns_the_sbom_into_spdx(tmp_path):
    (sbom,) = release_directory().glob("*-x86_64.cdx.json")
    (tmp_path / sbom.name).symlink_to(sbom)
    done = run_offline(documented("syft convert"), tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"(?m)^python +3\.13\.\d+", done.stdout)
    spdx = json.loads((tmp_path / "nodepw-agent.spdx.json").read_text())
    declared = {each["name"]: each["licenseDeclared"] for each in spdx["packages"]}
    assert declared["urllib3"] == "MIT"
