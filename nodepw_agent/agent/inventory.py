"""Lists of node names, one to a line."""

from collections.abc import Iterator

from nodepw_agent.agent import names
from nodepw_agent.findings import Problem
from nodepw_agent.host.text import decode, read_argument

INVENTORY_LIMIT = 16 << 20


def read_inventory(path: str) -> list[str]:
    return parse_inventory(read_argument(path, INVENTORY_LIMIT), path)


def parse_inventory(data: bytes, where: str) -> list[str]:
    """Lower-case names, in the file's order."""
    first_lines: dict[str, int] = {}
    for number, line in numbered_lines(data, where):
        name = line.lower()
        if not names.is_valid_in_any_case(line):
            raise Problem(
                "inventory-invalid",
                f"{where}, line {number}: {_shown(line)} is not a node name.",
                f"Put one name on each line, with no quotes or columns: {names.NAME_RULE}.",
            )
        if first_lines.setdefault(name, number) != number:
            raise Problem(
                "inventory-invalid",
                f"{where}, line {number}: {name} is a duplicate of line {first_lines[name]}.",
                "Remove one: two machines cannot share a name, whatever its case.",
            )
    if not first_lines:
        raise Problem("inventory-invalid", f"{where} lists no node.", "Put one name on each line.")
    return list(first_lines)


def numbered_lines(data: bytes, where: str) -> Iterator[tuple[int, str]]:
    """Trimmed lines, without comments and blank ones."""
    try:
        text = decode(data)
    except ValueError as failure:
        raise Problem("inventory-invalid", f"{where}: {failure}.", "Save it as UTF-8.") from None
    for number, line in enumerate(text.split("\n"), 1):
        if content := line.partition("#")[0].strip():
            yield number, content


def _shown(line: str) -> str:
    # A long line may be a key, in a file that was named by mistake.
    return ascii(line) if len(line) < 32 else ascii(line[:8]) + "..."
