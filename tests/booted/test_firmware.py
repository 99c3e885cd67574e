"""Real UEFI firmware (OVMF), a real kernel and systemd, and a root in RAM with no Python."""

import shutil

import pytest

from tests.support import ignition
from tests.support.dist import bundle
from tests.support.guest import PROGRAM_IN_GUEST
from tests.support.node import CERTIFICATE, MACHINE_B, VARIABLE, Node, run
from tests.support.pki import kubelet_certificate
from tests.support.qemu import Machine, blank_variables
from tests.support.tpm import Swtpm

pytestmark = pytest.mark.slow

_DROP_IN = "/etc/systemd/system/rke2-agent.service.d/90-nodepw-agent.conf"
_HEAL = "nodepw-agent-heal@rke2-agent"
# As the real agent leaves its certificate. The healing unit ends once firmware knows of that.
_GET_CERTIFICATE = f"""
mkdir -p $(dirname {CERTIFICATE}); mv /certificate {CERTIFICATE}
while systemctl is-active -q {_HEAL}; do sleep 1; done
"""
_ADD_HOOK = f"rm {_DROP_IN}; nodepw-agent install"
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


@pytest.fixture
def machine(tmp_path, namespace, request):
    """Provisioned by Ignition from `render` with a bundle's address, and nothing else."""
    machine = Machine(tmp_path, namespace, **getattr(request, "param", {}))
    with ignition.serving(bundle().parent) as url:
        address = ("--bundle", bundle(), "--bundle-url", f"{url}/{bundle().name}")
        (tmp_path / "config.ign").write_text(run("render", "ignition", *address).stdout)
        done = ignition.apply(tmp_path / "config.ign", machine.image)
    ignition.validate(tmp_path / "config.ign")
    assert done.returncode == 0, done.stdout
    assert not list(machine.image.path("/usr").glob("**/bin/python*"))
    assert not machine.image.path("/etc/rancher/nodepw-agent").exists()
    machine.pack()
    return machine


def laid_over(directory, files):
    layer = Node(directory)
    layer.remove("/proc", "/sys")
    for path, content in files.items():
        layer.write(path, content, 0o644)
    return layer.root


def test_uefi_alone_keeps_a_diskless_nodes_password_and_name(machine, tmp_path):
    variables = blank_variables(tmp_path / "variables")
    issued = laid_over(tmp_path / "first", {"/certificate": kubelet_certificate("node-1").pem})
    joined = machine.boot(variables=variables, extra=issued, script=_GET_CERTIFICATE)

    # Without the hook's own second try, only the early-boot unit can have hidden the variable.
    mode = f"[Service]\nExecStartPre=/bin/stat -c 'mode before the hook: %%a' {VARIABLE}\n"
    files = {_DROP_IN.replace("90-nodepw-agent", "10-mode"): mode, "/etc/hostname": "node-1.lan\n"}
    drifted = laid_over(tmp_path / "second", files)
    assert machine.boot(variables=variables, extra=drifted, script=_IS_HIDDEN) == joined
    assert "mode before the hook: 600" in machine.said

    copy = shutil.copy(variables, tmp_path / "copy")
    script = f"grep -a -c $(cat /etc/rancher/node/password) {VARIABLE}\n{_WRITE_FROM_SANDBOX}"
    clone = machine.boot(variables=copy, uuid=MACHINE_B, script=script)
    assert clone.outcome == "joined" and clone.password != joined.password


@pytest.mark.parametrize("firmware", ["uefi", "tpm"])
def test_a_diskless_node_that_joined_before_the_hook_came(machine, tmp_path, firmware):
    unhooked = laid_over(tmp_path / "first", {_DROP_IN: ""})
    with Swtpm() as tpm:
        devices = {"tpm": tpm} if firmware == "tpm" else {}
        devices = devices or {"variables": blank_variables(tmp_path / "variables")}
        joined = machine.boot(**devices, extra=unhooked, script=_ADD_HOOK)
        assert "until its boot supplies the hook" in machine.said
        assert machine.boot(**devices) == joined and joined.outcome == "joined"


@pytest.mark.parametrize("machine", [{"unpacked": False}], indirect=True, ids=["bundle as fetched"])
def test_a_tpm_keeps_a_new_diskless_nodes_password(machine):
    with Swtpm() as tpm:
        joined = machine.boot(tpm=tpm)
        assert machine.boot(tpm=tpm) == joined and joined.outcome == "joined"
        tpm.restart()
        held = tpm.tool("tpm2_nvread", "-C", "0x18e7077", "0x18e7077", errors="replace")
    assert joined.password in held


def test_with_bios_and_no_tpm_the_first_start_says_that_nothing_lasts(machine):
    assert machine.boot(script="journalctl -b -u rke2-agent").outcome == "joined"
    assert "no TPM or UEFI" in machine.said and "autoRepair" in machine.said
