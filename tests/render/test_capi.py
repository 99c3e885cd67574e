import copy

import pytest
import yaml

from tests.render.rendering import FETCHED, HOOK, case, refusal, rendered, script_in, written
from tests.support.node import Node

SPEC = "/spec/template/spec"


def resources(base, **options):
    return list(yaml.safe_load_all(rendered("capi", base, **options)))


def spec_of(resource):
    return resource["spec"]["template"]["spec"]


def test_a_machine_without_a_tpm_gets_a_password(tmp_path):
    _, machine = resources(case("capi-aws.yaml"))
    assert machine == list(yaml.safe_load_all(case("capi-aws.yaml")))[1]
    node = Node(tmp_path)
    for path, text in written(rendered("capi", case("capi-aws.yaml"))).items():
        node.write(path, text)
    node.ensure()
    assert node.password


def test_only_the_flatcar_template_uses_opt():
    both = f"{case('capi-flatcar.yaml')}---\n{case('capi-aws.yaml')}"
    flatcar, other, _ = map(yaml.safe_dump, resources(both, **FETCHED))
    assert "/opt/bin/nodepw-agent" in written(flatcar)[HOOK]
    assert "/usr/local/bin/nodepw-agent" not in script_in(flatcar)
    assert "/usr/local/bin/nodepw-agent" in written(other)[HOOK]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("KThreesConfigTemplate", "spec template spec"),
        ("KThreesConfig", "spec"),
        ("KThreesControlPlane", "spec kthreesConfigSpec"),
        ("KThreesControlPlaneTemplate", "spec template spec kthreesConfigSpec"),
    ],
)
def test_the_k3s_provider_also_inside_a_list(kind, keys):
    (listing,) = resources(f"kind: List\nitems:\n- kind: {kind}\n")
    (spec,) = listing["items"]
    for key in keys.split():
        spec = spec[key]
    assert list(spec) == ["files", "preK3sCommands"]
    assert [each["content"] for each in spec["files"]] == [script_in(rendered("boothook"))]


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
    assert first == MOTD | {"content": "new"}
    assert [each["content"] for each in others] == [script_in(rendered("boothook"))]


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
        ("apiVersion: provisioning.cattle.io/v1\nkind: Cluster\n", "delete its Machine"),
        ("{{- if .Values.a }}\nkind: RKE2Config\n", "helm template"),
    ],
    ids=["removed", "spec from a template", "may be empty", "in one", "one", "rancher", "helm"],
)
def test_refusals_name_the_construct(base, said):
    assert said in refusal("capi", base)
