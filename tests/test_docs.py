"""The manual's references are checked against the program."""

import ast
import re
import shlex

import pytest
import typer

from nodepw_agent import config, findings
from nodepw_agent.cli.app import app
from nodepw_agent.host.root import Root
from nodepw_agent.node.observe import setup_from
from nodepw_agent.stores.record import decode
from nodepw_agent.stores.seeds import TYPES
from tests.support.node import run
from tests.support.parts import REPOSITORY

PATHS = {path.name: path for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]}
PAGES = {name: path.read_text() for name, path in PATHS.items()}
SOURCES = [ast.parse(path.read_text()) for path in REPOSITORY.glob("nodepw_agent/**/*.py")]
MAKERS = {"Finding", "Problem", "Skipped", "LockBusy", "info", "warning", "error"}


def command_paths(group=None, path=()):
    """Each command's options, by its words."""
    group = group or typer.main.get_command(app)
    if not hasattr(group, "commands"):
        return {
            path: {
                flag
                for option in group.params
                for flag in (*option.opts, *option.secondary_opts)
                if flag.startswith("-")
            }
        }
    below = (command_paths(command, (*path, name)) for name, command in group.commands.items())
    return {words: flags for each in below for words, flags in each.items()}


def blocks(language):
    return [
        block
        for text in PAGES.values()
        for block in re.findall(rf"```{language}\n(.*?)```", text, re.S)
    ]


@pytest.mark.parametrize("words", command_paths(), ids=" ".join)
def test_each_command_is_in_the_reference_with_its_flags_and_has_examples(words):
    name = " ".join(words)
    (row,) = re.findall(rf"^\| `{name}[` ].*", PAGES["commands.md"].partition("\n## ")[0], re.M)
    flags = {flag for flag in command_paths()[words] if flag.startswith("--")}
    shared = {"--context", "--kubeconfig"} if words[0] == "cluster" else {"--root", "--unit"}
    shared = set() if words[0] in ("render", "seed") else {*shared, "--json"}
    assert {*re.findall(r"--[a-z0-9-]+", row), *shared} == flags
    assert f".B {name}\n" in (REPOSITORY / "docs/nodepw-agent.1").read_text()
    assert f"nodepw-agent {name}" in run(*words, "--help").stdout.partition("Examples:")[2]


def test_each_command_line_in_the_manual_is_valid():
    known, checked = command_paths(), 0
    text = "\n".join(blocks("sh")).replace("\\\n", " ")
    text = re.sub(r"(?m)^helm .*", "", text)  # There, it is the name of the release.
    for line in re.findall(r"[\s(]nodepw-agent ([a-z][^|>);#\n]*)", text):
        words = shlex.split(line)
        flags = (
            known.get(tuple(words[:2])) if tuple(words[:2]) in known else known[tuple(words[:1])]
        )
        assert {word for word in words if word.startswith("-") and word != "-"} <= flags, line
        checked += 1
    assert checked > 20


def test_the_findings_reference_has_exactly_the_codes_in_use():
    calls = (node for tree in SOURCES for node in ast.walk(tree) if isinstance(node, ast.Call))
    made = {
        call.args[0].value
        for call in calls
        if getattr(call.func, "id", "") in MAKERS
        and call.args
        and isinstance(call.args[0], ast.Constant)
    }
    texts = {
        node.value for tree in SOURCES for node in ast.walk(tree) if isinstance(node, ast.Constant)
    }
    first_cells = re.findall(r"^\| (`.*?) \|", PAGES["findings.md"], re.M)
    listed = {"", *re.findall(r"`([a-z-]+)`", "".join(first_cells))}
    assert made - listed == set()
    assert listed - texts == set()


def test_the_exit_statuses_are_those_in_the_reference():
    statuses = {findings.FINE, findings.NEEDS_PERSON, findings.USAGE, findings.TRY_LATER}
    assert set(map(int, re.findall(r"^\| (\d+) \|", PAGES["commands.md"], re.M))) == statuses


def test_the_configuration_reference_has_every_key_and_its_examples_are_valid():
    page = PAGES["configuration.md"]
    calls = (node for tree in SOURCES for node in ast.walk(tree) if isinstance(node, ast.Call))
    allowed = [call.args for call in calls if getattr(call.func, "attr", "") == "allow"]
    keys = {key.value for keys in allowed for key in keys if isinstance(key, ast.Constant)}
    assert [word for word in (*config.KEYS, *keys, *TYPES) if f"`{word}`" not in page] == []
    examples = [
        block
        for block in blocks("yaml")
        if re.match(r"(#.*\n)*(stores|seed|name|keep-in-firmware):", block)
    ]
    assert len(examples) >= 3
    for example in examples:
        setup_from(Root(), config.parse_settings([("example", example.encode())]))


def test_the_record_in_the_format_page_is_a_valid_one():
    (example,) = re.findall(r"```json\n(.*?)```", PAGES["formats.md"], re.S)
    assert decode(example.encode()).password


def test_every_page_is_listed_and_every_link_leads_somewhere():
    unlisted = [name for name in PAGES if f"/{name})" not in PAGES["README.md"]]
    assert unlisted == ["README.md"]
    for path in (*PATHS.values(), REPOSITORY / "CONTRIBUTING.md", REPOSITORY / "SECURITY.md"):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", path.read_text()):
            assert (path.parent / target).exists(), (path.name, target)
    sources = "".join(path.read_text() for path in REPOSITORY.glob("nodepw_agent/**/*.py"))
    named = re.findall(r"docs/[\w/-]+\.md", sources)
    assert named and [page for page in named if not (REPOSITORY / page).exists()] == []


def test_help_lists_the_everyday_commands_first():
    listed = re.findall(r"(?m)^  (\w+)  ", run("--help").stdout.partition("Commands:")[2])
    assert listed[:4] == ["install", "status", "doctor", "cluster"] and listed[-1] == "seed"
    text = run("render", "--help").stdout.partition("Options:")[2]
    assert text.index("  --keep-in-firmware") < text.index("  --fleet-key")


def test_every_link_to_a_heading_finds_it():
    for name, text in PAGES.items():
        for page, anchor in re.findall(r"\]\((?:[\w.]+/)*([\w-]+\.md)?#([^)]+)\)", text):
            headings = re.findall(r"^#+ (.*)", PAGES[page or name], re.M)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, (name, page, anchor)


def test_every_finding_code_is_in_some_test():
    files = [*REPOSITORY.glob("tests/**/*.py"), *REPOSITORY.glob("tests/vectors/log-*.json")]
    tests = "".join(path.read_text() for path in files if path.name != "test_docs.py")
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", PAGES["findings.md"], re.M))
    assert [code for code in re.findall(r"`([a-z-]+)`", first_cells) if code not in tests] == []
