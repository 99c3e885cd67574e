"""The node as a start, a reboot or a re-image would leave it, to ask `decide` about."""

from collections.abc import Collection
from typing import NamedTuple

from nodepw_agent.agent import names
from nodepw_agent.agent.live import Live, LiveFile
from nodepw_agent.identity import Record, Seal, to_bytes
from nodepw_agent.policy.facts import Facts
from nodepw_agent.policy.outcome import Outcome
from nodepw_agent.policy.password import current_plan
from nodepw_agent.policy.record import is_wanted, targets
from nodepw_agent.stores.base import Reading, Store


class Remains(NamedTuple):
    """What an event spares. The seed and the agent's own settings are taken to come back."""

    stores: Collection[str]  # By location.
    password_file: bool = False
    certificate: bool = False
    host_key: bool = False
    pcr_values: bool = True
    tpm: bool = True

    def opens(self, seal: Seal | None) -> bool:
        if seal is None:
            return True
        has_key = self.host_key or (seal.is_known_kind and not seal.uses_host_key)
        has_tpm = self.tpm or not seal.uses_tpm
        return has_key and has_tpm and (self.pcr_values or not seal.bound_to_pcrs)


def after_first_start(facts: Facts, record: Record, as_configured: Facts) -> Facts:
    """The stores of `as_configured` are written. It may have settings that a boot would lose."""
    written: list[Store] = []
    for reading in targets(as_configured, record):
        written += [reading.store] if is_wanted(reading, written) else []
    places = {store.location for store in written}
    record = record.as_joined()
    serial = 1 + max((each.record.serial for each in facts.readings if each.record), default=0)
    record = record._replace(serial=serial)
    readings = (
        each._replace(state="ok", record=each.store.fit(record))
        if each.store.location in places
        else each
        for each in facts.readings
    )
    password, node_id = (LiveFile(data=to_bytes(text)) for text in (record.password, record.id))
    return facts._replace(live=Live(password, id_file=node_id), readings=tuple(readings))


def after(facts: Facts, remains: Remains) -> Facts:
    def left(reading: Reading) -> Reading:
        if reading.store.location not in remains.stores:
            return Reading(reading.store, "empty").with_role(reading.role)
        if not remains.opens(reading.seal):
            return reading._replace(state="unavailable", record=None, cause="its key is gone")
        return reading

    return facts._replace(
        live=facts.live if remains.password_file else Live(),
        certified_name=facts.certified_name if remains.certificate else "",
        accepted_name="",
        readings=tuple(map(left, facts.readings)),
    )


def after_reimage(facts: Facts, remains: Remains) -> Facts:
    """A new image has its mounts in order, and gives a nameless host the name that it had."""
    naming = current_plan(facts).naming
    hostname = facts.hostname if names.is_real(naming.present) else naming.chosen
    fresh = facts._replace(hostname=hostname, missing_mount=None, unwritable_password_file=None)
    return after(fresh, remains)


def has_standby(before: Record, later: Facts, seed_password: str) -> bool:
    """In mid-rotation, the server may come to expect the standby at any moment."""
    records = later.own_records(list(later.readings))
    known = {password for record in records for password in record.irreplaceable()}
    return before.standby in ("", seed_password, *known)


def is_same_node(facts: Facts, before: Outcome, later: Outcome) -> bool:
    """Whether the server would take the two starts for one node."""
    if before.record is None or later.record is None:
        return False
    has_same_id = before.node_id == later.node_id or not facts.agent.uses_id
    # With no password to prove it, a kubelet is safe only while something remembers its name.
    is_known = facts.agent.profile.has_password or bool(later.naming.registered)
    has_same_name = before.naming.chosen == later.naming.chosen and is_known
    return before.record.password == later.record.password and has_same_id and has_same_name
