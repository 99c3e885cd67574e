"""A node's status as text, as JSON fields and as Prometheus metrics."""

from collections import Counter
from collections.abc import Sequence

from nodepw_agent import __version__
from nodepw_agent.findings import Finding
from nodepw_agent.node.status import Status
from nodepw_agent.stores.base import CONFIGURED, KEEP_IN_FIRMWARE, OTHER_FIRMWARE, Reading

_NAME_SOURCES = {
    "flag": "a flag",
    "config": "the agent's configuration",
    "environment": "the unit's environment",
    "hostname": "the host name",
    "cloud": "the cloud provider",
    "unknown": "settings that cannot be read",
    "record": "the stored record",
    "certificate": "the kubelet's certificate",
}


def fields(status: Status) -> dict[str, object]:
    facts, naming, seed = status.node.facts, status.node.plan.naming, status.outlook.seed
    agent, record = facts.agent, status.node.plan.record
    return {
        "node_name": status.node.name,
        "distro": agent.profile.distro,
        "unit": agent.unit.name,
        "installed": status.installed,
        "started_by": agent.launcher.name,
        "machine": facts.machine_id or None,
        "name": {
            "present": naming.present or None,
            "present_from": agent.name_source,
            "registered": naming.registered_in_full or None,
            "registered_from": naming.registered_from or None,
        },
        "password": {
            "state": _password_state(status),
            "standby": bool(record and record.standby),
            "earlier": len(record.earlier) if record else 0,
        },
        "stores": [_store(status, reading) for reading in _stores_in_use(status)],
        "seed": {
            "type": seed.type,
            "state": seed.state,
            "sealed_with": seed.seal.tool if seed.seal else None,
            "in_use": seed.protects,
        },
        "survives": {
            "reboot": status.outlook.survives.reboot,
            "reimage": status.outlook.survives.reimage,
        },
        "reimage_needs": status.outlook.survives.needs,
        "next_start": {
            "action": status.outlook.next_start.action,
            "node_name": status.outlook.next_start.node_name,
            "can_start": status.outlook.next_start.can_start,
        },
        "verdict": status.verdict
        and {"accepted": status.verdict.accepted, "time": status.verdict.time_text},
    }


def outlook(status: Status) -> list[str]:
    """What `install` ends with."""
    reboot, reimage = status.outlook.survives[:2]
    lines = [status.outlook.next_start.summary]
    if status.verdict and not status.verdict.accepted:
        lines.append(f"The server REFUSED this node's password at {status.verdict.time_text}.")
    if reimage or status.node.setup.settings.keep_in_firmware:
        would = "would" if reimage else "would NOT"
        lines.append(f"This node {would} survive a re-image{_provisos(status)}.")
    if status.outlook.survives.lacks_only_hook:
        return [*lines, "This node would NOT survive a reboot, until its boot supplies the hook."]
    return [*lines, f"This node would {'' if reboot else 'NOT '}survive a reboot."]


def text(status: Status) -> str:
    facts, naming, seed = status.node.facts, status.node.plan.naming, status.outlook.seed
    agent, record = facts.agent, status.node.plan.record
    registered = "not known"
    if naming.registered:
        registered = f"{naming.registered_in_full}, from {_NAME_SOURCES[naming.registered_from]}"
    password = [_password_state(status)]
    password += ["a standby is staged"] if record and record.standby else []
    password += [f"{len(record.earlier)} earlier"] if record and record.earlier else []
    rows = [
        ("Node", f"{status.node.name or 'name unknown'} ({agent.profile.distro})"),
        ("Present name", f"{naming.present or 'unknown'}, from {_NAME_SOURCES[agent.name_source]}"),
        ("Registered as", registered),
        ("Hook", _hook(status)),
        ("Password", ", ".join(password)),
    ]
    for reading in _stores_in_use(status):
        notes = [_store_state(status, reading)]
        notes += [f"sealed with {reading.seal.tool}"] if reading.seal else []
        notes += [] if reading.state == "unavailable" else [_lasting(reading)]
        notes += [] if reading.role.is_written else ["read but not written"]
        kept_aside = status.kept_aside.get(reading.store.location)
        notes += [f"{kept_aside} set aside"] if kept_aside else []
        rows.append(("Store", f"{reading.store.shown}: {', '.join(notes)}"))
    in_use = "in use" if seed.protects else "not in use"
    in_use += f", sealed with {seed.seal.tool}" if seed.seal else ""
    if seed.protects or facts.seed_kind in ("provisioned", "tpm"):
        rows.append(("Seed", f"{seed.origin}: {in_use}" if seed.state == "ok" else seed.state))
    if verdict := status.verdict:
        word = "accepted" if verdict.accepted else "REFUSED"
        rows.append(("Server", f"{word} the password at {verdict.time_text}"))
    rows.append(("Next start", status.outlook.next_start.in_brief))
    reboot = "yes" if status.outlook.survives.reboot else "NO"
    reimage = "yes" if status.outlook.survives.reimage else "no"
    if status.outlook.survives.reimage and seed.protects and seed.type in ("file", "credential"):
        reimage += ", with the same seed provisioned"
    reimage += _provisos(status)
    rows.append(("Survives", f"reboot: {reboot}, re-image: {reimage}"))
    return "\n".join(f"{label:<15}{value}" for label, value in rows)


