"""Hosts where a drop-in would not run, would not last, or is from an earlier release."""

import time

import pytest

from tests.support.node import EFI_DIRECTORY, PASSWORD, PROGRAM, VARIABLE
from tests.support.parts import sh

UNITS = "/etc/systemd/system"
DROP_IN = "rke2-agent.service.d/90-nodepw-agent.conf"
OPENRC_SCRIPT = "/etc/init.d/k3s-agent"
DOCKER = "/usr/bin/docker run --rm --hostname inner-1 {} rancher/k3s:v1.33.1-k3s1 agent"
# Each host's files, what the warning calls it, and what its fix must name.
HOSTS = {
    "openrc": (
        {
            "/run/openrc/softlevel": "default",
            OPENRC_SCRIPT: '#!/sbin/openrc-run\ncommand=/usr/bin/k3s\ncommand_args="agent"\n',
        },
        "OpenRC",
        "start_pre()",
    ),
    "runit": (
        {"/run/runit/stopit": "", "/etc/sv/k3s-agent/run": "#!/bin/sh\nexec k3s agent\n"},
        "runit",
        "/etc/sv/k3s-agent/run",
    ),
    "rootless": (
        {
            "/home/ada/.config/systemd/user/k3s-rootless.service": (
                "[Service]\nExecStart=/usr/local/bin/k3s server --rootless\n"
            )
        },
        "rootless K3s",
        "/home/ada/.rancher/k3s/agent/etc/rancher/node",
    ),
    "docker": (
        {f"{UNITS}/k3s-agent.service": f"[Service]\nExecStart={DOCKER.format('')}\n"},
        "docker container",
        "-v /etc/rancher/node:/etc/rancher/node",
    ),
    "podman": (
        {f"{UNITS}/k3s.service": "[Service]\nExecStart=/usr/bin/podman run rancher/k3s server\n"},
        "podman container",
        "podman cp",
    ),
    "nixos": (
        {"/etc/NIXOS": "", f"{UNITS}/k3s.service": "[Service]\nExecStart=/nix/store/y/k3s agent\n"},
        "NixOS",
        "systemd.services.k3s.serviceConfig.ExecStartPre",
    ),
}


def make(node, host):
    for path, text in HOSTS[host][0].items():
        node.write(path, text)
    program = f'#!/bin/sh\nexec {PROGRAM} "$@" --root {node.root}\n'
    node.write("/usr/local/bin/nodepw-agent", program, 0o755)
    node.write(PASSWORD, "joined")


@pytest.mark.parametrize("host", HOSTS)
def test_nothing_is_called_hooked_where_nothing_runs_the_hook(node, host):
    make(node, host)
    installed, status = node.run("install"), node.status()
    assert (installed.status, status.status) == (1, 1)
    assert "Hooked" not in installed.stdout and "rke2" not in installed.stdout + installed.stderr
    assert not [path for path in node.disk() if path.endswith("nodepw-agent.conf")]
    assert (status.json["installed"], status.json["distro"]) == (False, "k3s")
    finding, (_, name, way) = status.finding("cannot-hook"), HOSTS[host]
    assert name in finding["message"] and way in finding["fix"]


def test_the_advised_line_restores_the_password_and_counts_as_the_hook(node):
    make(node, "openrc")
    node.run("install")
    line = node.status().finding("cannot-hook")["fix"].rpartition(": ")[2]
    node.write(OPENRC_SCRIPT, f"{node.read(OPENRC_SCRIPT)}\nstart_pre() {{\n{line}\n}}\n")
    status = node.status()
    assert (status.status, status.json["installed"]) == (0, True)

    node.remove(PASSWORD)
    sh("sh", "-c", f"{node.root}{line}")
    assert node.password == "joined"


def test_with_the_advised_volume_a_container_is_hooked_under_its_own_name(node):
    make(node, "docker")
    fix = node.status().finding("cannot-hook")["fix"]
    node.unit("k3s-agent", DOCKER.format(fix.partition("volume: ")[2].splitlines()[0]))
    node.follow(fix)
    status = node.status()
    assert (status.status, status.json["installed"]) == (0, True)
    assert status.json["node_name"] == "inner-1"


