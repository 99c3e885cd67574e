"""Users' files of nodes: the one reader of tables, and the inventories that it serves.

The header says what a column is. Cells are kept apart by commas, semicolons, tabs or bars, or by
blanks as kubectl prints them.
"""

import csv
import io
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import yaml

from nodepw_agent.agent import names
from nodepw_agent.findings import Problem
from nodepw_agent.host.text import decode
from nodepw_agent.host.yamltree import YamlError, parsed_documents

# Headings are compared in lower case, and without blanks, - and _.
_NODE_HEADINGS = ("node", "nodes", "nodename", "nodenames")
_HEADINGS = (*_NODE_HEADINGS, "name", "names", "host", "hosts", "hostname", "hostnames", "fqdn")
_VM_HEADINGS = ("vm", "vmname", "virtualmachine", "guest", "instance")
# Alone on a line these are likely to be a node, so they are headings only before other columns.
_LAST_RESORT_HEADINGS = ("server", "servername", "machine", "machinename", *_VM_HEADINGS)
_TOTAL = re.compile(r"\W*((grand|sub)[ -]?)?totals?(\W*|\W* .*)", re.I)
_MOST_TITLES = 10
_LONGEST_HEADER = 1 << 16


class Line(NamedTuple):
    number: int
    text: str

    @property
    def is_decoration(self) -> bool:
        """A comment, an empty row, a rule or fence of Markdown, or Excel's `sep=` line."""
        is_empty = not self.text.strip(' \t,;|"-:=+')
        return is_empty or self.text.lstrip().startswith(("#", "```", "sep="))


class TableRow(NamedTuple):
    number: int
    cells: list[str]


class NodeFile:
    """A user's file. It is read anew for each pass: a list of its lines could fill the memory."""

    def __init__(self, data: bytes, where: str, code: str) -> None:
        self.where, self._code = where, code
        try:
            self.text = re.sub(r"\x1b\[[\d;]*m", "", decode(data))  # Without a terminal's colours.
        except ValueError as failure:
            raise Problem(code, f"{where}: {failure}.", "Save it as UTF-8.") from None

    def all_lines(self) -> Iterator[Line]:
        numbered = enumerate(io.StringIO(self.text), 1)
        return (Line(number, text.rstrip("\n")) for number, text in numbered)

    def lines(self) -> Iterator[Line]:
        return (line for line in self.all_lines() if not line.is_decoration)

    def entries(self) -> Iterator[Line]:
        """The lines of a file that is no table, trimmed and without comments."""
        return (Line(number, text.partition("#")[0].strip()) for number, text in self.lines())

    def refusal(self, number: int | None, cause: str, fix: str) -> Problem:
        place = self.where if number is None else f"{self.where}, line {number}:"
        return Problem(self._code, f"{place} {cause}.", fix)

    def table(self) -> "NodeTable | None":
        """None unless a line heads a column of names, and has nothing but titles above it."""
        top = list(islice(self.lines(), _MOST_TITLES))
        # From below, because a title such as `Node list` would pass for a header too.
        for index, line in reversed(list(enumerate(top))):
            if len(line.text) <= _LONGEST_HEADER:
                table = NodeTable(self, line, titles=top[:index])
                if table.name_columns and all(table.has_title(each.text) for each in top[:index]):
                    return table
        return None


