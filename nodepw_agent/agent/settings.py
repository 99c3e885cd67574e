"""The agent's settings: flags, then configuration, then environment."""

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple

from nodepw_agent.agent import flags
from nodepw_agent.agent.flags import config_arguments
from nodepw_agent.agent.launcher import Launcher, find_launcher, rootless
from nodepw_agent.agent.profiles import (
    KUBELET_CERTIFICATE,
    PROFILES,
    SERVER_UNITS,
    Profile,
    distro_by_name,
)
from nodepw_agent.agent.unit import Unit, read_unit
from nodepw_agent.agent.unit_syntax import UNKNOWN
from nodepw_agent.findings import Finding, info, warning
from nodepw_agent.host.files import reason
from nodepw_agent.host.root import Root

NameSource = Literal["flag", "config", "environment", "hostname", "cloud", "unknown"]

_VARIABLES = {
    "server": "URL",
    "token": "TOKEN",
    "token-file": "TOKEN_FILE",
    "agent-token": "AGENT_TOKEN",
    "agent-token-file": "AGENT_TOKEN_FILE",
    "node-name": "NODE_NAME",
    "data-dir": "DATA_DIR",
    "datastore-endpoint": "DATASTORE_ENDPOINT",
    "cloud-provider-name": "CLOUD_PROVIDER_NAME",
    "node-name-from-cloud-provider-metadata": "NODE_NAME_FROM_CLOUD_PROVIDER_METADATA",
}
_NAME_WORDS = ("node-name", "NODE_NAME", "with-node-id", "--config", "CONFIG_FILE")
_KUBELET_PROGRAMS = ("kubelet", "kubenswrapper", "hyperkube")


class Agent(NamedTuple):
    unit: Unit
    profile: Profile
    options: Mapping[str, str] = {}
    name_source: NameSource = "unknown"
    with_node_id: bool = False
    # False when the name variable that we write would not reach the agent.
    can_hold: bool = True
    findings: tuple[Finding, ...] = ()
    launcher: Launcher = Launcher()

    def __repr__(self) -> str:
        return f"Agent({self.unit.name!r})"

    @property
    def given_name(self) -> str:
        return self.options.get("node-name", "").lower()

    @property
    def uses_id(self) -> bool:
        """Also where we cannot read its settings, since it may."""
        return self.with_node_id or self.name_source == "unknown"

    @property
    def is_server(self) -> bool:
        by_name = self.unit.name in SERVER_UNITS
        return _subcommand(self.unit) == "server" if _subcommand(self.unit) else by_name

    @property
    def founds_cluster(self) -> bool:
        """Whether it is a server that, with an empty disk, would start a cluster of its own."""
        has_cluster = self.options.get("server") or self.options.get("datastore-endpoint")
        return self.is_server and not has_cluster

    @property
    def is_wrapped(self) -> bool:
        return bool(self.unit.command) and not _subcommand(self.unit)

    @property
    def data_dir(self) -> str:
        return self.path(self.options.get("data-dir") or self.profile.data_dir)

    @property
    def certificate_file(self) -> str:
        if self.profile.has_password:
            return f"{self.data_dir}/agent/client-kubelet.crt"
        return KUBELET_CERTIFICATE

    def path(self, path: str) -> str:
        return os.path.join(self.unit.working_directory, path).replace(UNKNOWN, "?")

    def full_name(self, base_name: str, node_id: str) -> str:
        """Empty when a part of it is unknown."""
        if not self.with_node_id:
            return base_name
        return f"{base_name}-{node_id}" if base_name and node_id else ""


def read_agent(root: Root, name: str, inherited: Mapping[str, str] | None = None) -> Agent:
    """Never fails: settings that cannot be read leave the name unknown, with a finding.

    `unit.hook` is empty unless something runs the hook, and the agent reads what that writes.
    """
    agent = _read_settings(root, name, inherited)
    if agent.options.get("rootless", "false") in flags.TRUE and agent.launcher.kind != "rootless":
        agent = agent._replace(launcher=rootless("~USER"))
    launcher, unit = agent.launcher, agent.unit
    if not launcher.reads_host_files:
        agent = agent._replace(unit=unit._replace(hook="", hook_file=""))
    if launcher.kind in ("unit", "nixos") and unit.has_own_pin_file:
        return agent
    if launcher.kind == "unit" and not unit.hook:
        return agent  # `install` would let it hold a name.
    if agent.name_source == "hostname" and launcher.host_name:
        options = {**agent.options, "node-name": launcher.host_name}
        agent = agent._replace(options=options, name_source="flag")
    elif agent.name_source == "hostname" and launcher.host_name is None and agent.unit.hook:
        message = f"The container of {name} has no fixed host name, so each new one is a new Node."
        unnamed = warning("agent-config", message, "Give it --hostname, or the agent --node-name.")
        agent = agent._replace(findings=(*agent.findings, unnamed))
    return agent._replace(can_hold=False)


