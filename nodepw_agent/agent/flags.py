"""The agent's command line, by the rules of Go's flag package."""

from collections.abc import Sequence

_SHORT = {"t": "token", "s": "server", "d": "data-dir", "c": "config"}
# A word after one of these is no value: it ends the flags.
_SWITCHES = (
    "with-node-id node-name-from-cloud-provider-metadata debug selinux docker rootless "
    "protect-kernel-defaults cluster-init cluster-reset secrets-encryption disable-agent "
    "disable-apiserver disable-apiserver-lb disable-cloud-controller disable-controller-manager "
    "disable-default-registry-endpoint disable-etcd disable-helm-controller disable-kube-proxy "
    "disable-network-policy disable-scheduler embedded-registry enable-pprof enable-servicelb "
    "etcd-disable-snapshots etcd-expose-metrics etcd-s3 etcd-s3-insecure etcd-s3-skip-ssl-verify "
    "etcd-snapshot-compress flannel-external-ip flannel-ipv6-masq nonroot-devices "
    "prefer-bundled-bin supervisor-metrics alsologtostderr"
)
TRUE = ("1", "t", "T", "true", "True", "TRUE")
_FALSE = ("0", "f", "F", "false", "False", "FALSE")


class Refused(ValueError):
    """The agent would not start. The text holds no value, which could be a token."""


def parse_flags(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Each flag as it was spelt, with its value, up to the first word that is no flag."""
    flags = []
    switches = _SWITCHES.split()
    pending = list(reversed(arguments))
    while pending and pending[-1].startswith("-") and pending[-1] not in ("-", "--"):
        name, equals, value = pending.pop().removeprefix("-").removeprefix("-").partition("=")
        if not name or name.startswith("-"):
            raise Refused("a setting's name starts with too many dashes")
        if not equals and name in switches:
            value = "true"
        elif not equals and pending and not pending[-1].startswith("--"):
            value = pending.pop()
        elif not equals and name in ("node-name", *_SHORT, *_SHORT.values()):
            if not pending:
                raise Refused(f"--{name} has no value")
            value = pending.pop()
        flags.append((name, value))
    return flags


def final_values(flags: Sequence[tuple[str, str]]) -> dict[str, str]:
    """By long name; the last one wins."""
    spelt = {name for name, _ in flags}
    for short, long in _SHORT.items():
        if short in spelt and long in spelt:
            raise Refused(f"both `{short}` and `{long}` are set, and they are one setting")
    for name, value in flags:
        if name in ("with-node-id", "node-name-from-cloud-provider-metadata"):
            parse_switch(name, value)
    return {_SHORT.get(name, name): value for name, value in flags}


def parse_switch(name: str, value: str) -> bool:
    if value not in TRUE + _FALSE:
        raise Refused(f"`{name}` must be true or false")
    return value in TRUE


def first_value(arguments: Sequence[str], *spellings: str) -> str:
    """The agent looks for its configuration flag this way, before it parses any other."""
    for index, argument in enumerate(arguments):
        name, equals, value = argument.partition("=")
        if name in spellings:
            return value if equals else "".join(arguments[index + 1 : index + 2])
    return ""
