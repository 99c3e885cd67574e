"""Which certificates the supervisor may be trusted by."""

import base64
import hashlib
import re
import ssl

from nodepw_agent.agent.settings import Agent
from nodepw_agent.host.root import Root
from nodepw_agent.supervisor.ca_chain import chain_from_root

# Where the agent looks for the host's CAs. The self-contained build has none of its own.
_HOST_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_MOST_CERTIFICATES = 64
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")


def tls_context(authorities: bytes | None) -> ssl.SSLContext:
    """With None it verifies nothing. That is only for fetching the CA, which sends no secret."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authorities is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go.
        context.load_verify_locations(cadata=authorities.decode("ascii", "ignore"))
    return context


def host_authorities(root: Root, agent: Agent) -> bytes | None:
    override = agent.unit.environment.get("SSL_CERT_FILE")
    for path in [override] if override else _HOST_BUNDLES:
        try:
            if bundle := root.read(path, 16 << 20):
                tls_context(bundle)
                return bundle
        except (OSError, ValueError):
            continue
    return None


def pin(bundle: bytes) -> tuple[str, bytes]:
    """The hash that a token would have for this bundle, and the part that the hash vouches for."""
    encoded = [base64.b64decode(text) for text in _CERTIFICATE.findall(bundle)]
    if not 0 < len(encoded) <= _MOST_CERTIFICATES:
        raise ValueError("it has no certificate, or too many")
    # Usually there is one, and the hash is that of the file. Then nothing needs to be parsed.
    if len(encoded) > 1 and (chain := chain_from_root(encoded)):
        # Only the chain is trusted: anyone could append a CA and leave the root's hash as it is.
        vouched = "".join(map(ssl.DER_cert_to_PEM_cert, chain)).encode()
        return hashlib.sha256(chain[0]).hexdigest(), vouched
    return hashlib.sha256(bundle).hexdigest(), bundle
