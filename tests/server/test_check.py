import hashlib
import os
import re

import pytest

from tests.server.commands import check, run_json
from tests.support.node import AGENT_CONFIG, CERTIFICATE, PASSWORD
from tests.support.parts import free_port, sh
from tests.support.pki import issue, kubelet_certificate
from tests.support.supervisor import BOOTSTRAP_TOKEN, TOKEN_SECRET, Supervisor


def use(node, url, token):
    node.write(AGENT_CONFIG, f"server: {url}\ntoken: '{token}'\n")


def give_login(node, supervisor):
    """The certificate and key that the node would have from an earlier join."""
    issued = kubelet_certificate("node-1", supervisor.client_ca)
    node.write(CERTIFICATE, issued.pem)
    node.write(CERTIFICATE.replace(".crt", ".key"), issued.key_pem)


def sent_a_secret(supervisor):
    return any(
        path != "/cacerts" or "Authorization" in headers for path, headers in supervisor.requests
    )


def test_it_sends_what_the_agent_would(joined, supervisor):
    joined.write(f"{AGENT_CONFIG}.d/id.yaml", "with-node-id: true\nnode-name: Worker")
    before = joined.disk()
    result = joined.ok("check", env={"PYTHONWARNINGS": "error"})
    assert (result.stdout, result.stderr) == ("The server accepts this node.\n", "")
    assert supervisor.probes == [("worker-0a1b2c3d", "the-joined-password", 200)]
    assert joined.disk() == before


@pytest.mark.parametrize(
    "form",
    [
        "{secret}",
        "K10::node:{secret}",
        "K10{hash}::any:{secret}",
        "{bootstrap}",
        "K10{hash}::{bootstrap}",
    ],
)
def test_every_token_form_works(joined, supervisor, form):
    ca_hash = hashlib.sha256(supervisor.bundle).hexdigest()
    use(
        joined,
        supervisor.url,
        form.format(secret=TOKEN_SECRET, hash=ca_hash, bootstrap=BOOTSTRAP_TOKEN),
    )
    check(joined, "accepted")


def test_a_token_file_beats_a_token_and_k3s_has_its_own_paths(joined, supervisor):
    supervisor.distro = "k3s"
    joined.unit("k3s-agent", "/usr/local/bin/k3s agent --token wrong")
    joined.write("/etc/default/k3s-agent", f"K3S_URL={supervisor.url}\nK3S_TOKEN_FILE=/token")
    joined.write("/token", f"{supervisor.token}\r\n")
    check(joined, "accepted")
    assert supervisor.requests[-1][0] == "/v1-k3s/serving-kubelet.crt"


def test_a_server_asks_itself_and_a_200_while_it_starts_is_unknown(joined, supervisor):
    supervisor.distro = "k3s"
    joined.unit("k3s", f"/usr/local/bin/k3s server --https-listen-port {supervisor.port}")
    joined.write("/var/lib/rancher/k3s/server/token", supervisor.token)
    supervisor.starting = True
    assert check(joined, "unknown").codes == ["server-not-ready"]
    supervisor.starting = False
    check(joined, "accepted")


def test_the_kubelets_certificate_logs_in_once_a_bootstrap_token_has_expired(joined, supervisor):
    use(joined, supervisor.url, BOOTSTRAP_TOKEN)
    give_login(joined, supervisor)
    supervisor.nodes.add("node-1")
    supervisor.bootstrap_valid = False
    check(joined, "accepted")
    joined.remove(CERTIFICATE)
    assert check(joined, "unknown").codes == ["bad-token"]


@pytest.mark.parametrize("options", [(), ("--heal",)])
def test_with_a_bootstrap_token_a_deleted_node_is_not_accepted_and_gets_no_secret(
    joined, supervisor, options
):
    use(joined, supervisor.url, BOOTSTRAP_TOKEN)
    give_login(joined, supervisor)
    finding = check(joined, "unknown", *options).finding("node-deleted")
    assert supervisor.secrets == {}
    assert finding["severity"] == "error" and "restart alone does not help" in finding["message"]
    [removal] = re.findall(r": (rm .*)", finding["fix"])
    assert removal == f"rm {joined.path(CERTIFICATE)}"
    sh("sh", "-c", removal)
    check(joined, "accepted")


