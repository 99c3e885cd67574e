"""The node as a start, a reboot or a re-image would leave it, to ask `decide` about."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from nodepw_agent.agent.live import Live, LiveFile
from nodepw_agent.identity import Record, Seal, to_bytes
from nodepw_agent.policy.naming import is_real
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import Plan, current_plan
from nodepw_agent.policy.records import with_fallbacks
from nodepw_agent.stores.base import Reading


class Remains(NamedTuple):
    """What an event spares. The seed and the agent's own settings are taken to come back."""

    stores: Collection[str]  # By location.
    password_file: bool = False
    certificate: bool = False
    host_key: bool = False
    pcr_values: bool = True

    def opens(self, seal: Seal | None) -> bool:
        if seal is None:
            return True
        may_need_host_key = seal.uses_host_key or not seal.is_known_kind
        has_key = self.host_key or not may_need_host_key
        return has_key and (self.pcr_values or not seal.bound_to_pcrs)


def after_first_start(
    observation: Observation, record: Record, written: Collection[str]
) -> Observation:
    """`written` has the locations of the stores that took the record."""

    def saved(reading: Reading) -> Reading:
        if reading.store.location not in written:
            return reading
        return reading._replace(state="ok", record=reading.store.fit(record._replace(serial=1)))

    def file(value: str) -> LiveFile:
        return LiveFile(data=to_bytes(value))

    live = Live(file(record.password), id_file=file(record.id))
    return _with_readings(observation._replace(live=live), saved)


def after(observation: Observation, remains: Remains) -> Observation:
    def left(reading: Reading) -> Reading:
        if reading.store.location not in remains.stores:
            if reading.state == "unavailable" and reading.store.in_firmware:
                return reading
            return Reading(reading.store, "empty", retired=reading.retired, found=reading.found)
        if not remains.opens(reading.seal):
            return reading._replace(state="unavailable", record=None, cause="its key is gone")
        return reading

    live = observation.live if remains.password_file else Live()
    name = observation.certified_name if remains.certificate else ""
    return _with_readings(observation._replace(live=live, certified_name=name), left)


def after_reimage(observation: Observation, remains: Remains) -> Observation:
    """A new image has its mounts in order, and gives a nameless host the name that it had."""
    naming = current_plan(observation).naming
    hostname = observation.hostname if is_real(naming.present) else naming.chosen
    fresh = observation._replace(
        hostname=hostname, missing_mount=None, unwritable_password_file=None
    )
    return after(fresh, remains)


def is_same_node(observation: Observation, before: Plan, later: Plan) -> bool:
    """Whether the server would take the two starts for one node."""
    agent = observation.agent
    if before.record is None or later.record is None:
        return False
    has_same_id = before.node_id == later.node_id or not agent.uses_id
    # With no password to prove it, a kubelet is safe only while something remembers its name.
    is_known = agent.profile.has_password or bool(later.naming.registered)
    has_same_name = before.naming.chosen == later.naming.chosen and is_known
    return before.record.password == later.record.password and has_same_id and has_same_name


def _with_readings(observation: Observation, change: Callable[[Reading], Reading]) -> Observation:
    readings = tuple(change(each) for each in observation.readings)
    fallbacks = tuple(change(each) for each in observation.fallbacks)
    return with_fallbacks(observation._replace(readings=readings, fallbacks=fallbacks))
