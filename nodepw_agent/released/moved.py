"""Where each name that a release could be imported by is now.

Loaded only when an old path is asked for. A module that still exists, but has lost a name, ends
with `__getattr__ = moved_names(__name__)`.
"""

import importlib
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from nodepw_agent import moved_names

_PACKAGE = "nodepw_agent"

# A released module, and the modules that have its names now, in the order that they are tried.
# Those in released/ have thin wrappers for names that have lost their last caller.
HOMES: dict[str, tuple[str, ...]] = {
    "agent.inventory": ("cli.render",),
    "boot.board_swap": ("node.current",),
    "boot.creation": ("released.decision",),
    "boot.current": ("node.current",),
    "boot.decide": ("released.decision", "node.current", "policy.saving"),
    "boot.derive": ("released.node",),
    "boot.forget": ("node.forget",),
    "boot.merge": ("released.decision",),
    "boot.naming": ("released.decision", "agent.names"),
    "boot.rotation": ("node.rotation",),
    "boot.save": ("boot.wording",),
    "boot.status": ("released.decision", "node.status"),
    "boot.survival": ("node.survival",),
    "boot.transfer": ("node.transfer",),
    "cluster.advice": ("supervisor.advice", "released.cluster"),
    "cluster.check": ("supervisor.check",),
    "cluster.endpoint": ("supervisor.endpoint",),
    "cluster.events": ("released.cluster",),
    "cluster.hashes_file": ("cli.cluster_arguments",),
    "cluster.https": ("supervisor.https",),
    "cluster.request": ("cli.cluster_arguments", "cluster.plan"),
    "cluster.server_errors": ("supervisor.server_errors", "released.cluster"),
    "cluster.supervisor": ("supervisor.client",),
    "cluster.token": ("supervisor.endpoint",),
    "cluster.trust": ("supervisor.trust",),
    "cluster.unattended": ("supervisor.unattended",),
    "cluster.verdict": ("supervisor.client",),
    "diagnose.tally": ("diagnose.host_names",),
    "host.yaml_flat": ("released.node",),
    "host.yaml_nodes": ("host.yamltree",),
    "provision.cloud_init": ("provision.capi",),
    "provision.install": ("released.node",),
    "provision.payload": ("released.provision",),
    "provision.render": ("released.provision",),
    "provision.request": ("released.provision",),
    "seeds.argument": ("seeds.base",),
    "seeds.command": ("seeds.sources",),
    "seeds.credential": ("seeds.sources",),
    "seeds.file": ("seeds.sources",),
    "seeds.tpm": ("seeds.sources",),
}

RENAMED: dict[str, str] = {
    "boot.ensure.Outcome": "boot.ensure.HookResult",
    "boot.naming.Naming": "released.decision.WordedNaming",
    "cluster.repair.Outcome": "cluster.repair.RepairResult",
    "cluster.request.Request": "cluster.plan.RepairOrder",
    "diagnose.verdicts.Verdict": "diagnose.verdicts.Conclusion",
    "provision.request.Request": "provision.request.RenderOptions",
    "seeds.base.Request": "released.node.SeedRequest",
}


def find_name(module: str, name: str) -> object:
    old = module.removeprefix(f"{_PACKAGE}.")
    if renamed := RENAMED.get(f"{old}.{name}"):
        home, _, new_name = renamed.rpartition(".")
        return getattr(importlib.import_module(f"{_PACKAGE}.{home}"), new_name)
    for home in HOMES.get(old, ()):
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
