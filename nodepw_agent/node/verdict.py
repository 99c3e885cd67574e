"""The server's last verdict on this node, kept so that `status` can show it without asking.

Every verdict is kept in /run. A refusal is also kept on a lasting disk, because a reboot does not
cure it. So a node that is accepted never writes to its disk for this.

The file holds nothing computed from the password. To notice a changed password, it lists the files
that held the password, each with its modification time. The verdict stands for as long as one of
them is unchanged and still holds the node's password.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, TypeVar

from nodepw_agent import causes
from nodepw_agent.agent import names
from nodepw_agent.agent.live import read_live
from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import Finding, error, on_node
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.node.node import Node
from nodepw_agent.node.observe import VERDICT_FILE
from nodepw_agent.stores.directory import RECORD_FILE
from nodepw_agent.wording import now, parse_time, time_text

T = TypeVar("T")

_ON_DISK = "/var/lib/nodepw-agent/verdict.json"
_FILE_LIMIT = 64 << 10
_DISK_SECONDS = 5


class LastVerdict(NamedTuple):
    node_name: str
    time: datetime
    refusal: Finding | None  # None if the node was accepted.

    @property
    def accepted(self) -> bool:
        return self.refusal is None

    @property
    def time_text(self) -> str:
        return time_text(self.time)


class _Kept(NamedTuple):
    verdict: LastVerdict
    machine: str
    next_name: str  # The name that the next start would have used. A rename ends the verdict.
    password_files: dict[str, int]


def last_verdict(node: Node) -> LastVerdict | None:
    """None if the server was never asked, or the password or the name has changed since."""
    kept = _about_this_password(node)
    return kept.verdict if kept and kept.next_name == (node.name or "") else None


def was_password_accepted(node: Node) -> bool:
    """Under the node's name, or the held one that removing the hook has let go of.

    Another name proves nothing: a server accepts any password for one that has no Secret.
    """
    kept = _about_this_password(node)
    if not kept or not kept.verdict.accepted:
        return False
    held = node.agent.full_name(node.plan.naming.chosen, node.plan.node_id)
    return kept.next_name in (node.name or "", held)


def refusal_findings(verdict: LastVerdict | None) -> list[Finding]:
    if not verdict or not verdict.refusal:
        return []
    cause = verdict.refusal
    message = f"The server refused {verdict.node_name} at {verdict.time_text}. {cause.message}"
    fix = ("To see whether it still does: ", on_node("check"), "\n", cause.fix)
    return [error(cause.code, message, fix, verdict.node_name)]


def remember_verdict(node: Node, node_name: str, refusal: Finding | None) -> None:
    """Keep the verdict on the observed password. Raises OSError if it could be kept nowhere."""
    password_files = _password_files(node)
    if read_live(node.root, node.agent.data_dir).password != node.live.password:
        return  # The password changed while the server was asked.
    fields = {
        "node_name": node_name,
        "time": time_text(now()),
        "refusal": refusal and {"code": refusal.code, "message": refusal.message},
        "machine": node.facts.machine,
        "next_name": node.name or "",
        "password_files": password_files,
    }
    data = json.dumps(fields, indent=2).encode() + b"\n"
    on_disk = None
    for place in _lasting_places(node) if refusal else ():
        with suppress(OSError):
            _write(node, place, data)
            on_disk = place
            break
    forget_verdict(node, but=on_disk)
    try:
        _write(node, VERDICT_FILE, data)
    except OSError:
        if not on_disk:
            raise


def forget_verdict(node: Node, but: str | None = None) -> None:
    for place in (*_lasting_places(node), VERDICT_FILE):
        if place != but and _read(node, place):
            with suppress(OSError):
                _at(node, place, files.remove_file)


def _about_this_password(node: Node) -> _Kept | None:
    places = (VERDICT_FILE, *_lasting_places(node))
    kept = next(filter(None, (_read(node, place) for place in places)), None)
    return kept if kept and kept.password_files.items() & _password_files(node).items() else None


def _lasting_places(node: Node) -> list[str]:
    """Beside a stored record if that lasts, since /var may be in RAM where a store is not."""
    stores = (each.store for each in node.facts.writable if not each.store.in_firmware)
    lasting = (f"{store.location}/verdict.json" for store in stores if not store.why_volatile())
    # The default comes first where it lasts: the report's sandbox can write nowhere else.
    return list(dict.fromkeys([*sorted(lasting, key=lambda place: place != _ON_DISK), _ON_DISK]))


def _password_files(node: Node) -> dict[str, int]:
    """The files that hold the node's password now, with their modification times."""
    live, record = node.live, node.plan.record
    password = live.password or (record.password if record else "")
    paths = [live.effective.path] if live.password else []
    paths += [
        f"{each.store.location}/{RECORD_FILE}"
        for each in node.facts.readings
        if not each.store.in_firmware and each.record and each.record.password == password
    ]
    times = {}
    for path in paths:
        with suppress(OSError):
            times[path] = _at(node, path, os.stat).st_mtime_ns
    return times


def _read(node: Node, place: str) -> _Kept | None:
    """None also for a damaged file, and for that of another machine which shares the store."""
    try:
        fields = json.loads(node.root.read(place, _FILE_LIMIT) or b"")
        name, refusal = str(fields["node_name"]), None
        if (said := fields["refusal"]) is not None:
            cause = causes.cause_with_code(str(said["code"])) or causes.UNEXPLAINED_REFUSAL
            fix = causes.remedy(cause, known_node(node.root, node.agent, name))
            refusal = error(str(said["code"]), str(said["message"]), fix, name)
        verdict = LastVerdict(name, parse_time(fields["time"]), refusal)
        times = {path: int(moment) for path, moment in fields["password_files"].items()}
        kept = _Kept(verdict, fields["machine"], fields["next_name"], times)
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ):
        return None
    return kept if kept.machine == node.facts.machine else None


def known_node(root: Root, agent: Agent, name: str | None) -> causes.KnownNode:
    """What a remedy may go by, of what the node itself can see."""
    return causes.KnownNode(
        name if name and names.is_valid(name) else "NODE",
        is_server=agent.is_server,
        distros=(agent.profile.distro,),
        unit=agent.unit.name,
        certificate_file=root.shown(agent.certificate_file),
    )


def _write(node: Node, place: str, data: bytes) -> None:
    _at(node, place, lambda path: files.replace_file(path, data, directory_mode=0o700))


def _at(node: Node, path: str, action: Callable[[str], T]) -> T:
    return node.root.guarded(path, Deadline(_DISK_SECONDS), lambda: action(node.root.path(path)))
