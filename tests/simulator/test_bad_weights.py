"""What a node with bad weights does to the others, and what it writes, in virtual time."""

import asyncio

import numpy as np
import pytest

from gossipfl.node.model import saving, state
from gossipfl.weights import codec
from gossipfl.weights.mixing import Mixer
from gossipfl.weights.packing import Packing
from testbed.virtual_loop import OWNER, until
from tests.simulator.field import in_the_field
from tests.weights.helpers import layout_of


def test_a_divergence_that_a_snapshot_and_an_exchange_both_see_is_one_rollback():
    async def story(field):
        field.start(*range(3))
        node, waiting = field.nodes["0"], []
        await asyncio.sleep(5)
        submit = node.mailbox.submit

        def watched(job):
            waiting.append((getattr(job, "func", job).__name__, submit(job)))
            return waiting[-1][1]

        node.mailbox.submit = watched
        assert await until(
            lambda: [name for name, job in waiting if not job.done()] == ["capture", "look"], 60
        )
        field.models["0"]["w"][:] = np.nan
        await asyncio.sleep(3)
        assert node.run.activity().rollbacks == 1 and not field.seen("model taken", since=5)

    in_the_field(story, (state, "MIN_CAPTURE_SECONDS", 0.001))


@pytest.mark.parametrize("snapshots", [1, 3])
def test_a_node_that_keeps_diverging_holds_no_one_back_and_seldom_asks_for_a_model(snapshots):
    seconds, sick = 60, set()

    def learn(host, weights):
        weights += np.nan if host in sick else 0.5  # so 1 in a second

    async def story(field):
        field.learn = learn
        field.start(*range(4), snapshots=snapshots)
        await asyncio.sleep(15)
        before = field.models["1"]["w"][0]
        sick.add("0")
        await asyncio.sleep(seconds)
        assert min(field.models[host]["w"][0] for host in "123") > before + 0.95 * seconds
        taken = [at for at in field.times("model taken", "0") if at > 15]
        assert len(taken) > 1 and min(np.diff(taken)) >= saving.MIN_SAVE_SECONDS

        sick.clear()
        await asyncio.sleep(saving.MIN_SAVE_SECONDS + 5)
        assert field.models["0"]["w"][0] == pytest.approx(field.models["1"]["w"][0], abs=2)

    in_the_field(story)


def test_a_node_that_waits_writes_no_further_checkpoints():
    async def story(field):
        field.start(0)
        await asyncio.sleep(15)
        saves = len(field.times("checkpoint saved", "0"))
        field.nodes["0"].kill()
        field.start(0, wait_for=2)
        await asyncio.sleep(60)
        assert field.seen("resumed") and len(field.times("checkpoint saved", "0")) == saves > 0

    in_the_field(story)


def test_under_robust_a_noisy_node_is_set_aside_and_still_gets_the_result():
    rng = np.random.default_rng(0)

    def learn(host, weights):
        weights += rng.normal(0, 1 if host == "0" else 0.01, weights.shape).astype(np.float32)

    async def story(field):
        field.learn = learn
        field.start(*range(4), robust=True)
        await asyncio.sleep(40)
        assert {peer for _, peer in field.seen("peer set aside")} == {"0"} and field.seen("set aside")
        field.training.clear()
        assert await until(lambda: all(node.task.done() for node in field.nodes.values()), 60)
        assert len({node.folder.model.read_bytes() for node in field.nodes.values()}) == 1
        assert field.models["0"]["w"].std() < 0.5  # its own had reached about 9

    in_the_field(story)


def test_under_robust_the_gap_to_a_node_that_has_stopped_mixing_is_no_measure_for_the_others():
    rng = np.random.default_rng(0)

    async def story(field):
        def learn(host, weights):
            warming_up = 0.001 * 1.1 ** min(max(field.now() - 30, 0), 40)
            weights += rng.normal(0, warming_up, weights.shape).astype(np.float32)

        field.learn = learn
        field.start(*range(3), robust=True)
        await asyncio.sleep(20)
        field.training.remove("2")
        await asyncio.sleep(90)
        assert not field.seen("peer set aside") and not field.seen("pull clipped", since=100)
        assert ("0", "1") in field.seen("exchanged", since=100)

    in_the_field(story)


@pytest.mark.parametrize("fast", ["0", "012"])
def test_under_robust_no_node_is_set_aside_for_its_speed(fast):
    rng = np.random.default_rng(0)

    def learn(_, weights):
        weights += rng.normal(0.01, 0.01, weights.shape).astype(np.float32)

    async def story(field):
        field.learn, field.speeds = learn, dict.fromkeys(fast, 20)
        field.start(*range(4), robust=True)
        await asyncio.sleep(90)
        assert not field.seen("peer set aside") and len(field.seen("exchanged", since=60)) == 12

    in_the_field(story)


def test_a_node_that_keeps_sending_nan_is_set_aside_without_robust_and_touches_no_one():
    encode = Mixer.encode

    def spoiled(mixer, index):
        sound, (part,) = encode(mixer, index), Packing(layout_of({"w": (600,)})).parts
        blocks = np.full((part.blocks, 256), np.nan, np.float32)
        return codec.to_bytes(codec.encode(part, blocks, blocks, 4)) if OWNER.get().node == "0" else sound

    async def story(field):
        field.start(*range(4))
        await asyncio.sleep(60)
        assert {peer for _, peer in field.seen("peer set aside")} == {"0"} and field.times("set aside", "0")
        assert all((field.models[host]["w"] == 1).all() for host in "123")
        assert not any(field.times("rolled back", host) for host in "123")
        assert {host for host, _ in field.seen("exchanged", since=50)} == set("123")

    in_the_field(story, (Mixer, "encode", spoiled))
