"""What `cluster repair` is asked to do."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names
from nodepw_agent.cluster.fleet import Fleet
from nodepw_agent.cluster.secret_hash import SecretHash


class RepairOrder(NamedTuple):
    """With no hashes, no fleet and no `from_node`, the Secrets are to be deleted."""

    names: Sequence[str]
    hashes: Mapping[str, SecretHash]
    fleet: Fleet | None
    force: bool
    distro: str | None
    with_node_id: bool | None
    from_node: bool = False


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
