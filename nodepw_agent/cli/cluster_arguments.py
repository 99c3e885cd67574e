"""The `cluster` commands' arguments, and the files that they name. Judged before kubectl runs."""

import json
import os
import re
from collections.abc import Sequence

from nodepw_agent.agent import names
from nodepw_agent.agent.profiles import DISTROS
from nodepw_agent.cluster.fleet import Fleet
from nodepw_agent.cluster.hashes import SecretHash, parse_hashes, parse_whole_hash
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.model import parse_name
from nodepw_agent.cluster.plan import Choice, RepairOrder
from nodepw_agent.cluster.watch import MaxDown
from nodepw_agent.findings import Problem, usage
from nodepw_agent.host.text import decode, read_argument
from nodepw_agent.stores.seeds import read_seed_argument
from nodepw_agent.tables import INVENTORY_LIMIT, parse_inventory

_LEND_SECONDS = 60
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
# Besides its `stale_secrets`, what `doctor` calls a refusal that a new Secret may end.
_REFUSALS = ("corrupt-hash", "rejected-cause-unknown")


def open_cluster(context: str | None, kubeconfig: str | None) -> Kubectl:
    if kubeconfig is None:
        return Kubectl(context)
    # kubectl ignores an empty one, so `--kubeconfig "$UNSET"` would reach another cluster.
    if not kubeconfig:
        raise usage("--kubeconfig is empty.", "Name a file, or leave the option out.")
    path = os.path.expanduser(kubeconfig)  # A shell does not expand the ~ in --kubeconfig=~/file.
    if not os.path.isfile(path):  # kubectl would only complain that there is no context.
        why = "it is not a regular file" if os.path.exists(path) else "no such file"
        raise Problem(
            "kubeconfig-unusable",
            f"Cannot use the kubeconfig {path}: {why}.",
            "Name one file. A pipe will not do, since kubectl reads it more than once.",
        )
    return Kubectl(context, path)


def node_names(arguments: Sequence[str], *, or_secrets: bool = False) -> list[str]:
    """In lower case, each once. `node/NAME`, as `kubectl get -o name` prints it, will do."""
    found = []
    for position, argument in enumerate(arguments, 1):
        node = argument.removeprefix("node/")
        if not names.is_valid_in_any_case(node):
            raise usage(
                f"NODE number {position} is not a node name.",
                f"Use the name that `kubectl get nodes` shows: {names.NAME_RULE}.",
            )
        secret = parse_name(node.lower())
        if secret and not or_secrets:
            raise usage(f"{node} is a Secret's name.", f"Give the node's name: {secret.node}")
        found.append(secret.node if secret else node.lower())
    return list(dict.fromkeys(found))


def label_selector(selector: str | None) -> str:
    """The API server judges the syntax. To it an empty selector, as from `-l "$UNSET"`, is all."""
    if selector is not None and not selector.strip():
        raise usage("--selector is empty.", "Give labels, such as pool=a, or leave the option out.")
    return selector or ""


def read_choice(down_for: str | None, orphans: bool, selector: str | None) -> Choice | None:
    if down_for is None:
        if selector is not None:
            raise usage("--selector narrows the Nodes of --down-for.", "Add --down-for 10m.")
        return Choice(None, orphans) if orphans else None
    if not re.fullmatch(r"([0-9]{1,9}[hms])+", down_for):
        raise usage("--down-for is not a duration.", "Give it with its unit: 90s, 10m or 1h30m.")
    seconds = sum(int(n) * _SECONDS_IN[unit] for n, unit in re.findall(r"(\d+)(.)", down_for))
    return Choice(seconds, orphans, label_selector(selector))


def read_max_down(text: str | None) -> MaxDown | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})(%?)", text)
    if not match or (match[2] and int(match[1]) > 100):
        raise usage("--max-down is neither a count nor a share.", "Give one such as 3, or 40%.")
    return MaxDown(int(match[1]), bool(match[2]))


