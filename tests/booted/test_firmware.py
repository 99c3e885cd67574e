"""Real UEFI firmware (OVMF), a real kernel and systemd, and a root in RAM with no Python."""

import shutil

import pytest

from tests.support import ignition
from tests.support.dist import bundle
from tests.support.guest import PROGRAM_IN_GUEST
from tests.support.node import MACHINE_B, VARIABLE, Node, run
from tests.support.qemu import Machine, blank_variables
from tests.support.tpm import Swtpm

pytestmark = pytest.mark.slow

_TURN_ON = "nodepw-agent install --keep-in-firmware"
_IS_HIDDEN = f"""
test -s {VARIABLE}
setpriv --reuid=65534 --regid=65534 --clear-groups cat {VARIABLE} 2>&1 | grep 'Permission denied'
journalctl -b -u rke2-agent -u nodepw-agent-firmware
"""
# The healing unit's sandbox, with another command that has to write the variable.
_WRITE_FROM_SANDBOX = f"""
mkdir /etc/systemd/system/nodepw-agent-heal@probe.service.d
printf '[Service]\\nType=oneshot\\nExecStart=\\nExecStart={PROGRAM_IN_GUEST} ensure\\n' \\
    >/etc/systemd/system/nodepw-agent-heal@probe.service.d/probe.conf
echo "h {VARIABLE} - - - - +i" | systemd-tmpfiles --create -
echo healed-password >/etc/rancher/node/password
systemctl daemon-reload; systemctl start nodepw-agent-heal@probe
grep -a -c healed-password {VARIABLE}
"""


def test_firmware_carries_a_node_through_a_reimage_on_any_hardware(tmp_path, namespace):
    machine = Machine(tmp_path, namespace)
    machine.image.write(PROGRAM_IN_GUEST, bundle().read_bytes(), 0o755)
    machine.image.ok("install")
    assert not list(machine.image.path("/usr").glob("**/bin/python*"))
    machine.pack()
    variables = blank_variables(tmp_path / "variables")

    joined = machine.boot(variables=variables, script=_TURN_ON)
    assert "would survive a re-image" in machine.said

    # Without the hook's own second try, only the early-boot unit can have hidden the variable.
    probe = Node(tmp_path / "probe")
    probe.remove("/proc", "/sys")
    mode = f"[Service]\nExecStartPre=/bin/stat -c 'mode before the hook: %%a' {VARIABLE}\n"
    probe.write("/etc/systemd/system/rke2-agent.service.d/10-mode.conf", mode, 0o644)
    assert machine.boot(variables=variables, extra=probe.root, script=_IS_HIDDEN) == joined
    assert "mode before the hook: 600" in machine.said

    rendered = Node(tmp_path / "rendered")
    rendered.remove("/proc", "/sys")
    (tmp_path / "config.ign").write_text(run("render", "ignition", "--keep-in-firmware").stdout)
    done = ignition.apply(tmp_path / "config.ign", rendered)
    assert done.returncode == 0, done.stdout

    copy = shutil.copy(variables, tmp_path / "copy")
    script = f"grep -a -c $(cat /etc/rancher/node/password) {VARIABLE}\n{_WRITE_FROM_SANDBOX}"
    clone = machine.boot(variables=copy, uuid=MACHINE_B, extra=rendered.root, script=script)
    with Swtpm() as tpm:
        with_tpm = machine.boot(tpm=tpm, extra=rendered.root)
        tpm.restart()
        assert with_tpm.password in tpm.tool(
            "tpm2_nvread", "-C", "0x18e7077", "0x18e7077", errors="replace"
        )
    with_neither = machine.boot(extra=rendered.root)
    tries = (joined, clone, with_tpm, with_neither)
    assert {each.outcome for each in tries} == {"joined"}
    assert len({each.password for each in tries}) == 4
