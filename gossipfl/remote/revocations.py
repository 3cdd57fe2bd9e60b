"""The revocations that this machine has heard of. A revoked board may be the only node that answers."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable

from gossipfl.net import tls
from gossipfl.net.orders import verified
from gossipfl.net.signing import Signer
from gossipfl.protocol.orders import MAX_ORDERS, Kind, Order, SignedOrder
from gossipfl.store.folder import ORDERS
from gossipfl.store.keys import AnyKey, default_key_file
from gossipfl.store.orders import StoredOrders, read_orders, write_orders


class Revocations:
    """Those that one fleet key has signed, for fleets of any name. A state folder adds its own."""

    def __init__(self, key: AnyKey, state_folder: Path) -> None:
        self.problems: dict[str, None] = {}  # with the files
        self._signer = Signer(key)
        self._path = default_key_file().with_name(f"revoked-{tls.fingerprint(key)}.json")
        self.known = {**self._read(self._path), **self._read(state_folder / ORDERS)}

    def keep(self, heard: Iterable[SignedOrder]) -> None:
        """Other kinds of order are left to the nodes."""
        new = self._among(each for each in heard if each not in self.known)
        if not new:
            return
        self.known.update({**self._read(self._path), **new})  # another command may have written meanwhile
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_orders(self._path, StoredOrders(orders=tuple(self.known)[:MAX_ORDERS]))
        except OSError as error:
            problem = f"Cannot write {self._path}: {error.strerror}. This machine will forget a revocation."
            self.problems[problem] = None

    def _read(self, path: Path) -> dict[SignedOrder, Order]:
        try:
            stored = read_orders(path)
        except ValueError as error:
            self.problems[f"Cannot read the revocations in {path}: {error!s:.100}."] = None
            return {}
        return self._among((*stored.orders, *stored.foreign))

    def _among(self, orders: Iterable[SignedOrder]) -> dict[SignedOrder, Order]:
        return {key: each for key, each in verified(self._signer, orders).items() if each.kind is Kind.REVOKE}
