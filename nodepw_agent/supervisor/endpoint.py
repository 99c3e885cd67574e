"""Where the agent finds its supervisor, and the token that it logs in with."""

from urllib.parse import urlsplit

from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host import files
from nodepw_agent.host.root import Root
from nodepw_agent.identity import from_bytes, trim
from nodepw_agent.supervisor.token import Token, parse_token

_TOKEN_LIMIT = 64 << 10


def server_url(agent: Agent) -> str:
    """Scheme, host and port alone, so that it is safe to show."""
    options, url = agent.options, agent.options.get("server", "")
    if agent.is_server and not (url and options.get("disable-apiserver") == "true"):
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
    raise Problem(
        "no-server",
        f"The settings of {agent.unit.name} name no `server` with an https:// address.",
        f"Set it in {agent.profile.config_file}, or name the right unit with --unit.",
        TRY_LATER,
    )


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
    fix = "Set `token` or `token-file` to a server's node-token."
    raise Problem("bad-token", f"There is no usable token in {where}: {cause}.", fix, TRY_LATER)
