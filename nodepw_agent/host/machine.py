"""Which machine this is, and what it is called."""

import os

from nodepw_agent.host.root import Root

_PLACEHOLDER_UUID = "03000200-0400-0500-0006-000700080009"


def read_machine(root: Root) -> str:
    """Empty when unknown. Derived ids and TPM seeds depend on this rule, so it cannot change."""
    uuid = _trimmed(root.read_setting("/sys/class/dmi/id/product_uuid"))
    if is_real_uuid(uuid):
        return uuid
    return _trimmed(root.read_setting("/sys/firmware/devicetree/base/serial-number"))


def is_real_uuid(uuid: str) -> bool:
    """False for what firmware puts there when nobody has set one."""
    return uuid != _PLACEHOLDER_UUID and set(uuid) - {"-"} not in (set(), {"0"}, {"f"})


def read_hostname(root: Root) -> str:
    if not root.is_host:
        if root.exists("/proc/sys/kernel/hostname"):
            return root.read_setting("/proc/sys/kernel/hostname").strip()
        for line in root.read_setting("/etc/hostname").splitlines():
            if line.strip() and not line.lstrip().startswith("#"):
                return line.strip()
    return os.uname().nodename


def _trimmed(text: str) -> str:
    return text.strip(" \t\r\n\v\f\0").lower()
