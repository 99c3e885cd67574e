"""Reporting this node's status, and the server's last verdict, on its own Node object."""

import base64
import json
import os
import random
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from nodepw_agent import __version__
from nodepw_agent.agent import flags, names
from nodepw_agent.agent.live import node_name_in
from nodepw_agent.agent.settings import Agent, read_agent
from nodepw_agent.agent.unit import unit_name
from nodepw_agent.findings import TRY_LATER, Finding, Problem, info, on_node
from nodepw_agent.host import files, yamltree
from nodepw_agent.host.root import Root
from nodepw_agent.host.yamltree import Node, Scalar
from nodepw_agent.node.status import Status, assess
from nodepw_agent.node.verdict import LastVerdict
from nodepw_agent.server import https, trust
from nodepw_agent.server.check import check
from nodepw_agent.server.client import lacks_agent, no_agent
from nodepw_agent.server.report_format import (
    ANNOTATION,
    CONDITIONS,
    NodeReport,
    annotation_text,
    conditions,
    parse_report,
)
from nodepw_agent.server.unattended import agent_is_started
from nodepw_agent.stores.registry import firmware_stores
from nodepw_agent.wording import time_text

# The Node, read and patched with the login in the kubelet's kubeconfig

_KUBELET_DEFAULT = "/var/lib/kubelet/kubeconfig"
_PIPE_SIZE = 64 << 10
# It merges conditions by their type, which leaves the kubelet's own as they are.
_STRATEGIC_MERGE = "application/strategic-merge-patch+json"


class OwnNode:
    """Making one reads the Node. Every failure is a Problem."""

    def __init__(self, root: Root, agent: Agent) -> None:
        login = _read_login(root, agent)
        self.name, self._login, self._unit = login.node_name, login, agent.unit.name
        self._agent = agent
        self._url = f"{login.url}/api/v1/nodes/{self.name}"
        self._route = https.Route(https.agent_proxy(root, agent, login.url), login.server_name)
        body = self._request("GET", self._url)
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
        self._request("PATCH", f"{self._url}/status", json.dumps(change).encode())

    def _request(self, method: str, url: str, patch: bytes | None = None) -> bytes:
        context, headers = self._login.context, {"Content-Type": _STRATEGIC_MERGE} if patch else {}
        try:
            reply = https.request(
                url, context, self._route, headers, method=method, body=patch, keep_200=not patch
            )
        except https.ProxyFailed as failure:
            proxy, server = self._route.proxy, self._login.url
            raise https.proxy_problem(self._agent, proxy, server, failure) from None
        except https.NoReply as failure:
            raise self._unreachable(str(failure)) from None
        if reply.status == 200:
            return reply.body
        said = f"HTTP {reply.status}: {reply.message() or 'no message'}"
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


class _KubeletLogin(NamedTuple):
    node_name: str
    url: str
    context: ssl.SSLContext
    server_name: str | None  # The name in the API server's certificate, if not the URL's.


def _read_login(root: Root, agent: Agent) -> _KubeletLogin:
    path = _kubeconfig_file(agent)
    try:
        data = root.read(path, yamltree.YAML_LIMIT)
        if data is None and lacks_agent(agent):
            raise no_agent("no-kubeconfig")
        if data is None:
            message = f"There is no {root.shown(path)}, so this node has not joined a cluster yet."
            fix = f"Start {agent.unit.name}, or name the right unit with --unit."
            raise Problem("no-kubeconfig", message, fix, TRY_LATER)
        return _login(root, os.path.dirname(path), next(yamltree.documents(data), None))
    except PermissionError as failure:
        cause, fix = files.reason(failure), "Run it as root."
    except (OSError, ValueError) as failure:
        cause = files.reason(failure) if isinstance(failure, OSError) else str(failure)
        fix = f"The kubelet needs it too. Restart {agent.unit.name} to have it written again."
    raise Problem("no-kubeconfig", f"{root.shown(path)} cannot be used: {cause}.", fix)


