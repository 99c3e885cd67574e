"""Exporting and importing an identity."""

import os

from nodepw_agent.agent import names
from nodepw_agent.findings import Finding, Problem
from nodepw_agent.host import efi
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.machine import machine_id
from nodepw_agent.host.root import Root
from nodepw_agent.host.text import read_argument, write_argument
from nodepw_agent.identity import Record
from nodepw_agent.node.messages import Wording, require_record, token_file
from nodepw_agent.node.node import COMMAND_SECONDS, Node
from nodepw_agent.node.save import switch_identity
from nodepw_agent.stores import nv_record, sealing
from nodepw_agent.stores import record as codec


def export_identity(root: Root, unit: str | None, path: str, force: bool) -> Record:
    record = require_record(Node.read(root, unit))
    if not force and os.path.isfile(path) and os.path.getsize(path):
        try:
            at_risk = _read(root, path).irreplaceable() - record.irreplaceable()
        except Problem:
            at_risk = {path}
        if at_risk:
            fix = "Name another file, or replace it with --force."
            raise Problem("file-exists", f"{path} exists and holds something else.", fix)
    write_argument(path, codec.encode(record))
    return record


def import_identity(
    root: Root, unit: str | None, path: str, force: bool
) -> tuple[Record, list[Finding]]:
    incoming = _read(root, path)
    with Node.changing(root, unit) as node:
        if not node.agent.profile.has_password:
            raise Problem("no-password", "A kubelet has no password to import.", "Check --unit.")
        if node.facts.token_file_setting:
            raise Problem.of(token_file(node))
        if not force:
            _refuse_surprises(node, incoming, path)
        present = node.plan.record or node.evidence.installation
        record = incoming.as_joined()._replace(
            id=incoming.id or node.plan.node_id,
            name=incoming.name or present.name,
            machine=node.facts.machine_id,
            origin="" if node.facts.machine_id else "import",
            renamed_from="",
            displaced=(),
            stopgap=False,
            disowned=present.disowned,
        )
        record = record.claiming(node.agent.full_name(record.name, record.id))
        # Older copies of the same identity must not push out the passwords in use here.
        record = record.with_earlier(*present.identities(), *incoming.earlier)
        findings = switch_identity(node, record)
        # The operator vouches that the node had joined under the imported name.
        name = node.agent.full_name(record.name, record.id)
        now = Node(root, node.again().facts._replace(accepted_name=name))
        findings += Wording(now, now.plan).of(now.plan.naming.notes)
    return record, [finding for finding in findings if finding.code != "foreign-identity"]


def _refuse_surprises(node: Node, incoming: Record, path: str) -> None:
    here, there = node.plan.naming.chosen, incoming.name
    fix = "If this machine is to be that node, and the other is gone for good, add --force."
    if machine_id(incoming.machine) and node.facts.owner_of(incoming) == "theirs":
        message = f"{path} is the identity of {there or 'a node'} on another machine."
        raise Problem("foreign-identity", message, fix)
    if (
        names.is_real(here)
        and there
        and here != there
        and not names.only_domain_differs(here, there)
    ):
        message = f"{path} is the identity of another node, {there}; this one is {here}."
        raise Problem("foreign-identity", message, fix)
    live = node.live
    replaces_id = node.agent.with_node_id and len({live.id, incoming.id} - {""}) > 1
    if live.password and (live.password != incoming.password or replaces_id):
        raise Problem(
            "password-exists",
            f"This node has a live password or id, which {path} would replace.",
            "Add --force. The present one is then kept as an earlier one.",
        )


def _read(root: Root, path: str) -> Record:
    data = read_argument(path, codec.RECORD_LIMIT)
    if data.startswith(efi.ATTRIBUTES + nv_record.MAGIC):
        data = data.removeprefix(efi.ATTRIBUTES)
    try:
        if data.startswith(nv_record.MAGIC):
            record = nv_record.decode(data)
        elif sealing.seal_of(data):
            deadline = Deadline(COMMAND_SECONDS)
            record = codec.decode(sealing.unseal(root, data, codec.RECORD_CREDENTIAL, deadline))
        else:
            record = codec.decode(data)
        if not record.password:
            raise codec.Damaged("it holds no password")
    except (codec.Damaged, codec.Newer, sealing.SealError) as failure:
        is_newer = isinstance(failure, codec.Newer)
        fix = "Upgrade nodepw-agent." if is_newer else "Name an unedited export or record."
        raise Problem("export-invalid", f"Cannot use {path}: {failure}.", fix) from None
    return record
