"""The words for the notes of a decision. Every command in a fix keeps `--root` and `--unit`."""

import os
import shlex
from collections.abc import Callable, Iterable

from nodepw_agent.agent import names
from nodepw_agent.agent.live import PASSWORD_FILE, too_large
from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import Finding, error, info, warning
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Record
from nodepw_agent.policy.observation import Observation
from nodepw_agent.policy.outcomes import Note, Outcome
from nodepw_agent.stores.base import Reading

_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class Wording:
    """One method for each code of a note."""

    def __init__(
        self, root: Root, seen: Observation, node_id: str, claim: str = "", is_hooked: bool = True
    ) -> None:
        """`claim` is the command that takes an identity back after a board swap, if known."""
        self._root, self._seen, self._node_id = root, seen, node_id
        self._claim, self._is_hooked = claim, is_hooked

    def of(self, notes: Iterable[Note | Finding]) -> list[Finding]:
        return [each if isinstance(each, Finding) else self._of_note(each) for each in notes]

    def reason(self, blocked: Outcome) -> Finding:
        return self.of(blocked.notes)[0]._replace(severity="error")

    def _of_note(self, note: Note) -> Finding:
        words: Callable[..., Finding] = getattr(self, note.code.replace("-", "_"))
        return words(*note.arguments)

    def unavailable(self, reading: Reading) -> Finding:
        return unavailable_finding(reading)

    def tpm_skipped(self, failure: Finding) -> Finding:
        return warning(
            "tpm-skipped", f"{failure.message} The node goes on without it.", failure.fix
        )

    def passed_over(self, reading: Reading) -> Finding:
        if not reading.store.uses_tpm:
            return unavailable_finding(reading)
        message = (
            f"The node goes on without its TPM: {reading.cause}. If an earlier image kept its "
            "password there or derived it from there, the server will refuse the new one."
        )
        heal = self._root.command("check", "--heal")
        fix = f"To get the old password back, install tpm2-tools or mend the TPM, then: {heal}"
        if self._seen.agent.with_node_id:  # Under its new id it is accepted, so nothing heals it.
            index = reading.store.location
            take = (
                f"tpm2_nvread -C {index} {index} | {self._root.command('import', '--force', '-')}"
            )
            fix = f"To get a stored identity back, install tpm2-tools or mend the TPM, then: {take}"
        return warning("tpm-skipped", message, fix)

    def too_large(self) -> Finding:
        finding = too_large(self._root.shown(self._seen.live.effective.path)).finding
        return finding._replace(severity="warning")

    def token_file(self) -> Finding:
        return token_file_finding(self._root, self._seen)

    def not_started(self) -> Finding:
        fix = f"Start the agent, or: {self._root.command('ensure')}"
        return error("no-password", "This node has no password, live or stored.", fix)

    def password_changed(self) -> Finding:
        file = self._root.shown(self._seen.live.effective.path)
        message = f"{file} differs from the stored password, which is kept as an earlier one."
        fix = f"If the cluster refuses the node: {self._root.command('check', '--heal')}"
        return warning("password-changed", message, fix)

    def password_lost(self, is_derived: bool) -> Finding:
        unless = ", unless the old one came from this seed too" if is_derived else ""
        return warning(
            "password-lost",
            f"The kubelet's certificate shows that this node had joined as "
            f"{self._seen.certified_name}, but its password is in no store. It gets a new one, "
            f"which the server will refuse under that name{unless}.",
            f"With a backup or an export: {self._root.command('import', '--force', 'FILE')}\n"
            "Else see whether the server refuses it, and what to do then: "
            + self._root.command("check", "--heal"),
        )

    def container(self) -> Finding:
        return warning(
            "no-firmware",
            "This container makes a password of its own, and does not use its host's TPM or UEFI "
            "variable, which all containers there share. Releases before 0.3.0 did.",
            "If its password came from there, and it is the only node on this host, configure "
            "`seed: {type: tpm}` or `stores: [{type: efi}]`, then: "
            + self._root.command("check", "--heal"),
        )

    def machine_unknown(self) -> Finding:
        message = "This machine has no known UUID or serial number, so clones cannot be noticed."
        fix = f"Before you copy this disk as a template: {self._root.command('forget')}"
        return info("machine-unknown", message, fix)

    def stopgap(self) -> Finding:
        message = (
            "This identity was made while the firmware did not answer, so it is a stopgap: it is "
            "not kept in firmware, and gives way to one there when the password file is lost."
        )
        fix = f"To keep this one instead: {self._root.command('forget', '--name')}"
        return warning("tpm-skipped", message, fix)

    def name_awaited(self, name: str) -> Finding:
        message = f"The host name is still {name or 'unset'}."
        return error("name-placeholder", message, "Give the host a name.")

    def name_placeholder(self, name: str) -> Finding:
        message = f"The host name is {name or 'unset'}, which other machines may have too."
        fix = "Give the host a name, or set `node-name` in the agent's configuration."
        return warning("name-placeholder", message, fix)

    def name_invalid(self, name: str) -> Finding:
        message = f"{name[:253]!r} is not a valid node name."
        return warning("name-invalid", message, f"Use {names.NAME_RULE}.")

    def name_foreign(self, name: str) -> Finding:
        message = f"The name {name} came with another machine's disk, so it is not being held."
        how = f"After a board swap, see how to claim it: {self._root.command('status')}"
        how = f"Only if this is that node, on a new board: {self._claim}" if self._claim else how
        return info("foreign-identity", message, f"Rename a clone. {how}")

    def name_unconfirmed(self, certified: str) -> Finding:
        return warning(
            "name-unconfirmed",
            f"The kubelet's certificate is for {certified}, but no record shows that this machine "
            "is that node and not a clone of it. So that name is not held.",
            "If it is that node, give the host that name again, and restart the agent.",
        )

    def name_held(self, held: str, present: str) -> Finding:
        if not self._is_hooked:
            message = f"The host name has changed, and without the hook {held} would be renamed."
            return warning("name-not-held", message, self._root.command("install"))
        message = f"The host name is now {present or 'unset'}; the node stays {held}."
        fix = f"To take the new name instead: {self._root.command('forget', '--name')}"
        return info("name-held", message, fix)

    def name_not_holdable(self, old: str, new: str) -> Finding:
        profile = self._seen.agent.profile
        how = f"give the kubelet --hostname-override=${{{profile.variable('NODE_NAME')}}}"
        how = "remove the empty `node-name`" if profile.has_password else how
        if (unit := self._seen.agent.unit).hook and not unit.has_own_pin_file:
            how = "renew the hook's drop-in"
        return self.renamed(old, new, f" To have the name held, {how}.")

    def renamed(self, old: str, new: str, remark: str = "") -> Finding:
        old = old if names.is_valid(old) else "OLD-NAME"  # It goes into a command line.
        # Several nodes that went back to a placeholder would be one Node.
        undo = f"If that is an accident, {self._way_back(old)}, and restart the agent.\n"
        return warning(
            "renamed",
            f"The node was {old}, and registers as {new} now. The old Node remains.{remark}",
            ("" if names.is_placeholder(self._base_name(old)) else undo)
            + f"If it is meant: {self._root.command('forget', '--name')}\n"
            + old_node_advice(old, self._seen.agent),
        )

    def _base_name(self, name: str) -> str:
        """The agent adds the id to whichever name it is given."""
        has_id = self._seen.agent.with_node_id
        return name.removesuffix(f"-{self._node_id.lower()}") if has_id else name

    def _way_back(self, old: str) -> str:
        agent = self._seen.agent
        if not agent.profile.has_password:
            return f"give the kubelet --hostname-override={old}"
        base_name = self._base_name(old)
        # YAML would read 0123 or `no` as something else than text.
        is_plain = base_name[0].isalpha() and base_name not in _YAML_WORDS
        setting = f"`node-name: {base_name}`" if is_plain else f'`node-name: "{base_name}"`'
        and_id = ", turn `with-node-id` off" if agent.with_node_id and base_name == old else ""
        return f"put {setting} in {self._root.shown(agent.profile.config_file)}{and_id}"


