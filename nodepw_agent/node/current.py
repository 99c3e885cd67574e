"""The identity as it stands, for commands that run while no agent is starting."""

from contextlib import suppress

from nodepw_agent.agent.live import too_large
from nodepw_agent.boot.apply import hide_variable
from nodepw_agent.boot.observe import COMMAND_SECONDS, changing_node, observe_node
from nodepw_agent.boot.save import save
from nodepw_agent.boot.wording import Wording, how_to_claim, token_file_finding, unavailable_finding
from nodepw_agent.findings import TRY_LATER, Finding, Problem
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.decision import current_plan
from nodepw_agent.policy.observation import Observation, Waited
from nodepw_agent.policy.outcomes import Outcome
from nodepw_agent.policy.saving import stale_stores
from nodepw_agent.stores.base import StoreError
from nodepw_agent.stores.directory import RECORD_FILE


def current_record(root: Root, observation: Observation) -> Record:
    """The live identity with all that the stores add to it. Raises if there is no password."""
    plan = current_plan(observation)
    if plan.record and plan.record.password:
        return plan.record
    if observation.token_file_setting:
        raise Problem.of(token_file_finding(root, observation))
    if observation.live.password:
        raise too_large(root.shown(observation.live.effective.path))
    for finding in map(unavailable_finding, observation.unavailable):
        raise Problem.of(finding, TRY_LATER)
    finding = Wording(root, observation, plan.node_id).not_started()
    raise Problem.of(finding)


def name_in_use(observation: Observation, plan: Outcome) -> str | None:
    """As the agent will send it: a held name and a restored id count only with the hook."""
    agent = observation.agent
    if agent.unit.hook:
        return agent.full_name(plan.naming.chosen, plan.node_id) or None
    return agent.full_name(plan.naming.present, observation.live.id) or None


def save_current(
    root: Root, unit: str | None, refused_name: str = ""
) -> tuple[bool, list[Finding]]:
    """Returns whether a store was written. It creates no identity, so it is safe in an image."""
    with changing_node(root, unit) as observation:
        observation = observation._replace(refused_name=refused_name)
        # What the hook would wait for must not be settled here: a host name may be yet to come.
        plan = current_plan(observation._replace(waited=Waited(False, False)))
        findings = hide_variable(root)
        if plan.record is None:
            return False, findings
        stale = stale_stores(observation, plan.record)
        saved = save(root, observation, plan.record, Deadline(COMMAND_SECONDS))
        wrote = any(store in saved.holders for store in stale)
        findings += Wording(root, observation, plan.node_id).of(plan.notes)
        return wrote, [*findings, *saved.findings]


def save_standing(root: Root, unit: str | None, refused_name: str = "") -> bool:
    """Put into the stores that the node has joined, or was refused. Returns whether that was news.

    A diskless node forgets its certificate and the verdict at a reboot, so this cannot wait.
    """
    with suppress(Problem):  # Whoever cannot write the stores still gets the server's verdict.
        observation = observe_node(root, unit)._replace(refused_name=refused_name)
        if now := current_plan(observation).record:
            held = observation.own_records(observation.writable)
            if any((r.provisional, r.refused) != (now.provisional, now.refused) for r in held):
                return save_current(root, unit, refused_name)[0]
    return False


def claim_command(root: Root, observation: Observation, plan: Outcome) -> str | None:
    """How a node takes its identity back after a board swap, if there is one of its name."""
    deadline, earlier = Deadline(COMMAND_SECONDS), plan.record.earlier if plan.record else ()
    for store, _, held, *_ in observation.readings:
        files = {} if store.in_firmware else {f"{root.path(store.location)}/{RECORD_FILE}": held}
        with suppress(StoreError):
            files |= reversed(store.asides(deadline).items())
        for file, record in files.items():
            is_foreign = record and observation.owner_of(record) == "theirs"
            if record and is_foreign and record.name == plan.naming.present:
                is_rotated = any(each.password == record.password for each in earlier)
                return how_to_claim(root, record, None if is_rotated else file)
    return None


def name_let_go(root: Root, unit: str | None) -> list[Finding]:
    """A warning if the node needs the hook to keep its name, and no longer has it."""
    with suppress(Problem, OSError):  # A host that cannot be read can still be unhooked.
        observation = observe_node(root, unit)
        plan = current_plan(observation)
        words = Wording(
            root, observation, plan.node_id, is_hooked=bool(observation.agent.unit.hook)
        )
        return [each for each in words.of(plan.naming.notes) if each.code == "name-not-held"]
    return []
