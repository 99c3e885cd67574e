import json

import pytest

from tests.support.guest import Guest
from tests.support.node import (
    AGENT_CONFIG,
    CERTIFICATE,
    PASSWORD,
    SEED,
    SEED_PASSWORD,
    SEED_TEXT,
    Node,
)
from tests.support.pki import kubelet_certificate
from tests.support.proxy import Proxy
from tests.support.supervisor import Supervisor

pytestmark = pytest.mark.slow
HEAL = "nodepw-agent-heal@rke2-agent"
ENDED = f"await sh -c '! systemctl is-active -q {HEAL}'"
SETTLED = f"await joined; {ENDED}; test $(systemctl show -P Result {HEAL}) = success"


@pytest.fixture
def server(tmp_path):
    with Supervisor(tmp_path).serving(tmp_path / "socket") as started:
        yield started


def machine(server, tmp_path, name):
    guest = Guest(tmp_path / name).install()
    guest.image.write(
        "/etc/default/rke2-agent", f"RKE2_URL={server.url}\nRKE2_TOKEN={server.token}\n"
    )
    listen = f"TCP-LISTEN:{server.port},bind=127.0.0.1,fork"
    guest.servers.append(f"socat {listen} UNIX-CONNECT:{tmp_path / 'socket'}")
    return guest


def test_an_overwritten_password_heals_with_nobody_there(server, tmp_path):
    guest = machine(server, tmp_path, "node")
    password = guest.boot().joined.password
    guest.image.write(PASSWORD, "overwritten")
    boot = guest.boot(SETTLED)
    assert boot.tries[0] == ("refused", "node-1", "overwritten")
    assert boot.joined.password == password
    assert server.secrets == {"node-1": password}


def test_a_rotation_leaves_no_refused_start(server, tmp_path):
    guest = machine(server, tmp_path, "node")
    guest.boot()
    guest.image.write(SEED, SEED_TEXT)
    staged = guest.boot(f"{SETTLED}; nodepw-agent rotate")
    assert [each.outcome for each in staged.tries] == ["joined"]
    server.secrets["node-1"] = staged.stdout.strip()
    assert guest.boot(SETTLED).joined.password == SEED_PASSWORD
    assert guest.boot(SETTLED).tries == [("joined", "node-1", SEED_PASSWORD)]


def test_a_second_machine_with_a_taken_name_stays_refused(server, tmp_path):
    server.secrets["node-1"] = "the-first-machines"
    guest = machine(server, tmp_path, "second")
    guest.image.write(SEED, SEED_TEXT)
    guest.image.write(PASSWORD, "its-own")
    boot = guest.boot(f"await systemctl is-failed -q {HEAL}; ! joined")
    assert set(boot.tries) == {("refused", "node-1", "its-own")}
    assert "password-mismatch" in boot.journal
    assert server.secrets == {"node-1": "the-first-machines"}


def test_an_agent_that_ignores_with_node_id_gets_no_stray_name_registered(server, tmp_path):
    server.secrets["node-1"] = "the-lost-password"
    guest = machine(server, tmp_path, "node")
    old = "[Service]\nEnvironment=AGENT_BEFORE_1_27_2=1\n"
    guest.image.write("/etc/systemd/system/rke2-agent.service.d/old.conf", old, 0o644)
    guest.image.write(AGENT_CONFIG, "with-node-id: true\n")
    Node(guest.top).write(CERTIFICATE, kubelet_certificate("node-1").pem)  # Into its /var.
    boot = guest.boot(f"await logged name-unknown; {ENDED}; ! nodepw-agent check --json")
    assert {each[:2] for each in boot.tries} == {("refused", "node-1")}
    assert "before v1.27.2" in boot.stdout and list(server.secrets) == ["node-1"]


def test_the_probe_registers_only_what_the_agent_sends_and_stops_with_it(server, tmp_path):
    guest = machine(server, tmp_path, "node")
    guest.image.write(SEED, SEED_TEXT)
    guest.image.write(PASSWORD, "live")
    slow = "[Service]\nExecStartPre=/bin/hostname elsewhere\nExecStartPre=/bin/sleep 2\n"
    guest.image.write("/etc/systemd/system/rke2-agent.service.d/99-slow.conf", slow, 0o644)
    guest.boot(SETTLED)
    assert set(server.probes) == {("node-1", "live", 200)} and len(server.probes) == 2
    server.starting = True
    guest.boot(f"await logged server-not-ready; systemctl stop rke2-agent; {ENDED}")


def test_a_refusal_shows_with_one_password_and_a_proxy_that_every_unit_has(server, tmp_path):
    server.secrets["node-1"] = "the-first-machines"
    guest = Guest(tmp_path / "node").install()
    settings = f"RKE2_URL=https://vip.invalid:9345\nRKE2_TOKEN={server.token}\n"
    guest.image.write("/etc/default/rke2-agent", f"{settings}RKE2_AGENT_HTTP_PROXY_ALLOWED=true\n")
    for_every_unit = "DefaultEnvironment=HTTPS_PROXY=http://127.0.0.1:3128 NO_PROXY=*.svc"
    guest.image.write("/etc/systemd/system.conf.d/proxy.conf", f"[Manager]\n{for_every_unit}\n")
    guest.servers.append(f"socat TCP-LISTEN:3128,bind=127.0.0.1,fork UNIX-CONNECT:{tmp_path}/proxy")
    with server.serving(), Proxy("http", server.port, tmp_path).serving(tmp_path / "proxy"):
        boot = guest.boot(f"await systemctl is-failed -q {HEAL}; ! nodepw-agent status --json")
    findings = {each["code"]: each["message"] for each in json.loads(boot.stdout)["findings"]}
    assert "The server refused node-1 at" in findings["password-mismatch"]