def one_about_the_tpm(findings: Iterable[Finding]) -> list[Finding]:
    """A silent TPM fails as a store and as a seed. The first finding about it says the most."""
    kept: list[Finding] = []
    for finding in findings:
        if finding.code != "tpm-skipped" or all(each.code != finding.code for each in kept):
            kept.append(finding)
    return kept


def how_to_claim(root: Root, record: Record, file: str | None) -> str:
    """The command for a board swap. A kubelet's record has only a name to claim."""
    if file and record.password:
        return root.command("import", "--force", file)
    return root.command("forget", "--name")


def old_node_advice(old: str, agent: Agent) -> str:
    """A node cannot see whether another machine has taken its old name since."""
    if agent.is_server:
        return (
            f"Keep the Node {old} if this server runs etcd: deleting it would remove this "
            "server's own etcd member."
        )
    return f"To see whose Node {old} is, and whether it can go: nodepw-agent cluster audit"


def unavailable_finding(reading: Reading) -> Finding:
    message = f"Cannot read {reading.store.shown}: {reading.cause}."
    if not reading.store.in_firmware:
        message = f"The store {reading.store.shown} is unavailable: {reading.cause}."
    is_skipped = reading.role.is_awaited == "until the timeout" and reading.store.uses_tpm
    return warning("tpm-skipped" if is_skipped else "store-unavailable", message, reading.fix)


def token_file_finding(root: Root, seen: Observation) -> Finding:
    setting, shared = seen.token_file_setting, root.shown(PASSWORD_FILE)
    own = f"{os.path.dirname(seen.agent.profile.config_file)}/{setting.removesuffix('-file')}"
    copy = shlex.join(["cp", "-p", shared, root.shown(own)])
    return warning(
        "password-is-token",
        f"The agent's `{setting}` is {shared}, so the join token is also the node's password. "
        "That file is neither saved nor changed.",
        f"1. Give the token a file of its own: {copy}\n"
        f"2. In the agent's settings, and wherever they are provisioned, set `{setting}: {own}`.\n"
        f"3. Move to a password of the node's own: {root.command('rotate')}",
    )
