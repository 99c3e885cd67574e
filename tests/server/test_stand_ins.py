"""The stand-ins do what the real supervisor and agent were seen to do."""

import json
import ssl
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from tests.server.test_check import give_login
from tests.support.node import CERTIFICATE, ID, PASSWORD, clean_environment, vectors
from tests.support.parts import background, free_port, need_programs, wait_until
from tests.support.supervisor import BOOTSTRAP_TOKEN, TOKEN_SECRET, basic_login

AGENT = Path(__file__).parents[1] / "support/stand-in-agent"
LOGINS = {
    "node": basic_login("node", TOKEN_SECRET),
    "server": basic_login("server", TOKEN_SECRET),
    "wrong": basic_login("node", "wrong"),
    "unknown-bearer": "Bearer zzzzzz.zzzzzzzzzzzzzzzz",
}


def answer_to(supervisor, case):
    headers = {
        "Authorization": LOGINS.get(case["login"]),
        "rke2-Node-Name": case["node_name"],
        "rke2-Node-Password": case["node_password"],
    }
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=supervisor.ca.pem.decode())
    with closing(HTTPSConnection("127.0.0.1", supervisor.port, context=context)) as connection:
        given = {name: value for name, value in headers.items() if value}
        connection.request(case["method"], case["path"], headers=given)
        reply = connection.getresponse()
        body = reply.read().decode()
    message = json.loads(body)["message"] if body.startswith("{") else body
    return {**case, "status": reply.status, "message": None if reply.status == 200 else message}


def test_the_supervisor_gives_each_recorded_answer_in_order(supervisor):
    recorded = vectors("supervisor-answers")
    assert len(recorded) == 16
    assert [answer_to(supervisor, case) for case in recorded] == recorded
    assert list(supervisor.secrets) == ["d-1"]


@contextmanager
def running_agent(node, url, token, *options):
    need_programs("curl")
    env = {"AGENT_ROOT": str(node.root), "AGENT_LOG": str(node.path("/agent.log"))}
    env |= {"RKE2_URL": url, "RKE2_TOKEN": token, "PATH": clean_environment()["PATH"]}
    argv = ("sh", AGENT, "--node-name", "node-1", *options)
    with background(*argv, env=env, stderr=subprocess.PIPE, text=True) as agent:
        yield agent


def has_joined(node):
    return "joined" in (node.read("/agent.log") or "")


@pytest.mark.slow
def test_the_agent_makes_nothing_until_a_server_has_answered(node, supervisor):
    nowhere = f"https://127.0.0.1:{free_port()}"
    with running_agent(node, nowhere, supervisor.token, "--with-node-id") as agent:
        assert all("failed to get CA certs" in agent.stderr.readline() for _ in range(2))
    assert (node.read(PASSWORD), node.read(ID)) == (None, None)
    with running_agent(node, supervisor.url, supervisor.token, "--with-node-id"):
        wait_until(lambda: has_joined(node))
    assert supervisor.secrets == {f"node-1-{node.read(ID)}": node.password}


@pytest.mark.slow
def test_with_a_bootstrap_token_a_deleted_node_joins_only_without_its_certificate(node, supervisor):
    give_login(node, supervisor)
    with running_agent(node, supervisor.url, BOOTSTRAP_TOKEN) as agent:
        for _ in range(2):
            assert "Node authorization rejected" in agent.stderr.readline()
            assert "with Body length 0" in agent.stderr.readline()
        assert not has_joined(node) and supervisor.secrets == {}
        node.remove(CERTIFICATE)
        wait_until(lambda: has_joined(node))


@pytest.mark.slow
def test_with_a_static_token_a_deleted_node_joins(node, supervisor):
    give_login(node, supervisor)
    with running_agent(node, supervisor.url, supervisor.token):
        wait_until(lambda: has_joined(node))
    assert supervisor.secrets == {"node-1": node.password}
