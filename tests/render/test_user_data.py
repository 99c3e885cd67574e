"""cloud-init bases that are not a plain cloud-config. tests/booted has real cloud-init run them."""

import base64
import gzip
import random
import re
import subprocess

import pytest
import yaml

from tests.render.rendering import (
    DROP_IN,
    FETCHED,
    HOOK,
    OWN_SEED,
    case,
    filled_in,
    parts,
    refusal,
    rendered,
    with_findings,
    written,
)
from tests.support.node import CONFIG, PROGRAM

AWKWARD_CONFIG = "---\n# é ${a} %{ if b } {{ c }} {% d %}\nname: always\n"
AWKWARD = {**FETCHED, "bundle_url": "http://127.0.0.1:1/${a}%{b}{{c}}", "config": AWKWARD_CONFIG}
OPAQUE = {
    "script": case("user-data.sh"),
    "jinja": case("jinja.yaml"),
    "terraform": case("directive.yaml.tftpl"),
    "crlf, no last newline": "#!/bin/sh\r\ntrue",
    "not ascii": "#!/bin/sh\necho é — 🙂\n",
    "not ascii, with a tag": "#!/bin/sh\necho é — 🙂 ${name}\n",
    "our boundary": "#!/bin/sh\ncat <<E\n--nodepw-agent-part\n--nodepw-agent-part--\nE\n",
    "yaml by chance": "#!/bin/sh\necho done: yes\n",
    "include": "#include\nhttp://127.0.0.1:1/more\n",
    "archive": "#cloud-config-archive\n- type: text/cloud-config\n  content: 'a: b'\n",
    "jinja script": "## template: jinja\n#!/bin/sh\necho {{ v1.region }}\n",
    "ansible": "#cloud-config\nhostname: {{ inventory_hostname }}\n",
    "in a comment": "## template: jinja\n#cloud-config\n# {% set a = 1 %}\nb: '{{ a }}'\n",
    "a list from a variable": "#cloud-config\nbootcmd: ${jsonencode(commands)}\n",
    "its own modules": "#cloud-config\ncloud_init_modules: [mounts]\n",
    "stripped by cloud-init": "## template: jinja\n#!/bin/sh\n{%- if a %}\nb\n{%- endif -%}\n",
    "its kind from a variable": "${header}\nruncmd: [a]\n",
}


@pytest.mark.parametrize("name", OPAQUE)
def test_their_part_follows_our_boothook_byte_for_byte(name):
    text = rendered("cloud-init", OPAQUE[name])
    assert parts(text) == [
        ("text/cloud-boothook", rendered("boothook").encode()),
        ("text/plain", OPAQUE[name].encode()),
    ]
    assert rendered("cloud-init", text) == text


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        gzip.compress,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"--b\n", b"A preamble.\n--b\n", 1),
        lambda data: data.replace(b"--b\n", b"%{ if a }\n--b\n", 1),
        lambda data: b"From nobody Tue Jan  1 12:00:00 2019\n" + data,
    ],
    ids=["plain", "gzipped", "crlf", "preamble", "first part in a directive", "from python 2"],
)
def test_a_multipart_keeps_its_parts_after_ours(change):
    data = change(case("multipart-two-configs.mime").encode())
    theirs = (gzip.decompress(data) if data[0] == 0x1F else data).decode().replace("\r", "")
    text = rendered("cloud-init", data)
    assert parts(text) == [("text/cloud-boothook", rendered("boothook").encode()), *parts(theirs)]
    assert text.find("%{") == -1 or text.find("%{") > text.find("#cloud-boothook")


def test_a_message_of_one_part_keeps_its_headers():
    theirs = "Content-Type: text/x-shellscript-per-boot\nMIME-Version: 1.0\n\n#!/bin/sh\n"
    assert parts(rendered("cloud-init", theirs))[1:] == parts(theirs)


def test_a_gzipped_cloud_config_is_merged_into():
    theirs = "#cloud-config\nruncmd:\n- echo ${HOME} # ${comment}\n"
    text = rendered("cloud-init", gzip.compress(theirs.encode()))
    assert yaml.safe_load(text)["runcmd"][-1] == "echo ${HOME}"


@pytest.mark.parametrize("tag", ["${name}", "$name"])
@pytest.mark.parametrize("end", ["é\n", "\r\n"])
def test_a_variable_is_not_hidden_in_base64(tag, end):
    assert f"echo {tag} " in rendered("cloud-init", f"#!/bin/sh\necho {tag} {end}")


