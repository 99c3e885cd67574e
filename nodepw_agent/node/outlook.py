"""What the next start does, and whether the node survives a reboot and a re-image.

This is the only judge of that. `status`, `install`, the report and the metrics print its answer.
"""

from typing import NamedTuple

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.names import is_real
from nodepw_agent.config import Settings, config_files, parse_settings
from nodepw_agent.findings import TRY_LATER, Finding, Fix, Problem, info, on_node, warning
from nodepw_agent.host import durability, yamltree
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.durability import why_path_volatile
from nodepw_agent.host.machine import Hypervisor, fickle_hypervisor
from nodepw_agent.identity import Seal, random_identity
from nodepw_agent.node.messages import (
    Wording,
    can_save_durably,
    firmware_command,
    not_durable,
    tpm_skipped,
)
from nodepw_agent.node.node import COMMAND_SECONDS, Node
from nodepw_agent.node.observe import observe, setup_from
from nodepw_agent.node.save import failed_writes
from nodepw_agent.node.wiring import Wiring, how_to_keep
from nodepw_agent.policy import events
from nodepw_agent.policy.events import Remains
from nodepw_agent.policy.facts import Facts
from nodepw_agent.policy.outcome import Action, Outcome, Refuse, Restore, Wait
from nodepw_agent.policy.password import SeedAnswer, Start, decide
from nodepw_agent.stores.base import Store
from nodepw_agent.stores.sealing import HOST_KEY_FILE, pcr_finding
from nodepw_agent.stores.seeds import SEED_FILE

# Asking the hook's own decision what it would do, without doing it

_LOCKED = Problem("seed-unavailable", "The seed's key is gone.", "", TRY_LATER)


class SeedState(NamedTuple):
    type: str
    state: str  # none, ok, skipped, unavailable or invalid
    origin: str = ""
    seal: Seal | None = None
    gives_password: bool = False
    gives_id: bool = False
    is_spent: bool = False  # The node has moved away from its password.
    findings: tuple[Finding, ...] = ()

    @property
    def protects(self) -> bool:
        return self.gives_password and self.gives_id


