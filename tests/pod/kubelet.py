"""A cluster with one real node: kubelet, containerd and runc in a QEMU guest that has no Python.

The API server, the scheduler and the DaemonSet controller run outside. The RKE2 agent and the
supervisor are the usual stand-ins, and the supervisor keeps its hashes in the API server's Secrets.
"""

import json
import shutil
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nodepw_agent import __version__
from tests.pod.artifacts import import_images
from tests.support.dist import put_unpacked
from tests.support.guest import enable
from tests.support.kubernetes import running_kubernetes
from tests.support.namespace import mount_namespace
from tests.support.node import AGENT_CONFIG, MACHINE_A, Node
from tests.support.parts import background, free_port, need_programs, part, sh, wait_until
from tests.support.qemu import KERNEL_OPTIONS, QEMU, Machine
from tests.support.supervisor import Supervisor
from tests.support.tpm import Swtpm

NODE = "node-1"
IMAGE = f"localhost/nodepw-agent:{__version__}"  # It sleeps, so it serves as the sandbox too.
OUTSIDE = "10.0.2.100"  # Leads to the two servers of the test, and to nothing else.
API = f"https://{OUTSIDE}:6443"
KUBELET_PEM = "/var/lib/kubelet/pki/kubelet-client-current.pem"
PATIENCE = 400  # The guest is emulated, and the machine may be busy.

_NETWORK_MODULES = ("failover", "net_failover", "virtio_net")
_UNITS = {
    "network.service": """\
[Unit]
Before=network-online.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -ec 'for each in /modules/*; do insmod $$each; done; \\
    ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up; ip route add default via 10.0.2.2'
""",
    "containerd.service": """\
[Service]
Type=notify
TimeoutStartSec=0
ExecStart=/usr/bin/containerd --log-level warn
Delegate=yes
KillMode=process
""",
    # As on OKD, the name comes from a variable, and an empty one means the host name.
    # As with RKE2, it does not start while the agent is refused.
    "kubelet.service": """\
[Unit]
After=network.service containerd.service rke2-agent.service
[Service]
TimeoutStartSec=0
ExecStart=/usr/bin/kubelet --config=/etc/kubelet.yaml --kubeconfig=/var/lib/kubelet/kubeconfig \\
    --housekeeping-interval=1h --hostname-override=${KUBELET_NODE_NAME}
""",
    "shell.socket": "[Socket]\nListenStream=0.0.0.0:22\nAccept=yes\n",
}
_SHELL = "[Service]\nExecStart=-/bin/sh\nStandardInput=socket\nStandardError=socket\n"
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "enableServer": False,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "15m",
    "registerWithTaints": [{"key": "CriticalAddonsOnly", "value": "true", "effect": "NoExecute"}],
}


class Fleet:
    def __init__(self, kubernetes, supervisor, guest, console):
        self.kubernetes, self.supervisor = kubernetes, supervisor
        self._guest, self._console, self._power = guest, console, ExitStack()

    def boot_new_machine(self, uuid):
        """From the image, with a new TPM and a new disk. Returns at the agent's first try."""
        self.power_off()
        self._shell_port, tries = free_port(), len(self.supervisor.probes)
        tpm = self._power.enter_context(Swtpm())
        tpm.start_for_qemu()
        argv = self._guest.command(self.kubernetes, self.supervisor, self._shell_port, uuid)
        argv += ["-chardev", f"socket,id=c,path={tpm.socket}", "-tpmdev", "emulator,id=t,chardev=c"]
        argv += ["-device", "tpm-tis,tpmdev=t"]
        with open(self._console, "a") as errors:
            self._qemu = self._power.enter_context(background(*argv, stderr=errors))
        self.wait(lambda: len(self.supervisor.probes) > tries)

    def power_off(self):
        self._power.close()

    def on_node(self, script):
        """Run a shell script that must succeed, as root in the guest."""
        with socket.create_connection(("127.0.0.1", self._shell_port), PATIENCE) as shell:
            shell.sendall(f'(set -eu\n{script}\n) </dev/null; echo "=$?"; exit\n'.encode())
            said, _, status = shell.makefile(errors="replace").read().rpartition("=")
        assert status == "0\n", f"{script}\n{said}"
        return said.strip()

    def kubectl(self, *arguments):
        return sh("kubectl", "-n", "kube-system", *arguments, env=self.kubernetes.environment())

    def get(self, path):
        return self.kubernetes.call("GET", path)

    def wait(self, condition):
        """Slower than `wait_until`, to leave the processor to the guest."""

        def look():
            assert self._qemu.poll() is None, "QEMU has ended"
            return condition() or time.sleep(0.5)

        try:
            return wait_until(look, PATIENCE)
        except AssertionError as failure:
            pods = self.kubectl("describe", "pods")
            logs = self._console.read_text(errors="replace")
            with suppress(OSError, AssertionError):
                logs += self.on_node("journalctl -n 100; tail /var/log/pods/*/*/*.log || true")
            raise AssertionError(f"{failure}\n{pods}\n{logs}") from None