INSTALLER = """#!/sbin/openrc-run
command="/usr/local/bin/k3s"
command_args="agent \\
\t'--node-name' \\
\t'W7' \\
    >>/var/log/k3s-agent.log 2>&1"
"""
PACKAGE = '#!/sbin/openrc-run\ncommand=/usr/bin/k3s\ncommand_args="${K3S_EXEC} ${K3S_OPTS}"\n'
RUN = "/etc/sv/k3s-agent/run"
NAMED_CONTAINER = f"[Service]\nExecStart={DOCKER.format('-e K3S_NODE_NAME=w7')}"
COMPOSE = "[Service]\nWorkingDirectory=/srv\nExecStart=/usr/bin/docker compose --env-file a up\n"


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({OPENRC_SCRIPT: INSTALLER}, "w7"),
        (
            {
                OPENRC_SCRIPT: PACKAGE,
                "/etc/conf.d/k3s-agent": 'K3S_OPTS="--node-name=w7"\nK3S_EXEC=agent',
            },
            "w7",
        ),
        (
            {
                OPENRC_SCRIPT: HOSTS["openrc"][0][OPENRC_SCRIPT],
                "/etc/rancher/k3s/k3s-agent.env": "K3S_NODE_NAME='w7'",
            },
            "w7",
        ),
        ({RUN: 'N=w7\n# --node-name old\nexec k3s agent --node-name "$N" # --node-name x'}, "w7"),
        ({RUN: "exec k3s agent --node-name $(hostname -s)"}, None),
        ({RUN: "exec k3s agent --node-label a=b"}, "node-1"),
        (
            {f"{UNITS}/k3s.service": NAMED_CONTAINER},
            "w7",
        ),
        (
            {
                f"{UNITS}/k3s.service": COMPOSE,
                "/srv/compose.yaml": 'services:\n  a:\n    command: ["agent", "--node-name", "w7"]',
            },
            "w7",
        ),
    ],
)
def test_a_name_is_found_in_any_kind_of_script_or_said_to_be_unknown(node, files, name):
    for path, text in files.items():
        node.write(path, text)
    status = node.status()
    assert "cannot-hook" in status.codes
    assert (status.json["node_name"] or None, "agent-config" in status.codes) == (name, not name)


def test_the_engines_own_config_flag_is_not_the_agents(node):
    node.unit("k3s-agent", DOCKER.format("").replace("docker run", "docker --config /login run"))
    node.write("/etc/rancher/k3s/config.yaml", "node-name: w7")
    assert node.status().json["node_name"] == "w7"


def test_an_image_with_no_agent_yet_takes_the_hook(node):
    assert "Hooked" in node.ok("install").stdout
    assert "the agent's unit is not here yet" in node.run("status").stdout


@pytest.mark.parametrize("is_member", [True, False])
def test_an_etcd_member_must_be_removed_before_a_reimage(node, is_member):
    node.path(EFI_DIRECTORY).mkdir(parents=True)
    node.unit("k3s", "/usr/local/bin/k3s server --server https://first:6443")
    node.write(PASSWORD, "joined")
    node.write(f"/var/lib/rancher/k3s/server/db/{'etcd/name' if is_member else 'state.db'}", "x")
    node.ok("install", "--keep-in-firmware")
    said = node.ok("status").stdout
    assert "re-image: yes" in said
    assert ("if its etcd member is removed first" in said) is is_member


@pytest.mark.parametrize(
    ("in_ram", "marks", "survives", "advice"),
    [
        (["/etc"], ["/etc/.ignition-result.json"], False, "OS image"),
        (["/etc"], ["/etc/.ignition-result.json", "/run/ostree-booted"], False, "OS image"),
        (["/etc"], ["/var/lib/cloud/data/result.json"], False, "render boothook"),
        (["/etc", "/var"], ["/var/lib/cloud/data/result.json"], True, None),
        (["/etc"], ["/etc/.ignition-result.json", "/run/ostree-live"], True, None),
    ],
    ids=["ignition", "ostree", "cloud-init", "cloud-init-in-ram", "live"],
)
def test_a_provisioners_mark_counts_only_if_it_runs_again(
    node, namespace, in_ram, marks, survives, advice
):
    for place in in_ram:
        namespace.tmpfs(node.path(place))
    namespace.adopt(node).write(PASSWORD, "joined")
    node.write("/proc/stat", f"btime {int(time.time()) - 60}")
    node.configure(stores=[{"path": "/state"}])
    node.ok("install")
    for mark in marks:
        node.write(mark, "")
    status = node.status()
    assert status.json["survives"]["reboot"] is survives
    assert ("wiring-not-durable" in status.codes) is not survives
    if advice:
        assert advice in status.finding("wiring-not-durable")["fix"]
        assert "render ignition" not in status.stdout


