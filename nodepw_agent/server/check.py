"""Asking the supervisor whether it accepts this node, and healing when it does not."""

import os

from nodepw_agent import causes
from nodepw_agent.agent import names
from nodepw_agent.agent.live import pin_file, read_live
from nodepw_agent.findings import Finding, Fix, Problem, info, on_node, warning
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.node.messages import require_record, token_file, unavailable
from nodepw_agent.node.node import Node
from nodepw_agent.node.rotate import known_passwords, promote
from nodepw_agent.node.save import save_joining
from nodepw_agent.node.verdict import known_node, remember_verdict
from nodepw_agent.server.client import Supervisor, Verdict, interpret, is_ready

_SEE_STATUS = ("See why: ", on_node("status"))


def check(root: Root, unit: str | None, heal: bool, only_as: str | None = None) -> Verdict:
    """One attempt, whose verdict is remembered. With `only_as`, no other name is asked about.

    The live password goes first: a server with no Secret for the name registers what it is sent.
    """
    try:
        node = Node.read(root, unit)
        base_name, name = _names_in_use(node)
        if only_as not in (None, name):
            message = f"The Node is {only_as}, but the agent's settings now say {name}."
            raise Problem("name-unknown", message, _SEE_STATUS)
        supervisor = Supervisor(root, node.agent)
        verdict = _remember(node, name, _ask(supervisor, name, node.live.password))
        if heal and verdict.has("password-mismatch"):
            verdict = _heal(node, supervisor, base_name, name, verdict)
        if only_as is None:  # The report, which gives a name, runs where it can write no store.
            verdict = _tell_stores(node, name, verdict)
    except Problem as problem:
        return Verdict("unknown", (problem.finding,))
    return verdict


def _ask(supervisor: Supervisor, name: str, password: str) -> Verdict:
    ready = is_ready(supervisor.readiness())
    return interpret(supervisor.probe(name, password), name, ready)


def _remember(node: Node, name: str, verdict: Verdict) -> Verdict:
    """An unknown verdict says nothing about the password, so the last one stands."""
    if verdict.word == "unknown":
        return verdict
    try:
        remember_verdict(node, name, verdict.cause)
    except OSError as failure:
        message = (
            f"`status` will not show this verdict, as it cannot be saved: {files.reason(failure)}."
        )
        fix = f"Make room in {node.root.shown('/run')}, and repeat."
        return verdict._replace(findings=(*verdict.findings, warning("io-error", message, fix)))
    return verdict


def _tell_stores(asked: Node, name: str, verdict: Verdict) -> Verdict:
    if read_live(asked.root, asked.agent.data_dir).password != asked.live.password:
        return verdict  # The verdict is on a password that has been replaced since.
    is_refused = verdict.word == "rejected" and verdict.has("password-mismatch")
    if save_joining(asked.root, asked.unit, name if is_refused else ""):
        # The kept verdict goes by the times of the files that were just written.
        return _remember(asked.again(), name, verdict)
    return verdict


def _heal(
    node: Node, supervisor: Supervisor, base_name: str, name: str, refusal: Verdict
) -> Verdict:
    # With an invalid configuration the stores are unknown, so a switch could not be saved.
    if problem := node.setup.problem:
        return refusal._replace(findings=(*refusal.findings, problem.finding))
    if node.facts.token_file_setting:
        return refusal._replace(findings=(*refusal.findings, token_file(node)))
    (live, *others), findings = known_passwords(node, require_record(node), base_name)

    def remember(password: str, verdict: Verdict) -> Verdict:
        now = node.again()
        return _remember(now, name, verdict) if now.live.password == password else verdict

    for candidate in others:
        if not is_ready(supervisor.readiness()):
            raise Problem("server-not-ready", "The server is still starting.", "Try again shortly.")
        verdict = interpret(supervisor.probe(name, candidate.password), name, ready=True)
        if verdict.word == "accepted":
            findings += promote(node.root, node.unit, live.password, candidate)
            verdict = _ask(supervisor, name, candidate.password)
            if verdict.word != "rejected":
                verdict = remember(candidate.password, verdict)
                noted = (*findings, *verdict.findings, _healed(candidate.label))
                return Verdict(verdict.word, noted, candidate.label)
            # The first 200 came without a comparison, as when the server's cache is cold.
            findings += promote(node.root, node.unit, candidate.password, live)
            remember(live.password, refusal)
        if not verdict.has("password-mismatch"):
            return verdict._replace(findings=(*findings, *verdict.findings))
    findings += map(unavailable, node.facts.unavailable)
    mismatch, *rest = refusal.findings
    tried = f"None of the {len(others)} other passwords known here fits."
    message = f"{mismatch.message} {tried if others else 'No other password is known here.'}"
    unhealed = mismatch._replace(message=message, fix=when_no_password_fits(node, name))
    return refusal._replace(findings=(*findings, *rest, unhealed))


