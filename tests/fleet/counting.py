"""Nodes in virtual time that each add 1 to an entry of their own at every step.

So the weights show whose work a model holds, whatever the nodes say of it.
"""

import asyncio
import json
from collections import Counter, defaultdict

import numpy as np

from gossipfl.adapters.factory import adapt
from gossipfl.node.model.enrolment import Enrolment, Evaluation
from gossipfl.protocol.phases import Action
from gossipfl.protocol.scores import Figures
from gossipfl.store.model_file import read_model
from gossipfl.store.release_1 import UNKNOWN_NODE
from testbed.virtual_loop import until
from tests.simulator.field import Field, in_the_field

BATCH = 10
HOSTS = "abcdefgh"


class Counting(Field):
    """`run` starts a host, with a trainer like that of `gossipfl run` unless `resumable` is off."""

    def __init__(self, folder, **weather):
        super().__init__(folder, **weather)
        self.costs, self.step_seconds = {"exchange_seconds": 0.02, "job_seconds": 0.01}, 0.1
        self.steps, self.hung = Counter(), set()
        self.progress = defaultdict(list)  # at each step of the host's latest process
        self.score = None  # the accuracy of a host's weights, given the host and the entries
        self._tasks = {}

    def run(
        self,
        host,
        samples=100,
        epochs=10,
        *,
        data=None,
        seed=0,
        steps=None,
        resumable=True,
        data_id=None,
        **options,
    ):
        """`data` is the range of its samples' ids. With `steps`, it runs a fixed loop."""
        self.describe(host, samples, epochs, data, seed, steps, resumable)
        if data_id:
            self._tasks[host][0]["data_id"] = data_id
        self.start(host, **options)

    def describe(self, host, samples=100, epochs=10, data=None, seed=0, steps=None, resumable=True):
        fields = {"samples": samples, "epochs": epochs, "resumable": resumable}
        if data is not None:
            fields.update(samples=len(data), data_id=f"{host} {data}", sample_ids=np.array(data, np.uint64))
        self._tasks[host] = fields, seed, steps

    def change_data(self, host, data, epochs=10):
        self.describe(host, epochs=epochs, data=data)
        self.nodes[host].host.note_data(changed=True)

    async def ended(self, hosts, seconds=600):
        tasks = [self.nodes[host].task for host in hosts]
        assert await until(lambda: all(task.done() for task in tasks), seconds, 0.5), self.phases()
        for host, task in zip(hosts, tasks):
            task.result()
            await self.nodes[host].kill()
        return self.agreed(hosts)

    async def settled(self, hosts, seconds=600):
        """For nodes that stay: their result, once all have stayed with it for some time."""
        for _ in range(0, seconds, 20):
            began = self.now()
            await asyncio.sleep(20)
            changed = any(at > began for host in hosts for at in self.times("phase changed", host))
            if not changed and set(self.phases(hosts).values()) == {"staying"}:
                return self.agreed(hosts)
        raise AssertionError(self.phases())

    def phases(self, hosts=None):
        last = {
            host: f.get("stage", event)
            for _, host, event, f in self.events
            if "stage" in f or event == "staying"
        }
        return {host: last.get(host) for host in hosts or self.nodes}

    def agreed(self, hosts):
        results = [self.result(host) for host in hosts]
        assert len({result["model_sha256"] for result in results}) == 1
        return results[0]

    def result(self, host):
        """Its result.json, which must name just the nodes whose work is in its model file."""
        folder = self.nodes[host].folder
        result, held = json.loads(folder.result.read_bytes()), self.held(folder.model)
        work = result["work_by_node"]
        assert sum(work.values()) <= BATCH * sum(self.steps.values())
        if UNKNOWN_NODE not in work:
            assert set(held) == set(work), (held, result)
            assert all(samples <= BATCH * self.steps[node] for node, samples in work.items())
        return {**result, "held": held}

    def held(self, path):
        """By node, the steps by which a model file has moved. An average divides them among its nodes."""
        return entries(read_model(path).tensors)

    def details(self, event, host):
        return [fields["detail"] for _, who, name, fields in self.events if (name, who) == (event, host)]

    async def _run(self, node):
        host, self.progress[node.node] = node.node, []
        first = np.random.default_rng(self._tasks[host][1]).normal(size=4).astype(np.float32)
        model = self.models[host] = {"counts": np.zeros(len(HOSTS), np.float32), "first": first}
        adapter = adapt(model, None)

        def evaluate(_):
            return Evaluation(Figures({"accuracy": self.score(host, entries(model))}, 1000))

        def enrolment():
            return Enrolment(adapter, evaluate=self.score and evaluate, **self._tasks[host][0])

        await node.enrol(enrolment())
        while True:
            (fields, _, limit), taken = self._tasks[host], 0
            while fields["samples"] and (taken < limit if limit else not node.done):
                await asyncio.sleep(self.step_seconds / self.speeds.get(host, 1))
                if host not in self.hung:
                    model["counts"][HOSTS.index(host)] += 1
                    self.progress[host].append(node.progress)
                    self.steps[host], taken = self.steps[host] + 1, taken + 1
                    node.mailbox.step(BATCH)
            turn = await node.next_turn()
            if turn is Action.EXIT:
                return await node.mailbox.wait(node.host.leave())
            if turn is Action.ENROL:
                await node.enrol_again(enrolment())


def entries(tensors):
    return {host: float(count) for host, count in zip(HOSTS, tensors["counts"]) if abs(count) > 1e-3}


def told(story, *patches, **weather):
    return in_the_field(story, *patches, kind=Counting, **weather)
