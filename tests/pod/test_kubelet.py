"""The life of the chart on a real kubelet. Each test goes on from the one before."""

import json
import time

import pytest

from nodepw_agent.cluster.hashes import make_hash, parse_hash
from nodepw_agent.server.report_format import report_on
from tests.pod import guide
from tests.pod.artifacts import another_bundle, chart_file, helm, with_bundle
from tests.pod.kubelet import API, KUBELET_PEM, NODE, OUTSIDE, node_controller, running_fleet
from tests.pod.repair_pod import repair_pod
from tests.support.dist import image_archive
from tests.support.kubernetes import NODES, SECRETS
from tests.support.node import MACHINE_B, PASSWORD, RECORDS, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fleet")]

# /usr/local and /opt are in RAM on this guest, and /var is on a disk.
PROGRAM = "/var/lib/rancher/nodepw-agent-bin/nodepw-agent"
STARTS = "systemctl show -p InvocationID rke2-agent kubelet"
CONFIGURATION = "grep -r ^ /etc/rancher/nodepw-agent"
IN_TPM = "tpm2_getcap --tcti device:/dev/tpmrm0 handles-nv-index"
PODS = "/api/v1/namespaces/kube-system/pods"
DAEMONSET = "/apis/apps/v1/namespaces/kube-system/daemonsets/nodepw-agent"
REPAIR = "/apis/apps/v1/namespaces/kube-system/deployments/nodepw-agent-repair"
LEASE = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{NODE}"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, image):
    top = tmp_path_factory.mktemp("fleet")
    upgrade = with_bundle(image_archive(), another_bundle(image.bundle), "next", top / "next.tar")
    with running_fleet(top, [image_archive(), upgrade]) as running:
        yield running


def release(fleet, command, *arguments):
    options = ("--namespace", "kube-system")
    return helm(command, "nodepw-agent", *arguments, *options, env=fleet.kubernetes.environment())


def roll_out(fleet, command, *settings):
    """Returns the status of the new pod's init container, once that has ended."""
    old = {pod["metadata"]["uid"] for pod in fleet.get(PODS)["items"]}
    release(fleet, command, chart_file(".tgz"), *(f"--set={each}" for each in settings))

    def ended():
        for pod in fleet.get(PODS)["items"]:
            for status in pod["status"].get("initContainerStatuses", []):
                end = status["state"].get("terminated") or status["lastState"].get("terminated")
                if end and pod["metadata"]["uid"] not in old:
                    return end
        return None

    return fleet.wait(ended)


def roll_out_well(fleet, command, *settings):
    end = roll_out(fleet, command, *settings)
    assert end["exitCode"] == 0, end


def conditions(fleet):
    return {
        each["type"]: each["status"]
        for each in fleet.get(f"{NODES}/{NODE}")["status"]["conditions"]
    }


def table_row(fleet, status):
    done = fleet.kubernetes.run("status", NODE, "--json")
    assert done.status == status, done
    (row,) = done.json["nodes"]
    return row


def test_helm_install_hooks_a_tainted_node_and_restarts_nothing(fleet):
    starts = fleet.on_node(STARTS)
    assert table_row(fleet, status=1)["reported"] is None
    roll_out_well(fleet, "install", "resources.limits.memory=256Mi", "keepInFirmware=true")
    fleet.wait(lambda: fleet.get(DAEMONSET)["status"]["numberReady"])
    assert fleet.on_node(STARTS) == starts
    assert PROGRAM in fleet.on_node("systemctl show -p ExecStartPre rke2-agent")
    assert fleet.on_node("systemctl is-active nodepw-agent-report.timer") == "active"
    fleet.on_node("systemctl stop nodepw-agent-report.timer")  # The tests choose when to report.

    # What is left of the pod is its sandbox and the idle container.
    left = "$(grep -ls 'pod[.]py' /proc/[0-9]*/cmdline | sed s/cmdline/status/)"
    rights = fleet.on_node(f"grep -h -e ^Uid -e ^CapEff {left}").split()
    assert rights == ["Uid:", *["60917"] * 4, "CapEff:", "0" * 16] * 2

    account = "--as=system:serviceaccount:kube-system:nodepw-agent"
    nobody = "--as=system:serviceaccount:kube-system:no-such-account"
    rules = [
        sorted(fleet.kubectl("auth", "can-i", "--list", each).split()) for each in (account, nobody)
    ]
    assert rules[0] == rules[1]


def test_the_report_says_that_a_reboot_loses_a_hook_in_ram(fleet):
    fleet.on_node("systemctl start nodepw-agent-report.service")
    row = table_row(fleet, status=1)
    assert (row["hooked"], row["accepted"], row["survives"]["reboot"]) == (True, True, False)
    assert conditions(fleet)["IdentityLostOnReboot"] == "True"
    fleet.on_node("cp -a /etc /var/etc; mount --bind /var/etc /etc")  # From here on, it lasts.