class NodeTable:
    def __init__(self, file: NodeFile, header: Line, titles: list[Line]) -> None:
        self._file, self.header, self.titles = file, header, titles
        text = header.text.partition(" #")[0]
        self._delimiter = (
            max(",;\t|", key=text.count) if re.search(r"[,;\t|]", text.strip()) else ""
        )
        self._header_cells = self._split(text)
        self.headings = [_heading(cell) for cell in self._header_cells]
        self.name_columns = _name_columns(self.headings)

    def has_title(self, text: str) -> bool:
        """Whether a line above the header cannot be a row or a header itself."""
        text = text.strip()
        if names.is_valid(text) or len(text) > _LONGEST_HEADER:
            return False
        if len(self.headings) == 1:  # Below a heading or a name, this header may be a node.
            is_sentence = bool(re.fullmatch(r"[A-Z][a-z0-9]+( [\w:-]+)+", text))
            return is_sentence and not _name_columns([_heading(text)])
        if self._delimiter:
            filled = [_heading(cell) for cell in self._split(text) if cell]
            spans_columns = len(filled) < sum(map(bool, self.headings))
            return len(filled) == 1 or (spans_columns and not _name_columns(filled))
        is_prose = self.header.text.isupper() or not (text.islower() or text.isupper())
        return is_prose and "  " not in text and text != self.header.text.strip()

    def rows(self) -> Iterator[TableRow]:
        """Without repeats of the header, as where two listings were joined."""
        below = islice(self._file.all_lines(), self.header.number, None)
        aligned = (self._aligned_row(line) for line in below if not line.is_decoration)
        rows = self._csv_rows(below) if self._delimiter else aligned
        return (row for row in rows if not self._repeats_header(row))

    def _repeats_header(self, row: TableRow) -> bool:
        is_as_long = len(row.cells) == len(self.headings)
        return is_as_long and list(map(_heading, row.cells)) == self.headings

    def is_total(self, row: TableRow) -> bool:
        """A row that sums the others up has that word first, and no other name."""
        column = self.name_columns[0]
        name = "".join(row.cells[column : column + 1])
        has_name = re.search("[a-zA-Z]", name) and not _TOTAL.fullmatch(name)
        return not has_name and bool(_TOTAL.fullmatch(next(filter(None, row.cells), "")))

    def name_in(self, row: TableRow) -> str:
        if len(self.headings) == 1:
            return " ".join(row.cells)
        name = self.cell_in(row, self.name_columns, "node")
        if _heading(name) == self.headings[self.name_columns[0]]:
            cause = f"`{name}` is the heading too, so line {self.header.number} may be a row"
            fix = f"Add a header that has `name`. For a node that is called so, write node/{name}."
            raise self._file.refusal(row.number, cause, fix)
        return name

    def cell_in(self, row: TableRow, columns: list[int], meaning: str) -> str:
        """Any of these columns could be meant, so they must agree."""
        count = len(row.cells)
        expected = max(index for index, heading in enumerate(self.headings, 1) if heading)
        # With a cell missing or split, those to its right are under the wrong headings.
        if columns != [0] and (any(row.cells[len(self.headings) :]) or count < expected):
            cause = f"it has {count} columns, and the header has {expected}"
            raise self._file.refusal(row.number, cause, "Correct that line.")
        values = [row.cells[column] for column in columns]
        if len({value.lower() for value in values}) > 1:
            either = " and ".join(f"`{self._header_cells[each].lower()}`" for each in columns)
            cause = f"{either} differ, and either could be the {meaning}"
            fix = f"Head the right column `{meaning}`, and remove the other."
            raise self._file.refusal(row.number, cause, fix)
        return values[0]

    def _split(self, text: str) -> list[str]:
        if self._delimiter:
            return _trimmed(next(self._reader(iter([text]))))
        text = text.strip().strip('"')
        if _heading(text) in (*_HEADINGS, *_LAST_RESORT_HEADINGS):
            return [text]
        # Where columns are aligned, a single blank is part of a heading: `Node Name`.
        cells = re.split(r" {2,}", text)
        return (
            cells if len(cells) > 1 and _name_columns(list(map(_heading, cells))) else text.split()
        )

    def _aligned_row(self, line: Line) -> TableRow:
        text = line.text.partition("#")[0].strip().strip('"')
        cells = re.split(r"\s{2,}", text, maxsplit=len(self.headings))
        # A row that is not aligned has a cell in each word. So has the first column in any case.
        is_by_word = len(cells) == 1 or self.name_columns == [0]
        if len(cells) != len(self.headings) and is_by_word:
            cells = text.split() or [""]
        return TableRow(line.number, cells)

    def _csv_rows(self, lines: Iterator[Line]) -> Iterator[TableRow]:
        numbers: list[int] = []  # Of the row in hand: a quoted cell may span several lines.

        def texts() -> Iterator[str]:
            for line in lines:
                if numbers or not line.is_decoration:  # Inside a quoted cell, every line counts.
                    numbers.append(line.number)
                    yield f"{line.text}\n"

        try:
            # An empty line at the end gives an empty row, unless an open quote swallows it.
            for cells in self._reader(chain(texts(), ["\n"])):
                if not cells:
                    return
                yield TableRow(first := numbers[0], _trimmed(cells))
                numbers.clear()
        except csv.Error:
            first = numbers[0]
        cause = "a quote is not closed, or a cell is too long"
        raise self._file.refusal(first, cause, "Correct that line.")

    def _reader(self, texts: Iterator[str]) -> Iterator[list[str]]:
        texts = (text.replace("\0", "\ufffd") for text in texts)  # Python 3.10's csv refuses NUL.
        return csv.reader(texts, delimiter=self._delimiter, skipinitialspace=True)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.partition(" #")[0].strip() for cell in cells]


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell.lower())


def _name_columns(headings: list[str]) -> list[int]:
    """The columns that may hold the names. A row with a number or a hash is data: it has none."""
    if not headings or any(re.fullmatch(r"[\d.]+|\$.*|.{80,}", each) for each in headings):
        return []
    if re.search(r"\d$", headings[0]) and headings[0] not in ("ipv4", "ipv6"):
        return []
    if headings[:3] == ["name", "status", "roles"]:
        return [0]  # kubectl's own table, to which `-L` adds a column for any label.
    # In a hypervisor's list of VMs, `node` and `host` are what each VM runs on.
    rivals = ("name", *_VM_HEADINGS) if {*_NODE_HEADINGS, "host"} & set(headings) else ()
    for tier in (_NODE_HEADINGS, _HEADINGS):
        if set(tier) & set(headings):
            return [index for index, each in enumerate(headings) if each in (*tier, *rivals)]
    return [0] if len(headings) > 1 and headings[0] in _LAST_RESORT_HEADINGS else []


# Inventories: one name to a line, a table, or what kubectl or Ansible prints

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
