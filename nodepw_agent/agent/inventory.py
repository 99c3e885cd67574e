"""Lists of node names: one to a line, a table, or what kubectl or Ansible prints."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import yaml

from nodepw_agent.agent import names
from nodepw_agent.agent.table import Line, NodeFile
from nodepw_agent.host.yamltree import YamlError, parsed_documents

INVENTORY_LIMIT = 16 << 20
_MOST_NODES = 100_000

_LIKE_A_HEADING = re.compile(
    r"[\w .-]*(name|node|host|server|machine|worker|agent|vm|computer|instance|system|device)s?",
    re.I,
)
_LIKE_A_LOWER_CASE_HEADING = re.compile(
    r"[a-z ._-]+[ ._-]name|(server|machine|vm)name|(computer|instance|system|device)(s|name)?"
)
_KUBECTL_ROW = re.compile(r"\S+\s+(Ready|NotReady|Unknown)\b")
_ANSIBLE_COUNT = re.compile(r"hosts \((\d{1,9})\):")
_ABOUT_PLAYS = re.compile(r"play$|playbook:|pattern:|\[WARNING\]")
_ANSIBLE_INVENTORIES = {"INI": r"\[[\w:-]+\]$|\S+\s+\w+=|\S*\[\w+:\w+", "YAML": r"hosts:"}
_ONE_TO_A_LINE = "Put one name on each line"


def parse_inventory(data: bytes, where: str) -> list[str]:
    """Lower-case names, in the file's order."""
    file = NodeFile(data, where, "inventory-invalid")
    first_lines: dict[str, int] = {}
    for number, entry in _entries(file):
        entry = re.sub(r"^nodes?/", "", entry)  # As `kubectl get nodes -o name` has them.
        if not names.is_valid_in_any_case(entry):
            fix = f"{_ONE_TO_A_LINE}, or head their column `name`. A name is {names.NAME_RULE}."
            raise file.refusal(number, f"{_shown(entry)} is not a node name", fix)
        if (name := entry.lower()) in first_lines:
            fix = "Remove one: two machines cannot share a name, whatever its case."
            raise file.refusal(number, f"{name} is a duplicate of line {first_lines[name]}", fix)
        first_lines[name] = number
        if len(first_lines) > _MOST_NODES:
            raise file.refusal(None, f"lists more than {_MOST_NODES:,} nodes", "Split it.")
    if not first_lines:
        raise file.refusal(None, "lists no node", f"{_ONE_TO_A_LINE}.")
    return list(first_lines)


def _entries(file: NodeFile) -> Iterable[Line]:
    """What stands for a name in the file, whatever its format."""
    if re.search(rf"(?m)^[ \t]*{_ANSIBLE_COUNT.pattern}", file.text):
        return _ansible_hosts(file)
    if file.text.lstrip().startswith("{") or re.search(r"(?m)^ *apiVersion:", file.text):
        return _node_objects(file)
    if all(_KUBECTL_ROW.match(text) for _, text in file.entries()):  # With --no-headers.
        return (Line(number, text.split(maxsplit=1)[0]) for number, text in file.entries())
    if table := file.table():
        rows = (row for row in table.rows() if not table.is_total(row))
        return (Line(row.number, table.name_in(row)) for row in rows)
    return _plain_list(file)


def _plain_list(file: NodeFile) -> list[Line]:
    entries = islice(file.entries(), _MOST_NODES + 1)
    lines = [Line(number, re.sub(r'^"(.*)"$', r"\1", text)) for number, text in entries]
    for kind, pattern in _ANSIBLE_INVENTORIES.items():
        # Groups, ranges and patterns are Ansible's to work out.
        if any(re.match(pattern, text[:1000]) for _, text in lines):
            fix = f"Give the output of: ansible all -i {shlex.quote(file.where)} --list-hosts"
            raise file.refusal(None, f"is an Ansible {kind} inventory", fix)
    (number, first), *rest = lines
    # kubectl's jsonpath prints them on one line. An address or a number there is another column.
    words = first.split(maxsplit=_MOST_NODES + 1)[: _MOST_NODES + 1]
    if not rest and all(names.is_valid(word) and word.strip("0123456789.") for word in words):
        return [Line(number, word) for word in words]
    if rest and _may_be_heading(first, [text for _, text in rest]):
        fix = "If it is a heading, remove it. If it is a node, put `node/` before it."
        raise file.refusal(number, f"{_shown(first)} may be a heading or a node", fix)
    return lines


def _may_be_heading(first: str, rest: list[str]) -> bool:
    """Whether the first line of a plain list stands out from the others as a heading does."""
    if first.startswith(("node/", "nodes/")):
        return False
    if first.isalpha() and first.isupper() and all(map(str.islower, rest)):
        return True
    if first.islower():
        return bool(_LIKE_A_LOWER_CASE_HEADING.fullmatch(first))
    has_its_like = any(line.isalpha() and not line.islower() for line in rest)
    return bool(_LIKE_A_HEADING.fullmatch(first)) and not has_its_like


def _ansible_hosts(file: NodeFile) -> Iterator[Line]:
    """`ansible-playbook --list-hosts` has a list for each play, and a host may be in several."""
    lines, seen = file.entries(), set()
    for line in lines:
        if count := _ANSIBLE_COUNT.fullmatch(line.text):
            for _ in range(int(count[1])):
                if not (host := next(lines, None)):
                    fix = "Remove that line, or list the hosts again."
                    raise file.refusal(line.number, f"fewer than {count[1]} hosts follow", fix)
                if host.text not in seen:
                    seen.add(host.text)
                    yield host
        elif not _ABOUT_PLAYS.match(line.text):
            yield line


def _node_objects(file: NodeFile) -> Iterator[Line]:
    """`kubectl get nodes -o json` or `-o yaml`. An entry's place stands in for its line."""
    is_json = file.text.lstrip().startswith("{")
    try:
        if not is_json:
            list(parsed_documents(file.text))  # It refuses what is too large or deep to load.
    except YamlError as failure:
        fix = "Use `kubectl get nodes -o name`, or `-o json`."
        raise file.refusal(None, f"cannot be read as YAML: {failure}", fix) from None
    with suppress(
        yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError
    ):
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        listing = json.loads(file.text) if is_json else yaml.load(file.text, loader)
        items = listing.get("items", [listing])
        found = [item["metadata"]["name"] for item in items if item.get("kind", "Node") == "Node"]
        if len(found) == len(items) and all(isinstance(name, str) for name in found):
            return (Line(place, name) for place, name in enumerate(found, 1))
    raise file.refusal(
        None,
        "is JSON or YAML, but not a list of Nodes that can be read",
        "Use `kubectl get nodes -o name`, or for Ansible: ansible all -i INVENTORY --list-hosts",
    )


def _shown(line: str) -> str:
    # A long line may be a key, in a file that was named by mistake.
    return ascii(line) if len(line) < 32 else ascii(line[:8]) + "..."
