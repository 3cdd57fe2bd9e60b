"""Device keys, orders and their book: any input is read or refused, in whatever order it is heard."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.errors import UsageError
from gossipfl.net import tls
from gossipfl.net.orders import accept_orders, sign_order
from gossipfl.net.signing import Signer
from gossipfl.protocol import wire
from gossipfl.protocol.orders import Kind, Order, OrderBook, SignedOrder
from gossipfl.protocol.records import History, Lineage, Member
from gossipfl.protocol.versions import Version
from gossipfl.store.keys import Key, parse_key, read_key
from gossipfl.store.orders import StoredOrders, read_orders, write_orders
from gossipfl.store.versions import VersionStore

KEY = Key(bytes(range(20)))
FLEET, DEVICE = Signer(KEY), tls.invite(KEY, "orin-1")
FILES = Path(__file__).parents[1] / "store/files"
orders = st.builds(
    Order,
    st.integers(0, 200),
    st.sampled_from(Kind),
    st.just("ppe"),
    st.lists(st.sampled_from("ab"), max_size=2).map(tuple),
    epochs=st.floats(0, 100),
)
edits = st.tuples(st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3))


def edited(data, edit):
    at, removed, inserted = edit
    return data[: at % len(data)] + inserted + data[at % len(data) + removed :]


def book_of(*heard):
    book = OrderBook()
    for order in heard:
        accept_orders(book, FLEET, "ppe", [sign_order(FLEET, order)])
    return book


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=64))
def test_a_device_key_is_one_line_that_comes_back_with_its_name_and_without_the_fleet_key(name):
    key = tls.invite(KEY, name)
    assert key.text.isascii() and len(key.text.split()) == 1 and parse_key(key.text, "x") == key
    assert tls.credentials(key).signer.device == name and tls.fingerprint(key) == tls.fingerprint(KEY)
    assert KEY.secret not in b"".join((key.root, key.certificate, key.seed, key.permit))


@given(edits)
def test_a_changed_device_key_is_refused_without_being_quoted(edit):
    text = edited(DEVICE.text.encode(), edit).decode("latin-1")
    try:
        assert parse_key(text, "x") == DEVICE
    except UsageError as error:
        assert DEVICE.text[20:36] not in str(error)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_device_key_is_read_however_it_was_saved_or_wrapped(encoding):
    Path("key").write_bytes(f"{DEVICE.text[:76]}\r\n{DEVICE.text[76:]}\r\n".encode(encoding))
    assert read_key(Path("key")) == DEVICE


@given(orders, edits)
def test_an_order_counts_only_as_the_fleet_key_signed_it(order, edit):
    signed = sign_order(FLEET, order)
    assert accept_orders(OrderBook(), Signer(DEVICE), "ppe", [signed]) == ([order], "")
    changed = SignedOrder(edited(signed.data, edit), signed.signature)
    with contextlib.suppress(ValueError):
        changed.read()
    for forged in {changed, sign_order(Signer(DEVICE), order), sign_order(Signer(Key(bytes(20))), order)} - {
        signed
    }:
        assert accept_orders(OrderBook(), FLEET, "ppe", [forged]) == ([], "the fleet key has not signed it")
    assert "replayed" in accept_orders(OrderBook(), FLEET, "another", [signed])[1]


@given(st.lists(orders, max_size=90), st.randoms())
def test_books_that_have_heard_the_same_orders_are_equal(heard, rng):
    one, other = book_of(*heard), book_of(*rng.sample(heard * 2, 2 * len(heard)))
    assert (one.digest, one.pauses("a"), one.stop_for("b")) == (
        other.digest,
        other.pauses("a"),
        other.stop_for("b"),
    )


def test_a_revocation_and_a_pause_outlast_any_number_of_later_orders():
    later = (Order(number, Kind.TRAIN, "ppe") for number in range(3, 300))
    book = book_of(Order(1, Kind.REVOKE, "ppe", ("a",)), Order(2, Kind.PAUSE, "ppe"), *later)
    assert book.revoked == {"a"} and book.pauses("b") and len(book.signed()) < 70


def test_an_order_to_train_names_one_round_of_one_history():
    book = book_of(
        Order(1, Kind.TRAIN, "ppe", start="aa", round=3),
        Order(2, Kind.TRAIN, "ppe", histories=("01",), fresh=True),
    )
    assert [book.asks_for_round_after(Lineage("aa", round=number)) for number in (1, 2, 3)] == [
        False,
        True,
        False,
    ]
    assert not book.asks_for_round_after(Lineage("bb", round=2))
    assert book.fresh_start_for(History("01")) and not book.fresh_start_for(History("02", ("01",)))


def test_an_order_to_train_waits_until_it_is_cancelled_and_then_never_returns():
    member = Member("", "", lineage=Lineage("aa"), history=History("01"))
    fresh = Order(1, Kind.TRAIN, "ppe", histories=("01",), fresh=True)
    first, second = (Order(each, Kind.TRAIN, "ppe", start="aa", round=each) for each in (2, 3))
    assert book_of(fresh, first, second).waiting(member) == [fresh, first, second]
    assert book_of(first, second, Order(4, Kind.ROLLBACK, "ppe", cancels=(2, 3))).waiting(member) == []
    later = (Order(number, Kind.TRAIN, "ppe") for number in range(3, 80))
    assert book_of(fresh, Order(2, Kind.TRAIN, "ppe", cancels=(1,)), *later).waiting(member) == []


@given(st.lists(orders, max_size=3), edits)
def test_stored_orders_come_back_and_a_damaged_file_is_refused(heard, edit):
    stored, path = StoredOrders(orders=book_of(*heard).signed(), met=("a",)), Path("orders.json")
    write_orders(path, stored)
    assert read_orders(path) == stored
    path.write_bytes(edited(path.read_bytes(), edit))
    with contextlib.suppress(ValueError):
        assert set(accept_orders(OrderBook(), FLEET, "ppe", read_orders(path).orders)[0]) <= set(heard)


def test_a_device_key_and_orders_of_format_1_open():
    key, book = read_key(FILES / "device-1.key"), OrderBook()
    accept_orders(book, tls.credentials(key).signer, "ppe", read_orders(FILES / "orders-1.json").orders)
    assert key.name == "orin-1" and book.revoked == {"a"} and book.pauses("b")


counts = st.dictionaries(st.text(max_size=4), st.integers(0, 2**53), max_size=3)


@given(
    st.builds(
        Version, st.integers(1, 9), st.just("ab" * 32), work=counts, missing=counts, worse=st.text(max_size=9)
    )
)
def test_a_versions_record_comes_back_from_the_wire_and_from_disk(version):
    VersionStore(Path("versions")).add(version)
    assert (
        VersionStore(Path("versions")).versions() == [wire.decode(wire.encode(version), Version)] == [version]
    )
