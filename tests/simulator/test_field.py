"""Who counts as dead, how soon a fleet is whole again, and what a node holds, in virtual time."""

import asyncio
import weakref
from collections import Counter

import pytest
from msgspec.structs import replace

from gossipfl.net.transport import DEFAULT_PORT, Endpoint
from gossipfl.node.exchange import slots
from gossipfl.node.model import state
from gossipfl.protocol import members, messages
from gossipfl.protocol.messages import Sync
from gossipfl.protocol.records import MAX_COUNT, History, Lineage, State
from gossipfl.protocol.work import Contribution, counter_of
from gossipfl.weights import packing
from gossipfl.weights.layout import Layout
from gossipfl.weights.packing import Packing
from testbed.virtual_loop import OWNER, until
from tests.simulator.field import in_the_field

TARGET_SECONDS = 10
SEEDED = {"no_mdns": True, "peer": (Endpoint("0", DEFAULT_PORT),)}


@pytest.mark.parametrize("small_rows", [members.MAX_SMALL_ROWS, 1], ids=["rows", "digests"])
def test_on_a_bad_link_a_killed_node_is_soon_dead_to_all_and_no_other_ever_is(small_rows):
    async def story(field):
        field.start(*range(4))
        await asyncio.sleep(30)
        field.nodes["0"].kill(power_cut=True)
        await asyncio.sleep(TARGET_SECONDS)
        assert field.seen("peer lost") == {(host, "0") for host in "123"}

    in_the_field(story, (members, "MAX_SMALL_ROWS", small_rows), loss=0.1, delay=0.1)


@pytest.mark.parametrize(("seconds", "restart"), [(6, False), (15, True), (30, False)])
def test_two_sides_that_know_of_each_other_only_by_hearsay_mix_soon_after_a_partition(seconds, restart):
    async def story(field):
        field.start(*range(3), **SEEDED)
        await asyncio.sleep(4)
        field.nodes["0"].kill()
        field.network.cuts.append(frozenset("1"))
        await asyncio.sleep(seconds)
        assert any(field.nodes[host].fleet.everyone() for host in "12") == (seconds < 20)
        if restart:
            field.nodes["2"].kill()
            field.start(2, **SEEDED)
        field.network.cuts.clear()
        await asyncio.sleep(TARGET_SECONDS)
        assert field.seen("exchanged", field.now() - TARGET_SECONDS) == {("1", "2"), ("2", "1")}

    in_the_field(story, (members, "FORGET_SECONDS", 20.0))


@pytest.mark.parametrize("seconds", [9, 2 * members.FORGET_SECONDS])
def test_a_node_that_was_suspended_takes_no_one_for_dead_but_those_that_are(seconds):
    async def story(field):
        field.start(*range(3))
        await asyncio.sleep(3)
        field.nodes["2"].kill()
        for host in "01":
            field.nodes[host].suspend()
        await asyncio.sleep(seconds)
        for host in "01":
            field.nodes[host].resume()
        await asyncio.sleep(TARGET_SECONDS)
        assert field.seen("peer lost") == {("0", "2"), ("1", "2")}

    in_the_field(story)


def test_a_node_that_knows_no_digests_stays_in_touch_with_a_large_fleet():
    pack, unpack = messages.pack, messages.unpack

    def is_old():
        return OWNER.get().node == "0"

    def as_version_1(message):
        old = isinstance(message, Sync) and is_old()
        return replace(message, partial=False, digests=b"") if old else message

    async def story(field):
        field.start(*range(4))
        field.network.one_way += [("0", host) for host in "123"] + [("3", "0")]
        await asyncio.sleep(20)
        assert len(field.seen("peer found")) == 12 and not field.seen("peer lost")

    in_the_field(
        story,
        (members.MemberTable, "large", property(lambda table: len(table) > 1 and not is_old())),
        (messages, "unpack", lambda data: as_version_1(unpack(data))),
        (messages, "pack", lambda message: pack(as_version_1(message))),
    )


def test_a_lone_node_rolls_back_weights_that_leap_unless_they_do_so_again():
    async def story(field):
        field.start(0)
        await asyncio.sleep(5)
        field.models["0"]["w"] *= 1e6
        await asyncio.sleep(5)
        assert field.models["0"]["w"].max() == 1
        for _ in range(20):
            field.models["0"]["w"][:] = 1e6
            await asyncio.sleep(0.2)
        assert field.nodes["0"].run.activity().rollbacks == 2

    in_the_field(story)


def test_a_node_holds_as_few_copies_of_a_large_model_in_a_large_fleet_as_in_a_small_one():
    zeros, held, most = Packing.zeros, Counter(), []

    def counted(self):
        array, host = zeros(self), OWNER.get().node
        held[host] += 1
        weakref.finalize(array, held.subtract, [host])
        most.append(held[host])
        return array

    async def story(field):
        field.start(*range(8), wait_for=8)
        await asyncio.sleep(6)
        for host in field.nodes:  # one by one, so that some follow and neighbours change
            field.training.remove(host)
            await asyncio.sleep(1)
        await asyncio.gather(*(node.task for node in field.nodes.values()))

    patches = ((Packing, "zeros", counted), (Layout, "small", False))
    in_the_field(story, *patches, (packing, "PART_BLOCKS", 2))
    assert max(most) == 5  # three references, the next one, and the snapshot


