import hashlib
import json
import os
import re
import stat
from urllib.parse import unquote

import pytest
import yaml

from tests.render.rendering import ScriptHost, script_in, written
from tests.support import ignition
from tests.support.node import CONFIG, PROGRAM, SEED, SEED_TEXT, Node, run, vectors
from tests.support.parts import REPOSITORY, sh

FLEET, _, LATER, _ = vectors("derivation")["fleet_keys"]
FORMATS = ("butane", "ignition", "cloud-init")
AWKWARD = "http://127.0.0.1:1/a'b\"c;$(touch hit)`touch hit`${X}{{ 1 }}{%x%}{#:y"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_text(FLEET["fleet_key"])
    (tmp_path / "seed").write_text(SEED_TEXT.upper() + "\r\n")
    (tmp_path / "bundle").write_text("bundle")
    (tmp_path / "config").write_bytes("\ufeff# é {{ x }}\r\nname: always\r\n".encode())
    return tmp_path


def render(*arguments):
    result = run("render", *arguments)
    assert result.status == 0, result
    return result.stdout


def described(text):
    """Ignition or Butane, in one form."""
    config = yaml.safe_load(text)
    for file in config.get("storage", {}).get("files", []):
        if file["contents"].get("source", "").startswith("data:,"):
            file["contents"] = {"inline": unquote(file["contents"]["source"][6:])}
    return {key: config.get(key) for key in ("storage", "systemd")}


@pytest.mark.parametrize("variant", ["fcos", "flatcar"])
def test_butane_and_ignition_describe_the_same(variant, inputs):
    options = [
        "--variant",
        variant,
        "--bundle",
        "bundle",
        "--bundle-url",
        AWKWARD,
        "--config",
        "config",
        "--seed-file",
        "seed",
    ]
    butane, compiled = render("butane", *options), render("ignition", *options)
    assert described(butane) == described(compiled)
    head = yaml.safe_load(butane)
    assert (head["variant"], head["version"]) == (
        variant,
        {"fcos": "1.4.0", "flatcar": "1.0.0"}[variant],
    )
    program = described(compiled)["storage"]["files"][0]
    assert (
        program["path"]
        == {"fcos": "/usr/local/bin", "flatcar": "/opt/bin"}[variant] + "/nodepw-agent"
    )
    assert unquote(program["contents"]["source"]) == AWKWARD
    digest = hashlib.sha512(b"bundle").hexdigest()
    assert program["contents"]["verification"] == {"hash": f"sha512-{digest}"}


@pytest.mark.slow
def test_what_real_ignition_writes_gives_the_nodes_password(inputs):
    (inputs / "c.ign").write_text(
        render("ignition", "--node", "Worker-1", "--fleet-key", "key", "--config", "config")
    )
    ignition.validate(inputs / "c.ign")
    node = Node(inputs / "root")
    assert ignition.apply(inputs / "c.ign", node).returncode == 0
    assert stat.S_IMODE(node.path(SEED).stat().st_mode) == 0o600
    node.ensure()
    assert (node.password, node.status().status) == (FLEET["password"], 0)


@pytest.mark.parametrize("format_", FORMATS)
def test_a_node_gets_its_seed_never_the_key_and_always_the_same_bytes(format_):
    options = (format_, "--node", "worker-1", "--fleet-key", "key", "--generation", "12")
    text = render(*options)
    assert LATER["seed"] in text and FLEET["fleet_key"] not in text
    assert render(*options) == text


def test_the_examples_are_renders_output(inputs):
    sh(
        "sh",
        REPOSITORY / "scripts/render-examples",
        inputs,
        env={"PATH": f"{os.path.dirname(PROGRAM)}:/usr/bin:/bin"},
    )
    examples = sorted((REPOSITORY / "ignition").glob("*.ign"))
    assert len(examples) == 3
    for compiled in examples:
        butane = compiled.with_suffix(".bu")
        assert [(inputs / each.name).read_text() for each in (compiled, butane)] == [
            compiled.read_text(),
            butane.read_text(),
        ]
        assert described(compiled.read_text()) == described(butane.read_text())


@pytest.mark.slow
def test_the_examples_are_valid():
    for example in (REPOSITORY / "ignition").glob("*.ign"):
        ignition.validate(example)


@pytest.mark.parametrize("format_", ["cloud-init", "capi"])
def test_awkward_text_stays_text_in_the_shell_and_for_jinja(format_, inputs):
    program = "/opt/it's é $HOME/nodepw-agent"
    text = render(
        format_,
        "--bundle",
        "bundle",
        "--bundle-url",
        AWKWARD,
        "--config",
        "config",
        "--program",
        program,
    )
    assert text.isascii() and not re.search(r"\{[{%#]|\$[{a-zA-Z]", text)
    host = ScriptHost(inputs / "root")
    host.write("/served", "bundle")
    host.shell(script_in(text))
    assert host.texts()[CONFIG] == "# é {{ x }}\nname: always\n"
    assert unquote(host.read("/asked")) == AWKWARD
    assert os.access(host.path(program), os.X_OK) and not list(inputs.rglob("hit"))


