"""Whether the node would come back as itself from a reboot, and from a re-image."""

from typing import NamedTuple

from nodepw_agent.boot.derive import fetch_seed
from nodepw_agent.boot.observe import COMMAND_SECONDS
from nodepw_agent.boot.volatility import can_save_durably, not_durable, why_live_volatile
from nodepw_agent.config import CONFIG_FILE
from nodepw_agent.findings import Finding, Problem, info
from nodepw_agent.host import durability
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.host.tpm import find_tpm
from nodepw_agent.identity import Seal, derive_identity
from nodepw_agent.policy.naming import is_real
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.plan import Plan
from nodepw_agent.sealing.base import pcr_finding
from nodepw_agent.sealing.creds import HOST_KEY_FILE
from nodepw_agent.seeds.base import Skipped
from nodepw_agent.seeds.file import SEED_FILE
from nodepw_agent.stores.base import DEFAULT_DIRECTORIES, Reading


class SeedState(NamedTuple):
    type: str
    state: str  # none, ok, skipped, unavailable or invalid
    origin: str = ""
    seal: Seal | None = None
    gives_password: bool = False
    gives_id: bool = False
    findings: tuple[Finding, ...] = ()

    @property
    def protects(self) -> bool:
        return self.gives_password and self.gives_id

    @property
    def needs_host_key(self) -> bool:
        return self.seal is not None and self.seal.uses_host_key


class Survival(NamedTuple):
    reboot: bool
    reimage: bool
    findings: list[Finding]


def examine_seed(root: Root, observation: Observation, plan: Plan) -> SeedState:
    seed, agent = observation.setup.seed, observation.agent
    if not agent.profile.has_password:
        return SeedState("none", "none")
    # A node that has lost everything holds no name, so it would derive for the present one.
    name = plan.naming.present if is_real(plan.naming.present) else plan.naming.chosen
    try:
        secret = fetch_seed(root, observation, seed, name, Deadline(COMMAND_SECONDS / 2))
    except Skipped as skipped:
        return SeedState("tpm", "skipped", findings=(skipped.finding._replace(severity="info"),))
    except Problem as problem:
        state, finding = problem.finding.code.removeprefix("seed-"), problem.finding
        return SeedState(seed.type, state, findings=(finding._replace(severity="warning"),))
    if secret is None:
        return SeedState("none", "none")
    derived = derive_identity(secret.value, observation.machine)
    password = observation.live.password or (plan.record.password if plan.record else "")
    id_matters = agent.with_node_id or agent.name_source == "unknown"
    gives_id = not id_matters or plan.node_id in ("", derived.id)
    gives_password = password in ("", derived.password)
    return SeedState(secret.type, "ok", secret.origin, secret.seal, gives_password, gives_id)


def judge(
    root: Root, observation: Observation, plan: Plan, seed: SeedState, installed: bool
) -> Survival:
    if plan.action == "failed" and observation.unavailable:
        return Survival(False, False, [])  # The identity, if there is one, is out of sight.
    lasting = [
        reading
        for reading in observation.readings
        if _keeps(observation, plan, reading)
        and not reading.retired
        and reading.store.why_volatile() is None
    ]
    host_key_lasts = durability.why_path_volatile(root, HOST_KEY_FILE) is None
    # One seal, or None, for each copy that lasts.
    copies = [reading.seal for reading in lasting]
    copies += [seed.seal] if seed.protects and not _is_outranked(observation, plan) else []
    copies = [seal for seal in copies if host_key_lasts or not (seal and seal.uses_host_key)]
    by_itself = why_live_volatile(root, observation) is None and (
        bool(observation.live.password) or plan.action != "restored"
    )
    reboot = by_itself or (installed and bool(copies))
    in_tpm = any(reading.store.type == "tpm-nv" for reading in lasting)
    reimage = in_tpm or (seed.protects and not seed.needs_host_key)

    findings = []
    if not copies:
        findings.append(_no_copy(root, observation, reboot))
    is_held = plan.naming.chosen != plan.naming.present
    if seed.state == "ok" and not reimage and is_held and observation.setup.seed.depends_on_name:
        message = "After a re-image the name is not held, and the seed depends on the name."
        fix = "Set `node-name` in the agent's configuration."
        findings.append(info("reimage-unprotected", message, fix))
    elif seed.state == "ok" and not seed.protects:
        findings.append(_seed_not_in_use(root, observation, seed, in_tpm))
    elif not reimage and observation.agent.profile.has_password:
        findings.append(_no_reimage(root, observation, seed))
    if copies and all(seal and seal.bound_to_pcrs for seal in copies):
        findings.append(pcr_finding("The only lasting copy"))
    elif seed.seal and seed.seal.bound_to_pcrs:
        findings.append(pcr_finding("The seed")._replace(severity="info"))
    return Survival(reboot, reimage, findings)


