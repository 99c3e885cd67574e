"""Reading all that a decision depends on. Nothing here writes."""

import json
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
from nodepw_agent.identity import trim
from nodepw_agent.policy.observation import Observation, Setup
from nodepw_agent.policy.witnesses import (
    hear_witnesses,
    with_firmware_kept_up,
    without_template_identity,
)
from nodepw_agent.stores.base import (
    CONFIGURED,
    DEFAULT_DIRECTORIES,
    FORMER,
    FOUND,
    UNASKED,
    Reading,
    Role,
    Store,
    StoreError,
)
from nodepw_agent.stores.registry import hides_hosts_firmware

# Where `check` keeps its last verdict. Not /run/nodepw-agent, which goes when the agent stops.
VERDICT_FILE = "/run/nodepw-agent-verdict/verdict.json"
# How long a command that a person runs waits for the lock, a store or a seed.
COMMAND_SECONDS = 20
_CERTIFICATE_LIMIT = 1 << 20
_LEAST_FIRMWARE_SECONDS = 2.0


def observe(
    root: Root, setup: Setup, agent: Agent, deadline: Deadline, everything: bool = False
) -> Observation:
    """The hook reads only what this start needs. `everything` adds what a later one might."""
    return read_stores(root, observe_without_stores(root, setup, agent), deadline, everything)


def observe_without_stores(root: Root, setup: Setup, agent: Agent) -> Observation:
    """The agent's own files, with every store taken to be out of reach."""
    cause, fix = "there was no time to read it", "Check the disk."
    certified_name, certificate_findings = _read_certificate(root, agent)
    seen = Observation(
        setup,
        agent,
        machine.read_hostname(root),
        machine.read_machine(root),
        read_live(root, agent.data_dir) if agent.profile.has_password else Live(),
        tuple(Reading(store, "unavailable", cause=cause, fix=fix) for store in setup.stores),
        certified_name,
        findings=(
            *([setup.problem.finding] if setup.problem else []),
            *agent.findings,
            *certificate_findings,
        ),
        is_running=machine.is_running(root),
    )
    seen = _with_tokens(root, seen._replace(accepted_name=_accepted_name(root, seen.machine)))
    if certified_name and seen.machine_id:
        return seen._replace(clone_could_hide=not _store_goes_with_certificate(root, setup, agent))
    return seen


def read_stores(
    root: Root, seen: Observation, deadline: Deadline, everything: bool = False
) -> Observation:
    setup, agent, seen = seen.setup, seen.agent, seen._replace(readings=())
    for store in setup.stores:
        seen = _with_reading(seen, store, CONFIGURED, deadline)
    for store in setup.firmware:
        seen = _with_reading(seen, store, FOUND, deadline)
    if everything or not (seen.unavailable or any(each.record for each in seen.readings)):
        for store in retired_stores(root, setup):
            seen = _with_reading(seen, store, FORMER, deadline)
    seen = without_template_identity(seen)
    is_lost = agent.profile.has_password and not seen.live.password
    stored = hear_witnesses(seen).installation.password
    # Other firmware may have a lost password, or a record that must learn of a changed one.
    is_changed = bool(stored and seen.live.password) and stored != seen.live.password
    if everything or (is_lost and not stored) or is_changed:
        for store in unconfigured_firmware(root, setup):
            allowed = deadline.share().at_least(_LEAST_FIRMWARE_SECONDS if is_lost else 0)
            seen = _with_reading(seen, store, UNASKED, allowed)
        seen = with_firmware_kept_up(seen)
    if everything or is_lost:
        seen = seen._replace(seed_kind=setup.seed.kind(root), missing_mount=_missing_mount(root))
        seen = seen._replace(sees_hosts_firmware=hides_hosts_firmware(root))
    if everything and (cause := durability.why_unwritable(root, PASSWORD_FILE)):
        problem = unwritable(root.shown(PASSWORD_FILE), cause)
        seen = seen._replace(unwritable_password_file=problem.finding)
    if any(each.record and each.record.name != seen.present_name for each in seen.readings):
        seen = seen._replace(is_second_unit=is_second_unit(root, agent.unit.name))
    return _with_known_name(seen) if machine.visible_hostname(root) is None else seen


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
        for path in observation.from_template:  # A save would leave nothing to know them by.
            files.remove_file(root.path(path))
        yield observation


def _with_reading(seen: Observation, store: Store, role: Role, deadline: Deadline) -> Observation:
    reading = store.read(deadline.share()).having(role)
    if seen.is_foreign(reading):
        # The disk has been in another machine, or two machines share this store.
        asides = [reading.record and reading.record.displaced_record()]
        with suppress(StoreError):
            asides = [*store.asides(deadline.share()).values(), *asides]
        own = (each for each in asides if each and seen.owner_of(each) == "ours")
        reading = reading._replace(own_aside=max(own, key=lambda r: r.serial, default=None))
    if role == FORMER and not reading.data:
        return seen
    return seen._replace(readings=(*seen.readings, reading))


def _accepted_name(root: Root, this_machine: str) -> str:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        verdict = json.loads(root.read_setting(VERDICT_FILE))
        if not verdict["refusal"] and verdict["machine"] == this_machine:
            return str(verdict["node_name"])
    return ""


def _with_tokens(root: Root, seen: Observation) -> Observation:
    agent, setting = seen.agent, ""
    tokens = [agent.options.get(key, "") for key in ("token", "agent-token")]
    for key in filter(agent.options.get, ("token-file", "agent-token-file")):
        path = agent.path(agent.options[key])
        tokens.append(root.read_setting(path))
        with suppress(OSError):
            if root.reachable_path(path) == root.reachable_path(PASSWORD_FILE):
                setting = key
    join_tokens = frozenset(filter(None, map(trim, tokens)))
    return seen._replace(join_tokens=join_tokens, token_file_setting=setting)


def _missing_mount(root: Root) -> Finding | None:
    for path in (PASSWORD_FILE, CONFIG_FILE):
        with suppress(OSError):  # A symlink loop, which reading that file reports.
            if point := durability.missing_mount(root, path):
                message = f"{root.shown(path)} is on {point}, which is not mounted."
                return error("not-mounted", message, f"Mount {point}.")
    return None


def _with_known_name(seen: Observation) -> Observation:
    """From a pod we cannot see the node's host name, so we take it that it has not changed."""
    past = hear_witnesses(seen)
    same = (each for each in past.board if each.password == seen.live.password)
    record = past.installation if past.installation.name else next(same, past.installation)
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
