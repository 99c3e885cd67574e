"""Where each name that a release could be imported by is now.

Loaded only when an old path is asked for. A module that still exists, but has lost a name, ends
with `__getattr__ = moved_names(__name__)`.
"""

import importlib
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from nodepw_agent import moved_names

_PACKAGE = "nodepw_agent"

# A released module, and the modules that have its names now, in the order that they are tried.
HOMES: dict[str, tuple[str, ...]] = {
    "boot.board_swap": ("node.current",),
    "boot.creation": ("released.node",),
    "boot.current": ("node.current",),
    "boot.decide": ("policy.plan", "policy.records", "policy.decision"),
    "boot.derive": ("released.node",),
    "boot.forget": ("node.forget",),
    "boot.merge": ("policy.records", "policy.ownership"),
    "boot.naming": ("policy.naming",),
    "boot.rotation": ("node.rotation",),
    "boot.save": ("boot.store_findings",),
    "boot.status": ("node.status",),
    "boot.survival": ("node.survival",),
    "boot.transfer": ("node.transfer",),
    "cluster.advice": ("supervisor.advice",),
    "cluster.check": ("supervisor.check",),
    "cluster.endpoint": ("supervisor.endpoint",),
    "cluster.https": ("supervisor.https",),
    "cluster.server_errors": ("supervisor.server_errors",),
    "cluster.supervisor": ("supervisor.client",),
    "cluster.token": ("supervisor.token",),
    "cluster.trust": ("supervisor.trust",),
    "cluster.unattended": ("supervisor.unattended",),
    "cluster.verdict": ("supervisor.verdict",),
    "provision.install": ("released.node",),
}

RENAMED: dict[str, str] = {
    "boot.decide.decide": "policy.plan.make_plan",
    "boot.ensure.Outcome": "boot.ensure.HookResult",
    "cluster.repair.Outcome": "cluster.repair.RepairResult",
    "cluster.request.Request": "cluster.request.RepairOrder",
    "diagnose.verdicts.Verdict": "diagnose.verdicts.Conclusion",
    "provision.request.Request": "provision.request.RenderOptions",
    "seeds.base.Request": "released.node.SeedRequest",
}

# Names that have lost their last caller live on in these files, by the package that had them.
_WRAPPERS = {
    "agent": ("provision",),
    "cluster": ("supervisor", "cluster"),
    "diagnose": ("diagnose",),
    "provision": ("provision",),
}


def find_name(module: str, name: str) -> object:
    old = module.removeprefix(f"{_PACKAGE}.")
    if renamed := RENAMED.get(f"{old}.{name}"):
        home, _, new_name = renamed.rpartition(".")
        return getattr(importlib.import_module(f"{_PACKAGE}.{home}"), new_name)
    wrappers = (f"released.{area}" for area in _WRAPPERS.get(old.partition(".")[0], ()))
    for home in (*HOMES.get(old, ()), *(w for w in wrappers if find_spec(f"{_PACKAGE}.{w}"))):
        found = vars(importlib.import_module(f"{_PACKAGE}.{home}"))
        if name in found:
            return found[name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def find_module(module: str) -> ModuleSpec | None:
    is_moved = module.removeprefix(f"{_PACKAGE}.") in HOMES
    return ModuleSpec(module, _Forwarder()) if is_moved else None


class _Forwarder(Loader):
    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(f"{_PACKAGE}.")
        homes = (importlib.import_module(f"{_PACKAGE}.{home}") for home in HOMES[old])
        names = {name for home in homes for name in vars(home) if not name.startswith("_")}
        vars(module).update(__getattr__=moved_names(module.__name__), __all__=sorted(names))