def _keeps(observation: Observation, plan: Plan, reading: Reading) -> bool:
    """Whether the store holds the identity or, if there is none yet, could."""
    if plan.record is None:
        return reading.is_writable and not observation.live.password
    stored = reading.record
    if stored is None or observation.is_foreign(reading):
        return False
    same_id = stored.id == plan.record.id or not observation.agent.with_node_id
    return stored.password == plan.record.password and same_id


def _is_outranked(observation: Observation, plan: Plan) -> bool:
    """Whether a stale record, which nothing will update, would be restored before the seed."""
    return not observation.writable and any(
        each.retired and not observation.is_foreign(each) and not _keeps(observation, plan, each)
        for each in observation.readings
    )


def _no_copy(root: Root, observation: Observation, reboot: bool) -> Finding:
    if not reboot or not can_save_durably(observation):
        return not_durable(root, observation, reboot)
    message = "The identity is not in any lasting store yet."
    return info("not-saved", message, root.command("ensure"))


def _seed_not_in_use(
    root: Root, observation: Observation, seed: SeedState, in_tpm: bool
) -> Finding:
    what = "id" if seed.gives_password else "password"
    message = (
        f"The node's {what} is not the one from {seed.origin}, so the seed does not protect it."
    )
    if in_tpm:
        return info("seed-not-in-use", message, "None needed: the tpm-nv store does.")
    fixes = [f"with no change in the cluster, {_use_tpm_nv(root, observation)}"]
    fixes = fixes if find_tpm(root) or seed.gives_password else []
    fixes += [] if seed.gives_password else [f"move to the seed: {root.command('rotate')}"]
    return info("seed-not-in-use", message, "To survive a re-image, " + "\nor ".join(fixes))


def _no_reimage(root: Root, observation: Observation, seed: SeedState) -> Finding:
    provision = f"Provision the output of `nodepw-agent seed new` as {root.shown(SEED_FILE)}"
    if seed.needs_host_key:
        fix = "The seed is sealed to a key on this disk. Seal it to the TPM or to Tang instead."
    elif seed.state in ("invalid", "unavailable"):
        fix = "Mend the seed first."
    elif find_tpm(root) or observation.setup.has_nv_store:
        fix = f"Keep it in the TPM: {_use_tpm_nv(root, observation)}"
    elif observation.live.password:
        fix = f"{provision}, then: {root.command('rotate')}"
    else:
        fix = f"{provision}, before the agent first starts."
    return info("reimage-unprotected", "The identity would not survive a re-image.", fix)


def _use_tpm_nv(root: Root, observation: Observation) -> str:
    ensure, setup = root.command("ensure"), observation.setup
    if setup.has_nv_store:
        return f"have the tpm-nv store written: {ensure}"
    change = "add `{type: tpm-nv}` to `stores`"
    if setup.settings.stores is None:  # A list replaces the defaults, so it must name them.
        kept = "".join(f"{{type: dir, path: {path}}}, " for path in DEFAULT_DIRECTORIES)
        change = f"put `stores: [{kept}{{type: tpm-nv}}]`"
    return f"{change} in {root.shown(CONFIG_FILE)} and in the provisioning, then: {ensure}"