def _read_settings(root: Root, name: str, inherited: Mapping[str, str] | None) -> Agent:
    agent = Agent(Unit(name), PROFILES[distro_by_name(name) or "rke2"])
    try:
        launcher, unit = find_launcher(root, read_unit(root, name, inherited))
        programs = (distro_by_name(os.path.basename(word)) for word in unit.command[:1])
        distro = distro_by_name(unit.name) or next(programs, None) or "rke2"
        agent = Agent(unit, PROFILES[distro], launcher=launcher)
        if not agent.profile.has_password:
            return _with_kubelet_name(agent)
        variables = {key: agent.profile.variable(suffix) for key, suffix in _VARIABLES.items()}
        options = {k: unit.environment[v] for k, v in variables.items() if unit.environment.get(v)}
        # Kept if the rest fails: the data directory still says where a leftover password is.
        command_line = flags.parse_flags(_arguments(unit))
        agent = agent._replace(options={**options, **flags.final_values(command_line)})
        return _with_configuration(root, agent, command_line)
    except OSError as failure:
        cause = f"{failure.filename}: {reason(failure)}"
        fix = "Run it as root." if isinstance(failure, PermissionError) else "Mend that file."
    except flags.Refused as failure:
        cause, fix = str(failure), f"Correct the settings of {name}."
    message = f"The node's name is unknown, as the agent's settings cannot be read: {cause}."
    return agent._replace(findings=(warning("agent-config", message, fix),))


def _with_configuration(root: Root, agent: Agent, command_line: list[tuple[str, str]]) -> Agent:
    unit, profile = agent.unit, agent.profile
    main = unit.environment.get(profile.variable("CONFIG_FILE"))
    main = main or flags.first_value(_arguments(unit), "--config", "-c") or profile.config_file
    arguments, findings = config_arguments(root, agent.path(main))
    configured = flags.parse_flags(arguments)
    explicit = flags.final_values([*configured, *command_line])
    options = {**agent.options, **explicit}
    before_flags = " ".join(unit.command[: len(unit.command) - len(_arguments(unit))])
    if any(word in before_flags for word in _NAME_WORDS):
        raise flags.Refused(f"{unit.name} sets the name through a wrapper")
    if agent.is_wrapped:
        message = f"{unit.name} starts a wrapper; any flags that it adds cannot be seen."
        findings.append(info("agent-config", message, f"Keep name settings in {main}."))
    relative_to = "" if main.startswith("/") else unit.working_directory
    if UNKNOWN in relative_to + main + options.get("node-name", ""):
        raise flags.Refused("the name depends on a systemd specifier, YAML tag or open quote")

    def switch(key: str) -> bool:
        return flags.parse_switch(key, options.get(key, "false"))

    source: NameSource = "hostname"
    if profile.distro == "rke2" and (
        switch("node-name-from-cloud-provider-metadata")
        or options.get("cloud-provider-name") == "aws"
    ):
        source = "cloud"
    elif options.get("node-name"):
        from_file: NameSource = "config" if "node-name" in explicit else "environment"
        source = "flag" if "node-name" in dict(command_line) else from_file
    can_hold = "node-name" not in explicit
    return agent._replace(
        options=options,
        name_source=source,
        with_node_id=switch("with-node-id"),
        can_hold=can_hold,
        findings=tuple(findings),
    )


def _with_kubelet_name(agent: Agent) -> Agent:
    unit, variable = agent.unit, agent.profile.variable("NODE_NAME")
    by_flag = flags.first_value(unit.command, "--hostname-override")
    by_variable = unit.environment.get(variable, "")
    if UNKNOWN in by_flag + by_variable:
        raise flags.Refused("the name depends on a systemd specifier")
    is_direct = any(os.path.basename(word) in _KUBELET_PROGRAMS for word in unit.command[:1])
    can_hold = not is_direct or variable in unit.command_as_written
    name = by_flag or (by_variable if can_hold else "")
    source: NameSource = "environment" if name == by_variable else "flag"
    if flags.first_value(unit.command, "--cloud-provider") not in ("", "external"):
        source = "cloud"
    elif not name:
        source = "hostname"
    return agent._replace(options={"node-name": name}, name_source=source, can_hold=can_hold)


def _subcommand(unit: Unit) -> str:
    return next((word for word in unit.command[1:] if word in ("agent", "server")), "")


def _arguments(unit: Unit) -> tuple[str, ...]:
    subcommand = _subcommand(unit)
    return unit.command[unit.command.index(subcommand, 1) + 1 :] if subcommand else ()
