import shutil

import pytest
import yaml

from tests.support.dist import bundle
from tests.support.guest import PROGRAM_IN_GUEST, Guest
from tests.support.node import run, vectors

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


def reimaged(directory, enabled, pinned, by_metadata=False):
    guest = Guest(directory, "guest-cloud", agent_enabled=enabled)
    guest.image.write("/etc/cloud/cloud.cfg", yaml.safe_dump(CLOUD_CFG, default_flow_style=None))
    guest.servers.append(f"busybox httpd -f -p 127.0.0.1:8080 -h {bundle().parent}")
    (directory / "key").write_text(FLEET["fleet_key"])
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
    seed = guest.var / "lib/cloud/seed/nocloud"
    seed.mkdir(parents=True)
    (guest.var / "log").mkdir()
    (seed / "user-data").write_text(run("render", "cloud-init", *options).stdout)
    (seed / "meta-data").write_text(
        f"instance-id: {directory.name}\nnodepw_seed: {FLEET['seed'] * by_metadata}\n"
    )
    return guest


@pytest.mark.parametrize(
    "enabled", [False, True], ids=["started-by-runcmd", "enabled-in-the-image"]
)
def test_two_fresh_images_give_one_password(tmp_path, enabled):
    schema = "cloud-init schema --config-file /var/lib/cloud/seed/nocloud/user-data"
    for name in ("first", "second"):
        boot = reimaged(tmp_path / name, enabled, bundle()).boot(
            f"{DONE}await joined; test -e /theirs; {schema}"
        )
        assert boot.tries == [("joined", "node-1", FLEET["password"])]
        assert "Valid cloud-config" in boot.stdout
        assert "169.254" not in (tmp_path / name / "var/log/cloud-init.log").read_text()
        shutil.rmtree(tmp_path / name)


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
