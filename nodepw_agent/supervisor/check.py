"""Asking the supervisor whether it accepts this node, and healing when it does not."""

import os

from nodepw_agent.agent import names
from nodepw_agent.agent.live import pin_file, read_live
from nodepw_agent.agent.settings import Agent
from nodepw_agent.boot.observe import observe_node
from nodepw_agent.boot.wording import token_file_finding, unavailable_finding
from nodepw_agent.findings import Finding, Problem, info, warning
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.node.current import claim_command, current_record, save_standing
from nodepw_agent.node.last_verdict import remember_verdict
from nodepw_agent.node.rotation import known_passwords, promote
from nodepw_agent.policy.decision import current_plan
from nodepw_agent.policy.observation import Observation
from nodepw_agent.supervisor import advice
from nodepw_agent.supervisor.client import Supervisor, Verdict, interpret, is_ready


def check(root: Root, unit: str | None, heal: bool, only_as: str | None = None) -> Verdict:
    """One attempt, whose verdict is remembered. With `only_as`, no other name is asked about.

    The live password goes first: a server with no Secret for the name registers what it is sent.
    """
    try:
        observation = observe_node(root, unit)
        base_name, name = _names_in_use(root, observation)
        if only_as not in (None, name):
            message = f"The Node is {only_as}, but the agent's settings now say {name}."
            raise Problem("name-unknown", message, f"See why: {root.command('status')}")
        supervisor = Supervisor(root, observation.agent)
        verdict = _ask(root, supervisor, name, observation.live.password)
        verdict = _remember(root, observation, name, verdict)
        if heal and verdict.has("password-mismatch"):
            verdict = _heal(root, observation, supervisor, base_name, name, verdict)
        if only_as is None:  # The report, which gives a name, runs where it can write no store.
            verdict = _note_in_stores(root, observation, name, verdict)
    except Problem as problem:
        return Verdict("unknown", (problem.finding,))
    return verdict


def _ask(root: Root, supervisor: Supervisor, name: str, password: str) -> Verdict:
    ready = is_ready(supervisor.readiness())
    return interpret(supervisor.probe(name, password), name, ready, root)


def _remember(root: Root, observation: Observation, name: str, verdict: Verdict) -> Verdict:
    """An unknown verdict says nothing about the password, so the last one stands."""
    if verdict.word == "unknown":
        return verdict
    try:
        remember_verdict(root, observation, name, verdict.cause)
    except OSError as failure:
        message = (
            f"`status` will not show this verdict, as it cannot be saved: {files.reason(failure)}."
        )
        unsaved = warning("io-error", message, f"Make room in {root.shown('/run')}, and repeat.")
        return verdict._replace(findings=(*verdict.findings, unsaved))
    return verdict


def _note_in_stores(root: Root, asked: Observation, name: str, verdict: Verdict) -> Verdict:
    unit = asked.agent.unit.name
    if read_live(root, asked.agent.data_dir).password != asked.live.password:
        return verdict  # The verdict is on a password that has been replaced since.
    is_refused = verdict.word == "rejected" and verdict.has("password-mismatch")
    if save_standing(root, unit, name if is_refused else ""):
        # The kept verdict goes by the times of the files that were just written.
        return _remember(root, observe_node(root, unit), name, verdict)
    return verdict