def test_a_template_has_nothing_of_ours_to_expand():
    theirs, keys = case("directive.yaml.tftpl") + "# é\n", ["a", "b"]
    text = rendered("cloud-init", theirs, **AWKWARD, **OWN_SEED)
    ours = rendered("boothook", **AWKWARD, **OWN_SEED)
    assert not re.search(r"\{[{%#]|[$%]\{", ours)
    assert [content.decode() for _, content in parts(filled_in(text, keys=keys))] == [
        ours,
        filled_in(theirs, keys=keys),
    ]


def test_a_last_tag_cannot_strip_the_line_end_before_our_boundary():
    text = rendered("cloud-init", "#!/bin/sh\necho%{ if a } b%{ endif ~}")
    assert "echo b\n--" in text.replace("%{ if a }", "").replace("%{ endif ~}\n", "")


def test_a_template_that_is_yaml_expands_to_what_it_did():
    theirs = case("indent.yaml.tftpl") + "users:\n    ${indent(4, users)}\n"
    values = {"conf": "a: 1\nb: 2", "users": "- x\n- y"}
    filled = filled_in(rendered("cloud-init", theirs, **AWKWARD), **values)
    merged, files = yaml.safe_load(filled), written(filled)
    assert merged["write_files"][0]["content"] == "a: 1\nb: 2\n" and merged["users"] == ["x", "y"]
    assert files[CONFIG] == AWKWARD_CONFIG and HOOK in files


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("bootcmd:\n  - ${x}\n  - last\n", "first\n  - second"),
        ("bootcmd: &anchor\n    - echo ${x}\n", "first\n    - second"),
        ("users:\n    -   name: ${x}\n", "a\n        shell: /bin/sh"),
        ("ntp:\n     servers: ${x}\n", "\n     - a\n     enabled: true"),
        ("write_files:\n  - path: /a\n    content: |\n      label: ${x}\n", "\n        - a"),
    ],
    ids=["an entry", "in an entry", "a mapping in a list", "a mapping", "a block"],
)
def test_a_value_of_several_lines_still_fits_its_place(body, value):
    theirs = "#cloud-config\n" + body
    after = yaml.safe_load(filled_in(rendered("cloud-init", theirs), x=value))
    for key, expected in yaml.safe_load(filled_in(theirs, x=value)).items():
        is_ours_too = key == "bootcmd"
        assert (after[key][-len(expected) :] if is_ours_too else after[key]) == expected


UNIT = "[Service]\nExecStart=/usr/local/bin/k3s \\\n  agent\n"
UNIT_PATH = "/etc/systemd/system/node.service"


@pytest.mark.parametrize(
    ("theirs", "unit"),
    [
        (f"#!/bin/sh\ncat >{UNIT_PATH} <<E\n{UNIT}E\n", "node"),
        ("#!/bin/sh\nINSTALL_K3S_NAME='edge' sh install.sh\n", "k3s-edge"),
        (yaml.safe_dump({"write_files": [{"path": UNIT_PATH, "content": UNIT}]}), "node"),
        (
            f"write_files:\n- encoding: b64\n  path: {UNIT_PATH}\n"
            f"  content: {base64.b64encode(UNIT.encode()).decode()}\n",
            "node",
        ),
    ],
)
def test_an_agent_unit_with_another_name_is_hooked(theirs, unit):
    hook = f"/etc/systemd/system/{unit}.service.d/{DROP_IN}"
    assert hook in written(rendered("cloud-init", theirs))


def test_a_unit_whose_name_is_not_known_yet_is_reported():
    theirs = "#!/bin/sh\nINSTALL_K3S_NAME=${name} sh install.sh\n"
    _, findings = with_findings("cloud-init", theirs)
    assert "k3s-${name}.service" in findings["unit-not-hooked"].message
    assert "unit-not-hooked" not in with_findings("cloud-init", theirs, units=("k3s-a",))[1]


def test_the_advice_for_a_name_with_a_variable_works():
    theirs = case("unit-variable.yaml.tftpl")
    fix = with_findings("cloud-init", theirs)[1]["unit-not-hooked"].fix
    assert "${" not in fix and "fill that in first" in fix and "`--unit`" in fix
    for base, options in ((filled_in(theirs, site="a"), {}), (theirs, {"units": ["k3s-a"]})):
        text, findings = with_findings("cloud-init", base, **options)
        assert HOOK.replace("rke2-agent", "k3s-a") in written(text)
        assert "unit-not-hooked" not in findings


@pytest.mark.parametrize("format_", ["cloud-init", "butane", "ignition", "capi"])
def test_a_kickstart_file_is_of_no_format_and_its_way_is_the_package(format_):
    said = refusal(format_, case("kickstart.ks") + "%post\necho ${HOME}\n%end\n")
    assert "it is no " in said and "install the package" in said
    assert "template" not in said and "Start it with" not in said


