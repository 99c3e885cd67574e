"""The workflow and every shell script pass their linters."""

import re

from tests.support.parts import REPOSITORY, need_programs, part, sh


def is_shell_script(path):
    with open(path, "rb") as stream:
        return path.suffix == ".sh" or re.match(rb"#!\S*[/ ](ba|da)?sh\b", stream.readline(100))


def test_shellcheck_passes_every_shell_script():
    need_programs("git")
    listing = sh(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY
    )
    # The tests' cases are users' files and earlier releases' outputs, kept as they were.
    paths = (REPOSITORY / name for name in listing.split("\0") if "/cases/" not in name)
    scripts = [path for path in paths if path.is_file() and is_shell_script(path)]
    assert {REPOSITORY / ".ci/run", REPOSITORY / "packaging/files/bundle.sh"} < set(scripts)
    assert sh(part("linters") / "bin/shellcheck", *scripts) == ""


def test_actionlint_passes_the_workflows():
    programs = part("linters") / "bin"
    workflows = list(REPOSITORY.glob(".github/workflows/*.yaml"))
    assert workflows
    assert sh(programs / "actionlint", "-shellcheck", programs / "shellcheck", *workflows) == ""
