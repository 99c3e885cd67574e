"""Reading all that a decision depends on. Nothing here writes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nodepw_agent.agent import names
from nodepw_agent.agent.certificate import node_name_in
from nodepw_agent.agent.live import PASSWORD_FILE, Live, read_live, unwritable
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import is_second_unit, unit_name
from nodepw_agent.boot.setup import load_setup, retired_stores, unconfigured_firmware
from nodepw_agent.config import CONFIG_FILE
from nodepw_agent.findings import Finding, error, warning
from nodepw_agent.host import durability, files, machine
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.lock import locked
from nodepw_agent.host.root import Root
from nodepw_agent.policy.observation import Observation, Setup
from nodepw_agent.policy.ownership import owner_of
from nodepw_agent.policy.records import (
    needs_last_resorts,
    needs_retired_stores,
    stored_record,
    with_fallbacks,
)
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES, Reading, Store, StoreError

# How long a command that a person runs waits for the lock, a store or a seed.
COMMAND_SECONDS = 20
_CERTIFICATE_LIMIT = 1 << 20
_LEAST_FIRMWARE_SECONDS = 2.0


def observe(
    root: Root, setup: Setup, agent: Agent, deadline: Deadline, everything: bool = False
) -> Observation:
    """The hook reads only what this start needs. `everything` adds what a later one might."""
    live = read_live(root, agent.data_dir) if agent.profile.has_password else Live()
    certified_name, certificate_findings = _read_certificate(root, agent)
    hostname = machine.visible_hostname(root)
    seen = Observation(
        setup,
        agent,
        machine.read_hostname(root) if hostname is None else hostname,
        machine.read_machine(root),
        live,
        (),
        certified_name,
        findings=(*setup.findings, *agent.findings, *certificate_findings),
        is_running=machine.is_running(root),
    )
    if certified_name and seen.machine_id:
        seen = seen._replace(clone_could_hide=not _store_goes_with_certificate(root, setup, agent))
    readings = [_read(seen, store, deadline) for store in setup.stores]
    readings += [_read(seen, store, deadline)._replace(found=True) for store in setup.firmware]
    seen = seen._replace(readings=tuple(readings))
    if everything or needs_retired_stores(seen):
        retired = (_read(seen, store, deadline) for store in retired_stores(root, setup))
        seen = with_fallbacks(seen._replace(fallbacks=tuple(_unconfigured(*retired))))
    if everything or needs_last_resorts(seen):
        seen = _with_last_resorts(root, seen, deadline)
    if everything and (cause := durability.why_unwritable(root, PASSWORD_FILE)):
        problem = unwritable(root.shown(PASSWORD_FILE), cause)
        seen = seen._replace(unwritable_password_file=problem.finding)
    if stored_record(seen).name not in ("", seen.present_name):
        seen = seen._replace(is_second_unit=is_second_unit(root, agent.unit.name))
    return _with_known_name(seen) if hostname is None else seen


def observe_node(root: Root, unit: str | None) -> Observation:
    """For commands other than the hook."""
    root.look_again()
    agent = read_agent(root, unit_name(root, unit))
    return observe(root, load_setup(root), agent, Deadline(COMMAND_SECONDS), everything=True)


@contextmanager
def changing_node(root: Root, unit: str | None) -> Iterator[Observation]:
    """For commands that write: they hold the lock, and must know where the stores are."""
    with locked(root, Deadline(COMMAND_SECONDS)):
        observation = observe_node(root, unit)
        observation.setup.require_valid()
        yield observation


def _read(observation: Observation, store: Store, deadline: Deadline) -> Reading:
    reading = store.read(deadline.share())
    if observation.is_foreign(reading):
        # The disk has been in another machine, or two machines share this store.
        asides = [reading.record and reading.record.displaced_record()]
        with suppress(StoreError):
            asides = [*store.asides(deadline.share()).values(), *asides]
        own = (each for each in asides if each and owner_of(observation, each) == "ours")
        return reading._replace(own_aside=max(own, key=lambda r: r.serial, default=None))
    return reading


def _unconfigured(*readings: Reading) -> Iterator[Reading]:
    return (each._replace(retired=True, found=each.store.in_firmware) for each in readings)


def _with_last_resorts(root: Root, seen: Observation, deadline: Deadline) -> Observation:
    """What matters only to a node with neither a password nor a record."""
    firmware = (
        _read(seen, store, deadline.share().at_least(_LEAST_FIRMWARE_SECONDS))
        for store in unconfigured_firmware(root, seen.setup)
    )
    seen = seen._replace(
        fallbacks=(*seen.fallbacks, *_unconfigured(*firmware)),
        seed_kind=seen.setup.seed.kind(root),
        missing_mount=_missing_mount(root),
    )
    return with_fallbacks(seen)


def _missing_mount(root: Root) -> Finding | None:
    for path in (PASSWORD_FILE, CONFIG_FILE):
        with suppress(OSError):  # A symlink loop, which reading that file reports.
            if point := durability.missing_mount(root, path):
                message = f"{root.shown(path)} is on {point}, which is not mounted."
                return error("not-mounted", message, f"Mount {point}.")
    return None


def _with_known_name(seen: Observation) -> Observation:
    """From a pod we cannot see the node's host name, so we take it that it has not changed."""
    record = stored_record(seen)
    node_id, with_node_id = seen.live.id or record.id, seen.agent.with_node_id
    known = record.name or names.without_id(seen.certified_name, node_id, with_node_id)
    return seen._replace(hostname=known or seen.hostname)


def _store_goes_with_certificate(root: Root, setup: Setup, agent: Agent) -> bool:
    places = (store.location for store in setup.stores if not store.in_firmware)
    try:
        return any(
            place in DEFAULT_DIRECTORIES
            or durability.on_one_device(root, place, agent.certificate_file)
            for place in places
        )
    except OSError:
        return False


def _read_certificate(root: Root, agent: Agent) -> tuple[str, list[Finding]]:
    try:
        pem = root.read(agent.certificate_file, _CERTIFICATE_LIMIT)
        return "" if pem is None else node_name_in(pem), []
    except OSError as failure:
        cause, fix = files.reason(failure), "Check that file and its disk, as root."
    except ValueError as failure:
        cause, fix = str(failure), "If the agent does not replace it, stop the agent and delete it."
    message = f"{root.shown(agent.certificate_file)} gives no node name: {cause}."
    return "", [warning("damaged-agent-files", message, fix)]