def test_a_cloud_config_base_keeps_all_of_theirs_after_ours(inputs):
    theirs = """## template: jinja
#cloud-config
hostname: "{{ v1.local_hostname }}"
shared: &list [a, 010, yes, 1e3, ~, "null"]
bootcmd: *list
write_files:
- {path: /theirs, permissions: '0644', content: "a\\tb\\n"}
runcmd:
- [echo, theirs]
- systemctl daemon-reload
"""
    (inputs / "base").write_text(theirs)
    text = render("cloud-init", "--base", "base")
    assert text.startswith("## template: jinja\n#cloud-config\n")
    merged, ours = yaml.safe_load(text), yaml.safe_load(render("cloud-init"))
    assert merged == {
        key: ours.get(key, []) + value if key in ours else value
        for key, value in yaml.safe_load(theirs).items()
    }
    (inputs / "base").write_text(text)
    assert render("cloud-init", "--base", "base") == text


@pytest.mark.parametrize("format_", ["butane", "ignition"])
def test_a_base_unit_gains_our_drop_in(format_, inputs):
    unit = {
        "name": "rke2-agent.service",
        "enabled": True,
        "dropins": [{"name": "theirs.conf", "contents": "#"}],
    }
    head = (
        {"variant": "flatcar", "version": "1.1.0"}
        if format_ == "butane"
        else {"ignition": {"version": "3.2.0"}}
    )
    (inputs / "base").write_text(
        json.dumps({**head, "systemd": {"units": [unit]}, "passwd": {"users": [{"name": "core"}]}})
    )
    text = render(format_, "--base", "base", "--bundle", "bundle", "--bundle-url", "https://h/b")
    merged = yaml.safe_load(text)
    assert head.items() <= merged.items() and merged["passwd"] == {"users": [{"name": "core"}]}
    (agent,) = (each for each in merged["systemd"]["units"] if each["name"] == unit["name"])
    assert agent["enabled"] and [each["name"] for each in agent["dropins"]] == [
        "90-nodepw-agent.conf",
        "theirs.conf",
    ]
    assert ("/opt/bin/nodepw-agent" in text) is (format_ == "butane")


def test_capi_demands_no_tpm_and_leaves_other_resources_alone(inputs):
    cluster = {"kind": "Cluster", "metadata": {"name": "${CLUSTER_NAME}"}}
    template = {
        "kind": "RKE2ConfigTemplate",
        "spec": {"template": {"spec": {"preRKE2Commands": ["theirs"]}}},
    }
    (inputs / "base").write_text(yaml.safe_dump_all([cluster, template]))
    first, second = yaml.safe_load_all(render("capi", "--base", "base"))
    spec = second["spec"]["template"]["spec"]
    assert first == cluster and spec["preRKE2Commands"][-1] == "theirs"
    assert not [path for path in written(yaml.safe_dump(second)) if "/rancher/" in path]


def test_capi_takes_a_generation_for_the_seed_that_each_host_has():
    setting = written(render("capi", "--generation", "3"))[f"{CONFIG}.d/50-seed.yaml"]
    assert yaml.safe_load(setting) == {"seed": {"type": "auto", "generation": 3}}


def test_a_shared_fleet_key_derives_on_the_node(inputs):
    text = render(
        "capi",
        "--fleet-key",
        "key",
        "--share-fleet-key",
        "--generation",
        "12",
        "--config",
        "config",
    )
    node = Node(inputs / "root", "worker-1")
    for path, content in written(text).items():
        node.write(path, content)
    node.ensure()
    assert node.password == LATER["password"]


def test_a_sealed_seed_is_embedded_as_it_is(inputs, tang):
    with tang.up():
        assert (
            run("seed", "seal", "seed", "-o", "sealed", "--root", inputs, *tang.options).status == 0
        )
    files = written(render("cloud-init", "--seed-file", "sealed"))
    assert files[SEED] == (inputs / "sealed").read_text()


def test_an_inventory_gives_one_private_file_per_node(inputs):
    (inputs / "nodes").write_bytes(
        "\ufeff# rack 1\r\nWorker-1  # first\r\n\r\n  worker-2\r\n".encode()
    )
    result = run("render", "ignition", "--fleet-key", "key", "--inventory", "nodes", "--out", "out")
    assert (result.status, result.stderr) == (0, "Rendered 2/2\n")
    assert {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in (inputs / "out").iterdir()
    } == {"worker-1.ign": 0o600, "worker-2.ign": 0o600}
    assert (inputs / "out/worker-1.ign").read_text() == render(
        "ignition", "--fleet-key", "key", "--node", "worker-1"
    )


