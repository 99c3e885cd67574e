"""The files that OKD's machine-config daemon owns. It degrades the node if one of them changes."""

import json

from nodepw_agent.agent.unit import LOCAL_UNITS
from nodepw_agent.findings import Problem
from nodepw_agent.host.root import Root

# The daemon's copy of the MachineConfig that is in force, which holds an Ignition config.
CURRENT_CONFIG = "/etc/machine-config-daemon/currentconfig"
_LIMIT = 1 << 26


def owned_by_machine_config(root: Root) -> set[str]:
    """Their paths. There are none on other hosts."""
    if (text := root.read(CURRENT_CONFIG, _LIMIT)) is None:
        return set()
    try:
        config = json.loads(text)["spec"]["config"] or {}
        paths = {file["path"] for file in (config.get("storage") or {}).get("files") or ()}
        for unit in (config.get("systemd") or {}).get("units") or ():
            path = f"{LOCAL_UNITS}/{unit['name']}"
            paths |= {f"{path}.d/{drop_in['name']}" for drop_in in unit.get("dropins") or ()}
            paths |= {path} if unit.get("contents") else set()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Problem(
            "io-error",
            f"{root.shown(CURRENT_CONFIG)} is not a MachineConfig, so it is not known which units "
            "the machine-config daemon owns.",
            "Try again when `oc get machineconfigpool` shows this node's pool as updated.",
        ) from None
    return paths