class _Guest(Machine):
    def prepare(self, kubernetes, supervisor, images):
        image, var = self.image, Node(self._top / "disk")
        programs = {"containerd/usr/bin": ("containerd", "containerd-shim-runc-v2")}
        programs |= {"runc/usr/sbin": ("runc",), "kubelet/bin": ("kubelet",)}
        for directory, names in programs.items():
            for name in names:
                shutil.copy(part(directory) / name, image.path("/usr/bin"))
        for number, name in enumerate(_NETWORK_MODULES):
            (module,) = part("kernel").glob(f"lib/modules/*/kernel/**/{name}.ko")
            image.write(f"/modules/{number}.ko", module.read_bytes())
        for name, text in _UNITS.items():
            image.write(f"/etc/systemd/system/{name}", text, 0o644)
            enable(image, f"/etc/systemd/system/{name}")
        image.write("/etc/systemd/system/shell@.service", _SHELL, 0o644)
        image.write("/etc/fstab", "/dev/vdb /var ext4 defaults,x-systemd.device-timeout=0 0 0\n")
        image.write("/etc/hosts", "127.0.0.1 localhost\n", 0o644)
        image.write("/etc/resolv.conf", "", 0o644)
        image.write("/etc/kubelet.yaml", json.dumps(_KUBELET))
        image.write(
            "/etc/containerd/config.toml",
            f'version = 2\nplugins."io.containerd.grpc.v1.cri".sandbox_image = "{IMAGE}"\n',
        )
        network = {"cniVersion": "0.3.1", "name": "none", "plugins": [{"type": "loopback"}]}
        image.write("/etc/cni/net.d/none.conflist", json.dumps(network))

        server = f"https://{OUTSIDE}:9345"
        image.write(AGENT_CONFIG, f"server: {server}\ntoken: {supervisor.token}\n")
        settings = f"RKE2_URL={server}\nRKE2_TOKEN={supervisor.token}\nAGENT_LOG=/run/agent.log\n"
        image.write("/etc/default/rke2-agent", settings)

        identity = kubernetes.node_identity(NODE)
        kubeconfig = Path(kubernetes.kubeconfig_for(identity, API)).read_text()
        var.write("/var/lib/kubelet/kubeconfig", kubeconfig)
        var.write(KUBELET_PEM, identity.pem + identity.key_pem)
        var.write("/var/lib/rancher/rke2/agent/kubelet.kubeconfig", kubeconfig)
        var.write("/var/lib/rancher/rke2/agent/client-kubelet.crt", identity.pem)
        var.write("/var/lib/rancher/rke2/agent/client-kubelet.key", identity.key_pem)
        var.write("/var/lib/api-ca.crt", kubernetes.certificate.read_bytes())
        # Out here, because an emulated processor would need minutes for these.
        put_unpacked(var.path("/var/lib"))
        import_images(var.path("/var/lib/containerd"), *images)
        sh("mke2fs", "-q", "-t", "ext4", "-d", var.path("/var"), self._top / "var.ext4", "2G")
        self.pack()
        self._make_initrd(None, None)

    def command(self, kubernetes, supervisor, shell_port, uuid):
        forwards = ",".join(
            f"guestfwd=tcp:{OUTSIDE}:{port}-cmd:socat - TCP:127.0.0.1:{real}"
            for port, real in ((6443, kubernetes.port), (9345, supervisor.port))
        )
        network = f"restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{shell_port}-:22,{forwards}"
        return [
            *(*QEMU, "-m", "1536", "-uuid", uuid, "-display", "none", "-no-reboot"),
            *("-serial", f"file:{self._top}/console"),
            *("-kernel", next(part("kernel").glob("boot/vmlinuz-*"))),
            *("-initrd", self._top / "initrd"),
            *("-append", KERNEL_OPTIONS),
            *("-drive", f"file={self._top}/root.sq,format=raw,if=virtio,readonly=on"),
            *("-drive", f"file={self._top}/var.ext4,format=raw,if=virtio,cache=unsafe,snapshot=on"),
            *("-nic", f"user,model=virtio-net-pci,{network}"),
        ]


def _as_admin(kubernetes, program, *options):
    admin = ("--kubeconfig", kubernetes.kubeconfig(), "--secure-port=0", "--leader-elect=false")
    return background(kubernetes.programs / program, *admin, *options)


def node_controller(kubernetes):
    """Marks silent Nodes as down. Only while it is needed: a busy guest would seem silent too."""
    options = ("--controllers=nodelifecycle", "--node-monitor-grace-period=15s")
    return _as_admin(kubernetes, "kube-controller-manager", *options)


@contextmanager
def running_control_plane(directory):
    directory.mkdir()
    controllers = "--controllers=daemonset,serviceaccount,garbagecollector,root-ca-cert-publisher"
    with (
        running_kubernetes(directory, names=[OUTSIDE]) as kubernetes,
        _as_admin(
            kubernetes,
            "kube-controller-manager",
            controllers,
            "--root-ca-file",
            kubernetes.certificate,
        ),
        _as_admin(kubernetes, "kube-scheduler"),
    ):
        yield kubernetes


@contextmanager
def running_fleet(top, images):
    """Yields once the node's agent has joined, with no hook, and its kubelet has registered.

    `images` are archives to import.
    """
    need_programs("socat", "mke2fs")
    with ExitStack() as stack:
        kubernetes = stack.enter_context(running_control_plane(top / "cluster"))
        supervisor = stack.enter_context(Supervisor(top).keeping_secrets_in(kubernetes).serving())
        supervisor.nodes.add(NODE)

        with mount_namespace() as namespace:
            guest = _Guest(top, namespace, unpacked=False)
            guest.prepare(kubernetes, supervisor, images)
        fleet = Fleet(kubernetes, supervisor, guest, top / "console")
        stack.callback(fleet.power_off)
        fleet.boot_new_machine(MACHINE_A)
        fleet.wait(lambda: kubernetes.request("GET", f"/api/v1/nodes/{NODE}").ok)
        yield fleet
