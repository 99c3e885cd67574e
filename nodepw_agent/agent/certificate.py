"""The node name in the kubelet's client certificate.

Only a name is read and nothing is verified, so the DER is walked here: a boot that holds a name
would otherwise import a whole cryptography library.
"""

import binascii

_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
_COMMON_NAME = b"\x55\x04\x03"
_VERSION_TAG = 0xA0
_NODE_PREFIX = "system:node:"


def node_name_in(pem: bytes) -> str:
    """Raises ValueError, with the cause, for anything but a node's certificate."""
    if not pem.strip(b"\0 \r\n"):
        raise ValueError("it is empty")
    body, end, _ = pem.partition(_BEGIN)[2].partition(_END)
    if not end:
        raise ValueError("it holds no whole certificate")
    try:
        certificate = _elements(binascii.a2b_base64(body))[0][1]
        fields = _elements(_elements(certificate)[0][1])
        subject = fields[5 if fields[0][0] == _VERSION_TAG else 4][1]
        attributes = [
            _elements(attribute)
            for _, group in _elements(subject)
            for _, attribute in _elements(group)
        ]
        names = [pair[1][1].decode() for pair in attributes if pair[0][1] == _COMMON_NAME]
    except (IndexError, ValueError):
        raise ValueError("its certificate is damaged") from None
    if not names or not names[0].startswith(_NODE_PREFIX):
        raise ValueError("its certificate is not a node's")
    return names[0].removeprefix(_NODE_PREFIX)


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    elements, position = [], 0
    while position < len(der):
        tag, length, position = der[position], der[position + 1], position + 2
        if length & 0x80:
            start, position = position, position + (length & 0x7F)
            length = int.from_bytes(der[start:position], "big")
        if position + length > len(der):
            raise ValueError
        elements.append((tag, der[position : position + length]))
        position += length
    return elements