class Forecast:
    def __init__(self, node: Node) -> None:
        self._node, root = node, node.root
        self._answers: dict[tuple[bool, str], SeedAnswer] = {}
        self.next_start = self._decide(node.facts, None)
        self.lost_configuration = [
            path for path in config_files(root) if not durability.comes_back_at_boot(root, path)
        ]
        self._as_it_stands = self._once_started(node.facts)
        self._next_boot = self._as_it_stands
        if self.lost_configuration:
            self._next_boot = self._once_started(self._without_lost_configuration())

    def stores(self) -> list[Store]:
        """Every store that the node might read, at its next start or after a boot."""
        both = (self._node.facts, self._next_boot)
        return [reading.store for facts in both for reading in facts.readings]

    def survives(
        self, remains: Remains, reimage: bool = False, as_configured: bool = False
    ) -> bool:
        """With the hook in place. `as_configured` counts configuration that is only in RAM too."""
        before = self._as_it_stands if as_configured else self._next_boot
        later = (events.after_reimage if reimage else events.after)(before, remains)
        return events.is_same_node(self._node.facts, self.next_start, self._decide(later, remains))

    def keeps_standby(self, remains: Remains) -> bool:
        """Through a re-image."""
        record = self.next_start.record
        if not (record and record.standby):
            return True
        later = events.after_reimage(self._next_boot, remains)
        seed = self._ask_after(later, remains, self.next_start.naming.chosen).identity
        return events.has_standby(record, later, seed.password if seed else "")

    def seed_state(self) -> SeedState:
        node, plan = self._node, self._node.plan
        if not (node.agent.profile.has_password and node.facts.derives):
            return SeedState("none", "none")
        # A node that has lost everything holds no name, so it would derive for the present one.
        name = plan.naming.present if is_real(plan.naming.present) else plan.naming.chosen
        answer = self._ask(node.facts, name)
        if answer.failure:
            finding = answer.failure.finding._replace(severity="warning")
            if node.facts.seed_kind == "auto-tpm":
                skipped = tpm_skipped(finding)._replace(severity="info")
                return SeedState("tpm", "skipped", findings=(skipped,))
            return SeedState(answer.type, finding.code.removeprefix("seed-"), findings=(finding,))
        if (derived := answer.identity) is None:
            return SeedState("none", "none")
        password = node.live.password or (plan.record.password if plan.record else "")
        earlier = plan.record.earlier if plan.record else ()
        return SeedState(
            answer.type,
            "ok",
            answer.origin,
            answer.seal,
            gives_password=password in ("", derived.password),
            gives_id=not node.agent.uses_id or plan.node_id in ("", derived.id),
            is_spent=any(each.password == derived.password for each in earlier),
        )

    def _ask(self, facts: Facts, base_name: str) -> SeedAnswer:
        """A TPM or a command is slow, so each question is put once."""
        setup = facts.setup
        key = (setup is self._node.setup, base_name if setup.seed.depends_on_name else "")
        if key not in self._answers:
            node, deadline = Node(self._node.root, facts), Deadline(COMMAND_SECONDS / 2)
            self._answers[key] = node.ask_seed(base_name, deadline)
        return self._answers[key]

    def _ask_after(self, facts: Facts, remains: Remains | None, name: str) -> SeedAnswer:
        answer = self._ask(facts, name)
        if remains and not (remains.opens(answer.seal) and (remains.tpm or answer.type != "tpm")):
            return SeedAnswer(failure=_LOCKED)
        return answer

    def _decide(self, facts: Facts, remains: Remains | None) -> Outcome:
        start = Start(lambda name: self._ask_after(facts, remains, name), random_identity())
        return decide(facts, start)

    def _once_started(self, facts: Facts) -> Facts:
        """A node that has no identity yet is judged by the one that it would get."""
        node, record = self._node, self.next_start.record
        is_known = node.live.password or node.evidence.installation.serial
        if record is None or is_known or (node.facts.certified_name and not record.password):
            return facts
        return events.after_first_start(facts, record, as_configured=node.facts)

    def _without_lost_configuration(self) -> Facts:
        root = self._node.root
        kept = [path for path in config_files(root) if path not in self.lost_configuration]
        try:
            sources = [(path, root.read(path, yamltree.YAML_LIMIT)) for path in kept]
            setup = setup_from(root, parse_settings(sources))
        except (OSError, Problem):
            setup = setup_from(root, Settings())._replace(problem=self._node.setup.problem)
        return observe(root, setup, self._node.agent, Deadline(COMMAND_SECONDS))


# The answer

_DOINGS = {
    "unchanged": "keeps the password",
    "adopted": "keeps the password, and saves it",
    "restored": "restores the identity from a store",
    "derived": "derives the password",
    "generated": "makes a new password",
}


class NextStart(NamedTuple):
    """`action` and `node_name` are as `ensure` would give them."""

    action: Action
    node_name: str | None
    in_brief: str  # Follows "The next start", unless there is a blocker.
    blocker: Finding | None  # Why the agent could not start.

    @property
    def can_start(self) -> bool:
        return self.blocker is None

    @property
    def summary(self) -> str:
        return f"The next start {self.in_brief}." if self.can_start else f"{self.in_brief}."


class Survival(NamedTuple):
    reboot: bool = False
    reimage: bool = False
    findings: tuple[Finding, ...] = ()
    needs: tuple[str, ...] = ()  # What "re-image: yes" depends on, each to follow an "if".
    # It would survive a reboot, if something that we cannot see put the hook back.
    lacks_only_hook: bool = False


class Outlook(NamedTuple):
    start: Outcome  # As the hook would decide it.
    next_start: NextStart
    seed: SeedState
    survives: Survival