@pytest.mark.parametrize(("step_gain", "moved"), [(1, 2), (2, 1)])
def test_two_nodes_with_the_same_data_move_as_far_as_one_that_took_all_their_samples(step_gain, moved):
    """Each moves by 1 in a second. With a gain of 2 that is already what one node would do with all."""

    def learn(host, weights):
        weights += 0.5

    async def story(field):
        field.learn, field.data_id = learn, "same"
        field.start(0, 1)
        for node in field.nodes.values():
            node.mailbox.step_gain = step_gain
        await asyncio.sleep(20)
        before = field.models["0"]["w"][0]
        await asyncio.sleep(60)
        assert (field.models["0"]["w"][0] - before) / 60 == pytest.approx(moved, rel=0.15)

    in_the_field(story)


def test_in_a_large_fleet_news_of_earlier_work_makes_no_node_a_follower():
    async def story(field):
        field.start(*range(3), wait_for=3)
        await asyncio.sleep(10)
        first, ledger = field.nodes["0"], field.nodes["0"].run.budget.ledger
        field.training.remove("0")
        await asyncio.sleep(1)
        ledger.work["f" * 16] = Contribution("1", "1", 1, 100_000)
        await asyncio.sleep(20)
        assert first.me.state is State.FINISHING
        ledger.work["f" * 16] = Contribution("1", "1", 1, 200_000)
        assert await until(lambda: first.me.state is State.FOLLOWING, 5)

    in_the_field(story, (members, "MAX_SMALL_ROWS", 1))


def test_on_a_far_and_lossy_link_a_node_exchanges_with_several_neighbours_at_once():
    async def story(field):
        field.costs = {"exchange_seconds": 0.004, "job_seconds": 0.02}
        field.step_seconds = 0.03
        field.start(*range(6))
        await asyncio.sleep(40)
        return sum(len(field.times("exchanged", host)) for host in field.nodes)

    at_once, in_turn = (
        in_the_field(story, (slots, "_MAX_OPEN", most), loss=0.1, delay=0.1) for most in (4, 1)
    )
    assert at_once > 2 * in_turn


def test_mixing_brings_in_the_peers_work_and_a_node_is_isolated_again_once_that_peer_is_gone():
    async def story(field):
        field.start(0, 1, wait_for=2)
        node = field.nodes["0"]
        assert node.me.isolated
        await asyncio.sleep(20)
        assert not node.me.isolated and node.me.work > 1.8 * node.mailbox.samples > 0
        field.nodes["1"].kill()
        await asyncio.sleep(state.ISOLATED_SECONDS + 1)
        assert node.me.isolated

    in_the_field(story)


def test_a_peers_absurd_counts_leave_our_own_row_valid():
    async def story(field):
        field.start(0, 1, wait_for=2)
        await asyncio.sleep(5)
        for process in ("a", "b"):
            node, work = field.nodes["1"], Contribution("1", "1", 1, MAX_COUNT)
            node.run._ancestry.mixed(node.me, {counter_of(node.me.lineage, process): work}, 0.5)
        await asyncio.sleep(20)
        assert field.nodes["0"].me.work == MAX_COUNT and not field.seen("peer lost")
        assert field.seen("exchanged", since=20) == {("0", "1"), ("1", "0")}

    in_the_field(story)


def test_a_fresh_node_replaces_a_running_fleet_however_long_its_history():
    async def story(field):
        field.start(0)
        await asyncio.sleep(5)
        old = field.nodes["0"].me
        field.start(1, fresh=True)
        await asyncio.sleep(10)
        assert field.nodes["0"].me.lineage == field.nodes["1"].me.lineage != old.lineage
        longest = History("ffff0a", tuple(f"fffe{number:02x}" for number in range(16)))
        last = replace(old, id="f", lineage=Lineage(round=MAX_COUNT), history=longest, state=State.FINISHED)
        field.nodes["1"].fleet.hear(last)
        await asyncio.sleep(3)
        assert all(field.nodes["1"].me.history.overrules(each) for each in (old.history, longest))

    in_the_field(story)


@pytest.mark.parametrize("stage", ["awaiting others", "closing"])
@pytest.mark.parametrize("pick", [min, max], ids=["the publisher", "another"])
def test_a_node_that_was_suspended_in_the_finish_neither_gives_up_nor_publishes_unmixed(pick, stage):
    async def story(field):
        field.start(*range(3), wait_for=3, stay=True, finish_timeout=100)
        await asyncio.sleep(10)
        node = pick(field.nodes.values(), key=lambda node: node.id)
        field.training -= {node.node} if stage == "awaiting others" else set(field.nodes)

        def reached():
            return any(host == node.node and f.get("stage") == stage for _, host, _, f in field.events)

        assert await until(reached, 30)
        node.suspend()
        field.training.clear()
        await asyncio.sleep(300)
        (result,) = {each.me.result for each in field.nodes.values() if each is not node}
        node.resume()
        await asyncio.sleep(20)
        (last,) = {each.me.result for each in field.nodes.values()}
        assert last == result or (last.work > result.work and field.times("models merged", node.node))
        assert not field.seen("finished without mixing") | field.seen("finish timed out")

    in_the_field(story)
