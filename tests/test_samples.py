"""The manual's samples are what the program prints, and the README's commands work."""

import os
import shutil

from tests.provision.rendering import CASES
from tests.support.manual import output_of, sample, wording
from tests.support.node import EFI_DIRECTORY, PASSWORD, PROGRAM, Node, run
from tests.support.parts import sh

_REJECTED = "Node password rejected, duplicate hostname or contents of"


def test_status(joined):
    joined.set_hostname("worker-1")
    joined.ok("forget", "--name")
    joined.path(EFI_DIRECTORY).mkdir(parents=True)
    joined.ok("install", "--keep-in-firmware")
    printed = joined.ok("status").stdout.replace(str(joined.root), "")
    assert printed.strip() == output_of("README.md", "sudo nodepw-agent status")


def test_doctor_knows_the_error_that_the_readme_starts_with(tmp_path):
    result = run("doctor", "-", "--json", "--root", tmp_path, stdin=sample("README.md", _REJECTED))
    assert result.codes == ["rejected-cause-unknown"]


def test_doctor(tmp_path):
    (tmp_path / "agent.log").write_text(
        'Mar  3 09:15:02 worker-4 rke2[9]: time="2025-03-03T09:15:02Z" level=info '
        f'msg="{_REJECTED}"\n'
    )
    (tmp_path / "server.log").write_text(
        'Mar  3 09:15:04 cp-1 rke2[7]: time="2025-03-03T09:15:04Z" level=error '
        'msg="unable to verify password for node worker-4: hash does not match"\n'
    )
    printed = run("doctor", "agent.log", "server.log", "--root", ".", cwd=tmp_path).stdout
    shown = output_of("docs/doctor.md", "nodepw-agent doctor agent.log server.log")
    assert wording(printed) == wording(shown)


def test_check_and_heal(node, supervisor):
    def printed(*arguments):
        result = node.run("check", *arguments)
        return wording((result.stderr + result.stdout).replace(f" --root {node.root}", ""))

    node.set_hostname("worker-1")
    supervisor.secrets["worker-1"] = "the-first-password"
    for password in ("the-first-password", "the-second-password"):
        node.write(PASSWORD, password)
        node.ensure()
    assert printed() == wording(sample("docs/healing.md", "The server rejects this node."))
    assert printed("--heal") == wording(sample("docs/healing.md", "[healed]"))


def test_render(tmp_path):
    command = "nodepw-agent render cloud-init --base user-data.sh > hooked"
    said = run("render", "cloud-init", "--base", CASES / "bases/user-data.sh").stderr
    assert wording(said) == wording(output_of("docs/provisioning.md", command))


def test_the_readmes_commands_for_new_machines(tmp_path):
    Node(tmp_path).write("dist/nodepw-agent-0.3.0-x86_64.run", "#!/bin/sh\n")
    shutil.copy(CASES / "bases/user-data.sh", tmp_path / "user-data")
    (tmp_path / "node.ign").write_text('{"ignition": {"version": "3.3.0"}}')
    commands = sample("README.md", "render() {")
    sh(
        "sh",
        "-ec",
        commands,
        cwd=tmp_path,
        env={"PATH": f"{os.path.dirname(PROGRAM)}:{os.defpath}"},
    )
    for name in ("hooked-user-data", "hooked.ign", "flatcar.ign"):
        assert "50-keep-in-firmware.yaml" in (tmp_path / name).read_text()
    assert "/usr/local/bin/nodepw-agent" not in (tmp_path / "flatcar.ign").read_text()
