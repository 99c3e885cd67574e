"""Whether the node would come back as itself from a reboot and from a re-image, and what to do."""

from typing import NamedTuple

from nodepw_agent.agent.live import PASSWORD_FILE
from nodepw_agent.agent.names import is_real
from nodepw_agent.boot.store_findings import failed_writes
from nodepw_agent.boot.volatility import (
    can_save_durably,
    firmware_command,
    not_durable,
    why_live_volatile,
)
from nodepw_agent.boot.wording import Wording
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host.durability import why_path_volatile
from nodepw_agent.host.machine import Hypervisor, fickle_hypervisor
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Seal
from nodepw_agent.node.forecast import Forecast
from nodepw_agent.node.wiring import how_to_keep
from nodepw_agent.policy.events import Remains
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.outcomes import Outcome, Refuse, Restore, Wait
from nodepw_agent.sealing.base import pcr_finding
from nodepw_agent.sealing.creds import HOST_KEY_FILE
from nodepw_agent.seeds.sources import SEED_FILE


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

    @property
    def needs_host_key(self) -> bool:
        return self.seal is not None and self.seal.uses_host_key


class Survival(NamedTuple):
    reboot: bool
    reimage: bool
    findings: list[Finding]
    needs: tuple[str, ...] = ()  # What "re-image: yes" depends on, each to follow an "if".


def examine_seed(
    root: Root, observation: Observation, plan: Outcome, forecast: Forecast
) -> SeedState:
    agent = observation.agent
    if not (agent.profile.has_password and observation.derives):
        return SeedState("none", "none")
    # A node that has lost everything holds no name, so it would derive for the present one.
    name = plan.naming.present if is_real(plan.naming.present) else plan.naming.chosen
    answer = forecast.ask_seed(observation, name)
    if answer.failure:
        finding = answer.failure.finding._replace(severity="warning")
        if observation.seed_kind == "found-tpm":
            skipped = Wording(root, observation, plan.node_id).tpm_skipped(finding)
            return SeedState("tpm", "skipped", findings=(skipped._replace(severity="info"),))
        return SeedState(answer.type, finding.code.removeprefix("seed-"), findings=(finding,))
    if answer.identity is None:
        return SeedState("none", "none")
    password = observation.live.password or (plan.record.password if plan.record else "")
    gives_id = not agent.uses_id or plan.node_id in ("", answer.identity.id)
    gives_password = password in ("", answer.identity.password)
    earlier = plan.record.earlier if plan.record else ()
    is_spent = any(each.password == answer.identity.password for each in earlier)
    return SeedState(
        answer.type, "ok", answer.origin, answer.seal, gives_password, gives_id, is_spent
    )


