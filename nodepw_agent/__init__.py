"""Keeps an RKE2 or K3s node's password, id and name the same."""

import sys

__version__ = "0.3.0"

TYPE_CHECKING = False  # As `typing` has it, without importing that for every command.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec


def moved_names(module: str) -> "Callable[[str], object]":
    """The `__getattr__` of a module that has lost a released name. See released/moved.py."""

    def find(name: str) -> object:
        if name.startswith("__"):  # The import system asks every module for `__path__`.
            raise AttributeError(name)
        from nodepw_agent.released.moved import find_name

        return find_name(module, name)

    return find


class _MovedModules:
    """Asked last, so only for a module that has no file."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if not name.startswith(f"{__name__}."):
            return None
        from nodepw_agent.released.moved import find_module

        return find_module(name)


sys.meta_path.append(_MovedModules)
