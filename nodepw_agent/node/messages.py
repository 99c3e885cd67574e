"""The words for what a decision notes, and for how the stores stand."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping

from nodepw_agent.agent import names
from nodepw_agent.agent.live import PASSWORD_FILE, too_large
from nodepw_agent.config import CONFIG_FILE
from nodepw_agent.findings import (
    TRY_LATER,
    Command,
    Finding,
    Fix,
    Problem,
    error,
    info,
    on_cluster,
    on_node,
    warning,
)
from nodepw_agent.host import durability
from nodepw_agent.host.machine import is_container
from nodepw_agent.identity import Record
from nodepw_agent.node.node import Node, how_to_claim
from nodepw_agent.node.observe import other_firmware
from nodepw_agent.policy.outcome import Note, Outcome, Remark, SkippedSeed, UnreadStore
from nodepw_agent.stores.base import FORMER_DEFAULT, KEEP_IN_FIRMWARE, OTHER_FIRMWARE, Reading
from nodepw_agent.stores.directory import RECORD_FILE
from nodepw_agent.stores.registry import firmware_stores

HEAL = on_node("check", "--heal")
_TAKE_NAME = on_node("forget", "--name")


# The notes of a decision


class Wording:
    def __init__(
        self, node: Node, outcome: Outcome, claim: Command | None = None, is_hooked: bool = True
    ) -> None:
        """`claim` is the command that takes an identity back after a board swap, if known."""
        self._node, self._outcome = node, outcome
        self._claim, self._is_hooked = claim, is_hooked

    def of(self, remarks: Iterable[Remark]) -> list[Finding]:
        return [self._finding(each) for each in remarks]

    def reason(self, blocked: Outcome) -> Finding:
        return self.of(blocked.notes)[0]._replace(severity="error")

    def _finding(self, remark: Remark) -> Finding:
        if isinstance(remark, Finding):
            return remark
        if isinstance(remark, SkippedSeed):
            return tpm_skipped(remark.failure)
        if isinstance(remark, UnreadStore):
            is_skipped_tpm = remark.code == "passed-over" and remark.reading.store.uses_tpm
            return self._no_tpm(remark.reading) if is_skipped_tpm else unavailable(remark.reading)
        return self._of_note(remark)

    def _of_note(self, note: Note) -> Finding:
        root, name = self._node.root, note.name
        match note.code:
            case "token-file":
                return token_file(self._node)
            case "too-large":
                finding = too_large(root.shown(self._node.live.effective.path)).finding
                return finding._replace(severity="warning")
            case "not-started":
                return NO_PASSWORD
            case "password-changed":
                file = root.shown(self._node.live.effective.path)
                message = (
                    f"{file} differs from the stored password, which is kept as an earlier one."
                )
                return warning(note.code, message, ("If the cluster refuses the node: ", HEAL))
            case "password-lost":
                return self._password_lost()
            case "container":
                return _CONTAINER
            case "machine-unknown":
                return _MACHINE_UNKNOWN
            case "stopgap":
                return _STOPGAP
            case "name-awaited":
                message = f"The host name is still {name or 'unset'}."
                return error("name-placeholder", message, "Give the host a name.")
            case "name-placeholder":
                message = f"The host name is {name or 'unset'}, which other machines may have too."
                fix = "Give the host a name, or set `node-name` in the agent's configuration."
                return warning(note.code, message, fix)
            case "name-invalid":
                message = f"{name[:253]!r} is not a valid node name."
                return warning(note.code, message, f"Use {names.NAME_RULE}.")
            case "name-foreign":
                return self._name_foreign(name)
            case "name-unconfirmed":
                return warning(
                    note.code,
                    f"The kubelet's certificate is for {name}, but no record shows that this "
                    "machine is that node and not a clone of it. So that name is not held.",
                    "If it is that node, give the host that name again, and restart the agent.",
                )
            case "name-held":
                return self._name_held(name, note.new_name)
            case "name-not-holdable":
                remark = f" To have the name held, {self._how_to_hold()}."
                return self.renamed(name, note.new_name, remark)
            case "renamed":
                return self.renamed(name, note.new_name)

    def _no_tpm(self, reading: Reading) -> Finding:
        message = (
            f"The node goes on without its TPM: {reading.cause}. If an earlier image kept its "
            "password there or derived it from there, the server will refuse the new one."
        )
        mend = "install tpm2-tools or mend the TPM, then: "
        fix: Fix = (f"To get the old password back, {mend}", HEAL)
        if self._node.agent.with_node_id:  # Under its new id it is accepted, so nothing heals it.
            index = reading.store.location
            take = (f"tpm2_nvread -C {index} {index} | ", on_node("import", "--force", "-"))
            fix = (f"To get a stored identity back, {mend}", take)
        return warning("tpm-skipped", message, fix)

    def _password_lost(self) -> Finding:
        is_derived = self._outcome.action == "derived"
        unless = ", unless the old one came from this seed too" if is_derived else ""
        return warning(
            "password-lost",
            f"The kubelet's certificate shows that this node had joined as "
            f"{self._node.facts.certified_name}, but its password is in no store. It gets a new "
            f"one, which the server will refuse under that name{unless}.",
            (
                ("With a backup or an export: ", on_node("import", "--force", "FILE")),
                ("\nElse see whether the server refuses it, and what to do then: ", HEAL),
            ),
        )

    def _name_foreign(self, name: str) -> Finding:
        message = f"The name {name} came with another machine's disk, so it is not being held."
        how = ("After a board swap, see how to claim it: ", on_node("status"))
        if self._claim:
            how = ("Only if this is that node, on a new board: ", self._claim)
        return info("foreign-identity", message, ("If this machine is a clone, rename it. ", how))

    def _name_held(self, held: str, present: str) -> Finding:
        if not self._is_hooked:
            message = f"The host name has changed, and without the hook {held} would be renamed."
            return warning("name-not-held", message, on_node("install"))
        message = f"The host name is now {present or 'unset'}; the node stays {held}."
        return info("name-held", message, ("To take the new name instead: ", _TAKE_NAME))

    def _how_to_hold(self) -> str:
        agent = self._node.agent
        if agent.unit.hook and not agent.unit.has_own_pin_file:
            return "renew the hook's drop-in"
        if agent.profile.has_password:
            return "remove the empty `node-name`"
        return f"give the kubelet --hostname-override=${{{agent.profile.variable('NODE_NAME')}}}"

    def renamed(self, old: str, new: str, remark: str = "") -> Finding:
        old = old if names.is_valid(old) else "OLD-NAME"  # It goes into a command line.
        undo = f"If that is an accident, {self._way_back(old)}, and restart the agent.\n"
        if names.is_placeholder(self._base_name(old)):
            undo = ""  # Several nodes that went back to a placeholder would be one Node.
        return warning(
            "renamed",
            f"The node was {old}, and registers as {new} now. The old Node remains.{remark}",
            (undo, "If it is meant: ", _TAKE_NAME, "\n", old_node_advice(self._node, old)),
        )

    def _base_name(self, name: str) -> str:
        """The agent adds the id to whichever name it is given."""
        has_id = self._node.agent.with_node_id
        return name.removesuffix(f"-{self._outcome.node_id.lower()}") if has_id else name

    def _way_back(self, old: str) -> str:
        agent = self._node.agent
        if not agent.profile.has_password:
            return f"give the kubelet --hostname-override={old}"
        base_name = self._base_name(old)
        and_id = ", turn `with-node-id` off" if agent.with_node_id and base_name == old else ""
        file = self._node.root.shown(agent.profile.config_file)
        return f"put `node-name: {names.as_yaml(base_name)}` in {file}{and_id}"


NO_PASSWORD = error(
    "no-password",
    "This node has no password, live or stored.",
    ("Start the agent, or: ", on_node("ensure")),
)
_CONTAINER = warning(
    "no-firmware",
    "This container makes a password of its own, and does not use its host's TPM or UEFI "
    "variable, which all containers there share. Releases before 0.3.0 used them.",
    (
        "If its password came from there, and it is the only node on this host, configure "
        "`seed: {type: tpm}` or `stores: [{type: efi}]`, then: ",
        HEAL,
    ),
)
_MACHINE_UNKNOWN = info(
    "machine-unknown",
    "This machine has no known UUID or serial number, so clones cannot be noticed.",
    ("Before you copy this disk as a template: ", on_node("forget")),
)
_STOPGAP = warning(
    "tpm-skipped",
    "This identity was made while the firmware did not answer, so it is a stopgap. It is not kept "
    "in firmware. If firmware has an identity, that replaces it once the password file is lost.",
    ("To keep this one instead: ", _TAKE_NAME),
)


def tpm_skipped(failure: Finding) -> Finding:
    return warning("tpm-skipped", f"{failure.message} The node goes on without it.", failure.fix)


def one_about_the_tpm(findings: Iterable[Finding]) -> list[Finding]:
    """A silent TPM fails as a store and as a seed. The first finding about it says the most."""
    kept: list[Finding] = []
    for finding in findings:
        if finding.code != "tpm-skipped" or all(each.code != finding.code for each in kept):
            kept.append(finding)
    return kept


def old_node_advice(node: Node, old: str) -> Fix:
    """A node cannot see whether another machine has taken its old name since."""
    if node.agent.is_server:
        return (
            f"Keep the Node {old} if this server runs etcd: deleting it would remove this "
            "server's own etcd member."
        )
    return (f"To see whose Node {old} is, and whether it can go: ", on_cluster("audit"))


def token_file(node: Node) -> Finding:
    setting, shared = node.facts.token_file_setting, node.root.shown(PASSWORD_FILE)
    own = f"{os.path.dirname(node.agent.profile.config_file)}/{setting.removesuffix('-file')}"
    copy = shlex.join(["cp", "-p", shared, node.root.shown(own)])
    return warning(
        "password-is-token",
        f"The agent's `{setting}` is {shared}, so the join token is also the node's password. "
        "That file is neither saved nor changed.",
        (
            f"1. Give the token a file of its own: {copy}\n",
            f"2. In the agent's settings, and where they come from, set `{setting}: {own}`.\n",
            ("3. Move to a password of the node's own: ", on_node("rotate")),
        ),
    )


def require_record(node: Node) -> Record:
    """The live identity with all that the stores add to it. Raises if there is none to work on."""
    if node.plan.record and node.plan.record.password:
        return node.plan.record
    if node.facts.token_file_setting:
        raise Problem.of(token_file(node))
    if node.live.password:
        raise too_large(node.root.shown(node.live.effective.path))
    for reading in node.facts.unavailable:
        raise Problem.of(unavailable(reading), TRY_LATER)
    raise Problem.of(NO_PASSWORD)


# The stores


def unavailable(reading: Reading) -> Finding:
    store = reading.store
    message = f"The store {store.shown} is unavailable: {reading.cause}."
    if store.in_firmware:
        message = f"Cannot read {store.shown}: {reading.cause}."
    is_skipped = reading.role.is_awaited == "until the timeout" and store.uses_tpm
    code = "tpm-skipped" if is_skipped else "store-unavailable"
    return warning(code, message, reading.fix, store.location)


def about_stores(
    node: Node, asides: Mapping[str, str] = {}, in_firmware: bool | None = None
) -> list[Finding]:
    """After a save, `asides` has the files that it set aside, and `in_firmware` is known."""
    facts, readings = node.facts, node.evidence.readings
    firmware = [each for each in readings if each.store.in_firmware and each.role.is_written]
    if in_firmware is None:
        in_firmware = any(map(facts.own_record, firmware))
    reported = ("always",) if in_firmware else ("always", "if no other firmware works")
    findings = []
    for reading in readings:
        is_missed = reading.role.is_reported in reported
        if reading.state == "unavailable" and is_missed:
            findings.append(unavailable(reading))
        if reading.role == FORMER_DEFAULT:
            findings.append(_no_longer_configured(node, reading))
        if reading.state == "empty" and reading.cause and is_missed:
            message = f"The identity cannot be saved in {reading.store.shown}: {reading.cause}."
            findings.append(warning("store-unwritable", message, reading.fix))
        if reading.state == "damaged":
            findings.append(_damaged(reading, asides.get(reading.store.location)))
    if facts.setup.settings.keep_in_firmware and not firmware:
        message = "`keep-in-firmware` is on, but this machine has neither a TPM nor UEFI variables."
        fix = "Turn either on. Or give the node a seed, or a disk that a re-image does not erase."
        if is_container(node.root):
            message = "`keep-in-firmware` is on, but a container has no firmware of its own."
            fix = "Give it a volume for /etc/rancher/node, or a seed."
        findings.append(info("no-firmware", message, fix))
    if foreign := [reading for reading in readings if facts.is_foreign(reading)]:
        newest = max(
            foreign, key=lambda r: (r.record.serial if r.record else 0, not r.store.in_firmware)
        )
        findings.append(_foreign(node, newest, asides.get(newest.store.location)))
    return findings


def _damaged(reading: Reading, aside: str | None) -> Finding:
    message = f"The record in {reading.store.shown} is damaged: {reading.cause}."
    message += f" It was set aside as {aside}." if aside else ""
    fix: Fix = "Check the hardware." if aside else ("To write it anew: ", on_node("ensure"))
    if not reading.role.is_written:
        fix = ("To write it anew: ", on_node("install", "--keep-in-firmware"))
    return warning("store-damaged", message, fix)


def _no_longer_configured(node: Node, reading: Reading) -> Finding:
    message = f"{reading.store.shown} is no longer configured, but has the only record."
    clear = on_node("forget", "--store", reading.store.location)
    if node.facts.writable:
        return info("store-retired", message, ("Once a configured store has it: ", clear))
    message += " It is not kept up to date, yet a lost password would be restored from it."
    return warning("store-retired", message, ("Configure a store, or rely on the seed: ", clear))


def _foreign(node: Node, reading: Reading, aside: str | None) -> Finding:
    store, record = reading.store, reading.record or Record()
    message = (
        f"The record in {store.shown} is that of {record.name or 'a node'} on another machine "
        f"({record.machine or 'one with no UUID'})."
    )
    set_aside = f" It was set aside as {aside}." if aside else ""
    if reading.own_aside:
        message += f"{set_aside} This machine's own record was found among those set aside."
        fix = "If two machines share this store, give each a directory of its own."
        return warning("foreign-identity", message, fix)
    message += f" This {'machine' if store.in_firmware else 'disk'} was cloned or moved.{set_aside}"
    in_place = None if store.in_firmware else f"{node.root.path(store.location)}/{RECORD_FILE}"
    claim = how_to_claim(record, aside or in_place) if aside or in_place else on_node("ensure")
    return warning(
        "foreign-identity", message, ("Only if this is that node, on a new board: ", claim)
    )


# An identity that is kept only in RAM


def can_save_durably(node: Node) -> bool:
    return any(each.store.why_volatile() is None for each in node.facts.writable)


def not_durable(node: Node, survives: bool) -> Finding:
    volatile = [(store.shown, store.why_volatile()) for store in node.setup.stores]
    reasons = "; ".join(f"{shown} is {why}" for shown, why in volatile if why)
    reasons = reasons or "no lasting store holds it"
    fix: Fix = on_node("ensure" if node.agent.unit.hook else "install")
    if any(each.is_late for each in node.facts.having(KEEP_IN_FIRMWARE)):
        fix = ("Mend the firmware that does not answer. Or, to keep this identity: ", _TAKE_NAME)
    if not can_save_durably(node):
        fix = firmware_command(node) or where_to_store(node)
        if not firmware_stores(node.root):
            reasons += "; and this machine has no TPM or UEFI variables of its own"
    if survives:
        message = f"The agent's own file is the only lasting copy: {reasons}."
        return info("not-durable", message, fix)
    return warning("not-durable", f"The identity would not survive a reboot: {reasons}.", fix)


def firmware_command(node: Node) -> Command | None:
    """The command that keeps the identity in firmware, unless it would change nothing here."""
    useless = {
        each.store.location
        for each in node.facts.having(OTHER_FIRMWARE)
        if not each.with_role(KEEP_IN_FIRMWARE).is_writable or each.store.why_volatile()
    }
    if all(store.location in useless for store in other_firmware(node.root, node.setup)):
        return None
    return on_node("install", "--keep-in-firmware")


def where_to_store(node: Node) -> str:
    if mount := durability.lasting_mount(node.root):
        store = {"type": "dir", "path": f"{mount.rstrip('/')}/nodepw-agent", "mount": mount}
        fix = f"{mount} would do. Configure `stores: [{json.dumps(store)}]`"
    else:
        fix = "Mount a disk, say at /var/mnt/state, and name a directory on it under `stores`"
    return (
        f"{fix} in {node.root.shown(CONFIG_FILE)}.\n"
        "Or give the node a seed (`render --fleet-key`), or turn on the chart's `autoRepair`."
    )
