"""Which certificates the supervisor may be trusted by."""

import hashlib
import ssl
from datetime import datetime, timezone

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding

from nodepw_agent.agent.settings import Agent
from nodepw_agent.host.root import Root

# The self-contained build has no CAs of its own, and the agent goes by the host's.
_HOST_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_MOST_CERTIFICATES = 64


def tls_context(authorities: bytes | None) -> ssl.SSLContext:
    """With None, one that verifies nothing: only for fetching the CA, with no secret sent."""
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
    certificates = x509.load_pem_x509_certificates(bundle)
    if len(certificates) > _MOST_CERTIFICATES:
        raise ValueError("it has too many certificates")
    for root in filter(_is_root, certificates[1:]):
        chain = [root]
        for issuer in chain:  # It grows as it is walked.
            chain += [c for c in certificates if c not in chain and _issued_by(c, issuer)]
        if certificates[0] in chain:
            # Anyone could append a CA of their own and leave the root's hash as it is.
            vouched = b"".join(certificate.public_bytes(Encoding.PEM) for certificate in chain)
            return hashlib.sha256(root.public_bytes(Encoding.DER)).hexdigest(), vouched
    return hashlib.sha256(bundle).hexdigest(), bundle


def _is_root(certificate: x509.Certificate) -> bool:
    values = [extension.value for extension in certificate.extensions]
    authority = [v.key_identifier for v in values if isinstance(v, x509.AuthorityKeyIdentifier)]
    subject = [v.digest for v in values if isinstance(v, x509.SubjectKeyIdentifier)]
    return not any(authority) or authority == subject


def _issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
        is_authority = issuer.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound):
        return False
    now = datetime.now(timezone.utc)
    both = (certificate, issuer)
    return is_authority and all(
        c.not_valid_before_utc <= now <= c.not_valid_after_utc for c in both
    )