def _kubeconfig_file(agent: Agent) -> str:
    if agent.profile.has_password:
        return f"{agent.data_dir}/agent/kubelet.kubeconfig"
    return agent.path(flags.first_value(agent.unit.command, "--kubeconfig") or _KUBELET_DEFAULT)


def _login(root: Root, directory: str, config: Node | None) -> _KubeletLogin:
    context = _entry(config, "context", _text(config, "current-context"))
    cluster = _entry(config, "cluster", _text(context, "cluster"))
    user = _entry(config, "user", _text(context, "user"))

    def pem(section: Node, key: str) -> bytes:
        """A kubeconfig either holds it, or names its file."""
        if inline := _text(section, f"{key}-data"):
            return base64.b64decode(inline)
        file = _text(section, key)
        if not file or not (data := root.read(os.path.join(directory, file), 1 << 20)):
            raise ValueError(f"its {key} is missing or empty")
        return data

    url = _text(cluster, "server").rstrip("/")
    parts = urlsplit(url)
    if parts.scheme != "https" or not parts.hostname or parts.port == 0 or "@" in parts.netloc:
        raise ValueError("its server is not a plain https:// address")
    certificate = pem(user, "client-certificate")
    if not names.is_valid(node_name := node_name_in(certificate)):
        raise ValueError("its certificate has no valid node name")
    authorities, key = pem(cluster, "certificate-authority"), pem(user, "client-key")
    with _as_file(certificate) as certificate_file, _as_file(key) as key_file:
        try:
            tls = trust.tls_context(authorities)
            tls.load_cert_chain(certificate_file, key_file, lambda: b"")
        except OSError:
            raise ValueError("a certificate or key that it names is damaged") from None
    return _KubeletLogin(node_name, url, tls, _text(cluster, "tls-server-name") or None)


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """A pipe, because ssl takes a key only by its path, and a key must not be copied to a disk."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        try:
            if len(data) > _PIPE_SIZE or os.write(writer, data) < len(data):
                raise ValueError("its client certificate or key is too large")
        finally:
            os.close(writer)
        yield f"/proc/self/fd/{reader}"
    finally:
        os.close(reader)


def _entry(config: Node | None, kind: str, name: str) -> Node:
    """For example, the `cluster` of the item in `clusters` that has this name."""
    listed = _field(config, f"{kind}s")
    for item in listed.items if isinstance(listed, yamltree.Sequence) else ():
        if _text(item, "name") == name and (found := _field(item, kind)):
            return found
    raise ValueError(f"it has no current {kind}")


def _text(node: Node | None, key: str) -> str:
    value = _field(node, key)
    return value.text if isinstance(value, Scalar) else ""


def _field(node: Node | None, key: str) -> Node | None:
    pairs = node.pairs if isinstance(node, yamltree.Mapping) else ()
    return next((v for k, v in pairs if isinstance(k, Scalar) and k.text == key), None)


# What is reported, and when

# The timer runs about every ten minutes, so this comes to once an hour.
_RENEW_AFTER = timedelta(minutes=55)
_HOURS_BETWEEN_CHECKS = (4, 8)
# A node that has had no answer for this long no longer claims to be accepted.
_ACCEPTANCE_LASTS = timedelta(hours=24)


class Reported(NamedTuple):
    node_name: str
    report: NodeReport
    written: bool
    findings: list[Finding]


def send_report(root: Root, unit: str | None, check_now: bool = False) -> Reported:
    """Writes only if something is new, or the report on the Node is an hour old."""
    # The Node is read first: asking the supervisor would give a deleted Node a Secret again.
    node = OwnNode(root, read_agent(root, unit_name(root, unit)))
    now = datetime.now(timezone.utc).replace(microsecond=0)
    findings: list[Finding] = []
    try:
        status = assess(root, unit)
    except Problem as problem:
        findings.append(problem.finding)
        report = NodeReport(now, findings=(problem.finding.code,), version=__version__)
    else:
        _refuse_if_clone(status, node.name)
        has_password = status.node.agent.profile.has_password
        if has_password and (check_now or _is_due(status.verdict, now)):
            findings += _ask_supervisor(root, unit, node.name)
            status = assess(root, unit)
        report = _describe(root, status, now)
    if is_new := _is_new(node, report):
        node.write(annotation_text(report), _timed_conditions(node, report))
    return Reported(node.name, report, is_new, findings)


def withdraw_report(root: Root, unit: str | None) -> bool:
    """Take the report off the Node, which would else count as silent. False if there was none."""
    node = OwnNode(root, read_agent(root, unit_name(root, unit)))
    if node.annotation is None and not node.conditions:
        return False
    node.write(None, [{"type": kind, "$patch": "delete"} for kind in CONDITIONS])
    return True


def _ask_supervisor(root: Root, unit: str | None, node_name: str) -> tuple[Finding, ...]:
    """An agent is stopped so that its Secret can be deleted. Asking would make that again."""
    if agent_is_started(root, unit):
        return check(root, unit, heal=False, only_as=node_name).findings
    message = f"The server was not asked, as {unit_name(root, unit)} is not running."
    return (info("agent-stopped", message, ""),)


def _refuse_if_clone(status: Status, node_name: str) -> None:
    if status.node.plan.record and node_name in status.node.plan.record.disowned:
        raise Problem(
            "foreign-identity",
            f"The kubelet's certificate for {node_name} came with another machine's disk, so "
            "nothing is reported under that name.",
            ("See what to do: ", on_node("status")),
        )


def _is_due(verdict: LastVerdict | None, now: datetime) -> bool:
    """A refused node asks at every run, so that a repair shows soon."""
    if verdict is None or not verdict.accepted:
        return True
    # Seeded, so that every run draws the same pause for this node and verdict.
    draw = random.Random(f"{verdict.node_name} {verdict.time_text}")
    return abs(now - verdict.time) >= timedelta(hours=draw.uniform(*_HOURS_BETWEEN_CHECKS))


def _describe(root: Root, status: Status, now: datetime) -> NodeReport:
    verdict = status.verdict
    if verdict and verdict.accepted and abs(now - verdict.time) > _ACCEPTANCE_LASTS:
        verdict = None
    worst_first = sorted(status.findings, key=lambda each: each.severity == "info")
    codes = tuple(dict.fromkeys(each.code for each in worst_first))
    return NodeReport(
        now,
        hooked=status.installed,
        accepted=verdict.accepted if verdict else None,
        survives_reboot=status.outlook.survives.reboot,
        survives_reimage=status.outlook.survives.reimage,
        checked=verdict.time if verdict else None,
        refusal=verdict.refusal.code if verdict and verdict.refusal else "",
        findings=codes,
        version=__version__,
        reimage_requested=_asks_to_survive_reimage(root, status),
        has_firmware=any(not store.why_volatile() for store in firmware_stores(root)),
        has_password=status.node.agent.profile.has_password,
    )


def _asks_to_survive_reimage(root: Root, status: Status) -> bool:
    """A TPM that the machine merely has is no request."""
    setup = status.node.setup
    return (
        setup.settings.keep_in_firmware
        or any(store.in_firmware for store in setup.stores)
        or setup.seed.kind(root) in ("provisioned", "tpm")
    )


def _is_new(node: OwnNode, report: NodeReport) -> bool:
    old = parse_report(node.annotation)
    if old is None or abs(report.reported - old.reported) >= _RENEW_AFTER:
        return True
    # The same verdict at a later time is no news: it goes out with the hourly renewal.
    at_old_times = report._replace(reported=old.reported, checked=old.checked)
    return annotation_text(at_old_times) != node.annotation or not all(
        each._asdict().items() <= node.conditions.get(each.type, {}).items()
        for each in conditions(report)
    )


def _timed_conditions(node: OwnNode, report: NodeReport) -> list[dict[str, str]]:
    now, timed = time_text(report.reported), []
    for condition in conditions(report):
        old = node.conditions.get(condition.type, {})
        since = old.get("lastTransitionTime") if old.get("status") == condition.status else None
        times = {"lastHeartbeatTime": now, "lastTransitionTime": since or now}
        timed.append({**condition._asdict(), **times})
    return timed