@pytest.mark.parametrize("agent_in", ["/usr/lib", "/usr/local/lib"])
def test_under_ostree_a_drop_in_below_usr_local_comes_too_late(joined, agent_in):
    joined.write("/run/ostree-booted", "")
    joined.path("/var/usrlocal").mkdir()
    joined.path("/usr").mkdir()
    joined.path("/usr/local").symlink_to("../var/usrlocal")
    joined.write(f"{agent_in}/systemd/system/rke2-agent.service", "[Service]\nExecStart=rke2 agent")
    joined.ok("install")
    joined.write(f"/usr/local/lib/systemd/system/{DROP_IN}", joined.read(f"{UNITS}/{DROP_IN}"))
    joined.remove(f"{UNITS}/{DROP_IN}")
    if agent_in == "/usr/lib":
        joined.follow(joined.status().finding("wiring-not-durable")["fix"])
    status = joined.status()
    assert status.status == 0 and "wiring-not-durable" not in status.codes


def test_a_hook_that_only_an_extension_supplies_is_limited_until_install(joined):
    joined.ok("install")
    joined.write(f"/usr/lib/systemd/system/{DROP_IN}", joined.read(f"{UNITS}/{DROP_IN}"))
    joined.remove(UNITS)
    assert "hook-limited" not in joined.status().codes
    joined.write("/usr/lib/extension-release.d/extension-release.nodepw-agent", "ID=_any")
    joined.follow(joined.status().finding("hook-limited")["fix"])
    assert "hook-limited" not in joined.status().codes


@pytest.mark.parametrize(
    ("old", "new", "severity"),
    [
        ("# Keeps", "# Another comment", None),
        ("timeout -k 5 300", "timeout 300", "info"),
        ("nodepw-agent.d/%N/node.env", "nodepw-agent/node.env", "warning"),
    ],
)
def test_a_drop_in_that_differs_is_outdated_and_a_warning_where_it_costs_the_name(
    joined, old, new, severity
):
    joined.unit("rke2-agent", "/usr/local/bin/rke2 agent")
    joined.ok("install")
    joined.has_joined_as("node-1")
    path = f"{UNITS}/{DROP_IN}"
    assert old in joined.read(path)
    joined.write(path, joined.read(path).replace(old, new))
    status = joined.status()
    assert ("hook-outdated" in status.codes) == bool(severity)
    assert status.status == (severity == "warning")
    joined.set_hostname("node-1.lan")
    assert joined.status().json["node_name"] == ("node-1.lan" if status.status else "node-1")
    if severity:
        assert status.finding("hook-outdated")["severity"] == severity
        joined.follow(status.finding("hook-outdated")["fix"].splitlines()[0])
        assert "hook-outdated" not in joined.status().codes


@pytest.mark.parametrize("then", ["install", "uninstall"])
def test_an_outdated_firmware_unit_is_renewed(joined, then):
    joined.path(EFI_DIRECTORY).mkdir(parents=True)
    joined.ok("install", "--keep-in-firmware")
    assert joined.path(VARIABLE).exists()
    unit = f"{UNITS}/nodepw-agent-firmware.service"
    present = joined.read(unit)
    joined.write(unit, "[Service]\nExecStart=-systemd-tmpfiles --create -\n")
    assert "firmware.service differs" in joined.status().finding("hook-outdated")["message"]
    joined.ok(then)
    assert joined.read(unit) == present


def test_the_journal_labels_each_of_our_services_as_ours(joined):
    joined.ok("install", "--report")
    services = joined.path("/etc/systemd/system").glob("nodepw-agent-*.service")
    labelled = ["\nSyslogIdentifier=nodepw-agent\n" in each.read_text() for each in services]
    assert labelled == [True] * 3
