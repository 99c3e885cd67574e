"""Gathering the facts that a decision depends on. Nothing here writes."""

import json
from collections.abc import Iterable
from contextlib import suppress

from nodepw_agent.agent import names
from nodepw_agent.agent.live import PASSWORD_FILE, Live, node_name_in, read_live, unwritable
from nodepw_agent.agent.settings import Agent
from nodepw_agent.agent.unit import is_second_unit
from nodepw_agent.config import CONFIG_FILE, Section, Settings, load_settings, salvage_settings
from nodepw_agent.findings import Finding, Problem, error, warning
from nodepw_agent.host import durability, files, machine
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import trim
from nodepw_agent.policy.facts import Facts, Setup
from nodepw_agent.policy.owner import (
    gather_evidence,
    with_firmware_kept_in_sync,
    without_template_identity,
)
from nodepw_agent.stores.base import (
    CONFIGURED,
    DEFAULT_DIRECTORIES,
    FORMER_DEFAULT,
    KEEP_IN_FIRMWARE,
    OTHER_FIRMWARE,
    Reading,
    Role,
    Store,
    StoreError,
)
from nodepw_agent.stores.directory import DirectoryStore
from nodepw_agent.stores.registry import (
    default_stores,
    firmware_stores,
    hides_hosts_firmware,
    store_from,
)

# Where `check` keeps its last verdict. Not in the unit's own directory, which goes when it stops.
VERDICT_FILE = "/run/nodepw-agent-verdict/verdict.json"
_CERTIFICATE_LIMIT = 1 << 20
_LEAST_FIRMWARE_SECONDS = 2.0


# Our configuration, turned into stores


def load_setup(root: Root) -> Setup:
    """An invalid configuration gives what can be salvaged of it, no seed, and its problem."""
    try:
        return setup_from(root, load_settings(root))
    except Problem as problem:
        settings = salvage_settings(root)._replace(seed=None)
        setup = setup_from(root, settings._replace(stores=None))
        if stores := [store for each in settings.stores or () for store in _salvage(root, each)]:
            setup = setup._replace(settings=settings, stores=tuple(stores))
        return setup._replace(problem=problem)


def setup_from(root: Root, settings: Settings) -> Setup:
    if settings.seed is not None:
        _ = Setup(settings, ()).seed  # Only to check it.
    stores = default_stores(root) if settings.stores is None else []
    for section in settings.stores or ():
        store = store_from(root, section)
        if any(store.location == other.location for other in stores):
            raise section.invalid("type", "this store is listed twice", "Remove one.")
        stores.append(store)
    directories = (store for store in stores if isinstance(store, DirectoryStore))
    is_diskless = not any(store.may_last() for store in directories)
    setup = Setup(settings, tuple(stores), is_diskless=is_diskless)
    is_auto = settings.keep_in_firmware is None and settings.stores is None
    if settings.keep_in_firmware or (is_auto and is_diskless):
        return setup._replace(firmware=tuple(other_firmware(root, setup)))
    return setup


def other_firmware(root: Root, setup: Setup) -> list[Store]:
    """The machine's firmware that is not configured. An earlier image may have left a record."""
    return _not_in(setup, firmware_stores(root))


def _salvage(root: Root, section: Section) -> list[Store]:
    """A store to read, from an entry that may have a typo."""
    with suppress(Problem):
        return [store_from(root, section)]
    with suppress(Problem):
        return [DirectoryStore(root, section.path("path"))]
    return []


def _not_in(setup: Setup, stores: list[Store]) -> list[Store]:
    in_use = {store.location for store in (*setup.stores, *setup.firmware)}
    return [store for store in stores if store.location not in in_use]


# The facts


def observe(root: Root, setup: Setup, agent: Agent, deadline: Deadline) -> Facts:
    """All that any start might need. The hook reads only what this one does, in two steps."""
    return with_stores(root, observe_agent(root, setup, agent), deadline, everything=True)


def observe_agent(root: Root, setup: Setup, agent: Agent) -> Facts:
    """The agent's own files, with every store taken to be out of reach."""
    cause, fix = "there was no time to read it", "Check the disk."
    this_machine = machine.read_machine(root)
    join_tokens, token_file_setting = _read_tokens(root, agent)
    return Facts(
        setup,
        agent,
        machine.read_hostname(root),
        this_machine,
        read_live(root, agent.data_dir) if agent.profile.has_password else Live(),
        tuple(Reading(store, "unavailable", cause=cause, fix=fix) for store in setup.stores),
        findings=(*([setup.problem.finding] if setup.problem else []), *agent.findings),
        accepted_name=_accepted_name(root, this_machine),
        join_tokens=join_tokens,
        token_file_setting=token_file_setting,
        is_running=machine.is_running(root),
    )


def with_certificate(root: Root, facts: Facts) -> Facts:
    """A routine start skips this: parsing a certificate nearly doubles its time and memory."""
    path = facts.agent.certificate_file
    try:
        pem = root.read(path, _CERTIFICATE_LIMIT)
        name = "" if pem is None else node_name_in(pem)
    except OSError as failure:
        cause, fix = files.reason(failure), "Check that file and its disk, as root."
    except ValueError as failure:
        cause, fix = str(failure), "If the agent does not replace it, stop the agent and delete it."
    else:
        could_hide = bool(name and facts.machine_id) and not _has_store_beside(root, facts, path)
        return facts._replace(certified_name=name, clone_could_hide=could_hide)
    damaged = warning(
        "damaged-agent-files", f"{root.shown(path)} gives no node name: {cause}.", fix
    )
    return facts._replace(findings=(*facts.findings, damaged))


