"""An output of `render` as the base. Earlier releases wrote those in cases/release-*."""

import json

import pytest
import yaml

from tests.render.rendering import (
    CASES,
    FETCHED,
    HOOK,
    OWN_SEED,
    case,
    parts,
    refusal,
    rendered,
    script_in,
    with_findings,
    written,
)

K3S = {**FETCHED, "units": ("k3s-agent",)}
AS_RELEASED = {**FETCHED, "keep_in_firmware": True}
NEWER = {"bundle_data": b"newer", "bundle_url": "http://127.0.0.1:1/newer.run"}
SCRIPT, CAPI = "#!/bin/sh\n", "kind: RKE2ConfigTemplate\n"
WITH_SCRIPT = [
    ("cloud-init", None),
    ("cloud-init", "#cloud-config\n# Theirs.\nbootcmd:\n  - echo ${a}  # Stays.\n"),
    ("cloud-init", SCRIPT),
    ("cloud-init", case("multipart-two-configs.mime")),
    ("cloud-init", case("directive.yaml.tftpl")),
    ("capi", CAPI),
    ("capi", case("clusterclass-files.yaml")),
]


def released(name):
    return (CASES / f"release-{name}").read_text()


@pytest.mark.parametrize(("format_", "base"), WITH_SCRIPT)
def test_the_script_is_replaced_whole(format_, base):
    earlier = rendered(format_, base, **FETCHED, keep_in_firmware=True, report=True)
    newer = {**FETCHED, **NEWER, "units": ("rke2-agent",)}
    text, findings = with_findings(format_, earlier, **newer)
    assert text == rendered(format_, base, **newer)
    for dropped in ("50-keep-in-firmware.yaml", "k3s.service.d", "--report"):
        assert dropped in findings["earlier-options-dropped"].message
    again, findings = with_findings(format_, text, **newer)
    assert again == text and "earlier-options-dropped" not in findings


def test_the_script_stays_where_the_user_has_moved_it():
    config = yaml.safe_load(rendered("cloud-init", **FETCHED))
    config["bootcmd"] = ["before", *config["bootcmd"], "after"]
    text = rendered("cloud-init", yaml.safe_dump(config), **FETCHED | NEWER)
    ours = script_in(rendered("boothook", **FETCHED | NEWER))
    assert yaml.safe_load(text) == {"bootcmd": ["before", ours, "after"]}


@pytest.mark.parametrize("newer", [{}, NEWER])
@pytest.mark.parametrize(
    ("name", "format_", "options"),
    [
        ("0.1.0/bundle.ign", "ignition", K3S),
        ("0.3.0/ignition.ign", "ignition", AS_RELEASED),
        ("0.3.0/butane.bu", "butane", AS_RELEASED),
    ],
)
def test_a_released_ignition_or_butane_config_becomes_todays(name, format_, options, newer):
    def meaning(text):
        config = yaml.safe_load(text)
        config["systemd"]["units"].sort(key=lambda unit: unit["name"])
        return config

    text = rendered(format_, released(name), **options | newer)
    reporting = {"report": True} if name.startswith("0.3.0") else {}
    assert meaning(text) == meaning(rendered(format_, **options | newer | reporting))
    assert rendered(format_, text, **options | newer) == text


def test_a_unit_that_butane_hooked_is_renewed_although_not_named_again():
    text = rendered("butane", released("0.3.0/butane.bu"), **K3S)
    assert "$PATH" not in text and text.count("ensure --unit") == 1
    moved = rendered("butane", text, **K3S, program="/opt/other")
    units = json.dumps(yaml.safe_load(moved)["systemd"])
    assert units.count("/opt/other ensure") == 4 and moved.count("ensure --unit") == 1


@pytest.mark.parametrize("name", ["0.2.0/cloud-init.mime", "0.3.0/cloud-init.mime"])
def test_a_released_boothook_part_is_replaced(name):
    text, findings = with_findings("cloud-init", released(name), **AS_RELEASED)
    assert parts(text) == parts(rendered("cloud-init", SCRIPT, **AS_RELEASED)) and not findings


def test_a_released_boothook_alone_is_replaced():
    text = rendered("cloud-init", released("0.3.0/boothook.sh"), **AS_RELEASED)
    assert parts(text) == [("text/cloud-boothook", rendered("boothook", **AS_RELEASED).encode())]


@pytest.mark.parametrize(
    "name",
    [
        "0.1.0/cloud-config.yaml",
        "0.1.0/capi.yaml",
        "0.2.0/cloud-init.yaml",
        "0.2.0/capi.yaml",
        "0.3.0/cloud-init.yaml",
        "0.3.0/capi.yaml",
    ],
)
def test_a_released_output_of_many_entries_is_refused_with_a_way_that_works(name):
    format_ = "capi" if "capi" in name else "cloud-init"
    said = refusal(format_, released(name), **AS_RELEASED)
    assert "0.3.0 or earlier" in said and "each command that has `nodepw-agent`" in said
    config = yaml.safe_load(released(name))
    lists = config["spec"]["template"]["spec"] if format_ == "capi" else config
    for entries in lists.values():
        entries[:] = [each for each in entries if "nodepw-agent" not in str(each)]
    assert HOOK in written(rendered(format_, yaml.safe_dump(config), **AS_RELEASED))


@pytest.mark.parametrize(
    "change",
    [
        lambda old: f"{old}%{{ if a }}\nb: c\n%{{ endif }}\n",
        lambda old: case("multipart-two-configs.mime").replace("packages: [jq]", old),
    ],
    ids=["in a template", "in a later part"],
)
def test_it_is_refused_too_where_our_boothook_would_go_before_it(change):
    said = refusal("cloud-init", change(released("0.3.0/cloud-init.yaml")), **AS_RELEASED)
    assert "0.3.0 or earlier" in said


def test_a_fleet_key_where_a_node_would_take_it_for_its_own_seed_is_refused():
    shared = {**K3S, "fleet_key": "key", "share_fleet_key": True}
    assert "release 0.1.0" in refusal("butane", released("0.1.0/shared-key.bu"), **shared)


def test_a_newer_bundle_reaches_the_entries_in_a_patch():
    cluster_class, template = yaml.safe_load_all(case("clusterclass-files.yaml"))
    (operation,) = cluster_class["spec"]["patches"][0]["definitions"][0]["jsonPatches"]
    operation["valueFrom"] = {"variable": "files"}
    operation.pop("value", None)
    base, newer = yaml.safe_dump_all([cluster_class, template]), {**FETCHED, **NEWER}
    earlier = rendered("capi", base, **FETCHED)
    assert rendered("capi", earlier, **newer) == rendered("capi", base, **newer)


def test_another_program_is_refused():
    assert "options that it was made with" in refusal("ignition", released("0.1.0/bundle.ign"))


@pytest.mark.parametrize(
    ("format_", "base"), [("cloud-init", SCRIPT), ("cloud-init", None), ("boothook", None)]
)
@pytest.mark.parametrize(
    ("options", "lost"), [(OWN_SEED, "/seed"), ({"bundle": "b"}, "/usr/local")]
)
def test_what_an_earlier_script_brought_is_not_lost_unsaid(format_, base, options, lost):
    earlier = rendered(format_, base, **options)
    said = refusal("cloud-init", earlier, keep_in_firmware=True)
    assert lost in said and "would be lost" in said
    assert "keep-in-firmware" in rendered("cloud-init", earlier, keep_in_firmware=True, **options)
