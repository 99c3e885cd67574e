"""Cluster API: the RKE2 and K3s bootstrap providers' resources, and ClusterClass patches."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nodepw_agent.config import CONFIG_DIRECTORY
from nodepw_agent.findings import Finding, Problem, info
from nodepw_agent.host.durability import BOOTHOOK_MARK
from nodepw_agent.host.yamltree import Mapping, Node, Sequence
from nodepw_agent.render import base, edit, script
from nodepw_agent.render.payload import Payload


class _Kind(NamedTuple):
    spec: tuple[str, ...]  # The keys that lead to `files` and the commands.
    commands: str


_SPEC, _TEMPLATE_SPEC = ("spec",), ("spec", "template", "spec")
_RKE2, _K3S, _K3S_SPEC = "preRKE2Commands", "preK3sCommands", "kthreesConfigSpec"
_KINDS = {
    "RKE2ConfigTemplate": _Kind(_TEMPLATE_SPEC, _RKE2),
    "RKE2ControlPlaneTemplate": _Kind(_TEMPLATE_SPEC, _RKE2),
    "RKE2Config": _Kind(_SPEC, _RKE2),
    "RKE2ControlPlane": _Kind(_SPEC, _RKE2),
    "KThreesConfigTemplate": _Kind(_TEMPLATE_SPEC, _K3S),
    "KThreesControlPlaneTemplate": _Kind((*_TEMPLATE_SPEC, _K3S_SPEC), _K3S),
    "KThreesConfig": _Kind(_SPEC, _K3S),
    "KThreesControlPlane": _Kind((*_SPEC, _K3S_SPEC), _K3S),
}
_BLANK: dict[str, object] = {
    "apiVersion": "bootstrap.cluster.x-k8s.io/v1beta1",
    "kind": "RKE2ConfigTemplate",
    "metadata": {"name": "nodepw-agent"},
}
_SCRIPT_FILE = f"{CONFIG_DIRECTORY}/add-hook.sh"
# Under Ignition the provider's script has `set -e`, so ours must not fail. The file goes, as it may
# hold a seed. So does the mark, which would say that cloud-init runs the script at every boot.
_COMMAND = f"sh {_SCRIPT_FILE} || true; rm -f {_SCRIPT_FILE} {BOOTHOOK_MARK}"
_FLATCAR = re.compile(r"""variant:\s*["']?flatcar""")
_PASTE = (
    "Put the output's `files` and `preRKE2Commands` first in the values that the chart copies to "
    "those keys. For K3s, the second key is `preK3sCommands`."
)
_TEMPLATE_FIX = (
    "Fill it in first, as with `helm template`, and give the result to --base.\n"
    f"Or, to keep using a Helm chart, render without --base. {_PASTE}"
)


def render_capi(payload: Payload, theirs: bytes | None) -> str:
    with base.reading_as("capi", theirs or b"", _TEMPLATE_FIX):
        documents = base.parse_yaml(theirs or b"") or [edit.mapping(_BLANK)]
        resources = list(_resources(documents))
        if not resources:
            raise base.Unmergeable("it has no document of `key: value` pairs")
        targets = [each for each in resources if base.text_at(each, "kind") in _KINDS]
        if not targets:
            raise _nothing_to_hook(resources)
        patches = list(_patch_definitions(resources))
        for resource in targets:
            kind = base.text_at(resource, "kind")
            patched = [each for _, each in patches if _selected_kind(each) == kind]
            lists = _renewed_lists(resource, _for_host(payload, [resource, *patched]), kind)
            edit.merge(resource, _nested(_KINDS[kind].spec, lists))
        for name, definition in patches:
            kind = _selected_kind(definition)
            hosts: list[Node] = [each for each in targets if base.text_at(each, "kind") == kind]
            hosts += [each for _, each in patches if _selected_kind(each) == kind]
            lists = _renewed_lists(definition, _for_host(payload, hosts), kind)
            _outlast(name, base.items_at(definition, "jsonPatches"), _KINDS[kind].spec, lists)
        # Only clusterctl expands the file itself. A `{{` in it is a string's own business.
        return edit.print_yaml(documents, theirs or b"", openers=("${",))


def how_to_apply(theirs: bytes | None) -> list[Finding]:
    """Whether applying the output replaces machines; without a base, where to paste it."""
    kinds = {base.text_at(each, "kind") for each in _resources(base.parse_yaml(theirs or b""))}
    if not kinds:
        message = "Without --base, this is a template for RKE2 workers, or text for a Helm chart."
        fix = f"{_PASTE} Changing a control plane's values starts a roll-out of its machines."
        return [info("capi-paste", message, fix)]
    if "ClusterClass" in kinds or any(kind.endswith("ControlPlaneTemplate") for kind in kinds):
        message = "Applying this starts a roll-out in every cluster of its ClusterClass."
    elif any(kind.endswith("ControlPlane") for kind in kinds):
        message = "Applying this to a running cluster starts a roll-out of its control plane."
    else:
        message = (
            "Applying this starts no roll-out, unless a ClusterClass uses it or you rename it: "
            "only machines that are made later get the hook."
        )
    return [info("capi-rollout", message, "The Helm chart hooks running machines in place.")]


def largest_user_data(output: str) -> str:
    """Of any one kind of machine, without what the provider adds, and with aliases expanded."""
    resources = list(_resources(base.parse_yaml(output.encode())))
    parts = [base.get(each, "spec") for each in resources if base.text_at(each, "kind") in _KINDS]
    parts += [definition for _, definition in _patch_definitions(resources)]
    return max((edit.to_yaml([each]) for each in parts if each), key=len)


