"""Node names."""

import re

from nodepw_agent.findings import USAGE, Problem

_PLACEHOLDER_HOSTS = ("", "(none)", "localhost", "localhost4", "localhost6", "ip6-localhost")
_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_LONGEST = 253
NAME_RULE = "up to 253 letters, digits, hyphens and dots, with no hyphen at an end or by a dot"


def is_valid(name: str) -> bool:
    """Whether Kubernetes accepts it as a Node's name."""
    labels = name.split(".")
    return (
        len(name) <= _LONGEST
        and not name.strip("abcdefghijklmnopqrstuvwxyz0123456789-.")
        and all(label and label[0] != "-" and label[-1] != "-" for label in labels)
    )


def is_valid_in_any_case(name: str) -> bool:
    # Some letters outside ASCII, such as the Kelvin sign, turn into ASCII in lower case.
    return name.isascii() and is_valid(name.lower())


def checked(name: str) -> str:
    """A name from the command line, in lower case."""
    if not is_valid_in_any_case(name):
        message = f"{name[:_LONGEST]!r} is not a valid node name."
        raise Problem("name-invalid", message, f"Use {NAME_RULE}.", USAGE)
    return name.lower()


def is_placeholder(name: str) -> bool:
    return name.partition(".")[0] in _PLACEHOLDER_HOSTS


def is_real(name: str) -> bool:
    return is_valid(name) and not is_placeholder(name)


def if_real(name: str) -> str:
    return name if is_real(name) else ""


def as_yaml(name: str) -> str:
    """YAML would read 0123 or `no` as something else than text."""
    return name if name[0].isalpha() and name not in _YAML_WORDS else f'"{name}"'


def only_domain_differs(one: str, other: str) -> bool:
    if any(name.count(".") == 3 and name.replace(".", "").isdigit() for name in (one, other)):
        return False  # 10.0.0.1 and 10.0.0.2 are not one host in two domains.
    return one.partition(".")[0] == other.partition(".")[0]


def split_id(name: str) -> tuple[str, str]:
    """Split off what looks like an id that the agent made; else the id is empty."""
    match = re.fullmatch(r"(.+)-([0-9a-f]{8})", name)
    return (match[1], match[2]) if match else (name, "")


def without_id(full_name: str, node_id: str, with_node_id: bool) -> str:
    """The base name. An id that the operator chose may have any form."""
    if node_id and full_name.endswith(f"-{node_id.lower()}"):
        return full_name[: -len(node_id) - 1]
    return split_id(full_name)[0] if with_node_id else full_name
