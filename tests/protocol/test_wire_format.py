"""The bytes of protocol 3, which are never changed. A later release may add fields and kinds, and no more."""

import asyncio
import dataclasses
from pathlib import Path
from typing import get_args

import msgpack
import msgspec
import pytest
from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.protocol import messages
from gossipfl.protocol.activity import Activity, Notice
from gossipfl.protocol.board import Board
from gossipfl.protocol.digests import checksum_of
from gossipfl.protocol.messages import Sighting, Sync, pack, unpack
from gossipfl.protocol.records import Member, State
from tests.fleet.counting import told
from tests.protocol.helpers import LEDGER, PROVENANCE, one_of_each

# The numbers and texts span the widths that msgpack has for them.
ROW = Member(
    "0123456789abcdef",
    "orin-é-日本",
    counter=2**32,
    addresses=("192.0.2.1", "h" * 32),
    port=65535,
    state=State.FINISHING,
    fresh=True,
    wait_for=128,
    layout="1a",
    lineage=PROVENANCE.lineage,
    history=PROVENANCE.history,
    work=2**53,
    earlier_work=65536,
    isolated=False,
    cut_off=True,
    links=("0123abcd",),
    relays=True,
    diverged=True,
    holding=True,
    result=PROVENANCE.result,
    set_aside=tuple(f"{n:x}" for n in range(16)),
    scoresheet="5c",
    version=1,
    last_version=2,
    evaluates=True,
    standby=True,
    idle=True,
    stalled=True,
    device="d1",
    data_id="photos",
    samples=256,
    statement=LEDGER.data["d1"],
    epochs=30,
    weight=0.1,
    trained=2**32 - 1,
    speed=1e18,
    step_seconds=0.25,
    progress=1.0,
    metrics={"loss": -1.5, "accuracy": -33},
    board=Board("Orin", "15W", 61.5, None, 0.5, 2**33, 1e9, False),
    activity=Activity(
        1, 2, 3, 4, 5, 6, {"0123abcd": 7, "ef": None}, "é" * 40, (Notice(8, "slow", "b", "why"),)
    ),
)
MESSAGES = [
    *one_of_each(Member("b", "b")),
    Sync((Sighting(ROW, 0), Sighting(Member("b", "b"), 0.5)), LEDGER, True, bytes(range(34)) * 8),
]
RELEASED = Path(__file__).with_name("protocol_3.hex").read_text().split()


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) >= len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("at", range(len(MESSAGES)))
def test_a_released_message_is_read_as_it_was_and_still_has_all_its_fields(at):
    released = bytes.fromhex(RELEASED[at])
    assert unpack(released) == MESSAGES[at]
    assert holds(msgpack.unpackb(pack(MESSAGES[at])), msgpack.unpackb(released))


def test_every_kind_is_recorded():
    assert set(map(type, MESSAGES)) == set(get_args(messages.Message))


def test_a_row_has_its_released_checksum():
    rows = [ROW, replace(ROW, board=Board(too_hot=True)), Member("b", "b")]
    assert [checksum_of(row) for row in rows] == [3686114903, 1851991982, 823918630]


def with_later_fields(value, tree):
    """`tree` is the value as it is sent. Every record in it gets one more field."""
    later = {1: [b"x", None], "a": 0.5}
    if isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        fields = getattr(value, "__struct_fields__", None) or [
            each.name for each in dataclasses.fields(value)
        ]
        parts = [getattr(value, name) for name in fields]
        if isinstance(tree, list):
            return [*map(with_later_fields, parts, tree), later]
        keys = getattr(value, "__struct_encode_fields__", fields)
        return {
            **{k: with_later_fields(part, tree[k]) for k, part in zip(keys, parts) if k in tree},
            "later": later,
        }
    if isinstance(value, dict):
        return {key: with_later_fields(part, tree[key]) for key, part in value.items()}
    return list(map(with_later_fields, value, tree)) if isinstance(value, tuple) else tree


def pack_as_later_release(message):
    kind, tree = msgpack.unpackb(pack(message))
    return msgpack.packb([kind, with_later_fields(message, tree)])


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_later_field_in_any_record_is_ignored(message):
    data = pack_as_later_release(message)
    assert b"later" in data and unpack(data) == message


def test_later_fields_and_kinds_do_not_part_two_nodes():
    async def ask_what_it_does_not_know(node, peer):
        with pytest.raises(PeerError):
            async with node.open(peer.target) as channel:
                await channel.send(msgpack.packb(["Later", {"order": 1}]))
                await channel.receive(100)

    async def story(field):
        field.score = lambda host, held: 0.5
        for host in "ab":
            field.run(host, wait_for=2)
        for _ in range(8):
            await asyncio.sleep(1)
            await ask_what_it_does_not_know(field.nodes["a"], field.nodes["b"])
        result = await field.ended("ab")
        assert result["final"] and set(result["held"]) == set(result["metrics_by_node"]) == set("ab")
        assert not field.seen("peer lost") | field.seen("peer set aside") | field.seen("exchange failed")

    told(story, (messages, "pack", pack_as_later_release))