def outlook_of(node: Node, wiring: Wiring) -> Outlook:
    forecast = Forecast(node)
    start, seed = forecast.next_start, forecast.seed_state()
    next_start = _next_start(node, start, wiring)
    survives = Survival()
    if not isinstance(start, Wait | Refuse):
        survives = _with_hook(node, forecast, seed, wiring.runs_after_boot)
    if wiring.is_out_of_reach:  # Only the agent's own file counts, and no store or seed would help.
        survives = Survival(survives.reboot and node.agent.launcher.reads_host_files)
    elif wiring.is_in_ram and survives.reboot and not _own_files_suffice(node, start):
        survives = survives._replace(reboot=False, lacks_only_hook=True)
    if node.agent.founds_cluster and (why := why_path_volatile(node.root, node.agent.data_dir)):
        survives = Survival(findings=(*survives.findings, _datastore_in_ram(node, why)))
    joined_as = node.evidence.certified
    is_another_node = joined_as and next_start.node_name not in (None, joined_as)
    if is_another_node or not next_start.can_start:
        survives = Survival(findings=survives.findings)
    if survives.reimage and (member := _etcd_member(node)):
        needs = (*survives.needs, "its etcd member is removed first")
        survives = survives._replace(findings=(*survives.findings, member), needs=needs)
    return Outlook(start, next_start, seed, survives)


def _next_start(node: Node, start: Outcome, wiring: Wiring) -> NextStart:
    agent = node.agent
    # The drop-in lets the agent start without the hook only if it has a password.
    needs_hook = agent.unit.hook and agent.profile.has_password and not node.live.password
    blocker = wiring.broken if needs_hook else None
    name = None
    if isinstance(start, Wait | Refuse):
        blocker = blocker or Wording(node, start).reason(start)
    else:
        is_id_known = start.action == "derived" or start.node_id == node.plan.node_id
        name = agent.full_name(start.naming.chosen, start.node_id if is_id_known else "") or None
    if blocker:
        words = f"The agent could not start{'' if agent.unit.hook else ' with the hook installed'}"
    elif not agent.profile.has_password:
        words = "needs no password"
    elif not (agent.unit.hook or agent.launcher.takes_drop_in):
        words = "is without the hook"
    else:
        words = _DOINGS[start.action]
    return NextStart(start.action, name, words, blocker)


def _own_files_suffice(node: Node, start: Outcome) -> bool:
    """With no hook, or no record for it to go by, the agent has only its own files."""
    return node.why_live_volatile is None and not isinstance(start, Restore)


def _with_hook(node: Node, forecast: Forecast, seed: SeedState, is_hooked: bool) -> Survival:
    root, has_password = node.root, node.agent.profile.has_password
    lasting = [store for store in forecast.stores() if store.why_volatile() is None]
    rebooted = Remains(
        {store.location for store in lasting},
        password_file=why_path_volatile(root, PASSWORD_FILE) is None,
        certificate=why_path_volatile(root, node.agent.certificate_file) is None,
        host_key=why_path_volatile(root, HOST_KEY_FILE) is None,
    )
    hypervisor = fickle_hypervisor(root)
    firmware = [] if hypervisor else [store for store in lasting if store.in_firmware]
    reimaged = Remains({store.location for store in firmware}, tpm=not hypervisor)
    reboot = _own_files_suffice(node, forecast.next_start)
    if is_hooked and forecast.next_start.record:
        reboot = forecast.survives(rebooted)
    if node.facts.token_file_setting:  # Nothing is saved, and its own finding says what to do.
        return Survival(reboot)
    reimage = forecast.survives(reimaged, reimage=True)

    if forecast.lost_configuration:
        would_reboot = is_hooked and forecast.survives(rebooted, as_configured=True)
        would_reimage = forecast.survives(reimaged, reimage=True, as_configured=True)
        if would_reboot > reboot or would_reimage > reimage:
            reimage = reimage and not node.agent.founds_cluster
            return Survival(reboot, reimage, (_configuration_in_ram(node, forecast, reboot),))
    # A kubelet's own file is its certificate.
    certificate = rebooted.certificate and has_password
    without_own_files = rebooted._replace(password_file=False, certificate=certificate)
    has_copy = forecast.survives(without_own_files)
    findings = [] if has_copy and reboot else [_no_copy(node, reboot)]
    if node.agent.founds_cluster:
        findings += [_founds_cluster(node)] if reimage else []
        reimage = False
    elif node.live.password in node.facts.join_tokens and not reimage:
        message = "The node's password is the join token, which is never kept in firmware."
        findings.append(info("password-is-token", message, on_node("rotate")))
    elif reimage and not forecast.keeps_standby(reimaged):
        reimage = False
        findings.append(_standby_not_kept(node))
    elif hypervisor and not reimage and seed.type in ("none", "tpm"):
        findings += [_discarded(node, seed, hypervisor)] if has_password else []
    elif has_password or (not reimage and _way_into_firmware(node)):
        findings += _about_reimage(node, seed, reimage)
    if has_copy and not forecast.survives(without_own_files._replace(pcr_values=False)):
        findings.append(pcr_finding("The only lasting copy"))
    elif seed.seal and seed.seal.bound_to_pcrs:
        findings.append(pcr_finding("The seed")._replace(severity="info"))
    return Survival(
        reboot, reimage, (*findings,), _needs(node, forecast, reimaged) if reimage else ()
    )


