"""What starts the agent, where that is not a systemd unit that takes our drop-in.

A marker tells the kind of host. Its scripts are neither run nor parsed, only searched for the few
settings that say who the node is.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import Literal, NamedTuple

from nodepw_agent.agent import flags, unit_syntax
from nodepw_agent.agent.profiles import AGENT_UNITS, distro_by_name
from nodepw_agent.agent.unit import Unit
from nodepw_agent.host.root import Root

_AGENTS = ("k3s", "rke2")
# What each init system leaves in /run, and then the program that an image of it has.
_INITS = {
    "systemd": ("/run/systemd/system", "/lib/systemd/systemd", "/usr/lib/systemd/systemd"),
    "OpenRC": ("/run/openrc/softlevel", "/sbin/openrc-run", "/usr/bin/openrc-run"),
    "runit": ("/run/runit", "/sbin/runit-init", "/usr/bin/runit-init"),
    "s6": ("/run/s6", "/usr/bin/s6-linux-init"),
}
_OTHER_INITS = {"init": "init scripts", "procd": "procd", "dinit": "dinit"}  # By process 1's name.
_ROOTLESS_UNIT = "k3s-rootless.service"
# Each has a directory for a service, with a script named `run` in it. The enabled ones come first.
_SERVICES = {
    "runit": ("/var/service", "/etc/service", "/etc/sv", "/etc/runit/sv"),
    "s6": ("/etc/s6/sv", "/etc/s6-overlay/s6-rc.d", "/etc/services.d"),
}
_ENGINES = ("docker", "podman", "nerdctl", "ctr", "docker-compose", "podman-compose")
_VERBS = {"run", "start", "up", "exec", "play"}
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_VALUE = r"""[\s"',=]+([^\s"',\]]+)"""
_FLAG = re.compile(
    rf"(--(?:node-name|data-dir|config|server|(?:agent-)?token(?:-file)?)){_VALUE}"
    r"|(--(?:with-node-id|rootless)(?:=\w+)?)"
)
_VARIABLE = re.compile(r"""\b((?:K3S|RKE2)_[A-Z_]+)(?:=|: )["']?([^\s"']*)""")


class Launcher(NamedTuple):
    kind: Literal["unit", "nixos", "script", "rootless", "container"] = "unit"
    name: str = "systemd"  # The init system or the container engine.
    place: str = ""  # The script, or the home of a rootless agent.
    # False where the agent has an /etc/rancher/node of its own.
    reads_host_files: bool = True
    # A container's own host name. Empty if it has the host's; None if it gets a random one.
    host_name: str | None = ""

    @property
    def takes_drop_in(self) -> bool:
        return self.kind in ("unit", "container") and self.reads_host_files


def find_launcher(root: Root, unit: Unit) -> tuple[Launcher, Unit]:
    """Also returns the unit with the command, environment and hook that the agent really gets.

    It goes by what is there, never by what is missing: an image with no agent yet takes a drop-in.
    """
    init = _init_system(root)
    if not (unit.found and init == "systemd"):
        for launcher, path in _other_services(root, unit.name):
            service = _from_file(root, path, unit)
            # k3s-backup may be anything.
            is_usual = service.name == _ROOTLESS_UNIT or f"{service.name}.service" in AGENT_UNITS
            if is_usual or {"agent", "server"}.intersection(service.command):
                return launcher, service
        if init not in ("systemd", ""):
            return Launcher("script", init), unit._replace(found=False, hook="", hook_file="")
    if distro_by_name(unit.name) != "kubelet" and (container := _container(root, unit)):
        return container
    system = unit_syntax.parse_environment(root.read_setting("/etc/os-release")).get("ID")
    if system == "nixos" or root.exists("/etc/NIXOS"):
        return Launcher("nixos", "NixOS"), unit
    return Launcher(), unit


def rootless(home: str) -> Launcher:
    return Launcher("rootless", "rootless K3s", home, reads_host_files=False)


def _init_system(root: Root) -> str:
    """The one that runs; else the one that is installed; else nothing."""
    running = (name for name, (mark, *_) in _INITS.items() if root.exists(mark))
    installed = (name for name, (_, *programs) in _INITS.items() if any(map(root.exists, programs)))
    if name := next(running, "") or next(installed, ""):
        return name
    return _OTHER_INITS.get(root.read_setting("/proc/1/comm").strip(), "")


def _other_services(root: Root, unit: str) -> Iterator[tuple[Launcher, str]]:
    """Each service that may be an agent and is no system unit, with the file that starts it."""
    enabled = _names_in(root, "/etc/runlevels/default")

    def agents_in(directory: str) -> list[str]:
        names = [name for name in _names_in(root, directory) if name.startswith(_AGENTS)]
        if unit not in AGENT_UNITS:  # The operator has named one.
            names = [name for name in names if unit in (name, f"{name}.service")]
        return [f"{directory}/{name}" for name in sorted(names, key=lambda n: n not in enabled)]

    if not root.exists(_INITS["systemd"][0]):  # systemd makes a unit of such a script.
        for path in agents_in("/etc/init.d"):
            is_openrc = "openrc-run" in root.read_setting(path).partition("\n")[0]
            yield Launcher("script", "OpenRC" if is_openrc else "init scripts", path), path
    for supervisor, directories in _SERVICES.items():
        for path in (f"{each}/run" for directory in directories for each in agents_in(directory)):
            yield Launcher("script", supervisor, path), path
    for home in _homes(root):
        for path in agents_in(f"{home}/.config/systemd/user"):
            yield rootless(home), path
        if unit in AGENT_UNITS and root.exists(f"{home}/.rancher/k3s/agent"):
            yield rootless(home), f"{home}/.config/systemd/user/{_ROOTLESS_UNIT}"


def _names_in(root: Root, directory: str) -> list[str]:
    with suppress(OSError):  # Such as another user's home.
        return root.names_in(directory)
    return []


def _homes(root: Root) -> list[str]:
    users = (line.split(":") for line in root.read_setting("/etc/passwd").splitlines())
    listed = [user[5] for user in users if len(user) == 7 and not user[6].endswith("nologin")]
    return list(dict.fromkeys([*listed, *(f"/home/{name}" for name in _names_in(root, "/home"))]))


def _from_file(root: Root, path: str, unit: Unit) -> Unit:
    name = os.path.basename(path.removesuffix("/run"))
    # OpenRC's settings, runit's, and the file that K3s's installer adds.
    beside = (
        f"/etc/conf.d/{name}",
        f"{os.path.dirname(path)}/conf",
        f"/etc/rancher/k3s/{name}.env",
    )
    text = _uncommented(root, *beside, path)
    service = _with_settings_in(text, Unit(name, True, environment=unit.environment))
    if hook := re.search(r".*nodepw-agent\S* ensure\b.*", text):
        return service._replace(hook=hook[0].strip(), hook_file=path)
    return service


def _container(root: Root, unit: Unit) -> tuple[Launcher, Unit] | None:
    if not (words := _engine_command(unit.command)):
        return None
    line = re.sub(r"^(\S+) --config[ =]\S+", r"\1", " ".join(words))  # That one is the engine's.
    named = re.findall(r" --env-file[ =](\S+)", line)
    if "up" in words:
        named += re.findall(r" (?:-f|--file)[ =](\S+)", line) or _COMPOSE_FILES
    paths = (os.path.join(unit.working_directory, each) for each in named)
    text = f"{_uncommented(root, *paths)}\n{line}"
    has_hosts_name = re.search(r"(--uts|--net|--network|network_mode)[=: ]+[\"']?host\b", text)
    own_name = re.search(r"(?:--hostname|\s-h|\shostname)[=: ]+[\"']?([\w.-]+)", text)
    launcher = Launcher(
        "container",
        os.path.basename(words[0]).removesuffix("-compose"),
        reads_host_files=shares_node_directory(text),
        host_name=own_name[1] if own_name else "" if has_hosts_name else None,
    )
    return launcher, _with_settings_in(text, unit)


def _uncommented(root: Root, *paths: str) -> str:
    text = "\n".join(map(root.read_setting, paths)).replace("\\\n", " ")
    return re.sub(r"(?m)(^|[ \t])#.*|^[ \t]*export ", "", text)


def _with_settings_in(text: str, unit: Unit) -> Unit:
    """One rule for every kind of script: the agent's long flags and variables, wherever they are.

    Without them the hook would take the host name for the node's, and derive another password.
    """
    known = {**unit.environment, **unit_syntax.parse_environment(text)}

    def expanded(value: str) -> str:
        value = re.sub(r"\$\{?(\w+)\}?", lambda match: known.get(match[1], match[0]), value)
        return unit_syntax.UNKNOWN if "$" in value or "`" in value else value

    words = re.findall(r"""[^\s"',=\[\]]+""", text)
    roles = (
        word
        for before, word in pairwise(words)
        if word in ("agent", "server") and not re.match(r"--?\w", before)  # Not `--name server`.
    )
    command = ["rke2" if "rke2" in text else "k3s", *islice(roles, 1)]
    for flag, value, switch in _FLAG.findall(text):
        command.append(switch or f"{flag}={expanded(value)}")
    variables = {name: expanded(value) for name, value in _VARIABLE.findall(text)}
    return unit._replace(command=tuple(command), environment={**unit.environment, **variables})


def _engine_command(command: tuple[str, ...]) -> list[str]:
    """From the engine's name on. Empty also if a shell line starts the agent itself as well."""
    commands = [list(command)]
    if command and os.path.basename(command[0]) in ("sh", "bash", "dash"):
        script = flags.first_value(command, "-c", "-ec", "-lc")
        commands = [unit_syntax.split_words(each) for each in re.split(r"[;&|\n]", script)]
    found: list[str] = []
    for words in commands:
        programs = [os.path.basename(word) for word in words]
        first = next((each for each in programs if each in (*_ENGINES, *_AGENTS, "kubelet")), None)
        if first and first not in _ENGINES:
            return []
        if first and _VERBS.intersection(words):
            found = words[programs.index(first) :]
    return found


def shares_node_directory(described: str) -> bool:
    """Whether the host's /etc/rancher/node is at the same path in the container."""
    path, end = r"(/etc(?:/rancher(?:/node(?:/password)?)?)?)", r"/?(?![\w/.-])"
    if re.search(rf"(?:^|[\s\"'=]|-v){path}/?:\1{end}", described):
        return True
    sources, targets = (
        set(re.findall(rf"\b(?:{keys})[=:]\s*[\"']?{path}{end}", described))
        for keys in ("source|src", "target|dst|destination")
    )
    return bool(sources & targets)
