import ast
from graphlib import TopologicalSorter

import pytest

from tests.support.parts import REPOSITORY

PACKAGE = REPOSITORY / "nodepw_agent"
ROWS = [
    {"__main__", "cli"},
    {"render", "doctor", "pod"},
    {"cluster"},
    {"server"},
    {"node"},
    {"policy"},
    {"stores"},
    {"causes", "tables"},
    {"agent", "config"},
    {"host"},
    {"identity", "findings", "wording", "__init__"},
    {"__version__"},
]


def row(part):
    return next(number for number, parts in enumerate(ROWS) if part in parts)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(set().union(*ROWS) - ROWS[-1]))
def test_each_row_imports_only_from_rows_below_it(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    for path in files:
        for name in imports(path):
            if name.startswith("nodepw_agent.") and (other := name.split(".")[1]) != part:
                assert row(other) > row(part) or part in ("__main__", "__init__"), (path, name)


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
        if path.parent != PACKAGE  # Those two only find the others.
    }
    needs = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) > len(paths)


def test_there_is_one_child_process_runner_and_one_durable_writer():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert [name for name, text in sources.items() if "import subprocess" in text] == [
        "host/process.py"
    ]
    assert [
        name for name, text in sources.items() if "os.rename(" in text or "os.fsync(" in text
    ] == ["host/files.py"]


def test_no_two_types_share_a_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = [each.name for tree in trees for each in tree.body if isinstance(each, ast.ClassDef)]
    assert sorted(name for name in names if names.count(name) > 1) == []
