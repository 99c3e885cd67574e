"""The node name in the kubelet's client certificate."""

import warnings

_NODE_PREFIX = "system:node:"


def node_name_in(pem: bytes) -> str:
    """Raises ValueError, with the cause, for anything but a node's certificate."""
    from cryptography import x509  # It costs tens of milliseconds, and most starts need no name.

    if not pem.strip(b"\0 \r\n"):
        raise ValueError("it is empty")
    if b"-----END CERTIFICATE-----" not in pem:
        raise ValueError("it holds no whole certificate")
    try:
        # It warns of a common name over 64 characters, which a node with a long name has.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            subject = x509.load_pem_x509_certificate(pem).subject
    except (ValueError, TypeError, KeyError, x509.InvalidVersion):
        raise ValueError("its certificate is damaged") from None
    names = [str(each.value) for each in subject.get_attributes_for_oid(x509.OID_COMMON_NAME)]
    if not names or not names[0].startswith(_NODE_PREFIX):
        raise ValueError("its certificate is not a node's")
    return names[0].removeprefix(_NODE_PREFIX)
