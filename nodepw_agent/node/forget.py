"""The only deletions of an identity."""

import os
import shlex

from nodepw_agent.agent.live import ID_FILE, NAME_FILE, PASSWORD_FILE, leftover_file
from nodepw_agent.boot.observe import COMMAND_SECONDS, changing_node
from nodepw_agent.boot.save import save
from nodepw_agent.boot.setup import retired_stores
from nodepw_agent.findings import Finding, Problem, info, warning
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.naming import is_real, renamed
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import current_plan
from nodepw_agent.policy.records import doubts_certificate
from nodepw_agent.stores.base import Store, StoreError
from nodepw_agent.stores.directory import DirectoryStore
from nodepw_agent.stores.record import FORMAT


def forget_identity(root: Root, unit: str | None) -> tuple[list[str], list[Finding]]:
    """Returns the places that were cleared."""
    with changing_node(root, unit) as observation:
        # What may fail goes first, and the live files last, so that a failure loses nothing.
        readings = sorted(observation.readings, key=lambda each: each.state != "unavailable")
        cleared = [reading.store.shown for reading in readings if _clear(reading.store)]
        retired = retired_stores(root, observation.setup)
        cleared += [store.shown for store in retired if _is_ours(store) and _clear(store)]
        live = (leftover_file(observation.agent.data_dir), PASSWORD_FILE, ID_FILE)
        for path in live if observation.agent.profile.has_password else ():
            if files.remove_with_asides(root.path(path)):
                cleared.append(root.shown(path))
        files.remove_file(root.path(NAME_FILE))
    return cleared, _what_remains(root, observation)


def forget_store(root: Root, unit: str | None, place: str) -> list[str]:
    with changing_node(root, unit) as observation:
        for store in observation.setup.stores:
            paths = (store.location, store.shown)
            words = (store.location, store.type) if store.type != "dir" else ()
            if os.path.abspath(place) in paths or place.lower() in words:
                return [store.shown] if _clear(store) else []
        # One that has been taken out of the configuration still holds a password.
        retired = DirectoryStore(root, root.inside(os.path.abspath(place)))
        if _is_ours(retired) and _clear(retired):
            return [retired.shown]
    known = ", ".join(store.location for store in observation.setup.stores) or "none"
    raise Problem("no-such-store", f"There is no store at {place}.", f"Those configured: {known}.")


def forget_name(root: Root, unit: str | None) -> tuple[str, list[Finding]]:
    """Accept the present name as the node's own. Returns it."""
    with changing_node(root, unit) as observation:
        plan = current_plan(observation)
        name, agent = plan.naming.present, observation.agent
        if not is_real(name):
            raise Problem(
                "name-invalid",
                f"The present name ({name or 'unknown'}) is not one that a node should take.",
                "Give the host its new name first.",
            )
        record = plan.record or Record(machine=observation.machine)
        if doubts_certificate(observation, record):
            record = record._replace(disowned=(*record.disowned, observation.certified_name))
        record = record._replace(name=name).claiming(agent.full_name(name, plan.node_id))
        holders, findings = save(root, observation, record, Deadline(COMMAND_SECONDS))
    if not holders:
        cause = findings[-1].message if findings else "No store is configured."
        raise Problem("store-unwritable", f"The name was not saved. {cause}", "Mend a store first.")
    if plan.naming.registered not in ("", name):
        findings.append(renamed(plan.naming.registered_in_full, name)._replace(severity="info"))
    return name, findings


def _is_ours(store: Store) -> bool:
    """A directory that is not configured may have some other program's identity.json."""
    reading = store.read(Deadline(COMMAND_SECONDS))
    return reading.seal is not None or FORMAT.encode() in reading.data


def _clear(store: Store) -> bool:
    try:
        return store.clear(Deadline(COMMAND_SECONDS))
    except StoreError as failure:
        message = f"Cannot clear {store.shown}: {failure.cause}. The live files were left alone."
        raise Problem("store-unavailable", message, failure.fix) from None


def _what_remains(root: Root, observation: Observation) -> list[Finding]:
    findings, agent = [], observation.agent
    if agent.profile.has_password and observation.setup.seed.source(root):
        message = (
            "This node has a seed, which will bring its derived password back at the next start."
        )
        fix = f"For a new one, {observation.setup.seed.how_to_renew(root)}."
        findings.append(warning("seed-remains", message, fix))
    if observation.certified_name:
        message = f"The kubelet's certificate still names this node {observation.certified_name}."
        file = shlex.quote(root.shown(agent.certificate_file))
        findings.append(info("certificate-remains", message, f"Before cloning the disk: rm {file}"))
    return findings
