"""Mutual TLS 1.3 from the fleet key.

A node with the fleet key derives the Ed25519 authority from it, and has that sign a new key pair of its own.
A device key holds a key pair that the authority has signed, with the device's name as its pseudonym.
"""

from __future__ import annotations

import contextlib
import secrets
import ssl
import tempfile
import warnings
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from gossipfl.errors import GossipError, UsageError
from gossipfl.net.signing import Signer, authority_of, derive, permit_for
from gossipfl.store.keys import AnyKey, DeviceKey, Key

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # its last release for Python 3.8 says so at every import
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# Boards boot with no clock.
_VALID_FROM = datetime(1960, 1, 1)
_VALID_TO = datetime(9999, 12, 31)
_SERVER_NAME_SUFFIX = ".gossipfl.invalid"


class _DiallingContext(ssl.SSLContext):
    """Gives our key's fingerprint as the server name, whichever address is dialled."""

    server_name = ""

    def wrap_bio(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_hostname=self.server_name)


@dataclass(frozen=True)
class Credentials:
    """The TLS contexts for accepting and for dialling, derived from the fleet key."""

    server: ssl.SSLContext
    client: ssl.SSLContext
    fingerprint: str  # tells keys apart in public, and reveals nothing of them
    signer: Signer

    def on_key_mismatch(self, callback: Callable[[], None]) -> None:
        """asyncio reports no failed handshake, so a dialler's other key shows only in its SNI name."""

        def check(_connection: Any, name: str | None, _context: Any) -> None:
            if name and name.endswith(_SERVER_NAME_SUFFIX) and name != self.fingerprint + _SERVER_NAME_SUFFIX:
                callback()

        self.server.sni_callback = check


def credentials(key: AnyKey) -> Credentials:
    try:
        return _credentials(key)
    except (ssl.SSLError, ValueError):
        raise UsageError(
            "The device key holds no usable certificate. Make another with `gossipfl invite`."
        ) from None


def _credentials(key: AnyKey) -> Credentials:
    root, certificate, seed = (
        (key.root, key.certificate, key.seed) if isinstance(key, DeviceKey) else _issue(key)
    )
    password = secrets.token_hex(32).encode()
    chain = ssl.DER_cert_to_PEM_cert(certificate).encode() + Ed25519PrivateKey.from_private_bytes(
        seed
    ).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), _DiallingContext(ssl.PROTOCOL_TLS_CLIENT)
    client.server_name = fingerprint(key) + _SERVER_NAME_SUFFIX
    # The ssl module reads private keys only from files, so ours is in one for a moment, encrypted.
    with _in_a_file(chain) as path:
        for context in (server, client):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False  # an address is no identity
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=root)
            context.load_cert_chain(path, password=password)
    return Credentials(server, client, fingerprint(key), Signer(key))


def fingerprint(key: AnyKey) -> str:
    return key.fingerprint if isinstance(key, DeviceKey) else derive(key, b"gossipfl fingerprint 1", 8).hex()


def invite(key: Key, name: str) -> DeviceKey:
    root, certificate, seed = _issue(key, name)
    permit = permit_for(key, name, Ed25519PrivateKey.from_private_bytes(seed))
    return DeviceKey(name, fingerprint(key), root, certificate, seed, permit)


def device_of(certificate: Mapping[str, Any]) -> str:
    """The name in a peer's certificate, as `ssl` has checked and parsed it. Empty for the fleet key."""
    return str(dict(pair for part in certificate["subject"] for pair in part).get("pseudonym", ""))


@contextlib.contextmanager
def _in_a_file(data: bytes) -> Iterator[str]:
    """In memory if possible: a board's disk may be full or read-only."""
    for folder in ("/dev/shm", None):
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder))
                Path(file.name).write_bytes(data)
            except OSError as error:
                reason = error.strerror
                continue
            yield file.name
            return
    raise GossipError(f"Cannot write a temporary file: {reason}. Set TMPDIR to a folder with room.")


def _issue(key: Key, device: str = "") -> tuple[bytes, bytes, bytes]:
    """The authority's certificate, one for a new key pair, and that pair's private key."""
    authority, seed = authority_of(key), secrets.token_bytes(32)
    ours = _certificate("gossipfl node", Ed25519PrivateKey.from_private_bytes(seed), authority, device)
    return _certificate("gossipfl fleet", authority, authority), ours, seed


def _certificate(
    name: str, subject: Ed25519PrivateKey, authority: Ed25519PrivateKey, device: str = ""
) -> bytes:
    def named(text: str, pseudonym: str = "") -> x509.Name:
        parts = {x509.NameOID.COMMON_NAME: text, x509.NameOID.PSEUDONYM: pseudonym}
        return x509.Name([x509.NameAttribute(kind, value) for kind, value in parts.items() if value])

    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(named(name, device))
        .issuer_name(named("gossipfl fleet"))
        .public_key(subject.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_TO)
        .add_extension(x509.BasicConstraints(ca=subject is authority, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject.public_key()), critical=False)
        .add_extension(issuer, critical=False)
        .sign(authority, None)
        .public_bytes(serialization.Encoding.DER)
    )
