"""The supervisor's client. A probe under a name that has no Secret registers that name."""

import json
import ssl
from contextlib import suppress
from typing import NamedTuple

from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host.root import Root
from nodepw_agent.identity import to_bytes
from nodepw_agent.supervisor import https, trust
from nodepw_agent.supervisor.endpoint import join_token, server_url

_LONGEST_MESSAGE = 400


class Answer(NamedTuple):
    status: int
    message: str


class Supervisor:
    """Making one pins the CA, before any secret is sent. Every failure is a Problem."""

    def __init__(self, root: Root, agent: Agent) -> None:
        self.url = server_url(agent)
        self._token, self._distro = join_token(root, agent), agent.profile.distro
        authorities = self._authorities(root, agent)
        self._contexts = [trust.tls_context(authorities)]
        # Like the agent: the kubelet's certificate logs in once a bootstrap token has expired.
        with suppress(OSError):
            context = trust.tls_context(authorities)
            key = agent.certificate_file.removesuffix(".crt") + ".key"
            context.load_cert_chain(root.path(agent.certificate_file), root.path(key), lambda: b"")
            self._contexts.insert(0, context)

    def readiness(self) -> Answer:
        """Has no side effect."""
        return self._ask("readyz", {})

    def probe(self, name: str, password: str) -> Answer:
        headers = {"Node-Name": to_bytes(name), "Node-Password": to_bytes(password)}
        prefixed = {f"{self._distro}-{key}": value for key, value in headers.items()}
        return self._ask("serving-kubelet.crt", prefixed, password)

    def _ask(self, path: str, headers: dict[str, bytes], password: str = "") -> Answer:
        headers = {**headers, "Authorization": self._token.authorization}
        for context in self._contexts:
            try:
                reply = https.get(f"{self.url}/v1-{self._distro}/{path}", context, headers)
            except https.NoReply as failure:
                if context is self._contexts[-1]:
                    raise self._problem(failure) from None
                continue
            if reply.status != 401:
                break
        secrets = (self._token.authorization.split()[1].decode(), self._token.secret, password)
        return Answer(reply.status, _message(reply.body, secrets))

    def _authorities(self, root: Root, agent: Agent) -> bytes:
        url = f"{self.url}/cacerts"
        try:
            if from_host := trust.host_authorities(root, agent):
                with suppress(https.Untrusted):
                    https.get(url, trust.tls_context(from_host))
                    return from_host
            reply = https.get(url, trust.tls_context(None), keep_200=True)
            if reply.status != 200:
                raise https.NoReply(f"/cacerts gave HTTP {reply.status}")
            ca_hash, vouched = trust.pin(reply.body)
            trust.tls_context(vouched)
        except (ValueError, ssl.SSLError):
            raise self._problem(https.NoReply("/cacerts is not a CA bundle")) from None
        except https.NoReply as failure:
            raise self._problem(failure) from None
        if self._token.ca_hash not in ("", ca_hash):
            raise self._problem(https.Untrusted("its CA is not the one that the token names"))
        return vouched

    def _problem(self, failure: https.NoReply) -> Problem:
        if isinstance(failure, https.Untrusted):
            message = f"{self.url} is not trusted, so no secret was sent: {failure}."
            fix = "Check that `server` and `token` belong to one cluster, and check the clock."
            return Problem("ca-mismatch", message, fix, TRY_LATER)
        fix = "Check that the server is running, and the way to it."
        return Problem(
            "server-unreachable", f"No answer from {self.url}: {failure}.", fix, TRY_LATER
        )


def _message(body: bytes, secrets: tuple[str, ...]) -> str:
    """Servers answer with a Kubernetes Status; old ones with plain text."""
    text = body.decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        text = str(json.loads(text)["message"])
    for secret in secrets:
        # A proxy's error page may echo the request. Blanking a short word would only garble it.
        text = text.replace(secret, "...") if len(secret) >= 6 else text
    return " ".join(text.split())[:_LONGEST_MESSAGE]
