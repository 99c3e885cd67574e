"""`check` reaches the server wherever the agent does, and pins the CA before sending a secret."""

import hashlib
import json
import ssl

import pytest

from nodepw_agent.agent.settings import read_agent
from nodepw_agent.host.root import Root
from nodepw_agent.server.https import agent_proxy, proxy_for
from nodepw_agent.server.trust import pin
from tests.server.commands import check
from tests.server.test_check import sent_a_secret, use
from tests.support.parts import free_port, need_programs, sh
from tests.support.pki import issue
from tests.support.proxy import Proxy
from tests.support.supervisor import Supervisor

SAVED = "/var/lib/rancher/rke2/agent/etc/rke2-agent-load-balancer.json"
HOST_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def save_addresses(node, url, *addresses):
    node.write(SAVED, json.dumps({"ServerURL": url, "ServerAddresses": addresses}))


def address_of(server):
    return server.url.removeprefix("https://")


def gone():
    return f"https://127.0.0.1:{free_port()}"


@pytest.mark.parametrize(
    ("host", "certified_for", "verdict"),
    [
        ("127.0.0.2", "127.0.0.1", "accepted"),
        ("localhost", "127.0.0.1", "accepted"),
        ("127.0.0.2", "::1", "accepted"),
        ("localhost", "localhost", "accepted"),
        ("127.0.0.2", "some-service.example", "unknown"),
    ],
)
def test_a_vip_need_not_be_in_the_certificate(joined, tmp_path, host, certified_for, verdict):
    with Supervisor(tmp_path, certified_for=certified_for).serving(host=host) as server:
        use(joined, server.url, server.token)
        assert check(joined, verdict).codes == ([] if verdict == "accepted" else ["ca-mismatch"])
    assert sent_a_secret(server) is (verdict == "accepted")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2"])
def test_an_old_server_is_told_no_name_that_the_agent_would_not_tell_it(joined, tmp_path, host):
    with Supervisor(tmp_path).serving(host=host) as server:
        server.is_v1_22 = True
        use(joined, server.url, server.token)
        check(joined, "accepted")
        assert server.added_names == set()
        server.distro = "k3s"
        joined.unit("k3s-agent", "/usr/local/bin/k3s agent --disable-apiserver-lb")
        joined.write("/etc/default/k3s-agent", f"K3S_URL={server.url}\nK3S_TOKEN={server.token}")
        check(joined, "accepted")
        assert server.added_names == {host}


def test_the_saved_addresses_serve_when_the_first_server_is_gone(joined, supervisor, tmp_path):
    url = gone()
    use(joined, url, supervisor.token)
    with (
        Supervisor(tmp_path).serving() as other_cluster,
        Supervisor(tmp_path, supervisor.ca).serving() as starting,
    ):
        starting.starting = True
        others = (gone()[8:], address_of(other_cluster), address_of(starting))
        save_addresses(joined, url, *others, address_of(supervisor))
        check(joined, "accepted")
        assert not sent_a_secret(other_cluster) and starting.probes == []
        save_addresses(joined, url, *others)
        assert check(joined, "unknown").codes == ["server-not-ready"]
    message = check(joined, "unknown").finding("server-unreachable")["message"]
    assert url in message and "3 other addresses" in message


@pytest.mark.parametrize(
    "saved",
    [
        '{"ServerURL": "https://127.0.0.1:1", "ServerAddresses": ["ADDRESS"]}',
        '{"ServerURL": "URL", "ServerAddresses": null}',
        '{"ServerURL": "URL", "ServerAddresses": [7, "", "[", "x@ADDRESS", "ADDRESS/x"]}',
        '{"ServerURL": "URL", "ServerAddresses": ["ADDR',
        "[]",
    ],
)
def test_addresses_saved_for_another_server_or_damaged_are_not_used(joined, supervisor, saved):
    url = gone()
    use(joined, url, supervisor.token)
    joined.write(SAVED, saved.replace('"URL', f'"{url}').replace("ADDRESS", address_of(supervisor)))
    assert check(joined, "unknown").codes == ["server-unreachable"]
    assert supervisor.requests == []


def behind(node, supervisor, proxy_url):
    node.unit("rke2-agent", "/usr/local/bin/rke2 agent")
    variables = f"RKE2_AGENT_HTTP_PROXY_ALLOWED=true\nHTTPS_PROXY={proxy_url}\n"
    node.write("/etc/default/rke2-agent", variables)
    use(node, "https://vip.invalid:9345", supervisor.token)


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_the_agents_proxy_is_used(joined, supervisor, tmp_path, scheme):
    with Proxy(scheme, supervisor.port, tmp_path).serving() as proxy:
        behind(joined, supervisor, f"{scheme}://me:proxy%40secret@{proxy.address}")
        if scheme == "https":
            joined.write(HOST_BUNDLE, issue("another", ca=True).pem)
            assert "proxy" in check(joined, "unknown").finding("server-unreachable")["message"]
            assert proxy.tunnels == []
            joined.write(HOST_BUNDLE, proxy.ca.pem)
        check(joined, "accepted")
        assert set(proxy.tunnels) == {("vip.invalid:9345", "me:proxy@secret")}
    failed = check(joined, "unknown")
    assert (
        f"The proxy {scheme}://{proxy.address}" in failed.finding("server-unreachable")["message"]
    )
    assert "secret" not in failed.stdout