def test_a_wiped_password_returns(fleet):
    password = fleet.on_node(f"cat {PASSWORD}")
    fleet.on_node("rm -r /etc/rancher/node; timeout 600 systemctl restart rke2-agent")
    assert fleet.on_node("tail -n 2 /run/agent.log").split() == ["joined", NODE, password] * 2


def test_a_replaced_secret_is_reported_and_mended_from_the_node(fleet, tmp_path):
    fleet.kubernetes.call("DELETE", f"{SECRETS}/{NODE}.node-password.rke2")
    fleet.kubernetes.add_password(NODE, make_hash("another machine's"))
    fleet.on_node(f"{PROGRAM} report --check || true")
    assert table_row(fleet, status=1)["accepted"] is False
    assert "rejected" in fleet.kubernetes.run("status").stdout.lower()
    assert conditions(fleet)["NodePasswordRejected"] == "True"

    done = fleet.kubernetes.run("repair", NODE, "--from-node", "--yes", cwd=tmp_path)
    assert done.status == 0, done
    assert parse_hash(fleet.kubernetes.hash_of(NODE)).matches(fleet.on_node(f"cat {PASSWORD}"))
    fleet.wait(lambda: len(fleet.get(PODS)["items"]) == 1)

    fleet.on_node("systemctl start nodepw-agent-report.service")
    row = table_row(fleet, status=0)
    assert (row["accepted"], row["survives"]["reboot"]) == (True, True)
    assert conditions(fleet)["NodePasswordRejected"] == "False"
    assert fleet.kubernetes.run("status", "--require=reimage").status == 0


def test_a_node_cannot_report_for_another(fleet):
    fleet.kubernetes.add_node("node-2")
    patch = json.dumps({"status": {"conditions": [{"type": "Written", "status": "True"}]}})
    send = (
        f"curl -sS --cacert /var/lib/api-ca.crt --cert {KUBELET_PEM} -X PATCH -d '{patch}' "
        f"-H 'Content-Type: application/strategic-merge-patch+json' {API}{NODES}"
    )
    refusal = json.loads(fleet.on_node(f"{send}/node-2/status"))
    assert 'node "node-1" is not allowed to modify node "node-2"' in refusal["message"]
    fleet.on_node(f"{send}/{NODE}/status")
    assert conditions(fleet)["Written"] == "True"
    fleet.kubernetes.call("DELETE", f"{NODES}/node-2")


def test_a_bad_value_fails_the_pod_and_holds_the_roll_out(fleet):
    before = fleet.on_node(CONFIGURATION)
    end = roll_out(fleet, "upgrade", "config.nmae=always")
    assert end["message"] == guide.sample("logs -l")
    fleet.wait(lambda: fleet.get(DAEMONSET)["status"].get("numberUnavailable"))
    assert fleet.on_node(CONFIGURATION) == before


def test_an_upgrade_swaps_the_program_and_can_hook_the_kubelet(fleet):
    starts = fleet.on_node(STARTS)
    roll_out_well(fleet, "upgrade", "image.tag=next", "unit=kubelet.service")
    assert "WITH its own" in fleet.on_node(f"head -n 3 {PROGRAM}")
    assert fleet.on_node(STARTS) == starts


def test_auto_repairs_pod_runs_from_the_image_with_the_token_that_the_kubelet_gives_it(fleet):
    cluster = fleet.kubernetes
    values = "--set=autoRepair.enabled=true,autoRepair.downFor=2s"
    release(fleet, "upgrade", chart_file(".tgz"), "--reuse-values", values)
    # No node controller runs, which would take off the taint that a new Node has.
    fleet.kubectl("taint", "node", NODE, "node.kubernetes.io/not-ready-")
    cluster.add_node("down")
    cluster.add_password("down", make_hash("lost"))
    spec = fleet.get(REPAIR)["spec"]["template"]["spec"]
    # The guest has no pod network, and no route to a Service.
    address = {"KUBERNETES_SERVICE_HOST": OUTSIDE, "KUBERNETES_SERVICE_PORT": "6443"}
    spec["containers"][0]["env"] = [{"name": k, "value": v} for k, v in address.items()]
    pod = {"metadata": {"name": "repair"}, "spec": {**spec, "hostNetwork": True}}
    with cluster.created(PODS, pod):
        fleet.wait(lambda: not cluster.hash_of("down"))
    cluster.call("DELETE", f"{NODES}/down")
    assert cluster.hash_of(NODE)