def _needs(node: Node, forecast: Forecast, reimaged: Remains) -> tuple[str, ...]:
    in_tpm = {store.location for store in forecast.stores() if store.uses_tpm}
    without_tpm = Remains(set(reimaged.stores) - in_tpm, tpm=False)
    is_derived = forecast.survives(reimaged._replace(stores=()), reimage=True)
    has_stored_id = any(each.id == node.plan.node_id for each in node.facts.firmware_records)
    naming, is_auto = node.plan.naming, node.setup.settings.keep_in_firmware is None
    needs = {
        "the next image has tpm2-tools": not forecast.survives(without_tpm, reimage=True),
        "the next image has `keep-in-firmware`": (
            naming.chosen != naming.present and not (is_auto and node.setup.firmware)
        ),
        # The id's derivation is fixed, and takes the UUID as the firmware shows it.
        "no firmware update changes the UUID's byte order": (
            node.agent.uses_id and is_derived and not has_stored_id
        ),
    }
    return tuple(need for need, applies in needs.items() if applies)


# Why not, and what to do


def _etcd_member(node: Node) -> Finding | None:
    """To go with "re-image: yes", which speaks only of the password."""
    agent = node.agent
    if not (agent.is_server and node.root.exists(f"{agent.data_dir}/server/db/etcd/name")):
        return None
    message = (
        "This server is an etcd member. Its password would survive a re-image, but its etcd data "
        "would not: the member must be removed before the server can rejoin under its name."
    )
    fix = (
        "Before a re-image, check that the other members have a quorum without it, and remove it "
        "from etcd. If it is the only member, take a snapshot to restore instead."
    )
    return info("etcd-member", message, fix)


def _founds_cluster(node: Node) -> Finding:
    message = (
        "This server's password would survive a re-image, but it has no `server` to join: "
        "with an empty disk it would found a new cluster."
    )
    fix = (
        f"Give its next image `server` and `token`, in {node.agent.profile.config_file}, "
        "for another server of this cluster. If it is the only one, restore a snapshot instead."
    )
    return info("reimage-unprotected", message, fix)


def _datastore_in_ram(node: Node, why: str) -> Finding:
    data_dir = node.root.shown(node.agent.data_dir)
    message = f"{data_dir} is {why}, so after a reboot this server would found a new cluster."
    return warning("not-durable", message, "Put it on a disk, or give it a `server` to join.")


def _standby_not_kept(node: Node) -> Finding:
    message = "The node would not survive a re-image in mid-rotation: no firmware has the standby."
    keep = None if node.setup.firmware else firmware_command(node)
    fix: Fix = ("Finish the rotation, or: ", keep) if keep else "Finish the rotation."
    return info("reimage-unprotected", message, fix)


