"""The keys by which a gateway enters a service that asks for one.

A gateway's key for a service is its Ed25519 signature of that service's name. So no service can
use what it was sent to enter another, and the operator needs to know only public keys.
"""

import base64
import logging
from collections.abc import Iterable
from contextlib import suppress

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_PREFIX = b"Bearer ais-gateway."
_SIGNATURE_DIGITS = 128

log = logging.getLogger(__name__)


def _statement(service: str) -> bytes:
    return f"ascend-inference gateway for {service}".encode()


def new_pair() -> tuple[str, str]:
    """A private key and its public key, as text."""
    private = Ed25519PrivateKey.generate()
    halves = private.private_bytes_raw(), private.public_key().public_bytes_raw()
    return base64.b64encode(halves[0]).decode(), base64.b64encode(halves[1]).decode()


def authorization(private_key: str, service: str) -> bytes:
    """A gateway's `Authorization` header for a service, which is given as "namespace/name"."""
    signer = Ed25519PrivateKey.from_private_bytes(base64.b64decode(private_key))
    return _PREFIX + signer.sign(_statement(service)).hex().encode()


class TrustedGateways:
    """The gateways that may use one service."""

    def __init__(self, service: str = "") -> None:
        self._statement = _statement(service)
        self._keys: list[Ed25519PublicKey] = []
        # A signature never changes, so each is verified once.
        self._verified: set[bytes] = set()

    def update(self, public_keys: Iterable[str]) -> None:
        self._keys, self._verified = [], set()
        for key in public_keys:
            try:
                self._keys.append(Ed25519PublicKey.from_public_bytes(base64.b64decode(key)))
            except ValueError as error:
                log.error("A gateway's public key cannot be read: %s", error)

    def accepts(self, header: bytes) -> bool:
        if header in self._verified:
            return True
        if not header.startswith(_PREFIX) or len(header) != len(_PREFIX) + _SIGNATURE_DIGITS:
            return False
        for key in self._keys:
            with suppress(InvalidSignature, ValueError):
                key.verify(bytes.fromhex(header[len(_PREFIX) :].decode()), self._statement)
                self._verified.add(header)
                return True
        return False
