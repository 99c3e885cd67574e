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
from datetime import datetime, timezone
from typing import NamedTuple, TypeVar

from nodepw_agent.agent.live import read_live
from nodepw_agent.boot.observe import VERDICT_FILE
from nodepw_agent.findings import Finding, error
from nodepw_agent.host import files
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.node.current import name_in_use
from nodepw_agent.policy.decision import current_plan
from nodepw_agent.policy.observation import Observation
from nodepw_agent.stores.directory import RECORD_FILE

T = TypeVar("T")

_ON_DISK = "/var/lib/nodepw-agent/verdict.json"
_FILE_LIMIT = 64 << 10
_DISK_SECONDS = 5
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


class LastVerdict(NamedTuple):
    node_name: str
    time: datetime
    refusal: Finding | None  # None if the node was accepted.

    @property
    def accepted(self) -> bool:
        return self.refusal is None

    @property
    def time_text(self) -> str:
        return self.time.strftime(_TIME_FORMAT)


class _Kept(NamedTuple):
    verdict: LastVerdict
    machine: str
    next_name: str  # The name that the next start would have used. A rename ends the verdict.
    password_files: dict[str, int]


def last_verdict(root: Root, observation: Observation) -> LastVerdict | None:
    """None if the server was never asked, or the password or the name has changed since."""
    kept = _about_this_password(root, observation)
    return kept.verdict if kept and kept.next_name == _next_name(observation) else None


def was_password_accepted(root: Root, observation: Observation) -> bool:
    """Under the node's name, or the held one that removing the hook has let go of.

    Another name proves nothing: a server accepts any password for one that has no Secret.
    """
    kept = _about_this_password(root, observation)
    if not kept or not kept.verdict.accepted:
        return False
    plan = current_plan(observation)
    held = observation.agent.full_name(plan.naming.chosen, plan.node_id)
    return kept.next_name in (_next_name(observation), held)


def _about_this_password(root: Root, observation: Observation) -> _Kept | None:
    places = (VERDICT_FILE, *_lasting_places(observation))
    kept = next(filter(None, (_read(root, observation, place) for place in places)), None)
    if kept and kept.password_files.items() & _password_files(root, observation).items():
        return kept
    return None


def refusal_findings(root: Root, observation: Observation) -> list[Finding]:
    verdict = last_verdict(root, observation)
    if not verdict or not verdict.refusal:
        return []
    cause = verdict.refusal
    message = f"The server refused {verdict.node_name} at {verdict.time_text}. {cause.message}"
    fix = f"To see whether it still does: {root.command('check')}\n{cause.fix}"
    return [error(cause.code, message, fix)]


def remember_verdict(
    root: Root, observation: Observation, node_name: str, refusal: Finding | None
) -> None:
    """Keep the verdict on the observed password. Raises OSError if it could be kept nowhere."""
    password_files = _password_files(root, observation)
    if read_live(root, observation.agent.data_dir).password != observation.live.password:
        return  # The password changed while the server was asked.
    fields = {
        "node_name": node_name,
        "time": datetime.now(timezone.utc).strftime(_TIME_FORMAT),
        "refusal": refusal and {key: getattr(refusal, key) for key in ("code", "message", "fix")},
        "machine": observation.machine,
        "next_name": _next_name(observation),
        "password_files": password_files,
    }
    data = json.dumps(fields, indent=2).encode() + b"\n"
    on_disk = None
    for place in _lasting_places(observation) if refusal else ():
        with suppress(OSError):
            _write(root, place, data)
            on_disk = place
            break
    _remove(root, observation, but=on_disk)
    try:
        _write(root, VERDICT_FILE, data)
    except OSError:
        if not on_disk:
            raise


def forget_verdict(root: Root, observation: Observation) -> None:
    _remove(root, observation, but=None)


def _lasting_places(observation: Observation) -> list[str]:
    """Beside a stored record if that lasts, since /var may be in RAM where a store is not."""
    stores = (each.store for each in observation.writable if not each.store.in_firmware)
    lasting = (f"{store.location}/verdict.json" for store in stores if not store.why_volatile())
    # The default comes first where it lasts: the report's sandbox can write nowhere else.
    return list(dict.fromkeys([*sorted(lasting, key=lambda place: place != _ON_DISK), _ON_DISK]))


def _next_name(observation: Observation) -> str:
    return name_in_use(observation, current_plan(observation)) or ""


def _password_files(root: Root, observation: Observation) -> dict[str, int]:
    """The files that hold the node's password now, with their modification times."""
    live, record = observation.live, current_plan(observation).record
    password = live.password or (record.password if record else "")
    paths = [live.effective.path] if live.password else []
    paths += [
        f"{each.store.location}/{RECORD_FILE}"
        for each in observation.readings
        if not each.store.in_firmware and each.record and each.record.password == password
    ]
    times = {}
    for path in paths:
        with suppress(OSError):
            times[path] = _at(root, path, os.stat).st_mtime_ns
    return times


def _read(root: Root, observation: Observation, place: str) -> _Kept | None:
    """None also for a damaged file, and for that of another machine which shares the store."""
    try:
        fields = json.loads(root.read(place, _FILE_LIMIT) or b"")
        time = datetime.fromisoformat(fields["time"].replace("Z", "+00:00"))
        cause = fields["refusal"]
        refusal = None
        if cause is not None:
            refusal = error(str(cause["code"]), str(cause["message"]), str(cause["fix"]))
        verdict = LastVerdict(str(fields["node_name"]), time.astimezone(timezone.utc), refusal)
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
    return kept if kept.machine == observation.machine else None


def _write(root: Root, place: str, data: bytes) -> None:
    def write(path: str) -> None:
        files.make_directory(os.path.dirname(path), 0o700)
        files.remove_temporaries(path)
        files.write_file(path, data)

    _at(root, place, write)


def _remove(root: Root, observation: Observation, but: str | None) -> None:
    for place in (*_lasting_places(observation), VERDICT_FILE):
        if place != but and _read(root, observation, place):
            with suppress(OSError):
                _at(root, place, files.remove_file)


def _at(root: Root, path: str, action: Callable[[str], T]) -> T:
    return root.guarded(path, Deadline(_DISK_SECONDS), lambda: action(root.path(path)))
