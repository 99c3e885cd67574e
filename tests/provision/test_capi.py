import copy
import os
import re

import pytest
import yaml

from tests.provision.rendering import FETCHED, HOOK, case, refusal, rendered, written
from tests.support.node import PASSWORD, Node
from tests.support.parts import sh

SPEC = "/spec/template/spec"


def resources(base, **options):
    return list(yaml.safe_load_all(rendered("capi", base, **options)))


def spec_of(resource):
    return resource["spec"]["template"]["spec"]


def test_a_machine_without_a_tpm_gets_a_password(tmp_path):
    template, machine = resources(case("capi-aws.yaml"))
    assert machine == list(yaml.safe_load_all(case("capi-aws.yaml")))[1]
    node = Node(tmp_path)
    for path, text in written(spec_of(template)["files"]).items():
        node.write(path, text)
    node.ensure()
    assert node.password


def test_only_the_flatcar_template_uses_opt():
    flatcar, other, _ = resources(
        f"{case('capi-flatcar.yaml')}---\n{case('capi-aws.yaml')}", **FETCHED
    )
    assert "/opt/bin/nodepw-agent" in written(spec_of(flatcar)["files"])[HOOK]
    assert "/usr/" not in str(spec_of(flatcar)["preRKE2Commands"])
    assert "/usr/local/bin/nodepw-agent" in written(spec_of(other)["files"])[HOOK]


@pytest.mark.parametrize(
    ("kind", "keys", "units"),
    [
        ("KThreesConfigTemplate", "spec template spec", "k3s-agent"),
        ("KThreesConfig", "spec", "k3s-agent k3s"),
        ("KThreesControlPlane", "spec kthreesConfigSpec", "k3s"),
        ("KThreesControlPlaneTemplate", "spec template spec kthreesConfigSpec", "k3s"),
    ],
)
def test_the_k3s_provider_also_inside_a_list(kind, keys, units):
    (listing,) = resources(f"kind: List\nitems:\n- kind: {kind}\n")
    (spec,) = listing["items"]
    for key in keys.split():
        spec = spec[key]
    assert list(spec) == ["files", "preK3sCommands"]
    hooked = re.findall(r"system/(\S+)\.service\.d/90", " ".join(written(spec["files"])))
    assert hooked == units.split()


def test_a_failed_download_does_not_end_the_providers_script_and_is_tried_again(tmp_path):
    program = tmp_path / "bin/nodepw-agent"
    spec = spec_of(*resources(None, program=str(program), **FETCHED))
    tools = Node(tmp_path / "tools")
    for name, body in {"curl": "exit 7", "wget": "exit 4", "systemctl": "", "sync": ""}.items():
        tools.write(name, f"#!/bin/sh\n{body}\n", 0o755)
    env = {"PATH": f"{tools.root}:{os.defpath}"}
    script = "\n".join(["set -euo pipefail", *spec["preRKE2Commands"], "echo installs RKE2"])
    assert sh("bash", "-c", script, env=env) == "installs RKE2\n" and not program.exists()

    files = written(spec["files"])
    retry = "/etc/rancher/nodepw-agent/fetch-bundle.sh"
    assert retry in files[HOOK.replace("90-nodepw-agent", "10-nodepw-agent-fetch")]
    tools.write("curl", "#!/bin/sh\necho '#!/bin/sh' >\"$6\"\n", 0o755)
    sh("sh", "-c", files[retry], "sh", "--if-missing", env=env)
    assert os.access(program, os.X_OK)


@pytest.mark.parametrize(
    ("format_", "then", "tries"),
    [
        ("capi", "", 3),
        ("capi", "rm $HOOK", 1),
        ("capi", "echo a >$PASSWORD", 1),
        ("boothook", "", 1),
    ],
    ids=["waits", "until uninstalled", "until it has a password", "a boothook does not"],
)
def test_the_providers_start_of_the_agent_waits_for_the_bundle(tmp_path, format_, then, tries):
    text = rendered(format_, **FETCHED)
    if format_ == "capi":
        text = "".join(written(spec_of(yaml.safe_load(text))["files"]).values())
    command = re.search(r"ExecStartPre=-/bin/sh -c '(.*?)'", text, re.S)[1].replace("\\\n", " ")
    command = re.sub(r" /(etc|var)/", rf" {tmp_path}/\1/", command).replace("sleep 10", "true")
    node = Node(tmp_path)
    node.write(HOOK, "")
    node.write(PASSWORD, "")
    script = f"echo >>tries; {then or 'true'}; test $(wc -l <tries) = 3"
    node.write("/etc/rancher/nodepw-agent/fetch-bundle.sh", script)
    env = {"HOOK": node.path(HOOK), "PASSWORD": node.path(PASSWORD)}
    sh("/bin/sh", "-c", command.replace("%n", "rke2-agent.service"), cwd=tmp_path, env=env)
    assert (tmp_path / "tries").read_text() == "\n" * tries


