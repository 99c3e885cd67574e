"""The kinds of store, by the `type` that the configuration names them with."""

import os

from nodepw_agent.config import Section
from nodepw_agent.host import efi
from nodepw_agent.host.machine import is_container
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import seems_to_have_tpm
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES, Store
from nodepw_agent.stores.directory import DirectoryStore
from nodepw_agent.stores.firmware import DEFAULT_INDEX, EfiStore, NvStore

TYPES: dict[str, type[DirectoryStore | NvStore | EfiStore]] = {
    "dir": DirectoryStore,
    "tpm-nv": NvStore,
    "efi": EfiStore,
}


def store_from(root: Root, section: Section) -> Store:
    return TYPES[section.choice("type", TYPES, "dir")].from_settings(root, section)


def default_stores(root: Root) -> list[Store]:
    return [DirectoryStore(root, path) for path in DEFAULT_DIRECTORIES]


def firmware_stores(root: Root) -> list[Store]:
    """Those that this machine seems to have, the preferred one first. Starts no process."""
    stores: list[Store] = [NvStore(root, DEFAULT_INDEX)] if seems_to_have_tpm(root) else []
    stores += [EfiStore(root)] if efi.has_variables(root) else []
    return [] if stores and is_container(root) else stores


def hides_hosts_firmware(root: Root) -> bool:
    """Whether this is a container that sees a TPM, or our variable, and does not use it unasked."""
    return (seems_to_have_tpm(root) or root.exists(efi.FILE)) and is_container(root)


def store_at(root: Root, place: str) -> Store:
    """The store that `forget --store` names: a type, an NV index or a directory."""
    word = place.lower()
    if word in ("efi", efi.VARIABLE.lower()) or root.inside(place) == efi.FILE:
        return EfiStore(root)
    is_index = len(word) > 2 and word.startswith("0x") and not word[2:].strip("0123456789abcdef")
    if word == "tpm-nv" or is_index:
        return NvStore(root, int(word, 16) if is_index else DEFAULT_INDEX)
    return DirectoryStore(root, root.inside(os.path.abspath(place)))
