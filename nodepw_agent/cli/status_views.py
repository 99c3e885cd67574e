"""A node's status as text, as JSON fields and as Prometheus metrics."""

from collections import Counter
from collections.abc import Sequence

from nodepw_agent import __version__
from nodepw_agent.findings import Finding
from nodepw_agent.node.status import Status
from nodepw_agent.stores.base import Reading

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
    observation, naming, seed = status.observation, status.plan.naming, status.seed
    agent, record = observation.agent, status.plan.record
    return {
        "node_name": status.node_name,
        "distro": agent.profile.distro,
        "unit": agent.unit.name,
        "installed": status.installed,
        "machine": observation.machine or None,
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
        "stores": [_store(status, reading) for reading in observation.readings],
        "seed": {
            "type": seed.type,
            "state": seed.state,
            "sealed_with": seed.seal.tool if seed.seal else None,
            "in_use": seed.protects,
        },
        "survives": {"reboot": status.survival.reboot, "reimage": status.survival.reimage},
    }


def text(status: Status) -> str:
    observation, naming, seed = status.observation, status.plan.naming, status.seed
    agent, record = observation.agent, status.plan.record
    registered = "not known"
    if naming.registered:
        registered = f"{naming.registered_in_full}, from {_NAME_SOURCES[naming.registered_from]}"
    password = [_password_state(status)]
    password += ["a standby is staged"] if record and record.standby else []
    password += [f"{len(record.earlier)} earlier"] if record and record.earlier else []
    rows = [
        ("Node", f"{status.node_name or 'name unknown'} ({agent.profile.distro})"),
        ("Present name", f"{naming.present or 'unknown'}, from {_NAME_SOURCES[agent.name_source]}"),
        ("Registered as", registered),
        ("Hook", f"{'installed' if status.installed else 'NOT installed'} on {agent.unit.name}"),
        ("Password", ", ".join(password)),
    ]
    for reading in observation.readings:
        notes = [_store_state(status, reading)]
        notes += [f"sealed with {reading.seal.tool}"] if reading.seal else []
        notes += [] if reading.state == "unavailable" else [_lasting(reading)]
        rows.append(("Store", f"{reading.store.shown}: {', '.join(notes)}"))
    in_use = "in use" if seed.protects else "not in use"
    in_use += f", sealed with {seed.seal.tool}" if seed.seal else ""
    rows.append(("Seed", f"{seed.origin}: {in_use}" if seed.state == "ok" else seed.state))
    reboot, reimage = ("yes" if each else "NO" for each in status.survival[:2])
    if status.survival.reimage and seed.protects and seed.type in ("file", "credential"):
        reimage += ", with the same seed provisioned"
    rows.append(("Survives", f"reboot: {reboot}, re-image: {reimage.lower()}"))
    return "\n".join(f"{label:<15}{value}" for label, value in rows)


def metrics(status: Status | None, findings: Sequence[Finding]) -> str:
    """With no status, only that it could not be had, and why."""
    lines = _gauge("up", "Whether the status could be read.", [({}, status is not None)])
    if status:
        agent = status.observation.agent
        about = {"version": __version__, "distro": agent.profile.distro}
        about["node_name"] = status.node_name or ""
        events = {"reboot": status.survival.reboot, "reimage": status.survival.reimage}
        stores = [
            ({"type": reading.store.type, "location": reading.store.location}, reading)
            for reading in status.observation.readings
        ]
        lines += _gauge("info", "Which node this is.", [(about, 1)])
        lines += _gauge("installed", "Whether the hook is installed.", [({}, status.installed)])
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
    if not status.observation.agent.profile.has_password:
        return "not needed"
    if status.observation.live.password:
        return "in place"
    return "stored" if status.plan.action == "restored" else "none"


def _store(status: Status, reading: Reading) -> dict[str, object]:
    return {
        "type": reading.store.type,
        "path" if reading.store.type == "dir" else "index": reading.store.location,
        "state": _store_state(status, reading),
        "durable": _is_durable(reading),
        "sealed_with": reading.seal.tool if reading.seal else None,
    }


def _store_state(status: Status, reading: Reading) -> str:
    if status.observation.is_foreign(reading):
        return "foreign"
    stored, current = reading.record, status.plan.record
    return "stale" if stored and current and stored.password != current.password else reading.state


def _is_durable(reading: Reading) -> bool:
    # With nothing read, the mount that we would judge may not be the store's own.
    is_there = reading.state != "unavailable" or bool(reading.data)
    return is_there and reading.store.why_volatile() is None


def _lasting(reading: Reading) -> str:
    return reading.store.why_volatile() or "durable"
