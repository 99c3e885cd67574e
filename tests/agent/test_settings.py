import shlex

import pytest

from nodepw_agent.agent.settings import read_agent
from nodepw_agent.host.root import Root
from tests.support.node import AGENT_CONFIG, CERTIFICATE, ID, vectors
from tests.support.pki import kubelet_certificate

DIRECTORY = "/etc/rancher/rke2"
UNITS = "/etc/systemd/system"


def arrange(node, case):
    def placed(text):
        return text.replace("{root}", DIRECTORY)

    for name, text in case["files"].items():
        node.write(f"{DIRECTORY}/{name}", placed(text))
    for name, target in case.get("symlinks", {}).items():
        node.path(f"{DIRECTORY}/{name}").parent.mkdir(exist_ok=True)
        node.path(f"{DIRECTORY}/{name}").symlink_to(target)
    variables = (f"{name}={placed(value)}\n" for name, value in case.get("env", {}).items())
    node.write("/etc/default/rke2-agent", "".join(variables))
    node.unit("rke2-agent", placed(f"/usr/local/bin/rke2 agent {shlex.join(case.get('argv', []))}"))
    node.write(ID, "0a1b2c3d\n")


def name_with(node, text):
    node.write(AGENT_CONFIG, text)
    agent = read_agent(Root(str(node.root)), "rke2-agent.service")
    return agent.options.get("node-name") if agent.name_source != "unknown" else None


@pytest.mark.parametrize("case", vectors("agent-config"), ids=lambda case: case["name"])
def test_status_gives_the_agents_name(node, case):
    arrange(node, case)
    status = node.status()
    if "expect_error" in case:
        assert status.json["node_name"] is None and "agent-config" in status.codes
        return
    expected = case["expect"]
    suffix = "-0a1b2c3d" if expected["with-node-id"] else ""
    assert status.json["node_name"] == (expected["node-name"].lower() or "node-1") + suffix
    options = read_agent(Root(str(node.root)), "rke2-agent.service").options
    assert [options.get(key, "") for key in ("server", "token")] == [
        expected["server"],
        expected["token"],
    ]


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("0x1F", "31"),
        ("1_000", "1000"),
        ("0b11", "3"),
        ("0o17", "15"),
        ("-0", "0"),
        ("+12", "12"),
        ("18446744073709551615", "18446744073709551615"),
        ("18446744073709551616", "1.8446744073709552e+19"),
        ("100000.0", "100000"),
        ("1e6", "1e+06"),
        ("0.0001", "0.0001"),
        (".00001", "1e-05"),
        ("1e999", "1e999"),
        ("0e0", "0"),
        ("1e", "1e"),
        ("Y", "true"),
        ("yEs", "yEs"),
        (".inf", "+Inf"),
        ("!!str 010", "010"),
        ("|\n  block\n", "block"),
        ("[[a, 010]]", "[a 8]"),
        ("&x a\nother: *x", "a"),
        ("!!binary YQ==", None),
    ],
)
def test_values_are_read_as_the_agent_reads_them(node, typed, read):
    assert name_with(node, f"node-name: {typed}") == read


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("node-name: 0123", "as 83"),
        ("node-name: yes", "as true"),
        ("node_name: a", "ignores `node_name`"),
    ],
)
def test_a_value_that_the_agent_changes_or_ignores_is_a_finding(node, text, said):
    node.write(AGENT_CONFIG, f"token: t\n{text}")
    message = node.status().finding("agent-config")["message"]
    assert "config.yaml, line 2" in message and said in message


def test_drop_ins_in_any_case_dotfiles_and_symlinks_count(node):
    node.write(f"{AGENT_CONFIG}.d/.hidden.YML", "node-name: hidden")
    assert name_with(node, "node-name: main") == "hidden"
    node.write("/elsewhere", "node-name: linked")
    node.path(f"{AGENT_CONFIG}.d/z.yaml").symlink_to("/elsewhere")
    assert name_with(node, "node-name: main\n---\n[broken") == "linked"