@pytest.mark.parametrize(
    ("scheme", "status", "cause"),
    [
        ("http", 407, "refuses the user name or password (HTTP 407)"),
        ("https", 407, "refuses the user name or password (HTTP 407)"),
        ("socks5", 407, "refuses the user name or password"),
        ("http", 403, "does not allow that address (HTTP 403)"),
        ("http", 502, None),
    ],
)
def test_a_proxys_refusal_is_not_blamed_on_the_server(
    joined, supervisor, tmp_path, scheme, status, cause
):
    with Proxy(scheme, supervisor.port, tmp_path).serving() as proxy:
        proxy.refusal = status
        joined.write(HOST_BUNDLE, proxy.ca.pem)
        behind(joined, supervisor, f"{scheme}://me:proxy-secret@{proxy.address}")
        failed = check(joined, "unknown")
    message, fix = map(failed.finding("server-unreachable").get, ("message", "fix"))
    if cause:
        assert message.startswith("The proxy ") and cause in message and "HTTPS_PROXY" in fix
    else:
        assert "the proxy could not reach it (HTTP 502)" in message
    assert ("server is running" in fix) is not bool(cause)
    assert "proxy-secret" not in failed.stdout and supervisor.requests == []


@pytest.mark.parametrize("proxy", ["ftp://me:secret@127.0.0.1:1", "http://me:secret@127.0.0.1:x"])
def test_a_proxy_that_cannot_be_used_is_named_as_the_cause(joined, supervisor, proxy):
    behind(joined, supervisor, proxy)
    failed = check(joined, "unknown")
    assert "HTTPS_PROXY" in failed.finding("server-unreachable")["message"]
    assert "secret" not in failed.stdout


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_proxied"),
    [
        ("cp.example:9345", "", True),
        ("cp.example:9345", "*", False),
        ("cp.example:9345", "other, EXAMPLE", False),
        ("cp.example:9345", "ample", True),
        ("cp.example:9345", "cp.example", False),
        ("cp.example:9345", ".cp.example", True),
        ("cp.example:9345", "*.example", False),
        ("cp.example:9345", "cp.example:9345", False),
        ("cp.example:9345", "cp.example:443", True),
        ("cp.example", "cp.example:443", False),
        ("192.0.2.7:9345", "192.0.2.1/24", False),
        ("192.0.2.7:9345", "198.51.100.0/24,::/0,2.7,[,:", True),
        ("192.0.2.7:9345", "192.0.2.7:9345", False),
        ("[2001:db8::7]:9345", "2001:db8:0::7", False),
        ("[2001:db8::7]:9345", "[2001:db8::7]:9345", False),
        ("127.0.0.2:9345", "", False),
        ("localhost:9345", "", False),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(host, no_proxy, is_proxied):
    chosen = proxy_for(f"https://{host}", {"https_proxy": "p.example:3128", "NO_PROXY": no_proxy})
    assert chosen == ("http://p.example:3128" if is_proxied else "")


@pytest.mark.parametrize(("allowed", "is_proxied"), [("", False), ("yes", False), ("1", True)])
def test_the_proxy_counts_only_where_the_agent_may_use_it(joined, allowed, is_proxied):
    variables = f"Environment=HTTPS_PROXY=http://p.example K3S_AGENT_HTTP_PROXY_ALLOWED={allowed}"
    joined.unit("k3s-agent", "/usr/local/bin/k3s agent", variables)
    root = Root(str(joined.root))
    chosen = agent_proxy(root, read_agent(root, "k3s-agent.service"), "https://cp.example")
    assert (chosen is not None) is is_proxied


def test_a_default_clusters_ca_is_pinned_without_being_parsed(monkeypatch):
    ca = issue("server-ca", ca=True, serial_zero=True)
    for loader in ("load_der_x509_certificate", "load_pem_x509_certificates"):
        monkeypatch.delattr(f"cryptography.x509.{loader}")
    assert pin(ca.pem) == (hashlib.sha256(ca.pem).hexdigest(), ca.pem)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", ["rsa:2048", "ed25519"])
def test_a_chain_that_openssl_made_with_serial_0_is_pinned_by_its_root(tmp_path, key):
    need_programs("openssl")

    def make(name, *issuer):
        files = ("-keyout", tmp_path / f"{name}.key", "-out", tmp_path / name)
        options = ("-newkey", key, "-nodes", "-subj", f"/CN={name}", "-set_serial", "0")
        sh("openssl", "req", "-x509", *options, *files, *issuer)
        return (tmp_path / name).read_bytes()

    root = make("root")
    signer = make("server-ca", "-CA", tmp_path / "root", "-CAkey", tmp_path / "root.key")
    root_hash = hashlib.sha256(ssl.PEM_cert_to_DER_cert(root.decode())).hexdigest()
    assert pin(signer + root) == (root_hash, root + signer)
