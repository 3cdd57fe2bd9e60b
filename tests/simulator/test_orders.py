"""Orders and device keys in virtual time."""

import asyncio

import numpy as np

from gossipfl.adapters.factory import adapt
from gossipfl.net.orders import sign_order
from gossipfl.net.signing import Signer
from gossipfl.node.model.enrolment import Enrolment, Evaluation
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.messages import Command, pack
from gossipfl.protocol.orders import MAX_NAMED, Kind, Order, OrderBook, sample_of
from gossipfl.protocol.scores import Figures
from gossipfl.remote.orders import round_fields
from gossipfl.store.keys import new_key
from testbed import virtual_node
from testbed.simulator.process import Process
from tests.simulator.field import Field, in_the_field


class Ear:
    device, bytes_sent = "", 0

    async def send(self, data):
        pass


class Boards(Field):
    """Nodes that watch and score, and a laptop. On a board in `harmed`, every step makes the model worse."""

    def __init__(self, folder):
        super().__init__(folder)
        self.book, self.harmed, self.stopped = OrderBook(), set(), set()

    def start(self, *hosts, device_key=False):
        for host in hosts:
            node = self.nodes[host] = Process(
                self.network,
                NodeOptions(watch=True, min_interval=0),
                self._folder / host,
                self.network.rng.getrandbits(64),
                lambda node, level, event, fields: self.events.append((self.now(), node.node, event, fields)),
                device_key=device_key,
                **self.costs,
            )
            node.mailbox.stop = lambda _error, host=host: self.stopped.add(host)
            self._started.append(node)
            node.launch(self._run(node))

    def rename(self, old, new):
        (self._folder / old).rename(self._folder / new)

    async def off(self, *hosts):
        await asyncio.gather(*(self.nodes.pop(host).kill() for host in hosts))

    async def order(self, kind, **fields):
        node = next(iter(self.nodes.values()))
        live = [node.me, *node.fleet.live()]
        fields.update(round_fields(self.book, live, fresh=False) if kind is Kind.TRAIN else {})
        fields.update({"witnesses": sample_of(live, MAX_NAMED)} if kind is Kind.STOP else {})
        order = Order(self.book.last_number + 1, kind, node.options.name, **fields)
        signed = sign_order(virtual_node.FLEET_SIGNER, order)
        self.book.add([(signed, order)])
        await node.host.handle(Ear(), pack(Command(signed)))
        await asyncio.sleep(2)

    async def until_version(self, number):
        deadline = self.now() + 90
        while not all(
            each.me.last_version >= number and each.me.result and each.me.result.votes
            for each in self.nodes.values()
        ):
            assert self.now() < deadline, self.events[-10:]
            await asyncio.sleep(0.5)
        await asyncio.sleep(2)
        return sorted(
            next(iter(self.nodes.values())).folder.versions.versions(), key=lambda each: each.number
        )

    async def _run(self, node):
        model = {"w": np.zeros(8, np.float32)}

        def evaluate(_classes):
            steps = float(model["w"][0])
            return Evaluation(Figures({"accuracy": 0.9**steps if node.node in self.harmed else 0.9}, 1000))

        await node.enrol(Enrolment(adapt(model, None), 30, epochs=1, resumable=True, evaluate=evaluate))

        async def train():
            await node.mailbox.until_resumed()
            while not node.done:
                await asyncio.sleep(0.5)
                model["w"] += 1
                node.mailbox.step(10)

        await node.train_to_the_end(train)


def test_boards_that_move_to_device_keys_under_new_names_all_score_the_next_version():
    async def story(field):
        field.start("host-a", "host-b", "host-c")
        await field.until_version(1)
        for old, new in (("host-a", "orin-1"), ("host-b", "orin-3")):
            await field.off(old)
            field.rename(old, new)
            field.start(new, device_key=True)
            await asyncio.sleep(3)
        await field.order(Kind.TRAIN)
        version = (await field.until_version(2))[-1]
        assert sorted(each.node for each in version.scores.values()) == ["host-c", "orin-1", "orin-3"]
        assert not field.seen("message refused")

    in_the_field(story, kind=Boards)


def test_a_verdict_that_leaves_out_a_fall_is_judged_again():
    async def story(field):
        field.harmed = {"ash"}
        field.start("ash", "birch", "thief", device_key=True)
        await field.until_version(1)
        sheet = field.nodes["thief"].host.run._scoresheet
        add = sheet.add
        sheet.add = lambda sha256, scores: add(sha256, {k: v for k, v in scores.items() if v.node == "thief"})
        sheet.unscored = list
        await field.order(Kind.TRAIN)
        await field.until_version(2)
        await asyncio.sleep(5)
        assert all(field.nodes[host].me.result.held_back for host in ("ash", "birch"))
        assert field.nodes["ash"].me.version == 1

    in_the_field(story, kind=Boards)


def test_orders_to_train_wait_their_turn_and_each_opens_one_round():
    async def story(field):
        field.start("ash", "birch")
        await field.until_version(1)
        await field.order(Kind.PAUSE)
        await field.order(Kind.TRAIN, epochs=4)
        await field.order(Kind.TRAIN, epochs=2)
        await field.order(Kind.RESUME)
        await field.until_version(3)
        await asyncio.sleep(10)
        work = [each.total_work for each in await field.until_version(3)]
        assert [(after - before) // 60 for before, after in zip(work, work[1:])] == [4, 2]

    in_the_field(story, kind=Boards)


def test_a_stop_is_obeyed_by_a_device_that_was_off_and_by_none_that_came_after_it():
    async def story(field):
        field.start("old", "away")
        await field.until_version(1)
        await field.off("away")
        await asyncio.sleep(15)  # the order no longer names it
        await field.order(Kind.STOP)
        await field.off(field.stopped.pop())
        for _ in range(2):
            field.start("new-1", "new-2")
            await asyncio.sleep(5)
            await field.off("new-1", "new-2")
        field.start("new-1", "new-2")
        await asyncio.sleep(5)
        field.start("old", "away")
        await asyncio.sleep(5)
        assert {each.me.last_order for each in field.nodes.values()} == {1}
        assert field.stopped == {"away"}

    in_the_field(story, kind=Boards)


def test_orders_outlast_a_start_with_the_wrong_key(monkeypatch):
    async def story(field):
        field.start("ash")
        await field.order(Kind.REVOKE, nodes=("thief",))
        await field.order(Kind.PAUSE)
        for signer, known in ((Signer(new_key()), 0), (virtual_node.FLEET_SIGNER, 2)):
            await field.off("ash")
            monkeypatch.setattr(virtual_node, "FLEET_SIGNER", signer)
            field.start("ash")
            await asyncio.sleep(2)
            assert field.nodes["ash"].me.last_order == known
        assert field.nodes["ash"].me.pause_ordered

    in_the_field(story, kind=Boards)