def judge(
    root: Root,
    observation: Observation,
    plan: Outcome,
    seed: SeedState,
    installed: bool,
    forecast: Forecast,
) -> Survival:
    if isinstance(forecast.next_start, Wait | Refuse):
        return Survival(False, False, [])
    lasting = [store for store in forecast.stores() if store.why_volatile() is None]
    rebooted = Remains(
        {store.location for store in lasting},
        password_file=why_path_volatile(root, PASSWORD_FILE) is None,
        certificate=why_path_volatile(root, observation.agent.certificate_file) is None,
        host_key=why_path_volatile(root, HOST_KEY_FILE) is None,
    )
    hypervisor = fickle_hypervisor(root)
    firmware = [] if hypervisor else [store for store in lasting if store.in_firmware]
    reimaged = Remains({store.location for store in firmware}, tpm=not hypervisor)
    # With no hook, or no record for it to go by, the agent has only its own files.
    needs_hook = isinstance(forecast.next_start, Restore)
    reboot = why_live_volatile(root, observation) is None and not needs_hook
    if installed and forecast.next_start.record:
        reboot = forecast.survives(rebooted)
    if observation.token_file_setting:  # Nothing is saved, and its own finding says what to do.
        return Survival(reboot, False, [])
    reimage = forecast.survives(reimaged, reimage=True)

    findings = []
    has_password = observation.agent.profile.has_password
    # A kubelet's own file is its certificate.
    certificate = rebooted.certificate and has_password
    without_own_files = rebooted._replace(password_file=False, certificate=certificate)
    if forecast.lost_configuration:
        would_reboot = installed and forecast.survives(rebooted, as_configured=True)
        would_reimage = forecast.survives(reimaged, reimage=True, as_configured=True)
        if would_reboot > reboot or would_reimage > reimage:
            return Survival(
                reboot, reimage, [_configuration_in_ram(root, observation, forecast, reboot)]
            )
    has_copy = forecast.survives(without_own_files)
    if not has_copy or not reboot:
        findings.append(_no_copy(root, observation, reboot))
    if observation.agent.founds_cluster:
        findings += [_founds_cluster(root, observation)] if reimage else []
        reimage = False
    elif observation.live.password in observation.join_tokens and not reimage:
        message = "The node's password is the join token, which is never kept in firmware."
        findings.append(info("password-is-token", message, root.command("rotate")))
    elif reimage and not forecast.keeps_standby(reimaged):
        reimage = False
        findings.append(_standby_not_kept(root, observation))
    elif hypervisor and not reimage and seed.type in ("none", "tpm"):
        findings += [_discarded(root, observation, seed, hypervisor)] if has_password else []
    elif has_password or (not reimage and _in_firmware(root, observation)):
        findings += _about_reimage(root, observation, plan, seed, reimage)
    if has_copy and not forecast.survives(without_own_files._replace(pcr_values=False)):
        findings.append(pcr_finding("The only lasting copy"))
    elif seed.seal and seed.seal.bound_to_pcrs:
        findings.append(pcr_finding("The seed")._replace(severity="info"))
    needs = _needs(observation, plan, forecast, reimaged) if reimage else ()
    return Survival(reboot, reimage, findings, needs)


def _needs(
    observation: Observation, plan: Outcome, forecast: Forecast, reimaged: Remains
) -> tuple[str, ...]:
    in_tpm = {store.location for store in forecast.stores() if store.uses_tpm}
    without_tpm = Remains(set(reimaged.stores) - in_tpm, tpm=False)
    is_derived = forecast.survives(reimaged._replace(stores=()), reimage=True)
    has_stored_id = any(each.id == plan.node_id for each in observation.firmware_records)
    needs = {
        "the next image has tpm2-tools": not forecast.survives(without_tpm, reimage=True),
        "the next image has `keep-in-firmware`": plan.naming.chosen != plan.naming.present,
        # The id's derivation is fixed, and takes the UUID as the firmware shows it.
        "no firmware update changes the UUID's byte order": (
            observation.agent.uses_id and is_derived and not has_stored_id
        ),
    }
    return tuple(need for need, applies in needs.items() if applies)


def _founds_cluster(root: Root, observation: Observation) -> Finding:
    message = (
        "This server's password would survive a re-image, but it has no `server` to join: "
        "with an empty disk it would found a new cluster."
    )
    fix = (
        f"Give its next image `server` and `token`, in {observation.agent.profile.config_file}, "
        "for another server of this cluster. If it is the only one, restore a snapshot instead."
    )
    return info("reimage-unprotected", message, fix)


def _standby_not_kept(root: Root, observation: Observation) -> Finding:
    message = "The node would not survive a re-image in mid-rotation: no firmware has the standby."
    keep = firmware_command(root, observation) if not observation.setup.firmware else None
    return info(
        "reimage-unprotected", message, f"Finish the rotation{f', or: {keep}' if keep else '.'}"
    )


def _discarded(
    root: Root, observation: Observation, seed: SeedState, hypervisor: Hypervisor
) -> Finding:
    message = (
        f"The identity would not survive a re-image: {hypervisor.name} discards a VM's TPM and "
        f"UEFI variables {hypervisor.when}."
    )
    fix = "Turn on the chart's `autoRepair`, which needs nothing here. Or give the node a seed.\n"
    return info("reimage-unprotected", message, fix + _with_seed(root, observation, seed))


