"""The commands of the guides, run as they are written."""

import json
import os
import re
import shutil

import pytest
import yaml

from tests.render.rendering import CASES, FLEET, filled_in
from tests.support import ignition
from tests.support.dist import bundle
from tests.support.guest import PROGRAM_IN_GUEST, Guest
from tests.support.node import PASSWORD, PROGRAM, run
from tests.support.parts import REPOSITORY, part, sh

PAGES = ("docs/guides.md", "docs/reference/seeds.md")
GUIDES = "".join((REPOSITORY / page).read_text() for page in PAGES)


def blocks(language, word=""):
    found = re.findall(rf"^```{language}\n(.*?)```", GUIDES, re.S | re.M)
    return [block for block in found if word in block]


def shell(script, directory):
    env = {"PATH": f"{os.path.dirname(PROGRAM)}:{os.defpath}"}
    return sh("sh", "-ec", script, cwd=directory, env=env)


def test_every_render_command_gives_output_with_the_hook(tmp_path):
    shutil.copytree(REPOSITORY / "ignition/inputs", tmp_path / "ignition/inputs")
    bases = {"user-data": "user-data.sh", "node.tftpl": "directive.yaml.tftpl"}
    for name, case in {**bases, "cluster.yaml": "capi-aws.yaml"}.items():
        shutil.copy(CASES / "bases" / case, tmp_path / name)
    commands = "".join(blocks("sh", "url"))
    commands = commands.partition("nodepw-agent seed seal")[0]
    shell(commands.replace("--bundle-url", f"--bundle-sha256 {'0' * 64} --bundle-url"), tmp_path)
    outputs = [*re.findall(r"(?:render|--base) .*> (\S+)", commands), "per-node/worker-2.yaml"]
    assert len(outputs) == commands.count(" render ")
    for name in outputs:
        text = (tmp_path / name).read_text()
        assert "ensure --unit" in text and "https://boot.example/nodepw-agent-" in text
    assert "/opt/bin/nodepw-agent" in (tmp_path / "flatcar.bu").read_text()


@pytest.mark.slow
def test_a_host_with_no_tpm_and_no_disk_keeps_its_password(tmp_path, node, namespace):
    (command,) = blocks("sh", "diskless.ign")
    shell(command.replace("--bundle-url $url", ""), tmp_path)
    node.path("/sys/firmware/efi/efivars").mkdir(parents=True)
    passwords = []
    for _ in range(2):
        node.remove("/etc")
        assert ignition.apply(tmp_path / "diskless.ign", node).returncode == 0
        namespace.tmpfs(node.path("/var"))
        node.ensure(through=namespace.prefix)
        passwords.append(node.password)
    assert passwords[0] and passwords[0] == passwords[1]


def noting_kubectl(node):
    """Returns the PATH on which `kubectl` writes its arguments to /asked, one on each line."""
    node.write("/bin/kubectl", f'#!/bin/sh\nprintf "%s\\n" "$@" >{node.root}/asked\n', 0o755)
    return f"{node.root}/bin:{os.defpath}"


def test_terraforms_destroy_provisioner_deletes_the_node_of_that_name(node):
    (block,) = blocks("hcl", "destroy")
    command = json.loads(re.search(r"command += (.*)", block)[1])
    (variable,) = re.findall(r"(\w+) = self\.name", block)
    sh("sh", "-c", command, env={"PATH": noting_kubectl(node), variable: "w1"})
    assert node.read("/asked").split() == ["delete", "node", "w1", "--ignore-not-found"]


def test_the_password_that_terraform_keeps_is_the_nodes(node):
    password = "0123456789" * 3 + "01"  # YAML must not take it for a number.
    user_data = filled_in(*blocks("yaml", "node_password"), node_password=password)
    (file,) = yaml.safe_load(user_data)["write_files"]
    node.write(file["path"], file["content"], int(file["permissions"], 8))
    node.ensure()
    assert node.password == password


@pytest.mark.slow
def test_the_ansible_task_deletes_the_hosts_node(node):
    tasks = yaml.safe_load(*blocks("yaml", "kubectl"))
    play = [{"hosts": "all", "gather_facts": False, "tasks": tasks}]
    programs, file = part("ansible") / "bin", node.write("/play.yaml", yaml.safe_dump(play))
    env = {"PATH": noting_kubectl(node), "HOME": str(node.root), "LANG": "C.UTF-8"}
    sh(programs / "python", programs / "ansible-playbook", "-i", "w1,", file, env=env)
    assert node.read("/asked").split() == ["delete", "node", "w1", "--ignore-not-found"]


def test_the_metal3_annotation_is_the_one_that_the_node_asks_for(tmp_path):
    (tmp_path / "fleet.key").write_text(FLEET["fleet_key"])
    patch = json.loads(shell("kubectl() { cat; }\n" + blocks("sh", "baremetalhost")[0], tmp_path))
    (copied,) = yaml.safe_load(*blocks("yaml", "fromAnn"))["spec"]["metaData"]["fromAnnotations"]
    assert patch["metadata"]["annotations"][copied["annotation"]] == FLEET["seed"]
    result = run("render", "capi", "--config", "-", stdin=blocks("yaml", "cloud-init, query")[0])
    assert result.status == 0 and f"ds.meta_data.{copied['key']}]" in result.stdout


@pytest.mark.slow
def test_the_ansible_play_protects_a_joined_node_and_then_changes_nothing(tmp_path):
    guest, ansible = Guest(tmp_path), part("ansible")
    guest.image.write("/play/nodepw.yaml", *blocks("yaml", "Copy the bundle"))
    guest.image.write("/play/bundle.run", bundle().read_bytes())
    here = f"ansible_connection=local ansible_python_interpreter={ansible}/bin/python"
    guest.image.write("/play/hosts.ini", f"node-1 {here}\n")
    (command,) = blocks("sh", "ansible-playbook")
    play = f"{ansible}/bin/python {ansible}/bin/{command}"
    boot = guest.boot(
        f"await joined; cd /play; file=bundle.run; export HOME=/root LANG=C.UTF-8\n{play}{play}"
        f"test -x {PROGRAM_IN_GUEST}; rm {PASSWORD}; systemctl restart rke2-agent",
        f"--bind-ro={ansible}",
        "--tmpfs=/sys/firmware",
    )
    assert re.findall(r"ok=2 +changed=(\d)", boot.stdout) == ["2", "0"]
    before, after = boot.tries
    assert before == after
