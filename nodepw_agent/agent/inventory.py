"""Lists of node names: one to a line, a table, or what kubectl or Ansible prints."""

import csv
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

import yaml

from nodepw_agent.agent import names
from nodepw_agent.findings import Problem
from nodepw_agent.host.text import decode
from nodepw_agent.host.yamltree import YamlError, parsed_documents

INVENTORY_LIMIT = 16 << 20

_Lines = list[tuple[int, str]]
# Headings of a column of names, in lower case and without blanks, - and _.
_NODE_HEADINGS = ("node", "nodes", "nodename", "nodenames")
_HEADINGS = (*_NODE_HEADINGS, "name", "names", "host", "hosts", "hostname", "hostnames", "fqdn")
_VM_HEADINGS = ("vm", "vmname", "virtualmachine", "guest", "instance")
# Alone on a line these are likely to be a node, so they are headings only before other columns.
_LAST_RESORT_HEADINGS = ("server", "servername", "machine", "machinename", *_VM_HEADINGS)
_LIKE_A_HEADING = re.compile(
    r"[\w .-]*(name|node|host|server|machine|worker|agent|vm|computer|instance|system|device)s?",
    re.I,
)
_LIKE_A_LOWER_CASE_HEADING = re.compile(
    r"[a-z ._-]+[ ._-]name|(server|machine|vm)name|(computer|instance|system|device)(s|name)?"
)
TOTAL = re.compile(r"\W*((grand|sub)[ -]?)?totals?(\W*|\W* .*)", re.I)
_KUBECTL_ROW = re.compile(r"(\S+)\s+(Ready|NotReady|Unknown)\b")
_ANSIBLE_COUNT = re.compile(r"hosts \((\d{1,9})\):")
_ONE_TO_A_LINE = "Put one name on each line"


def parse_inventory(data: bytes, where: str) -> list[str]:
    """Lower-case names, in the file's order."""
    first_lines: dict[str, int] = {}
    for number, entry in _entries(data, where):
        entry = re.sub(r"^nodes?/", "", entry)  # As `kubectl get nodes -o name` has them.
        if not names.is_valid_in_any_case(entry):
            raise _invalid(
                f"{where}, line {number}: {_shown(entry)} is not a node name.",
                f"{_ONE_TO_A_LINE}, or head their column `name`. A name is {names.NAME_RULE}.",
            )
        if (name := entry.lower()) in first_lines:
            raise _invalid(
                f"{where}, line {number}: {name} is a duplicate of line {first_lines[name]}.",
                "Remove one: two machines cannot share a name, whatever its case.",
            )
        first_lines[name] = number
    if not first_lines:
        raise _invalid(f"{where} lists no node.", f"{_ONE_TO_A_LINE}.")
    return list(first_lines)


def numbered_lines(data: bytes, where: str) -> Iterator[tuple[int, str]]:
    """Trimmed lines, without comments and blank ones."""
    for number, line in enumerate(_text(data, where).split("\n"), 1):
        if content := line.partition("#")[0].strip():
            yield number, content


def _entries(data: bytes, where: str) -> _Lines:
    """What stands for a name in the file, whatever its format, with the line that it is on."""
    text, lines = _text(data, where), list(numbered_lines(data, where))
    if not lines:
        return []
    if any(_ANSIBLE_COUNT.fullmatch(line) for _, line in lines):
        return _ansible_hosts(lines, where)
    if lines[0][1].startswith("{") or any(line.startswith("apiVersion:") for _, line in lines):
        return _node_objects(text, where)
    if all(rows := [_KUBECTL_ROW.match(line) for _, line in lines]):
        return [(number, row[1]) for (number, _), row in zip(lines, rows, strict=True) if row]
    if (column := name_column(text, where)) is not None:
        return column
    _refuse_ansible_inventory(lines, where)
    lines = [(number, re.sub(r'^"(.*)"$', r"\1", line)) for number, line in lines]
    (number, first), *rest = lines
    # kubectl's jsonpath prints them on one line. An address or a number there is another column.
    words = first.split()
    if not rest and all(names.is_valid(word) and word.strip("0123456789.") for word in words):
        return [(number, word) for word in words]
    if rest and _may_be_heading(first, [line for _, line in rest]):
        raise _invalid(
            f"{where}, line {number}: {_shown(first)} may be a heading or a node.",
            "If it is a heading, remove it. If it is a node, put `node/` before it.",
        )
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


