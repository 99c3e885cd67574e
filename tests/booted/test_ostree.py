"""The output of `render ignition`, on UEFI, under ostree and enforcing SELinux, with no Python."""

import pytest

from tests.support import ignition
from tests.support.dist import bundle
from tests.support.guest import enable
from tests.support.node import PASSWORD, STORES, VARIABLE, run
from tests.support.ostree import AGENT_UNIT, HOST, OstreeMachine
from tests.support.supervisor import Supervisor

pytestmark = pytest.mark.slow

FIRMWARE_UNIT = "nodepw-agent-firmware.service"
DROP_INS = "rke2-agent.service.d"
IN_VAR = "/usr/local/lib/systemd/system"
YES = {"reboot": True, "reimage": True}
# As the kernel shows the variable at each boot.
EXPOSE = f"chattr -i {VARIABLE}; chmod 644 {VARIABLE}; chattr +i {VARIABLE}"
AS_A_USER = "setpriv --reuid=65534 --regid=65534 --clear-groups"


@pytest.fixture
def server(tmp_path):
    with Supervisor(tmp_path, certified_for=HOST).serving() as started:
        yield started


@pytest.fixture
def provision(tmp_path, server):
    """Gives a machine its cluster, and returns the Ignition config for its first boot."""
    with ignition.serving(bundle().parent) as url:

        def provisioned(machine, *options):
            assert not list(machine.image.root.glob("usr/**/bin/python*"))
            port = int(url.rpartition(":")[2])
            machine.ports = [server.port, port]
            settings = f"RKE2_URL=https://{HOST}:{server.port}\nRKE2_TOKEN={server.token}\n"
            machine.image.write("/etc/default/rke2-agent", settings)
            source = ["--bundle", bundle(), "--bundle-url", f"http://{HOST}:{port}/{bundle().name}"]
            config = tmp_path / "config.ign"
            config.write_text(run("render", "ignition", *source, *options).stdout)
            return config

        yield provisioned


def status(shell):
    return shell.run("nodepw-agent status --json")


def lost_hook(shell):
    """Why `status` says that the node would not survive a reboot."""
    said = status(shell)
    assert (said.status, said.json["survives"]["reboot"]) == (1, False)
    finding = said.finding("wiring-not-durable")
    assert "in the OS image" in finding["fix"] and "render" not in said.stdout
    return finding["message"]


def hook_said(shell):
    return shell.ok("journalctl -b -u rke2-agent -o cat | cat")


def test_a_node_keeps_its_identity_through_an_upgrade_and_a_rollback(tmp_path, server, provision):
    machine = OstreeMachine(tmp_path)
    config = provision(machine, "--keep-in-firmware")
    machine.commit("old")
    machine.image.remove("/usr/bin/chattr")
    machine.commit("without-chattr")
    machine.make_disk("old")

    with machine.running(ignition=config) as shell:
        assert shell.ok("getenforce") == "Enforcing"
        # A deployment with the /etc of this moment: it has the hook, and no password.
        shell.ok("systemctl enable rke2-agent; ostree admin deploy old")
        shell.ok("ostree admin pin 0; systemctl start rke2-agent")
        (joined,) = shell.tries()
        assert server.secrets == {"node-1": joined.password}
        # It ends once the stores know that the node has joined, and so hold its name.
        shell.ok("while systemctl is-active -q nodepw-agent-heal@rke2-agent; do sleep 1; done")
        shell.ok("ostree admin deploy --stage without-chattr")
        said = status(shell)
        assert (said.status, said.codes, said.json["survives"]) == (0, [], YES)

    with machine.running(hostname="node-1.lan") as shell:
        assert shell.ok("cat /usr/lib/version") == "without-chattr"
        assert shell.tries() == [joined]
        failure = status(shell).finding("firmware-readable")
        assert f"{FIRMWARE_UNIT} failed" in failure["message"]
        assert failure["fix"].startswith("Install chattr")
        shell.ok(
            "install $(ls /ostree/deploy/*/deploy/*/usr/bin/chattr | head -n 1) /usr/local/bin"
        )
        shell.ok("\n".join(line.rpartition(": ")[2] for line in failure["fix"].splitlines()))

        shell.ok(f"echo overwritten >{PASSWORD}; systemctl restart rke2-agent")
        tries = shell.tries()
        assert (tries[1], tries[-1]) == (("refused", "node-1", "overwritten"), joined)
        said = status(shell)
        assert (said.status, said.codes, said.json["survives"]) == (0, ["name-held"], YES)

    with machine.running(entry=1) as shell:
        assert shell.ok("cat /usr/lib/version") == "old"
        assert shell.tries() == [joined]
        assert "Restored" in hook_said(shell)
        shown = shell.ok(f"systemctl show -p ConditionResult,Result {FIRMWARE_UNIT}")
        assert set(shown.split()) == {"ConditionResult=yes", "Result=success"}

        # With nothing left but the variable, as after a re-image.
        shell.ok(f"rm -r /etc/rancher/node {' '.join(STORES)}; systemctl restart rke2-agent")
        assert shell.tries() == [joined, joined]

        # With the hook gone, only the unit that stays behind can hide the variable.
        shell.ok(f"nodepw-agent uninstall; {EXPOSE}; {AS_A_USER} test -r {VARIABLE}")
        shell.ok(f"systemctl restart {FIRMWARE_UNIT}")
        assert "Permission denied" in shell.run(f"{AS_A_USER} cat {VARIABLE}").stderr
    assert server.secrets == {"node-1": joined.password}


def test_with_a_transient_etc_the_hook_belongs_in_the_image(tmp_path, server, provision):
    machine = OstreeMachine(tmp_path, transient_etc=True)
    config = provision(machine)
    enable(machine.image, AGENT_UNIT)
    machine.commit("plain")
    machine.image.write("/usr/bin/nodepw-agent", bundle().read_bytes(), 0o755)
    machine.image.ok("install")
    machine.commit("hooked")
    machine.make_disk("plain")

    with machine.running(ignition=config) as shell:
        (joined,) = shell.tries()
        assert "is gone after a reboot" in lost_hook(shell)
        # The one unit directory that lasts and can be written.
        shell.ok(f"mkdir -p {IN_VAR}; mv /etc/systemd/system/{DROP_INS} {IN_VAR}")
        assert "is in /var" in lost_hook(shell)

    with machine.running() as shell:
        assert shell.tries()[0].outcome == "refused"
        shell.ok(f"systemctl stop rke2-agent; rm -r {IN_VAR}/{DROP_INS}")
        shell.ok("ostree admin deploy --stage hooked")

    with machine.running() as shell:
        assert shell.tries() == [joined]
        # An upgrade that waits for the next boot shares the image's files with this one.
        shell.ok("ostree admin deploy --stage hooked")
        said = status(shell)
        assert (said.status, said.json["survives"]["reboot"]) == (0, True)
    assert server.secrets == {"node-1": joined.password}
