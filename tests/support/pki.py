"""Throwaway certificates."""

import ipaddress
import ssl
from collections import deque
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

# Who signed the latest certificates of nodes. The stand-in supervisor's handshake needs to know.
NODE_ISSUERS = deque(maxlen=16)


@dataclass
class Issued:
    key: ec.EllipticCurvePrivateKey
    subject: x509.Name
    der: bytes

    @property
    def pem(self):
        return ssl.DER_cert_to_PEM_cert(self.der).encode()

    @property
    def key_pem(self):
        form = serialization.PrivateFormat.TraditionalOpenSSL
        return self.key.private_bytes(
            serialization.Encoding.PEM, form, serialization.NoEncryption()
        )


def issue(common_name, issuer=None, ca=False, address=None, group=None, serial_zero=False):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    parts = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group)] if group else []
    subject = x509.Name([*parts, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    signer = issuer.key if issuer else key
    if group == "system:nodes":
        NODE_ISSUERS.append(issuer)
    extensions = [
        x509.BasicConstraints(ca=ca, path_length=None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    if address:
        extensions.append(x509.SubjectAlternativeName([_alternative_name(address)]))
    builder = x509.CertificateBuilder(
        issuer.subject if issuer else subject,
        subject,
        key.public_key(),
        1 if serial_zero else x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=1),
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    certificate = builder.sign(signer, hashes.SHA256())
    if serial_zero:
        return Issued(key, subject, _with_serial_zero(certificate, signer))
    return Issued(key, subject, certificate.public_bytes(serialization.Encoding.DER))


def _alternative_name(address):
    try:
        return x509.IPAddress(ipaddress.ip_address(address))
    except ValueError:
        return x509.DNSName(address)


def _with_serial_zero(certificate, signer):
    """cryptography will not make such a certificate, so the serial is changed and signed again."""
    version = bytes.fromhex("a003020102")
    body = certificate.tbs_certificate_bytes.replace(version + b"\2\1\1", version + b"\2\1\0", 1)
    signature = b"\0" + signer.sign(body, ec.ECDSA(hashes.SHA256()))
    ecdsa_with_sha256 = bytes.fromhex("300a06082a8648ce3d040302")
    content = body + ecdsa_with_sha256 + bytes([3, len(signature)]) + signature
    return b"\x30\x82" + len(content).to_bytes(2, "big") + content


def kubelet_certificate(name, issuer=None):
    return issue(f"system:node:{name}", issuer or issue("ca", ca=True), group="system:nodes")
