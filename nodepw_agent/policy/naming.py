"""Step 2: which name? The operator's; else the host's, unless an old one is held."""

from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.outcomes import Naming, Note
from nodepw_agent.policy.witnesses import Witnesses, hear_witnesses


class _OldName(NamedTuple):
    base: str = ""
    full: str = ""
    source: str = ""


def choose_name(seen: Observation, past: Witnesses) -> Naming:
    agent, present = seen.agent, seen.present_name
    from_host = agent.name_source == "hostname"
    node_id = existing_id(seen, past, past.installation.id)
    old = _of_installation(seen, past, node_id)
    is_awaited = False
    if from_host and not old.base:
        old = _of_board(seen, past)
        needs_name = bool(old.base) or (
            agent.profile.has_password and names.is_placeholder(present)
        )
        # A node that has a password is never kept waiting.
        is_known = bool(past.installation.password) and past.installation.holds_name
        may_wait = not (seen.waited.for_name or seen.live.password or is_known)
        is_awaited = may_wait and needs_name and not names.is_real(present)
        old = _OldName() if is_awaited else old

    wanted = old.base if seen.would_hold(old.base, present) else present
    chosen = wanted if agent.can_hold else present
    is_disowned = agent.full_name(wanted, node_id) in past.disowned
    own = wanted if names.is_real(wanted) and not is_disowned else ""
    to_pin = own if from_host and seen.setup.settings.name != "never" else ""
    naming = Naming(present, chosen, *old, own, to_pin, is_awaited)

    naming = _with_change(seen, past, naming, node_id)
    if from_host and past.doubted and not old.base:
        naming = naming.noting(Note("name-unconfirmed", past.doubted))
    if from_host and names.is_placeholder(present):
        return naming if chosen != present else naming.noting(Note("name-placeholder", present))
    if (from_host or present) and not names.is_valid(present):
        return naming.noting(Note("name-invalid", present))
    return naming.noting(Note("name-foreign", present)) if is_disowned else naming


def is_at_stake(seen: Observation) -> bool:
    """Whether a store that has not been read may hold a name that nothing else can."""
    if seen.agent.name_source != "hostname" or seen.setup.settings.name == "never":
        return False
    return not names.is_real(seen.present_name) or bool(hear_witnesses(seen).doubted)


def existing_id(seen: Observation, past: Witnesses, recorded: str) -> str:
    certified = names.split_id(past.certified)[1] if seen.agent.with_node_id else ""
    return seen.live.id or recorded or certified


def _of_installation(seen: Observation, past: Witnesses, node_id: str) -> _OldName:
    """The record's name while the host has it. Else the certificate says what was registered."""
    agent = seen.agent
    recorded = past.installation.name if past.installation.holds_name else ""
    certified = names.without_id(past.certified, node_id, agent.with_node_id)
    if certified and (not recorded or recorded != seen.present_name):
        return _OldName(certified, past.certified, "certificate")
    full = past.certified if certified == recorded else agent.full_name(recorded, node_id)
    return _OldName(recorded, full or recorded, "record") if recorded else _OldName()


def _of_board(seen: Observation, past: Witnesses) -> _OldName:
    """The board's last name, if it would be held and the installation is not another node's."""
    if past.owner == "theirs" and seen.live.password:
        return _OldName()
    password = seen.live.password or past.installation.password
    for record in past.board[:1] if past.installation.holds_name else ():
        full = seen.agent.full_name(record.name, record.id) or record.name
        may_hold = seen.agent.can_hold and seen.would_hold(record.name, seen.present_name)
        if (
            may_hold
            and record.holds_name
            and password in ("", record.password)
            and full not in past.disowned
        ):
            return _OldName(record.name, full, "record")
    return _OldName()


def _with_change(seen: Observation, past: Witnesses, naming: Naming, node_id: str) -> Naming:
    """Say that the name is held, or that it changes. The latter takes proof of having joined."""
    old, earlier_rename = naming.registered_in_full, past.installation.renamed_from
    new = seen.agent.full_name(naming.chosen, node_id or "<id>").lower()
    is_back = new == earlier_rename
    naming = naming._replace(renamed_from="" if is_back else earlier_rename)
    if naming.chosen != naming.present:
        return naming.noting(Note("name-held", old, naming.present))
    is_ours_to_keep = seen.agent.name_source == "hostname" or naming.chosen == naming.registered
    had_joined = old in (past.certified, seen.accepted_name)
    if not (old and new not in ("", old) and is_ours_to_keep and had_joined) or is_back:
        return naming
    old = earlier_rename or old
    code = "renamed" if naming.own in ("", naming.chosen) else "name-not-holdable"
    return naming._replace(renamed_from=old * names.is_real(old)).noting(Note(code, old, new))
