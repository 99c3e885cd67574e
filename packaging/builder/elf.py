"""The tree's binaries: the libraries that they need, their size, and whether old hosts load them.

This reads them with pyelftools, since a host's binutils know only its own processor.
"""

import io
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from builder.tools import BuildError, files_below

GLIBC_FLOOR = (2, 17)
# Taken from the host: glibc, and libgcc_s, which glibc itself needs to end a thread.
_HOST_LIBRARY = re.compile(r"(lib(c|m|dl|rt|util|pthread|gcc_s)|ld-linux[\w-]*)\.so\.\d")


def binaries(top: Path) -> list[Path]:
    return [path for path in files_below(top) if _is_elf(path)]


def copy_libraries(tree: Path, source: Path) -> None:
    """Copy from `source` all that the tree's binaries link against and the host does not have."""
    waiting = binaries(tree)
    while waiting:
        binary = waiting.pop()
        for name in _dynamic_entries(binary, "needed"):
            target = tree / "lib" / name
            if _HOST_LIBRARY.fullmatch(name) or target.exists():
                continue
            if not (source / name).exists():
                raise BuildError(f"{binary.name} needs {name}. Add its package in conda.py.")
            waiting.append(Path(shutil.copy(source / name, target)))


def strip(binary: Path) -> None:
    """Cut off the symbols and debugging data, which follow all that the loader maps."""
    data, parsed = binary.read_bytes(), _parsed(binary)
    end = max(each["p_offset"] + each["p_filesz"] for each in parsed.iter_segments())
    names = parsed.get_section(parsed["e_shstrndx"])
    kept = data[:end] + names.data()
    kept += bytes(-len(kept) % 8)
    names.header["sh_offset"] = end
    # A dropped section leaves an empty entry, as the others refer to each other by number.
    table = b"".join(
        parsed.structs.Elf_Shdr.build(names.header if each.name == names.name else each.header)
        if each.name == names.name or each["sh_flags"] & SH_FLAGS.SHF_ALLOC
        else bytes(parsed["e_shentsize"])
        for each in parsed.iter_sections()
    )
    parsed.header["e_shoff"] = len(kept)
    header = parsed.structs.Elf_Ehdr.build(parsed.header)
    binary.write_bytes(header + kept[len(header) :] + table)


def check(tree: Path) -> None:
    for binary in binaries(tree):
        for version in _glibc_versions(binary):
            # Named versions, such as GLIBC_ABI_DT_RELR, are all newer than 2.17.
            if not version[0].isdigit() or tuple(map(int, version.split("."))) > GLIBC_FLOOR:
                raise BuildError(f"{binary} needs glibc {version}. Pin a build for 2.17.")
        paths = [*_dynamic_entries(binary, "rpath"), *_dynamic_entries(binary, "runpath")]
        for directory in ":".join(paths).split(":"):
            if directory and not directory.startswith("$ORIGIN"):
                raise BuildError(f"{binary} loads libraries from {directory}. Pin another build.")


def _is_elf(path: Path) -> bool:
    with open(path, "rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _parsed(binary: Path) -> ELFFile:
    return ELFFile(io.BytesIO(binary.read_bytes()))


def _dynamic_entries(binary: Path, kind: str) -> Iterator[str]:
    for section in _parsed(binary).iter_sections():
        if isinstance(section, DynamicSection):
            yield from (getattr(tag, kind) for tag in section.iter_tags(f"DT_{kind.upper()}"))


def _glibc_versions(binary: Path) -> Iterator[str]:
    for section in _parsed(binary).iter_sections():
        if isinstance(section, GNUVerNeedSection):
            names = (each.name for _, needs in section.iter_versions() for each in needs)
            yield from (name.removeprefix("GLIBC_") for name in names if name.startswith("GLIBC_"))
