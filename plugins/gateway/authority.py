"""The certificate authority that guests with rules trust, and the certificates with which their TLS is ended."""

import functools
import os
import ssl
from datetime import UTC, date, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agentenv_plugins.gateway.keys import Keys

CACHED_NAMES = 256
_VALID_FROM, _VALID_UNTIL = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)
_SLACK = timedelta(days=7)
_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def _usage(*wanted: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{name: name in wanted for name in _USAGES})


class Authority:
    """Its certificate follows from the key alone, byte for byte, so a guest trusts every node that has that key."""

    def __init__(self, keys: Keys) -> None:
        self._key = keys.authority_key()
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"agentenv-host gateway {keys.id}")])
        public = self._key.public_key()
        certificate = (
            x509.CertificateBuilder(self._name, self._name, public, 1, _VALID_FROM, _VALID_UNTIL)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage("key_cert_sign", "crl_sign"), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .sign(self._key, hashes.SHA256(), ecdsa_deterministic=True)
        )
        self.pem = certificate.public_bytes(Encoding.PEM).decode()
        self._context = functools.lru_cache(CACHED_NAMES)(self._new_context)

    def server_context(self, name: str) -> ssl.SSLContext:
        return self._context(name, datetime.now(UTC).date())

    def _new_context(self, name: str, day: date) -> ssl.SSLContext:
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime(day.year, day.month, day.day, tzinfo=UTC)
        subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "agentenv-host gateway")])
        serial = x509.random_serial_number()
        certificate = (
            x509.CertificateBuilder(self._name, subject, key.public_key(), serial, now - _SLACK, now + _SLACK)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage("digital_signature"), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:  # ssl reads a key only from a file
            file.write(certificate.public_bytes(Encoding.PEM))
            file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
