"""Which name the node goes by. Pure."""

from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.records import (
    awaits_store,
    doubts_certificate,
    existing_id,
    trusted_certificate,
)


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


def is_real(name: str) -> bool:
    return names.is_valid(name) and not names.is_placeholder(name)


def choose_name(observation: Observation, record: Record) -> Naming:
    agent, policy = observation.agent, observation.setup.settings.name
    node_id = existing_id(observation, record)
    from_host = agent.name_source == "hostname"
    is_given = agent.name_source in ("flag", "config", "environment")
    present = observation.hostname.lower() if from_host else agent.given_name if is_given else ""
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
    # A recorded name would end the doubt, and the next drift would then hold the certificate's.
    may_record = is_ours and not is_doubted and not awaits_store(observation, record)
    findings = []
    full_name = agent.full_name(chosen, node_id or "<id>").lower()
    if drifted:
        findings.append(_drift(observation, registered_in_full, present, hold))
    elif certified and chosen == registered and full_name not in ("", registered_in_full):
        findings.append(renamed(registered_in_full, full_name))  # Its id came, went or changed.
    elif from_host and is_doubted:
        findings.append(_unconfirmed(observation.certified_name))
    if from_host or is_given:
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
    )


def _holds(policy: str, registered: str, present: str) -> bool:
    if policy != "auto":
        return policy == "always"
    return not is_real(present) or names.only_domain_differs(registered, present)


def renamed(old: str, new: str) -> Finding:
    old = old if names.is_valid(old) else "OLD-NAME"  # It goes into a command line.
    message = f"The node was {old} and will now register as {new}. The old Node remains."
    return warning("renamed", message, f"Once the new one is Ready: kubectl delete node {old}")


def _drift(observation: Observation, registered: str, present: str, hold: bool) -> Finding:
    agent, finding = observation.agent, renamed(registered, present)
    if not hold:
        return finding
    if agent.can_hold:
        message = f"The host name is now {present or 'unset'}; the node stays {registered}."
        fix = "None needed. To take the new name instead: nodepw-agent forget --name"
        return info("name-held", message, fix)
    variable = agent.profile.variable("NODE_NAME")
    how = f"give the kubelet --hostname-override=${{{variable}}}"
    how = "remove the empty `node-name`" if agent.profile.has_password else how
    return finding._replace(message=f"{finding.message} To have the name held, {how}.")


def _unconfirmed(certified: str) -> Finding:
    return warning(
        "name-unconfirmed",
        f"The kubelet's certificate is for {certified}, but no record shows that this machine is "
        "that node and not a clone of it. So that name is not held.",
        "If it is that node, give the host that name again.",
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
