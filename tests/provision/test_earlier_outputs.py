"""An output of `render` as the base. Earlier releases wrote those in cases/release-*."""

import json

import pytest
import yaml

from tests.provision.rendering import CASES, FETCHED, OWN_SEED, case, parts, refusal, rendered

K3S = {**FETCHED, "units": ("k3s-agent",)}
RELEASED = {
    "shared-key.bu": ("butane", {**K3S, "fleet_key": "key", "share_fleet_key": True}),
    "bundle.ign": ("ignition", K3S),
    "cloud-config.yaml": ("cloud-init", K3S),
    "capi.yaml": ("capi", {**FETCHED, "units": ("rke2-agent",)}),
}


def released(name):
    return (CASES / "release-0.1.0" / name).read_text()


def meaning(value):
    """The order of commands counts, and that of files and units does not."""
    if isinstance(value, dict):
        return {key: meaning(each) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    items = [meaning(each) for each in value]
    is_entries = all(isinstance(each, dict) for each in items)
    return sorted(items, key=lambda each: json.dumps(each, sort_keys=True)) if is_entries else items


@pytest.mark.parametrize("bundle", [b"#!/bin/sh\n", b"newer"])
@pytest.mark.parametrize("name", RELEASED)
def test_an_output_of_the_first_release_becomes_todays(name, bundle):
    format_, options = RELEASED[name]
    options = {**options, "bundle_data": bundle}
    text = rendered(format_, released(name), **options)
    assert meaning(yaml.safe_load(text)) == meaning(yaml.safe_load(rendered(format_, **options)))
    assert rendered(format_, text, **options) == text


@pytest.mark.parametrize("name", ["cloud-init.yaml", "capi.yaml", "cloud-init.mime"])
def test_an_output_of_the_second_release_becomes_todays(name):
    format_, options = name.partition(".")[0], {**FETCHED, "keep_in_firmware": True}
    base = {"capi.yaml": "kind: RKE2ConfigTemplate\n", "cloud-init.mime": "#!/bin/sh\n"}.get(name)
    text = rendered(format_, (CASES / "release-0.2.0" / name).read_text(), **options)
    if name.endswith(".mime"):  # Only the first boothook acts.
        assert parts(text)[0] == parts(rendered(format_, base, **options))[0]
    else:
        today = rendered(format_, base, **options)
        assert meaning(yaml.safe_load(text)) == meaning(yaml.safe_load(today))


def test_what_the_user_added_to_it_stays():
    config = yaml.safe_load(released("cloud-config.yaml"))
    theirs = ["start", "systemctl daemon-reload", "nodepw-agent install --save-only"]
    config["runcmd"] += theirs
    text = rendered("cloud-init", yaml.safe_dump(config), **K3S, **OWN_SEED)
    ours = yaml.safe_load(rendered("cloud-init", **K3S, **OWN_SEED))
    assert meaning(yaml.safe_load(text)) == meaning({**ours, "runcmd": ours["runcmd"] + theirs})


def test_a_unit_that_it_hooked_is_renewed_although_not_named_again():
    text = rendered("cloud-init", released("cloud-config.yaml"), **FETCHED, units=("k3s",))
    both = rendered("cloud-init", **FETCHED, units=("k3s", "k3s-agent"))
    assert meaning(yaml.safe_load(text)) == meaning(yaml.safe_load(both))


def test_a_newer_bundle_reaches_the_entries_in_a_patch():
    cluster_class, template = yaml.safe_load_all(case("clusterclass-files.yaml"))
    (operation,) = cluster_class["spec"]["patches"][0]["definitions"][0]["jsonPatches"]
    operation["valueFrom"] = {"variable": "files"}
    operation.pop("value", None)
    base, newer = yaml.safe_dump_all([cluster_class, template]), {**FETCHED, "bundle_data": b"new"}
    earlier = rendered("capi", base, **FETCHED)
    assert rendered("capi", earlier, **newer) == rendered("capi", base, **newer)


@pytest.mark.parametrize("name", ["bundle.ign", "cloud-config.yaml"])
def test_another_program_is_refused(name):
    assert "options that it was made with" in refusal(RELEASED[name][0], released(name))


@pytest.mark.parametrize(("format_", "base"), [("cloud-init", "#!/bin/sh\n"), ("boothook", None)])
@pytest.mark.parametrize(
    ("options", "lost"), [(OWN_SEED, "/seed"), ({"bundle": "b"}, "/usr/local")]
)
def test_what_an_earlier_boothook_brought_is_not_lost_unsaid(format_, base, options, lost):
    earlier = rendered(format_, base, **options)
    said = refusal("cloud-init", earlier, keep_in_firmware=True)
    assert lost in said and "would be lost" in said
    assert "keep-in-firmware" in rendered("cloud-init", earlier, keep_in_firmware=True, **options)