INVENTORY = "butane --fleet-key key --inventory file --out out"


@pytest.mark.parametrize(
    ("arguments", "content", "status", "cause"),
    [
        (INVENTORY, "a\nb\nA\n", 1, "line 3: a is a duplicate of line 1"),
        (INVENTORY, "a\n../b\n", 1, "line 2: '../b' is not a node name"),
        (INVENTORY, "# none\n", 1, "lists no node"),
        ("butane --inventory file --out out", "a", 2, "needs a fleet key"),
        ("butane --fleet-key key", "", 2, "--share-fleet-key"),
        ("capi --fleet-key key", "", 2, "--share-fleet-key"),
        ("capi --seed-file seed", "", 2, "many machines"),
        ("butane --node a --fleet-key key --seed-file seed", "", 2, "more than one way"),
        ("butane --node a_b --fleet-key key", "", 2, "not a valid node name"),
        ("butane --bundle-url https://h/b", "", 2, "Add --bundle FILE"),
        ("capi --bundle bundle", "", 2, "does not fit"),
        ("boothook --base file", "", 2, "merged with nothing"),
        ("butane --config - --base -", "", 2, "standard input"),
        ("ignition --variant flatcar --bundle bundle --program /usr/bin/x", "", 2, "read-only"),
        ("cloud-init --bundle bundle --bundle-url tftp://h/b", "", 2, "https://"),
        ("butane --seed-file file", "abc", 1, "3 hex digits"),
        ("butane --config file", "stores:\n- type: disk", 1, "file, line 2"),
        ("butane --config file --seed-file seed", "seed: {type: tpm}", 2, "would not read"),
        (
            "butane --config file --node a --fleet-key key",
            "seed: {scope: fleet}",
            2,
            "scope: fleet",
        ),
        ("butane --base file", "storage: {}", 1, "`variant` and `version`"),
        ("ignition --base file", '{"ignition": {"version": "2.2.0"}}', 1, "version 3"),
        ("cloud-init --base file", "bootcmd: echo", 1, "wrong kind"),
        ("cloud-init --base file", "a: {{ v1.x }}", 1, "in quotes"),
        (
            "cloud-init --base file --seed-file seed",
            f"write_files: [{{path: {SEED}, content: x}}]",
            1,
            f"writes {SEED} too",
        ),
        ("capi --base file", "kind: Cluster", 1, "RKE2ConfigTemplate"),
    ],
)
def test_refusals(inputs, arguments, content, status, cause):
    (inputs / "file").write_text(content)
    result = run("render", *arguments.split())
    assert (result.status, result.stdout) == (status, "") and cause in result.stderr
    assert not (inputs / "out").exists()


def test_a_jinja_block_and_a_tag_come_through_unchanged(inputs):
    theirs = 'script: |\n  echo {{ ds.meta_data["name"] }} \n  \tdone\nnames: !!set\n  a: null\n'
    (inputs / "base").write_text(theirs)
    assert theirs in render("cloud-init", "--base", "base")


def test_an_empty_option_is_not_taken_for_none():
    result = run("render", "butane", "--seed-file", "")
    assert result.status == 2 and "--seed-file is empty" in result.stderr


def test_a_package_is_not_taken_for_the_bundle(tmp_path):
    (package := tmp_path / "nodepw-agent.deb").write_text("!<arch>")
    result = run(
        "render", "ignition", "--bundle", package, "--bundle-url", "https://boot.example/x"
    )
    assert result.status == 2 and "Name the .run file" in result.stderr


@pytest.mark.parametrize("format_", [*FORMATS, "capi"])
def test_keep_in_firmware_goes_beside_the_users_configuration(format_):
    text = unquote(render(format_, "--keep-in-firmware", "--config", "config"))
    assert f"{CONFIG}.d/50-keep-in-firmware.yaml" in text and "keep-in-firmware: true" in text
    assert re.search(rf'{CONFIG}["\s]', text)


def test_an_out_that_is_a_file_is_reported(inputs):
    (inputs / "nodes").write_text("w1\n")
    result = run("render", "butane", "--fleet-key", "key", "--inventory", "nodes", "--out", "key")
    assert result.status == 1 and "Cannot write to key" in result.stderr
    assert "[file-unwritable]" in result.stderr


def test_an_empty_bundle_is_refused(inputs):
    (inputs / "bundle").write_text("")
    result = run("render", "butane", "--bundle", "bundle")
    assert result.status == 1 and "bundle is empty. [file-unreadable]" in result.stderr


@pytest.mark.parametrize("program", ["relative", "/a\nb", ""])
def test_program_is_checked_as_install_checks_it(program, node):
    by_install, by_render = (
        run(*command, "--program", program)
        for command in (("install", "--root", node.root), ("render", "butane"))
    )
    assert by_install.status == 2
    assert (by_render.status, by_render.stderr) == (2, by_install.stderr)