def when_no_password_fits(node: Node, name: str | None) -> Fix:
    if claim := node.claim_command():
        return (
            "Only if this is that node, on a new board: ",
            claim,
            "\nOtherwise rename this one.",
        )
    known = known_node(node.root, node.agent, name)._replace(may_heal=False)
    return causes.remedy(causes.MISMATCH, known)


def _healed(label: str) -> Finding:
    message = (
        f"The server accepted the {label} password, which is now the live one. "
        "The agent picks it up at its next retry."
    )
    return info("healed", message, "")


def _names_in_use(node: Node) -> tuple[str, str]:
    """The name without and with its id, as the agent sends it. Raises if that is not certain."""
    agent, naming = node.agent, node.plan.naming
    if not node.live.password:
        fix = on_node("ensure") if agent.profile.has_password else "Check --unit."
        raise Problem("no-password", f"{node.unit} has no password to ask about.", fix)
    base_name = naming.chosen if agent.unit.hook else naming.present
    is_certain = True
    if agent.unit.hook and agent.name_source == "hostname":
        # The running agent has the name that the hook pinned, or else the one that it recorded.
        pins = agent.unit.pins if agent.can_hold else {}
        pinned = pins.get(agent.profile.variable("NODE_NAME"))
        expects_pin = agent.can_hold and node.setup.settings.name != "never"
        is_certain = bool(pinned) or not expects_pin or naming.registered in ("", base_name)
        base_name = pinned or base_name
    name = agent.full_name(base_name, node.live.id).lower()
    if not is_certain or not names.is_valid(name):
        message = "The node's name is unknown or not valid. Asking could register a wrong one."
        raise Problem("name-unknown", message, _SEE_STATUS)
    if node.facts.certified_name not in ("", name):
        _refuse_unless_renamed(node, name)
    return base_name, name


def _refuse_unless_renamed(node: Node, name: str) -> None:
    """The certificate shows which name the agent really sent. Ours is only worked out."""
    agent, certified = node.agent, node.facts.certified_name
    lacks_id = names.without_id(certified, node.live.id, True) == certified
    if agent.with_node_id and lacks_id:
        remedy = "RKE2 before v1.27.2 ignores `with-node-id`. On such a version, remove it."
    elif agent.is_wrapped:
        remedy = f"{node.unit} starts a wrapper. Move its name settings to config.yaml."
    elif agent.unit.hook and _started_since_certificate(node):
        return  # It was renamed, and gets no new certificate for as long as it is refused.
    else:
        remedy = f"If the name was changed on purpose, restart {node.unit}."
    raise Problem(
        "name-unknown",
        f"The agent's settings call the node {name}, but its certificate is for {certified}. "
        "Asking could register a name that the agent does not use.",
        f"{remedy}\nIf the agent's log shows that it does use {name}, move "
        f"{node.root.shown(agent.certificate_file)} away, and repeat.",
    )


def _started_since_certificate(node: Node) -> bool:
    """The hook's directory in /run is made anew each time that the unit starts."""
    paths = (os.path.dirname(pin_file(node.unit)), node.agent.certificate_file)
    try:
        started, certified = (os.stat(node.root.path(path)).st_mtime_ns for path in paths)
    except OSError:
        return False
    return started > certified