def _configuration_in_ram(
    root: Root, observation: Observation, forecast: Forecast, reboot: bool
) -> Finding:
    paths = ", ".join(map(root.shown, forecast.lost_configuration))
    message = f"The identity depends on {paths}, which is in RAM and would be gone after a reboot."
    fix = how_to_keep(root, is_configuration=True)
    if observation.seed_kind != "provisioned":  # Firmware is then read with no configuration.
        fix = firmware_command(root, observation) or fix
    return (info if reboot else warning)("not-durable", message, fix)


def _no_copy(root: Root, observation: Observation, reboot: bool) -> Finding:
    finding = not_durable(root, observation, reboot)
    if not can_save_durably(observation):
        return finding
    if failures := failed_writes(root):  # Trying again would only fail again.
        return finding._replace(fix=failures[0].fix)
    message = "The identity is not in any lasting store yet."
    return info("not-saved", message, root.command("ensure")) if reboot else finding


def _about_reimage(
    root: Root, observation: Observation, plan: Outcome, seed: SeedState, survives: bool
) -> list[Finding]:
    is_unused = seed.state == "ok" and not seed.protects
    what = "id" if seed.gives_password else "password"
    unused = f"The node's {what} is not the one from {seed.origin}, so that does not protect it."
    if survives:
        # A TPM that nobody chose as a seed is not worth a word.
        is_chosen = is_unused and observation.seed_kind != "found-tpm"
        return [info("seed-not-in-use", f"{unused} The firmware does.", "")] if is_chosen else []
    fix = _in_firmware(root, observation)
    if seed.state == "ok" and plan.naming.chosen != plan.naming.present:
        message = "The node would not survive a re-image, since its name would no longer be held."
        fix = fix or "Set `node-name` in the agent's configuration."
        return [info("reimage-unprotected", message, fix)]
    if is_unused:
        renew = f"{observation.setup.seed.how_to_renew(root)}, and " if seed.is_spent else ""
        rotate = f"To survive a re-image, {renew}move to the seed: {root.command('rotate')}"
        keep_id = "Set `node-name` to the node's whole name, and turn `with-node-id` off."
        return [
            info("seed-not-in-use", unused, fix or (keep_id if seed.gives_password else rotate))
        ]
    message = "The identity would not survive a re-image."
    if seed.seal and not seed.seal.is_known_kind:
        message = "The seed is a kind of systemd credential that may not open after a re-image."
    return [info("reimage-unprotected", message, fix or _with_seed(root, observation, seed))]


def _in_firmware(root: Root, observation: Observation) -> str | None:
    if fickle_hypervisor(root):
        return None
    failed = {each.message for each in failed_writes(root)}
    firmware = (each.store for each in observation.writable if each.store.in_firmware)
    untried = (store for store in firmware if not any(store.shown in said for said in failed))
    if any(not store.why_volatile() for store in untried):
        return root.command("ensure")  # It is turned on, and only has to be written.
    return firmware_command(root, observation)


def _with_seed(root: Root, observation: Observation, seed: SeedState) -> str:
    provision = (
        "Nodes that share a seed share a password, so for many nodes use `render --fleet-key` with "
        "`--inventory`.\nFor this node alone, put the output of `nodepw-agent seed new` in "
        f"{root.shown(SEED_FILE)}"
    )
    if seed.needs_host_key:
        return "The seed is sealed to a key on this disk. Seal it to the TPM or to Tang instead."
    if seed.seal and not seed.seal.is_known_kind:
        return "Upgrade nodepw-agent, or seal the seed with clevis."
    if seed.state in ("invalid", "unavailable"):
        return "Mend the seed first."
    if observation.live.password:
        return f"{provision}, then: {root.command('rotate')}"
    return f"{provision}, before the agent first starts."