def _discarded(node: Node, seed: SeedState, hypervisor: Hypervisor) -> Finding:
    message = (
        f"The identity would not survive a re-image: {hypervisor.name} discards a VM's TPM and "
        f"UEFI variables {hypervisor.when}."
    )
    fix = "Turn on the chart's `autoRepair`, which needs nothing here. Or give the node a seed.\n"
    return info("reimage-unprotected", message, (fix, _way_with_seed(node, seed)))


def _configuration_in_ram(node: Node, forecast: Forecast, reboot: bool) -> Finding:
    paths = ", ".join(map(node.root.shown, forecast.lost_configuration))
    message = f"The identity depends on {paths}, which is in RAM and would be gone after a reboot."
    fix: Fix = how_to_keep(node.root, is_configuration=True)
    if node.facts.seed_kind != "provisioned":  # Firmware is then read with no configuration.
        fix = firmware_command(node) or fix
    return (info if reboot else warning)("not-durable", message, fix)


def _no_copy(node: Node, reboot: bool) -> Finding:
    finding = not_durable(node, reboot)
    if not can_save_durably(node):
        return finding
    if failures := failed_writes(node.root):  # Trying again would only fail again.
        return finding._replace(fix=failures[0].fix)
    message = "The identity is not in any lasting store yet."
    return info("not-saved", message, on_node("ensure")) if reboot else finding


def _about_reimage(node: Node, seed: SeedState, survives: bool) -> list[Finding]:
    is_unused = seed.state == "ok" and not seed.protects
    what = "id" if seed.gives_password else "password"
    unused = f"The node's {what} is not the one from {seed.origin}, so that does not protect it."
    if survives:
        # A TPM that `seed: auto` merely found is not worth a word.
        is_chosen = is_unused and node.facts.seed_kind != "auto-tpm"
        message = f"{unused} The copy in firmware protects it."
        return [info("seed-not-in-use", message, "")] if is_chosen else []
    fix = _way_into_firmware(node)
    if seed.state == "ok" and node.plan.naming.chosen != node.plan.naming.present:
        message = "The node would not survive a re-image, since its name would no longer be held."
        fix = fix or "Set `node-name` in the agent's configuration."
        return [info("reimage-unprotected", message, fix)]
    if is_unused:
        renew = f"{node.setup.seed.how_to_renew(node.root)}, and " if seed.is_spent else ""
        rotate = (f"To survive a re-image, {renew}move to the seed: ", on_node("rotate"))
        keep_id = "Set `node-name` to the node's whole name, and turn `with-node-id` off."
        fix = fix or (keep_id if seed.gives_password else rotate)
        return [info("seed-not-in-use", unused, fix)]
    message = "The identity would not survive a re-image."
    if seed.seal and not seed.seal.is_known_kind:
        message = "The seed is a kind of systemd credential that may not open after a re-image."
    return [info("reimage-unprotected", message, fix or _way_with_seed(node, seed))]


def _way_into_firmware(node: Node) -> Fix | None:
    if fickle_hypervisor(node.root):
        return None
    failed = {each.subject for each in failed_writes(node.root)}
    firmware = (each.store for each in node.facts.writable if each.store.in_firmware)
    if any(store.location not in failed and not store.why_volatile() for store in firmware):
        return on_node("ensure")  # It is turned on, and only has to be written.
    return firmware_command(node)


def _way_with_seed(node: Node, seed: SeedState) -> Fix:
    provision = (
        "Nodes that share a seed share a password, so for many nodes use `render --fleet-key` with "
        "`--inventory`.\nFor this node alone, put the output of `nodepw-agent seed new` in "
        f"{node.root.shown(SEED_FILE)}"
    )
    if seed.seal and seed.seal.uses_host_key:
        return "The seed is sealed to a key on this disk. Seal it to the TPM or to Tang instead."
    if seed.seal and not seed.seal.is_known_kind:
        return "Upgrade nodepw-agent, or seal the seed with clevis."
    if seed.state in ("invalid", "unavailable"):
        return "Mend the seed first."
    if node.live.password:
        return (f"{provision}, then: ", on_node("rotate"))
    return f"{provision}, before the agent first starts."