def test_another_clusters_certificate_is_no_login_and_no_obstacle(joined, supervisor):
    supervisor.client_ca = issue("another", ca=True)
    give_login(joined, supervisor)
    use(joined, supervisor.url, BOOTSTRAP_TOKEN)
    check(joined, "accepted")


def test_with_a_static_token_a_deleted_node_is_accepted(joined, supervisor):
    give_login(joined, supervisor)
    check(joined, "accepted")


@pytest.mark.parametrize("itself", ["down", "starting", "ready"])
def test_a_server_that_cannot_judge_itself_asks_its_server(joined, supervisor, tmp_path, itself):
    supervisor.secrets["node-1"] = "another"
    with Supervisor(tmp_path, supervisor.ca).serving() as own:
        own.distro = supervisor.distro = "k3s"
        own.starting = itself == "starting"
        port = free_port() if itself == "down" else own.port
        options = f"--https-listen-port {port} --server {supervisor.url} --token {own.token}"
        joined.unit("k3s", f"/usr/local/bin/k3s server {options}")
        if itself == "ready":
            check(joined, "accepted")
            assert supervisor.requests == []
        else:
            assert check(joined, "rejected").codes == ["password-mismatch"]
            assert own.probes == []


@pytest.mark.parametrize(
    ("answer", "verdict", "code"),
    [
        ((401, "not authorized"), "unknown", "bad-token"),
        ((403, "forbidden"), "unknown", "bad-token"),
        ((403, "unable to verify password for node n: EOF"), "rejected", "corrupt-hash"),
        ((403, "secrets is forbidden: exceeded quota"), "rejected", "secret-create-refused"),
        (
            (403, "unable to verify password for node n: etcdserver: request timed out"),
            "unknown",
            "apiserver-transient",
        ),
        ((429, "too many requests"), "unknown", "server-not-ready"),
        ((400, "node name not set"), "unknown", "server-error"),
        ((400, "header node name does not match auth node name"), "unknown", "name-mismatch"),
        ((503, "runtime core not ready"), "unknown", "server-not-ready"),
        ((401, 'unable to verify node identity: nodes "n" not found'), "unknown", "node-deleted"),
        (
            (403, "unable to verify password for node n: hash does not match"),
            "rejected",
            "password-mismatch",
        ),
        (
            (403, b"unable to verify hash for node 'n': hash does not match\n"),
            "rejected",
            "password-mismatch",
        ),
        (
            (403, "unable to verify password for node n: password hash not found in node secret"),
            "rejected",
            "corrupt-hash",
        ),
        ((403, "unable to verify password for node n: illegal base64"), "rejected", "corrupt-hash"),
        (
            (403, 'unable to verify password for node n: Get "https://api": unexpected EOF'),
            "rejected",
            "rejected-cause-unknown",
        ),
        ((403, "unable to locate hash data for node secret 's'"), "rejected", "corrupt-hash"),
        ((403, "unable to verify local node password: differs"), "rejected", "duplicate-name"),
        ((500, "unable to read node password file: EIO"), "unknown", "server-error"),
        ((403, 'failed calling webhook "w": refused'), "rejected", "webhook-blocks-secret"),
        ((403, b"x" * (2 << 20)), "unknown", "server-unreachable"),
        ((302, "moved", ("Location", "/v1-rke2/client-kubelet.crt")), "unknown", "server-error"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_answer_and_only_a_mismatch_tries_another_password(
    joined, supervisor, answer, verdict, code
):
    joined.write(PASSWORD, "newer")
    joined.ensure()
    supervisor.script = [answer]
    options = () if code == "password-mismatch" else ("--heal",)
    assert check(joined, verdict, *options).codes == [code]
    assert [password for _, password, _ in supervisor.probes] == ["newer"]


def test_no_secret_goes_to_a_server_with_another_ca(joined, supervisor):
    use(joined, supervisor.url, f"K10{'0' * 64}::server:{TOKEN_SECRET}")
    assert (
        "not the one that the token names"
        in check(joined, "unknown").finding("ca-mismatch")["message"]
    )
    assert not sent_a_secret(supervisor)
    joined.write("/etc/ssl/certs/ca-certificates.crt", supervisor.ca.pem)
    check(joined, "accepted")  # As for the agent, the host's own trust comes first.


def test_no_secret_goes_to_a_server_that_only_shows_the_right_bundle(joined, tmp_path):
    with Supervisor(tmp_path, bundle=issue("real", ca=True).pem).serving() as impostor:
        use(joined, impostor.url, impostor.token)
        assert check(joined, "unknown").codes == ["ca-mismatch"]
    assert not sent_a_secret(impostor)


@pytest.mark.parametrize("honest", [True, False])
def test_a_chain_is_pinned_by_its_root_which_vouches_for_nothing_appended(joined, tmp_path, honest):
    root = issue("root", ca=True, serial_zero=True)
    middle = issue("intermediate", root, ca=True, serial_zero=True)
    # The stranger names the root as its issuer, but another key signed it.
    signer = issue("server-ca", middle, ca=True)
    stranger = issue("stranger", issue("root", ca=True), ca=True)
    bundle = signer.pem + middle.pem + root.pem + stranger.pem
    with Supervisor(tmp_path, signer if honest else stranger, bundle).serving() as server:
        use(joined, server.url, f"K10{hashlib.sha256(root.der).hexdigest()}::server:{TOKEN_SECRET}")
        assert check(joined, "accepted" if honest else "unknown").codes == (
            [] if honest else ["ca-mismatch"]
        )
    assert sent_a_secret(server) is honest


@pytest.mark.parametrize(
    ("path", "text", "code"),
    [
        (f"{AGENT_CONFIG}.d/a.yaml", "cloud-provider-name: aws", "name-unknown"),
        (f"{AGENT_CONFIG}.d/a.yaml", "node-name: a_b", "name-unknown"),
        (f"{AGENT_CONFIG}.d/a.yaml", "server: http://127.0.0.1:1", "no-server"),
        (f"{AGENT_CONFIG}.d/a.yaml", "token: K10short::a:b", "bad-token"),
        (f"{AGENT_CONFIG}.d/a.yaml", "token-file: /absent", "bad-token"),
        (PASSWORD, "", "no-password"),
    ],
)
def test_nothing_is_asked_on_a_guess(joined, supervisor, path, text, code):
    joined.write(path, text)
    assert check(joined, "unknown", "--heal").codes == [code]
    assert supervisor.requests == []


def test_the_name_is_that_of_the_running_agent(joined, supervisor):
    joined.set_hostname("node-1.lan")
    check(joined, "accepted")
    joined.ok("install")
    joined.set_hostname("renamed-since-the-start")
    check(joined, "accepted")
    assert [name for name, *_ in supervisor.probes] == ["node-1.lan", "node-1"]


def test_a_server_that_is_down_is_unknown(joined):
    use(joined, f"https://user:{TOKEN_SECRET}@127.0.0.1:{free_port()}", "t")
    message = check(joined, "unknown").finding("server-unreachable")["message"]
    assert "Connection refused" in message and TOKEN_SECRET not in message


@pytest.mark.parametrize("unseen", ["a wrapper's flag", "systemd's own environment"])
def test_a_name_that_cannot_be_seen_is_not_replaced_by_the_host_name(joined, supervisor, unseen):
    if "wrapper" in unseen:
        joined.unit("rke2-agent", "/usr/local/bin/start-the-agent")
        joined.write(CERTIFICATE, kubelet_certificate("real").pem)
    else:
        joined.unit("rke2-agent", "rke2 agent")
        joined.ok("install")
        joined.ensure(env={"RKE2_NODE_NAME": "real"})
    assert check(joined, "unknown").codes == ["name-unknown"]
    assert supervisor.requests == []


def certify(node, name):
    """As the agent was given it on an earlier day."""
    os.utime(node.write(CERTIFICATE, kubelet_certificate(name).pem), (1e9, 1e9))


@pytest.mark.parametrize("hooked", [False, True])
def test_an_id_that_the_agent_ignores_registers_no_stray_name(joined, supervisor, hooked):
    supervisor.secrets["node-1"] = "another"
    certify(joined, "node-1")
    joined.write(f"{AGENT_CONFIG}.d/id.yaml", "with-node-id: true")
    if hooked:
        joined.unit("rke2-agent", "/usr/local/bin/rke2 agent")
        joined.run("install")
        joined.ensure()
    finding = check(joined, "unknown", "--heal").finding("name-unknown")
    assert "node-1-0a1b2c3d, but its certificate is for node-1." in finding["message"]
    assert "before v1.27.2" in finding["fix"] and supervisor.requests == []
    joined.remove(f"{AGENT_CONFIG}.d")
    assert check(joined, "rejected").codes == ["password-mismatch"]
    assert list(supervisor.secrets) == ["node-1"]


def test_a_new_name_is_asked_about_only_once_the_hook_has_started_the_agent_with_it(
    joined, supervisor
):
    joined.unit("rke2-agent", "/usr/local/bin/rke2 agent")
    joined.ok("install")
    joined.ensure()
    joined.write(CERTIFICATE, kubelet_certificate("node-1").pem)
    joined.write(f"{AGENT_CONFIG}.d/name.yaml", "node-name: node-2")
    assert "restart rke2-agent" in check(joined, "unknown").finding("name-unknown")["fix"]
    assert supervisor.requests == []
    supervisor.secrets["node-2"] = "another"  # So the agent gets no new certificate.
    certify(joined, "node-1")
    joined.ensure()
    assert check(joined, "rejected").codes == ["password-mismatch"]


def test_a_machine_whose_agent_was_uninstalled_is_not_told_of_rke2(joined):
    joined.write("/etc/rancher/node/password", "left-by-k3s")
    for command, code in [("check", "no-server"), ("report", "no-kubeconfig")]:
        finding = run_json(joined, command).finding(code)
        assert "rke2" not in f"{finding['message']} {finding['fix']}".lower()
        assert f"nodepw-agent uninstall --root {joined.root}" in finding["fix"]


@pytest.mark.parametrize(
    "answer",
    [
        (403, "unable to verify password for node n: hash does not match"),
        (403, "unable to verify password for node n: EOF"),
        (400, "node password not set"),
        (400, "header node name does not match auth node name"),
    ],
)
def test_each_command_for_the_node_in_a_fix_keeps_the_root(joined, supervisor, answer):
    supervisor.script = [answer]
    [finding] = run_json(joined, "check").json["findings"]
    for command in re.findall(r"nodepw-agent (?!cluster|doctor -$).*", finding["fix"], re.M):
        assert command.endswith(f" --root {joined.root}")
    assert "nodepw-agent" in finding["fix"] and "{" not in finding["fix"]


def test_the_empty_403_of_v1_22_is_a_wrong_token_and_the_agent_token_is_advised(joined, supervisor):
    use(joined, supervisor.url, "wrong")
    give_login(joined, supervisor)
    supervisor.is_v1_22 = True
    refused = check(joined, "unknown").finding("bad-token")
    use(joined, supervisor.url, "")
    for finding in (refused, check(joined, "unknown").finding("bad-token")):
        assert "server/agent-token" in finding["fix"] and "node-token" not in finding["fix"]


def test_a_mismatch_names_both_causes_and_its_fix_stops_nothing(joined, supervisor):
    supervisor.secrets["node-1"] = "another"
    for options in ((), ("--heal",)):
        finding = check(joined, "rejected", *options).finding("password-mismatch")
        assert "another machine has taken its name" in finding["message"]
        assert finding["fix"].startswith("1. Make sure that no other machine uses the name")
        assert "cluster repair node-1 --hash" in finding["fix"] and "stop" not in finding["fix"]
        assert ("--heal" in finding["fix"]) is not bool(options)
