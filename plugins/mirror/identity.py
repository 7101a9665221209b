"""The one TLS key and certificate that every node derives from the cluster's secret. No I/O."""

import hashlib
from datetime import datetime


def identity_from(key: bytes) -> str:
    """As PEM, and the same on every node, since Ed25519 signs without randomness.

    Anyone who connects sees the public key, and could test guesses of the secret against it. scrypt slows that down.
    """
    from cryptography import x509  # imported late: it costs memory, and only a cluster needs it
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    seed = hashlib.scrypt(key, salt=b"agentenv.mirror.1", n=1 << 14, r=8, p=1, dklen=32)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "agentenv mirror")])
    always = datetime(1970, 1, 1), datetime(9999, 12, 31)
    certificate = x509.CertificateBuilder(name, name, private.public_key(), 1, *always).sign(private, None)
    pem = private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (pem + certificate.public_bytes(Encoding.PEM)).decode()