def _ansible_hosts(lines: _Lines, where: str) -> _Lines:
    """`ansible-playbook --list-hosts` has a list for each play, and a host may be in several."""
    hosts: dict[str, int] = {}
    listed = set()
    for index, (number, line) in enumerate(lines):
        if count := _ANSIBLE_COUNT.fullmatch(line):
            following = lines[index + 1 : index + 1 + int(count[1])]
            if len(following) < int(count[1]):
                message = f"{where}, line {number}: fewer than {count[1]} hosts follow."
                raise _invalid(message, "Remove that line, or list the hosts again.")
            listed |= {number, *(number for number, _ in following)}
            hosts = hosts | {host: number for number, host in following if host not in hosts}
    about_plays = r"play$|playbook:|pattern:|\[WARNING\]"
    others = [each for each in lines if each[0] not in listed]
    added = [(number, line) for number, line in others if not re.match(about_plays, line)]
    return [*((number, host) for host, number in hosts.items()), *added]


def _node_objects(text: str, where: str) -> _Lines:
    """`kubectl get nodes -o json` or `-o yaml`. An entry's place stands in for its line."""
    is_json = text.lstrip().startswith("{")
    try:
        if not is_json:
            list(parsed_documents(text))  # It refuses what is too large or deep to load.
    except YamlError as failure:
        fix = "Use `kubectl get nodes -o name`, or `-o json`."
        raise _invalid(f"{where} cannot be read as YAML: {failure}.", fix) from None
    with suppress(
        yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError
    ):
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        listing = json.loads(text) if is_json else yaml.load(text, loader)
        items = listing.get("items", [listing])
        found = [item["metadata"]["name"] for item in items if item.get("kind", "Node") == "Node"]
        if len(found) == len(items) and all(isinstance(name, str) for name in found):
            return list(enumerate(found, 1))
    raise _invalid(
        f"{where} is JSON or YAML, but not a list of Nodes that can be read.",
        "Use `kubectl get nodes -o name`, or for Ansible: ansible all -i INVENTORY --list-hosts",
    )


def name_column(text: str, where: str) -> _Lines | None:
    """The names in a table, if the text has a header. Only a table of columns may have a title."""
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if _is_row(line)]
    for index, (_, header) in enumerate(lines[:10]):
        headings, delimiter = _headings(header), _delimiter(header)
        columns, is_table = _candidates(headings), len(headings) > 1
        below = [each for each in lines[index + 1 :] if each[1].strip() != header.strip()]
        is_title = is_table and below and _is_title(header.strip(), below[0][1])
        if columns and not is_title and (is_table or not index):
            cells = [(n, _cells(line, delimiter), f"{where}, line {n}") for n, line in below]
            cells = [each for each in cells if not _is_total(each[1], columns[0])]
            return [(n, _name_in(each, columns, headings, place)) for n, each, place in cells]
        if not is_table and names.is_valid(header.strip()):
            break  # A plain list has begun.
    return None


def _is_total(cells: list[str], column: int) -> bool:
    """A row that sums the others up has that word first, and no other name."""
    name = "".join(cells[column : column + 1])
    has_name = re.search("[a-zA-Z]", name) and not TOTAL.fullmatch(name)
    return not has_name and bool(TOTAL.fullmatch(next(filter(None, cells), "")))


