import base64

import pytest

from tests.support.node import CONFIG, SEED, SEED_PASSWORD, SEED_TEXT

CLEAN = "# ours\nstores:\n  - type: dir\n    path: /state\n\nname: always\ntimeout: 5\n"
AS_SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank-lines": lambda text: f"\n\n{text}\n  \n".encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", AS_SAVED)
def test_files_as_people_save_them_work_like_clean_ones(node, saved):
    node.write(CONFIG, AS_SAVED[saved](CLEAN))
    node.write(SEED, AS_SAVED[saved](SEED_TEXT.upper() + "\n"))
    assert node.ensure().codes == []
    assert node.record("/state/identity.json")["password"] == SEED_PASSWORD


@pytest.mark.parametrize(
    "encode", [base64.b64encode, lambda seed: base64.urlsafe_b64encode(seed)[:-1]]
)
def test_a_seed_in_base64_is_the_same_seed(node, encode):
    node.write(SEED, encode(bytes.fromhex(SEED_TEXT)))
    node.ensure()
    assert node.password == SEED_PASSWORD


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (SEED_TEXT + "0", "65 hex digits"),
        (f"seed: {SEED_TEXT}", "neither"),
        (b"\xff" * 32, "not text"),
        ("0" * 70000, "64 KiB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_seed_names_its_file_and_cause(node, content, cause):
    node.write(SEED, content)
    message = node.ensure(status=1).finding("seed-invalid")["message"]
    assert SEED in message and cause in message
    assert node.password is None


def test_a_later_top_level_key_replaces_an_earlier_one(node):
    node.write(CONFIG, "stores: [{type: dir, path: /a}]\nname: never")
    node.write(f"{CONFIG}.d/10.yaml", "stores: [{type: dir, path: /b}]")
    node.write(f"{CONFIG}.d/20.yaml", "stores: [{type: dir, path: /c}]")
    node.write(f"{CONFIG}.d/30.yaml.bak", "broken: [")
    node.ensure()
    assert [store["path"] for store in node.status().json["stores"]] == ["/c"]
    assert not node.path("/run/nodepw-agent").exists()


@pytest.mark.parametrize(
    ("text", "line", "cause", "fix"),
    [
        ("bind_to_machine: false", 1, "unknown key", "`bind-to-machine`"),
        ("heal: true\nname: alway", 2, "unknown value", "`always`"),
        ("timeout: 281", 1, "in range", "1 to 280"),
        ("timeout: 60s", 1, "in range", "no unit"),
        ("heal: maybe", 1, "neither true nor false", "true or false"),
        ("name: auto\nname: never", 2, "repeated", "line 1"),
        ("stores: /var", 1, "must be a list", "`- `"),
        ("stores:\n- type: dir\n  path: state", 3, "absolute", "/"),
        ("stores:\n- type: dir", 2, "`path` is missing", "path"),
        ("stores:\n- {type: dir, path: /a}\n- {type: dir, path: /a/}", 3, "twice", "Remove"),
        ("stores:\n- type: tpm-nv\n  index: 5", 3, "in range", "0x1000000"),
        (
            "stores:\n- path: /a\n  seal: {with: clevis, pin: tang, config: {url: u}}",
            3,
            "`thp`",
            "config",
        ),
        ("seed:\n  type: command\n  argv: curl x", 3, "list of words", "argv"),
        ("seed:\n  argv: [curl -H secret]", 2, "a blank", "each word"),
        ("seed:\n  type: tpm\n  scope: fleet", 3, "fleet key", "scope"),
        ("seed:\n  generation: 010", 2, "in range", "leading zero"),
        ("seed:\n\ttype: tpm", 2, "cannot start any token", "spaces"),
        ("name: auto\n---\nheal: false", 3, "second document", "---"),
        ("name:auto", 1, "must be a mapping", "space"),
    ],
)
def test_a_bad_setting_names_file_line_cause_and_fix(node, text, line, cause, fix):
    node.write(CONFIG, text)
    result = node.ensure(status=1)
    finding = result.finding("config-invalid")
    assert f"{CONFIG}, line {line}:" in finding["message"] and cause in finding["message"]
    assert fix in finding["fix"]
    assert (result.codes, node.password) == (["config-invalid"], None)


def test_a_dangling_configuration_is_not_taken_for_none(node):
    node.path(CONFIG).parent.mkdir(parents=True)
    node.path(CONFIG).symlink_to("/mnt/late/config.yaml")
    assert "dangling" in node.ensure(status=1).finding("config-invalid")["message"]


@pytest.mark.parametrize(
    "name", ["config.yml", "config.yaml.d/50.yml", "config.yaml.d/50.YAML", "config.yml.d/50.yml"]
)
def test_either_ending_is_read(node, name):
    node.write(CONFIG.replace("config.yaml", name), "stores: [{path: /state}]")
    assert node.ensure().codes == []
    assert node.record("/state/identity.json")["password"] == node.password


def test_where_both_exist_config_yaml_has_the_last_word(node):
    node.write(CONFIG.replace(".yaml", ".yml"), "stores: [{path: /old}]")
    node.write(CONFIG, "stores: [{path: /state}]")
    node.ensure()
    assert node.path("/state").exists() and not node.path("/old").exists()


def test_keep_in_firmware_names_its_three_values(node):
    node.write(CONFIG, "keep-in-firmware: Auto")
    assert node.ensure().codes == []
    node.write(CONFIG, "keep-in-firmware: always")
    assert "auto, true or false" in node.ensure(status=1).finding("config-invalid")["fix"]
