"""The manual's sample output, to compare with what the program prints."""

import re

from tests.support.parts import REPOSITORY


def sample(page, containing):
    """The first block on the page that has this text."""
    blocks = re.findall(r"^ *```\w+\n(.*?)^ *```", (REPOSITORY / page).read_text(), re.S | re.M)
    return next(block for block in blocks if containing in block)


def output_of(page, command):
    """What a console block shows after `$ command`."""
    return sample(page, f"$ {command}\n").partition(f"$ {command}\n")[2].partition("\n$ ")[0]