def _is_title(line: str, following: str) -> bool:
    """`Node list` passes for a header. So does the row `master,node`, so the line's form counts."""
    if _delimiter(line):
        is_prose = sum(map(bool, _headings(line))) == 1
    else:
        is_prose = "  " not in line and (
            following.isupper() or line.lower() != line != line.upper()
        )
    return is_prose and bool(_candidates(_headings(following)))


def _delimiter(header: str) -> str:
    """Empty for columns that blanks keep apart."""
    row = header.partition(" #")[0]
    return max(",;\t|", key=row.count) if re.search(r"[,;\t|]", row.strip()) else ""


def _headings(line: str) -> list[str]:
    cells = _cells(line.partition(" #")[0], _delimiter(line))
    return [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]


def _is_row(line: str) -> bool:
    return bool(line.strip(' \t,;|"-:')) and not line.lstrip().startswith(("#", "sep="))


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            cells = [line]
        return [cell.partition(" #")[0].strip() for cell in cells]
    line = line.partition("#")[0].strip().strip('"')
    is_one_heading = re.sub(r"\s", "", line.lower()) in (*_HEADINGS, *_LAST_RESORT_HEADINGS)
    return [line] if is_one_heading else line.split() or [""]


def _candidates(headings: list[str]) -> list[int]:
    """The columns that may hold the names; none if it is a row of data, such as `w1,node`."""
    is_numbered = re.search(r"\d$", headings[0]) and headings[0] not in ("ipv4", "ipv6")
    if is_numbered or any(re.fullmatch(r"[\d.]+", each) for each in headings):
        return []
    if headings[:3] == ["name", "status", "roles"]:
        return [0]  # kubectl's own table, to which `-L` adds a column for any label.
    # In a hypervisor's list of VMs, `node` and `host` are what each VM runs on.
    rivals = ("name", *_VM_HEADINGS) if {*_NODE_HEADINGS, "host"} & set(headings) else ()
    for tier in (_NODE_HEADINGS, _HEADINGS):
        if set(tier) & set(headings):
            return [index for index, each in enumerate(headings) if each in (*tier, *rivals)]
    return [0] if len(headings) > 1 and headings[0] in _LAST_RESORT_HEADINGS else []


def _name_in(cells: list[str], columns: list[int], headings: list[str], place: str) -> str:
    if len(headings) == 1:
        return " ".join(cells)
    # With a cell missing or split, those to its right are under the wrong headings.
    if columns != [0] and (len(cells) > len(headings) or len(cells) <= columns[-1]):
        message = f"{place}: it has {len(cells)} columns, and the header has {len(headings)}."
        raise _invalid(message, "Correct that line, or make the names the first column.")
    if len({cells[column].lower() for column in columns}) > 1:
        either = " and ".join(f"`{headings[column]}`" for column in columns)
        message = f"{place}: {either} differ, and either could be the node's name."
        raise _invalid(message, "Head the right column `node`, and remove the other.")
    return cells[columns[0]]


def _refuse_ansible_inventory(lines: _Lines, where: str) -> None:
    """Groups, ranges and patterns are Ansible's to work out."""
    for kind, pattern in (("INI", r"\[[\w:-]+\]$|\S+\s+\w+=|\S*\[\w+:\w+"), ("YAML", r"hosts:")):
        if any(re.match(pattern, line) for _, line in lines):
            raise _invalid(
                f"{where} is an Ansible {kind} inventory.",
                f"Give the output of: ansible all -i {shlex.quote(where)} --list-hosts",
            )


def _text(data: bytes, where: str) -> str:
    try:
        return re.sub(r"\x1b\[[\d;]*m", "", decode(data))  # Without a terminal's colours.
    except ValueError as failure:
        raise _invalid(f"{where}: {failure}.", "Save it as UTF-8.") from None


def _invalid(message: str, fix: str) -> Problem:
    return Problem("inventory-invalid", message, fix)


def _shown(line: str) -> str:
    # A long line may be a key, in a file that was named by mistake.
    return ascii(line) if len(line) < 32 else ascii(line[:8]) + "..."
