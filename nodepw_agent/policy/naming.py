"""Which name the node goes by."""

from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.ownership import awaits_store, doubts_certificate, trusted_certificate
from nodepw_agent.policy.records import existing_id


class Naming(NamedTuple):
    """Base names, without the id. An empty one is unknown."""

    present: str  # What the agent would use without us.
    chosen: str  # What it will use with the hook.
    registered: str
    registered_in_full: str  # With its id.
    registered_from: str
    to_record: str
    to_pin: str = ""
    findings: tuple[Finding, ...] = ()
    renamed_from: str = ""  # In full. Kept until an operator confirms the rename or undoes it.


def is_real(name: str) -> bool:
    return names.is_valid(name) and not names.is_placeholder(name)


def choose_name(observation: Observation, record: Record) -> Naming:
    agent, policy = observation.agent, observation.setup.settings.name
    node_id, present = existing_id(observation, record), observation.present_name
    from_host = agent.name_source == "hostname"
    registered, origin = record.name, "record" if record.name else ""
    certified = trusted_certificate(observation, record)
    certified_base = names.without_id(certified, node_id, agent.with_node_id)
    if certified and (present != registered or not present):
        registered, origin = certified_base, "certificate"
    registered_in_full = agent.full_name(registered, node_id) or registered
    registered_in_full = certified if certified_base == registered else registered_in_full

    drifted = from_host and bool(registered) and registered != present
    hold = drifted and is_real(registered) and _holds(policy, registered, present)
    wanted = registered if hold else present
    chosen = wanted if agent.can_hold else present
    is_disowned = agent.full_name(wanted, node_id) in record.disowned
    is_ours = is_real(wanted) and not is_disowned
    is_doubted = doubts_certificate(observation, record)
    # A record with a name marks the disk as ours, and the certificate would then be trusted.
    may_record = is_ours and not is_doubted and not awaits_store(observation, record)

    full_name = agent.full_name(chosen, node_id or "<id>").lower()
    id_changed = certified and chosen == registered and full_name not in ("", registered_in_full)
    is_back = bool(full_name) and full_name == record.renamed_from
    renamed_from, findings = "" if is_back else record.renamed_from, []
    if hold and agent.can_hold:
        findings.append(_held(registered_in_full, present))
    elif (drifted or id_changed) and not is_back:
        old = renamed_from or registered_in_full
        renamed_from = old if is_real(old) else ""
        finding = renamed(old, full_name, agent, node_id)
        findings.append(_not_holdable(agent, finding) if hold else finding)
    elif from_host and is_doubted:
        findings.append(_unconfirmed(observation.certified_name))
    if from_host or present:
        findings += _flaws(present, from_host, held=chosen != present, is_disowned=is_disowned)
    return Naming(
        present,
        chosen,
        registered,
        registered_in_full,
        origin,
        to_record=wanted if may_record else record.name,
        to_pin=wanted if is_ours and from_host and policy != "never" else "",
        findings=tuple(findings),
        renamed_from=renamed_from,
    )


def renamed(old: str, new: str, agent: Agent | None = None, node_id: str = "") -> Finding:
    old = old if names.is_valid(old) else "OLD-NAME"  # It goes into a command line.
    return warning(
        "renamed",
        f"The node was {old}, and registers as {new} now. The old Node remains.",
        f"If that is an accident, {_way_back(old, agent, node_id)}, and restart the agent.\n"
        f"If it is meant: nodepw-agent forget --name\n{old_node_advice(old, agent)}",
    )


def old_node_advice(old: str, agent: Agent | None) -> str:
    if agent and agent.is_server:
        return (
            f"Keep the Node {old} if this server runs etcd: deleting it would remove this "
            "server's own etcd member."
        )
    return (
        "Deleting an etcd server's old Node removes its etcd member. "
        f"For any other node, once the new Node is Ready: kubectl delete node {old}"
    )


def _way_back(old: str, agent: Agent | None, node_id: str) -> str:
    if agent and not agent.profile.has_password:
        return f"give the kubelet --hostname-override={old}"
    file = agent.profile.config_file if agent else "the agent's config.yaml"
    has_id = bool(agent and agent.with_node_id)
    # The agent adds the id to whichever name it is given.
    base_name = old.removesuffix(f"-{node_id.lower()}") if has_id else old
    # YAML would read 0123 or `no` as something else than text.
    is_plain = base_name[0].isalpha() and base_name not in _YAML_WORDS
    setting = f"`node-name: {base_name}`" if is_plain else f'`node-name: "{base_name}"`'
    return f"put {setting} in {file}" + (
        ", turn `with-node-id` off" * (has_id and base_name == old)
    )


_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


def _holds(policy: str, registered: str, present: str) -> bool:
    if policy != "auto":
        return policy == "always"
    return not is_real(present) or names.only_domain_differs(registered, present)


def _held(registered: str, present: str) -> Finding:
    message = f"The host name is now {present or 'unset'}; the node stays {registered}."
    return info("name-held", message, "To take the new name instead: nodepw-agent forget --name")


def _not_holdable(agent: Agent, finding: Finding) -> Finding:
    how = f"give the kubelet --hostname-override=${{{agent.profile.variable('NODE_NAME')}}}"
    how = "remove the empty `node-name`" if agent.profile.has_password else how
    return finding._replace(message=f"{finding.message} To have the name held, {how}.")


def _unconfirmed(certified: str) -> Finding:
    return warning(
        "name-unconfirmed",
        f"The kubelet's certificate is for {certified}, but no record shows that this machine is "
        "that node and not a clone of it. So that name is not held.",
        "If it is that node, give the host that name again, and restart the agent.",
    )


def _flaws(name: str, from_host: bool, held: bool, is_disowned: bool) -> list[Finding]:
    if from_host and names.is_placeholder(name):
        message = f"The host name is {name or 'unset'}, which other machines may have too."
        fix = "Give the host a name, or set `node-name` in the agent's configuration."
        return [] if held else [warning("name-placeholder", message, fix)]
    if not names.is_valid(name):
        fix = f"Use {names.NAME_RULE}."
        return [warning("name-invalid", f"{name[:253]!r} is not a valid node name.", fix)]
    if is_disowned:
        message = f"The name {name} came with another machine's disk, so it is not being held."
        fix = "Rename a clone. After a board swap, `nodepw-agent status` says how to claim it."
        return [info("foreign-identity", message, fix)]
    return []
