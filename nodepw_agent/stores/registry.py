"""The kinds of store, by the `type` that the configuration names them with."""

from nodepw_agent.config import Section
from nodepw_agent.host.root import Root
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES, Store
from nodepw_agent.stores.directory import DirectoryStore

TYPES = ("dir", "tpm-nv", "efi")


def store_from(root: Root, section: Section) -> Store:
    kind = section.choice("type", TYPES, "dir")
    # Imported on demand: an unchanged boot's time is nearly all imports.
    if kind == "tpm-nv":
        from nodepw_agent.stores.tpm_nv import NvStore

        return NvStore.from_settings(root, section)
    if kind == "efi":
        from nodepw_agent.stores.efi import EfiStore

        return EfiStore.from_settings(root, section)
    return DirectoryStore.from_settings(root, section)


def default_stores(root: Root) -> list[Store]:
    return [DirectoryStore(root, path) for path in DEFAULT_DIRECTORIES]


def firmware_stores(root: Root) -> list[Store]:
    """Those that this machine seems to have, the preferred one first. Starts no process."""
    from nodepw_agent.host import efi
    from nodepw_agent.host.tpm import seems_to_have_tpm

    stores: list[Store] = []
    if seems_to_have_tpm(root):
        stores.append(store_at(root, "tpm-nv"))
    if efi.has_variables(root):
        stores.append(store_at(root, "efi"))
    return stores


def store_at(root: Root, place: str) -> Store:
    """The store that `forget --store` names: a type, an NV index or a directory."""
    import os

    from nodepw_agent.host import efi

    word = place.lower()
    if word in ("efi", efi.VARIABLE.lower()) or root.inside(place) == efi.FILE:
        from nodepw_agent.stores.efi import EfiStore

        return EfiStore(root)
    is_index = len(word) > 2 and word.startswith("0x") and not word[2:].strip("0123456789abcdef")
    if word == "tpm-nv" or is_index:
        from nodepw_agent.stores.tpm_nv import DEFAULT_INDEX, NvStore

        return NvStore(root, int(word, 16) if is_index else DEFAULT_INDEX)
    return DirectoryStore(root, root.inside(os.path.abspath(place)))
