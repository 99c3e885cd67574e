"""Everything that a decision depends on, read in one go. Nothing here writes."""

from collections.abc import Iterator
from contextlib import contextmanager

from nodepw_agent.agent.certificate import node_name_in
from nodepw_agent.agent.live import Live, read_live
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.boot.setup import load_setup, retired_stores
from nodepw_agent.findings import Finding, warning
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.durability import on_one_device
from nodepw_agent.host.lock import locked
from nodepw_agent.host.machine import read_hostname, read_machine
from nodepw_agent.host.root import Root
from nodepw_agent.policy.observation import Observation, Setup
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES, Reading

# How long a command that a person runs waits for the lock, a store or a seed.
COMMAND_SECONDS = 20
_CERTIFICATE_LIMIT = 1 << 20


def observe(root: Root, setup: Setup, agent: Agent, deadline: Deadline) -> Observation:
    live = read_live(root, agent.data_dir) if agent.profile.has_password else Live()
    certified_name, certificate_findings = _read_certificate(root, agent)
    readings = [store.read(deadline.share()) for store in setup.stores]
    is_lost = agent.profile.has_password and not live.password
    if all(reading.state in ("empty", "damaged") for reading in readings):
        last_resorts = (store.read(deadline.share()) for store in retired_stores(root, setup))
        readings += [each._replace(retired=True) for each in last_resorts if each.record]
    machine = read_machine(root)
    could_hide = bool(certified_name) and (
        (bool(machine) and not _store_goes_with_certificate(root, setup, agent))
        or _has_lost_track(readings)
        or (is_lost and not any(r.record for r in readings) and setup.seed.can_be_copied(root))
    )
    findings = (*setup.findings, *agent.findings, *certificate_findings)
    seen = (read_hostname(root), machine, live, tuple(readings), certified_name)
    return Observation(setup, agent, *seen, could_hide, findings)


def observe_node(root: Root, unit: str | None) -> Observation:
    """For commands other than the hook."""
    root.look_again()
    agent = read_agent(root, unit_name(root, unit))
    return observe(root, load_setup(root), agent, Deadline(COMMAND_SECONDS))


@contextmanager
def changing_node(root: Root, unit: str | None) -> Iterator[Observation]:
    """For commands that write: they hold the lock, and must know where the stores are."""
    with locked(root, Deadline(COMMAND_SECONDS)):
        observation = observe_node(root, unit)
        observation.setup.require_valid()
        yield observation


def _has_lost_track(readings: list[Reading]) -> bool:
    """Whether there has been a record, and yet none says what this node is called."""
    was_there = any(each.record or each.state == "damaged" for each in readings)
    return was_there and not any(each.record and each.record.name for each in readings)


def _store_goes_with_certificate(root: Root, setup: Setup, agent: Agent) -> bool:
    places = (store.location for store in setup.stores if store.type == "dir")
    try:
        return any(
            place in DEFAULT_DIRECTORIES or on_one_device(root, place, agent.certificate_file)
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
