"""The one script of a cloud-config, a boothook and Cluster API, run by a real shell."""

import hashlib
import os
import re

import pytest
import yaml

from tests.render.rendering import (
    FETCHED,
    FLEET,
    HOOK,
    OWN_SEED,
    ScriptHost,
    rendered,
    script_in,
)
from tests.support.node import CONFIG, PASSWORD, SEED

PROGRAM = "/usr/local/bin/nodepw-agent"
BUNDLE = '#!/bin/sh\nnodepw-agent "$@"\n'  # The host's stand-in notes how it was run.
SERVED = {**FETCHED, "bundle_data": BUNDLE.encode()}


@pytest.fixture
def host(tmp_path):
    return ScriptHost(tmp_path / "root")


def provision(host, format_, **options):
    """As cloud-init or the provider's script does, with a command of the user's after ours."""
    text = rendered(format_, **options)
    commands = [script_in(text)]
    if format_ == "capi":
        spec = yaml.safe_load(text)["spec"]["template"]["spec"]
        (file,) = spec["files"]
        host.write(file["path"], host.rooted(file["content"]))
        commands = ["set -eu", *spec["preRKE2Commands"]]
    done = host.shell("\n".join([*commands, "echo theirs; pwd"]))
    assert done.stdout == f"theirs\n{host.root}\n", done.stderr
    return done


def start_agent(host):
    """Runs the line that comes before the hook."""
    drop_in = host.texts()[HOOK.replace("90-nodepw-agent", "10-nodepw-agent-fetch")]
    command = re.search(r"ExecStartPre=-/bin/sh -c 'PATH=\S+ (.*)'", drop_in)[1]
    host.shell(command.replace("%n", "rke2-agent.service"))


@pytest.mark.parametrize("options", [{}, {**FETCHED, "keep_in_firmware": True, "report": True}])
def test_all_three_get_the_same_script(options):
    script = script_in(rendered("boothook", **options))
    assert yaml.safe_load(rendered("cloud-init", **options)) == {"bootcmd": [script]}
    spec = yaml.safe_load(rendered("capi", **options))["spec"]["template"]["spec"]
    assert [each["content"] for each in spec["files"]] == [script]
    assert len(spec["preRKE2Commands"]) == 1 and "INSTANCE_ID" not in script


def test_it_acts_once_for_each_instance_and_never_ends_the_users_commands(host):
    config, program = "---\n# é ${a} $b %{ if c } \n", "/opt/it's %{a}"
    options = {"bundle": "b.run", "config": config, "program": program, **OWN_SEED}
    provision(host, "boothook", **options)
    assert (host.texts()[CONFIG], host.read(program)) == (config, "#!/bin/sh")
    assert host.path(HOOK).stat().st_mode & 0o777 == 0o644
    host.write(SEED, "the operator's")
    provision(host, "boothook", **options)
    assert host.read(SEED) == "the operator's"
    host.shell(script_in(rendered("boothook", **options)), instance="second")
    assert host.read(SEED) == FLEET["seed"]


@pytest.mark.parametrize("format_", ["cloud-init", "capi"])
@pytest.mark.parametrize("program", [SERVED, {}], ids=["fetched", "in the image"])
def test_it_hides_the_variable_in_this_boot_and_runs_install(host, format_, program):
    host.write("/served", BUNDLE)
    provision(host, format_, report=True, **program)
    assert host.read("/systemctl") == "daemon-reload\nstart nodepw-agent-firmware"
    assert host.read("/ran") == "install --report"


def test_cluster_api_leaves_no_second_copy_of_the_key(host):
    provision(host, "capi", fleet_key="key", share_fleet_key=True)
    holders = [path for path, text in host.texts().items() if FLEET["fleet_key"] in text]
    assert holders == ["/etc/rancher/nodepw-agent/fleet-key"]


@pytest.mark.parametrize("served", [BUNDLE, "wrong", None])
@pytest.mark.parametrize(
    "pinned",
    [{"bundle": "b.run"}, {"bundle_sha256": hashlib.sha256(BUNDLE.encode()).hexdigest()}],
    ids=["sha512", "sha256"],
)
def test_only_the_pinned_file_becomes_the_program(host, served, pinned):
    if served:
        host.write("/served", served)
    options = {"bundle_url": FETCHED["bundle_url"], "bundle_data": BUNDLE.encode(), **pinned}
    done = provision(host, "cloud-init", **options)
    is_right = served == BUNDLE
    assert os.listdir(host.path(PROGRAM).parent) == ["nodepw-agent"] * is_right
    assert ("has the wrong hash" in done.stderr) is not is_right
    assert PROGRAM in host.texts()[HOOK], "the hook is there all the same"


@pytest.mark.parametrize("format_", ["cloud-init", "capi"])
def test_a_failed_download_is_tried_again_when_the_agent_starts(host, format_):
    provision(host, format_, **SERVED)
    assert not host.path(PROGRAM).exists()
    host.write("/served", BUNDLE)
    start_agent(host)
    assert os.access(host.path(PROGRAM), os.X_OK) and host.read("/ran") == "install"
    start_agent(host)
    assert len(host.read("/asked").split()) == 2


@pytest.mark.parametrize(
    ("format_", "meanwhile", "tries"),
    [
        ("capi", "cp bundle served", 2),
        ("capi", f"rm {HOOK}", 1),
        ("capi", f"echo a >{PASSWORD}", 1),
        ("cloud-init", "cp bundle served", 1),
    ],
    ids=["waits", "until uninstalled", "until it has a password", "cloud-init does not"],
)
def test_the_providers_start_of_the_agent_waits_for_the_bundle(host, format_, meanwhile, tries):
    provision(host, format_, **SERVED)
    host.remove("/asked")
    host.write(PASSWORD, "")
    host.write("/bundle", BUNDLE)
    host.write("/meanwhile", host.rooted(meanwhile))
    start_agent(host)
    assert len(host.read("/asked").split()) == tries
