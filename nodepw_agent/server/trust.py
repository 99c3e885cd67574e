"""Which certificates the supervisor may be trusted by: the host's, or those that a token pins."""

import base64
import hashlib
import re
import ssl
from datetime import datetime, timezone
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa

from nodepw_agent.agent.settings import Agent
from nodepw_agent.host.root import Root

# Where the agent looks for the host's CAs. The self-contained build has none of its own.
_HOST_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_MOST_CERTIFICATES = 64
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")
_VERSION_TAG = 0xA0
_DAMAGE = (
    IndexError,
    ValueError,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)
_RSA_SCHEMES = (padding.PKCS1v15, padding.PSS)


class _Certificate(NamedTuple):
    der: bytes
    signed_part: bytes
    fields: x509.Certificate  # Right in all but the serial number: see _read.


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
    if len(encoded) > 1 and (chain := _chain_from_root(encoded)):
        # Only the chain is trusted: anyone could append a CA and leave the root's hash as it is.
        vouched = "".join(map(ssl.DER_cert_to_PEM_cert, chain)).encode()
        return hashlib.sha256(chain[0]).hexdigest(), vouched
    return hashlib.sha256(bundle).hexdigest(), bundle


def _chain_from_root(encoded: list[bytes]) -> list[bytes]:
    """The root that the first certificate leads to, then all that the root vouches for.

    Empty if it leads to none. Raises ValueError for a damaged certificate.
    """
    try:
        certificates = [_read(der) for der in encoded]
        roots = [each for each in certificates[1:] if _is_root(each.fields)]
    except _DAMAGE:
        raise ValueError("a certificate is damaged") from None
    for root in roots:
        chain = [root]
        for issuer in chain:  # It grows as it is walked.
            chain += [c for c in certificates if c not in chain and _issued_by(c, issuer)]
        if certificates[0] in chain:
            return [each.der for each in chain]
    return []


def _read(der: bytes) -> _Certificate:
    """The CAs that K3s and RKE2 make have serial number 0, which cryptography is about to refuse.

    So it parses a copy with a positive serial. Hashes and signatures are those of the original.
    """
    signed_from, _ = _content(der, 0)
    position, signed_to = _content(der, signed_from)
    if der[position] == _VERSION_TAG:
        _, position = _content(der, position)
    serial, _ = _content(der, position)
    copy = der[:serial] + b"\x01" + der[serial + 1 :]
    return _Certificate(der, der[signed_from:signed_to], x509.load_der_x509_certificate(copy))


def _content(der: bytes, position: int) -> tuple[int, int]:
    """Where the content of the DER element at this position starts and ends."""
    start, length = position + 2, der[position + 1]
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(der[position + 2 : start], "big")
    return start, start + length


def _is_root(certificate: x509.Certificate) -> bool:
    values = [extension.value for extension in certificate.extensions]
    authority = [v.key_identifier for v in values if isinstance(v, x509.AuthorityKeyIdentifier)]
    subject = [v.digest for v in values if isinstance(v, x509.SubjectKeyIdentifier)]
    return not any(authority) or authority == subject


def _issued_by(certificate: _Certificate, issuer: _Certificate) -> bool:
    now, both = datetime.now(timezone.utc), (certificate.fields, issuer.fields)
    try:
        return (
            certificate.fields.issuer == issuer.fields.subject
            and issuer.fields.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
            and all(each.not_valid_before_utc <= now <= each.not_valid_after_utc for each in both)
            and _is_signed_by(certificate, issuer.fields)
        )
    except (*_DAMAGE, UnsupportedAlgorithm, x509.ExtensionNotFound):
        return False


def _is_signed_by(certificate: _Certificate, issuer: x509.Certificate) -> bool:
    key, fields = issuer.public_key(), certificate.fields
    signed = (fields.signature, certificate.signed_part)
    scheme, digest = fields.signature_algorithm_parameters, fields.signature_hash_algorithm
    try:
        if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(scheme, ec.ECDSA):
            key.verify(*signed, scheme)
        elif isinstance(key, rsa.RSAPublicKey) and isinstance(scheme, _RSA_SCHEMES) and digest:
            key.verify(*signed, scheme, digest)
        elif isinstance(key, ed25519.Ed25519PublicKey):
            key.verify(*signed)
        else:
            return False
    except InvalidSignature:
        return False
    return True