def test_helm_uninstall_leaves_the_hook_and_the_kubelet_keeps_its_name(fleet):
    release(fleet, "uninstall")
    fleet.wait(lambda: not fleet.get(PODS)["items"])
    fleet.on_node(f"systemctl stop kubelet; echo {NODE}.example.com >/proc/sys/kernel/hostname")
    renewed = fleet.get(LEASE)["spec"]["renewTime"]
    fleet.on_node("systemctl start kubelet")
    fleet.wait(lambda: fleet.get(LEASE)["spec"]["renewTime"] != renewed)
    assert [node["metadata"]["name"] for node in fleet.get(NODES)["items"]] == [NODE]


def test_a_purged_node_has_nothing_of_ours_and_still_joins(fleet):
    password = fleet.on_node(f"cat {PASSWORD}")
    # `find` complains of the files that the kubelet deletes meanwhile.
    small_files = "find /etc /var/lib -size -64k -type f"
    copies = f"{small_files} -exec grep -l {password} {{}} + 2>/dev/null || true"
    assert sorted(fleet.on_node(copies).split()) == sorted([PASSWORD, *RECORDS])
    assert fleet.on_node(IN_TPM)
    roll_out_well(fleet, "install", "removeHook=true", "purge=true")
    assert "nodepw-agent" not in fleet.on_node("systemctl show -p ExecStartPre rke2-agent kubelet")
    assert (fleet.on_node(copies), fleet.on_node(IN_TPM)) == (PASSWORD, "")
    # The kubelet and containerd still have the pod and its image.
    pods = r"\( -name containerd -o -name kubelet -o -name log \) -prune"
    assert fleet.on_node(f"find /etc /var /usr/local /opt {pods} -o -iname '*nodepw*' -print") == ""
    assert report_on(fleet.get(f"{NODES}/{NODE}")) is None

    fleet.on_node(
        f"echo {NODE} >/proc/sys/kernel/hostname; timeout 600 systemctl restart rke2-agent"
    )
    assert fleet.supervisor.probes[-1] == (NODE, password, 200)


def test_without_the_hook_a_kubelet_whose_host_is_renamed_is_refused(fleet, tmp_path):
    fleet.on_node(f"echo {NODE}.example.com >/proc/sys/kernel/hostname")
    fleet.on_node("systemctl restart kubelet")
    log = fleet.on_node(
        'timeout 300 sh -c \'until journalctl -u kubelet | grep -m 1 "Unable to register node"; '
        "do sleep 3; done'"
    )
    assert f"{NODE}.example.com" in log
    assert run("doctor", "--json", "--root", tmp_path, "-", stdin=log).codes == ["name-mismatch"]
    assert [node["metadata"]["name"] for node in fleet.get(NODES)["items"]] == [NODE]


def test_a_new_machine_under_the_name_gets_in_with_nobodys_help(fleet):
    cluster, down_for = fleet.kubernetes, 10
    fleet.power_off()
    old_hash = cluster.hash_of(NODE)
    release(fleet, "upgrade", chart_file(".tgz"), "--set=installHook=false,autoRepair.enabled=true")
    with repair_pod(cluster, "kube-system", downFor=f"{down_for}s") as pod:
        fleet.boot_new_machine(MACHINE_B)
        name, password, answer = fleet.supervisor.probes[-1]
        assert (name, answer, cluster.hash_of(NODE)) == (NODE, 403, old_hash)
        with node_controller(cluster):
            fleet.wait(lambda: conditions(fleet)["Ready"] == "Unknown")
            seen_down = time.monotonic()
            fleet.wait(lambda: conditions(fleet)["Ready"] == "True")
            waited = time.monotonic() - seen_down
        assert down_for < waited < down_for + 60
        # An emulated kubelet may be slower than `down_for`. Its name is then lent, and put back.
        fleet.wait(lambda: len(pod.said("Deleted")) == 1 + len(pod.said("Put back")))
    assert fleet.get(f"{NODES}/{NODE}")["status"]["nodeInfo"]["systemUUID"] == MACHINE_B
    assert parse_hash(cluster.hash_of(NODE)).matches(password)


def test_a_node_that_was_only_cut_off_gets_its_secret_back(fleet):
    cluster, starts = fleet.kubernetes, fleet.on_node(STARTS)
    its_hash, tries = cluster.hash_of(NODE), len(fleet.supervisor.probes)
    with repair_pod(cluster, "kube-system", downFor="2s") as pod:
        fleet.on_node(f"ip route add blackhole {OUTSIDE}")
        with node_controller(cluster):
            fleet.wait(lambda: not cluster.hash_of(NODE))
        fleet.on_node(f"ip route del blackhole {OUTSIDE}")
        fleet.wait(lambda: pod.said("Put back"))
    assert cluster.hash_of(NODE) == its_hash
    # Its agent never asked, so no server has made this Secret.
    assert (fleet.on_node(STARTS), len(fleet.supervisor.probes)) == (starts, tries)
