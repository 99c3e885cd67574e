"""Output that a person can review, and no silence about output that cannot work."""

import hashlib
import json
import re
import shlex

import pytest
import yaml

from tests.render.rendering import (
    FETCHED,
    case,
    refusal,
    rendered,
    with_findings,
)
from tests.support.dist import bundle
from tests.support.node import run
from tests.support.parts import sh

URL = "https://boot.example/nodepw-agent.run"
X86 = {"bundle": "nodepw-agent-0.3.0-x86_64.run", "bundle_url": URL}
SHA256 = "ab" * 32


@pytest.mark.parametrize(
    ("format_", "base"),
    [
        ("boothook", None),
        ("cloud-init", None),
        ("cloud-init", "#!/bin/sh\n"),
        ("capi", None),
        ("capi", "kind: RKE2ControlPlane\n"),
        ("capi", "kind: RKE2Config\n"),
        ("capi", "kind: KThreesConfigTemplate\n"),
    ],
)
@pytest.mark.parametrize(
    "program",
    [{**X86, "bundle_url": "https://boot.example/".ljust(150, "a")}, {}],
    ids=["fetched", "in the image"],
)
def test_we_add_under_5000_bytes(format_, base, program):
    assert len(rendered(format_, base, keep_in_firmware=True, report=True, **program)) < 5000


@pytest.mark.parametrize("format_", ["butane", "ignition", "cloud-init", "boothook", "capi"])
def test_every_format_warns_of_its_size(format_):
    assert "user-data-large" not in with_findings(format_, **X86)[1]
    assert "user-data-large" in with_findings(format_, config="#" * 20_000 + "\n", **X86)[1]


@pytest.mark.parametrize(
    ("format_", "theirs"),
    [
        (
            "capi",
            "# Workers\nkind: RKE2ConfigTemplate\nspec:\n  template:\n    spec:\n"
            '      version: v1.30.1 # {"$imagepolicy": "flux-system:rke2:tag"}\n'
            "      preRKE2Commands:\n        # Ours.\n        - >-\n          echo\n          a\n",
        ),
        ("cloud-init", "#cloud-config\n# Why.\nruncmd:\n    - 'a'  # So.\n\n\npackages: [b]\n"),
        ("butane", "variant: fcos  # Not flatcar.\nversion: 1.4.0\n# The end.\n"),
    ],
)
def test_every_line_of_the_base_stays_as_it_was_typed(format_, theirs):
    output = iter(rendered(format_, theirs, **FETCHED).splitlines())
    assert all(line in output for line in theirs.splitlines())


def test_a_templates_folded_block_stays_folded():
    def last_command(template):
        filled = template.replace('${join("\\n    ", install_words)}', "echo\n    a\n    b")
        return yaml.safe_load(filled)["runcmd"][-1]

    theirs = case("folded.yaml.tftpl")
    output = rendered("cloud-init", theirs, **FETCHED)
    assert last_command(output) == last_command(theirs) == "echo a b"


@pytest.mark.parametrize(
    ("kind", "says"),
    [("RKE2ConfigTemplate", "starts no roll-out"), ("RKE2ControlPlane", "starts a roll-out")],
)
def test_it_says_whether_applying_the_output_replaces_machines(kind, says):
    assert says in with_findings("capi", f"kind: {kind}\n")[1]["capi-rollout"].message
    assert "values" in with_findings("capi")[1]["capi-paste"].fix


def test_combustion_is_refused_with_a_way_that_works():
    assert "render ignition" in refusal("cloud-init", case("combustion.sh"), **X86)


@pytest.mark.parametrize(
    ("format_", "name", "options", "code", "says"),
    [
        ("cloud-init", "openrc.yaml", {}, "no-systemd", "OpenRC"),
        ("butane", "installer-local.bu", {}, "base-is-installer", "installer's RAM"),
        ("butane", "installer.bu", {}, "base-is-installer", "installer's RAM"),
        (
            "butane",
            "other-architecture.bu",
            {},
            "bundle-architecture",
            "x86_64, but the base seems to be for aarch64",
        ),
        (
            "cloud-init",
            "fixed-hostname.yaml",
            {"inventory": "nodes", "out": "out", "fleet_key": "key"},
            "one-name-for-all",
            "one name",
        ),
        ("cloud-init", "openrc.yaml", {"seed_file": "seed"}, "seed-shared", "same password"),
    ],
)
def test_output_that_cannot_work_has_a_warning(format_, name, options, code, says):
    finding = with_findings(format_, case(name), **X86, **options)[1][code]
    assert finding.severity == "warning" and says in finding.message


def test_an_address_that_names_another_bundle_than_the_pinned_one_has_a_warning():
    header = b"#!/bin/sh\nnodepw_tree=nodepw-agent-0.3.0-abc\nnodepw_architecture=x86_64\n"
    options = {"bundle": "b.run", "bundle_url": "http://a/nodepw-agent-0.3.0-aarch64.run"}
    finding = with_findings("ignition", bundle_data=header, **options)[1]["bundle-differs"]
    assert "Nodes would refuse the download" in finding.message


