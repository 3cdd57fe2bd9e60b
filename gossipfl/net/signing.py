"""Ed25519 signatures by the fleet key or a device key, for what peers pass on to each other.

The fleet key's is a bare signature. A device's is its public key, its permit and then the signature, so that
any node can check it with only the authority's public key.
"""

from __future__ import annotations

import warnings
from functools import lru_cache

from gossipfl.store.keys import AnyKey, DeviceKey, Key

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # its last release for Python 3.8 says so at every import
    from cryptography import x509
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_BYTES, _SIGNATURE_BYTES = 32, 64
_REMEMBERED = 4096  # signatures: the same counts are sent and heard many times
_PERMIT = "permit"


class Signer:
    """Signs as this process, and checks others' signatures. Each `purpose` has signatures of its own."""

    def __init__(self, key: AnyKey) -> None:
        """Raises ValueError for a device key whose certificate is unusable."""
        if isinstance(key, DeviceKey):
            self.device = key.name
            self._private = Ed25519PrivateKey.from_private_bytes(key.seed)
            self._authority = _raw(x509.load_der_x509_certificate(key.root).public_key())
            self._lead = _raw(self._private.public_key()) + key.permit
        else:
            self.device = ""  # stands for the fleet key
            self._private = authority_of(key)
            self._authority, self._lead = _raw(self._private.public_key()), b""
        self.sign = lru_cache(_REMEMBERED)(self._sign)

    def is_signed(self, purpose: str, data: bytes, signature: bytes, device: str = "") -> bool:
        """By the fleet key, or else by the key of this device."""
        if len(signature) == _SIGNATURE_BYTES:
            return _verify(self._authority, signature, _labelled(purpose, data))
        public, permit, own = (
            signature[:_KEY_BYTES],
            signature[_KEY_BYTES:-_SIGNATURE_BYTES],
            signature[-_SIGNATURE_BYTES:],
        )
        return (
            bool(device)
            and len(permit) == _SIGNATURE_BYTES
            and _verify(self._authority, permit, _labelled(_PERMIT, public + device.encode()))
            and _verify(public, own, _labelled(purpose, data))
        )

    def _sign(self, purpose: str, data: bytes) -> bytes:
        return self._lead + self._private.sign(_labelled(purpose, data))


def authority_of(key: Key) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(derive(key, b"gossipfl authority 1", _KEY_BYTES))


def derive(key: Key, purpose: bytes, length: int) -> bytes:
    return HKDF(hashes.SHA256(), length, salt=None, info=purpose).derive(key.secret)


def permit_for(key: Key, name: str, device: Ed25519PrivateKey) -> bytes:
    return Signer(key).sign(_PERMIT, _raw(device.public_key()) + name.encode())


def _raw(public: object) -> bytes:
    if not isinstance(public, Ed25519PublicKey):
        raise ValueError("it is not an Ed25519 key")
    return public.public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw)


def _labelled(purpose: str, data: bytes) -> bytes:
    return f"gossipfl {purpose} 1\0".encode() + data


@lru_cache(_REMEMBERED)
def _verify(public: bytes, signature: bytes, data: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, data)
    except (InvalidSignature, ValueError):
        return False
    return True