@pytest.mark.parametrize(
    ("format_", "theirs", "way"),
    [
        ("butane", case("template-refused.bu"), "ignition.config.merge"),
        ("ignition", '{"ignition": {"version": "3.3.0"}, @MORE@}', "ignition.config.merge"),
        ("cloud-init", "#cloud-config\nruncmd: [a]\n<%= more %>\n", "render boothook"),
        ("capi", "kind: RKE2Config\n@@SPEC@@\n", "helm template"),
    ],
)
def test_a_template_is_called_one_whatever_fills_it_in(format_, theirs, way):
    said = refusal(format_, theirs)
    assert "it is a template" in said and way in said and "Correct the file" not in said


@pytest.mark.parametrize(
    ("theirs", "said"),
    [
        (case("k3s-node.bu"), "render butane"),
        ('{"ignition": {"version": "3.3.0"}}', "render ignition"),
        (case("capi-k3s.yaml"), "render capi"),
        ("#cloud-config\nautoinstall: {version: 1}\n", "autoinstall.user-data"),
        ("#cloud-config\nk3s-agent: {enabled: true}\n", "Kairos"),
        (base64.encodebytes(case("user-data.sh").encode()), "base64 -d"),
        (gzip.compress(b"#!/bin/sh\n")[:-9], "gzip data is damaged"),
        (gzip.compress(bytes(9 << 20)), "more than 8 MiB"),
        ("{%- set a = 1 %}\n#cloud-config\n", "Remove the `-`"),
        ("#!/bin/sh\n{% if a %}\nb\n{%- endif -%}\n", "Remove the `-`"),
        ("#jinja2: trim_blocks: False\n#cloud-config\na: b\n", "put the line back"),
        ("echo no first line\n", "`#cloud-config` or `#!`"),
        ("#cloud-config\na: [\n", "line 3"),
        ('Content-Type: multipart/mixed; boundary="b"\n\n--c\n', "no part starts with"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_what_cloud_init_would_not_run_is_refused_by_name(theirs, said):
    assert said in refusal("cloud-init", theirs)


@pytest.mark.parametrize(
    ("filler", "fix"),
    [("a" * 16384, "gzip"), (random.Random(0).randbytes(20000).hex(), "#include")],
    ids=["packs", "does not pack"],
)
def test_output_over_16_kib_is_reported(filler, fix):
    text, findings = with_findings("cloud-init", f"#!/bin/sh\n# {filler}\n")
    assert f"{len(text)} bytes" in findings["user-data-large"].message
    assert fix in findings["user-data-large"].fix


@pytest.mark.parametrize("base", [None, "#!/bin/sh\n"])
def test_our_own_part_fits_in_16_kib(base):
    options = {**FETCHED, **OWN_SEED, "keep_in_firmware": True}
    assert with_findings("cloud-init", base, **options)[1] == {}


@pytest.mark.parametrize(
    "theirs",
    [
        "version: v1alpha1\nmachine:\n  network:\n    hostname: w1\n",
        "passwd:\n  users:\n    - name: core\n",
        "server: https://cp.example:6443\ntoken: abc\n",
    ],
)
def test_other_yaml_is_taken_for_a_cloud_config_only_with_a_warning(theirs):
    assert "another program" in with_findings("cloud-init", theirs)[1]["base-invalid"].fix
    assert "base-invalid" not in with_findings("cloud-init", f"{theirs}runcmd: [a]\n")[1]


def test_a_first_tag_does_not_make_a_file_cloud_inits():
    theirs = "{{ ansible_managed | comment }}\ntext\nzerombr\n%post\n#!/bin/sh\n%end\n"
    assert "it is no cloud-init file" in refusal("cloud-init", theirs)


@pytest.mark.parametrize(
    ("more", "options"),
    [("", {"bundle": "b.run"}), ("%{ if a ~}\n  - echo b\n%{ endif ~}\n", {})],
)
def test_our_bootcmd_entry_gives_way_when_the_script_moves_to_a_boothook(more, options):
    earlier = rendered("cloud-init", "#cloud-config\nruncmd:\n  - echo a\n")
    ours, theirs = parts(rendered("cloud-init", earlier + more, **options))
    assert ours[1].decode() == rendered("boothook", **options)
    assert b"nodepw" not in theirs[1] and b"  - echo a\n" in theirs[1]
    assert theirs[1].endswith(more.encode())


def test_lines_that_were_added_to_our_script_are_not_lost():
    said = refusal("cloud-init", rendered("boothook") + "echo mine >/etc/mine\n")
    assert "lines were added to the end of our script" in said


def test_a_carriage_return_in_a_template_stays_one():
    theirs = b'#!/bin/sh\nsed -i "s/\r//" $HOME/x\r\n'
    argv = [PROGRAM, "render", "cloud-init", "--base", "-"]
    assert theirs in subprocess.run(argv, input=theirs, capture_output=True, check=True).stdout