def with_stores(root: Root, facts: Facts, deadline: Deadline, everything: bool = False) -> Facts:
    setup, agent = facts.setup, facts.agent

    def read(stores: Iterable[Store], role: Role, least_seconds: float = 0) -> Facts:
        readings = list(facts.readings)
        for store in stores:
            reading = store.read(deadline.share().at_least(least_seconds)).with_role(role)
            readings += [reading] if reading.data or role != FORMER_DEFAULT else []
        return facts._replace(readings=tuple(readings))

    facts = facts._replace(readings=())
    facts = read(setup.stores, CONFIGURED)
    facts = read(setup.firmware, KEEP_IN_FIRMWARE)
    if everything or not (facts.unavailable or any(each.record for each in facts.readings)):
        facts = read(_not_in(setup, default_stores(root)), FORMER_DEFAULT)
    if everything or not facts.is_routine:
        facts = with_certificate(root, facts)
    facts = without_template_identity(_with_own_asides(facts, deadline))

    is_lost = agent.profile.has_password and not facts.live.password
    stored = gather_evidence(facts).installation.password
    # Other firmware may have a lost password, or a record that must learn of a changed one.
    is_changed = bool(stored and facts.live.password) and stored != facts.live.password
    if everything or (is_lost and not stored) or is_changed:
        least_seconds = _LEAST_FIRMWARE_SECONDS if is_lost or everything else 0
        facts = read(other_firmware(root, setup), OTHER_FIRMWARE, least_seconds)
        facts = with_firmware_kept_in_sync(_with_own_asides(facts, deadline))
    if everything or is_lost:
        facts = facts._replace(
            seed_kind=setup.seed.kind(root),
            missing_mount=_missing_mount(root),
            sees_hosts_firmware=hides_hosts_firmware(root),
        )
    if everything and (cause := durability.why_unwritable(root, PASSWORD_FILE)):
        problem = unwritable(root.shown(PASSWORD_FILE), cause)
        facts = facts._replace(unwritable_password_file=problem.finding)
    if any(each.record and each.record.name != facts.present_name for each in facts.readings):
        facts = facts._replace(is_second_unit=is_second_unit(root, agent.unit.name))
    return _with_known_name(facts) if machine.visible_hostname(root) is None else facts


def _with_own_asides(facts: Facts, deadline: Deadline) -> Facts:
    """A store with another machine's record may have set this machine's aside.

    The disk has then been in that machine, or the two share the store.
    """

    def completed(reading: Reading) -> Reading:
        if reading.own_aside or not facts.is_foreign(reading):
            return reading
        asides = [reading.record and reading.record.displaced_record()]
        with suppress(StoreError):
            asides = [*reading.store.asides(deadline.share()).values(), *asides]
        own = (each for each in asides if each and facts.owner_of(each) == "ours")
        return reading._replace(own_aside=max(own, key=lambda each: each.serial, default=None))

    return facts._replace(readings=tuple(map(completed, facts.readings)))


def _accepted_name(root: Root, this_machine: str) -> str:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        verdict = json.loads(root.read_setting(VERDICT_FILE))
        if not verdict["refusal"] and verdict["machine"] == this_machine:
            return str(verdict["node_name"])
    return ""


def _read_tokens(root: Root, agent: Agent) -> tuple[frozenset[str], str]:
    """The agent's join tokens, and the setting that reads one from the password file, if any."""
    tokens, setting = [agent.options.get(key, "") for key in ("token", "agent-token")], ""
    for key in filter(agent.options.get, ("token-file", "agent-token-file")):
        path = agent.path(agent.options[key])
        tokens.append(root.read_setting(path))
        with suppress(OSError):
            if root.reachable_path(path) == root.reachable_path(PASSWORD_FILE):
                setting = key
    return frozenset(filter(None, map(trim, tokens))), setting


def _missing_mount(root: Root) -> Finding | None:
    for path in (PASSWORD_FILE, CONFIG_FILE):
        with suppress(OSError):  # A symlink loop, which reading that file reports.
            if point := durability.missing_mount(root, path):
                message = f"{root.shown(path)} is on {point}, which is not mounted."
                return error("not-mounted", message, f"Mount {point}.")
    return None


def _with_known_name(facts: Facts) -> Facts:
    """From a pod we cannot see the node's host name, so we take it that it has not changed."""
    evidence = gather_evidence(facts)
    record = evidence.installation
    if not record.name:
        same = (each for each in evidence.in_firmware if each.password == facts.live.password)
        record = next(same, record)
    node_id, with_node_id = facts.live.id or record.id, facts.agent.with_node_id
    known = record.name or names.without_id(facts.certified_name, node_id, with_node_id)
    return facts._replace(hostname=known or facts.hostname)


def _has_store_beside(root: Root, facts: Facts, path: str) -> bool:
    """Whether a copy of the disk with this file would also have a store."""
    places = (store.location for store in facts.setup.stores if not store.in_firmware)
    try:
        return any(
            place in DEFAULT_DIRECTORIES or durability.on_one_device(root, place, path)
            for place in places
        )
    except OSError:
        return False
