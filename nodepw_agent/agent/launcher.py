"""What starts the agent, where that is not a systemd unit that takes our drop-in."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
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
_SERVICE_DIRECTORIES = {
    "runit": ("/var/service", "/etc/service", "/etc/sv", "/etc/runit/sv"),
    "s6": ("/etc/s6/sv", "/etc/s6-overlay/s6-rc.d", "/etc/services.d"),
}
_ENGINES = ("docker", "podman", "nerdctl", "ctr", "docker-compose", "podman-compose")
_VERBS = {"run", "start", "up", "exec", "play"}
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")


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
            service = _from_file(root, launcher, path, unit)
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
    for supervisor, directories in _SERVICE_DIRECTORIES.items():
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


def _from_file(root: Root, launcher: Launcher, path: str, unit: Unit) -> Unit:
    """A script is read for plain assignments and the agent's command. It is never run."""
    name = os.path.basename(path.removesuffix("/run"))
    # OpenRC's settings, runit's, and the files that K3s's installer adds.
    settings = [f"/etc/conf.d/{name}", f"{os.path.dirname(path)}/conf"]
    settings += [f"/etc/rancher/k3s/{name}.env"]
    text = "\n".join(map(root.read_setting, [*settings, path])).replace("\\\n", " ")
    text = re.sub(r"(?m)^\s*(#.*|export )", "", text)
    variables = {**unit.environment, **unit_syntax.parse_environment(text)}
    started = [
        variables[key] for key in ("ExecStart", "command", "command_args") if key in variables
    ]
    line = " ".join(started or re.findall(r"(?m)^\s*exec (.*(?:k3s|rke2).*)", text)[-1:])
    line = re.sub(r"\$\{?(\w+)[^}\s\"']*\}?", lambda match: variables.get(match[1], ""), line)
    command = tuple(unit_syntax.split_words(line))
    hook = (
        re.search(r"(?m)^.*nodepw-agent\S* ensure\b.*", text) if launcher.kind == "script" else None
    )
    hook_line, hook_file = (hook[0].strip(), path) if hook else ("", "")
    return Unit(name, True, command, line, variables, "/", hook_line, hook_file)


def _container(root: Root, unit: Unit) -> tuple[Launcher, Unit] | None:
    words = _engine_command(unit.command)
    if not words:
        return None
    is_subcommand = (
        word in ("agent", "server") and not before.startswith("-")
        for before, word in pairwise(words)
    )
    start = next((index for index, found in enumerate(is_subcommand, 1) if found), len(words))
    options, environment = words[:start], dict(unit.environment)
    for flag, value in _pairs(options):
        if flag in ("-e", "--env") and "=" in value:
            environment.update([(value.partition("=")[0], value.partition("=")[2])])
        elif flag == "--env-file":
            environment |= unit_syntax.parse_environment(root.read_setting(value))
    described = " ".join(options)
    if "up" in options:
        named = [value for flag, value in _pairs(options) if flag in ("-f", "--file")]
        paths = (os.path.join(unit.working_directory, each) for each in named or _COMPOSE_FILES)
        described = re.sub(r"(?m)^\s*#.*", "", "\n".join(map(root.read_setting, paths)))
    has_hosts_name = re.search(r"(--uts|--net|--network|network_mode)[=: ]+[\"']?host\b", described)
    own_name = re.search(r"(?:--hostname|\s-h|\shostname)[=: ]+[\"']?([\w.-]+)", described)
    launcher = Launcher(
        "container",
        os.path.basename(words[0]).removesuffix("-compose"),
        reads_host_files=shares_node_directory(described),
        host_name=own_name[1] if own_name else "" if has_hosts_name else None,
    )
    program = "rke2" if "rke2" in described else "k3s"
    unit = unit._replace(command=(program, *words[start:]), environment=environment)
    return launcher, unit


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


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each word, with what would be its value if it is a flag."""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        yield flag, value if equals else following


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
