"""The proxy that the agent uses to reach its servers, chosen by the rules of Go's httpproxy."""

import ipaddress
import ssl
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from nodepw_agent.agent.flags import Refused, parse_switch
from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host import process
from nodepw_agent.host.deadline import Deadline
from nodepw_agent.host.root import Root
from nodepw_agent.supervisor import trust
from nodepw_agent.supervisor.https import Proxy, ProxyFailed

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080}


def agent_proxy(root: Root, agent: Agent, url: str) -> Proxy | None:
    """The environment is the unit's. That of whoever runs this command does not count."""
    environment = {**_given_to_every_unit(root), **agent.unit.environment}
    # A plain kubelet needs no permission to use a proxy.
    if agent.profile.has_password and not _is_allowed(agent, environment):
        return None
    if not (chosen := proxy_for(url, environment)):
        return None
    try:
        parts = urlsplit(chosen)
        default_port, port = _DEFAULT_PORTS[parts.scheme], parts.port
        if not parts.hostname:
            raise ValueError
    except (ValueError, KeyError):
        raise Problem(
            "server-unreachable",
            f"HTTPS_PROXY of {agent.unit.name} is not an http, https or socks5 address.",
            "Correct it in the unit's environment file.",
            TRY_LATER,
        ) from None
    context = None
    if parts.scheme == "https":
        authorities = trust.host_authorities(root, agent)
        no_authorities = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context = trust.tls_context(authorities) if authorities else no_authorities
    netloc = parts.netloc if port else f"{parts.netloc.rstrip(':')}:{default_port}"
    return Proxy(f"{parts.scheme}://{netloc}", context)


def proxy_problem(agent: Agent, proxy: Proxy | None, url: str, failure: ProxyFailed) -> Problem:
    return Problem(
        "server-unreachable",
        f"The proxy {proxy!r} cannot be used, so {url} was not asked: {failure}.",
        f"Check the proxy, and its address and login in HTTPS_PROXY of {agent.unit.name}. Special "
        "characters in a password must be percent-encoded. To go round the proxy, add the server "
        "to NO_PROXY. After a change, restart that unit.",
        TRY_LATER,
    )


def proxy_for(url: str, environment: Mapping[str, str]) -> str:
    """The proxy's URL, or an empty string for a direct connection."""
    proxy = environment.get("HTTPS_PROXY") or environment.get("https_proxy")
    exceptions = environment.get("NO_PROXY") or environment.get("no_proxy", "")
    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or 443
    address = _address(host)
    if not proxy or host == "localhost" or (address and address.is_loopback):
        return ""
    if any(_covers(entry.strip(), host, port) for entry in exceptions.lower().split(",")):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY is for this host and port."""
    if entry == "*":
        return True
    address = _address(host)
    with suppress(ValueError):
        network = ipaddress.ip_network(entry, strict=False)
        return address is not None and address in network
    name, colon, only_port = entry.rpartition(":")
    if not colon:
        name = entry
    elif only_port not in ("", str(port)):
        return False
    if address:
        return address == _address(name.strip("[]"))
    if name.startswith((".", "*.")):  # Subdomains only.
        return host.endswith(name.removeprefix("*"))
    return bool(name) and (host == name or host.endswith(f".{name}"))


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_allowed(agent: Agent, environment: Mapping[str, str]) -> bool:
    variable = agent.profile.variable("AGENT_HTTP_PROXY_ALLOWED")
    try:
        return parse_switch(variable, environment.get(variable, "false"))
    except Refused:
        return False


def _given_to_every_unit(root: Root) -> dict[str, str]:
    """systemd's DefaultEnvironment, which is where some hosts set their proxy."""
    if not root.is_host:
        return {}
    try:
        shown = process.run(["systemctl", "show-environment"], Deadline(10)).stdout
    except (process.ProgramMissing, process.ProgramError):
        return {}
    pairs = (line.partition("=")[::2] for line in shown.decode(errors="replace").splitlines())
    # A value with a character that is special to a shell, such as *, is shown as $'value'.
    return {name: value[2:-1] if value.startswith("$'") else value for name, value in pairs}
