"""Step 2: which name? The operator's; else the host's, unless an old one is held."""

from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.policy.facts import Facts
from nodepw_agent.policy.outcome import Naming, Note
from nodepw_agent.policy.owner import Evidence, gather_evidence


class _OldName(NamedTuple):
    base: str = ""
    full: str = ""
    source: str = ""


def choose_name(facts: Facts, evidence: Evidence) -> Naming:
    agent, present = facts.agent, facts.present_name
    from_host = agent.name_source == "hostname"
    node_id = existing_id(facts, evidence, evidence.installation.id)
    old = _of_installation(facts, evidence, node_id)
    is_awaited = False
    if from_host and not old.base:
        old = _of_firmware(facts, evidence)
        needs_name = bool(old.base) or (
            agent.profile.has_password and names.is_placeholder(present)
        )
        # A node that has a password is never kept waiting.
        is_known = bool(evidence.installation.password) and evidence.installation.holds_name
        may_wait = not (facts.waited.for_name or facts.live.password or is_known)
        is_awaited = may_wait and needs_name and not names.is_real(present)
        old = _OldName() if is_awaited else old

    wanted = old.base if facts.would_hold(old.base, present) else present
    chosen = wanted if agent.can_hold else present
    is_disowned = agent.full_name(wanted, node_id) in evidence.disowned
    own = wanted if names.is_real(wanted) and not is_disowned else ""
    to_pin = own if from_host and facts.setup.settings.name != "never" else ""
    naming = Naming(present, chosen, *old, own, to_pin, is_awaited)

    naming = _with_change(facts, evidence, naming, node_id)
    if from_host and evidence.doubted and not old.base:
        naming = naming.noting(Note("name-unconfirmed", evidence.doubted))
    if from_host and names.is_placeholder(present):
        return naming if chosen != present else naming.noting(Note("name-placeholder", present))
    if (from_host or present) and not names.is_valid(present):
        return naming.noting(Note("name-invalid", present))
    return naming.noting(Note("name-foreign", present)) if is_disowned else naming


def stores_may_decide_name(facts: Facts) -> bool:
    """Whether a store that has not been read may hold a name that nothing else can."""
    if facts.agent.name_source != "hostname" or facts.setup.settings.name == "never":
        return False
    return not names.is_real(facts.present_name) or bool(gather_evidence(facts).doubted)


def existing_id(facts: Facts, evidence: Evidence, recorded: str) -> str:
    certified = names.split_id(evidence.certified)[1] if facts.agent.with_node_id else ""
    return facts.live.id or recorded or certified


def _of_installation(facts: Facts, evidence: Evidence, node_id: str) -> _OldName:
    """The record's name while the host has it. Else the certificate says what was registered."""
    agent = facts.agent
    recorded = evidence.installation.name if evidence.installation.holds_name else ""
    certified = names.without_id(evidence.certified, node_id, agent.with_node_id)
    if certified and (not recorded or recorded != facts.present_name):
        return _OldName(certified, evidence.certified, "certificate")
    full = evidence.certified if certified == recorded else agent.full_name(recorded, node_id)
    return _OldName(recorded, full or recorded, "record") if recorded else _OldName()


def _of_firmware(facts: Facts, evidence: Evidence) -> _OldName:
    """The name in configured firmware, if it would be held and the disk is not another node's."""
    if evidence.owner == "theirs" and facts.live.password:
        return _OldName()
    password = facts.live.password or evidence.installation.password
    for record in evidence.in_firmware[:1] if evidence.installation.holds_name else ():
        full = facts.agent.full_name(record.name, record.id) or record.name
        may_hold = facts.agent.can_hold and facts.would_hold(record.name, facts.present_name)
        if (
            may_hold
            and record.holds_name
            and password in ("", record.password)
            and full not in evidence.disowned
        ):
            return _OldName(record.name, full, "record")
    return _OldName()


def _with_change(facts: Facts, evidence: Evidence, naming: Naming, node_id: str) -> Naming:
    """Say that the name is held, or that it changes. The latter takes proof of having joined."""
    old, earlier_rename = naming.registered_in_full, evidence.installation.renamed_from
    new = facts.agent.full_name(naming.chosen, node_id or "<id>").lower()
    is_back = new == earlier_rename
    naming = naming._replace(renamed_from="" if is_back else earlier_rename)
    if naming.chosen != naming.present:
        return naming.noting(Note("name-held", old, naming.present))
    is_ours_to_keep = facts.agent.name_source == "hostname" or naming.chosen == naming.registered
    had_joined = old in (evidence.certified, facts.accepted_name)
    if not (old and new not in ("", old) and is_ours_to_keep and had_joined) or is_back:
        return naming
    old = earlier_rename or old
    is_meant = naming.own in ("", naming.chosen)
    naming = naming._replace(renamed_from=names.if_real(old))
    return naming.noting(Note("renamed" if is_meant else "name-not-holdable", old, new))