def test_an_empty_name_in_the_configuration_masks_the_environment_and_our_hold(joined):
    joined.write("/etc/default/rke2-agent", "RKE2_NODE_NAME=env")
    joined.write(AGENT_CONFIG, "node-name:")
    joined.write(CERTIFICATE, kubelet_certificate("node-1").pem)
    joined.set_hostname("node-1.lan")
    result = joined.ensure()
    assert result.json["node_name"] == "node-1.lan"
    assert "remove the empty `node-name`" in result.finding("renamed")["message"]


@pytest.mark.parametrize(
    ("command", "environment", "name"),
    [
        (
            "/usr/local/bin/k3s \\\n    agent \\\n\t'--node-name' \\\n# note\n\t'Quoted' \\\n",
            "",
            "quoted",
        ),
        ("k3s agent --node-label a=b --docker -node-name=one --node-name two", "", "two"),
        ("k3s agent --docker stop --node-name ignored", "", "node-1"),
        ("k3s agent $EXTRA", 'EXTRA="--node-name  split"', "split"),
        ("k3s agent --node-name=${A}-${UNSET}x", "A = 'a'  ", "a-x"),
        ("k3s agent --node-name %p", "", "k3s-agent"),
        ("k3s agent", "K3S_NODE_NAME=con\\\ntinued\r\n", "continued"),
        ("k3s agent", "export K3S_NODE_NAME=ignored\n#K3S_NODE_NAME=comment", "node-1"),
        ("/usr/bin/env K3S_NODE_NAME=a k3s agent", "", None),
        ("k3s agent --node-name %m", "", None),
        ("/bin/sh -c 'exec k3s agent --node-name $(cat /name)'", "", None),
    ],
)
def test_the_unit_is_read_as_systemd_reads_it(node, command, environment, name):
    node.unit("k3s-agent", command)
    node.write("/etc/default/k3s-agent", environment)
    status = node.status()
    assert (status.json["node_name"], status.json["distro"]) == (name, "k3s")
    assert ("agent-config" in status.codes) == (name is None)


def test_drop_ins_and_environment_files_override_in_order(node):
    node.write(
        "/usr/lib/systemd/system/rke2-agent.service",
        "[Service]\nExecStart=rke2 agent --node-name a",
    )
    node.write(f"{UNITS}/rke2-.service.d/1.conf", "[Service]\nExecStart=\nExecStart=rke2 agent")
    node.write(
        f"{UNITS}/rke2-agent.service.d/2.conf", '[Service]\nEnvironment=X=1 "RKE2_NODE_NAME=b"'
    )
    assert node.status().json["node_name"] == "b"
    node.write(
        "/usr/lib/systemd/system/rke2-agent.service.d/0.conf", "[Service]\nEnvironmentFile=-/env/*"
    )
    node.write("/env/1", "RKE2_NODE_NAME=c")
    assert node.status(env={"RKE2_NODE_NAME": "from-a-shell"}).json["node_name"] == "c"


def test_the_enabled_unit_is_the_default(node):
    for unit in ("rke2-agent", "rke2-server"):
        node.write(f"/usr/local/lib/systemd/system/{unit}.service", "[Service]\n")
    assert node.status().json["unit"] == "rke2-agent.service"
    node.write(f"{UNITS}/multi-user.target.wants/rke2-server.service", "")
    assert node.status().json["unit"] == "rke2-server.service"


def test_under_root_the_host_name_falls_back_to_etc_hostname(node):
    node.remove("/proc")
    node.write("/etc/hostname", "# comment\nFrom-Etc\n")
    assert node.status().json["node_name"] == "from-etc"


def test_a_working_directory_that_cannot_be_known_costs_no_password(joined):
    joined.remove("/etc")
    joined.unit("rke2-agent", "rke2 agent --data-dir data", "WorkingDirectory=%h")
    assert joined.ensure().json["action"] == "restored"
