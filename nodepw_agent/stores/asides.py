"""Records that were displaced from a store, in files beside one another."""

from collections.abc import Callable, Mapping

from nodepw_agent.host import files
from nodepw_agent.identity import Record
from nodepw_agent.stores.base import Reading
from nodepw_agent.stores.record import RECORD_LIMIT


def read_all(file: str) -> dict[str, bytes]:
    """What was set aside from this file, by its own file, the oldest first."""
    found = ((each, files.read_file(each, RECORD_LIMIT)) for each in files.list_asides(file))
    return {each: data or b"" for each, data in found}


def superseded(reading: Reading, kept: Callable[[], Mapping[str, Record | None]]) -> str | None:
    """An earlier copy from the same machine, with no password or id that this one lacks."""
    if (new := reading.record) is None:
        return None
    for file, old in kept().items():
        if old and old.machine == new.machine and old.irreplaceable() <= new.irreplaceable():
            return file
    return None


def keep(file: str, reading: Reading, replacing: str | None) -> str:
    if replacing is None:
        return files.keep_aside(file, reading.data)
    if files.read_file(replacing, RECORD_LIMIT) != reading.data:
        files.write_file(replacing, reading.data)
    return replacing
