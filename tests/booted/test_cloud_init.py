import gzip
import shutil

import pytest
import yaml

from tests.render.rendering import case, filled_in
from tests.support.dist import bundle, put_unpacked
from tests.support.guest import PROGRAM_IN_GUEST, Guest
from tests.support.node import Run, run, vectors

pytestmark = pytest.mark.slow

FLEET = vectors("derivation")["fleet_keys"][0]
# NoCloud alone, so that nothing asks a metadata address; and no module that touches a disk.
CLOUD_CFG = {
    "datasource_list": ["NoCloud"],
    "network": {"config": "disabled"},
    "cloud_init_modules": ["bootcmd", "write-files"],
    "cloud_config_modules": ["runcmd"],
    "cloud_final_modules": ["scripts-user"],
    "system_info": {"distro": "debian"},
}
DONE = "await test -e /run/cloud-init/result.json\n"


def cloud_guest(directory, enabled, served):
    guest = Guest(directory, "guest-cloud", agent_enabled=enabled)
    guest.image.write("/etc/cloud/cloud.cfg", yaml.safe_dump(CLOUD_CFG, default_flow_style=None))
    guest.servers.append(f"busybox httpd -f -p 127.0.0.1:8080 -h {served}")
    (directory / "key").write_text(FLEET["fleet_key"])
    put_unpacked(guest.var / "lib")
    return guest


def give(guest, user_data, meta_data=""):
    seed = guest.var / "lib/cloud/seed/nocloud"
    seed.mkdir(parents=True)
    (guest.var / "log").mkdir()
    (seed / "user-data").write_text(user_data)
    (seed / "meta-data").write_text(f"instance-id: {guest.top.name}\n{meta_data}")
    return guest


def reimaged(directory, enabled, pinned, by_metadata=False):
    guest = cloud_guest(directory, enabled, bundle().parent)
    theirs = [] if enabled else ["systemctl start rke2-agent"]
    (directory / "base").write_text(yaml.safe_dump({"runcmd": ["touch /theirs", *theirs]}))
    options = ["--bundle", pinned, "--bundle-url", f"http://127.0.0.1:8080/{bundle().name}"]
    query = {"argv": ["cloud-init", "query", "ds.meta_data.nodepw_seed"]}
    (directory / "config").write_text(yaml.safe_dump({"seed": query}))
    per_node = ["--node", FLEET["name"], "--fleet-key", directory / "key"]
    options += [
        "--base",
        directory / "base",
        *(["--config", directory / "config"] if by_metadata else per_node),
    ]
    meta_data = f"nodepw_seed: {FLEET['seed'] * by_metadata}\n"
    return give(guest, run("render", "cloud-init", *options).stdout, meta_data)


@pytest.mark.parametrize(
    "enabled", [False, True], ids=["started-by-runcmd", "enabled-in-the-image"]
)
def test_a_fresh_image_has_the_password_that_the_fleet_key_gives(tmp_path, enabled):
    schema = "cloud-init schema --config-file /var/lib/cloud/seed/nocloud/user-data"
    guest = reimaged(tmp_path, enabled, bundle())
    shutil.rmtree(guest.var / "lib/nodepw-agent-bundle")
    boot = guest.boot(f"{DONE}await joined; test -e /theirs; {schema}")
    assert boot.tries == [("joined", "node-1", FLEET["password"])]
    assert "Valid cloud-config" in boot.stdout
    assert "169.254" not in (guest.var / "log/cloud-init.log").read_text()


def test_a_bundle_with_the_wrong_hash_is_never_run_and_nothing_is_invented(tmp_path):
    (tmp_path / "other").write_text("another bundle")
    guest = reimaged(tmp_path / "node", True, tmp_path / "other")
    boot = guest.boot(
        f"{DONE}sleep 1; test ! -e {PROGRAM_IN_GUEST}; cat /var/log/cloud-init-output.log"
    )
    assert "has the wrong hash" in boot.stdout
    assert boot.tries == []
    assert not (guest.var / "lib/nodepw-agent").exists()


def test_a_seed_in_the_hosts_metadata_is_read_through_cloud_init_query(tmp_path):
    boot = reimaged(tmp_path, False, bundle(), by_metadata=True).boot()
    assert boot.joined.password == FLEET["password"]


START = "systemctl enable --now rke2-agent"
# Each base writes /theirs. The last value is what it must write there.
BASES = {
    "script": (f"#!/bin/sh\nset -e\n{START}\necho é >/theirs\n", {}, "é"),
    "multipart": (
        case("multipart-two-configs.mime")
        .replace("packages: [jq]", "runcmd: [touch /replaced]")
        .replace("systemctl start rke2-agent", f"'{START} && echo later >/theirs'"),
        {},
        "later",
    ),
    "jinja": (
        "## template: jinja\n#cloud-config\nruncmd:\n{% if true %}\n"
        f"- {START} && echo {{{{ v1.instance_id }}}} >/theirs\n{{% endif %}}\n",
        {},
        "node",
    ),
    "terraform": (
        f"#cloud-config\nruncmd:\n- {START} || exit\n"
        "%{ for word in words ~}\n- printf ${word}é— >>/theirs\n%{ endfor ~}\n",
        {"words": ["a", "b"]},
        "aé—bé—",
    ),
}


