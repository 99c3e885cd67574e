"""Our configuration, turned into stores and a seed."""

from nodepw_agent.config import Section, Settings, ignored_files, load_settings
from nodepw_agent.findings import Problem
from nodepw_agent.host.root import Root
from nodepw_agent.policy.observation import Setup
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES, Store
from nodepw_agent.stores.directory import DirectoryStore


def load_setup(root: Root) -> Setup:
    """An invalid configuration gives the default stores, no seed, and its problem."""
    try:
        return setup_from(root, load_settings(root))._replace(findings=tuple(ignored_files(root)))
    except Problem as problem:
        return setup_from(root, Settings())._replace(problem=problem, findings=(problem.finding,))


def retired_stores(root: Root, setup: Setup) -> list[Store]:
    """The defaults that `stores` has replaced. They may still hold this node's record."""
    in_use = {store.location for store in setup.stores}
    return [DirectoryStore(root, path) for path in DEFAULT_DIRECTORIES if path not in in_use]


def setup_from(root: Root, settings: Settings) -> Setup:
    if settings.seed:
        from nodepw_agent.seeds.seed import seed_from

        seed_from(settings.seed)
    if settings.stores is None:
        return Setup(settings, tuple(DirectoryStore(root, path) for path in DEFAULT_DIRECTORIES))
    stores: list[Store] = []
    for section in settings.stores:
        store = _store(root, section)
        if any(store.location == other.location for other in stores):
            raise section.invalid("type", "this store is listed twice", "Remove one.")
        stores.append(store)
    return Setup(settings, tuple(stores))


def _store(root: Root, section: Section) -> Store:
    if section.choice("type", ("dir", "tpm-nv"), "dir") == "dir":
        return DirectoryStore.from_settings(root, section)
    from nodepw_agent.stores.tpm_nv import NvStore

    return NvStore.from_settings(root, section)