def metrics(status: Status | None, findings: Sequence[Finding]) -> str:
    """With no status, only that it could not be had, and why."""
    lines = _gauge("up", "Whether the status could be read.", [({}, status is not None)])
    if status:
        agent = status.node.agent
        about = {"version": __version__, "distro": agent.profile.distro}
        about["node_name"] = status.node.name or ""
        events = {
            "reboot": status.outlook.survives.reboot,
            "reimage": status.outlook.survives.reimage,
        }
        stores = [
            ({"type": reading.store.type, "location": reading.store.location}, reading)
            for reading in _stores_in_use(status)
        ]
        lines += _gauge("info", "Which node this is.", [(about, 1)])
        lines += _gauge("installed", "Whether the hook is installed.", [({}, status.installed)])
        can_start, verdict = status.outlook.next_start.can_start, status.verdict
        lines += _gauge("can_start", "Whether the agent could start now.", [({}, can_start)])
        is_refused = verdict is not None and not verdict.accepted
        lines += _gauge("refused", "Whether the server last refused it.", [({}, is_refused)])
        times: list[tuple[dict[str, str], int]] = (
            [({}, int(verdict.time.timestamp()))] if verdict else []
        )
        lines += _gauge("verdict_timestamp_seconds", "When the server last judged it.", times)
        lines += _gauge(
            "survives",
            "Whether the identity would survive this event.",
            [({"event": event}, survives) for event, survives in events.items()],
        )
        lines += _gauge(
            "store_ok",
            "Whether the store holds this node's record.",
            [(labels, _store_state(status, reading) == "ok") for labels, reading in stores],
        )
        lines += _gauge(
            "store_durable",
            "Whether the store lasts through a reboot.",
            [(labels, _is_durable(reading)) for labels, reading in stores],
        )
    counts = Counter((finding.code, finding.severity) for finding in findings)
    samples = [({"code": code, "severity": level}, n) for (code, level), n in counts.items()]
    return "\n".join(lines + _gauge("findings", "Findings by code.", samples))


def _hook(status: Status) -> str:
    launcher, unit = status.node.agent.launcher, status.node.agent.unit
    if launcher.takes_drop_in:
        yet = " (the agent's unit is not here yet)" if status.installed and not unit.found else ""
        return f"{'installed' if status.installed else 'NOT installed'} on {unit.name}{yet}"
    if status.installed:
        return f"run by {unit.hook_file}"
    return f"NOT possible as this host is set up ({launcher.name})"


def _provisos(status: Status) -> str:
    needs = " and ".join(status.outlook.survives.needs)
    return needs and f", if {needs}"


def _gauge(name: str, meaning: str, samples: Sequence[tuple[dict[str, str], int]]) -> list[str]:
    name = f"nodepw_agent_{name}"
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"]
    for labels, value in samples:
        pairs = ",".join(f'{key}="{_escaped(label)}"' for key, label in labels.items())
        lines.append(f"{name}{{{pairs}}} {value:d}" if pairs else f"{name} {value:d}")
    return lines


def _escaped(label: str) -> str:
    shown = "".join(character if character.isprintable() else "?" for character in label)
    return shown.replace("\\", "\\\\").replace('"', '\\"')


def _password_state(status: Status) -> str:
    if not status.node.agent.profile.has_password:
        return "not needed"
    if not status.node.agent.launcher.reads_host_files:
        return "out of reach"
    if status.node.live.password:
        return "in place"
    return "stored" if status.node.plan.action == "restored" else "none"


def _store(status: Status, reading: Reading) -> dict[str, object]:
    return {
        "type": reading.store.type,
        reading.store.location_key: reading.store.location,
        "state": _store_state(status, reading),
        "durable": _is_durable(reading),
        "sealed_with": reading.seal.tool if reading.seal else None,
        "configured": reading.role in (CONFIGURED, KEEP_IN_FIRMWARE),
        "set_aside": status.kept_aside.get(reading.store.location, 0),
    }


def _stores_in_use(status: Status) -> list[Reading]:
    """Of the firmware that we merely found, only what has a record, or is next to get one."""
    facts = status.node.facts
    readings = [each for each in status.node.evidence.readings if each.role != OTHER_FIRMWARE]
    readings += [each for each in facts.having(OTHER_FIRMWARE) if each.data]
    in_use = [
        each
        for each in readings
        if each.role not in (KEEP_IN_FIRMWARE, OTHER_FIRMWARE) or each.data
    ]
    if any(each.store.in_firmware and each.role.is_written for each in in_use):
        return in_use
    unused = [each for each in readings if each not in in_use]
    return in_use + sorted(unused, key=lambda each: not each.is_writable)[:1]


def _store_state(status: Status, reading: Reading) -> str:
    if status.node.facts.is_foreign(reading):
        return "foreign"
    stored, current = reading.record, status.node.plan.record
    return "stale" if stored and current and stored.password != current.password else reading.state


def _is_durable(reading: Reading) -> bool:
    # With nothing read, the mount that we would judge may not be the store's own.
    is_there = reading.state != "unavailable" or bool(reading.data)
    return is_there and reading.store.why_volatile() is None


def _lasting(reading: Reading) -> str:
    return reading.store.why_volatile() or "durable"
