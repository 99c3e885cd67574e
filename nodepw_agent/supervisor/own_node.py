"""This node's own Node object, read and patched with the kubelet's login."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nodepw_agent.agent.settings import Agent
from nodepw_agent.findings import TRY_LATER, Problem
from nodepw_agent.host.root import Root
from nodepw_agent.supervisor import https
from nodepw_agent.supervisor.client import message_in
from nodepw_agent.supervisor.kubeconfig import read_login
from nodepw_agent.supervisor.proxy import agent_proxy, proxy_problem
from nodepw_agent.supervisor.report_format import ANNOTATION, CONDITIONS

# It merges conditions by their type, which leaves the kubelet's own as they are.
_STRATEGIC_MERGE = "application/strategic-merge-patch+json"


class OwnNode:
    """Making one reads the Node. Every failure is a Problem."""

    def __init__(self, root: Root, agent: Agent) -> None:
        login = read_login(root, agent)
        self.name, self._login, self._unit = login.node_name, login, agent.unit.name
        self._agent = agent
        self._url = f"{login.url}/api/v1/nodes/{self.name}"
        self._route = https.Route(agent_proxy(root, agent, login.url), login.server_name)
        body = self._request(
            lambda: https.get(self._url, login.context, keep_200=True, route=self._route)
        )
        try:
            node = json.loads(body)
            self.annotation: object = node["metadata"].get("annotations", {}).get(ANNOTATION)
            # Only ours, by type.
            self.conditions: dict[str, dict[str, Any]] = {
                each["type"]: each
                for each in node.get("status", {}).get("conditions", [])
                if each["type"] in CONDITIONS
            }
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self._unreachable("its answer is not a Node") from None

    def write(self, annotation: str | None, conditions: Sequence[Mapping[str, str]]) -> None:
        """Both in one request, so that they never disagree. None removes the annotation."""
        change = {
            "metadata": {"annotations": {ANNOTATION: annotation}},
            "status": {"conditions": conditions},
        }
        url, body = f"{self._url}/status", json.dumps(change).encode()
        self._request(
            lambda: https.patch(url, self._login.context, _STRATEGIC_MERGE, body, self._route)
        )

    def _request(self, send: Callable[[], https.Reply]) -> bytes:
        try:
            reply = send()
        except https.ProxyFailed as failure:
            raise proxy_problem(self._agent, self._route.proxy, self._login.url, failure) from None
        except https.NoReply as failure:
            raise self._unreachable(str(failure)) from None
        if reply.status == 200:
            return reply.body
        said = f"HTTP {reply.status}: {message_in(reply.body) or 'no message'}"
        if reply.status == 404:
            message = f"The cluster has no Node {self.name} to report on ({said})."
            fix = f"If the machine is to stay in the cluster, restart {self._unit}."
            raise Problem("node-deleted", message, fix, TRY_LATER)
        if reply.status in (400, 401, 403, 422):
            fix = "Allow a kubelet to patch its own nodes/status in the policy that this names."
            if reply.status == 401:
                fix = f"The kubelet's certificate may have expired. Restart {self._unit}."
            raise Problem("report-refused", f"The API server refused the report ({said}).", fix)
        raise self._unreachable(said)

    def _unreachable(self, cause: str) -> Problem:
        message = f"The API server at {self._login.url} cannot be used: {cause}."
        fix = f"Check that {self._unit} is running, then try again."
        return Problem("server-unreachable", message, fix, TRY_LATER)
