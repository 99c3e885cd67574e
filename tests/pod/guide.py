"""Reading docs/fleet.md, so that tests can hold it to what really happens."""

import re

from tests.support.parts import REPOSITORY

PAGE = (REPOSITORY / "docs/fleet.md").read_text()


def commands():
    text = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S))
    return text.replace("\\\n", "").splitlines()


def sample(command):
    """What the page shows as the output of the one command that has these words."""
    (output,) = re.findall(
        rf"```console\n\$ [^\n]*{re.escape(command)}[^\n]*\n(.*?)```", PAGE, re.S
    )
    return output


def rows(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [
        line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")
    ]
