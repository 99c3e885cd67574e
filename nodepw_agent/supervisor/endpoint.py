"""Where the agent finds its supervisors, and the token that it logs in with."""

import base64
import json
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.identity import from_bytes, to_bytes, trim
from nodepw_agent.supervisor import advice

_TOKEN_LIMIT = 64 << 10
_TOKEN_PREFIX = "K10"
_BOOTSTRAP = re.compile(r"[a-z0-9]{6}\.[a-z0-9]{16}")
_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]+):[0-9]{1,5}")
_MOST_ADDRESSES = 16


def asks_itself(agent: Agent) -> bool:
    """Every server does, except an etcd-only one that joins another."""
    options = agent.options
    joins_another = options.get("server") and options.get("disable-apiserver") == "true"
    return agent.is_server and not joins_another


def uses_load_balancer(agent: Agent) -> bool:
    """Without its own load balancer, the agent presents the host in `server`."""
    return agent.options.get("disable-apiserver-lb") != "true"


def lacks_agent(agent: Agent) -> bool:
    return not agent.unit.found and agent.launcher.kind == "unit"


def no_agent(code: str, root: Root | None) -> Problem:
    """With no unit to go by, RKE2 is only a guess, so this names no product."""
    message = "No agent's unit is installed here, and this machine is in no cluster."
    return Problem(code, message, advice.fill(advice.NO_AGENT, root), TRY_LATER)


def server_url(agent: Agent, root: Root | None = None) -> str:
    """Scheme, host and port alone, so that it is safe to show."""
    options, url = agent.options, agent.options.get("server", "")
    if asks_itself(agent):
        ports = (options.get(key, "0") for key in ("supervisor-port", "https-listen-port"))
        own = next((p for p in ports if p != "0" and agent.profile.distro == "k3s"), None)
        host = options.get("bind-address", "")
        host = (
            "127.0.0.1" if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        )
        url = f"https://{host}:{own or agent.profile.port}"
    try:
        parts = urlsplit(url)
        if parts.scheme == "https" and parts.hostname and parts.port != 0 and url.isprintable():
            return f"https://{parts.netloc.rpartition('@')[2]}"
    except ValueError:
        pass
    if lacks_agent(agent) and not url:
        raise no_agent("no-server", root)
    raise Problem(
        "no-server",
        f"The settings of {agent.unit.name} name no `server` with an https:// address.",
        f"Set it in {agent.profile.config_file}, or name the right unit with --unit.",
        TRY_LATER,
    )


def saved_urls(root: Root, agent: Agent) -> list[str]:
    """The servers that the agent has learnt of. With them it joins when `server` is long gone."""
    path = f"{agent.data_dir}/agent/etc/{agent.profile.distro}-agent-load-balancer.json"
    try:
        saved = json.loads(root.read_setting(path))
        if saved["ServerURL"] != agent.options.get("server"):
            return []  # They may be another cluster's, so the agent ignores them too.
        addresses = [each for each in saved["ServerAddresses"] if isinstance(each, str)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return [f"https://{a}" for a in addresses if _HOST_AND_PORT.fullmatch(a)][:_MOST_ADDRESSES]


class Token(NamedTuple):
    ca_hash: str  # Empty when the token pins no CA.
    secret: str
    is_bootstrap: bool

    def __repr__(self) -> str:
        return "Token()"

    @property
    def authorization(self) -> bytes:
        if self.is_bootstrap:
            return b"Bearer " + self.secret.encode()
        # Whichever user the token names, the agent logs in as `node`.
        return b"Basic " + base64.b64encode(b"node:" + to_bytes(self.secret))


def parse_token(text: str) -> Token:
    """Raises ValueError with a cause that does not quote the token."""
    if not text:
        raise ValueError("it is empty")
    if not text.startswith(_TOKEN_PREFIX):
        return Token("", text, bool(_BOOTSTRAP.fullmatch(text)))
    ca_hash, separator, rest = text.removeprefix(_TOKEN_PREFIX).partition("::")
    if not separator:
        ca_hash, rest = "", ca_hash
    if len(ca_hash) not in (0, 64):
        raise ValueError("its CA hash is not 64 digits long")
    if _BOOTSTRAP.fullmatch(rest):
        return Token(ca_hash, rest, True)
    if not (password := rest.partition(":")[2]):
        raise ValueError("it starts with K10 but does not end in user:password")
    return Token(ca_hash, password, False)


def join_token(root: Root, agent: Agent) -> Token:
    places = [("token-file", "token", "token")]
    if agent.is_server:
        places.insert(0, ("agent-token-file", "agent-token", "agent-token"))
    where, cause = "the agent's settings", "none is set"
    try:
        for file_key, key, written_by_server in places:
            path, text = agent.options.get(file_key), agent.options.get(key)
            own = f"{agent.data_dir}/server/{written_by_server}"
            if not path and not text and agent.is_server and root.exists(own):
                path = own
            if path:
                where = root.shown(agent.path(path))
                text = trim(from_bytes(root.read(agent.path(path), _TOKEN_LIMIT) or b""))
            if path or text:
                return parse_token(text or "")
    except OSError as failure:
        cause = files.reason(failure)
    except ValueError as failure:
        cause = str(failure)
    message = f"There is no usable token in {where}: {cause}."
    raise Problem("bad-token", message, advice.USE_AGENT_TOKEN, TRY_LATER)
