"""What `cluster repair` is asked to do, from its arguments and the files that they name."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nodepw_agent import moved_names
from nodepw_agent.agent import names
from nodepw_agent.agent.inventory import read_inventory
from nodepw_agent.cluster.fleet import Fleet
from nodepw_agent.cluster.hashes_file import parse_whole_hash, read_hashes
from nodepw_agent.cluster.password_secrets import DISTROS
from nodepw_agent.cluster.secret_hash import SecretHash
from nodepw_agent.findings import Problem, usage
from nodepw_agent.seeds.argument import read_seed_argument


class RepairOrder(NamedTuple):
    """With neither hashes nor a fleet, the Secrets are to be deleted."""

    names: Sequence[str]
    hashes: Mapping[str, SecretHash]
    fleet: Fleet | None
    force: bool
    distro: str | None
    with_node_id: bool | None


def read_fleet(path: str | None, generation: int | None) -> Fleet | None:
    if path is not None:
        return Fleet(read_seed_argument(path), generation or 0)
    if generation is not None:
        raise usage("--generation means nothing without a fleet key.", "Add --fleet-key FILE.")
    return None


def read_request(
    nodes: Sequence[str],
    *,
    inventory: str | None,
    one_hash: str | None,
    hashes_file: str | None,
    fleet_key: str | None,
    generation: int | None,
    force: bool,
    distro: str | None,
    with_node_id: bool | None,
) -> RepairOrder:
    # Always `is None`: `--hash "$UNSET"` must not turn a replacement into a deletion.
    if sum(source is not None for source in (one_hash, hashes_file, fleet_key)) > 1:
        raise usage("--hash, --hashes and --fleet-key exclude each other.", "Give one of them.")
    if with_node_id is not None and fleet_key is None:
        raise usage("--with-node-id means nothing without a fleet key.", "Add --fleet-key FILE.")
    if distro not in (None, *DISTROS):
        raise usage(f"--distro must be {' or '.join(DISTROS)}.", "Or leave it out.")
    hashes = {} if hashes_file is None else read_hashes(hashes_file)
    listed = [] if inventory is None else read_inventory(inventory)
    wanted = list(dict.fromkeys([*_checked(nodes), *listed])) or list(hashes)
    if not wanted:
        raise usage("No node is named.", "Name the nodes, or give --inventory FILE.")
    if one_hash is not None:
        if len(wanted) > 1:
            raise usage("--hash is for one node.", "Give each its own with --hashes FILE.")
        hashes = {wanted[0]: parse_whole_hash(one_hash)}
    if hashes and (lacking := [name for name in wanted if name not in hashes]):
        raise Problem(
            "hashes-invalid",
            f"{hashes_file} has no hash for {', '.join(lacking)}.",
            "Add a line for each, or leave those nodes out.",
        )
    return RepairOrder(
        wanted, hashes, read_fleet(fleet_key, generation), force, distro, with_node_id
    )


def _checked(nodes: Sequence[str]) -> list[str]:
    for position, node in enumerate(nodes, 1):
        if not names.is_valid_in_any_case(node):
            raise usage(
                f"NODE number {position} is not a node name.",
                f"Use the name that `kubectl get nodes` shows: {names.NAME_RULE}.",
            )
        if any(node.endswith(f".node-password.{distro}") for distro in DISTROS):
            raise usage(f"{node} is a Secret's name.", "Give the node's name, without the suffix.")
    return [node.lower() for node in nodes]


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