def _heal(
    root: Root,
    observation: Observation,
    supervisor: Supervisor,
    base_name: str,
    name: str,
    refusal: Verdict,
) -> Verdict:
    # With an invalid configuration the stores are unknown, so a switch could not be saved.
    if problem := observation.setup.problem:
        return refusal._replace(findings=(*refusal.findings, problem.finding))
    if observation.token_file_setting:
        return refusal._replace(findings=(*refusal.findings, token_file_finding(root, observation)))
    unit, record = observation.agent.unit.name, current_record(root, observation)
    (live, *others), findings = known_passwords(root, observation, record, base_name)

    def remember(password: str, verdict: Verdict) -> Verdict:
        now = observe_node(root, unit)
        return _remember(root, now, name, verdict) if now.live.password == password else verdict

    for candidate in others:
        if not is_ready(supervisor.readiness()):
            raise Problem("server-not-ready", "The server is still starting.", "Try again shortly.")
        verdict = interpret(supervisor.probe(name, candidate.password), name, ready=True, root=root)
        if verdict.word == "accepted":
            findings += promote(root, unit, live.password, candidate)
            verdict = _ask(root, supervisor, name, candidate.password)
            if verdict.word != "rejected":
                verdict = remember(candidate.password, verdict)
                noted = (*findings, *verdict.findings, _healed(candidate.label))
                return Verdict(verdict.word, noted, candidate.label)
            # The first 200 came without a comparison, as when the server's cache is cold.
            findings += promote(root, unit, candidate.password, live)
            remember(live.password, refusal)
        if not verdict.has("password-mismatch"):
            return verdict._replace(findings=(*findings, *verdict.findings))
    findings += map(unavailable_finding, observation.unavailable)
    mismatch, *rest = refusal.findings
    tried = f"None of the {len(others)} other passwords known here fits."
    tried = tried if others else "No other password is known here."
    fix = advice.fill(advice.replace_secret(), root, name)
    if claim := claim_command(root, observation, current_plan(observation)):
        fix = f"Only if this is that node, on a new board: {claim}\nOtherwise rename this one."
    mismatch = mismatch._replace(message=f"{mismatch.message} {tried}", fix=fix)
    return refusal._replace(findings=(*findings, *rest, mismatch))


def _healed(label: str) -> Finding:
    message = (
        f"The server accepted the {label} password, which is now the live one. "
        "The agent picks it up at its next retry."
    )
    return info("healed", message, "")


def _names_in_use(root: Root, observation: Observation) -> tuple[str, str]:
    """The name without and with its id, as the agent sends it. Raises if that is not certain."""
    agent, plan = observation.agent, current_plan(observation)
    if not observation.live.password:
        fix = root.command("ensure") if agent.profile.has_password else "Check --unit."
        raise Problem("no-password", f"{agent.unit.name} has no password to ask about.", fix)
    base_name = plan.naming.chosen if agent.unit.hook else plan.naming.present
    is_certain = True
    if agent.unit.hook and agent.name_source == "hostname":
        # The running agent has the name that the hook pinned, or else the one that it recorded.
        pins = agent.unit.pins if agent.can_hold else {}
        pinned = pins.get(agent.profile.variable("NODE_NAME"))
        expects_pin = agent.can_hold and observation.setup.settings.name != "never"
        is_certain = bool(pinned) or not expects_pin or plan.naming.registered in ("", base_name)
        base_name = pinned or base_name
    name = agent.full_name(base_name, observation.live.id).lower()
    if not is_certain or not names.is_valid(name):
        message = "The node's name is unknown or not valid. Asking could register a wrong one."
        raise Problem("name-unknown", message, f"See why: {root.command('status')}")
    if observation.certified_name not in ("", name):
        _refuse_unless_renamed(root, observation, name)
    return base_name, name


def _refuse_unless_renamed(root: Root, observation: Observation, name: str) -> None:
    """The certificate shows which name the agent really sent. Ours is only worked out."""
    agent, certified = observation.agent, observation.certified_name
    lacks_id = names.without_id(certified, observation.live.id, True) == certified
    if agent.with_node_id and lacks_id:
        remedy = "RKE2 before v1.27.2 ignores `with-node-id`. On such a version, remove it."
    elif agent.is_wrapped:
        remedy = f"{agent.unit.name} starts a wrapper. Move its name settings to config.yaml."
    elif agent.unit.hook and _started_since_certificate(root, agent):
        return  # It was renamed, and gets no new certificate for as long as it is refused.
    else:
        remedy = f"If the name was changed on purpose, restart {agent.unit.name}."
    raise Problem(
        "name-unknown",
        f"The agent's settings call the node {name}, but its certificate is for {certified}. "
        "Asking could register a name that the agent does not use.",
        f"{remedy}\nIf the agent's log shows that it does use {name}, move "
        f"{root.shown(agent.certificate_file)} away, and repeat.",
    )


def _started_since_certificate(root: Root, agent: Agent) -> bool:
    """The hook's directory in /run is made anew each time that the unit starts."""
    paths = (os.path.dirname(pin_file(agent.unit.name)), agent.certificate_file)
    try:
        started, certified = (os.stat(root.path(path)).st_mtime_ns for path in paths)
    except OSError:
        return False
    return started > certified
