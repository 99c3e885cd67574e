"""Finding the agent's unit, what systemd would start for it, and who owns its files."""

import glob
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nodepw_agent.agent import unit_syntax
from nodepw_agent.agent.live import pin_file
from nodepw_agent.agent.profiles import AGENT_UNITS, DEFAULT_UNIT, SERVER_UNITS, distro_by_name
from nodepw_agent.findings import Aim, Problem, usage
from nodepw_agent.host.machine import read_hostname
from nodepw_agent.host.root import Root
from nodepw_agent.identity import from_bytes

DROP_IN = "90-nodepw-agent.conf"
LOCAL_UNITS = "/etc/systemd/system"
_DIRECTORIES = (
    "/etc/systemd/system.control",
    "/run/systemd/transient",
    LOCAL_UNITS,
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789:-_.\\@"
_FILE_LIMIT = 1 << 20


class Unit(NamedTuple):
    name: str
    found: bool = False
    command: tuple[str, ...] = ()
    command_as_written: str = ""
    environment: Mapping[str, str] = {}
    working_directory: str = "/"
    hook: str = ""  # The ExecStartPre line that runs us, if there is one.
    hook_file: str = ""
    pins: Mapping[str, str] = {}  # The variables that the hook has given it.
    has_own_pin_file: bool = False

    def __repr__(self) -> str:
        return f"Unit({self.name!r})"

    @property
    def hook_program(self) -> str:
        """What the hook's line runs; empty if that cannot be told."""
        try:
            words = unit_syntax.split_words(
                unit_syntax.expand_specifiers(self.hook, {"n": self.name})
            )
            if "ensure" not in words:  # Then it is in a shell's script.
                words = shlex.split(words[-1].replace("$$", "$"))
            return words[words.index("ensure") - 1].lstrip("-@:+!")
        except (ValueError, IndexError):
            return ""


def aim_at(directory: str | None, unit: str | None) -> Aim:
    """For --root and --unit. RKE2's and K3s's own units are found without being named."""
    is_usual = unit is None or unit.removesuffix(".service") + ".service" in AGENT_UNITS
    root = None if directory is None else os.path.realpath(directory)
    return Aim(None if is_usual else unit, root)


def unit_name(root: Root, given: str | None) -> str:
    if given is None:
        return _find_unit(root)
    if not given or given.startswith(("-", ".")) or given.lower().strip(_NAME_CHARACTERS):
        raise usage(f"{given!r} is not a unit's name.", "Try --unit k3s-agent.service.")
    return given.removesuffix(".service") + ".service"


def is_second_unit(root: Root, name: str) -> bool:
    """Whether the host's agent is another unit than this one."""
    try:
        first = _find_unit(root)
        return first != name and (bool(_unit_files(root, first)[0]) or root.exists(pin_file(first)))
    except OSError:
        return False


def read_unit(root: Root, name: str, inherited: Mapping[str, str] | None) -> Unit:
    """`inherited` is the environment of a caller that this very unit started. May raise OSError."""
    main, drop_ins = _unit_files(root, name)
    lists: dict[str, list[str]] = {}
    hook = hook_file = ""
    for path in [main, *drop_ins] if main else drop_ins:
        for key, value in unit_syntax.service_settings(_read(root, path)):
            lists[key] = [*lists.get(key, []), value] if value else []
            if key == "ExecStartPre" and (not value or " ensure --unit " in value):
                hook, hook_file = value, path
    specifiers = _specifiers(root, name)

    def expanded(key: str) -> list[str]:
        return [unit_syntax.expand_specifiers(value, specifiers) for value in lists.get(key, [])]

    # With no unit to read, the caller's own environment is all that there is to go by.
    environment = dict(inherited or ({} if main else os.environ))
    has_own_pin_file = any(pin_file(name) in each for each in expanded("EnvironmentFile"))
    pins = unit_syntax.parse_environment(root.read_setting(pin_file(name)))
    for variable, value in pins.items():
        if environment.get(variable) == value:  # Ours, and not the operator's.
            del environment[variable]
    for word in unit_syntax.split_words(" ".join(expanded("Environment"))):
        variable, equals, value = word.partition("=")
        if equals:
            environment[variable] = value
    usual = (
        [] if main else [f"/etc/{place}/{specifiers['N']}" for place in ("default", "sysconfig")]
    )
    for path in _environment_files(root, usual + expanded("EnvironmentFile"), name):
        environment.update(unit_syntax.parse_environment(_read(root, path)))
    for word in unit_syntax.split_words(" ".join(expanded("UnsetEnvironment"))):
        environment.pop(word, None)

    written = "".join(expanded("ExecStart")[-1:])
    line = written.lstrip("-@:+!|")
    words = unit_syntax.split_words(line)
    if ":" not in written[: len(written) - len(line)]:
        words = unit_syntax.expand_variables(words, environment)
    directory = "".join(expanded("WorkingDirectory")[-1:]).lstrip("-") or "/"
    unit = Unit(name, bool(main), tuple(words), written, environment, directory, hook, hook_file)
    return unit._replace(pins=pins, has_own_pin_file=has_own_pin_file)


def unit_file(root: Root, name: str) -> str:
    """The main file that is in force; empty if there is none."""
    return _unit_files(root, name)[0]


def hooked_units(root: Root, directories: Iterable[str] = _DIRECTORIES) -> list[str]:
    """The services that have our drop-in, or a mask in its place."""
    found = (
        name.removesuffix(".d")
        for directory in filter(root.exists, directories)
        for name in root.names_in(directory)
        if name.endswith(".service.d") and root.has_entry(f"{directory}/{name}/{DROP_IN}")
    )
    return list(dict.fromkeys(found))


def enabled_units(root: Root) -> set[str]:
    wanted = [name for name in root.names_in(LOCAL_UNITS) if name.endswith((".wants", ".requires"))]
    return {name for target in wanted for name in root.names_in(f"{LOCAL_UNITS}/{target}")}


def _find_unit(root: Root) -> str:
    """RKE2 installs both of its units, so the enabled one counts, then the one that has run."""
    present = {
        name
        for directory in filter(root.exists, _DIRECTORIES)
        for name in root.names_in(directory)
        if name.endswith(".service") and (name in AGENT_UNITS or name.startswith("k3s-"))
    }
    enabled = enabled_units(root)

    def rank(name: str) -> tuple[bool, bool, bool, int, str]:
        has_served = name in SERVER_UNITS and root.exists(
            f"/var/lib/rancher/{distro_by_name(name)}/server"
        )
        order = (*AGENT_UNITS, name).index(name)
        return name not in enabled, order == len(AGENT_UNITS), not has_served, order, name

    # k3s-NAME is an agent only if it runs K3s: k3s-backup.service may be anything.
    agents = (
        name for name in sorted(present, key=rank) if name in AGENT_UNITS or _runs_k3s(root, name)
    )
    agent, hooked = next(agents, None), hooked_units(root)
    # A plain kubelet, or a unit under a name of its own, counts if it is what the hook serves.
    others = [name for name in hooked if name not in AGENT_UNITS]
    others = others if others == hooked else [n for n in others if _unit_files(root, n)[0]]
    if others and agent not in hooked:
        return others[0]
    return agent or DEFAULT_UNIT


def _runs_k3s(root: Root, name: str) -> bool:
    text = root.read_setting(_unit_files(root, name)[0])
    commands = (value for key, value in unit_syntax.service_settings(text) if key == "ExecStart")
    return any({"agent", "server"} & set(unit_syntax.split_words(line)) for line in commands)


def _unit_files(root: Root, name: str) -> tuple[str, list[str]]:
    prefix, at, _ = name.removesuffix(".service").partition("@")
    names = [name, f"{prefix}@.service"] if at else [name]
    dashes = [index for index, character in enumerate(prefix) if character == "-"]
    owners = [*names, *(f"{prefix[: index + 1]}.service" for index in reversed(dashes)), "service"]
    directories = [directory for directory in _DIRECTORIES if root.exists(directory)]
    mains = [f"{d}/{each}" for each in names for d in directories if root.has_entry(f"{d}/{each}")]
    drop_ins: dict[str, str] = {}
    for place in (f"{directory}/{owner}.d" for directory in directories for owner in owners):
        for entry in root.names_in(place):
            if entry.endswith(".conf") and not entry.startswith("."):
                drop_ins.setdefault(entry, f"{place}/{entry}")
    return "".join(mains[:1]), [drop_ins[entry] for entry in sorted(drop_ins)]


def _environment_files(root: Root, settings: list[str], unit: str) -> Iterator[str]:
    for path in (setting.removeprefix("-") for setting in settings):
        if path == pin_file(unit) or not path.startswith("/") or unit_syntax.UNKNOWN in path:
            continue
        if any(character in path for character in "*?["):
            yield from sorted(glob.glob(path.lstrip("/"), root_dir=root.directory or "/"))
        else:
            yield path


def _specifiers(root: Root, name: str) -> dict[str, str]:
    stem, hostname = name.removesuffix(".service"), read_hostname(root)
    prefix, _, instance = stem.partition("@")
    by_name = {"n": name, "N": stem, "p": prefix, "i": instance, "j": prefix.rpartition("-")[2]}
    by_host = {"H": hostname, "l": hostname.partition(".")[0]}
    return {**by_name, **by_host, "E": "/etc", "S": "/var/lib", "t": "/run"}


def is_masked(root: Root, path: str) -> bool:
    return root.inside(root.reachable_path(path)) == "/dev/null"


def _read(root: Root, path: str) -> str:
    return "" if is_masked(root, path) else from_bytes(root.read(path, _FILE_LIMIT) or b"")


# OKD's machine-config daemon degrades the node if a file that it owns changes

# The daemon's copy of the MachineConfig that is in force, which holds an Ignition config.
CURRENT_CONFIG = "/etc/machine-config-daemon/currentconfig"
_MACHINE_CONFIG_LIMIT = 1 << 26


def owned_by_machine_config(root: Root) -> set[str]:
    """Their paths. There are none on other hosts."""
    if (text := root.read(CURRENT_CONFIG, _MACHINE_CONFIG_LIMIT)) is None:
        return set()
    try:
        config = json.loads(text)["spec"]["config"] or {}
        paths = {file["path"] for file in (config.get("storage") or {}).get("files") or ()}
        for unit in (config.get("systemd") or {}).get("units") or ():
            path = f"{LOCAL_UNITS}/{unit['name']}"
            paths |= {f"{path}.d/{drop_in['name']}" for drop_in in unit.get("dropins") or ()}
            paths |= {path} if unit.get("contents") else set()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Problem(
            "io-error",
            f"{root.shown(CURRENT_CONFIG)} is not a MachineConfig, so it is not known which units "
            "the machine-config daemon owns.",
            "Try again when `oc get machineconfigpool` shows this node's pool as updated.",
        ) from None
    return paths
