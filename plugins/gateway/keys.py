"""What is derived from the gateway's one key. Hosts with the same key can stand in for each other."""

import base64
import hashlib
import secrets
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.files import write_whole

FILE = "gateway_key"
WRONG_KEY_HINT = "every node needs the same gateway.key, and what was sealed with a lost key must be set again"


class Keys:
    def __init__(self, key: str) -> None:
        self.key = key
        self.id = hashlib.sha256(self._derive(b"id", 32)).hexdigest()[:16]
        self._cipher = AESSIV(self._derive(b"sealing", 64))

    def seal(self, text: str, purpose: str) -> str:
        """`text` is not empty. It is unsealed only for the same purpose."""
        return base64.b64encode(self._cipher.encrypt(text.encode(), [purpose.encode()])).decode()

    def unseal(self, sealed: str, purpose: str) -> str:
        try:
            return self._cipher.decrypt(base64.b64decode(sealed), [purpose.encode()]).decode()
        except InvalidTag:
            raise ConflictError(f"{purpose} was sealed with another key", hint=WRONG_KEY_HINT) from None

    def authority_key(self) -> ec.EllipticCurvePrivateKey:
        curve = ec.SECP256R1()
        return ec.derive_private_key(
            int.from_bytes(self._derive(b"authority", 48)) % (curve.group_order - 1) + 1, curve
        )

    def _derive(self, purpose: bytes, length: int) -> bytes:
        return HKDF(hashes.SHA256(), length, None, b"agentenv gateway 1 " + purpose).derive(self.key.encode())


def own_key(home: Path) -> str:
    """Made at its first use."""
    if not (path := home / FILE).exists():
        write_whole(path, secrets.token_hex(32) + "\n")
    return path.read_text().strip()