def test_a_unit_that_only_installs_gets_no_warning():
    assert list(with_findings("butane", case("installer-unit.bu"), **X86)[1]) == [
        "hosts-unprotected"
    ]


def test_the_advice_for_an_unknown_unit_keeps_the_usual_ones_hooked():
    unit = {"name": "run-k3s.service", "contents": "[Service]\nExecStart=/opt/start-k3s.sh\n"}
    theirs = json.dumps({"ignition": {"version": "3.3.0"}, "systemd": {"units": [unit]}})
    fix = with_findings("ignition", theirs)[1]["unit-not-hooked"].fix
    output = run(
        "render", "ignition", "--base", "-", *shlex.split(fix.partition(": ")[2]), stdin=theirs
    )
    hooked = {each["name"] for each in output.json["systemd"]["units"] if "dropins" in each}
    assert {"run-k3s.service", "k3s-agent.service"} <= hooked and "warning" not in output.stderr


def test_a_hash_pins_the_download_with_no_file_at_hand():
    output = run("render", "ignition", "--bundle-url", URL, "--bundle-sha256", SHA256.upper())
    (file,) = output.json["storage"]["files"]
    assert file["contents"] == {"source": URL, "verification": {"hash": f"sha256-{SHA256}"}}
    for options, says in (((), "needs the bundle's hash"), (("--bundle-sha256", "ab"), "64 hex")):
        refused = run("render", "ignition", "--bundle-url", URL, *options)
        assert refused.status == 2 and says in refused.stderr


@pytest.mark.slow
def test_a_bundle_pins_itself(tmp_path):
    env = {"NODEPW_AGENT_UNPACK_DIR": str(tmp_path), "PATH": "/usr/bin:/bin"}
    output = sh(bundle(), "render", "ignition", "--bundle-url", URL, env=env)
    assert f"sha512-{hashlib.sha512(bundle().read_bytes()).hexdigest()}" in output


@pytest.mark.parametrize("format_", ["butane", "ignition", "cloud-init", "boothook", "capi"])
@pytest.mark.parametrize("bundle_options", [{}, FETCHED])
def test_with_report_the_node_reports(format_, bundle_options):
    def reports(**options):
        text = rendered(format_, **bundle_options, **options)
        return "install --report" in text or "Wants=nodepw-agent-report.timer" in text

    assert reports(report=True) and not reports()


EACH = {"inventory": "nodes", "out": "out", "fleet_key": "key"}
IN_PODMAN = "#!/bin/sh\npodman run --privileged {} \\\n  docker.io/rancher/k3s:v1.30.1-k3s1 agent\n"


@pytest.mark.parametrize(
    ("theirs", "codes"),
    [
        ("#cloud-config\r\nhostname: worker\r\n", ["one-name-for-all"]),
        ("#cloud-config\nhostname: worker\nruncmd: [k3s agent --with-node-id]\n", []),
        (IN_PODMAN.format(""), ["cannot-hook"]),
        (IN_PODMAN.format("-v /etc/rancher/node:/etc/rancher/node"), []),
        ("#!/bin/sh\ncoreos-installer \\\n  install /dev/sda\n", ["base-is-installer"]),
        ('#!/bin/sh\nflatcar-install "-d" /dev/sda\n', ["base-is-installer"]),
        ('#!/bin/sh\n[ "$(uname -m)" = aarch64 ] && curl -O https://a/k3s-arm64\n', []),
        ("#!/bin/sh\ndocker run binfmt --install arm64\n", []),
        ("#!/bin/sh\nARCH=arm64\n", ["bundle-architecture"]),
    ],
)
def test_what_is_warned_of_does_not_depend_on_how_it_is_written(theirs, codes):
    assert list(with_findings("cloud-init", theirs, **X86, **EACH)[1]) == codes


@pytest.mark.parametrize("format_", ["butane", "ignition", "cloud-init", "boothook", "capi"])
@pytest.mark.parametrize(
    "options",
    [{}, FETCHED, {"bundle_url": URL, "bundle_sha256": SHA256, "units": ("k3s-a",)}],
)
def test_our_part_has_nothing_for_envsubst_and_hides_the_variable_unasked(format_, options):
    text = rendered(format_, config="# $name\n", report=True, **options)
    assert not re.search(r"\$[{a-zA-Z_]", text)
    assert "chmod 600" in text and "Wants=nodepw-agent-firmware.service" in text


def test_a_base_for_envsubst_keeps_its_variables_and_gains_none():
    text = rendered("butane", case("envsubst.bu"), keep_in_firmware=True, **FETCHED)
    assert re.findall(r"\$.*", text) == ["${API_HOST}:6443"]


@pytest.mark.parametrize("format_", ["butane", "ignition"])
def test_an_address_has_nothing_for_a_template_to_expand(format_):
    text = rendered(format_, bundle="b.run", bundle_url="https://boot.example/a%20b?x=$sig&y={{z}}")
    assert "https://boot.example/a%20b?x=%24sig&y=%7B%7Bz%7D%7D" in text