@pytest.mark.parametrize(
    "command",
    [
        ">-\n      curl\n      ${URL}\n      -o x",
        "curl\n      ${URL}",
        "'curl\n      ${URL}'",
        "|\n\n        curl \\\n        ${URL}",
    ],
    ids=["folded", "plain", "quoted", "after an empty line"],
)
def test_a_variable_may_be_alone_on_a_line_of_a_command(command):
    theirs = f"kind: RKE2Config\nspec:\n  preRKE2Commands:\n    - {command}\n"
    before, after = yaml.safe_load(theirs)["spec"], resources(theirs)[0]["spec"]
    assert after["preRKE2Commands"][-1] == before["preRKE2Commands"][0]


def with_patch(*earlier, **operation):
    cluster_class, template = yaml.safe_load_all(case("clusterclass-files.yaml"))
    cluster_class["spec"]["patches"][0]["definitions"][0]["jsonPatches"] = [*earlier, operation]
    return yaml.safe_dump_all([cluster_class, template])


def patched(text, from_template):
    """The template's spec, after JSON patches of the kinds that a ClusterClass allows."""
    cluster_class, template = yaml.safe_load_all(text)
    for operation in cluster_class["spec"]["patches"][0]["definitions"][0]["jsonPatches"]:
        *keys, last = operation["path"].split("/")[1:]
        parent, value = template, copy.deepcopy(operation.get("value", from_template))
        for key in keys:
            parent = parent[int(key) if isinstance(parent, list) else key]
        if isinstance(parent, list):
            parent.insert({"0": 0, "-": len(parent)}[last], value)
        else:
            parent[last] = value
    return spec_of(template)


MOTD = {"path": "/etc/motd", "content": "hi"}
TEMPLATE = "{{- if .a }}\n- a\n{{- end }}\n- theirs"


@pytest.mark.parametrize(
    ("base", "value", "added"),
    [
        (case("clusterclass-files.yaml"), None, {"files": [MOTD]}),
        (with_patch(op="add", path=f"{SPEC}/files/-", value=MOTD), None, {"files": [MOTD]}),
        (with_patch(op="replace", path=SPEC, value={"files": [MOTD]}), None, {"files": [MOTD]}),
        (
            with_patch(op="add", path=f"{SPEC}/files", valueFrom={"variable": "files"}),
            [MOTD],
            {"files": [MOTD]},
        ),
        (
            with_patch(op="add", path=f"{SPEC}/preRKE2Commands", valueFrom={"template": TEMPLATE}),
            ["theirs"],
            {"preRKE2Commands": ["theirs"]},
        ),
    ],
    ids=["a list", "an entry", "the spec", "from a variable", "from a template"],
)
def test_the_hook_outlasts_a_patch(base, value, added):
    text = rendered("capi", base, **FETCHED)
    ours = spec_of(*resources("kind: RKE2ControlPlaneTemplate\n", **FETCHED))
    spec = patched(text, value)
    assert {key: spec[key] for key in ours} == {k: v + added.get(k, []) for k, v in ours.items()}
    assert rendered("capi", text, **FETCHED) == text


def test_a_patch_may_change_the_entry_that_it_has_just_put_first():
    added = {"op": "add", "path": f"{SPEC}/files/0", "value": MOTD}
    base = with_patch(added, op="add", path=f"{SPEC}/files/0/content", value="new")
    first, *others = patched(rendered("capi", base), None)["files"]
    assert first == MOTD | {"content": "new"} and HOOK.replace("-agent.s", "-server.s") in written(
        others
    )


def test_flatcar_is_seen_in_a_patch():
    data = {"template": "config: |\n  variant: flatcar"}
    base = with_patch(op="add", path=f"{SPEC}/agentConfig/additionalUserData", valueFrom=data)
    assert "/usr/local/bin/nodepw-agent" not in rendered("capi", base, **FETCHED)


@pytest.mark.parametrize(
    ("base", "said"),
    [
        (with_patch(op="remove", path=f"{SPEC}/files"), "patch `site`"),
        (with_patch(op="add", path=SPEC, valueFrom={"template": "a: b"}), "patch `site`"),
        (
            with_patch(op="add", path=f"{SPEC}/files", valueFrom={"template": TEMPLATE[:-8]}),
            "always there",
        ),
        (with_patch(op="add", path=f"{SPEC}/files/0/content", value="a"), "an entry of ours"),
        (with_patch(op="remove", path=f"{SPEC}/preRKE2Commands/0"), "an entry of ours"),
        ("apiVersion: provisioning.cattle.io/v1\nkind: Cluster\n", "Helm chart"),
        ("{{- if .Values.a }}\nkind: RKE2Config\n", "helm template"),
    ],
    ids=["removed", "spec from a template", "may be empty", "in one", "one", "rancher", "helm"],
)
def test_refusals_name_the_construct(base, said):
    assert said in refusal("capi", base)