def user_data(directory, base, *options):
    (directory / "base").write_bytes(base)
    per_node = ("--node", FLEET["name"], "--fleet-key", directory / "key")
    result = run("render", "cloud-init", "--base", directory / "base", *per_node, *options)
    assert result.status == 0, result
    return result.stdout


def fetched(name):
    return "--bundle", bundle(), "--bundle-url", f"http://127.0.0.1:8080/{name}"


def assert_first_try_was_derived(guest, theirs):
    boot = guest.boot(f"{DONE}cat /var/log/cloud-init-output.log >&2; joined; cat /theirs")
    assert boot.stdout.strip() == theirs
    assert boot.tries == [("joined", "node-1", FLEET["password"])]


@pytest.mark.parametrize("kind", BASES)
def test_their_part_runs_and_the_agents_first_try_has_the_derived_password(tmp_path, kind):
    guest = cloud_guest(tmp_path / "node", True, bundle().parent)
    base, variables, theirs = BASES[kind]
    data = gzip.compress(base.encode()) if kind == "multipart" else base.encode()
    text = user_data(guest.top, data, *fetched(bundle().name))
    give(guest, filled_in(text, **variables) if variables else text)
    assert_first_try_was_derived(guest, theirs)


LATE = f"mv /var/served/not-yet /var/served/b && {START} && echo late >/theirs"


@pytest.mark.parametrize(
    "base", [f"#!/bin/sh\n{LATE}\n", f"#cloud-config\nruncmd: ['{LATE}']\n"], ids=["sh", "config"]
)
def test_a_download_that_fails_early_is_tried_again_when_the_agent_starts(tmp_path, base):
    guest = cloud_guest(tmp_path / "node", False, tmp_path / "node/var/served")
    (guest.var / "served").mkdir()
    shutil.copy(bundle(), guest.var / "served/not-yet")
    give(guest, user_data(guest.top, base.encode(), *fetched("b")))
    assert_first_try_was_derived(guest, "late")


def test_an_enabled_agent_holds_back_no_script_that_the_download_needs(tmp_path):
    guest = cloud_guest(tmp_path / "node", True, tmp_path / "node/var/served")
    (guest.var / "served").mkdir()
    shutil.copy(bundle(), guest.var / "served/not-yet")
    base = b"#cloud-config\nruncmd: [mv /var/served/not-yet /var/served/b]\n"
    boot = give(guest, user_data(guest.top, base, *fetched("b"))).boot(f"{DONE}await joined")
    assert boot.tries == [("joined", "node-1", FLEET["password"])]


def from_provider(*options):
    """The cloud-config that Cluster API's provider makes of our template."""
    template = yaml.safe_load(run("render", "capi", *options).stdout)
    spec = template["spec"]["template"]["spec"]
    script = ["set -euo pipefail", *spec["preRKE2Commands"], START, "touch /success"]
    config = {"write_files": spec["files"], "runcmd": [["bash", "-c", "\n".join(script)]]}
    return f"#cloud-config\n{yaml.safe_dump(config)}"


def test_a_cluster_api_providers_script_outlasts_a_failed_download(tmp_path):
    guest = cloud_guest(tmp_path / "node", False, tmp_path / "node/var/served")
    (guest.var / "served").mkdir()
    shutil.copy(bundle(), guest.var / "served/not-yet")
    boot = give(guest, from_provider(*fetched("b"))).boot(
        "pausing() { systemctl status rke2-agent | grep -q '[0-9] sleep 10'; }\n"
        f"await pausing; mv /var/served/not-yet /var/served/b\n{DONE}await joined; test -e /success"
    )
    assert [each.password for each in boot.tries] == [boot.joined.password]


def test_a_program_in_the_image_writes_the_other_units(tmp_path):
    guest = cloud_guest(tmp_path / "node", True, bundle().parent)
    guest.image.write("/opt/bin/nodepw-agent", bundle().read_bytes(), 0o755)
    give(guest, run("render", "cloud-init", "--report").stdout)
    boot = guest.boot(f"{DONE}await joined; await systemctl is-active nodepw-agent-report.timer")
    assert boot.tries == [boot.joined]


@pytest.mark.parametrize("kind", ["cloud-init", "boothook", "capi"])
def test_with_only_var_lasting_status_knows_what_cloud_init_runs_again(tmp_path, kind):
    runs_again, options = kind != "capi", fetched(bundle().name)
    guest = cloud_guest(tmp_path / "node", runs_again, bundle().parent)
    give(guest, run("render", kind, *options).stdout if runs_again else from_provider(*options))
    first = guest.boot(f"{DONE}await joined; nodepw-agent status --json || true")
    said = Run(0, first.stdout, "")
    assert said.json["survives"]["reboot"] is runs_again
    if not runs_again:
        assert said.finding("wiring-not-durable")["fix"].endswith("render boothook")
    second = guest.boot(f"{DONE}{START}; await joined")
    assert (second.tries == first.tries) is runs_again
