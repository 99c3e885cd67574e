"""Which machine this is, and what it is called."""

import os
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from nodepw_agent.host.root import Root

_PLACEHOLDER_UUID = "03000200-0400-0500-0006-000700080009"
_KERNEL_HOSTNAME = "/proc/sys/kernel/hostname"
_FIRST_NAMESPACE = "uts:[4026531838]"  # The kernel fixes this number.
_CONTAINER_MARKS = ("/run/systemd/container", "/run/host/container-manager", "/run/.containerenv")
_INIT_VARIABLES = "/proc/1/environ"
_DMI_FIELDS = ("sys_vendor", "product_name", "product_family", "chassis_asset_tag")


class Hypervisor(NamedTuple):
    name: str
    dmi_mark: str
    when: str  # When it discards them. A guest cannot see whether its own VM is exempt.


_UNLESS_PERSISTENT = "at shutdown, unless the VM sets `persistent: true`"
_FICKLE = (
    Hypervisor("KubeVirt", "KubeVirt", _UNLESS_PERSISTENT),
    Hypervisor("Harvester", "Harvester", _UNLESS_PERSISTENT),
    Hypervisor("OpenShift Virtualization", "OpenShift Virtualization", _UNLESS_PERSISTENT),
    Hypervisor("OpenStack", "OpenStack", "at a rebuild, and before nova 33 at a stop"),
    Hypervisor("Azure", "7783-7084-3265-9085-8269-3286-77", "at a re-image"),
)


def read_machine(root: Root, swapped: bool = False) -> str:
    """Empty when unknown. Derived ids and TPM seeds depend on this rule, so it cannot change.

    With `swapped`, what it would be if the UUID were shown in the other byte order.
    """
    uuid = _trimmed(root.read_setting("/sys/class/dmi/id/product_uuid"))
    uuid = other_byte_order(uuid) if swapped else uuid
    if uuid != _PLACEHOLDER_UUID and not _is_blank(uuid):
        return uuid
    return _trimmed(root.read_setting("/sys/firmware/devicetree/base/serial-number"))


def is_real_uuid(uuid: str) -> bool:
    """False for what firmware puts there when nobody has set one, in either byte order."""
    return not same_machine(uuid, _PLACEHOLDER_UUID) and not _is_blank(uuid)


@cache  # Asked of every record, at each step of a decision.
def machine_id(machine: str) -> str:
    """Empty unless it tells this machine from others."""
    return machine if is_real_uuid(machine) else ""


def other_byte_order(uuid: str) -> str:
    """SMBIOS 2.6 reversed a UUID's first three fields, so a firmware update can change them."""
    fields = uuid.split("-")
    if [len(field) for field in fields] != [8, 4, 4, 4, 12]:
        return uuid
    swapped = ("".join(f[at : at + 2] for at in range(len(f) - 2, -1, -2)) for f in fields[:3])
    return "-".join([*swapped, *fields[3:]])


@cache
def same_machine(one: str, other: str) -> bool:
    return one in (other, other_byte_order(other))


def is_container(root: Root) -> bool:
    """A container sees its host's TPM, UEFI variables and UUID, as do all the others there."""
    if any(map(root.exists, _CONTAINER_MARKS)):
        return True
    if root.exists("/run/systemd/system"):  # systemd would have left the first of those marks.
        return False
    # An OS image that was built in Docker may keep /.dockerenv, so that counts only here.
    return root.exists("/.dockerenv") or "\0container=" in "\0" + root.read_setting(_INIT_VARIABLES)


def fickle_hypervisor(root: Root) -> Hypervisor | None:
    """The hypervisor, if it is one that may discard a VM's TPM state and UEFI variables."""
    about = " ".join(root.read_setting(f"/sys/class/dmi/id/{field}") for field in _DMI_FIELDS)
    return next((each for each in _FICKLE if each.dmi_mark.lower() in about.lower()), None)


def is_running(root: Root) -> bool:
    """False for an image, or a disk that is mounted on another system."""
    return root.is_host or root.exists(_KERNEL_HOSTNAME)


def read_hostname(root: Root) -> str:
    """The best guess. `visible_hostname` says whether it is more than that."""
    visible = visible_hostname(root)
    return visible if visible is not None else _static_hostname(root) or os.uname().nodename


def visible_hostname(root: Root) -> str | None:
    """None where the kernel would give us another's name: a pod's, or an image builder's."""
    if not is_running(root):
        return _static_hostname(root) or None
    if _has_own_hostname(root):
        return None
    return os.uname().nodename if root.is_host else root.read_setting(_KERNEL_HOSTNAME).strip()


def _has_own_hostname(root: Root) -> bool:
    """Whether we are in another UTS namespace than the node's init, as a pod is."""
    if root.is_host and "INVOCATION_ID" in os.environ:
        return False  # A sandboxed unit's namespace starts with a copy of the host's name.
    try:
        own = os.readlink("/proc/self/ns/uts")
        with suppress(PermissionError):
            return os.readlink(root.shown("/proc/1/ns/uts")) != own
    except OSError:
        return False
    # An unprivileged pod may not look at init. It has the node under --root, or a mark of its own.
    return own != _FIRST_NAMESPACE and (not root.is_host or "KUBERNETES_SERVICE_HOST" in os.environ)


def _static_hostname(root: Root) -> str:
    lines = (line.strip() for line in root.read_setting("/etc/hostname").splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def _is_blank(uuid: str) -> bool:
    return set(uuid) - {"-"} in (set(), {"0"}, {"f"})


def _trimmed(text: str) -> str:
    return text.strip(" \t\r\n\v\f\0").lower()
