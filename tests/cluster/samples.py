"""Hashes and keys for the tests that use the API server."""

import hashlib
import os
import re
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from nodepw_agent.cluster.hashes import SecretHash
from nodepw_agent.identity import derive_identity, derive_node_seed
from nodepw_agent.server.report_format import ANNOTATION, NodeReport, annotation_text
from nodepw_agent.wording import time_text
from tests.support.kubernetes import EVENTS
from tests.support.node import PROGRAM, clean_environment, vectors
from tests.support.parts import sh

ON_KUBERNETES = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]
OLD, NEW, OTHER = (case["hash"] for case in vectors("hashes")[:3])
FLEET_KEY = bytes(range(32))
MISMATCH = "unable to verify password for node x: hash does not match"


def fleet_key_file():
    Path("fleet.key").write_text(FLEET_KEY.hex())
    return "fleet.key"


def derived(base_name, generation=0):
    return derive_identity(derive_node_seed(FLEET_KEY, base_name, generation), "").password


def quick_hash(password):
    key = hashlib.scrypt(password.encode(), salt=b"saltsalt", n=2, r=1, p=1)
    return str(SecretHash(b"saltsalt", key, 1, 1, 1))


def saved_files():
    return sorted(Path().glob("*.node-password.*.json"))


def messages(result, code):
    return [each["message"] for each in result.json["findings"] if each["code"] == code]


def actions(result):
    return {step["node"]: step["action"] for step in result.json["steps"]}


def minutes_ago(minutes):
    return datetime.now(timezone.utc) - timedelta(minutes=minutes)


def report(age=5, **changed):
    """The annotation of a healthy node that reported `age` minutes ago, with some changes."""
    healthy = NodeReport(minutes_ago(age), True, True, True, True, minutes_ago(age))
    return {ANNOTATION: annotation_text(healthy._replace(**changed))}


def join(cluster, name, hash_text=OLD, **about):
    node = cluster.add_node(name, **about)
    cluster.add_password(name, hash_text)
    return node


def add_event(cluster, node, minute, failure=None, count=1):
    """A positive `minute` is one of a day long ago. A negative one is that far from now."""
    outcome = f"failed: {failure}" if failure else "complete"
    moment = f"2025-01-01T00:{minute:02}:00Z" if minute >= 0 else time_text(minutes_ago(-minute))
    event = {
        "metadata": {"generateName": "event-"},
        "involvedObject": {"kind": "Node", "name": node, "uid": node},
        "reason": "NodePasswordValidation" + ("Failed" if failure else "Complete"),
        "message": f"Deferred node password secret validation {outcome}",
        "lastTimestamp": moment,
        "count": count,
    }
    cluster.call("POST", EVENTS, event)


def type_in(cluster, advice, program="nodepw-agent", **env):
    """Give a shell the first command for this program that the advice has, as it stands."""
    command = re.search(rf"(?:^ +|: )({program} .*)", advice, re.M)[1]
    env = {**clean_environment(), **cluster.environment(), **env}
    env["PATH"] = f"{os.path.dirname(PROGRAM)}:{env['PATH']}"
    return sh("sh", "-c", command, env=env)
