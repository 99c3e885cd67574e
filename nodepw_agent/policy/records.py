"""What the stores know, taken together."""

from nodepw_agent.agent import names
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.ownership import trusted_certificate

_MOST_DISOWNED = 8


def stored_record(observation: Observation) -> Record:
    """This machine's record; a blank one if no store has any."""
    own = [
        (record, reading.store.holds_history)
        for reading in observation.readings
        if (record := observation.own_record(reading))
    ]
    own.sort(key=lambda each: (bool(each[0].password), each[0].serial, each[1]), reverse=True)
    records = [record for record, _ in own] or [Record()]
    best, others = records[0], records[1:]
    if own and not own[0][1] and not best.standby:  # Firmware may have had no room for it.
        standbys = (other.standby for other in others if other.password == best.password)
        best = best._replace(standby=next(standbys, ""))
    best = best._replace(displaced=())
    best = best.with_earlier(*best.earlier, *(i for other in others for i in other.identities()))
    remembered = [name for record in records for name in record.disowned]
    # The newest record has the last word on which names are ours: `import` can claim one.
    ours = observation.agent.full_name(best.name, best.id)
    disowned = dict.fromkeys([*_foreign_names(observation, best), *remembered])
    kept = [name for name in disowned if name != ours and names.is_valid(name)]
    return best._replace(disowned=tuple(sorted(kept[:_MOST_DISOWNED])))


def needs_retired_stores(observation: Observation) -> bool:
    """Whether no configured store has a record, or could have one."""
    return not observation.unavailable and not any(each.record for each in observation.readings)


def needs_new_password(observation: Observation) -> bool:
    if not observation.agent.profile.has_password:
        return False
    return not observation.live.password and not stored_record(observation).password


def needs_last_resorts(observation: Observation) -> bool:
    """Whether the node has lost all that says who it is, or never had it."""
    if observation.agent.profile.has_password:
        return needs_new_password(observation)
    return not observation.certified_name and not stored_record(observation).name


def with_fallbacks(observation: Observation) -> Observation:
    """Add to the readings those of the unconfigured stores that count for this node."""
    seen = observation._replace(readings=tuple(r for r in observation.readings if not r.retired))
    if needs_retired_stores(seen):
        retired = (r for r in seen.fallbacks if r.record and not r.store.in_firmware)
        seen = seen._replace(readings=(*seen.readings, *retired))
    # Firmware that is not kept up to date must not beat a store that is late, or that a typo hides.
    is_all_seen = not (seen.unavailable or seen.missing_mount or seen.setup.problem)
    if needs_last_resorts(seen) and is_all_seen:
        firmware = [r for r in seen.fallbacks if r.store.in_firmware and r.state != "empty"]
        # The operator's seed beats what we merely found.
        if seen.seed_kind == "provisioned" and seen.agent.profile.has_password:
            firmware = [each._replace(own_aside=None) for each in firmware if seen.is_foreign(each)]
        seen = seen._replace(readings=(*seen.readings, *firmware))
    return seen


def existing_id(observation: Observation, record: Record) -> str:
    if known := observation.live.id or record.id:
        return known
    if observation.agent.with_node_id:
        return names.split_id(trusted_certificate(observation, record))[1]
    return ""


def next_serial(observation: Observation, record: Record, now: int) -> int:
    """It moves only on a change, so that a boot where nothing changed writes nothing."""
    own = [(each, held) for each in observation.readings if (held := observation.own_record(each))]
    highest = max((held.serial for _, held in own), default=0)
    # Firmware holds only a part of the record, so it has a say only if it is ahead or alone.
    newest = [(each.store, held) for each, held in own if held.serial == highest]
    newest = [pair for pair in newest if pair[0].holds_history] or newest
    if any(
        held == store.fit(record._replace(serial=highest, displaced=held.displaced))
        for store, held in newest
    ):
        return highest
    # A record that a seed has beaten must stay behind if its firmware is configured later.
    highest = max([highest, *(held.serial for held in observation.own_firmware_records())])
    # A store that cannot be read may hold any serial so far; the clock outruns those.
    return max(highest + 1, now if observation.unavailable or observation.late_hardware else 0)


def _foreign_names(observation: Observation, own: Record) -> list[str]:
    foreign = [r.record for r in observation.readings if r.record and observation.is_foreign(r)]
    found = [observation.agent.full_name(record.name, record.id) for record in foreign]
    found += [name for record in foreign for name in record.disowned]
    return [observation.certified_name, *found] if foreign and not own.name else found
