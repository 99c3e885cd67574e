"""Butane and Ignition bases. Butane is in no distribution, so `compiled` does its part."""

import json
from urllib.parse import quote

import pytest
import yaml

from tests.render.rendering import (
    DROP_IN,
    FETCHED,
    FLEET,
    OWN_SEED,
    case,
    filled_in,
    refusal,
    rendered,
    with_findings,
)
from tests.support import ignition
from tests.support.node import CONFIG, Node

HEAD = "variant: fcos\nversion: 1.4.0\n"


def compiled(butane):
    config = yaml.safe_load(butane)
    for file in config.get("storage", {}).get("files", []):
        if "inline" in file["contents"]:
            file["contents"] = {"source": f"data:,{quote(file['contents']['inline'])}"}
    rest = {key: config[key] for key in ("storage", "systemd") if key in config}
    return json.dumps({"ignition": {"version": "3.3.0"}, **rest})


def applied(config, node):
    path = node.root.with_suffix(".ign")
    path.write_text(config)
    ignition.validate(path)
    return ignition.apply(path, node)


def provision(config, node):
    done = applied(config, node)
    assert done.returncode == 0, done.stdout


def with_unit(**unit):
    return HEAD + yaml.safe_dump({"systemd": {"units": [unit]}})


def hooked(text):
    units = yaml.safe_load(text)["systemd"]["units"]
    return {each["name"] for each in units if DROP_IN in str(each.get("dropins"))}


@pytest.mark.parametrize("format_", ["butane", "ignition"])
@pytest.mark.slow
def test_the_bases_own_agent_unit_gets_the_hook(format_, node):
    theirs = case("k3s-node.bu")
    if format_ == "butane":
        provision(compiled(rendered("butane", theirs, **OWN_SEED)), node)
    else:
        provision(rendered("ignition", compiled(theirs), **OWN_SEED), node)
    assert "ensure --unit" in node.read(f"/etc/systemd/system/k3s-node.service.d/{DROP_IN}")
    node.ensure("--unit", "k3s-node.service")
    assert node.password == FLEET["password"]


@pytest.mark.parametrize(
    ("command", "is_agent"),
    [
        ("/opt/rke2/bin/rke2 server", True),
        ("-/opt/bin/k3s-arm64 --debug agent --with-node-id", True),
        ("/bin/sh -c 'exec k3s $ROLE'", True),
        ("/usr/bin/env A=b k3s agent", True),
        ("/bin/sh -c 'modprobe overlay && k3s agent'", True),
        ("/opt/bin/k3s --data-dir /data agent", True),
        ("/opt/bin/k3s-v1.30.2+k3s1 agent", True),
        ("/usr/bin/nice -n 5 /opt/bin/k3s agent", True),
        ("${bin}/k3s $ROLE", True),
        ('/usr/bin/curl -sfLo "/opt/bin/k3s" ${URL}', False),
        ("/bin/tar czf /b.tgz /etc/rancher/rke2 $EXTRA", False),
        ("/bin/echo starting k3s agent", False),
        ("/opt/k3s-install.sh agent", False),
        ("/usr/local/bin/k3s etcd-snapshot save", False),
        ("/bin/sh -c 'curl https://get.k3s.io | sh -s - agent'", False),
    ],
)
def test_a_unit_is_judged_by_what_it_runs(command, is_agent):
    theirs = with_unit(name="k3s-x.service", contents=f"[Service]\nExecStart={command}\n")
    assert ("k3s-x.service" in hooked(rendered("butane", theirs))) is is_agent


@pytest.mark.parametrize(
    ("theirs", "units"),
    [
        (with_unit(name="k3s-node.service", contents_local="k3s.service"), ()),
        (case("k3s-node.bu"), ("k3s-agent",)),
        (with_unit(name="kubelet.service", contents="[Service]"), ()),
        (with_unit(name="node.service", contents="[Service]\nExecStart=/opt/start-k3s.sh"), ()),
        (with_unit(name="rke2-node.service", contents="[Service]\nExecStart=/opt/start"), ()),
    ],
    ids=["unread", "not chosen", "kubelet", "a wrapper", "named so"],
)
def test_a_likely_agent_that_is_left_unhooked_is_reported(theirs, units):
    name = yaml.safe_load(theirs)["systemd"]["units"][0]["name"]
    text, findings = with_findings("butane", theirs, units=units)
    assert name in findings["unit-not-hooked"].message and name not in hooked(text)


def test_an_installer_is_not_taken_for_an_agent():
    contents = "[Service]\nType=oneshot\nExecStart=/opt/k3s-install.sh\n"
    theirs = with_unit(name="k3s-install.service", contents=contents)
    assert "unit-not-hooked" not in with_findings("butane", theirs)[1]


def test_a_drop_in_that_would_clear_the_hook_is_refused_until_it_is_renamed():
    def theirs(name):
        drop_in = {"name": name, "contents": "[Service]\nExecStartPre=\n"}
        return with_unit(name="rke2-agent.service", dropins=[drop_in])

    assert "such as 10-override.conf" in refusal("butane", theirs("override.conf"))
    assert "rke2-agent.service" in hooked(rendered("butane", theirs("10-override.conf")))


@pytest.mark.parametrize("target", ["/var/lib/etc-rancher", "../var/lib/etc-rancher"])
@pytest.mark.slow
def test_files_below_a_link_go_to_its_target(node, target):
    theirs = case("rancher-link.bu").replace("target: /var/lib/etc-rancher", f"target: {target}")
    provision(compiled(rendered("butane", theirs, config="name: always\n", **OWN_SEED)), node)
    assert node.read("/var/lib/etc-rancher/nodepw-agent/config.yaml") == "name: always"
    node.ensure()
    assert node.read("/var/lib/etc-rancher/node/password") == FLEET["password"]


