"""Networks on which not every node can call every other, or not as quickly."""

import asyncio

import numpy as np
import pytest

from benchmarks import networks
from gossipfl.adapters.factory import adapt
from gossipfl.node.model.enrolment import Enrolment
from testbed.shapes import SHAPES
from tests.fleet.counting import told
from tests.simulator.field import Field, in_the_field


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 10))])
@pytest.mark.parametrize(("shape", "hosts"), [("line", "abcdefgh"), ("rooms", "abcdef"), ("hub", "habcd")])
def test_every_node_has_a_fair_share_of_the_result_and_none_is_taken_for_dead(shape, hosts, seed):
    async def story(field):
        field.network.links, trainers = SHAPES[shape](hosts), hosts[shape == "hub" :]
        field.costs["exchange_seconds"] = 0.05
        for host in hosts:
            field.run(host, 100 * (host in trainers), epochs=30, wait_for=len(hosts))
        result = await field.ended(hosts)
        shares = np.array([result["held"][host] / field.steps[host] for host in trainers])
        assert shares / shares.mean() == pytest.approx(1, abs=0.2)
        assert result["final"] and not field.seen("peer lost")

    told(story, seed=seed)


class Matrices(Field):
    """Each node draws a 1 MB matrix its own way, and counts its steps."""

    def __init__(self, folder, **weather):
        super().__init__(folder, **weather)
        self.costs, self.step_seconds = {"exchange_seconds": 0.02, "job_seconds": 0.01}, 0.05
        self.enrolment = {}

    def exchanges(self, host, peer):
        return [
            f for _, who, event, f in self.events if (event, who, f.get("peer")) == ("exchanged", host, peer)
        ]

    async def _run(self, node):
        rank = int(node.node)
        model = self.models[node.node] = {"w": np.zeros((512, 512), np.float32), "counts": np.zeros(3)}

        async def train():
            while node.node in self.training:
                await asyncio.sleep(self.step_seconds)
                model["w"][rank] += 0.01
                model["counts"][rank] += 1
                node.mailbox.step(10)
                await node.mailbox.until_pulled()

        await node.enrol(Enrolment(adapt(model, None), 100, data_id=node.node, **self.enrolment))
        await node.train_to_the_end(train)


def test_a_peer_at_1_mbit_holds_up_no_other_pair_and_its_work_is_in_the_result():
    async def story(field, slow):
        field.network.slow = slow
        field.start(0, 1, 2, wait_for=3)
        await asyncio.sleep(20)
        between_the_fast = len(field.exchanges("0", "1"))
        field.training.clear()
        await asyncio.gather(*(node.task for node in field.nodes.values()))
        shares = field.models["0"]["counts"] / [node.mailbox.steps for node in field.nodes.values()]
        assert shares == pytest.approx(1 / 3, rel=0.2) and not field.seen("peer lost")
        return between_the_fast

    usual, beside_it = (
        in_the_field(lambda f, s=slow: story(f, s), kind=Matrices) for slow in ({}, {"2": 125e3})
    )
    assert beside_it > 0.8 * usual


@pytest.mark.parametrize(
    ("enrolment", "most_steps", "warning"),
    [
        ({}, None, "exchanges too rare"),
        ({"max_lead": 5}, 5, None),
        ({"waits_for_links": True}, 16, "training slowed"),
    ],
)
def test_where_the_link_cannot_keep_up_training_waits_or_the_user_is_warned(enrolment, most_steps, warning):
    async def story(field):
        field.enrolment, field.step_seconds = enrolment, 0.005
        field.start(0, 1, wait_for=2)
        await asyncio.sleep(3)
        mailbox, leads = field.nodes["0"].mailbox, []
        for _ in range(200):
            await asyncio.sleep(0.1)
            leads.append(mailbox.lead)
        assert max(leads) == most_steps if most_steps else max(leads) > 32
        assert [name for name in ("exchanges too rare", "training slowed") if field.seen(name)] == [
            warning
        ] * bool(warning)

        field.nodes["1"].kill(power_cut=True)
        await asyncio.sleep(15)
        before = mailbox.steps
        await asyncio.sleep(1)
        assert mailbox.steps > before + 150

    in_the_field(story, kind=Matrices, delay=0.1)


@pytest.mark.slow
def test_two_sites_behind_firewalls_mix_through_a_real_hub_without_data(lan, tmp_path):
    found = networks.measure("hub", lan, tmp_path, seconds=6)
    assert 0.8 < found["Least share"] <= found["Greatest share"] < 1.2
    assert (found["False deaths"], found["Distinct results"]) == (0, 1)