def check_watched_choice(choice: Choice | None) -> Choice:
    if not choice or not choice.down_for:
        raise usage("--watch needs a --down-for that is above zero.", "Add --down-for 10m.")
    if choice.orphans and choice.selector:
        raise usage(
            "A Secret with no Node has no labels, so --orphans would reach beyond --selector.",
            "Leave --orphans out. --watch takes the Secrets of the Nodes that it sees deleted.",
        )
    return choice


def read_lend_for(timeout: int | None, from_node: bool, choice: Choice | None) -> int:
    if choice and choice.down_for is not None:
        return _LEND_SECONDS if timeout is None else timeout
    if timeout is not None and not from_node:
        raise usage("--timeout is for --down-for or the pod of --from-node.", "Leave it out.")
    if timeout == 0:
        raise usage("--timeout 0 gives the pod of --from-node no time.", "Give it 60 or more.")
    return 0


def check_pod_options(from_node: bool, image: str | None, namespace: str | None) -> None:
    if not from_node and (image, namespace) != (None, None):
        raise usage(
            "--image and --namespace are for the pod of --from-node.",
            "Add --from-node, or leave them out. The Secrets are always in kube-system.",
        )
    if image is not None and not image.strip():
        raise usage("--image is empty.", "Name an image, or leave the option out.")
    if namespace is not None and not names.is_valid(namespace):
        raise usage("--namespace is not a namespace's name.", "See `kubectl get namespaces`.")


def read_hashes(path: str) -> dict[str, SecretHash]:
    return parse_hashes(_read(path), path)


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
    from_node: bool,
    choice: Choice | None,
    timeout: int | None,
    put_back: bool,
) -> RepairOrder:
    # Always `is None`: `--hash "$UNSET"` must not turn a replacement into a deletion.
    sources = sum(source is not None for source in (one_hash, hashes_file, fleet_key)) + from_node
    if put_back and (choice or sources or force):
        raise usage(
            "--put-back only puts back the Secrets that are lent.", "Give it only names and --yes."
        )
    if choice and (sources or force):
        raise usage(
            "--down-for and --orphans only delete Secrets, and never that of a Ready Node.",
            "Leave out --hash, --hashes, --fleet-key, --from-node and --force, or name the nodes.",
        )
    if sources > 1:
        raise usage(
            "--hash, --hashes, --fleet-key and --from-node exclude each other.", "Give one of them."
        )
    if with_node_id is not None and fleet_key is None:
        raise usage("--with-node-id means nothing without a fleet key.", "Add --fleet-key FILE.")
    if distro not in (None, *DISTROS):
        raise usage(f"--distro must be {' or '.join(DISTROS)}.", "Or leave it out.")
    hashes = {} if hashes_file is None else read_hashes(hashes_file)
    listed, is_doctors = ([], False) if inventory is None else _read_inventory(inventory)
    wanted = list(dict.fromkeys([*node_names(nodes), *listed])) or list(hashes)
    if not (wanted or choice or put_back):
        raise usage(
            "No node is named.", "Name the nodes, or give --inventory, --down-for or --orphans."
        )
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
    fleet = read_fleet(fleet_key, generation)
    order = RepairOrder(wanted, hashes, fleet, force, distro, with_node_id, from_node, choice)
    return order._replace(
        from_logs=frozenset(listed if is_doctors else ()),
        lend_for=read_lend_for(timeout, from_node, choice),
        put_back=put_back,
    )


def _read_inventory(path: str) -> tuple[list[str], bool]:
    """The names, and whether they are those that `doctor --json` found to be refused."""
    data = _read(path)
    try:
        found = json.loads(decode(data))
        refused = [name.lower() for name in found.get("stale_secrets", ())] + [
            each["node"].lower()
            for each in found["causes"]
            if each["code"] in _REFUSALS and each["severity"] != "info" and each["node"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return parse_inventory(data, path), False
    if valid := [name for name in refused if names.is_valid(name)]:
        return valid, True
    raise Problem(
        "inventory-invalid",
        f"{path} is doctor's output, and names no node that is still refused for its password.",
        "Run doctor without --json to see what it found. A server's log names the refused nodes.",
    )


def _read(path: str) -> bytes:
    return read_argument(path, INVENTORY_LIMIT)