@pytest.mark.slow
def test_a_template_expands_to_what_it_did(node):
    theirs = case("indent.bu.tftpl") + "    - path: /name\n      contents:\n        inline:\n"
    theirs += "          ${name}\n"
    config, program = "# ${a} %{ if b }\n", "/opt/${c}"
    text = rendered("butane", theirs, config=config, program=program)
    provision(compiled(filled_in(text, conf="a: 1\nb: 2", name="w1")), node)
    assert (node.read("/etc/rancher/k3s/config.yaml"), node.read("/name")) == ("a: 1\nb: 2", "w1")
    assert node.read(CONFIG) == config.strip()
    assert "/opt/$${c}" in node.read(f"/etc/systemd/system/k3s.service.d/{DROP_IN}")


@pytest.mark.slow
def test_the_way_that_a_refused_template_is_given_works(node, tmp_path):
    assert "ignition.config.merge" in refusal("butane", HEAD + "%{ if a }\nb: c\n%{ endif }\n")
    (tmp_path / "ours.ign").write_text(rendered("ignition", **OWN_SEED))
    with ignition.serving(tmp_path) as url:
        theirs = {"version": "3.3.0", "config": {"merge": [{"source": f"{url}/ours.ign"}]}}
        provision(json.dumps({"ignition": theirs}), node)
    node.ensure()
    assert node.password == FLEET["password"]


@pytest.mark.slow
def test_openshift_gets_the_kubelet_hooked_and_no_directory(node):
    text = rendered("butane", case("openshift.bu"), config="name: always\n")
    assert "kubelet.service" in hooked(text) and list(yaml.safe_load(text)["storage"]) == ["files"]
    provision(compiled(text), node)
    assert node.read(CONFIG) == "name: always"


LINKS = HEAD + "storage:\n  links:\n  - {path: /etc/rancher, target: %s}\n"
MOUNT = {"name": "var-state.mount", "contents": "[Mount]\nWhere=/var/state\n"}
MOUNTED = LINKS % "/var/state/rancher" + f"systemd: {{units: [{json.dumps(MOUNT)}]}}\n"


@pytest.mark.parametrize(
    ("format_", "theirs", "said"),
    [
        ("butane", case("replace.bu"), "Render into the config that it points to"),
        (
            "ignition",
            '{"ignition": {"version": "3.0.0", "config": {"replace": {"source": "data:,"}}}}',
            "ignition.config.replace",
        ),
        ("butane", case("openshift.bu"), "Helm chart"),
        ("butane", LINKS % "/etc/rancher", "in a circle"),
        ("butane", LINKS % "/run/rancher", "mount on /run"),
        ("butane", LINKS % "'${data}/rancher'", "starts with a template's tag"),
        ("butane", MOUNTED, "mount on /var/state"),
        ("butane", HEAD + "systemd: {b: '${indent(6, c)}'}\n", "what line 3 expands to"),
        ("butane", HEAD + "a: {{ .b }}\n", "it is a template"),
        ("ignition", '{"ignition": ${jsonencode(a)}}', "it is a template"),
        ("ignition", case("k3s-node.bu"), "render butane"),
        ("ignition", case("user-data.sh"), "render cloud-init"),
        ("butane", "storage: {files: [{filesystem: root}]}", "Container Linux Config"),
    ],
    ids=range(13),
)
def test_refusals_name_the_construct(format_, theirs, said):
    assert said in refusal(format_, theirs, keep_in_firmware=True, **FETCHED)


def test_a_mount_that_ignition_makes_too_hides_nothing():
    theirs = MOUNTED.replace("storage:\n", "storage:\n  filesystems: [{path: /var/state}]\n")
    assert "/var/state/rancher/nodepw-agent" in rendered("butane", theirs, keep_in_firmware=True)


def test_an_empty_replace_as_butane_prints_it_is_no_replace():
    replace = {"source": None, "verification": {}}
    theirs = json.dumps({"ignition": {"version": "3.0.0", "config": {"replace": replace}}})
    assert "k3s.service" in hooked(rendered("ignition", theirs))


def test_butane_has_the_drop_ins_text_once():
    text = rendered("butane", case("k3s-node.bu"))
    assert text.count("ensure --unit") == 1 and {"k3s-node.service", "k3s.service"} < hooked(text)


LOCKSMITH = with_unit(name="locksmithd.service", mask=True)


@pytest.mark.parametrize(
    "config",
    [
        lambda: rendered("ignition", variant="flatcar", bundle="b.run"),
        lambda: rendered("ignition", compiled(LOCKSMITH), bundle="b.run"),
        lambda: compiled(rendered("butane", "variant: flatcar\nversion: 1.0.0\n", bundle="b.run")),
    ],
    ids=["by option", "by its units", "by its variant"],
)
def test_flatcar_gets_a_carried_bundle_although_usr_is_read_only(config, tmp_path, namespace):
    node = Node(tmp_path / "root")
    namespace.sh(f"mkdir {node.root}/usr; mount -t tmpfs -o ro tmpfs {node.root}/usr")
    namespace.adopt(node)
    assert "read-only file system" in applied(rendered("ignition", bundle="b.run"), node).stdout
    provision(config(), node)
    assert node.read("/opt/bin/nodepw-agent") == "#!/bin/sh"
    assert node.path("/opt/bin/nodepw-agent").stat().st_mode & 0o777 == 0o755
