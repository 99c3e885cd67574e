"""Our configuration, turned into stores and a seed."""

from contextlib import suppress

from nodepw_agent.config import Section, Settings, load_settings, salvage_settings
from nodepw_agent.findings import Problem
from nodepw_agent.host.root import Root
from nodepw_agent.policy.observation import Setup
from nodepw_agent.stores.base import Store
from nodepw_agent.stores.directory import DirectoryStore
from nodepw_agent.stores.registry import default_stores, firmware_stores, store_from


def load_setup(root: Root) -> Setup:
    """An invalid configuration gives what can be salvaged of it, no seed, and its problem."""
    try:
        return setup_from(root, load_settings(root))
    except Problem as problem:
        settings = salvage_settings(root)._replace(seed=None)
        setup = setup_from(root, settings._replace(stores=None))
        if stores := [store for each in settings.stores or () for store in _salvage(root, each)]:
            setup = setup._replace(settings=settings, stores=tuple(stores))
        return setup._replace(problem=problem)


def setup_from(root: Root, settings: Settings) -> Setup:
    if settings.seed is not None:
        _ = Setup(settings, ()).seed  # Only to check it.
    stores = default_stores(root) if settings.stores is None else []
    for section in settings.stores or ():
        store = store_from(root, section)
        if any(store.location == other.location for other in stores):
            raise section.invalid("type", "this store is listed twice", "Remove one.")
        stores.append(store)
    directories = (store for store in stores if isinstance(store, DirectoryStore))
    is_diskless = not any(store.may_last() for store in directories)
    setup = Setup(settings, tuple(stores), is_diskless=is_diskless)
    is_auto = settings.keep_in_firmware is None and settings.stores is None
    if settings.keep_in_firmware or (is_auto and is_diskless):
        return setup._replace(firmware=tuple(unconfigured_firmware(root, setup)))
    return setup


def retired_stores(root: Root, setup: Setup) -> list[Store]:
    """The defaults that `stores` has replaced. They may still hold this node's record."""
    return _not_in(setup, default_stores(root))


def unconfigured_firmware(root: Root, setup: Setup) -> list[Store]:
    """An earlier image may have left this node's record there."""
    return _not_in(setup, firmware_stores(root))


def _salvage(root: Root, section: Section) -> list[Store]:
    """A store to read, from an entry that may have a typo."""
    with suppress(Problem):
        return [store_from(root, section)]
    with suppress(Problem):
        return [DirectoryStore(root, section.path("path"))]
    return []


def _not_in(setup: Setup, stores: list[Store]) -> list[Store]:
    in_use = {store.location for store in (*setup.stores, *setup.firmware)}
    return [store for store in stores if store.location not in in_use]
