"""What the stores know, taken together. Pure."""

from nodepw_agent.agent import names
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation

_MOST_DISOWNED = 8


def stored_record(observation: Observation) -> Record:
    """This machine's record; a blank one if no store has any."""
    own = [
        (reading.record, reading.store.holds_history)
        for reading in observation.readings
        if reading.record and not observation.is_foreign(reading)
    ]
    own.sort(key=lambda each: (bool(each[0].password), each[0].serial, each[1]), reverse=True)
    records = [record for record, _ in own] or [Record()]
    best, others = records[0], records[1:]
    if own and not own[0][1]:  # The newest copy has no room for a standby, so another's counts.
        standbys = (other.standby for other in others if other.password == best.password)
        best = best._replace(standby=next(standbys, ""))
    best = best.with_earlier(*best.earlier, *(i for other in others for i in other.identities()))
    remembered = [name for record in records for name in record.disowned]
    # The newest record has the last word on which names are ours: `import` can claim one.
    ours = observation.agent.full_name(best.name, best.id)
    disowned = dict.fromkeys([*_foreign_names(observation, best), *remembered])
    kept = [name for name in disowned if name != ours and names.is_valid(name)]
    return best._replace(disowned=tuple(sorted(kept[:_MOST_DISOWNED])))


def trusted_certificate(observation: Observation, record: Record) -> str:
    """The name in the kubelet's certificate, unless that may have come with a cloned disk."""
    name = observation.certified_name
    return "" if name in record.disowned or doubts_certificate(observation, record) else name


def doubts_certificate(observation: Observation, record: Record) -> bool:
    """With no record to tell a clone by, only the host's own name can vouch for it."""
    settings, agent = observation.setup.settings, observation.agent
    could_hide = observation.clone_could_hide and settings.bind_to_machine and not record.name
    if observation.certified_name in record.disowned:
        return False
    if not (could_hide or awaits_store(observation, record)):
        return False
    node_id = observation.live.id or record.id
    base_name = names.without_id(observation.certified_name, node_id, agent.with_node_id)
    present = agent.given_name or observation.hostname.lower()
    return not (names.is_placeholder(base_name) or names.only_domain_differs(base_name, present))


def awaits_store(observation: Observation, record: Record) -> bool:
    """A store that we cannot read might show that this disk is another machine's."""
    can_tell = observation.setup.settings.bind_to_machine and bool(observation.machine)
    return can_tell and not record.name and bool(observation.unavailable)


def existing_id(observation: Observation, record: Record) -> str:
    if known := observation.live.id or record.id:
        return known
    if observation.agent.with_node_id:
        return names.split_id(trusted_certificate(observation, record))[1]
    return ""


def _foreign_names(observation: Observation, own: Record) -> list[str]:
    foreign = [r.record for r in observation.readings if r.record and observation.is_foreign(r)]
    found = [observation.agent.full_name(record.name, record.id) for record in foreign]
    found += [name for record in foreign for name in record.disowned]
    return [observation.certified_name, *found] if foreign and not own.name else found