def _resources(documents: list[Node]) -> Iterator[Mapping]:
    for each in documents:
        if base.text_at(each, "kind").endswith("List"):
            yield from _resources(base.items_at(each, "items"))
        elif isinstance(each, Mapping):
            yield each


def _nothing_to_hook(resources: list[Mapping]) -> Problem:
    groups = {base.text_at(each, "apiVersion").partition("/")[0] for each in resources}
    if groups & {"provisioning.cattle.io", "rke.cattle.io"}:
        cause = "it is a Rancher provisioning.cattle.io Cluster, whose machines Rancher sets up"
        fix = (
            "A machine pool gives each new machine a new name, so replacing one needs nothing.\n"
            "If hosts lose their password on a reboot, use `render cloud-init` on the pool's "
            "cloud-config. Before you re-image a custom node, delete its Machine in Rancher: see "
            "docs/guides.md."
        )
        return base.base_invalid(cause, fix)
    fix = "Give the file that has the RKE2 or K3s templates, with their ClusterClass if any."
    return base.base_invalid(f"it has none of {', '.join(_KINDS)}", fix)


def _for_host(payload: Payload, descriptions: list[Node]) -> Payload:
    """The RKE2 provider, too, tells Flatcar by this line in `additionalUserData`."""
    is_flatcar = any(_FLATCAR.search(text) for each in descriptions for text in base.texts(each))
    return payload.for_flatcar() if is_flatcar else payload


def _renewed_lists(theirs: Node, payload: Payload, kind: str) -> dict[str, list[object]]:
    """Our file and our command, by their lists' keys. An earlier script in `theirs` is replaced."""
    text = script.for_payload(payload)
    script.replace_earlier(theirs, text, payload)
    file = {"path": _SCRIPT_FILE, "owner": "root:root", "permissions": "0600", "content": text}
    return {"files": [file], _KINDS[kind].commands: [_COMMAND]}


def _nested(keys: tuple[str, ...], lists: dict[str, list[object]]) -> Mapping:
    value: dict[str, object] = dict(lists)
    for key in reversed(keys):
        value = {key: value}
    return edit.mapping(value)


def _patch_definitions(resources: list[Mapping]) -> Iterator[tuple[str, Node]]:
    """Those that change one of our kinds, each with its patch's name."""
    for resource in resources:
        if base.text_at(resource, "kind") == "ClusterClass":
            for patch in base.items_at(base.get(resource, "spec"), "patches"):
                for definition in base.items_at(patch, "definitions"):
                    if _selected_kind(definition) in _KINDS:
                        yield base.text_at(patch, "name"), definition


def _selected_kind(definition: Node) -> str:
    return base.text_at(base.get(definition, "selector"), "kind")


def _outlast(
    patch: str, operations: list[Node], spec: tuple[str, ...], lists: dict[str, list[object]]
) -> None:
    """Put our entries back wherever an operation replaces a list that holds them."""
    for index, operation in reversed(list(enumerate(operations))):
        path = base.text_at(operation, "path")
        keys, value = tuple(path.split("/")[1:]), base.get(operation, "value")
        if _would_hit_our_entry(operations[: index + 1], spec, lists):
            raise base.base_invalid(
                f"the ClusterClass patch `{patch}` would change an entry of ours, as those come "
                f"first: line {operation.line} has {path}",
                "Move the whole entry into the patch, and add it to a path that ends in `/-`.",
            )
        ours = lists.get(keys[-1]) if keys[:-1] == spec else None
        if ours is None and keys != spec[: len(keys)]:
            continue
        if ours is None and isinstance(value, Mapping):
            edit.merge(value, _nested(spec[len(keys) :], lists))
        elif ours and isinstance(value, Sequence):
            edit.merge(edit.mapping({keys[-1]: value}), edit.mapping({keys[-1]: ours}))
        elif ours and _always_gives_a_list(base.get(operation, "valueFrom")):
            # Cluster API allows only the first and the last place of a list in a path.
            added = [{"op": "add", "path": f"{path}/0", "value": each} for each in reversed(ours)]
            following = Sequence(operations[index + 1 :])
            edit.prepend(following, Sequence([edit.build(each) for each in added]))
            operations[index + 1 :] = following.items
        else:
            raise base.base_invalid(
                f"the ClusterClass patch `{patch}` would drop the hook: line {operation.line} "
                f"replaces or removes {path}",
                "Have it set just the list, with at least one entry that is always there (for "
                "commands, `- 'true'` will do). Or add each entry to a path that ends in `/-`.",
            )


def _would_hit_our_entry(
    operations: list[Node], spec: tuple[str, ...], lists: dict[str, list[object]]
) -> bool:
    """Whether the last one changes an entry by its number, other than one just put at the front."""
    steps = [(base.text_at(each, "op"), base.text_at(each, "path")) for each in operations]
    op, path = steps[-1]
    found = re.fullmatch(rf"(/{'/'.join(spec)}/(?:{'|'.join(lists)}))/(\d+)(/.*)?", path)
    if not found or (op == "add" and not found[3]):
        return False
    first = f"{found[1]}/0"
    moves = [step for step in steps[:-1] if f"{first}/".startswith(f"{step[1]}/")]
    return found[2] != "0" or moves[-1:] != [("add", first)]


def _always_gives_a_list(source: Node | None) -> bool:
    """A template that prints nothing gives null, and adding to that would fail."""
    template = re.sub(r"(?m)^[ \t]*#.*", "", base.text_at(source, "template"))
    depth = 0
    for token in re.finditer(r"\{\{-?\s*(if|range|with|end)\b|^[ \t]*(?:- |\[)", template, re.M):
        if not token[1] and depth == 0:
            return True
        depth += -1 if token[1] == "end" else 1 if token[1] else 0
    return bool(base.text_at(source, "variable"))
